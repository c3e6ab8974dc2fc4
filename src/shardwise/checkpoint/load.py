"""Finds the newest checkpoint that is whole, verifies every byte, and reads its tensors in any layout."""

import bisect
import contextlib
import errno
import functools
import itertools
import os
import warnings
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, ReadItem, StorageReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from shardwise._utils import stores
from shardwise._utils.files import shortened
from shardwise._utils.stores import AnyPath, StorePath
from shardwise.checkpoint.errors import LOAD, all_gather_results, explain_os_errors, on_rank_0
from shardwise.checkpoint.folder import History
from shardwise.checkpoint.format1 import Format1
from shardwise.checkpoint.manifest import Damage, Manifest, read_manifest
from shardwise.checkpoint.plan import Piece
from shardwise.checkpoint.safetensors import BLOCK, StoredTensor
from shardwise.checkpoint.shard_file import SavedOwnState, ShardFile, shard_name
from shardwise.checkpoint.tensors import LocalShards, TensorMeta, window
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, ShardwiseWarning
from shardwise.layout import Box, chunk

_REMEDY = "Check the path and its permissions."
_IN_CACHE = 1 << 19  # Bytes to check at a time, so that they are still in the processor's cache.


def open_newest(
    folder: AnyPath,
    comm: Communicator | None = None,
    history: History | None = None,
    is_compatible: Callable[["Checkpoint"], bool] = lambda _: True,
) -> "Checkpoint | None":
    """None if there is no checkpoint. With `comm`, the ranks share the checking, and all decide alike.

    Where several runs have saved to `folder`, it is the one in `history`, or else the only compatible one.
    """
    rank, size = (comm.rank, comm.world_size) if comm else (0, 1)

    def on_all(task: Callable[[], Any]) -> list[Any]:
        return all_gather_results(comm, LOAD, task) if comm else [task()]

    def fits(path: AnyPath) -> bool:
        try:
            return is_compatible(Checkpoint(path, read_manifest(path)))
        except Damage:
            return True

    def candidates() -> list[str]:
        with explain_os_errors(f"read {folder}", _REMEDY):
            paths = (history or History()).candidates(folder, fits)
            if not paths and (folder / ".metadata").exists():
                raise CheckpointError(
                    f"{folder} was written by torch.distributed.checkpoint, whose metadata is a pickle and "
                    "could run code. If you trust it, load it into the model with torch, before "
                    "sw.distribute."
                )
        return [str(stores.relative_to(path, folder)) for path in paths]

    manifests: dict[AnyPath, Manifest | Format1] = {}

    def examine(path: AnyPath) -> str | None:
        with explain_os_errors(f"read {path}", "Every rank needs access to it, at the same path."):
            path.stat()
            try:
                manifests[path] = read_manifest(path)
                _verify(path, manifests[path].shards, rank, size)
            except Damage as damage:
                return str(damage)
        return None

    damaged = []
    for name in on_rank_0(comm, LOAD, candidates) if comm else candidates():
        path = folder / name
        if damage := next(filter(None, on_all(functools.partial(examine, path))), None):
            damaged.append(f"{path} is damaged: {damage}.")
            continue
        if comm and len(set(comm.exchange(manifests[path].digest, LOAD))) > 1:
            raise CheckpointError(
                f"The ranks found different checkpoints as {path.name}. Give all of them one shared folder."
            )
        if damaged:
            message = " ".join([*damaged, f"Falling back to the older {path.name}."])
            warnings.warn(message, ShardwiseWarning, stacklevel=4)
        return Checkpoint(path, manifests[path])
    if damaged:
        remedy = "There is no older checkpoint. Restore a copy, or move the folder away to start afresh."
        raise CheckpointError(" ".join([*damaged, remedy]))
    return None


def _verify(path: AnyPath, shards: list[ShardFile], rank: int, size: int) -> None:
    """Checks a run of the blocks: on an unchanged layout, much the same that this rank will then read."""
    starts = list(itertools.accumulate((len(shard.checksums) // 4 for shard in shards), initial=0))
    buffer = memoryview(bytearray(BLOCK if isinstance(path, StorePath) else _IN_CACHE))
    sized = None
    for place in chunk(starts[-1], size, rank):
        index = bisect.bisect_right(starts, place) - 1
        block = place - starts[index]
        shard, file_path = shards[index], path / shard_name(index)
        if index != sized:
            if not file_path.is_file():
                raise Damage(f"{file_path.name} is missing")
            if (actual := file_path.stat().st_size) != shard.size:
                raise Damage(f"{file_path.name} has {actual} bytes, where {shard.size} were written")
            sized = index
        checksum = 0
        try:
            with file_path.open("rb") as file:
                file.seek(block * BLOCK)
                for _ in range(BLOCK // len(buffer)):
                    checksum = zlib.crc32(buffer[: file.readinto(buffer)], checksum)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise Damage(f"{file_path.name} cannot be read: {error.strerror}") from None
        if checksum != int.from_bytes(shard.checksums[4 * block : 4 * block + 4], "little"):
            first, end = block * BLOCK, min((block + 1) * BLOCK, shard.size)
            raise Damage(f"{file_path.name} was altered: bytes {first} to {end} do not match their checksum")


class Checkpoint(StorageReader):
    """A checkpoint to read from. `torch.distributed.checkpoint.load` takes it too, as its reader."""

    def __init__(self, path: AnyPath, manifest: Manifest | Format1, own: SavedOwnState | None = None) -> None:
        self.path, self.values, self.world_size = path, manifest.values, len(manifest.shards)
        self._manifest, self.own = manifest, own or SavedOwnState({}, {})
        own_metas = {name: entry.meta for name, entry in self.own.tensors.items()}
        self.metas: Mapping[str, TensorMeta] = ChainMap(own_metas, manifest.metas) if own else manifest.metas
        self._ranks: dict[int, Checkpoint] = {}

    def of_rank(self, rank: int) -> "Checkpoint":
        """The same checkpoint, with the tensors and values that `rank` saved for itself."""
        if rank not in self._ranks:
            with self._reading():
                own = self._manifest.own_state(self.path, rank)
            self._ranks[rank] = Checkpoint(self.path, self._manifest, own)
        return self._ranks[rank]

    def read(self, name: str) -> Tensor:
        """A whole tensor, on the CPU."""
        tensor = self.metas[name].empty("cpu")
        self.read_into(name, LocalShards.whole(tensor))
        return tensor

    def read_into(self, name: str, shards: LocalShards) -> None:
        """Fills this rank's boxes of a tensor, in their type. Torch works out how the pieces overlap them."""
        assert shards.shape == self.metas[name].shape
        pieces = self._pieces(name, shards.boxes)
        for item in create_read_items_for_chunk_list(
            name, self._metadata(name, pieces), _chunks(shards.boxes)
        ):
            assert item.dest_index.index is not None
            box = shards.view(shards.boxes[item.dest_index.index])
            self._read_item(item, pieces, window(box, item.dest_offsets, item.lengths))

    def _pieces(self, name: str, boxes: Sequence[Box]) -> list[Piece]:
        """At least those that overlap `boxes`."""
        if name in self.own.tensors:
            return self.own.tensors[name].pieces
        with self._reading():
            return self._manifest.pieces(name, (box[:2] for box in boxes))

    def _all_pieces(self, name: str) -> list[Piece]:
        return self._pieces(name, LocalShards.whole(self.metas[name].empty("meta")).boxes)

    def _metadata(self, name: str, pieces: Sequence[Piece]) -> TensorStorageMetadata:
        dtype, shape = self.metas[name]
        return TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), _chunks(pieces))

    def _read_item(self, item: ReadItem, pieces: Sequence[Piece], target: Tensor) -> None:
        assert item.storage_index.index is not None
        piece = pieces[item.storage_index.index]
        meta = TensorMeta(self.metas[item.storage_index.fqn].dtype, piece.size)
        stored = StoredTensor(self.path / shard_name(piece.rank), piece.offset, meta)
        with explain_os_errors(f"read {self.path}", _REMEDY):
            stored.read_into(target.detach(), item.storage_offsets)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with explain_os_errors(f"read {self.path}", _REMEDY):
            try:
                yield
            except ValueError as error:
                raise CheckpointError(
                    f"{self.path} is malformed ({shortened(str(error))}). Load an older checkpoint by name."
                ) from None

    # --- The interface of a `StorageReader` ---

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({name: self._metadata(name, self._all_pieces(name)) for name in self.metas})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        pieces = functools.cache(self._all_pieces)
        for item in plan.items:
            target = planner.resolve_tensor(item)
            self._read_item(item, pieces(item.storage_index.fqn), target)
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A reader is for one checkpoint."""

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kw: Any) -> None:
        """The manifest holds all that the reader needs."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _chunks(boxes: Sequence[Box | Piece]) -> list[ChunkStorageMetadata]:
    return [ChunkStorageMetadata(torch.Size(box.start), torch.Size(box.size)) for box in boxes]
