"""`manifest.json`: what a checkpoint holds, and where. docs/internals/formats.md describes the format."""

import hashlib
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from shardwise._utils.files import UnreadableText, read_text, shortened
from shardwise._utils.schema import Natural
from shardwise.checkpoint.safetensors import BLOCK
from shardwise.checkpoint.tensors import TensorMeta
from shardwise.errors import CheckpointError

NAME = "manifest.json"
FORMAT, VERSION = "shardwise-checkpoint", 1
LARGEST = 1 << 30


class Damage(Exception):
    """A checkpoint is not as it was written, so an older one may be used. Never reaches the user as it is."""


class Piece(NamedTuple):
    """A box of a tensor, stored in row-major order from `offset` in the file of `rank`."""

    rank: Natural
    offset: Natural
    start: tuple[Natural, ...]
    size: tuple[Natural, ...]


class TensorEntry(NamedTuple):
    meta: TensorMeta
    pieces: list[Piece]


class ShardFile(msgspec.Struct, rename={"size": "bytes", "checksums": "crc32"}):
    size: Natural
    checksums: list[int]


class _SavedTensor(msgspec.Struct):
    dtype: str
    shape: tuple[Natural, ...]
    pieces: list[Piece]


class _Contents(msgspec.Struct):
    shards: list[ShardFile]
    tensors: dict[str, _SavedTensor]
    values: dict[str, Any]


def shard_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


@dataclass(frozen=True)
class Manifest:
    shards: list[ShardFile]
    """One for each rank that saved."""
    tensors: dict[str, TensorEntry]
    values: dict[str, Any]
    digest: str = ""
    """Of the file that it was read from."""

    def write(self, folder: Path) -> None:
        contents = {
            "shards": msgspec.to_builtins(self.shards),
            "tensors": {
                name: {"dtype": meta.dtype_name, "shape": meta.shape, "pieces": pieces}
                for name, (meta, pieces) in self.tensors.items()
            },
            "values": self.values,
        }
        head = {"format": FORMAT, "format_version": VERSION, "sha256": _digest(contents)}
        text = json.dumps(head | {"contents": contents}, separators=(",", ":")) + "\n"
        if len(text) > LARGEST:
            raise CheckpointError(
                f"The state's plain values take over {LARGEST >> 30} GiB. Keep long lists as tensors."
            )
        with (folder / NAME).open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())

    @classmethod
    def read(cls, folder: Path) -> Self:
        digest, contents = verified(folder)
        try:
            saved = msgspec.convert(contents, _Contents)
            if any(len(shard.checksums) != -(-shard.size // BLOCK) for shard in saved.shards):
                raise ValueError("a shard lacks checksums")
            tensors = {name: _entry(name, each, saved.shards) for name, each in saved.tensors.items()}
        except ValueError as error:
            raise Damage(f"{NAME} is malformed ({shortened(str(error))})") from None
        return cls(saved.shards, tensors, saved.values, digest)


def verified(folder: Path) -> tuple[str, Any]:
    """The digest of a checkpoint's manifest, and the contents that match it."""
    document = _parse(folder / NAME)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Damage(f"{NAME} is not a Shardwise manifest")
    version = document.get("format_version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{folder} has format version {version}, and this Shardwise reads up to {VERSION}. "
            "Upgrade Shardwise."
        )
    try:
        if version != VERSION or document["sha256"] != _digest(document["contents"]):
            raise Damage(f"{NAME} was altered: its checksum does not match")
    except (KeyError, RecursionError) as error:
        raise Damage(f"{NAME} is malformed ({error!r})") from None
    return document["sha256"], document["contents"]


def _parse(path: Path) -> Any:
    if not path.is_file():
        raise Damage(f"{NAME} is missing")
    try:
        return json.loads(read_text(path, LARGEST))
    except UnreadableText as error:
        raise Damage(f"{NAME} is {error}") from None
    except (ValueError, RecursionError) as error:
        raise Damage(f"{NAME} is cut short or is not JSON ({error})") from None


def _digest(contents: Any) -> str:
    """Of the parsed JSON, so that neither an editor's layout nor git's line endings count as damage."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _entry(name: str, saved: _SavedTensor, shards: list[ShardFile]) -> TensorEntry:
    meta = TensorMeta.parse(saved.dtype, saved.shape)
    for rank, offset, start, size in saved.pieces:
        inside = len(start) == len(size) == len(meta.shape) and all(
            at + length <= limit for at, length, limit in zip(start, size, meta.shape, strict=True)
        )
        stop = offset + TensorMeta(meta.dtype, size).nbytes
        if not (inside and rank < len(shards) and stop <= shards[rank].size):
            raise ValueError(f"a piece of {name} is out of bounds")
    if sum(math.prod(piece.size) for piece in saved.pieces) != math.prod(meta.shape):
        raise ValueError(f"the pieces of {name} do not add up")
    return TensorEntry(meta, saved.pieces)
