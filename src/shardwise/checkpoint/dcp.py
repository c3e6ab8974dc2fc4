"""Our planners and reader for `torch.distributed.checkpoint`, and the gathering of tensors for an export.

The planners' state dicts map names to `LocalShards`. Torch picks who writes a box that several ranks hold,
and works out which stored pieces overlap which boxes.
"""

import io
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    DefaultSavePlanner,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    StorageReader,
)
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from shardwise.checkpoint.errors import EXPORT
from shardwise.checkpoint.manifest import Manifest, shard_name
from shardwise.checkpoint.safetensors import StoredTensor
from shardwise.checkpoint.tensors import LocalShards, Shape, TensorMeta, window
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError

# --- Planners ---

LocalBoxes = Mapping[str, Sequence[Any]]
"""What a rank holds, as JSON: for each name a type, a shape, and each box's corner and size."""


class BoxSavePlanner(DefaultSavePlanner):
    def __init__(self, *, spread: bool) -> None:
        """Of the ranks that hold the same box, one writes it: the first, unless the work is `spread`."""
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=not spread)

    def plan_globally(
        self, comm: Communicator, tensors: Mapping[str, LocalShards], label: str
    ) -> tuple[list[SavePlan], Metadata]:
        """The global plan, on every rank. The local ones travel as JSON, where torch would pickle them."""
        self.set_up_planner(tensors)
        return self.create_global_plan(
            [_plan(local_boxes) for local_boxes in comm.exchange(self._local_boxes, label)]
        )

    def set_up_planner(
        self, state_dict: Mapping[str, LocalShards], storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        self._local_boxes = {
            name: [
                TensorMeta(shards.local.dtype, shards.shape).dtype_name,
                shards.shape,
                [box[:2] for box in shards.boxes],
            ]
            for name, shards in state_dict.items()
        }
        self._parts = {
            MetadataIndex(name, box.start): shards.view(box)
            for name, shards in state_dict.items()
            for box in shards.boxes
        }

    def create_local_plan(self) -> SavePlan:
        return _plan(self._local_boxes)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        metas = _agreed_metas([plan.planner_data for plan in all_plans])
        plans, metadata = super().create_global_plan(all_plans)
        stored = metadata.state_dict_metadata
        for name, (dtype, shape) in metas.items():  # Nobody writes a tensor that has no elements.
            stored.setdefault(name, TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), []))
        return plans, metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        self._parts = {item.index: self._parts[item.index] for item in new_plan.items}
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        """A view, and no copy."""
        return self._parts[write_item.index]

    def copy_into(self, buffer: Tensor | None) -> Tensor:
        """Moves the finished plan's parts to host memory. Returns the buffer: this one, if it has room."""
        parts = sorted(self._parts.items(), key=lambda item: -item[1].element_size())  # To keep them aligned.
        sizes = [part.nbytes for _, part in parts]
        if buffer is None or len(buffer) < sum(sizes):
            pinned = any(part.is_cuda for _, part in parts)
            # With room to spare, since the random and the user's state vary a little in size.
            size = sum(sizes) + (1 << 16)
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        for (index, part), room in zip(parts, buffer[: sum(sizes)].split(sizes), strict=True):
            self._parts[index] = room.view(part.dtype).view(part.shape).copy_(part)
        return buffer


class BoxLoadPlanner(LoadPlanner):
    """Loads a state dict whose values are `LocalShards`."""

    def set_up_planner(
        self, state_dict: Mapping[str, LocalShards], metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        self._targets, self._stored = state_dict, metadata.state_dict_metadata

    def create_local_plan(self) -> LoadPlan:
        items = []
        for name, shards in self._targets.items():
            chunks = [chunk_at(box.start, box.size) for box in shards.boxes]
            items += create_read_items_for_chunk_list(name, self._stored[name], chunks)
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        assert read_item.dest_index.index is not None
        shards = self._targets[read_item.dest_index.fqn]
        box = shards.view(shards.boxes[read_item.dest_index.index])
        return window(box, read_item.dest_offsets, read_item.lengths)

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        """It was read in place."""

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        raise AssertionError("A checkpoint of ours holds no pickles.")

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan


def chunk_at(start: Sequence[int], size: Sequence[int]) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(start), torch.Size(size))


def metas_in(metadata: Metadata) -> dict[str, TensorMeta]:
    return {
        name: TensorMeta(stored.properties.dtype, tuple(stored.size))
        for name, stored in metadata.state_dict_metadata.items()
        if isinstance(stored, TensorStorageMetadata)
    }


def _plan(local_boxes: LocalBoxes) -> SavePlan:
    items = []
    for name, (dtype, shape, boxes) in local_boxes.items():
        properties = TensorProperties(TensorMeta.parse(dtype, shape).dtype)
        for start, size in boxes:
            data = TensorWriteData(chunk_at(start, size), properties, torch.Size(shape))
            items.append(WriteItem(MetadataIndex(name, start), WriteItemType.SHARD, tensor_data=data))
    return SavePlan(items, planner_data=local_boxes)


def _agreed_metas(all_boxes: Sequence[LocalBoxes]) -> dict[str, TensorMeta]:
    """Torch would trust the first rank on a tensor's meta, and on the size of a box at a corner."""
    metas: dict[str, TensorMeta] = {}
    distinct: dict[str, set[tuple[Shape, Shape]]] = {}
    for rank, local_boxes in enumerate(all_boxes):
        for name, (dtype, shape, boxes) in local_boxes.items():
            meta = TensorMeta.parse(dtype, shape)
            if meta != (first := metas.setdefault(name, meta)):
                raise CheckpointError(
                    f"{name} is {meta} on rank {rank}, but {first} on an earlier rank. Keep the ranks alike."
                )
            distinct.setdefault(name, set()).update((tuple(start), tuple(size)) for start, size in boxes)
    for name, meta in metas.items():
        if (shards := sum(math.prod(size) for _, size in distinct[name])) != math.prod(meta.shape):
            raise CheckpointError(
                f"The ranks hold {shards} elements of {name}, which is {meta}. Did every rank take each step?"
            )
    return metas


# --- Reading ---


class ShardReader(StorageReader):
    """Reads a checkpoint whose checksums have been verified. Torch's own reader unpickles."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._path, self._tensors = path, manifest.tensors

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(
            {
                name: TensorStorageMetadata(
                    TensorProperties(meta.dtype),
                    torch.Size(meta.shape),
                    [chunk_at(piece.start, piece.size) for piece in pieces],
                )
                for name, (meta, pieces) in self._tensors.items()
            }
        )

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for item in plan.items:
            target = planner.resolve_tensor(item).detach()
            self._read(item, target)
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read(self, item: ReadItem, target: Tensor) -> None:
        assert item.storage_index.index is not None
        meta, pieces = self._tensors[item.storage_index.fqn]
        piece = pieces[item.storage_index.index]
        stored = StoredTensor(
            self._path / shard_name(piece.rank), piece.offset, TensorMeta(meta.dtype, piece.size)
        )
        stored.read_into(target, item.storage_offsets)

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


# --- Gathering whole tensors on rank 0 ---

_TAG = (1 << 22) - 1  # Out of the way of the script's own messages.


class Collector:
    """Gathers the ranks' boxes on rank 0, one tensor at a time.

    Every rank builds one. Rank 0 then asks for tensors in any order, while the others `send_requested`.
    """

    def __init__(self, comm: Communicator, tensors: Mapping[str, LocalShards]) -> None:
        self._comm, self._planner = comm, BoxSavePlanner(spread=False)
        plans, metadata = self._planner.plan_globally(comm, tensors, EXPORT)
        self.metas = metas_in(metadata)
        self._items: dict[str, list[tuple[int, WriteItem]]] = {name: [] for name in self.metas}
        for holder, plan in enumerate(plans):
            for item in plan.items:
                self._items[item.index.fqn].append((holder, item))

    def whole(self, name: str) -> Tensor:
        meta = self.metas[name]
        whole = torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
        self._request(name)
        for holder, item in self._items[name]:
            assert item.tensor_data is not None
            room = window(whole, item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes)
            if holder == 0:
                room.copy_(self._planner.resolve_data(item))
            else:
                self._comm.recv(room, holder, tag=_TAG)
        return whole

    def keep_alive(self) -> None:
        """Starts the other ranks' timeouts anew, while rank 0 works alone."""
        self._request("")

    def finish(self) -> None:
        self._request(None)

    def send_requested(self) -> None:
        """Returns when rank 0 calls `finish`."""
        while (name := self._request(None)) is not None:
            for holder, item in self._items.get(name, ()):
                if holder == self._comm.rank:
                    self._comm.send(self._planner.resolve_data(item).cpu(), 0, tag=_TAG)

    def _request(self, name: str | None) -> str | None:
        """Rank 0's `name`. No rank runs ahead, so none waits for longer than one tensor takes to write."""
        requested: str | None = self._comm.exchange(name, EXPORT)[0]
        return requested
