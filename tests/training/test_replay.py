"""Steady steps replay the order of their collectives, and ranks that leave it get one device's result."""

import functools

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.eager import scheduler
from tests.crew import on
from tests.global_batch.test_blocks import logged
from tests.training.models import Block, Net, squared_error
from tests.training.parity import adamw, assert_parity

STEADY, ROWS = 4, 6
USUAL = ((0, 1, 2),) * 2
CHANGES = {
    "one rank skips a block": ((0, 1, 2), (0, 2)),
    "all ranks skip a block": ((0, 2),) * 2,
    "one rank takes a new block": ((0, 1, 2), (0, 3, 1, 2)),
    "all ranks take a new block": ((3, 0, 1, 2),) * 2,
    "the ranks go in opposite orders": ((0, 1, 2), (2, 1, 0)),
    "one rank repeats a block": ((0, 1, 2, 0, 1), (0, 1, 2)),
    "one rank has no rows": ((0, 1, 2), None),
}


class Paths(nn.Module):
    """Its blocks are groups of their own. The two heads share one, and a path uses only one of them."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.heads = nn.ParameterList(torch.randn(7) for _ in range(2))

    def forward(self, x, path):
        for index in path:
            x = self.blocks[index](x)
        return (x * self.heads[len(path) % 2]).square().mean()


def with_a_late_change(world, ranks, change, plain_loop):
    """Half of the ranks take each path. Adam would move a parameter that was given a gradient of zeros."""
    model = Paths()
    run = world.distribute(model, optimizer := adamw(model.parameters()), batch="local")
    for step, paths in enumerate([USUAL] * STEADY + [change] + [USUAL] * 2):
        rows = torch.randn(ranks, ROWS, 7, generator=torch.Generator().manual_seed(step))
        own = [(rows[rank], paths[rank % 2]) for rank in range(ranks)]
        if not world.strategy:
            torch.stack([model(*each) for each in own if each[1]]).mean().backward()
        elif plain_loop:
            model(*own[world.rank]).backward()
        else:
            x, path = own[world.rank]
            run.backward(functools.partial(Paths.__call__, path=path), x if path else x[:0])
        world.step(optimizer)
        optimizer.zero_grad()


@on(["gloo"], [3])
@pytest.mark.parametrize("strategy", ["zero3", "ddp", "zero1"])
@pytest.mark.parametrize("change", CHANGES)
def test_ranks_that_leave_the_order_are_served(crew, strategy, change):
    script = functools.partial(with_a_late_change, ranks=crew.size, change=CHANGES[change], plain_loop=False)
    assert_parity(crew, script, strategy)


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero3", "ddp"])
@pytest.mark.parametrize("change", [name for name, paths in CHANGES.items() if None not in paths])
def test_so_are_those_of_a_plain_loop(crew, strategy, change):
    assert_parity(
        crew,
        functools.partial(with_a_late_change, ranks=crew.size, change=CHANGES[change], plain_loop=True),
        strategy,
    )


def with_a_late_penalty(world):
    """One rank reads a weight after the loss is summed, and so joins the reductions before its backward."""
    model = Net()
    run = world.distribute(model, optimizer := adamw(model.parameters()))

    def loss_fn(model, batch):
        loss = squared_error(model, batch)
        if step == STEADY and world.rank == 0:
            model.stem.weight.norm().item()
        return loss

    for step in range(STEADY + 2):
        batch = torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(step)).split([5, 3], 1)
        world.train_on(run.split(batch) if world.strategy else batch, loss_fn, model, optimizer, False)


@on(["gloo"], [3])
def test_a_rank_that_is_still_in_forward_scales_its_shards_as_the_others_do(crew):
    assert_parity(crew, with_a_late_penalty, "zero3")


def replays_in(pattern):
    """How many steps were given the collectives of another kind of step."""

    def script(comm):
        torch.manual_seed(0)
        with sw.distribute(Paths(), strategy="zero3", batch="local") as run:
            for path in pattern:
                run.backward(functools.partial(Paths.__call__, path=path), torch.ones(2, 7))

    with logged(scheduler.__name__.removeprefix("shardwise.")) as records:
        sw.spawn(script, 2, "threads", timeout=60)
    return len(records) // 2


def test_steps_that_take_turns_soon_stop_being_replayed():
    critic, generator = (0, 1, 2), (3,)
    assert replays_in([critic, generator] * 4) == 0
    assert replays_in(([critic] * 3 + [generator]) * 4) == 1
