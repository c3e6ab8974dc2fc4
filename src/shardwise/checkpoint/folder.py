"""The folder that holds a run's checkpoints, one numbered subfolder each.

A save is written under a hidden name, and one rename makes it a checkpoint.
"""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from shardwise.checkpoint import manifest, tensor_file
from shardwise.errors import CheckpointError, UsageError

_SAVED = re.compile(r"save-([0-9]{6,})")
_DRAFT = re.compile(r"\.saving-[0-9a-f]{16}")
_FILE = re.compile(r"manifest\.json|rank-[0-9]{5,}\.safetensors")


def as_path(path: object) -> Path:
    """Absolute, since the script may change its directory while a save runs in the background."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"The path comes first and must name a folder, which a {type(path).__name__} does not."
        )
    if not os.fspath(path):
        raise UsageError("The path must name a folder, and is empty.")
    if re.match(r"[a-z][a-z0-9]+://", os.fsdecode(path)):
        raise UsageError(f"{path} is a URL. Give a folder that all ranks can reach, or mount the bucket.")
    return Path(os.fsdecode(path)).expanduser().absolute()


@contextlib.contextmanager
def explained(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        culprit = f" ({error.filename})" if error.filename and str(error.filename) not in doing else ""
        raise CheckpointError(f"Cannot {doing}: {error.strerror or error}{culprit}. {remedy}") from error


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first, damaged or not. If `folder` is itself a checkpoint, just that."""
    try:
        folder.lstat()
    except FileNotFoundError:  # After any other error, starting afresh could cost the whole run.
        return []
    if not folder.is_dir():
        raise CheckpointError(
            f"{folder} is not a folder. Give the path that run.save was given. "
            "To start from a file of weights, pass it to sw.distribute as weights=."
        )
    if _is_ours(folder):
        return [folder]
    # Empty ones too: pruning leaves none that is the newest, so something else has taken its files.
    found = [path for _, path in _numbered(folder) if path.is_dir()]
    if not found and (folder / ".metadata").exists():
        raise CheckpointError(
            f"{folder} was written by torch.distributed.checkpoint, whose metadata is a pickle and could run "
            "code. If you trust it, load it into the model with torch, before sw.distribute."
        )
    return found


def begin_draft(folder: Path) -> Path:
    if folder.is_dir() and _is_ours(folder):
        raise UsageError(f"{folder} is itself a checkpoint. Save to the folder above it, or to a new one.")
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if _DRAFT.fullmatch(path.name):  # Left by a crash, and taking room that this save may need.
            discard(path)
    # Random, so that a rank which outlived its job cannot write into a later save.
    draft = folder / f".saving-{secrets.token_hex(8)}"
    draft.mkdir()
    return draft


def commit(draft: Path) -> None:
    last = max((number for number, _ in _numbered(draft.parent)), default=0)
    flush_folder(draft)
    draft.rename(draft.with_name(f"save-{last + 1:06}"))
    flush_folder(draft.parent)


def prune(folder: Path, keep: int) -> None:
    ours = [path for _, path in _numbered(folder) if not path.is_symlink() and _is_ours(path)]
    for path in ours[keep:]:
        _remove(path)
    for _, path in _numbered(folder):
        with contextlib.suppress(OSError):
            path.rmdir()  # Only if it is empty, as a crash in an earlier pruning may have left it.


def discard(draft: Path) -> None:
    with contextlib.suppress(OSError):
        if not draft.is_symlink():
            _remove(draft)


def flush_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and some network file systems cannot do it at all, which is no failure of the disk.
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


def _remove(checkpoint: Path) -> None:
    """Anything that somebody else has put in it stays, and so then does the folder."""
    for path in _files_in(checkpoint):
        path.unlink(missing_ok=True)
    if not any(checkpoint.iterdir()):
        checkpoint.rmdir()


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    matches = ((_SAVED.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _files_in(checkpoint: Path) -> list[Path]:
    if not checkpoint.is_dir():
        return []
    return sorted(path for path in checkpoint.iterdir() if _FILE.fullmatch(path.name) and path.is_file())


def _is_ours(checkpoint: Path) -> bool:
    """By what the files say of themselves: a name proves nothing."""
    for path in _files_in(checkpoint):
        with path.open("rb") as file:
            head = file.read(128)
        if manifest.FORMAT.encode() in head or tensor_file.SIGNATURE in head:
            return True
    return False
