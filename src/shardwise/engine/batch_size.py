"""How much a batch holds, for throughput. It reads only shapes, and so waits for no device and no rank."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.tree import is_opaque, leaves, leaves_by_path

Field = tuple[str, torch.dtype, Sequence[int]]
"""A tensor's name, type and shape."""


class BatchSize(NamedTuple):
    """Of all ranks together. From a rank's own rows it is an estimate, whose mean over the ranks is exact."""

    samples: int = 0
    tokens: int = 0
    elements: int = 0
    """What the work on it is taken to grow with."""
    share: float = 1.0
    """The part of it that this rank computes."""
    is_own: bool = False
    """Whether it is this rank's own rows."""

    @classmethod
    def of(cls, fields: Sequence[Field], samples: int, share: float = 1.0) -> "BatchSize":
        """Token ids are the fields named `input_ids`, or else the first, if it is a matrix of integers."""
        tokens = sum([math.prod(shape) for name, _, shape in fields if "input_ids" in name])
        if tokens or not fields:
            return cls(samples, tokens, tokens or samples, share)
        _, dtype, shape = fields[0]
        has_ids, elements = dtype in (torch.int64, torch.int32) and len(shape) == 2, math.prod(shape)
        return cls(samples, elements if has_ids else 0, elements, share)

    def on_each_of(self, ranks: int) -> "BatchSize":
        return BatchSize(self.samples * ranks, self.tokens * ranks, self.elements * ranks, 1 / ranks, True)


def named_tensors(batch: Any) -> list[tuple[str, Tensor]]:
    """Those that have a dimension. It runs at every step, so the slower walk is only for plain objects."""
    entries = batch.items() if isinstance(batch, Mapping) else (("", batch),)
    found = [
        (str(name), leaf)
        for name, value in entries
        for leaf in ((value,) if isinstance(value, Tensor) else leaves(value, is_opaque))
        if isinstance(leaf, Tensor)
    ] or list(leaves_by_path(batch, "").items())
    return [
        (name, each) for name, each in found if isinstance(each, Tensor) and each.ndim and not each.is_nested
    ]
