"""Turns samples into this rank's rows of a batch, and takes them to the device."""

import contextlib
import math
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardwise._torch.loading import collate_with
from shardwise.data import memory
from shardwise.data.loader.seeding import Seeding
from shardwise.data.reader import Collate
from shardwise.data.rows import count_rows, emptied, map_tensors, mark_rows, split_rows, take_rows
from shardwise.errors import UsageError

user_code_lock = threading.RLock()
"""Held around code that is not known to be safe on threads, such as a dataset that seeks in an open file."""


@dataclass(frozen=True)
class Assembly:
    batch_size: int
    """Of the batches that are cut from the dataset, each of which is split into `parts`."""
    drop_last: bool
    parts: int
    part: int
    collate_fn: Collate | None
    collate_whole: bool
    locks_user_code: bool
    device: torch.device

    def steps(self, samples: int) -> int:
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def own(self, rows: int) -> slice:
        share = split_rows(rows, self.parts, self.part)
        return slice(share.start, share.stop)

    def wanted(self, rows: int) -> slice:
        """The rows that this rank collates."""
        return slice(0, rows) if self.collate_whole else self.own(rows)

    def assemble(
        self, samples: list[Any], seeding: Seeding, at: int, *, empty: bool, default: Collate | None = None
    ) -> Any:
        """A rank with no rows gets a batch of the right form: an `empty` one, cut from one that has rows."""
        if self.collate_fn is None:
            batch = (default or collate)(samples)
        else:
            with user_code_lock if self.locks_user_code else contextlib.nullcontext(), seeding:
                batch = seeding.call(f"batch at {at}", self.collate_fn, samples)
        return self.finish(batch, len(samples), empty=empty)

    def finish(self, batch: Any, rows: int, *, empty: bool = False) -> Any:
        batch = mark_rows(batch, rows)
        if self.collate_whole and batch is not None:
            batch = take_rows(batch, split_rows(count_rows(batch), self.parts, self.part))
        return self.stage(emptied(batch) if empty else batch)

    def stage(self, batch: Any) -> Any:
        if batch is None:
            raise UsageError(
                "The collate_fn gave None, and a rank that left out a batch would fall out of step. Let the "
                "dataset raise an error for a bad sample, and pass on_error='skip'."
            )
        return map_tensors(_pinned, batch) if self.device.type == "cuda" else batch

    def deliver(self, batch: Any) -> Any:
        """From pinned memory the copy is only queued, and the script goes on."""
        is_cuda = self.device.type == "cuda"
        return map_tensors(lambda tensor: tensor.to(self.device, non_blocking=is_cuda), batch)


def collate(samples: list[Any]) -> Any:
    """torch's default, but faster for large batches."""
    try:
        return collate_with(samples, _stack)
    except (RuntimeError, TypeError, KeyError) as error:
        raise UsageError(
            f"The samples do not stack into a batch ({error}). Give them one form and size, or pass a "
            "collate_fn: `list` keeps them as they are."
        ) from error


def _stack(tensors: list[Any], **_: object) -> Tensor:
    first = tensors[0]
    shape = (len(tensors), *first.shape)
    is_plain = type(first) is Tensor and _can_pin(first) and math.prod(shape) * first.itemsize >= memory.LARGE
    if not is_plain or any(each.requires_grad or each.dtype != first.dtype for each in tensors):
        return torch.as_tensor(default_collate(tensors))
    return torch.stack(tensors, out=memory.empty(shape, first.dtype))


def _pinned(tensor: Tensor) -> Tensor:
    """`pin_memory` keeps the strides, and cannot write to those of an expanded tensor."""
    if not _can_pin(tensor):
        return tensor
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def _can_pin(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided
