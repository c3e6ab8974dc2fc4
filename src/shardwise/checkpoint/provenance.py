"""Tells the files that an export wrote from all others.

[Note: what an export's files say of themselves]
A name proves nothing, and a list in the folder would not notice `save_pretrained` writing over it. So the
header of each weights file has a checksum of that whole file, and a digest of each JSON file that was
written beside it. A file is an export's if it is no link, and is still what these describe.
"""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from shardwise.checkpoint.held import Form
from shardwise.checkpoint.tensor_file import BLOCK, METADATA, SIGNATURE, write_tensors
from shardwise.checkpoint.tensor_reader import read_header
from shardwise.errors import CheckpointError

_BLANK = "0" * 16
"""Stands for the checksum while that is computed."""
_PLACE = 8 + len(SIGNATURE + b',"format":"pt","checksum":"')
_KEYS, _TEXTS = "keys", "written_with"
_VERSIONS = ("transformers_version", "_diffusers_version", "peft_version")
_LARGEST_TEXT = 1 << 30


def write_weights(
    path: Path,
    forms: Mapping[str, Form],
    tensors: Iterable[Tensor],
    texts: Mapping[str, str],
    converted: bool,
) -> None:
    """`texts` are the JSON files beside it. `converted` says that the keys are those of `save_pretrained`."""
    digests = {name: digest(text.encode()) for name, text in texts.items()}
    metadata = {"checksum": _BLANK, _TEXTS: json.dumps(digests)}
    if converted:
        metadata[_KEYS] = "save_pretrained"
    written = write_tensors(path, forms, tensors, metadata)
    with path.open("r+b") as file:
        file.seek(_PLACE)
        file.write(_joined(written.checksums).encode())
        file.flush()
        os.fsync(file.fileno())


def has_own_keys(metadata: Mapping[str, Any]) -> bool:
    """Whether an export wrote the file under the names that the model has in memory."""
    return metadata.get("writer") == METADATA["writer"] and _KEYS not in metadata


def is_intact(path: Path, keep_alive: Callable[[], None]) -> bool:
    """Whether an export wrote these weights, and nothing has changed them. Reads the whole file."""
    if (metadata := _metadata(path)) is None:
        return False
    with path.open("rb") as file:
        if "checksum" not in metadata:  # As version 0.1.0 wrote them.
            return metadata == METADATA and file.read(8 + len(SIGNATURE))[8:] == SIGNATURE
        checksums: list[int] = []
        buffer = memoryview(bytearray(min(BLOCK, path.stat().st_size)))
        while size := file.readinto(buffer):
            if not checksums and size >= _PLACE + len(_BLANK):
                buffer[_PLACE : _PLACE + len(_BLANK)] = _BLANK.encode()
            checksums.append(zlib.crc32(buffer[:size]))
            keep_alive()
    return bool(_joined(checksums) == metadata["checksum"])


def written_with(weights: Iterable[Path]) -> set[Path]:
    """The JSON files that an export wrote together with these weights, and that are unchanged."""
    found = set()
    for path in weights:
        metadata = _metadata(path) or {}
        if metadata == METADATA and "-of-" in path.name:  # Version 0.1.0 kept no digests.
            found.add(path.with_name(f"{path.name.partition('-')[0]}.safetensors.index.json"))
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            digests = json.loads(metadata.get(_TEXTS, "{}"))
            beside = (each for each in path.parent.iterdir() if each.name in digests and each not in found)
            found |= {each for each in beside if digest_of(each) == digests[each.name]}
    return {path for path in found if path.is_file() and not path.is_symlink()}


def digest(text: bytes) -> str:
    """Of the meaning, so that neither an editor's layout nor a library's version counts as a change."""
    try:
        value = json.loads(text)
        meaning = {k: v for k, v in value.items() if k not in _VERSIONS} if isinstance(value, dict) else value
        text = json.dumps(meaning, sort_keys=True).encode()
    except (ValueError, RecursionError):
        pass
    return hashlib.sha256(text).hexdigest()[:32]


def digest_of(path: Path) -> str | None:
    return digest(path.read_bytes()) if path.is_file() and path.stat().st_size <= _LARGEST_TEXT else None


def _metadata(path: Path) -> dict[str, Any] | None:
    if path.is_symlink() or not path.is_file():
        return None
    try:
        return read_header(path).metadata
    except CheckpointError:
        return None


def _joined(checksums: list[int]) -> str:
    return hashlib.sha256(json.dumps(checksums).encode()).hexdigest()[: len(_BLANK)]
