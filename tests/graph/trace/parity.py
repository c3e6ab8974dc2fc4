"""Holds a replayed graph to plain eager torch."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

from shardwise.graph import capture


def assert_replays(graph, loss_fn, model, batch):
    """Compares the loss, every gradient and every buffer, on two copies of `model`."""
    eager, replayed = copy.deepcopy(model), copy.deepcopy(model)
    loss = loss_fn(eager, copy.deepcopy(batch))
    loss.backward()
    step = graph.replay(replayed, copy.deepcopy(batch))
    assert_close(step.loss, loss)
    assert_close(dict(step.gradients), gradients_of(eager))
    assert_close(replayed.state_dict(), eager.state_dict())
    return step


def assert_captures(loss_fn, model, batch, **options):
    graph = capture(loss_fn, model, batch, **options)
    assert_replays(graph, loss_fn, model, batch)
    return graph


def gradients_of(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def operators(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


def square(model, batch):
    return model(batch).square().mean()


def rows(count=5):
    return torch.randn(count, 4)
