"""Knows the rows of `PackedText` by their tokens, whatever loader, collator or script has passed them on."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy.typing as npt

Array = npt.NDArray[Any]


class PackedRow(NamedTuple):
    """One that has several documents."""

    boundary: int
    """Where its second document begins."""
    end: int
    """Where its padding begins."""


known: dict[int, dict[bytes, Sequence[Array]]] = {}
"""By block size, each dataset's sorted keys, boundaries and ends. A batch may outlive its dataset."""


def key_of(ids: Array, block_size: int) -> int:
    """The last token is left out, as it is by a script that shifts the labels itself."""
    data = ids[: block_size - 1].astype("<u4").tobytes()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def register(block_size: int, index: Sequence[Array]) -> None:
    if len(index[0]):
        known.setdefault(block_size, {})[hashlib.blake2b(index[0].data).digest()] = index


def block_sizes(shape: Sequence[int]) -> list[int]:
    """Of the datasets whose rows a tensor of this shape may hold: as they are, shifted, or joined in one."""
    rows, length = shape
    return [size for size in list(known) if size - length in (0, 1) or (rows == 1 and length % size == 0)]


def find(ids: Array, block_size: int) -> PackedRow | None:
    key = key_of(ids, block_size)
    for keys, boundaries, ends in list(known[block_size].values()):
        if (at := keys.searchsorted(key)) < len(keys) and keys[at] == key:
            return PackedRow(int(boundaries[at]), min(int(ends[at]), len(ids)))
    return None
