"""A change to the model between steps gives one process's result, or an error with a remedy."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import shardwise as sw
from tests.crew import on
from tests.training.parity import assert_parity, sgd, train


def swap(model):
    model[0], model[2] = model[2], model[0]


def prune_for_good(model):
    prune.remove(prune.l1_unstructured(model[0], "weight", 0.3), "weight")


MOVES = {
    "pruning": lambda model: prune.l1_unstructured(model[0], "weight", 0.3),
    "a parametrisation": lambda model: parametrize.register_parametrization(model[0], "weight", nn.Tanh()),
    "swapping layers": swap,
    "removing a layer": lambda model: model.pop(2),
    "wrapping a layer": lambda model: model.__setitem__(0, nn.Sequential(model[0], nn.Tanh())),
}
KEEP_NAMES = {
    "pruning for good": prune_for_good,
    "another activation": lambda model: model.__setitem__(1, nn.ReLU()),
    "a buffer": lambda model: model.register_buffer("scale", torch.ones_like(model[0].bias)),
}
REFUSED = {
    "tying": lambda model: setattr(model[2], "weight", model[0].weight),
    "new parameters": lambda model: nn.utils.parametrizations.weight_norm(model[0]),
}
CHANGES = MOVES | KEEP_NAMES | REFUSED


def change_between_steps(world, name, folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    run = world.distribute(model, optimizer := sgd(model.parameters()))
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    for step in range(3):
        if step == 1:
            CHANGES[name](model)
        if step == 2 and world.strategy:
            run.save(folder)
            run.load(folder)
        run.backward(lambda model, x: model(x).square().mean(), run.split(x) if world.strategy else x)
        optimizer.step()
        optimizer.zero_grad()


def refused(comm, script, strategy):
    with pytest.raises(sw.UsageError, match=r"after sw\.distribute.*Change the model"):
        train(script, strategy, comm.rank)


@pytest.mark.slow
@on(["shm", "gloo"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero3", "tp=2", "pp=2"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps(crew, tmp_path, strategy, name):
    script = functools.partial(change_between_steps, name=name, folder=tmp_path)
    if name in REFUSED or (name in MOVES and "=" in strategy):
        crew.run(refused, script, strategy)
    else:
        assert_parity(crew, script, strategy)
