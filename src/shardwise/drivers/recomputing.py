"""`recompute=True`: each block keeps only its inputs, and runs again in backward (Chen et al., 2016).

torch's checkpoint does that, and restores the generators and autocast. This adds what it leaves to the
model's author: the second run sees arguments, state and modes as the first did, and changes none again.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from shardwise._torch import autograd
from shardwise._torch.modes import function_modes
from shardwise.drivers.overriding import Forward
from shardwise.drivers.rewinding import Past
from shardwise.errors import UsageError
from shardwise.store.units import CONTAINERS

_DEPTH = 6  # From the arguments to a cache, its layers, and their tensors, with levels to spare.


def recomputable_blocks(model: nn.Module) -> list[nn.Module]:
    """The items of the model's lists. Where there are none, the innermost modules that have children."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    def below(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if next(child.children(), None) is None:
                continue
            runs = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            is_item = isinstance(parent, CONTAINERS) and size(child) <= half
            inner = [] if runs and is_item else list(below(child))
            yield from inner or ([child] if runs else [])

    half = size(model) / 2
    return list(dict.fromkeys(below(model)))


def recomputed(block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(functools.partial(_traced, block, forward), *args, use_reentrant=False, **kwargs)
    return _recomputed(block, forward, args, kwargs)


def _traced(block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler takes care of side effects itself, unless the graph breaks. Then it calls a plain
    checkpoint, which saves only the inputs of ours, and so stops running again before the block begins."""
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    return _recomputed(block, forward, args, kwargs)


def _recomputed(block: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    # A cache among the arguments will hold the block's results, so the graph must not hold the cache.
    unused, as_given = [(args, kwargs)], _snapshot((args, kwargs), _DEPTH)
    modes = [(mode, _snapshot(mode, 2)) for mode in function_modes()]
    leaves = autograd.tree_leaves((args, kwargs))
    past = Past(block, leaves)

    def run(*_: Tensor) -> Any:
        args, kwargs = unused[0] if unused else _snapshot(as_given, _DEPTH)
        with past.first_run() if unused else past.again(), _entered_again(modes):
            unused.clear()
            return forward(*args, **kwargs)

    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    versions = list(map(autograd.version, tensors))
    output = checkpoint(run, *tensors, use_reentrant=False)
    if versions != list(map(autograd.version, tensors)) and any(
        isinstance(leaf, Tensor) and leaf.requires_grad for leaf in autograd.tree_leaves(output)
    ):
        raise UsageError(
            f"A {type(block).__name__} changes its input in place, so recompute=True cannot run it again. "
            "Write `x = x + y` for `x += y` there, and inplace=False for an activation that comes first."
        )
    return output


def _snapshot(value: Any, depth: int) -> Any:
    """A copy of whatever a block may add to, such as a cache of keys and values, around the same tensors."""
    if not depth or isinstance(value, Tensor) or callable(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(_snapshot(item, depth - 1) for item in value)
    if type(value) is dict:
        return {key: _snapshot(item, depth - 1) for key, item in value.items()}
    if not hasattr(value, "__dict__"):
        return value
    try:
        twin = copy.copy(value)
    except (TypeError, copy.Error):  # A Python module, a file or the like.
        return value
    if twin is not value:
        vars(twin).update({name: _snapshot(item, depth - 1) for name, item in vars(value).items()})
    return twin


@contextlib.contextmanager
def _entered_again(modes: list[tuple[TorchFunctionMode, TorchFunctionMode]]) -> Iterator[None]:
    """Puts its snapshot in place of each mode that has been left. A compiled block is guarded by them."""
    in_force = function_modes()
    with contextlib.ExitStack() as stack:
        for mode, snapshot in modes:
            if mode not in in_force:
                stack.enter_context(_snapshot(snapshot, 2))
        yield
