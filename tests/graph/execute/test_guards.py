"""The ways in which a step can reach a value, each of which a snapshot must see."""

import argparse
import dataclasses
import fractions
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Independent, Normal

from shardwise.graph.trace.guards import snapshot

SETTINGS = {}


class Base(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SETTINGS["gain"]


class Derived(Base):
    def forward(self, x):
        return super().forward(x) + 1


class Reversal(torch.autograd.Function):
    strength = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -Reversal.strength * gradient


class Table:
    def __init__(self, value):
        self._values, self._factor = {"gain": value}, 1

    def __getitem__(self, key):
        return self._values[key]

    def __rmul__(self, other):
        return other * self._factor


@dataclasses.dataclass(slots=True)
class Fields:
    unnamed: int


class Tagged(dict):
    pass


def a_base_class(model, value):
    SETTINGS["gain"] = value
    model.append(Derived(1, 1))
    return lambda model, batch: model(batch)


def a_module_hook(model, value):
    model[0].register_forward_hook(lambda module, inputs, output: output * value)
    model[0]._forward_hooks[0] = model[0]._forward_hooks.popitem()[1]  # as if it were the same hook
    return lambda model, batch: model(batch)


def a_gradient_hook(model, value):
    model[0].weight.register_hook(lambda gradient: gradient * value)
    return lambda model, batch: model(batch)


def a_custom_backward(model, value):
    Reversal.strength = value
    return lambda model, batch: Reversal.apply(model(batch))


def an_indexed_object(model, value):
    table = Table(value)
    return lambda model, batch: model(batch) * table["gain"]


def a_dict_with_attributes(model, value):
    table = Tagged()
    table.gain = value
    return lambda model, batch: model(batch) * table.gain


def a_functions_attribute(model, value):
    def loss_fn(model, batch):
        return model(batch) * loss_fn.gain

    loss_fn.gain = value
    return loss_fn


def a_librarys_method(model, value):
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters(), lr=value), 1)
    return lambda model, batch: model(batch) * scheduler.get_last_lr()[0]


def a_slice(model, value):
    columns = slice(value)
    return lambda model, batch: model(batch)[:, columns]


def a_fraction(model, value):
    share = fractions.Fraction(1, value)
    return lambda model, batch: model(batch) * float(share)


def a_builtin_method(model, value):
    reduce = torch.Tensor.sum if value == 1 else torch.Tensor.mean
    return lambda model, batch: reduce(model(batch))


def a_module_loaded_from_a_path(model, value):
    config = types.ModuleType("config")
    config.__file__, config.gain = __file__, value
    return lambda model, batch: model(batch) * config.gain


def a_name_that_is_worked_out(model, value):
    arguments, term = argparse.Namespace(weight_of_error=value), "error"
    return lambda model, batch: model(batch) * getattr(arguments, f"weight_of_{term}")


def all_attributes_in_a_helper(model, value):
    def total(settings):
        return sum(vars(settings).values())

    settings = types.SimpleNamespace(unnamed=value)
    return lambda model, batch: model(batch) * total(settings)


def all_fields(model, value):
    settings = Fields(value)
    return lambda model, batch: model(batch, **dataclasses.asdict(settings))


def nested_fields(model, value):
    settings = Fields(Fields(np.array([value])))
    return lambda model, batch: model(batch, **dataclasses.asdict(settings))


def an_operator(model, value):
    table = Table(0)
    table._factor = value
    return lambda model, batch: model(batch) * table


def an_import_inside(model, value):
    def loss_fn(model, batch):
        from tests.graph.execute.test_guards import IMPORTED

        return model(batch) * IMPORTED

    sys.modules[__name__].IMPORTED = value
    return loss_fn


def installed_code(model, value):
    def loss_fn(self, model, batch):
        return model(batch) * self.gain

    loss_fn.__code__ = loss_fn.__code__.replace(co_filename=pytest.__file__)
    return types.MethodType(loss_fn, types.SimpleNamespace(gain=value))


@pytest.mark.parametrize(
    "way",
    [
        a_base_class,
        a_module_hook,
        a_gradient_hook,
        a_custom_backward,
        an_indexed_object,
        a_dict_with_attributes,
        a_functions_attribute,
        a_librarys_method,
        a_slice,
        a_fraction,
        a_builtin_method,
        a_module_loaded_from_a_path,
        a_name_that_is_worked_out,
        all_attributes_in_a_helper,
        all_fields,
        nested_fields,
        an_operator,
        an_import_inside,
        installed_code,
    ],
)
def test_a_change_is_seen_and_nothing_else(way):
    def values(value):
        model = nn.Sequential(nn.Linear(1, 1))
        return snapshot(way(model, value), model, torch.device("cpu")).values

    assert values(1) != values(2)
    assert values(2) == values(2)


def test_the_tensors_of_a_librarys_object_are_inputs():
    prior = Independent(Normal(torch.zeros(3), torch.ones(3)), 1)
    found = snapshot(lambda model, batch: prior.log_prob(batch), nn.Linear(1, 1), torch.device("cpu"))
    assert {id(prior.base_dist.loc), id(prior.base_dist.scale)} <= set(map(id, found.tensors.values()))


def test_a_trainers_own_progress_is_no_change():
    class Trainer:
        def __init__(self):
            self.model, self.step, self.losses = nn.Linear(1, 1), 0, []
            self.optimizer = torch.optim.Adam(self.model.parameters())
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

        @torch.autocast("cpu", enabled=False)
        def loss(self, model, batch):
            batch = batch * getattr(self.optimizer, "gain", batch[0])
            return model(batch).sum() * self.optimizer.defaults["lr"] * self.scheduler.gamma

    trainer, seen = Trainer(), []
    for trainer.step in range(2):
        seen.append(snapshot(trainer.loss, trainer.model, torch.device("cpu")).values)
        trainer.losses.append(trainer.loss(trainer.model, torch.ones(1)))
        trainer.losses[-1].backward()
        trainer.optimizer.step()
        trainer.scheduler.step()
    assert seen[0] == seen[1]
