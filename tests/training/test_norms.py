"""BatchNorm under the data-parallel strategies."""

import copy
import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from tests.crew import on
from tests.training.models import Task, regression, rows, squared_error
from tests.training.parity import STRATEGIES, Recipe, assert_parity

GLOBAL = {"batch_norm": "global"}
JOINED = {"batch": "local", **GLOBAL}


class Normed(nn.Module):
    """A row is 25 values for each channel, so that one row is enough. One norm runs twice."""

    def __init__(self, **options):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, 4, 1, bias=False), nn.Linear(4, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, **options), nn.Tanh())
            for _ in range(2)
        )

    def forward(self, x):
        x = self.stem((x[:, :, None] * x[:, None])[:, None])
        for block in [*self.blocks, self.blocks[0]]:
            x = block(x)
        return self.head(x.mean((2, 3)))


def flat():
    return nn.Sequential(nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))


def labelled():
    return [(x, torch.tensor([0, 2, -100, -100, 1, 1][index % 6])) for index, (x, _) in enumerate(rows(12))]


def weighted(model, batch):
    counted = batch[1] != -100
    total = (model(batch[0])[:, 0].square() * counted).sum()
    return sw.Loss(total / counted.sum(), weight=counted.sum())  # NaN on the rank with no counted row.


def with_gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return slope.square().mean()


RECIPES = {
    "a rank has no rows": Recipe(regression(Normed), options=GLOBAL),
    "one row each": Recipe(regression(flat, count=12), batch_size=3, epochs=1, options=GLOBAL),
    "no weights": Recipe(regression(lambda: Normed(affine=False, momentum=None)), options=GLOBAL),
    "no running statistics": Recipe(regression(lambda: Normed(track_running_stats=False)), options=GLOBAL),
    "SyncBatchNorm": Recipe(regression(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(Normed()))),
    "a rank has no targets": Recipe(
        Task(Normed, labelled, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])),
        options=GLOBAL,
    ),
    "a rank's loss is NaN": Recipe(Task(Normed, labelled, weighted), options=GLOBAL),
    "second derivatives": Recipe(regression(Normed, with_gradient_penalty), epochs=1, options=GLOBAL),
    "recomputed": Recipe(regression(Normed), options={"recompute": True, **GLOBAL}),
    "recomputed, and a rank's loss is NaN": Recipe(
        Task(Normed, labelled, weighted), epochs=1, options={"recompute": True, **GLOBAL}
    ),
    "each rank's own rows": Recipe(regression(Normed, count=11), options=JOINED),
    "plain loop": Recipe(
        regression(Normed, count=12), plain_loop=True, accumulate=2, no_sync=True, options=GLOBAL
    ),
}


@pytest.mark.slow
@on(["shm", "gloo"], [3])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_global_statistics(crew, strategy, recipe):
    assert_parity(crew, recipe, strategy)


@on(["gloo"], [2])
@pytest.mark.parametrize("strategy", [*STRATEGIES[1:3], "auto"])
def test_sync_batch_norm_under_other_strategies(crew, strategy):
    assert_parity(crew, RECIPES["SyncBatchNorm"], strategy)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@on(["shm"], [2])
def test_global_statistics_on_cuda(crew):
    assert_parity(crew, dataclasses.replace(RECIPES["one row each"], device="cuda", batch_size=6), "zero3")


def warned(comm, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with sw.distribute(Normed(), **options) as run:
            for batch in run.batches(rows(8), 4):
                run.backward(squared_error, batch)
    return [str(each.message) for each in caught if each.category is sw.ShardwiseWarning]


@on(["gloo"], [2])
def test_only_statistics_of_a_micro_batch_that_were_not_asked_for_get_a_warning(crew):
    for (text,) in crew.run(warned, {"micro_batches": 2, **JOINED}):
        assert "blocks.0.1" in text
        assert "micro-batch" in text
    for options in ({}, GLOBAL, {"batch_norm": "local", "micro_batches": 2}, {"batch": "local"}):
        assert crew.run(warned, options) == [[], []]


def own_statistics(comm):
    torch.manual_seed(0)
    plain, x = flat(), torch.randn(6, 5)
    with sw.distribute(model := copy.deepcopy(plain), batch_norm="local") as run:
        (y := model(run.split(x))).sum().backward()
        torch.testing.assert_close(run.gather(y)[3:], copy.deepcopy(plain)(x[3:]))
        torch.testing.assert_close(run.gather(y)[:3], plain(x[:3]))
        torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


@on(["shm"], [2])
def test_local_statistics_are_each_rank_s_and_the_first_one_s_are_kept(crew):
    crew.run(own_statistics)


def of_different_lengths(comm):
    torch.manual_seed(0)
    plain, parts = nn.BatchNorm1d(3), [torch.randn(2, 3, 4), torch.randn(1, 3, 5)]
    with sw.distribute(model := copy.deepcopy(plain)):
        expected = plain(torch.cat([each.movedim(1, -1).flatten(0, 1) for each in parts])).split([8, 5])
        for _ in range(2):
            torch.testing.assert_close(
                model(parts[comm.rank]).movedim(1, -1).flatten(0, 1), expected[comm.rank]
            )


@on(["shm"], [2])
def test_a_plain_loop_on_each_rank_s_own_rows_has_global_statistics_too(crew):
    crew.run(of_different_lengths)


@on(["gloo"], [3])
def test_a_rank_that_would_skip_a_norm_with_global_statistics_is_told(crew):
    def train(comm):
        with sw.distribute(Normed(), **JOINED) as run, pytest.raises(sw.UsageError, match="without rows"):
            run.backward(squared_error, next(iter(run.batches(rows(2), 2))))

    crew.run(train)


@on(["gloo"], [2])
def test_ranks_at_different_norms_are_told(crew):
    def train(comm):
        with (
            pytest.raises(sw.UsageError, match=r"(?=.*blocks\.0\.1).*blocks\.1\.1"),
            sw.distribute(Normed(), **JOINED) as run,
        ):
            run.backward(lambda model, x: model.blocks[comm.rank](x).mean(), torch.ones(2, 4, 3, 3))

    crew.run(train)


@on(["gloo"], [2])
def test_a_copy_and_a_gathered_model_need_no_other_rank(crew):
    def train(comm):
        model, x = Normed(), torch.randn(3, 5)
        with sw.distribute(model, strategy="ddp", **GLOBAL) as run:
            twin = copy.deepcopy(model)
            with run.gathered():
                if comm.rank == 0:
                    torch.testing.assert_close(twin(x), model(x))
                    assert (
                        twin.blocks[1][1].num_batches_tracked == model.blocks[1][1].num_batches_tracked == 1
                    )

    crew.run(train)


def test_an_embedding_that_renormalises_its_rows_is_told():
    with pytest.warns(sw.ShardwiseWarning, match="max_norm"):
        sw.spawn(
            lambda _: sw.distribute(nn.Embedding(5, 3, max_norm=1), strategy="ddp", batch="local").close(),
            2,
            "threads",
        )
