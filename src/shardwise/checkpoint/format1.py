"""Reads a manifest of format 1, which lists every piece and every rank's own state, as one of today."""

import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from shardwise._utils.schema import Natural
from shardwise._utils.stores import AnyPath
from shardwise.checkpoint.plan import Piece, Region
from shardwise.checkpoint.shard_file import SavedOwnState, ShardFile, TensorEntry, pack_checksums
from shardwise.checkpoint.tensors import TensorMeta
from shardwise.checkpoint.values import below

_OWN = re.compile(r"((?:state|run)/.*)@([0-9]+)()|(policy)@([0-9]+)(/.*)", re.DOTALL)
"""The name of a rank's own tensor: what comes before the rank, the rank, and what comes after."""


class _Shard(msgspec.Struct):
    bytes: Natural
    crc32: list[Natural]


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[Natural, ...]
    pieces: list[Piece]


class _Contents(msgspec.Struct):
    shards: list[_Shard]
    tensors: dict[str, _Tensor]
    values: dict[str, Any]


class _Entry(msgspec.Struct):
    object: bool
    values: list[Any]


class Format1:
    """Is read as a `Manifest` is. Raises `ValueError` if the contents make no sense."""

    def __init__(self, contents: Any, digest: str) -> None:
        saved = msgspec.convert(contents, _Contents)
        self.digest, self.values = digest, saved.values
        self.shards = [ShardFile(each.bytes, 0, 0, pack_checksums(each.crc32)) for each in saved.shards]
        self._own = [SavedOwnState({}, {}) for _ in self.shards]
        self._tensors: dict[str, TensorEntry] = {}
        for name, tensor in saved.tensors.items():
            entry = self._entry(name, tensor)
            if own := _OWN.fullmatch(name):
                before, rank, after = (part for part in own.groups() if part is not None)
                self._own[int(rank)].tensors[before + after] = entry
            else:
                self._tensors[name] = entry
        self.metas = {name: entry.meta for name, entry in self._tensors.items()}
        for section in {"state", "run"} & self.values.keys():
            entries = msgspec.convert(self.values[section], dict[str, _Entry])
            self.values[section] = {name: self._value(below(section, name), e) for name, e in entries.items()}

    def pieces(self, name: str, regions: Iterable[Region]) -> list[Piece]:
        """All of them, whether or not they overlap."""
        return self._tensors[name].pieces

    def own_state(self, folder: AnyPath, rank: int) -> SavedOwnState:
        return self._own[rank]

    def _value(self, path: str, entry: _Entry) -> dict[str, Any]:
        if len(entry.values) == 1:
            return {"object": entry.object, "value": entry.values[0]}
        for own, value in zip(self._own, entry.values, strict=True):
            own.values[path] = value
        return {"object": entry.object}

    def _entry(self, name: str, saved: _Tensor) -> TensorEntry:
        meta = TensorMeta.parse(saved.dtype, saved.shape)
        for rank, offset, start, size in saved.pieces:
            inside = len(start) == len(size) == len(meta.shape) and all(
                at + length <= limit for at, length, limit in zip(start, size, meta.shape, strict=True)
            )
            stop = offset + TensorMeta(meta.dtype, size).nbytes
            if not (inside and rank < len(self.shards) and stop <= self.shards[rank].size):
                raise ValueError(f"a piece of {name} is out of bounds")
        if sum(math.prod(piece.size) for piece in saved.pieces) != math.prod(meta.shape):
            raise ValueError(f"the pieces of {name} do not add up")
        return TensorEntry(meta, saved.pieces)
