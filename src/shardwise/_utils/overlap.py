"""Finds the tensors that share elements, so that a write to one would show in another."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from shardwise.errors import UsageError

Name = TypeVar("Name")


def overlapping_pairs(tensors: Mapping[Name, Tensor]) -> Iterator[tuple[Name, Name]]:
    """Each pair in both orders. Two columns of one matrix share no element, and are no pair.

    It goes by addresses, since two storages may wrap one array. A meta tensor has only its storage.
    """
    by_memory, origin = defaultdict(list), np.empty(1, np.uint8)
    for name, tensor in tensors.items():
        if tensor.numel():
            by_memory[tensor.untyped_storage() if tensor.is_meta else tensor.device].append(name)
    for names in by_memory.values():
        earlier: list[tuple[Name, Any]] = []
        for name in sorted(names, key=lambda name: _address(tensors[name])):
            array = _bytes_of(tensors[name], origin)
            earlier = [pair for pair in earlier if np.may_share_memory(pair[1], array)]
            for other, theirs in earlier:
                if np.shares_memory(array, theirs):
                    yield from ((other, name), (name, other))
            earlier.append((name, array))


def check_overlaps(tensors: Mapping[str, Tensor], written: Collection[str]) -> None:
    """For tensors that are taken to be separate, so that a write to one would not show in another."""
    for name, other in overlapping_pairs(tensors):
        if name in written:
            raise UsageError(
                f"The step writes to {name}, which shares memory with {other}. Clone one of them."
            )


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.element_size()


def _bytes_of(tensor: Tensor, origin: Any) -> Any:
    """An array that lies from `origin` as the tensor does in its device's memory. It must never be read."""
    width = tensor.element_size()
    start = as_strided(origin, (2,), (_address(tensor),))[1:]
    return as_strided(start, (*tensor.shape, width), (*(each * width for each in tensor.stride()), 1))
