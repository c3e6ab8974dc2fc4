"""Memory for large batches. The first write to a fresh page takes several times as long as later ones."""

import collections
import contextlib
import math
import weakref

import numpy as np
import numpy.typing as npt
import torch

LARGE = 4 << 20
"""Bytes. From here on NumPy asks for huge pages, which torch by default does not."""

_spare: collections.deque[npt.NDArray[np.uint8]] = collections.deque(maxlen=4)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty`. A large tensor's memory is used again once it and all its views are gone."""
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE:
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
