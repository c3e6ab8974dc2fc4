"""Puts an export into its folder, or beside it, without losing anything that no export wrote.

The files are written in a hidden staging subfolder, and moved into place once all are on disk. A lock on the
folder is held throughout, so that two exports run one after the other.

[Note: recognising an export's files]
A name proves nothing, and a list in the folder would not notice `save_pretrained` writing over it. So the
header of each weights file has a checksum of that whole file, and a digest of each JSON file that was
written beside it. A file is an export's if it is no link, and is still what these describe.
"""

import contextlib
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

from shardwise.checkpoint.errors import explain_os_errors, first_few
from shardwise.checkpoint.folder import flush_folder
from shardwise.checkpoint.safetensors import BLOCK, METADATA, SIGNATURE, read_header, write_tensors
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
    path: Path,
    metas: Mapping[str, TensorMeta],
    tensors: Iterable[Tensor],
    texts: Mapping[str, str],
    converted: bool,
) -> None:
    """`texts` are the JSON files beside it. `converted` says that the keys are those of `save_pretrained`."""
    digests = {name: _json_digest(text.encode()) for name, text in texts.items()}
    metadata = {"checksum": _BLANK, _TEXTS: json.dumps(digests)}
    if converted:
        metadata[_KEYS] = "save_pretrained"
    written = write_tensors(path, metas, tensors, metadata)
    with path.open("r+b") as file:
        file.seek(_CHECKSUM_OFFSET)
        file.write(_digest_of_checksums(written.checksums).encode())
        file.flush()
        os.fsync(file.fileno())


def has_own_keys(metadata: Mapping[str, Any]) -> bool:
    """Whether an export wrote the file under the names that the model has in memory."""
    return metadata.get("writer") == METADATA["writer"] and _KEYS not in metadata


def _is_intact_export(path: Path, keep_alive: Callable[[], None]) -> bool:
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


def _written_with(weights: Iterable[Path]) -> set[Path]:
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


def _json_digest_of(path: Path) -> str | None:
    return (
        _json_digest(path.read_bytes()) if path.is_file() and path.stat().st_size <= _LARGEST_TEXT else None
    )


def _read_metadata(path: Path) -> dict[str, Any] | None:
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
    write_weights: Callable[[Path], None]
    """Writes them all under the folder that it is given."""
    unwanted: Sequence[Path] = ()
    """What would keep this export from loading, apart from other weights."""
    needs: Sequence[Path] = ()
    """The files or folder of an adapter's base, if that is not among `weights`."""


class _Refusal(Exception):
    """Why the export cannot go into the folder, and a remedy."""


def place(
    target: Path,
    contents_for: Callable[[Path], Contents],
    sources: Sequence[Path],
    overwrite: bool,
    keep_alive: Callable[[], None],
) -> None:
    """Raises unless the export ends up in `target`. `sources` are the weights that the run started from."""
    is_new = not os.path.lexists(target)
    try:
        with explain_os_errors(f"export to {target}", _CHECK_DISK), _locked(target, keep_alive):
            _Replacement(target, contents_for(target), sources, overwrite, keep_alive).run()
    except _Refusal as refusal:
        reason, remedy = refusal.args
        refused = f"export to {target}, since {reason}"
        with explain_os_errors(f"{refused}. Nor could the export be written elsewhere", _CHECK_DISK):
            beside = _make_beside(target)
            try:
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
        folder: Path,
        contents: Contents,
        sources: Sequence[Path],
        overwrite: bool,
        keep_alive: Callable[[], None],
    ) -> None:
        self._folder, self._contents, self._sources = folder, contents, sources
        self._overwrite, self._keep_alive = overwrite, keep_alive
        self._paths = [*contents.weights, *contents.texts]
        self._folders = sorted({folder, *(folder / path.parent for path in self._paths)})
        self._intact: set[tuple[int, ...]] = set()
        """The status of the weights that were found to be an export's, so that each is read once."""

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
                with (staging / path).open("xb") as file:
                    file.write(text.encode())
                    file.flush()
                    os.fsync(file.fileno())
            displaced = self._displaced()  # Again, since other programs do not know of the lock.
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        action = f"export to {self._folder}. The files that are not yet in place are in {staging}"
        with explain_os_errors(action, _CHECK_DISK):
            self._commit(staging, displaced)
        shutil.rmtree(staging, ignore_errors=True)

    def _commit(self, staging: Path, displaced: set[Path]) -> None:
        """The JSON files go first and come back last, so that no loader joins the files of two exports, and
        so that after a crash each file that is left is still known as an export's."""
        old_weights = {path for path in displaced if WEIGHTS.fullmatch(path.name)}
        for path in sorted(displaced - old_weights, key=lambda path: path.name in CONFIGS):
            path.unlink(missing_ok=True)
        for folder in self._folders:
            folder.mkdir(exist_ok=True)
        for path in self._contents.weights:
            (staging / path).replace(self._folder / path)
        for path in old_weights - {self._folder / path for path in self._contents.weights}:
            path.unlink(missing_ok=True)
        for path in self._contents.texts:
            if not (self._folder / path).exists():
                (staging / path).replace(self._folder / path)
        for folder in self._folders:
            flush_folder(folder)

    def _displaced(self) -> set[Path]:
        """What must go. Raises a `_Refusal` if some of it may not."""
        not_folders = {folder for folder in self._folders[1:] if folder.is_symlink() or folder.is_file()}
        folders = [folder for folder in self._folders if folder.is_dir() and folder not in not_folders]
        present = [path for folder in folders for path in sorted(folder.iterdir())]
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
            listed = first_few(sorted(str(path.relative_to(self._folder)) for path in foreign))
            raise _Refusal(
                f"it holds {listed}, which no export wrote, or which has changed since", _OVERWRITE
            )
        return displaced

    def _has_our_text(self, path: Path) -> bool:
        text = self._contents.texts.get(path.relative_to(self._folder))
        return text is not None and _json_digest_of(path) == _json_digest(text.encode())

    def _is_intact(self, path: Path) -> bool:
        status = path.lstat()
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if stamp not in self._intact and _is_intact_export(path, self._keep_alive):
            self._intact.add(stamp)
        return stamp in self._intact


def _is_weights(path: Path) -> bool:
    return path.suffix == ".safetensors" or bool(WEIGHTS.fullmatch(path.name))


def _among(wanted: Sequence[Path], paths: Sequence[Path]) -> bool:
    """Whether a file or folder is in both, by whatever way it is reached."""

    def identities(some: Sequence[Path]) -> set[tuple[int, int]]:
        found = set()
        for path in set(some):
            with contextlib.suppress(OSError, ValueError):
                found.add(((status := path.stat()).st_dev, status.st_ino))
        return found

    return bool(identities(wanted) & identities(paths))


@contextlib.contextmanager
def _locked(folder: Path, keep_alive: Callable[[], None]) -> Iterator[None]:
    from filelock import FileLock, Timeout  # It imports asyncio.

    lock, deadline = FileLock(folder / _LOCK), time.monotonic() + _LONGEST_WAIT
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
            reason = "it is a file" if os.path.isfile(folder) else f"it cannot be written ({error.strerror})"
            raise _Refusal(reason, _ELSEWHERE) from None
        keep_alive()
    try:
        for path in folder.iterdir():
            if lock.is_locked and _STAGING.fullmatch(path.name):  # Left by a crash, and taking room.
                shutil.rmtree(path, ignore_errors=True)
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def _make_beside(target: Path) -> Path:
    """A new folder, beside `target` if one can be made there."""
    target = target.resolve() if target.name == ".." else target

    def make_in(parent: Path, name: str) -> Path:
        for number in itertools.count(1):
            path = parent / (f"{name}-new" if number == 1 else f"{name}-new-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
        return path

    with contextlib.suppress(OSError):
        return make_in(target.parent, target.name)
    with contextlib.suppress(OSError):
        return make_in(Path.cwd(), target.name[:40])
    return Path(tempfile.mkdtemp(prefix=f"{target.name[:40]}-new-"))


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
