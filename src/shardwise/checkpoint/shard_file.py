"""One rank's file in a checkpoint: its own tensors, a record of its own state, and its pieces of the plan.

State that differs from rank to rank, such as a random generator's, is listed only in that record. In the
manifest it would grow with the ranks, and every rank would parse all of it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from shardwise._utils.schema import Natural
from shardwise._utils.stores import AnyPath
from shardwise.checkpoint.plan import Piece, Region
from shardwise.checkpoint.safetensors import widest_first, write_tensors
from shardwise.checkpoint.tensors import TensorMeta

_RECORD = "own"
_WIDEST = 16  # Bytes, of a complex128.


class ShardFile(msgspec.Struct, array_like=True):
    """What the manifest says of the file."""

    size: Natural
    start: Natural
    """Where the pieces of the plan begin."""
    record: Natural
    """The length of the record, which ends there."""
    checksums: bytes
    """A little-endian CRC-32 for each block."""


@dataclass
class OwnState:
    """What one rank saves for itself."""

    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)


class TensorEntry(NamedTuple):
    meta: TensorMeta
    pieces: list[Piece]


class SavedOwnState(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, TensorEntry]


class _Record(msgspec.Struct):
    values: dict[str, Any]
    tensors: list[tuple[str, str, tuple[Natural, ...]]]
    """Each one's name, type and shape, in the order of the file."""


def shard_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def pack_checksums(checksums: list[int]) -> bytes:
    return b"".join(checksum.to_bytes(4, "little") for checksum in checksums)


def write_shard(
    path: AnyPath, own: OwnState, pieces: Mapping[tuple[str, Region], Tensor], metadata: Mapping[str, str]
) -> ShardFile:
    """`pieces` come in the plan's order."""
    metas = widest_first({name: TensorMeta.of(tensor) for name, tensor in own.tensors.items()})
    parts = {f"{_RECORD}/{name}": own.tensors[name] for name in metas}
    text = b""
    if own.values or own.tensors:
        listed = [(name, meta.dtype_name, meta.shape) for name, meta in metas.items()]
        text = json.dumps({"values": own.values, "tensors": listed}, separators=(",", ":")).encode()
        text += b" " * (-(len(text) + sum(meta.nbytes for meta in metas.values())) % _WIDEST)  # To align.
        parts[_RECORD] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    parts |= {f"{name}{list(start)}": piece for (name, (start, _)), piece in pieces.items()}
    written = write_tensors(
        path, {key: TensorMeta.of(t) for key, t in parts.items()}, parts.values(), metadata
    )
    start = written.offsets[-len(pieces)] if pieces else written.size
    return ShardFile(written.size, start, len(text), pack_checksums(written.checksums))


def read_own_state(folder: AnyPath, rank: int, shard: ShardFile) -> SavedOwnState:
    """Raises `ValueError` if the record makes no sense."""
    if not shard.record:
        return SavedOwnState({}, {})
    offset = shard.start - shard.record
    with (folder / shard_name(rank)).open("rb") as file:
        file.seek(offset)
        record = msgspec.convert(json.loads(file.read(shard.record)), _Record)
    tensors = {}
    for name, dtype, shape in reversed(record.tensors):
        meta = TensorMeta.parse(dtype, shape)
        if (offset := offset - meta.nbytes) < 0:
            raise ValueError(f"{name} is out of bounds")
        tensors[name] = TensorEntry(
            meta, [Piece(rank, offset, (0,) * len(shape), shape)] if all(shape) else []
        )
    return SavedOwnState(record.values, dict(reversed(tensors.items())))
