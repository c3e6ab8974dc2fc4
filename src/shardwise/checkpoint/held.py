"""What one rank holds of a tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from shardwise.errors import CheckpointError
from shardwise.layout import Box

Shape = tuple[int, ...]


class Form(NamedTuple):
    dtype: torch.dtype
    shape: Shape

    @classmethod
    def parse(cls, dtype: str, shape: Sequence[int]) -> Self:
        if not isinstance(found := vars(torch).get(dtype), torch.dtype):
            raise CheckpointError(f"torch {torch.__version__} has no dtype {dtype!r}. Upgrade torch.")
        return cls(found, tuple(shape))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype_name}{list(self.shape)}"


@dataclass(frozen=True)
class Held:
    shape: Shape
    """Of the whole tensor."""
    local: Tensor
    boxes: Sequence[Box]

    @classmethod
    def whole(cls, tensor: Tensor) -> Self:
        shape, corner = tuple(tensor.shape), (0,) * tensor.ndim
        return cls(shape, tensor.detach(), [Box(corner, shape, corner)] if all(shape) else [])

    def part(self, index: int) -> Tensor:
        """A view of one box."""
        box = self.boxes[index]
        return window(self.local, box.local_start, box.size)


def window(tensor: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(at, at + length) for at, length in zip(start, size, strict=True))]
