"""Finds and reads the files that users name, and caches what is worked out from them."""

import contextlib
import functools
import glob
import hashlib
import itertools
import os
import pathlib
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import numpy.typing as npt
from filelock import FileLock, Timeout

from shardwise._utils.files import NotText, TooLarge, atomic_write, cache_folder, read_pieces
from shardwise.comm.launchers import launched
from shardwise.comm.preparing import preparing
from shardwise.errors import DataError, UsageError

# --- Finding files, in the same order everywhere ---

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

_CLUTTER = {
    *("__macosx", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"),  # Operating systems'
    *("__pycache__", "_success"),  # Python's and Spark's
}


def absolute(path: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A path must be a string or a Path, not {path!r}.")
    if url := re.match(r"(\w\w+)://", os.fsdecode(path)):
        raise UsageError(
            f"Data is read from files, and not from {url[1]}:// URLs. Copy it here or mount its bucket, or "
            "give run.batches a stream from datasets.load_dataset(..., streaming=True)."
        )
    return os.path.abspath(os.path.expanduser(path))


def listed(paths: Paths) -> list[str]:
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        paths = [paths]
    if not (found := list(map(absolute, paths))):
        raise UsageError("The list of paths is empty. Name at least one file.")
    return found


def find_files(paths: Paths, *, ignoring: tuple[str, ...] = ()) -> list[str]:
    """A folder or a pattern stands for its files, sorted by bytes, less those that end as in `ignoring`."""
    found = []
    for path in listed(paths):
        if os.path.isfile(path):
            found.append(path)
            continue
        matches = [path] if os.path.isdir(path) else _matches(path)
        files = {file for match in matches for file in walk(match) if not file.lower().endswith(ignoring)}
        if not files:
            raise DataError(f"There is no file at {path}. Check the path or pattern.")
        found += sorted(files, key=os.fsencode)
    return found


def walk(path: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files at or under `path`. Links are followed, unless they lead back up."""
    if not os.path.isdir(path):
        if not is_clutter(os.path.basename(path)):
            yield path
    elif (real := os.path.realpath(path)) not in above:
        for entry in entries_of(path):
            if entry.is_dir():
                yield from walk(entry.path, above | {real})
            elif entry.is_file() or entry.is_symlink():  # A broken link is reported when it is read.
                yield entry.path


def unreadable(path: str, error: Exception) -> DataError:
    reason = getattr(error, "strerror", None) or re.sub(r"\.$", "", str(error)) or type(error).__name__
    return DataError(f"Cannot read {path}: {reason}. Mend or remove the file, or check the path.")


def _matches(pattern: str) -> list[str]:
    """Clutter is left out, unless the pattern spells out its name."""
    named = set(pattern.split(os.sep))
    return [
        match
        for match in glob.glob(pattern, recursive=True)
        if not any(map(is_clutter, set(match.split(os.sep)) - named))
    ]


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not is_clutter(e.name)), key=lambda e: os.fsencode(e.name))
    except OSError as error:
        raise DataError(f"Cannot list the folder {folder}: {error.strerror}. Check the path.") from None


def is_clutter(name: str) -> bool:
    """What file managers, archivers, editors and notebooks leave behind."""
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _CLUTTER


# --- Reading text, with errors that name the file and the remedy ---

_LARGEST_LIST = 4 << 30  # ImageNet-21k's 14 million names take 600 MB.
_LONGEST_LINE = 1 << 16
_NAME_THE_ENCODING = (
    "If it is text, save it as UTF-8, or name its encoding with encoding=, such as cp1252, utf-16-le, "
    "utf-16-be or utf-32."
)


def check_encoding(encoding: str | None) -> None:
    try:
        "\n".encode(encoding or "utf-8")
    except (LookupError, TypeError):
        raise UsageError(f"There is no encoding {encoding!r}. Use a name such as utf-8 or cp1252.") from None


def read_text_pieces(
    path: str, encoding: str | None, *, limit: int | None = None, remedy: str = _NAME_THE_ENCODING
) -> Iterator[str]:
    """The text in pieces, with "\\n" for line endings. A byte-order mark outranks `encoding`."""
    check_encoding(encoding)
    try:
        yield from read_pieces(path, limit, encoding or "utf-8")
    except OSError as error:
        raise unreadable(path, error) from None
    except TooLarge as cause:
        raise DataError(f"{path} is {cause}. Check the path, or split the data.") from None
    except NotText as cause:
        raise DataError(f"{path} is {cause}. {remedy}") from None


def read_lines(
    path: str, encoding: str | None, *, remedy: str = _NAME_THE_ENCODING
) -> Iterator[tuple[int, str]]:
    """The lines of a list or an index with their numbers, less the blank ones."""
    number, rest = 1, ""
    for text in read_text_pieces(path, encoding, limit=_LARGEST_LIST, remedy=remedy):
        # Each line is followed by its run of line endings, so a file of nothing else is passed over quickly.
        *parts, rest = re.split(r"(\n+)", rest + text)
        for line, endings in zip([*parts[::2], rest], [*parts[1::2], ""], strict=True):
            if len(line) > _LONGEST_LINE:
                raise DataError(
                    f"{path}, line {number:,}: over {_LONGEST_LINE:,} characters. Is this a list?"
                )
            if endings and line.strip():
                yield number, line
            number += len(endings)
    if rest.strip():
        yield number, rest


# --- Open files ---

_MOST_OPEN = 128  # A process may often have only 1,024.

_seeking = threading.Lock()


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    """For Windows, which has no `pread`, and no forked workers that would share the position."""
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


_read_at = getattr(os, "pread", _seek_and_read)


class Handles:
    """Open files that threads and forked workers can share."""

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


# --- The cache: what was worked out from a file, such as its index, until the file changes ---


Numbers = npt.NDArray[np.int64]

_SECONDS_TO_NOTICE = 10.0


class Stamp(NamedTuple):
    """One version of a file."""

    path: str
    size: int
    mtime_ns: int
    ctime_ns: int

    def check(self) -> None:
        if stamp_of(self.path) != self:
            raise DataError(
                f"{self.path} has changed since the dataset was made, so its index is stale. Make it again."
            )


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from None
    return Stamp(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def cached(source: str, kind: str, write: Callable[[BinaryIO], object], version: object = None) -> str:
    """The path of what `write` makes of `source`. Of the ranks that share the cache, only one calls it.

    The entry is replaced when `version` changes, which by default it does with `source`. The other ranks wait
    here, and if the writer dies, one of them takes over. No rank's timeout runs meanwhile.
    """
    user = os.getuid() if hasattr(os, "getuid") else None  # Users who share a cache have their own entries.
    family = cache_folder() / f"{digest((user, os.path.realpath(source)))}-{kind}"
    entry = pathlib.Path(f"{family}.{digest(version or stamp_of(source)[1:])}")
    if entry.exists():
        return str(entry)
    try:
        family.parent.mkdir(parents=True, exist_ok=True)
        with preparing():
            _make_entry(source, family, entry, write)
    except OSError as error:
        raise DataError(
            f"Cannot keep the {kind.partition('-')[0]} of {source} in {family.parent}: {error.strerror}. "
            "Set SHARDWISE_CACHE to a folder that is writable and has room."
        ) from None
    return str(entry)


def cached_numbers(source: str, kind: str, compute: Callable[[], Numbers]) -> Numbers:
    entry = cached(source, kind, lambda file: np.save(file, compute()))
    try:
        return np.asarray(np.load(entry, allow_pickle=False), np.int64)
    except (OSError, ValueError, EOFError):
        raise DataError(f"The {kind} of {source} is damaged. Delete {entry}, and it is made again.") from None


def _make_entry(
    source: str, family: pathlib.Path, entry: pathlib.Path, write: Callable[[BinaryIO], object]
) -> None:
    for attempt in itertools.count():
        with contextlib.suppress(Timeout), FileLock(f"{family}-lock", timeout=_SECONDS_TO_NOTICE):
            if not entry.exists():
                _replace_entry(pathlib.Path(f"{family}-{digest(socket.gethostname())}"), entry, write)
        if entry.exists():
            return
        if attempt == 0 and launched().rank == 0:
            print(f"shardwise: Waiting for another process to read {source}.", file=sys.stderr, flush=True)


def _replace_entry(latest: pathlib.Path, entry: pathlib.Path, write: Callable[[BinaryIO], object]) -> None:
    """Makes `entry`, and removes the one that this host made before it, whose suffix `latest` holds.

    Another host's may be in use: hosts may share the cache, and yet each have its own file at one path.
    """
    with contextlib.suppress(OSError, ValueError):  # Windows keeps a file that is open.
        entry.with_suffix(latest.read_text()).unlink()
    latest.write_text(entry.suffix)
    # It may be a whole copy of a file that other users cannot read.
    with atomic_write(entry, mode=0o600, temporary=latest.with_suffix(".draft")) as file:
        write(file)


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).hexdigest()
