"""In time the ranks stop waiting to hear that they agree. The result is the same, or they are named."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise as sw
from shardwise.comm.agreement import STEADY
from tests.crew import on
from tests.training.models import Block
from tests.training.parity import adamw, assert_parity, sgd

LATE, ROWS = STEADY + 4, 6
STEPS = LATE + 3


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.extra = nn.ModuleList(Block() for _ in range(2)), Block()
        self.uses_extra = self.centres = False
        self.error = None

    def forward(self, x):
        if self.error:
            raise self.error
        for block in self.blocks:
            x = block(x)
        x = x - x.mean(0) if self.centres else x
        return self.extra(x) if self.uses_extra else x


class Routed(Layers):
    """Only rows with a large first value go through the extra block, and none has one until late."""

    def forward(self, x):
        chosen, result = x[:, 0] > 50, super().forward(x)
        return torch.where(chosen[:, None], self.extra(x), result) if chosen.any() else result


class Caching(Layers):
    """Like a rotary embedding, it keeps a table for the last length that it was given."""

    length = None

    def forward(self, x):
        if x.shape[1] != self.length:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1]).cos()[:, None]
        return super().forward(x * self.table)


def samples(count=STEPS * ROWS):
    return torch.randn(count, 7, generator=torch.Generator().manual_seed(0))


def loss_fn(model, x):
    return model(x).square().mean()


def training(world, event, plain_loop=False, model=Layers, rows=None):
    """`event` comes before each step, and may return another batch."""
    model = model()
    run = world.distribute(model, optimizer := adamw(model.parameters()))
    for step, x in enumerate(run.batches(list(samples() if rows is None else rows), ROWS)):
        changed = event(world, model, step, x)
        world.train_on(x if changed is None else changed, loss_fn, model, optimizer, plain_loop)


def nothing(world, model, step, x):
    pass


def a_new_block(world, model, step, x):
    model.uses_extra = step >= LATE


def rows_begin_to_interact(world, model, step, x):
    model.centres = step >= LATE


def all_begin_to_draw(world, model, step, x):
    return x + torch.randn_like(x) if step >= LATE else None


def the_first_rank_draws_alone(world, model, step, x):
    if step == LATE and world.rank == 0:
        torch.rand(3)
    return x + torch.randn_like(x) if step == LATE + 1 else None


def the_first_rank_adds_a_hook(world, model, step, x):
    if step == LATE and world.rank == 0:
        next(model.parameters()).register_hook(lambda gradient: None)


def a_hook_comes(world, model, step, x):
    if step == LATE:
        next(model.parameters()).register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))


@on(["gloo"], [3])
@pytest.mark.parametrize(("strategy", "plain_loop"), [("zero3", False), ("ddp", True)])
@pytest.mark.parametrize(
    "event",
    [
        a_new_block,
        rows_begin_to_interact,
        all_begin_to_draw,
        the_first_rank_draws_alone,
        a_hook_comes,
        the_first_rank_adds_a_hook,
    ],
)
def test_a_late_change_gives_one_devices_result(crew, strategy, plain_loop, event):
    assert_parity(crew, functools.partial(training, event=event, plain_loop=plain_loop), strategy)


def with_a_sample(world, plain_loop):
    model = Caching()
    run = world.distribute(model, optimizer := adamw(model.parameters()))
    for step, x in enumerate(run.batches(list(samples(STEPS * ROWS * 2).view(-1, 2, 7)), ROWS)):
        with run.gathered() if step == LATE and world.strategy == "zero3" else contextlib.nullcontext():
            if step == LATE and world.rank == 0:
                torch.no_grad()(model)(torch.ones(1, 3, 7))
        world.train_on(x, loss_fn, model, optimizer, plain_loop)


@on(["gloo"], [3])
@pytest.mark.parametrize(("strategy", "plain_loop"), [("zero3", False), ("ddp", False), ("ddp", True)])
def test_so_does_a_sample_that_changes_one_ranks_cache(crew, strategy, plain_loop):
    assert_parity(crew, functools.partial(with_a_sample, plain_loop=plain_loop), strategy)


@on(["gloo"], [3])
def test_the_ranks_return_to_lockstep_together(crew):
    def task(comm):
        model, steady = Layers(), []
        with sw.distribute(model, strategy="ddp", timeout=20) as run:
            for step, x in enumerate(run.batches(samples(2 * LATE * ROWS), ROWS)):
                if step == LATE and run.rank == 0:
                    torch.no_grad()(model)(torch.ones(1, 7))
                run.backward(loss_fn, x)
                steady.append(run._engine._scheduler.is_steady)
        return steady

    for steady in crew.run(task):
        assert [steady[at] for at in (0, LATE - 1, LATE, -1)] == [False, True, False, True]


def out_of_memory_once(world):
    model = Layers()
    run = world.distribute(model, optimizer := adamw(model.parameters()))
    for step, x in enumerate(run.batches(list(samples()), ROWS)):
        model.error = torch.OutOfMemoryError(f"on GPU {world.rank}") if step == LATE else None
        with contextlib.suppress(torch.OutOfMemoryError):
            world.train_on(x, loss_fn, model, optimizer, False)


@on(["gloo"], [3])
def test_so_does_an_error_that_every_rank_catches(crew):
    assert_parity(crew, out_of_memory_once, "ddp")


@on(["gloo"], [3])
@pytest.mark.parametrize("last", [1, 4])
def test_so_does_a_short_last_batch(crew, last):
    assert_parity(crew, functools.partial(training, event=nothing, rows=samples(LATE * ROWS + last)), "zero3")


@on(["gloo"], [3])
@pytest.mark.parametrize("plain_loop", [False, True])
def test_a_model_that_goes_by_its_rows_values_is_still_served(crew, plain_loop):
    rows = samples()
    rows[LATE * ROWS, 0] = 60
    script = functools.partial(training, event=nothing, plain_loop=plain_loop, model=Routed, rows=rows)
    assert_parity(crew, script, "zero3")


def error_of(comm, step_of, strategy="zero3", batches=lambda run: run.batches(samples(), ROWS), model=Layers):
    torch.manual_seed(0)
    with pytest.raises(sw.ShardwiseError) as caught:  # noqa: PT012
        model = model()
        with sw.distribute(model, optimizer := adamw(model.parameters()), strategy, timeout=20) as run:
            for step, x in enumerate(batches(run)):
                step_of(run, model, step, x)
                optimizer.step()
                optimizer.zero_grad()
    return str(caught.value)


def assert_all_fail(message, step_of, **options):
    """A failure ends the job, so these ranks are started anew."""
    for error in sw.spawn(lambda comm: error_of(comm, step_of, **options), 2, "gloo", timeout=60):
        assert message in error


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [pytest.param(LATE, marks=pytest.mark.full), STEPS - 1], ids=["late", "last"]
)
def test_a_rank_that_takes_another_path_is_named(step):
    def step_of(run, model, at, x):
        model.uses_extra = at == step and run.rank == 1
        run.backward(loss_fn, x)

    assert_all_fail("rank 1 used other parameters than before", step_of, strategy="ddp")


@pytest.mark.slow
def test_so_is_the_error_that_a_block_raises_on_one_rank():
    ids = torch.zeros(STEPS * ROWS, dtype=torch.int64)
    ids[LATE * ROWS + ROWS - 1] = 99
    assert_all_fail(
        "raised IndexError(",
        lambda run, model, step, x: run.backward(loss_fn, x),
        batches=lambda run: run.batches(ids, ROWS),
        model=lambda: nn.Sequential(nn.Embedding(5, 7), Layers()),
    )


@pytest.mark.slow
@pytest.mark.full
def test_so_is_a_loader_that_comes_to_differ():
    def batches(run):
        order = [(at + (run.rank and at >= LATE * ROWS)) % (STEPS * ROWS) for at in range(STEPS * ROWS)]
        return run.batches(DataLoader(TensorDataset(samples()), ROWS, sampler=order))

    assert_all_fail(
        f"batch {LATE} is not the same on rank 1",
        lambda run, _, __, x: run.backward(loss_fn, *x),
        batches=batches,
    )


@on(["gloo"], [3])
def test_replicas_that_drift_apart_late_are_found(crew):
    def step_of(run, model, step, x):
        if step == STEADY and run.rank == 1:
            next(model.parameters()).data.add_(1)
        run.backward(loss_fn, x)

    for error in crew.run(error_of, step_of, "ddp", lambda run: run.batches(samples(20 * ROWS), ROWS)):
        assert "have drifted apart: on rank 1" in error


@pytest.mark.parametrize("others", [[], [sgd], [torch.optim.Adafactor]], ids=["alone", "sgd", "adafactor"])
@pytest.mark.parametrize("first", [adamw, sgd])
def test_a_late_overflow_reaches_no_optimizer_and_is_saved_though_unread(tmp_path, first, others):
    def script(comm, stop):
        torch.manual_seed(0)
        model = Layers()
        optimizers = [first(model.parameters()), *(make(model.blocks[0].parameters()) for make in others)]
        with sw.distribute(model, optimizers, precision="fp16") as run:
            start = (run.load(tmp_path, missing_ok=True) or {"step": 0})["step"]
            for step in range(start, stop):
                before, factor = run.full_state_dict(), 1e6 if step == LATE else 1e-2
                run.backward(lambda model, x: loss_fn(model, x) * factor, samples(ROWS))  # noqa: B023
                for optimizer in optimizers:
                    optimizer.step()
                model.zero_grad()
                is_same = all(map(torch.equal, before.values(), run.full_state_dict().values()))
                assert (is_same, run.skipped_steps) == (step == LATE, step >= LATE)
            run.save(tmp_path, {"step": stop})
            return run.loss_scale

    assert sw.spawn(functools.partial(script, stop=LATE + 1), 1, "threads", timeout=60) == [2**16]
    with pytest.warns(sw.ShardwiseWarning, match="A step was skipped"):
        assert sw.spawn(functools.partial(script, stop=STEPS), 1, "threads", timeout=60) == [2**15]
