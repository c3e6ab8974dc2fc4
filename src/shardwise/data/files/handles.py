"""Open files that threads and forked workers can share."""

import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

_MOST_OPEN = 128  # A process may often have only 1,024.

_seeking = threading.Lock()


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    """For Windows, which has no `pread`, and no forked workers that would share the position."""
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


_read_at = getattr(os, "pread", _seek_and_read)


class Handles:
    def __init__(self) -> None:
        self._open = functools.lru_cache(maxsize=_MOST_OPEN)(_Handle)

    def read(self, paths: Iterable[str], offsets: Iterable[int], sizes: Iterable[int]) -> list[bytes]:
        places = zip(map(self._open, paths), offsets, sizes, strict=True)
        return [_read_at(handle.descriptor, size, offset) for handle, offset, size in places]

    def __reduce__(self) -> tuple[Any, ...]:
        return Handles, ()


class _Handle:
    """Closes when the last reader lets go, which may be after it has left the cache."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)
