"""Nothing piles up over the steps, and a step's work grows no faster than the number of parameter tensors."""

import gc
import itertools
import sys
import time

import psutil
import pytest
import torch
from torch import nn

import shardwise as sw
from tests.crew import on

WIDTH = 4


class Flat(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(WIDTH) for _ in range(tensors))

    def forward(self, x):
        for weight in self.weights:
            x = x * weight
        return x


def deep(tensors):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(tensors // 2)))


def loss_fn(model, batch):
    return model(batch).square().mean()


def steps(run, optimizer, lengths):
    """Trains one step for each `next`, through epoch after epoch."""
    samples = [torch.ones(length, WIDTH) for length in lengths for _ in range(4)]
    batches = run.batches(samples, 4)
    for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
        run.backward(loss_fn, batch)
        run.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def advance(training, count):
    for _ in itertools.islice(training, count):
        pass


def census(run):
    """The least of a few counts. A rank that has just waited may hold its watchdog's survey for a moment,
    with a string for each communicator that this process has ever had. A leak is there at every count."""
    run.comm.barrier()
    counts = []
    for _ in range(3):
        counts.append(count_once())
        time.sleep(0.1)
    return {kind: min(each[kind] for each in counts) for kind in counts[0]}


def count_once():
    sys._clear_type_cache()  # It slowly fills with the names that C++ has looked up.
    gc.collect()
    things = gc.get_objects()
    return {
        "objects": len(things),
        "blocks": sys.getallocatedblocks(),  # With the numbers and strings that the collector does not list.
        "tensors": sum(issubclass(type(thing), torch.Tensor) for thing in things),
        "descriptors": psutil.Process().num_fds(),
    }


def growth(comm, strategy, last):
    model = deep(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    with sw.distribute(model, optimizer, strategy) as run:
        training = steps(run, optimizer, [2, 3, 4, 5, 6])
        advance(training, 100)
        census(run)
        early = census(run)
        advance(training, last - 100)
        return {kind: count - early[kind] for kind, count in census(run).items()}


def assert_flat(crew, strategy, last):
    """Threads and the watchdog's connections come and go. A leak would be one or more in each step."""
    for grown in crew.run(growth, strategy, last):
        assert grown["tensors"] <= 0, grown
        assert grown["descriptors"] <= 4, grown
        assert max(grown["objects"], grown["blocks"]) < (last - 100) / 2, grown


@pytest.mark.full
@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero3", "pp=2"])
def test_nothing_piles_up(crew, strategy):
    assert_flat(crew, strategy, 400)


@pytest.mark.full
@on(["gloo"], [2])
@pytest.mark.parametrize("strategy", ["zero3", "tp=2"])
def test_nothing_piles_up_in_a_long_run(crew, strategy):
    assert_flat(crew, strategy, 2000)


def calls_in_a_step(comm, build, tensors, strategy):
    model, calls = build(tensors), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def count(frame, event, _):
        nonlocal calls
        # How often a rank looks for another depends on when that arrives.
        calls += event == "call" and frame.f_back.f_code.co_name != "wait"

    with sw.distribute(model, optimizer, strategy) as run:
        training = steps(run, optimizer, [2] * 4)
        advance(training, 2)
        sys.setprofile(count)
        try:
            next(training)
        finally:
            sys.setprofile(None)
    return calls


CASES = [
    *itertools.product([deep, Flat], ["ddp", "zero3"]),
    pytest.param(deep, "pp=2", marks=pytest.mark.slow),
]


@on(["gloo"], [2])
@pytest.mark.parametrize(("build", "strategy"), CASES)
def test_ten_times_the_tensors_take_at_most_ten_times_the_calls(crew, build, strategy):
    few, many = (crew.run(calls_in_a_step, build, tensors, strategy) for tensors in (32, 320))
    assert sum(few) < sum(many) <= 10 * sum(few)
