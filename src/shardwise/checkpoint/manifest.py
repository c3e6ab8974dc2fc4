"""`manifest.json`: what a checkpoint holds, and where. docs/internals/formats.md describes the format."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from shardwise._utils import stores
from shardwise._utils.files import UnreadableText, read_text, shortened
from shardwise._utils.stores import AnyPath
from shardwise.checkpoint.format1 import Format1
from shardwise.checkpoint.plan import Piece, Region, SavePlan
from shardwise.checkpoint.safetensors import BLOCK
from shardwise.checkpoint.shard_file import SavedOwnState, ShardFile, read_own_state, shard_name
from shardwise.checkpoint.tensors import TensorMeta
from shardwise.errors import CheckpointError

NAME = "manifest.json"
FORMAT, VERSION = "shardwise-checkpoint", 3
LARGEST = 1 << 30


class Damage(Exception):
    """A checkpoint is not as it was written, so an older one may be used. Never reaches the user as it is."""


class _Contents(msgspec.Struct):
    shards: list[ShardFile]
    values: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    shards: list[ShardFile]
    """One for each rank that saved."""
    plan: SavePlan
    values: dict[str, Any]
    digest: str = ""
    """Of the file that it was read from."""

    @property
    def metas(self) -> dict[str, TensorMeta]:
        return self.plan.metas

    def pieces(self, name: str, regions: Iterable[Region]) -> list[Piece]:
        """Those that overlap `regions`. Raises `ValueError` if the plan does not fit a file."""
        found = []
        for piece in self.plan.pieces(name, regions):
            shard = self.shards[piece.rank]
            if shard.start + self.plan.nbytes_of(piece.rank) != shard.size:
                raise ValueError(f"the pieces do not fill {shard_name(piece.rank)}")
            found.append(piece._replace(offset=shard.start + piece.offset))
        return found

    def own_state(self, folder: AnyPath, rank: int) -> SavedOwnState:
        return read_own_state(folder, rank, self.shards[rank])

    def write(self, folder: AnyPath) -> None:
        contents = {"shards": msgspec.to_builtins(self.shards), **self.plan.as_json(), "values": self.values}
        head = {"format": FORMAT, "format_version": VERSION, "sha256": _digest(contents)}
        text = json.dumps(head | {"contents": contents}, separators=(",", ":")) + "\n"
        if len(text) > LARGEST:
            raise CheckpointError(
                f"The state's plain values take over {LARGEST >> 30} GiB. Keep long lists as tensors."
            )
        stores.write_new(folder / NAME, text.encode())


def read_manifest(folder: AnyPath) -> Manifest | Format1:
    version, digest, contents = verified(folder)
    found: Manifest | Format1
    try:
        if version == 1:
            found = Format1(contents, digest)
        else:
            saved = msgspec.convert(contents, _Contents)
            found = Manifest(saved.shards, SavePlan.from_json(contents), saved.values, digest)
            found.plan.check(len(saved.shards), sum(shard.size for shard in saved.shards))
        for shard in found.shards:
            if len(shard.checksums) != 4 * -(-shard.size // BLOCK):
                raise ValueError("a shard lacks checksums")
            if not shard.record <= shard.start <= shard.size:
                raise ValueError("a shard's record is out of bounds")
    except (ValueError, IndexError, OverflowError) as error:
        raise Damage(f"{NAME} is malformed ({shortened(str(error))})") from None
    return found


def verified(folder: AnyPath) -> tuple[int, str, Any]:
    """The format's version, the digest of a checkpoint's manifest, and the contents that match it."""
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
        if version not in (1, 2, VERSION) or document["sha256"] != _digest(document["contents"]):
            raise Damage(f"{NAME} was altered: its checksum does not match")
    except (KeyError, RecursionError) as error:
        raise Damage(f"{NAME} is malformed ({error!r})") from None
    return document["format_version"], document["sha256"], document["contents"]


def _parse(path: AnyPath) -> Any:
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
