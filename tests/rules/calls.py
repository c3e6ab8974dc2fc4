"""Shorthand for building calls in tests."""

import torch

from shardwise.rules.call import Call
from shardwise.rules.registry import rule_for
from shardwise.rules.strategy import strategies

aten = torch.ops.aten


def x(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def call_of(op, *args, **kwargs):
    return Call.of(op, args, kwargs, op(*args, **kwargs))


def rule_of(op, *args, **kwargs):
    return rule_for(call_of(op, *args, **kwargs))


def named(rule, text, splits=()):
    """The rule's strategy that prints as `text`."""
    return {str(strategy): strategy for strategy in strategies(rule, splits)}[text]
