"""The folder that holds checkpoints, one numbered subfolder each. Several runs may write to it at once.

A run prunes, and resumes from, only the checkpoints of its own lineage.

[Note: committing] Nothing is renamed or written twice, since a bucket can do neither. A save first
creates a hidden marker beside its subfolder, and writes the manifest last. A subfolder that has a marker and
no whole manifest is unfinished: loads ignore it, and it is removed once its job is gone. Without a marker,
the same subfolder is a damaged checkpoint, which a load must report.

[Note: lineage] Every `Run` takes a random id, and a new one at each `load`. A checkpoint is the n-th save
under one id, and records for each id how many of its saves led up to it. That is a vector clock: it grows
with the restarts and not with the saves, and stays true when the checkpoints in between are pruned.
"""

import contextlib
import datetime
import errno
import functools
import json
import os
import re
import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import psutil

from shardwise._utils import stores
from shardwise._utils.stores import AnyPath, StoreError, StorePath
from shardwise.checkpoint import manifest, safetensors
from shardwise.checkpoint.shard_file import shard_name
from shardwise.comm.addresses import host_identity
from shardwise.errors import CheckpointError, ShardwiseWarning, UsageError

# --- Listing, committing and removing checkpoints ---

_SAVED = re.compile(r"save-([0-9]{6,})")
_MARKER = re.compile(
    r"\.saving-(?:(?P<number>[0-9]{6,})\.)?[0-9a-f]{16}(?:-(?P<host>[0-9a-f]{16})-(?P<process>[0-9]{1,9}))?"
)
"""One without a number is a folder, in which version 0.1.0 wrote a save."""
_FILE = re.compile(r"manifest\.json|rank-[0-9]{5,}\.safetensors")
_STALE_SECONDS = 3600


def as_path(path: object) -> AnyPath:
    """Absolute, since the script may change its directory while a save runs in the background."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"The path comes first and must name a folder, which a {type(path).__name__} does not."
        )
    if not os.fspath(path):
        raise UsageError("The path must name a folder, and is empty.")
    found = stores.locate(path)
    return found.absolute() if isinstance(found, Path) else found


def is_checkpoint(folder: AnyPath) -> bool:
    """Decides by the files' contents, since a name proves nothing."""
    for path in _files_in(folder):
        with path.open("rb") as file:
            head = file.read(128)
        if manifest.FORMAT.encode() in head or safetensors.SIGNATURE in head:
            return True
    return False


def _checkpoints_in(folder: AnyPath) -> list[AnyPath]:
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
    numbered, markers = _listing(folder)
    # Empty ones too: pruning leaves none that is the newest, so something else has taken its files.
    return [path for path in numbered if path.is_dir() and (path not in markers or _is_committed(path))]


class Draft:
    """A save that is not committed yet, known by its marker. See [Note: committing]."""

    def __init__(self, marker: AnyPath) -> None:
        self.marker, self.path = marker, _marked_by(marker)

    @classmethod
    def begin(cls, folder: AnyPath) -> "Draft":
        """Takes the next number, and then removes what crashes have left, which takes room."""
        if is_checkpoint(folder):
            raise UsageError(
                f"{folder} is itself a checkpoint. Save to the folder above it, or to a new one."
            )
        folder.mkdir(parents=True, exist_ok=True)
        number = 0
        while True:
            numbered, markers = _listing(folder)
            number = 1 + max(
                [number, *(_number_of(p) for p in (*numbered, *markers) if _SAVED.fullmatch(p.name))]
            )
            draft = cls(
                folder / f".saving-{number:06}.{secrets.token_hex(8)}-{host_identity()}-{os.getpid()}"
            )
            if draft._claim():
                break
            time.sleep(secrets.randbelow(50) / 1000)  # Two jobs may each have given way to the other.
        for path, its_markers in _listing(folder)[1].items():
            with contextlib.suppress(OSError):  # Its job may commit it meanwhile.
                if path != draft.path:
                    _clear_if_crashed(path, its_markers, now=stores.modified(draft.marker))
        return draft

    def join(self) -> bool:
        """Whether this rank may write into it: not if it sees another disk, or its job was given up."""
        # A network file system may not show rank 0's folders yet, and a bucket has no empty ones.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.marker.exists():
            return False
        self.path.mkdir(exist_ok=True)
        return True

    def commit(self, contents: manifest.Manifest) -> None:
        """Returns once it is a checkpoint, and would stay one through a loss of power."""
        flush_folder(self.path)
        contents.write(self.path)
        flush_folder(self.path)
        flush_folder(self.path.parent)
        with contextlib.suppress(OSError):  # A bucket may be mounted without the right to delete.
            self.marker.unlink()
            numbered, markers = _listing(self.path.parent)
            for path in set(numbered) - markers.keys():
                with contextlib.suppress(OSError):
                    path.rmdir()  # Only if it is empty, as a crash in an earlier pruning may have left it.

    def discard(self) -> None:
        if self.marker.exists():  # Else it was cleared, and the number may be another save's by now.
            (self.path / manifest.NAME).unlink(missing_ok=True)
            _remove_unfinished(self.path, [self.marker])

    def _claim(self) -> bool:
        """In a bucket, all hosts can create the same folder, but they see each other's markers."""
        is_claimed = False
        try:
            stores.write_new(self.marker, b"")
            flush_folder(self.path.parent)
            if set(_listing(self.path.parent)[1].get(self.path, ())) <= {self.marker}:
                with contextlib.suppress(FileExistsError):
                    self.path.mkdir()
                    is_claimed = True
        finally:
            if not is_claimed:
                with contextlib.suppress(OSError):
                    self.marker.unlink()
        return is_claimed


def remove(checkpoint: AnyPath) -> None:
    """Follows no link. Anything that somebody else has put in it stays, and so then does the folder."""
    if checkpoint.is_symlink():
        return
    with contextlib.suppress(FileNotFoundError):  # Two runs that resumed from it may both prune it.
        # The manifest goes last, so that what a crash leaves can still be told to be this run's.
        files = _files_in(checkpoint)
        stores.unlink_all(path for path in files if path.name != manifest.NAME)
        stores.unlink_all(path for path in files if path.name == manifest.NAME)
        if not any(checkpoint.iterdir()):
            checkpoint.rmdir()


def flush_folder(folder: AnyPath) -> None:
    if isinstance(folder, StorePath):
        return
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


def _clear_if_crashed(path: AnyPath, markers: list[AnyPath], now: float) -> None:
    """If the processes that marked it have ended, or, as other hosts' are unseen, it has long been idle."""
    names = filter(None, (_MARKER.fullmatch(marker.name) for marker in markers))
    has_ended = all(
        name["host"] == host_identity() and not psutil.pid_exists(int(name["process"])) for name in names
    )
    idle_times = (now - stores.modified(each) for each in (*markers, *_files_in(path)))
    if not has_ended and any(seconds <= _STALE_SECONDS for seconds in idle_times):
        return
    if path in markers:
        remove(path)
    elif _is_committed(path):
        for marker in markers:
            marker.unlink()
    else:
        _remove_unfinished(path, markers)


def _remove_unfinished(path: AnyPath, markers: list[AnyPath]) -> None:
    """The markers outlast it, or it would pass for a damaged checkpoint."""
    stores.abort_uploads(path)
    remove(path)
    if not path.exists():
        flush_folder(path.parent)
        for marker in markers:
            marker.unlink()


def _is_committed(path: AnyPath) -> bool:
    """Whether its manifest is whole. Raises if it is unreadable, since the answer decides what goes."""
    try:
        json.loads((path / manifest.NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return False
    return True


def _listing(folder: AnyPath) -> tuple[list[AnyPath], dict[AnyPath, list[AnyPath]]]:
    """The numbered entries, newest first, and the markers by the subfolder that they mark."""
    paths = stores.entries_in(folder)
    markers: dict[AnyPath, list[AnyPath]] = {}
    for path in paths:
        if _MARKER.fullmatch(path.name):
            markers.setdefault(_marked_by(path), []).append(path)
    return sorted((path for path in paths if _SAVED.fullmatch(path.name)), key=_number_of)[::-1], markers


def _marked_by(marker: AnyPath) -> AnyPath:
    name = _MARKER.fullmatch(marker.name)
    return marker.with_name(f"save-{name['number']}") if name and name["number"] else marker


def _number_of(checkpoint: AnyPath) -> int:
    return int(checkpoint.name.removeprefix("save-"))


def _files_in(checkpoint: AnyPath) -> list[AnyPath]:
    return [path for path in stores.files_in(checkpoint) if _FILE.fullmatch(path.name)]


# --- Which checkpoints are a run's own ---

SaveId = tuple[str, int]
"""A run's id, and a count of its saves."""

_LISTED = 10
_UNREADABLE = (OSError, manifest.Damage, CheckpointError, LookupError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class Lineage:
    run: str
    ancestors: Mapping[str, int]
    """For each id, how many of its saves led up to this checkpoint, itself included."""
    abandoned: Mapping[str, int] = field(default_factory=dict)
    """The same for the saves that a run left behind when it went back to an earlier one."""

    @property
    def id(self) -> SaveId:
        return self.run, self.ancestors[self.run]

    def all_saves(self) -> list[SaveId]:
        return [(run, count) for run, count in (*self.ancestors.items(), *self.abandoned.items()) if count]

    def descends_from(self, other: "Lineage") -> bool:
        run, count = other.id
        return self.ancestors.get(run, 0) >= count

    def supersedes(self, other: "Lineage") -> bool:
        run, count = other.id
        return self.id != other.id and (self.descends_from(other) or self.abandoned.get(run, 0) >= count)

    def abandoning(self, saves: Iterable[SaveId]) -> "Lineage":
        abandoned = dict(self.abandoned)
        for run, count in saves:
            abandoned[run] = max(count, abandoned.get(run, 0))
        return replace(self, abandoned=abandoned)


class History:
    """What one `Run` has saved and loaded. Only rank 0's is used."""

    def __init__(self) -> None:
        self._head = _begin_run()
        self._written: dict[AnyPath, Lineage] = {}
        self._named: set[SaveId] = set()
        """The checkpoints that were loaded by name. The script would ask for them again after a restart."""
        self._overtaken: set[SaveId] = set()
        """The later checkpoints that such a load went back from. They may be those of a job like this one."""
        self._examined: set[AnyPath] = set()
        """The folders whose abandoned checkpoints are known."""
        self._warned: set[AnyPath] = set()

    def next_in(self, folder: AnyPath) -> Lineage:
        """The lineage of a checkpoint that is about to be added to `folder`."""
        head = self._head
        if folder.resolve() not in self._examined:
            # The run that this one resumed may have saved here again, after the checkpoint that was loaded.
            self._examined.add(folder.resolve())
            found = filter(None, _lineages_in(folder).values())
            head = head.abandoning(each.id for each in found if each.run in head.ancestors)
        self._head = replace(head, ancestors={**head.ancestors, head.run: head.id[1] + 1})
        return self._head

    def saved(self, checkpoint: AnyPath, keep: int | None) -> None:
        """Prunes the folder of a checkpoint that was just committed, unless `keep` is None."""
        folder, head = checkpoint.parent, self._head
        self._written[checkpoint.resolve()] = head
        found = {path: lineage for path, lineage in _lineages_in(folder).items() if lineage}
        own_runs = {each.run for each in self._written.values()}
        line = [path for path, each in found.items() if head.descends_from(each)]
        # Counted separately, so that abandoned checkpoints never displace the one that was loaded.
        left_behind = [path for path, each in found.items() if each.run in own_runs and path not in line]
        for path in (*line[keep:], *left_behind[keep:]) if keep else ():
            if found[path].id not in self._named:
                remove(path)
                self._written.pop(path.resolve(), None)
        own = {*line, *left_behind}
        others = [
            path
            for path, each in found.items()
            if path not in own and (each.id in self._overtaken or not head.supersedes(each))
        ]
        if others and folder.resolve() not in self._warned:
            self._warned.add(folder.resolve())
            warnings.warn(
                f"{folder} also holds checkpoints of another run, such as {others[0].name}, which this one "
                "will not remove. To resume either run, you may have to name its checkpoint, such as "
                f"{checkpoint.name}. Give each run a folder of its own.",
                ShardwiseWarning,
                stacklevel=1,
            )

    def loaded(self, checkpoint: AnyPath, *, by_name: bool) -> None:
        found: dict[AnyPath, Lineage | None] = {}
        with contextlib.suppress(OSError):  # A checkpoint may be readable where its folder is not.
            found = _lineages_in(checkpoint.parent)
        start = found.get(checkpoint) or _read_lineage(checkpoint) or _begin_run()
        later = [each.id for each in found.values() if each and each.supersedes(start)]
        # Whatever led up to the state that this load replaces is left behind too.
        self._head = _begin_run(start).abandoning([*later, *self._head.all_saves()])
        self._examined = {checkpoint.parent.resolve()} if checkpoint in found else set()
        if by_name:
            self._named.add(start.id)
            self._overtaken.update(later)

    def candidates(self, folder: AnyPath, fits: Callable[[AnyPath], bool]) -> list[AnyPath]:
        """What to load from `folder`, and then what to fall back to. Raises if the run meant is unclear."""
        if is_checkpoint(folder):
            return [folder]
        found = _lineages_in(folder)
        own = {path: self._written[path.resolve()] for path in found if path.resolve() in self._written}
        own = {path: lineage for path, lineage in own.items() if found[path] in (None, lineage)}
        if own:  # Whatever is unreadable beside them is then another run's.
            found = {path: lineage for path, each in found.items() if (lineage := own.get(path, each))}
        newest = next(iter(own.values()), None) or _newest(folder, found, fits)
        line: list[AnyPath] = []
        by_number = False
        for path, each in found.items():
            # Checkpoints that record no lineage can only be taken in the order of their numbers.
            if (
                each is None
                or (newest and newest.descends_from(each))
                or (by_number and _is_unrecorded(each))
            ):
                line.append(path)
                by_number = by_number or (each is not None and _is_unrecorded(each))
        return line


def _begin_run(start: Lineage | None = None) -> Lineage:
    run = secrets.token_hex(8)
    return Lineage(run, {**start.ancestors, run: 0}, start.abandoned) if start else Lineage(run, {run: 0})


def _newest(
    folder: AnyPath, found: Mapping[AnyPath, Lineage | None], fits: Callable[[AnyPath], bool]
) -> Lineage | None:
    """The checkpoint that no other supersedes. Of several, the only one that fits the model."""
    known = {path: lineage for path, lineage in found.items() if lineage}
    ends: dict[SaveId, AnyPath] = {}
    for path, lineage in known.items():
        if not any(other.supersedes(lineage) for other in known.values()):
            ends.setdefault(lineage.id, path)
    paths = list(ends.values())
    if len(paths) > 1:
        paths = list(filter(fits, paths)) or paths[:1]
    if len(paths) > 1:
        listing = "".join(f"\n  {path}, saved {_time_of(path)}" for path in paths[:_LISTED])
        raise CheckpointError(
            f"{folder} holds the checkpoints of {len(paths)} runs, and it is unclear which is meant. Give "
            f"the path of one, or move the others away. The newest of each run:{listing}"
        )
    return known[paths[0]] if paths else None


def _time_of(checkpoint: AnyPath) -> str:
    return f"{datetime.datetime.fromtimestamp(stores.modified(_files_in(checkpoint)[0])):%Y-%m-%d %X}"


def _lineages_in(folder: AnyPath) -> dict[AnyPath, Lineage | None]:
    """The numbered checkpoints, newest first. One whose lineage cannot be read has None."""
    found: dict[AnyPath, Lineage | None] = {}
    earlier: list[SaveId] = []
    for path in reversed(_checkpoints_in(folder)):
        if (lineage := _read_lineage(path)) and _is_unrecorded(lineage):
            # It is newer than those before it, but may be of another run, so they are not its ancestors.
            lineage = lineage.abandoning(earlier)
            earlier.append(lineage.id)
        found[path] = lineage
    return dict(reversed(found.items()))


def _is_unrecorded(lineage: Lineage) -> bool:
    """Whether its checkpoint records no lineage, and so goes by the manifest's digest."""
    return lineage.run.startswith("sha256:")


def _read_lineage(checkpoint: AnyPath) -> Lineage | None:
    """From the manifest, or if that is damaged, from the copy in rank 0's file."""
    with _unless_unreadable():
        return _in_manifest(checkpoint, stores.version_of(checkpoint / manifest.NAME))
    with _unless_unreadable():
        metadata = safetensors.read_header(checkpoint / shard_name(0)).metadata
        return _checked(json.loads(metadata["lineage"]))
    return None  # Loading it will say what is wrong.


@contextlib.contextmanager
def _unless_unreadable() -> Iterator[None]:
    try:
        yield
    except StoreError:  # The next request may succeed, and load what is another run's.
        raise
    except _UNREADABLE:
        pass


@functools.lru_cache(maxsize=4096)
def _in_manifest(checkpoint: AnyPath, _version: object) -> Lineage:
    _, digest, contents = manifest.verified(checkpoint)
    if (recorded := contents["values"].get("lineage")) is None:
        return Lineage(f"sha256:{digest}", {f"sha256:{digest}": 1})
    return _checked(recorded)


def _checked(fields: Any) -> Lineage:
    lineage = msgspec.convert(fields, Lineage)
    if lineage.run not in lineage.ancestors:
        raise ValueError("the run has no count")
    return lineage
