"""What plan files, cluster files and reports have in common."""

import contextlib
import os
import reprlib
import uuid
from collections import Counter
from pathlib import Path
from typing import Any

from shardwise.errors import UsageError


def write_whole(text: str, path: str | os.PathLike[str]) -> None:
    """A reader finds the old file or the new one, and never half of it."""
    target = resolved(path)
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if _is_stream(path):
            Path(path).expanduser().write_text(text, encoding="utf-8")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def check_writable(path: str | os.PathLike[str]) -> None:
    """For a command to call before its work. A folder that is not there is more likely a slip than a wish."""
    target = resolved(path)
    if os.path.isdir(target):
        raise UsageError(f"Cannot write {os.fspath(path)}: it is a folder. Name a file in it.")
    if not _is_stream(path) and not (os.path.isdir(target.parent) and os.access(target.parent, os.W_OK)):
        raise UsageError(
            f"Cannot write {os.fspath(path)}: {target.parent} is not a folder that you can write to."
        )


def resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. JSON would keep the last of two values in silence."""
    if len(table := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {reprlib.repr(key)} appears twice")
    return table


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe or a device, which must be written to and not replaced."""
    path = os.path.expanduser(path)
    return os.path.exists(path) and not os.path.isfile(path)
