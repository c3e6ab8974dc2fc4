"""`recompute=True`: each block keeps only its inputs, and runs again in backward (Chen et al., 2016).

torch's checkpoint does that, and restores the generators and autocast. This adds what it leaves to the
model's author: the second run sees arguments, buffers and modes as the first did, and changes none again.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from shardwise._torch import autograd
from shardwise._torch.modes import function_modes
from shardwise.drivers.overriding import Forward
from shardwise.store.units import CONTAINERS

_DEPTH = 6  # From the arguments to a cache, its layers, and their tensors, with levels to spare.
_SMALL_BYTES = 1 << 16

_Buffers = list[tuple[nn.Module, str, Tensor]]


def find_blocks(model: nn.Module) -> list[nn.Module]:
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
    if torch.compiler.is_compiling():  # The compiler takes care of side effects itself.
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    return _recomputed(block, forward, args, kwargs)


def _recomputed(block: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    # A cache among the arguments will hold the block's results, so the graph must not hold the cache.
    unused, as_given = [(args, kwargs)], _snapshot((args, kwargs), _DEPTH)
    modes = [(mode, _snapshot(mode, 2)) for mode in function_modes()]
    buffers: _Buffers = []

    def run(*_: Tensor) -> Any:
        args, kwargs = unused[0] if unused else _snapshot(as_given, _DEPTH)
        with _recording(block, buffers) if unused else _rewound(buffers), _entered_again(modes):
            unused.clear()
            return forward(*args, **kwargs)

    tensors = [leaf for leaf in autograd.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return checkpoint(run, *tensors, use_reentrant=False)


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
def _recording(block: nn.Module, kept: _Buffers) -> Iterator[None]:
    """Keeps the earlier value of each buffer that may change."""
    before = [
        (module, name, buffer, autograd.version(buffer), buffer.detach().clone())
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    yield
    # BatchNorm's kernels write to its statistics unseen, but those are small.
    kept += [
        (module, name, value)
        for module, name, buffer, version, value in before
        if value.nbytes <= _SMALL_BYTES
        or getattr(module, name) is not buffer
        or autograd.version(buffer) != version
    ]


@contextlib.contextmanager
def _rewound(buffers: _Buffers) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, name, value in buffers:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value.clone())
        yield


@contextlib.contextmanager
def _entered_again(modes: list[tuple[TorchFunctionMode, TorchFunctionMode]]) -> Iterator[None]:
    """Puts its snapshot in place of each mode that has been left. A compiled block is guarded by them."""
    in_force = function_modes()
    with contextlib.ExitStack() as stack:
        for mode, snapshot in modes:
            if mode not in in_force:
                stack.enter_context(_snapshot(snapshot, 2))
        yield
