"""A tensor as a checkpoint sees it: its type and shape, a rank's shards of it, and its bytes."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from shardwise.errors import CheckpointError
from shardwise.layout import Box

Shape = tuple[int, ...]


class TensorMeta(NamedTuple):
    dtype: torch.dtype
    shape: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape))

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

    def empty(self, device: str) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def __str__(self) -> str:
        return f"{self.dtype_name}{list(self.shape)}"


@dataclass(frozen=True)
class LocalShards:
    """The boxes of a tensor that one rank holds, all of which lie in `local`."""

    shape: Shape
    """Of the whole tensor."""
    local: Tensor
    boxes: Sequence[Box]

    @classmethod
    def whole(cls, tensor: Tensor) -> Self:
        shape, corner = tuple(tensor.shape), (0,) * tensor.ndim
        return cls(shape, tensor.detach(), [Box(corner, shape, corner)] if all(shape) else [])

    @property
    def meta(self) -> TensorMeta:
        """Of the whole tensor."""
        return TensorMeta(self.local.dtype, self.shape)

    def view(self, box: Box) -> Tensor:
        return window(self.local, box.local_start, box.size)


def window(tensor: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(at, at + length) for at, length in zip(start, size, strict=True))]


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU. `.numpy()` would forbid resizing it ever after."""
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    assert tensor.data_ptr() or not tensor.nbytes
    array: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")


def bytes_of(tensor: Tensor) -> memoryview:
    """The values of any dense tensor, copied only if need be."""
    return memory_of(tensor.detach().resolve_conj().resolve_neg().cpu().contiguous())


def has_same_bits(one: Tensor, other: Tensor) -> bool:
    """Of flat tensors. `torch.equal` takes no float8, and finds NaN unlike itself."""
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))
