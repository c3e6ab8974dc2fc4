"""Turns samples into this rank's rows of a batch, and takes them to the device."""

import collections
import contextlib
import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardwise._torch.loading import collate_with
from shardwise.data.rows import count_rows, emptied, map_tensors, mark_rows, take_rows
from shardwise.data.workers import Seeding
from shardwise.errors import UsageError
from shardwise.layout import ShardSpec

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Collator:
    """Cuts a dataset into batches of `batch_size`, each of which is split between `world_size` ranks."""

    batch_size: int
    drop_last: bool
    world_size: int
    rank: int
    collate_fn: Collate | None
    collate_whole: bool
    """Whether each rank collates the global batch before it takes its rows, so that all are padded alike."""
    lock: AbstractContextManager[Any]
    """Held around the user's code."""
    device: torch.device

    def count_steps(self, samples: int) -> int:
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def own(self, samples: int) -> range:
        """This rank's part of a global batch."""
        return ShardSpec.balanced(samples, self.world_size).ranges[self.rank]

    def wanted(self, samples: int) -> slice:
        """The part of a global batch that this rank collates."""
        part = range(samples) if self.collate_whole else self.own(samples)
        return slice(part.start, part.stop)

    def collate(
        self, samples: list[Any], seeding: Seeding, at: int, *, empty: bool, default: Collate | None = None
    ) -> Any:
        """With `empty`, the samples only show a rank that has none what a batch looks like."""
        if self.collate_fn is None:
            batch = (default or _default_collate)(samples)
        else:
            with self.lock, seeding:
                batch = seeding.call(f"batch at {at}", self.collate_fn, samples)
        return self.finish(batch, len(samples), empty=empty)

    def finish(self, batch: Any, samples: int, *, empty: bool = False) -> Any:
        batch = mark_rows(batch, samples)
        if self.collate_whole and batch is not None:
            batch = take_rows(batch, self.own(count_rows(batch)))
        return self.pin(emptied(batch) if empty else batch)

    def pin(self, batch: Any) -> Any:
        if batch is None:
            raise UsageError(
                "The collate_fn gave None, and a rank that left out a batch would fall out of step. Let the "
                "dataset raise an error for a bad sample, and pass on_error='skip'."
            )
        return map_tensors(_pinned, batch) if self.device.type == "cuda" else batch

    def to_device(self, batch: Any) -> Any:
        """From pinned memory the copy is only queued, and the script goes on."""
        is_cuda = self.device.type == "cuda"
        return map_tensors(lambda tensor: tensor.to(self.device, non_blocking=is_cuda), batch)


def _default_collate(samples: list[Any]) -> Any:
    """torch's default, but faster for large batches."""
    try:
        return collate_with(samples, _stack)
    except (RuntimeError, TypeError, KeyError) as error:
        raise UsageError(
            f"The samples do not stack into a batch ({error}). Give them one structure and size, or pass a "
            "collate_fn: `list` keeps them as they are."
        ) from error


def _stack(tensors: list[Any], **_: object) -> Tensor:
    first = tensors[0]
    shape = (len(tensors), *first.shape)
    is_plain = type(first) is Tensor and _can_pin(first) and math.prod(shape) * first.itemsize >= _LARGE
    if not is_plain or any(each.requires_grad or each.dtype != first.dtype for each in tensors):
        return torch.as_tensor(default_collate(tensors))
    return torch.stack(tensors, out=pooled_empty(shape, first.dtype))


def _pinned(tensor: Tensor) -> Tensor:
    """`pin_memory` keeps the strides, and cannot write to those of an expanded tensor."""
    if not _can_pin(tensor):
        return tensor
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def _can_pin(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided


# --- Memory for large batches ---


_LARGE = 4 << 20
"""Bytes. From here on NumPy asks for huge pages, which torch by default does not."""

_spare: collections.deque[npt.NDArray[np.uint8]] = collections.deque(maxlen=4)


def pooled_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty`. A large tensor's memory is used again once it and all its views are gone.

    The first write to a fresh page takes several times as long as later ones.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = None
    with contextlib.suppress(IndexError):
        while block is None:
            block = spare if size <= len(spare := _spare.pop()) <= 2 * size else None
    if block is None:
        block = np.empty(size, np.uint8)
    view = block[:size]  # The tensor's storage holds the only reference to this.
    weakref.finalize(view, _spare.append, block)
    return torch.from_numpy(view).view(dtype).view(shape)
