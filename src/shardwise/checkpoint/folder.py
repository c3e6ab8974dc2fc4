"""The folder that holds checkpoints, one numbered subfolder each. Several jobs may write to it at once.

A save is written under a hidden name, and one rename makes it a checkpoint.
"""

import contextlib
import errno
import itertools
import os
import re
import secrets
from pathlib import Path

import psutil

from shardwise.checkpoint import manifest, safetensors
from shardwise.comm.addresses import host_identity
from shardwise.errors import CheckpointError, UsageError

_SAVED = re.compile(r"save-([0-9]{6,})")
_STAGING = re.compile(r"\.saving-[0-9a-f]{16}(?:-(?P<host>[0-9a-f]{16})-(?P<process>[0-9]{1,9}))?")
_FILE = re.compile(r"manifest\.json|rank-[0-9]{5,}\.safetensors")
_STALE_SECONDS = 3600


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


def is_checkpoint(folder: Path) -> bool:
    """Decides by the files' contents, since a name proves nothing."""
    for path in _files_in(folder):
        with path.open("rb") as file:
            head = file.read(128)
        if manifest.FORMAT.encode() in head or safetensors.SIGNATURE in head:
            return True
    return False


def checkpoints_in(folder: Path) -> list[Path]:
    """The numbered ones, newest first, damaged or not."""
    try:
        folder.lstat()
    except FileNotFoundError:  # After any other error, starting afresh could cost the whole run.
        return []
    if not folder.is_dir():
        raise CheckpointError(
            f"{folder} is not a folder. Give the path that run.save was given. "
            "To start from a file of weights, pass it to sw.distribute as weights=."
        )
    # Empty ones too: pruning leaves none that is the newest, so something else has taken its files.
    return [path for path in _numbered(folder) if path.is_dir()]


def begin_staging(folder: Path) -> Path:
    if is_checkpoint(folder):
        raise UsageError(f"{folder} is itself a checkpoint. Save to the folder above it, or to a new one.")
    folder.mkdir(parents=True, exist_ok=True)
    # Random, so that a rank which outlived its job cannot write into a later save.
    staging = folder / f".saving-{secrets.token_hex(8)}-{host_identity()}-{os.getpid()}"
    staging.mkdir()
    now = staging.stat().st_mtime  # By the file server's clock.
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Its job may commit it meanwhile.
            if _is_left_by_a_crash(path, now):  # It takes room that this save may need.
                remove(path)
    return staging


def commit(staging: Path) -> Path:
    """Returns the checkpoint that the staging folder has become."""
    flush_folder(staging)
    last = max(map(_number_of, _numbered(staging.parent)), default=0)
    for number in itertools.count(last + 1):
        try:
            checkpoint = staging.rename(staging.with_name(f"save-{number:06}"))
            break
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # Else another job has taken the number.
                raise
    flush_folder(staging.parent)
    for path in _numbered(staging.parent):
        with contextlib.suppress(OSError):
            path.rmdir()  # Only if it is empty, as a crash in an earlier pruning may have left it.
    return checkpoint


def remove(checkpoint: Path) -> None:
    """Follows no link. Anything that somebody else has put in it stays, and so then does the folder."""
    if checkpoint.is_symlink():
        return
    with contextlib.suppress(FileNotFoundError):  # Two runs that resumed from it may both prune it.
        # The manifest goes last, so that what a crash leaves can still be told to be this run's.
        for path in sorted(_files_in(checkpoint), key=lambda path: path.name == manifest.NAME):
            path.unlink(missing_ok=True)
        if not any(checkpoint.iterdir()):
            checkpoint.rmdir()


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


def _is_left_by_a_crash(path: Path, now: float) -> bool:
    """Whether it is a staging folder whose process has ended, or, as other hosts' are unseen, long idle."""
    if not (name := _STAGING.fullmatch(path.name)):
        return False
    if name["host"] == host_identity() and not psutil.pid_exists(int(name["process"])):
        return True
    return now - max(each.lstat().st_mtime for each in (path, *_files_in(path))) > _STALE_SECONDS


def _numbered(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if _SAVED.fullmatch(path.name)), key=_number_of)[::-1]


def _number_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("save-"))


def _files_in(checkpoint: Path) -> list[Path]:
    if not checkpoint.is_dir():
        return []
    return sorted(path for path in checkpoint.iterdir() if _FILE.fullmatch(path.name) and path.is_file())
