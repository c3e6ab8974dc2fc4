"""Finds the newest checkpoint that is whole, verifies every byte, and reads its tensors in any layout."""

import errno
import functools
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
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

from shardwise.checkpoint.errors import LOAD, all_gather_results, explain_os_errors, on_rank_0
from shardwise.checkpoint.folder import History
from shardwise.checkpoint.manifest import Damage, Manifest, Piece, ShardFile, shard_name
from shardwise.checkpoint.safetensors import BLOCK, StoredTensor
from shardwise.checkpoint.tensors import LocalShards, TensorMeta, window
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, ShardwiseWarning
from shardwise.layout import Box, chunk

_REMEDY = "Check the path and its permissions."
_IN_CACHE = 1 << 19  # Bytes to check at a time, so that they are still in the processor's cache.


def open_newest(
    folder: Path,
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

    def fits(path: Path) -> bool:
        try:
            return is_compatible(Checkpoint(path, Manifest.read(path)))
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
        return [str(path.relative_to(folder)) for path in paths]

    manifests: dict[Path, Manifest] = {}

    def examine(path: Path) -> str | None:
        with explain_os_errors(f"read {path}", "Every rank needs access to it, at the same path."):
            path.stat()
            try:
                manifests[path] = Manifest.read(path)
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


def _verify(path: Path, shards: list[ShardFile], rank: int, size: int) -> None:
    """Checks a run of the blocks: on an unchanged layout, much the same that this rank will then read."""
    blocks = [(index, block) for index, shard in enumerate(shards) for block in range(len(shard.checksums))]
    buffer = memoryview(bytearray(_IN_CACHE))
    for index, block in (blocks[place] for place in chunk(len(blocks), size, rank)):
        shard, file_path = shards[index], path / shard_name(index)
        if not file_path.is_file():
            raise Damage(f"{file_path.name} is missing")
        if (actual := file_path.stat().st_size) != shard.size:
            raise Damage(f"{file_path.name} has {actual} bytes, where {shard.size} were written")
        checksum = 0
        try:
            with file_path.open("rb") as file:
                file.seek(block * BLOCK)
                for _ in range(BLOCK // _IN_CACHE):
                    checksum = zlib.crc32(buffer[: file.readinto(buffer)], checksum)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise Damage(f"{file_path.name} cannot be read: {error.strerror}") from None
        if checksum != shard.checksums[block]:
            first, end = block * BLOCK, min((block + 1) * BLOCK, shard.size)
            raise Damage(f"{file_path.name} was altered: bytes {first} to {end} do not match their checksum")


class Checkpoint(StorageReader):
    """A checkpoint to read from. `torch.distributed.checkpoint.load` takes it too, as its reader."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.values, self.world_size = path, manifest.values, len(manifest.shards)
        self.metas = {name: meta for name, (meta, _) in manifest.tensors.items()}
        self._pieces = {name: pieces for name, (_, pieces) in manifest.tensors.items()}

    def read(self, name: str) -> Tensor:
        """A whole tensor, on the CPU."""
        tensor = self.metas[name].empty("cpu")
        self.read_into(name, LocalShards.whole(tensor))
        return tensor

    def read_into(self, name: str, shards: LocalShards) -> None:
        """Fills this rank's boxes of a tensor, in their type. Torch finds the pieces that overlap them."""
        assert shards.shape == self.metas[name].shape
        for item in create_read_items_for_chunk_list(name, self._metadata_of(name), _chunks(shards.boxes)):
            assert item.dest_index.index is not None
            box = shards.view(shards.boxes[item.dest_index.index])
            self._read_item(item, window(box, item.dest_offsets, item.lengths))

    def _metadata_of(self, name: str) -> TensorStorageMetadata:
        dtype, shape = self.metas[name]
        return TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), _chunks(self._pieces[name]))

    def _read_item(self, item: ReadItem, target: Tensor) -> None:
        name, index = item.storage_index.fqn, item.storage_index.index
        assert index is not None
        piece = self._pieces[name][index]
        meta = TensorMeta(self.metas[name].dtype, piece.size)
        stored = StoredTensor(self.path / shard_name(piece.rank), piece.offset, meta)
        with explain_os_errors(f"read {self.path}", _REMEDY):
            stored.read_into(target.detach(), item.storage_offsets)

    # --- The interface of a `StorageReader` ---

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({name: self._metadata_of(name) for name in self.metas})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for item in plan.items:
            target = planner.resolve_tensor(item)
            self._read_item(item, target)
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
