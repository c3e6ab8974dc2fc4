"""Protects the user's files from the writes that `patches` cannot redirect.

A script is stopped before it destroys saved weights. Any other file is copied first, and put back after the
run: a script that starts its log afresh must still be checkable.
"""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.tools.check.verdict import Undecided

_SUFFIXES = {
    *(".bin", ".ckpt", ".distcp", ".gguf", ".h5", ".msgpack", ".npz", ".onnx"),
    *(".pkl", ".pt", ".pt2", ".pth", ".safetensors", ".tar"),
}
_VERBS = {
    "open": "overwrite",
    "os.truncate": "cut short",
    "os.rename": "move or replace",
    "os.remove": "delete",
    "shutil.rmtree": "delete",
}
_MOST_COPIED = 256 << 20  # Bytes, for one call of the script's.
_NOT_FILES = ("/proc/", "/sys/", "/dev/std", "/dev/fd/")


def protect(copies: Path, began: int) -> None:
    """Covers the files that were there when the check `began`, in nanoseconds. Later ones are its own."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _VERBS:
            return
        paths = (path for path in _at_risk(event, arguments) if not path.is_relative_to(copies))
        sizes = dict(_older(paths, began))
        precious = [path for path in sizes if _SUFFIXES.intersection(path.suffixes)]
        if precious or sum(sizes.values()) > _MOST_COPIED:
            path = next(iter(precious or sizes))
            raise Undecided(
                f"The script was about to {_VERBS[event]} {path.absolute()}, and the check stopped it. "
                "Have the script write to a fresh folder for the check."
            )
        for path in sizes:
            # Nothing is lost with an empty file, such as a lock, or with Python's cache.
            if sizes[path] and path.suffix != ".pyc":
                _copy(path.resolve(), copies)

    sys.addaudithook(audit)


def restore(copies: Path) -> None:
    """Puts back what a run destroyed, with its old time, so that the next run finds and protects it too."""
    for copy in copies.glob("*.copy"):
        path = Path(os.fsdecode((copy / "path").read_bytes()))
        # The script's call may have failed, or have removed only a link.
        if not path.exists() or path.stat().st_mtime_ns != (copy / "content").stat().st_mtime_ns:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(copy / "content", path)


def _copy(path: Path, copies: Path) -> None:
    draft = Path(tempfile.mkdtemp(dir=copies))
    (draft / "path").write_bytes(os.fsencode(path))
    with contextlib.suppress(FileNotFoundError):  # Another rank has removed it, and so has copied it.
        shutil.copy2(path, draft / "content")
        # The first rank to rename its copy made it before any rank changed the file. Later ones fail.
        with contextlib.suppress(OSError):
            draft.rename(copies / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.copy")


def _older(paths: Iterator[Path], began: int) -> Iterator[tuple[Path, int]]:
    """The files among `paths` that have not changed since `began`, and their sizes."""
    for path in paths:
        with contextlib.suppress(OSError):
            if path.is_file() and (status := path.stat()).st_mtime_ns <= began:
                yield path, status.st_size


def _at_risk(event: str, arguments: tuple[Any, ...]) -> Iterator[Path]:
    if event == "open" and not arguments[2] & os.O_TRUNC:
        return
    if event == "os.remove" and arguments[1] != -1:
        return  # Relative to an open folder, as within `rmtree`.
    for name in arguments[: 2 if event == "os.rename" else 1]:
        if isinstance(name, str | bytes | os.PathLike) and not os.fsdecode(name).startswith(_NOT_FILES):
            yield (path := Path(os.fsdecode(name)))
            if path.is_dir() and not path.is_symlink():
                yield from path.rglob("*")
