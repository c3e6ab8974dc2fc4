"""In time the ranks stop waiting to hear that they agree. The result is the same, or they are named."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise as sw
from shardwise.comm.agreement import STEADY
from tests.crew import on
from tests.training.models import Block
from tests.training.parity import adamw, assert_parity

LATE, ROWS = STEADY + 4, 6
STEPS = LATE + 3


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.extra = nn.ModuleList(Block() for _ in range(2)), Block()
        self.uses_extra = self.centres = False

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x = x - x.mean(0) if self.centres else x
        return self.extra(x) if self.uses_extra else x


class Routed(Layers):
    """Only rows with a large first value go through the extra block, and none has one until late."""

    def forward(self, x):
        chosen, result = x[:, 0] > 50, super().forward(x)
        return torch.where(chosen[:, None], self.extra(x), result) if chosen.any() else result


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
    if step in (LATE, LATE + 1) and world.rank == 0:
        torch.rand(3), random.random()
    return x + torch.randn_like(x) if step == LATE + 2 else None


def a_hook_comes(world, model, step, x):
    if step == LATE:
        next(model.parameters()).register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))


@on(["gloo"], [3])
@pytest.mark.parametrize(("strategy", "plain_loop"), [("zero3", False), ("ddp", True)])
@pytest.mark.parametrize(
    "event",
    [a_new_block, rows_begin_to_interact, all_begin_to_draw, the_first_rank_draws_alone, a_hook_comes],
)
def test_a_late_change_gives_one_devices_result(crew, strategy, plain_loop, event):
    assert_parity(crew, functools.partial(training, event=event, plain_loop=plain_loop), strategy)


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


@on(["gloo"], [3])
def test_so_are_ranks_that_draw_different_numbers(crew):
    def step_of(run, model, step, x):
        if step == LATE and run.rank == 0:
            random.random()
        run.backward(loss_fn, x * random.random() if step > LATE else x)

    for error in crew.run(error_of, step_of):
        assert "drew from the global python generator alone" in error


@pytest.mark.slow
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
