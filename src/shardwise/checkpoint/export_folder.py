"""Puts an export into its folder, or beside it, without losing anything that no export wrote.

The files are written in a hidden staging subfolder, and moved into place once all are on disk. A lock on the
folder is held throughout, so that two exports run one after the other.

[Note: recognising an export's files]
A name proves nothing, and a list in the folder would not notice `save_pretrained` writing over it. So the
header of each weights file has a checksum of that whole file, and a digest of each JSON file that was
written beside it. A file is an export's if it is no link, and is still what these describe.
"""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from shardwise._utils import stores
from shardwise._utils.stores import AnyPath, StorePath
from shardwise.checkpoint.errors import explain_os_errors, first_few
from shardwise.checkpoint.folder import flush_folder
from shardwise.checkpoint.lease import Lease
from shardwise.checkpoint.safetensors import (
    BLOCK,
    METADATA,
    SIGNATURE,
    encode_tensors,
    read_header,
    write_tensors,
)
from shardwise.checkpoint.tensors import TensorMeta
from shardwise.errors import CheckpointError

# --- File names, which are those that Hugging Face's libraries look for ---

MODEL, DIFFUSERS = STEMS = ("model", "diffusion_pytorch_model")
"""How the names of a model's weights begin."""
CONFIG, GENERATION_CONFIG = CONFIGS = ("config.json", "generation_config.json")
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
BASE = "base"
"""The subfolder for an adapter's base model. Beside the adapter, it would pass for the trained model."""
VALUES, TENSORS_IN_VALUES = "extra_state.json", "extra_state.safetensors"

_LOADED = "|".join([*STEMS, "pytorch_model", "adapter_model", "consolidated"])
WEIGHTS = re.compile(
    rf"({_LOADED})(\.safetensors)?(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)|extra_state\.safetensors"
)
"""The weights that loaders take from a folder unless they are asked for others."""
ENTRY_POINTS = re.compile(
    rf"({_LOADED})\.(safetensors|bin)\.index\.json|adapter_config\.json|extra_state\.json"
)
"""The files by which loaders find weights."""

# --- Recognising an export's files ---

_BLANK = "0" * 16
"""Stands for the checksum while that is computed."""
_CHECKSUM_OFFSET = 8 + len(SIGNATURE + b',"format":"pt","checksum":"')
_KEYS, _TEXTS = "keys", "written_with"
_VERSIONS = ("transformers_version", "_diffusers_version", "peft_version")
_LARGEST_TEXT = 1 << 30


def write_weights(
    path: AnyPath,
    metas: Mapping[str, TensorMeta],
    tensors: Callable[[], Iterable[Tensor]],
    texts: Mapping[str, str],
    converted: bool,
) -> None:
    """`texts` are the JSON files beside it. `converted` says that the keys are those of `save_pretrained`."""
    digests = {name: _json_digest(text.encode()) for name, text in texts.items()}
    metadata = {"checksum": _BLANK, _TEXTS: json.dumps(digests)}
    if converted:
        metadata[_KEYS] = "save_pretrained"
    if isinstance(path, StorePath):  # An upload cannot go back to its header, so the tensors come twice.
        checksums = encode_tensors(metas, tensors(), metadata, lambda *_: None).checksums
        write_tensors(path, metas, tensors(), metadata | {"checksum": _digest_of_checksums(checksums)})
        return
    written = write_tensors(path, metas, tensors(), metadata)
    with path.open("r+b") as file:
        file.seek(_CHECKSUM_OFFSET)
        file.write(_digest_of_checksums(written.checksums).encode())
        file.flush()
        os.fsync(file.fileno())


def has_own_keys(metadata: Mapping[str, Any]) -> bool:
    """Whether an export wrote the file under the names that the model has in memory."""
    return metadata.get("writer") == METADATA["writer"] and _KEYS not in metadata


def _is_intact_export(path: AnyPath, keep_alive: Callable[[], None]) -> bool:
    """Whether an export wrote these weights, and nothing has changed them. Reads the whole file."""
    if (metadata := _read_metadata(path)) is None:
        return False
    with path.open("rb") as file:
        if "checksum" not in metadata:  # As version 0.1.0 wrote them.
            return metadata == METADATA and file.read(8 + len(SIGNATURE))[8:] == SIGNATURE
        checksums: list[int] = []
        buffer = memoryview(bytearray(min(BLOCK, path.stat().st_size)))
        while size := file.readinto(buffer):
            if not checksums and size >= _CHECKSUM_OFFSET + len(_BLANK):
                buffer[_CHECKSUM_OFFSET : _CHECKSUM_OFFSET + len(_BLANK)] = _BLANK.encode()
            checksums.append(zlib.crc32(buffer[:size]))
            keep_alive()
    return bool(_digest_of_checksums(checksums) == metadata["checksum"])


def _written_with(weights: Iterable[AnyPath]) -> set[AnyPath]:
    """The JSON files that an export wrote together with these weights, and that are unchanged."""
    found = set()
    for path in weights:
        metadata = _read_metadata(path) or {}
        if metadata == METADATA and "-of-" in path.name:  # Version 0.1.0 kept no digests.
            found.add(path.with_name(f"{path.name.partition('-')[0]}.safetensors.index.json"))
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            digests = json.loads(metadata.get(_TEXTS, "{}"))
            beside = (each for each in path.parent.iterdir() if each.name in digests and each not in found)
            found |= {each for each in beside if _json_digest_of(each) == digests[each.name]}
    return {path for path in found if path.is_file() and not path.is_symlink()}


def _json_digest(text: bytes) -> str:
    """Of the parsed JSON, so that neither an editor's layout nor a library's version counts as a change."""
    try:
        value = json.loads(text)
        meaning = {k: v for k, v in value.items() if k not in _VERSIONS} if isinstance(value, dict) else value
        text = json.dumps(meaning, sort_keys=True).encode()
    except (ValueError, RecursionError):
        pass
    return hashlib.sha256(text).hexdigest()[:32]


def _json_digest_of(path: AnyPath) -> str | None:
    return (
        _json_digest(path.read_bytes()) if path.is_file() and path.stat().st_size <= _LARGEST_TEXT else None
    )


def _read_metadata(path: AnyPath) -> dict[str, Any] | None:
    if path.is_symlink() or not path.is_file():
        return None
    try:
        return read_header(path).metadata
    except CheckpointError:
        return None


def _digest_of_checksums(checksums: list[int]) -> str:
    return hashlib.sha256(json.dumps(checksums).encode()).hexdigest()[: len(_BLANK)]


# --- Placing an export ---

_LOCK, _STAGING = ".exporting.lock", re.compile(r"\.exporting-[0-9a-f]{16}")
_LONGEST_WAIT = 1800
"""Seconds to wait for another export into the same folder."""
_OVERWRITE = "Pass overwrite=True (--overwrite) to replace what is there, or choose another folder."
_ELSEWHERE = "Choose another folder."
_CHECK_DISK = "Check the permissions and the free space."


@dataclass(frozen=True)
class Contents:
    """An export's files, by their paths within its folder."""

    weights: Sequence[Path]
    texts: Mapping[Path, str]
    write_weights: Callable[[AnyPath], None]
    """Writes them all under the folder that it is given."""
    unwanted: Sequence[Path] = ()
    """What would keep this export from loading, apart from other weights."""
    needs: Sequence[AnyPath] = ()
    """The files or folder of an adapter's base, if that is not among `weights`."""


class _Refusal(Exception):
    """Why the export cannot go into the folder, and a remedy."""


def place(
    target: AnyPath,
    contents_for: Callable[[AnyPath], Contents],
    sources: Sequence[AnyPath],
    overwrite: bool,
    keep_alive: Callable[[], None],
) -> None:
    """Raises unless the export ends up in `target`. `sources` are the weights that the run started from."""
    is_new = isinstance(target, Path) and not os.path.lexists(target)
    try:
        with explain_os_errors(f"export to {target}", _CHECK_DISK), _locked(target, keep_alive):
            _Replacement(target, contents_for(target), sources, overwrite, keep_alive).run()
    except _Refusal as refusal:
        reason, remedy = refusal.args
        refused = f"export to {target}, since {reason}"
        with explain_os_errors(f"{refused}. Nor could the export be written elsewhere", _CHECK_DISK):
            beside = _make_beside(target)
            try:
                with _locked(beside, keep_alive):
                    _Replacement(beside, contents_for(beside), (), False, keep_alive).run()
            finally:
                _remove_if_empty(beside)
        raise CheckpointError(f"Cannot {refused}. The export is in {beside} instead. {remedy}") from None
    finally:
        if is_new:
            _remove_if_empty(target)


class _Replacement:
    def __init__(
        self,
        folder: AnyPath,
        contents: Contents,
        sources: Sequence[AnyPath],
        overwrite: bool,
        keep_alive: Callable[[], None],
    ) -> None:
        self._folder, self._contents, self._sources = folder, contents, sources
        self._overwrite, self._keep_alive = overwrite, keep_alive
        self._paths = [*contents.weights, *contents.texts]
        self._folders = sorted({folder, *(folder / path.parent for path in self._paths)})
        self._intact: set[tuple[AnyPath, object]] = set()
        """The versions of the weights that were found to be an export's, so that each is read once."""

    def run(self) -> None:
        try:
            self._displaced()
        except PermissionError as error:
            raise _Refusal(f"{error.filename} cannot be read", _ELSEWHERE) from None
        staging = self._folder / f".exporting-{secrets.token_hex(8)}"
        try:
            for path in self._paths:
                (staging / path.parent).mkdir(parents=True, exist_ok=True)
            self._contents.write_weights(staging)
            for path, text in self._contents.texts.items():
                stores.write_new(staging / path, text.encode())
            displaced = self._displaced()  # Again, since other programs do not know of the lock.
        except BaseException:
            _remove_staging(staging)
            raise
        action = f"export to {self._folder}. The files that are not yet in place are in {staging}"
        with explain_os_errors(action, _CHECK_DISK):
            self._commit(staging, displaced)
        _remove_staging(staging)

    def _commit(self, staging: AnyPath, displaced: set[AnyPath]) -> None:
        """The JSON files go first and come back last, so that no loader joins the files of two exports, and
        so that after a crash each file that is left is still known as an export's."""
        old_weights = {path for path in displaced if WEIGHTS.fullmatch(path.name)}
        for path in sorted(displaced - old_weights, key=lambda path: path.name in CONFIGS):
            path.unlink(missing_ok=True)
        for folder in self._folders:
            folder.mkdir(exist_ok=True)
        for path in self._contents.weights:
            stores.move(staging / path, self._folder / path)
            if isinstance(staging, StorePath):  # There a move is a copy, and takes a while.
                self._keep_alive()
        for path in old_weights - {self._folder / path for path in self._contents.weights}:
            path.unlink(missing_ok=True)
        for path in self._contents.texts:
            if not (self._folder / path).exists():
                stores.move(staging / path, self._folder / path)
        for folder in self._folders:
            flush_folder(folder)

    def _displaced(self) -> set[AnyPath]:
        """What must go. Raises a `_Refusal` if some of it may not."""
        not_folders = {folder for folder in self._folders[1:] if folder.is_symlink() or folder.is_file()}
        folders = [folder for folder in self._folders if folder.is_dir() and folder not in not_folders]
        present = [path for folder in folders for path in stores.entries_in(folder)]
        weights = [path for path in present if WEIGHTS.fullmatch(path.name)]
        exported = _written_with(weights)
        named = {self._folder / path for path in (*self._paths, *self._contents.unwanted)}
        conflicting = [path for path in present if path in named or ENTRY_POINTS.fullmatch(path.name)]
        same = {path for path in conflicting if self._has_our_text(path)}
        # With several files of weights, an index that stayed would list those of two exports for a while.
        staying = {p for p in same if len(self._contents.weights) == 1 or p.name in CONFIGS}
        displaced = {*not_folders, *weights, *exported, *conflicting} - staying

        weight_folders = [path.parent for path in present if _is_weights(path)]
        if not self._overwrite and _among(self._sources, [*weight_folders, *displaced]):
            raise _Refusal("it holds the weights that this run started from", _OVERWRITE)
        if _among(self._contents.needs, [*folders, *displaced]):
            raise _Refusal("the adapter names it as its base model", _ELSEWHERE)
        if subfolders := sorted(path for path in displaced if path.is_dir() and not path.is_symlink()):
            raise _Refusal(f"it has a folder named {subfolders[0].name}", _ELSEWHERE)
        if self._overwrite:
            return displaced
        intact = {path for path in weights if self._is_intact(path)}
        if foreign := displaced - exported - same - intact:
            listed = first_few(sorted(str(stores.relative_to(path, self._folder)) for path in foreign))
            raise _Refusal(
                f"it holds {listed}, which no export wrote, or which has changed since", _OVERWRITE
            )
        return displaced

    def _has_our_text(self, path: AnyPath) -> bool:
        text = self._contents.texts.get(stores.relative_to(path, self._folder))
        return text is not None and _json_digest_of(path) == _json_digest(text.encode())

    def _is_intact(self, path: AnyPath) -> bool:
        if path.is_symlink():
            return False
        stamp = path, stores.version_of(path)
        if stamp not in self._intact and _is_intact_export(path, self._keep_alive):
            self._intact.add(stamp)
        return stamp in self._intact


def _is_weights(path: AnyPath) -> bool:
    return path.suffix == ".safetensors" or bool(WEIGHTS.fullmatch(path.name))


def _among(wanted: Sequence[AnyPath], paths: Sequence[AnyPath]) -> bool:
    """Whether a file or folder is in both, by whatever way it is reached."""

    def identities(some: Sequence[AnyPath]) -> set[object]:
        found: set[object] = {str(path).partition("://")[2] for path in some if isinstance(path, StorePath)}
        for path in {path for path in some if isinstance(path, Path)}:
            with contextlib.suppress(OSError, ValueError):
                found.add(((status := path.stat()).st_dev, status.st_ino))
        return found

    return bool(identities(wanted) & identities(paths))


@contextlib.contextmanager
def _locked(folder: AnyPath, keep_alive: Callable[[], None]) -> Iterator[None]:
    from filelock import FileLock, Timeout  # It imports asyncio.

    lock = Lease(folder / _LOCK) if isinstance(folder, StorePath) else FileLock(folder / _LOCK)
    deadline = time.monotonic() + _LONGEST_WAIT
    while not lock.is_locked:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except Timeout:
            if time.monotonic() > deadline:
                raise _Refusal("another export to it does not end", "End that one first.") from None
        except NotImplementedError:  # The file system has no locks.
            break
        except OSError as error:
            is_file = os.path.isfile(folder) if isinstance(folder, Path) else error.errno == errno.ENOTDIR
            reason = "it is a file" if is_file else f"it cannot be written ({error.strerror})"
            raise _Refusal(reason, _ELSEWHERE) from None
        keep_alive()
    try:
        for path in folder.iterdir():
            if lock.is_locked and _STAGING.fullmatch(path.name):  # Left by a crash, and taking room.
                _remove_staging(path)
        yield
    finally:
        if isinstance(folder, Path):
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()
        lock.release()


def _remove_staging(staging: AnyPath) -> None:
    if isinstance(staging, Path):
        shutil.rmtree(staging, ignore_errors=True)
        return
    stores.abort_uploads(staging)
    with contextlib.suppress(OSError):
        stores.unlink_all([*stores.files_in(staging), *stores.files_in(staging / BASE)])


def _make_beside(target: AnyPath) -> AnyPath:
    """A new folder, beside `target` if one can be made there."""
    target = target.resolve() if target.name == ".." else target

    def make_in(parent: AnyPath, name: str) -> AnyPath:
        for number in itertools.count(1):
            path = parent / (f"{name}-new" if number == 1 else f"{name}-new-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
        if isinstance(path, StorePath):  # Only a write shows that it can be written.
            stores.write_new(path / _LOCK, b"")
            (path / _LOCK).unlink()
        return path

    if target.name:  # What is beside a bucket is somebody else's.
        with contextlib.suppress(OSError):
            return make_in(target.parent, target.name)
    name = target.name[:40] or MODEL
    with contextlib.suppress(OSError):
        return make_in(Path.cwd(), name)
    return Path(tempfile.mkdtemp(prefix=f"{name}-new-"))


def _remove_if_empty(folder: AnyPath) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
