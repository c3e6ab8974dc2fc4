"""Turns samples into this rank's share of a batch, and takes it to the device."""

import collections
import contextlib
import math
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardwise._torch.loading import collate_with
from shardwise.data.rows import emptied, map_batch_tensors, mark_rows
from shardwise.data.share import Share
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
    is_global: bool
    """Whether it gives a `Share` of a global batch, and not this rank's rows as a batch of their own."""
    is_sharded: bool
    """Whether other ranks add samples of their own to each batch."""
    lock: AbstractContextManager[Any]
    """Held around the user's code."""
    device: torch.device
    unsendable: threading.Event = field(default_factory=threading.Event)

    def count_steps(self, samples: int) -> int:
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def own(self, samples: int) -> range:
        """This rank's part of a global batch."""
        return ShardSpec.balanced(samples, self.world_size).ranges[self.rank]

    def reads_whole(self, *, is_stream: bool = False) -> bool:
        """Whether this rank collates all the samples of a global batch."""
        has_all = is_stream or self.world_size == 1 or self.unsendable.is_set()
        return self.is_global and has_all and not self.is_sharded

    def collate(self, samples: list[Any], seeding: Seeding, at: int, default: Collate | None = None) -> Any:
        if self.collate_fn is None:
            return (default or default_collate_rows)(samples)
        with self.lock, seeding:
            return check_batch(seeding.call(f"batch at {at}", self.collate_fn, samples))

    def own_part(
        self, samples: list[Any], seeding: Seeding, at: int, *, empty: bool, default: Collate | None = None
    ) -> Any:
        """With `empty`, the samples only show a rank that has none what a batch looks like."""
        if not self.is_global:
            batch = mark_rows(self.collate(samples, seeding, at, default), len(samples))
            return self.pin(emptied(batch) if empty else batch)
        if empty:
            return Share(0, samples=[])
        rows = None if self.collate_fn else self.pin(self.collate(samples, seeding, at, default))
        return Share(len(samples), rows=rows, samples=samples if self.collate_fn or self.is_sharded else None)

    def collated(self, batch: Any, samples: int | None, *, is_whole: bool) -> Any:
        """For samples that are collated already."""
        if not self.is_global:
            return self.pin(batch if samples is None else mark_rows(batch, samples))
        if not is_whole:
            return Share(samples, rows=self.pin(batch))
        return Share(samples, whole=self.pin(batch) if self.world_size == 1 else batch)

    def pin(self, batch: Any) -> Any:
        check_batch(batch)
        return map_batch_tensors(_pinned, batch) if self.device.type == "cuda" else batch

    def to_device(self, batch: Any) -> Any:
        """From pinned memory the copy is only queued, and the script goes on."""
        is_cuda = self.device.type == "cuda"
        return map_batch_tensors(lambda tensor: tensor.to(self.device, non_blocking=is_cuda), batch)


def check_batch(batch: Any) -> Any:
    if batch is None:
        raise UsageError(
            "The collate_fn gave None, and a rank that left out a batch would fall out of step. Let the "
            "dataset raise an error for a bad sample, and give run.batches the dataset with on_error='skip'."
        )
    return batch


def default_collate_rows(samples: list[Any]) -> Any:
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
