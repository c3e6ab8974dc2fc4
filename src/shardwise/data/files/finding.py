"""Turns the paths, patterns and folders that users name into lists of files, in the same order everywhere."""

import glob
import os
import re
from collections.abc import Iterable, Iterator

from shardwise.errors import DataError, UsageError

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

_CLUTTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    "thumbs.db",
    "desktop.ini",
    "_success",
}


def absolute(path: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A path must be a string or a Path, not {path!r}.")
    return os.path.abspath(os.path.expanduser(path))


def find_files(paths: Paths, *, ignoring: tuple[str, ...] = ()) -> list[str]:
    """A folder or a pattern stands for its files, sorted by bytes, less those that end as in `ignoring`."""
    found = []
    for path in map(
        absolute, [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else paths
    ):
        if os.path.isfile(path):
            found.append(path)
            continue
        matches = [path] if os.path.isdir(path) else _matches(path)
        files = {file for match in matches for file in walk(match) if not file.lower().endswith(ignoring)}
        if not files:
            raise DataError(f"There is no file at {path}. Check the path or pattern.")
        found += sorted(files, key=os.fsencode)
    if not found:
        raise UsageError("The list of paths is empty. Name at least one file.")
    return found


def walk(path: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files at or under `path`. Links are followed, unless they lead back up."""
    if not os.path.isdir(path):
        if not _is_clutter(os.path.basename(path)):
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
        if not any(map(_is_clutter, set(match.split(os.sep)) - named))
    ]


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not _is_clutter(e.name)), key=lambda e: os.fsencode(e.name))
    except OSError as error:
        raise DataError(f"Cannot list the folder {folder}: {error.strerror}. Check the path.") from None


def _is_clutter(name: str) -> bool:
    """What file managers, archivers, editors and notebooks leave behind."""
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _CLUTTER
