"""A parameter is split along whichever dimension divides evenly."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardwise as sw
from shardwise.layout import ShardSpec
from tests.crew import on
from tests.training.models import regression, rows, squared_error
from tests.training.parity import Recipe, adamw, assert_parity, whole


class TwoExperts(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed, self.head = nn.Linear(5, width), nn.Linear(width, 3)
        self.up = nn.Parameter(torch.randn(2, width, 2 * width + 4) / width**0.5)
        self.down = nn.Parameter(torch.randn(2, 2 * width + 4, width) / width**0.5)

    def forward(self, x):
        return self.head(((self.embed(x) @ self.up).tanh() @ self.down).mean(0))


class OwnAdam(torch.optim.AdamW):
    """A subclass steps the sharded tensors themselves."""


@pytest.mark.parametrize(
    ("shape", "ranks", "dim"),
    [
        ((768, 3072), 8, 0),
        ((50257, 768), 512, 0),
        ((8, 28672, 4096), 8, 0),
        ((8, 28672, 4096), 64, 1),
        ((1, 197, 768), 64, 2),
        ((5, 7), 2, 1),
        ((0, 4), 3, 0),
    ],
)
def test_the_first_dimension_that_divides_nearly_evenly_is_split(shape, ranks, dim):
    assert ShardSpec.for_parameter(shape, ranks).dim == dim


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 7))
def test_the_shards_make_up_the_whole(shape, ranks):
    tensor = torch.arange(math.prod(shape)).view(shape)
    for spec in (ShardSpec.for_parameter(shape, ranks), ShardSpec.balanced(shape[0], ranks)):
        shards = [tensor[spec.index(rank)] for rank in range(ranks)]
        assert [shard.shape for shard in shards] == [spec.shard_shape(shape, rank) for rank in range(ranks)]
        assert torch.equal(torch.cat(shards, spec.dim), tensor)


def shares_held(comm, strategy):
    model = TwoExperts()
    optimizer = adamw(model.parameters())
    total = sum(parameter.nbytes for parameter in model.parameters())
    with sw.distribute(model, optimizer, strategy) as run:
        for batch in run.batches(rows(6), 6):
            run.backward(squared_error, batch)
            optimizer.step()
        kinds = zip(*((p, p.grad, optimizer.state[p]["exp_avg"]) for p in model.parameters()), strict=True)
        return [sum(each.to_local().nbytes for each in kind) * comm.world_size / total for kind in kinds]


@on(["shm", "gloo"], [3])
@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_two_stacked_experts_rest_evenly_on_three_ranks(crew, strategy):
    assert max(map(max, crew.run(shares_held, strategy))) < 1.05


def shares_under_a_plan(_):
    model = TwoExperts()
    with sw.distribute(model, strategy="fsdp=3,tp=2") as run:
        before = sum(each.to_local().numel() for each in (model.up, model.down))
        for batch in run.batches(rows(6), 6):
            run.backward(squared_error, batch)

        return before, model.up.to_local().numel(), model.down.to_local().numel()


@pytest.mark.slow
def test_and_on_the_ranks_that_shard_a_piece_under_a_plan():
    table = sw.spawn(shares_under_a_plan, 6, "threads", timeout=120)
    for sizes in zip(*table, strict=True):
        assert max(sizes) < 1.05 * sum(sizes) / 6


@pytest.mark.slow
@on(["shm", "gloo"], [3])
@pytest.mark.parametrize("strategy", ["zero1", "zero3"])
@pytest.mark.parametrize(
    "optimizer",
    [adamw, functools.partial(adamw, fused=True), functools.partial(OwnAdam, lr=0.01, eps=1e-3, fused=True)],
    ids=["default", "fused", "subclass"],
)
def test_they_train_as_on_one_device(crew, strategy, optimizer):
    recipe = Recipe(regression(TwoExperts), optimizer, accumulate=2, no_sync=True, clip=0.5)
    assert_parity(crew, recipe, strategy)


@pytest.mark.slow
@pytest.mark.parametrize("sync", [None, sw.sync.LocalSGD(2, compress=sw.sync.Compress("bf16"))], ids=str)
def test_a_checkpoint_that_split_every_parameter_by_rows_resumes(tmp_path, monkeypatch, sync):
    def script(_, resuming):
        model = TwoExperts(9)
        optimizer = adamw(model.parameters())
        with sw.distribute(model, optimizer, "dp=2,fsdp=3", sync=sync) as run:
            if resuming:
                run.load(tmp_path)
            else:
                for batch in run.batches(rows(18), 6):
                    run.backward(squared_error, batch)
                    optimizer.step()
                run.save(tmp_path)
            return model.up.placements[-1].dim, whole(model.up), whole(optimizer.state[model.up]["exp_avg"])

    with monkeypatch.context() as patch:
        patch.setattr("shardwise.layout.shard_spec._EVEN_ENOUGH", math.inf)
        saved = sw.spawn(lambda comm: script(comm, False), 6, "threads", timeout=60)
    loaded = sw.spawn(lambda comm: script(comm, True), 6, "threads", timeout=60)

    for (dim_then, *then), (dim_now, *now) in zip(saved, loaded, strict=True):
        assert (dim_then, dim_now) == (0, 1)
        torch.testing.assert_close(now, then, rtol=0, atol=0)
