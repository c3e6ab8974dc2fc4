"""Arrays in one cache entry, which the ranks of a host map, and so hold in memory once.

An entry is the arrays, each padded to 8 bytes, then their sizes in bytes as int64.
"""

import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from shardwise.data.files import cached, stamp_of, unreadable
from shardwise.errors import DataError

Array = npt.NDArray[Any]


class Arrays:
    """Flat arrays in this process's own memory."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays

    def derive(self, kind: str, dtypes: Sequence[str], compute: Callable[[], Sequence[Array]]) -> "Arrays":
        """What `compute` makes of these arrays, kept as they are."""
        return Arrays(compute())


class MappedArrays(Arrays):
    """It pickles as its path, so a DataLoader's workers map it too."""

    def __init__(self, path: str, dtypes: Sequence[str]) -> None:
        self.path, self._dtypes = path, dtypes
        try:
            with open(path, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            sizes = np.frombuffer(memory, "<i8", offset=len(memory) - 8 * len(dtypes)).tolist()
            arrays, offset = [], 0
            for dtype, size in zip(dtypes, sizes, strict=True):
                arrays.append(np.frombuffer(memory, dtype, size // np.dtype(dtype).itemsize, offset))
                offset += size + -size % 8
            if offset + 8 * len(dtypes) != len(memory):
                raise ValueError
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, OverflowError):
            raise DataError(f"The cache is damaged. Delete {path}, and it is made again.") from None
        super().__init__(arrays)

    def derive(self, kind: str, dtypes: Sequence[str], compute: Callable[[], Sequence[Array]]) -> Arrays:
        family, version = os.path.splitext(self.path)[0], stamp_of(self.path)[1:]
        return cached_arrays(family, kind, version, dtypes, lambda: [[each] for each in compute()])

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArrays, (self.path, self._dtypes)


def cached_arrays(
    source: str,
    kind: str,
    version: object,
    dtypes: Sequence[str],
    compute: Callable[[], Iterable[Iterable[Array]]],
) -> MappedArrays:
    """As `cached`. `compute` gives each array in parts, so that it need not fit in memory."""

    def write(file: BinaryIO) -> None:
        sizes = []
        for dtype, parts in zip(dtypes, compute(), strict=True):
            sizes.append(sum(file.write(np.ascontiguousarray(part, dtype).data) for part in parts))
            file.write(bytes(-sizes[-1] % 8))
        file.write(np.array(sizes, "<i8").data)
        file.flush()
        os.fsync(file.fileno())  # Or a host that loses power could leave zeros, which would pass for data.

    return MappedArrays(cached(source, kind, write, version), dtypes)
