"""Keeps what was worked out from a file, such as its index, until the file changes."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt
from filelock import FileLock

from shardwise._utils.files import atomic_write, cache_folder
from shardwise.data.files.finding import unreadable
from shardwise.errors import DataError

Numbers = npt.NDArray[np.int64]


def cached(source: str, kind: str, write: Callable[[BinaryIO], object]) -> str:
    """The path of what `write` makes of `source`. Of the ranks that share the cache, only one calls it."""
    try:
        status = os.stat(source)
    except OSError as error:
        raise unreadable(source, error) from None
    user = os.getuid() if hasattr(os, "getuid") else None  # Users who share a cache have their own entries.
    family = cache_folder() / f"{_digest((user, os.path.realpath(source)))}-{kind}"
    entry = Path(f"{family}.{_digest((status.st_size, status.st_mtime_ns, status.st_ctime_ns))}")
    if entry.exists():
        return str(entry)
    try:
        family.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{family}-lock"):
            if not entry.exists():
                _replace(Path(f"{family}-{_digest(socket.gethostname())}"), entry, write)
    except OSError as error:
        raise DataError(
            f"Cannot keep the {kind} of {source} in {family.parent}: {error.strerror}. "
            "Set SHARDWISE_CACHE to a folder that is writable and has room."
        ) from None
    return str(entry)


def cached_numbers(source: str, kind: str, compute: Callable[[], Numbers]) -> Numbers:
    entry = cached(source, kind, lambda file: np.save(file, compute()))
    try:
        return np.asarray(np.load(entry, allow_pickle=False), np.int64)
    except (OSError, ValueError, EOFError):
        raise DataError(f"The {kind} of {source} is damaged. Delete {entry}, and it is made again.") from None


def _replace(latest: Path, entry: Path, write: Callable[[BinaryIO], object]) -> None:
    """Makes `entry`, and removes the one that this host made before it, whose suffix `latest` holds.

    Another host's may be in use: hosts may share the cache, and yet each have its own file at one path.
    """
    with contextlib.suppress(OSError, ValueError):  # Windows keeps a file that is open.
        entry.with_suffix(latest.read_text()).unlink()
    latest.write_text(entry.suffix)
    # It may be a whole copy of a file that other users cannot read.
    with atomic_write(entry, mode=0o600, temporary=latest.with_suffix(".draft")) as file:
        write(file)


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).hexdigest()
