"""Between a rank's own values and a checkpoint's, which know no layout.

A tensor is **sharded** if it has a `full_tensor` method. A Placed is stored by its own boxes, and a DTensor
by those of a parameter that it lies like. Any other is made whole first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.held import Held
from shardwise.checkpoint.reading import Checkpoint
from shardwise.checkpoint.values import encode
from shardwise.errors import UsageError
from shardwise.store.placed import Placed, is_sharded, local_part
from shardwise.store.share import Share

Likeness = Callable[[str, Tensor], Share | None]
"""Given a tensor and its name, the parameter that it may lie like."""


def held_like(share: Share, local: Tensor) -> Held:
    return Held(tuple(share.shape), local.detach(), share.boxes)


def held_in(tensor: Tensor, share: Share | None) -> Held | None:
    """This rank's part of a sharded tensor, if it is known which part that is. Its size does not tell."""
    if isinstance(tensor, Placed):  # It stays as it was when a plan moves the parameters.
        holding = tensor.holding
        return Held(tuple(tensor.shape), tensor.to_local().detach(), holding.boxes) if holding else None
    if share and _layout(tensor) == _layout(share.parameter):
        return held_like(share, local_part(tensor))
    return None


class Packer:
    """Collects the tensors of one save."""

    def __init__(self) -> None:
        self.tensors: dict[str, Held] = {}
        self.misfits: list[str] = []
        """The sharded tensors whose boxes are not known."""
        self._sharded: dict[str, Any] = {}

    def pack(self, value: Any, name: str, like: Likeness) -> tuple[Any, dict[str, Tensor]]:
        """`value` as JSON, and its plain tensors. Who is to write those is for the caller to say."""
        found: dict[str, Tensor] = {}
        encoded = encode(value, name, found)
        # A parameter that the script has kept since before `distribute` thereby becomes its successor.
        found = {path: tensor.detach() for path, tensor in found.items()}
        for path, tensor in found.items():
            if is_sharded(tensor):
                self._sharded[path] = tensor
                if held := held_in(tensor, like(path, tensor)):
                    self.tensors[path] = held
                else:
                    self.misfits.append(path)
            elif type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise UsageError(
                    f"{path} is a {type(tensor).__name__}, a kind of tensor that a checkpoint cannot hold. "
                    "Have its owner's state_dict and load_state_dict convert it to and from plain tensors."
                )
        return encoded, {path: tensor for path, tensor in found.items() if not is_sharded(tensor)}

    def add_whole(self, tensors: Mapping[str, Tensor], suffix: str = "") -> None:
        self.tensors |= {name + suffix: Held.whole(tensor) for name, tensor in tensors.items()}

    def gather_misfits(self, everyones: Sequence[Sequence[str]], rank: int) -> None:
        """A tensor may fit on one rank by chance, so any rank's word counts. They take turns to keep them."""
        holders: dict[str, list[int]] = {}
        for holder, names in enumerate(everyones):
            for name in names:
                holders.setdefault(name, []).append(holder)
        for turn, (name, ranks) in enumerate(holders.items()):
            if name in self._sharded:
                self.tensors[name] = Held.whole(self._sharded[name].full_tensor())
            if ranks[turn % len(ranks)] != rank:
                self.tensors.pop(name, None)


def read_local(checkpoint: Checkpoint, name: str, share: Share) -> Tensor:
    """A new tensor that lies as `share.local` does, strides included, which fused optimizers need."""
    held = sum(math.prod(box.size) for box in share.boxes)
    make = torch.empty_like if held == share.local.numel() else torch.zeros_like
    saved = checkpoint.forms[name].dtype
    local = make(share.local, dtype=saved)
    checkpoint.fill(name, held_like(share, local))
    return local


def read_like(checkpoint: Checkpoint, name: str, share: Share) -> Tensor:
    """A new tensor that rests as the parameter does."""
    if share.resting is None:
        return read_local(checkpoint, name, share)
    if (dtype := checkpoint.forms[name].dtype) == share.dtype:
        return share.resting(read_local(checkpoint, name, share))
    tensor = torch.zeros_like(share.parameter, dtype=dtype)
    checkpoint.fill(name, held_like(share, local_part(tensor)))
    return tensor


def read_replicated(checkpoint: Checkpoint, name: str, kind: Tensor) -> Tensor:
    """A new whole tensor that operators will take together with `kind`, which may be sharded."""
    form = checkpoint.forms[name]
    if isinstance(kind, Placed):  # It goes with plain tensors, and `new_zeros` would gather it.
        return checkpoint.whole(name).to(kind.device)
    # By way of a scalar, since a new tensor of the same shape as `kind` would be sharded like it.
    tensor = kind.new_zeros(()).new_zeros(form.shape, dtype=form.dtype)
    checkpoint.fill(name, Held.whole(local_part(tensor)))
    return tensor


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, local_part(tensor).shape, getattr(tensor, "placements", None)
