"""Operators that make a tensor from sizes. A rank can make its own shard alone."""

from typing import Any

import torch
from torch import Tensor

from shardwise.graph.trace.rng import dropout_mask, uniform
from shardwise.rules.call import Call
from shardwise.rules.local import Share
from shardwise.rules.notation import parse
from shardwise.rules.ops.terms import line, names
from shardwise.rules.registry import define, family, register
from shardwise.rules.rule import Rule

define("zeros ones full empty.memory_format", "-> ...; size=shape")
define("zeros_like ones_like full_like empty_like fill.Scalar", "... -> ...; ignores self")
define("scalar_tensor", "-> ()")
define("linspace", "-> _")
define("eye eye.m", "-> _ _")


@family("arange arange.start arange.start_step")
def _arange(call: Call) -> Rule:
    return parse(call, "-> a", _own_items)


def _own_items(share: Share, *args: Any, **kwargs: Any) -> Tensor:
    # Stepping from a shifted start would round differently, and the whole vector is cheap.
    whole: Tensor = share.op(*args, **kwargs)
    return whole[share.indices("a", whole.device)] if share.splits else whole


@family("new_zeros new_ones new_full new_empty")
def _new(call: Call) -> str:
    """Only the type of `self` is read, so it may lie any way. Where it can, it lies as the result does."""
    old, new = call["self"].shape, call.results[0].shape
    term = names(len(new))
    source = [term[i] if new[i : i + 1] == (size,) else f"old{i}" for i, size in enumerate(old)]
    return line([source], [term], "ignores self", "size=shape")


def _random_rule(call: Call) -> Rule | None:
    if call["indices"]:
        return None
    return parse(call, line([[]], [names(len(call["size"]))]), _own_draws)


def _own_draws(share: Share, seed: Tensor, site: int, how: Any, size: list[int], _: list[None]) -> Any:
    """A draw is a hash of the element's global position, so each rank asks for its own positions."""
    held = [share.indices(name, seed.device) if name in share.splits else None for name in names(len(size))]
    return share.op(seed, site, how, size, held)


register(
    dropout_mask, _random_rule, samples=[(torch.tensor(7), 1, 0.4, size, []) for size in ([5, 2, 6], [9])]
)
register(uniform, _random_rule, samples=[(torch.tensor(7), 2, torch.float32, [4, 7], [])])
