"""`manifest.json`: what a checkpoint holds, and where. docs/checkpoints.md describes the format."""

import hashlib
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from shardwise._utils.files import UnreadableText, read_text, shortened
from shardwise.checkpoint.safetensors import BLOCK
from shardwise.checkpoint.tensors import Shape, TensorMeta
from shardwise.errors import CheckpointError

NAME = "manifest.json"
FORMAT, VERSION = "shardwise-checkpoint", 1
LARGEST = 1 << 30


class Damage(Exception):
    """A checkpoint is not as it was written, so an older one may be used. Never reaches the user as it is."""


class Piece(NamedTuple):
    """A box of a tensor, stored in row-major order from `offset` in the file of `rank`."""

    rank: int
    offset: int
    start: Shape
    size: Shape


class TensorEntry(NamedTuple):
    form: TensorMeta
    pieces: list[Piece]


class ShardFile(NamedTuple):
    size: int
    checksums: list[int]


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
            "shards": [{"bytes": size, "crc32": checksums} for size, checksums in self.shards],
            "tensors": {
                name: {"dtype": form.dtype_name, "shape": form.shape, "pieces": pieces}
                for name, (form, pieces) in self.tensors.items()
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
            shards = [ShardFile(shard["bytes"], shard["crc32"]) for shard in contents["shards"]]
            if any(len(checksums) != -(-size // BLOCK) for size, checksums in shards):
                raise ValueError("a shard lacks checksums")
            tensors = {name: _entry(name, fields, shards) for name, fields in contents["tensors"].items()}
            return cls(shards, tensors, contents["values"], digest)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise Damage(f"{NAME} is malformed ({shortened(repr(error))})") from None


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


def _entry(name: str, fields: dict[str, Any], shards: list[ShardFile]) -> TensorEntry:
    form = TensorMeta.parse(fields["dtype"], fields["shape"])
    pieces = [
        Piece(rank, offset, tuple(start), tuple(size)) for rank, offset, start, size in fields["pieces"]
    ]
    for rank, offset, start, size in pieces:
        natural = all(type(number) is int and number >= 0 for number in (rank, offset, *start, *size))
        inside = all(at + length <= limit for at, length, limit in zip(start, size, form.shape, strict=True))
        if not (natural and inside and offset + TensorMeta(form.dtype, size).nbytes <= shards[rank].size):
            raise ValueError(f"a piece of {name} is out of bounds")
    if sum(math.prod(piece.size) for piece in pieces) != math.prod(form.shape):
        raise ValueError(f"the pieces of {name} do not add up")
    return TensorEntry(form, pieces)
