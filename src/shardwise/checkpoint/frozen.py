"""What a checkpoint records of a frozen parameter that it leaves out: its type, its shape and a checksum.

The checksum is a sum over the elements, each weighted by its position in the whole tensor. So the checksums
of any shards add up to it. docs/internals/formats.md defines it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.checkpoint.tensors import LocalShards, TensorMeta

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK_ON_CPU, _BLOCK_ON_GPU = 1 << 18, 1 << 23
"""Elements to read at a time, each of which takes up to 20 bytes meanwhile."""


class Frozen(NamedTuple):
    meta: TensorMeta
    checksum: int

    def as_json(self) -> list[Any]:
        return [self.meta.dtype_name, list(self.meta.shape), f"{self.checksum:016x}"]


def frozen_in(values: Mapping[str, Any]) -> dict[str, Frozen]:
    """By the parameter's name. `values` are a manifest's for the model."""
    return {
        name: Frozen(TensorMeta.parse(dtype, shape), int(checksum, 16))
        for name, (dtype, shape, checksum) in values.get("frozen", {}).items()
    }


def checksum_of(shards: LocalShards) -> int:
    return add_checksums(_weighted_sum(shards.view(box), box.start) for box in shards.boxes)


def add_checksums(checksums: Iterable[int]) -> int:
    return sum(checksums) % (1 << 64)


def _weighted_sum(box: Tensor, corner: Sequence[int]) -> int:
    if box.is_complex():
        return _weighted_sum(torch.view_as_real(box.resolve_conj()), [*corner, 0])
    if box.numel() > (most := _BLOCK_ON_CPU if box.is_cpu else _BLOCK_ON_GPU):
        dim = next(dim for dim, size in enumerate(box.shape) if size > 1)
        step = max(1, most * box.shape[dim] // box.numel())
        return sum(
            _weighted_sum(block, [*corner[:dim], corner[dim] + number * step, *corner[dim + 1 :]])
            for number, block in enumerate(box.split(step, dim))
        )
    if box.dtype in (torch.float16, torch.bfloat16):  # As `precision=` converts them.
        box = box.float()
    total = box.view(_SAME_WIDTH[box.itemsize]).to(torch.int64, copy=True)
    for dim in reversed(range(box.ndim)):
        total = total.mul_(_weights(dim, corner[dim], box.shape[dim]).to(box.device)).sum(-1)
    return int(total)


def _weights(dim: int, start: int, count: int) -> Tensor:
    """SplitMix64's finaliser of each position, made odd so that a change to one element always shows."""
    mixed = np.arange(start, start + count, dtype=np.uint64) + np.uint64((dim + 1) << 48)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(((mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)).view(np.int64))
