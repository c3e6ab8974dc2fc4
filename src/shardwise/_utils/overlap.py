"""Finds the tensors that share elements, so that a write to one would show in another."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

Name = TypeVar("Name")


def overlapping_pairs(tensors: Mapping[Name, Tensor]) -> Iterator[tuple[Name, Name]]:
    """Each pair in both orders. Two columns of one matrix share no element, and are no pair."""
    by_storage = defaultdict(list)
    for name, tensor in tensors.items():
        by_storage[tensor.untyped_storage()].append(name)
    for names in (each for each in by_storage.values() if len(each) > 1):
        origin = np.empty(1, np.uint8)
        arrays = {name: _bytes_of(tensors[name], origin) for name in names}
        for one, other in itertools.combinations(names, 2):
            if np.shares_memory(arrays[one], arrays[other]):
                yield from ((one, other), (other, one))


def _bytes_of(tensor: Tensor, origin: Any) -> Any:
    """An array that lies from `origin` as the tensor does in its storage. It must never be read."""
    width = tensor.element_size()
    start = as_strided(origin, (2,), (int(tensor.storage_offset()) * width,))[1:]
    return as_strided(start, (*tensor.shape, width), (*(each * width for each in tensor.stride()), 1))
