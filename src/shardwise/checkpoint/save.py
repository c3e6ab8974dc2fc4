"""Writes a checkpoint with `torch.distributed.checkpoint`, at once or on a thread.

1. The ranks exchange the boxes that they hold, and each works out the same plan of who writes which.
2. Rank 0 makes a hidden staging folder. A background save now copies its tensors, and training goes on.
3. Each rank writes one file, and flushes it to disk.
4. Rank 0 writes the manifest, commits the folder by renaming it, and only then prunes older checkpoints.
"""

import contextlib
import json
import math
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardwise.checkpoint import folder as folders
from shardwise.checkpoint.errors import SAVE, all_gather_results, explain_os_errors, on_rank_0
from shardwise.checkpoint.folder import History
from shardwise.checkpoint.manifest import Manifest, Piece, ShardFile, TensorEntry, shard_name
from shardwise.checkpoint.safetensors import widest_first, write_tensors
from shardwise.checkpoint.tensors import LocalShards, Shape, TensorMeta
from shardwise.comm import DEFAULT_TIMEOUT, termination
from shardwise.comm.communicator import Communicator, IndependentCommunicator
from shardwise.comm.termination import PendingSave
from shardwise.comm.world import current_world
from shardwise.errors import CheckpointError, ShardwiseWarning


class PlannedSave:
    """The steps of torch's `save`, over our communicator, with a pause between planning and writing.

    That function exchanges pickles over a torch process group, and has no such pause. Every rank must make
    the same calls.
    """

    def __init__(
        self,
        comm: Communicator,
        folder: Path,
        tensors: Mapping[str, LocalShards],
        values: dict[str, Any],
        *,
        keep: int | None,
        spread: bool = True,
        history: History | None = None,
    ) -> None:
        """Only rank 0's `values` and `history` count. With `keep` None, nothing is pruned."""
        self.planner = BoxSavePlanner(spread=spread)
        self._writer = ShardWriter(folder, values, keep, history)
        plans, self._metadata = self.planner.plan_globally(comm, tensors, SAVE)
        files = on_rank_0(
            comm, SAVE, lambda: [plan.storage_data for plan in self._writer.prepare_global_plan(plans)]
        )
        self._plan = self.planner.finish_plan(replace(plans[comm.rank], storage_data=files[comm.rank]))
        self._staging = (folder / files[comm.rank]).parent

    def write(self, comm: Communicator) -> None:
        def write_data() -> list[Any]:
            [result] = self._writer.write_data(self._plan, self.planner).wait()
            return [result.index.fqn, result.size_in_bytes, result.storage_data]

        try:
            outcomes = all_gather_results(comm, SAVE, write_data)
            results = [[WriteResult(MetadataIndex(file), *rest)] for file, *rest in outcomes]
            on_rank_0(comm, SAVE, lambda: self._writer.finish(self._metadata, results))
        except CheckpointError:
            with contextlib.suppress(OSError):
                folders.remove(self._staging)
            raise


class AsyncSaver:
    """Writes one save at a time on a thread. Every rank must make the same calls.

    [Note: a save outlives its job] A save needs every rank until it is committed, and the last one before a
    failure is the one that the user will want. So it has a communicator that no failure of the others ends,
    and exit handlers, signals and launchers all wait for it, through `comm.termination`.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = IndependentCommunicator(comm)
        self._closers = current_world(DEFAULT_TIMEOUT).closers
        self._buffer: Tensor | None = None
        self._pending: PendingSave | None = None
        self._error: Exception | None = None

    def start(self, save: PlannedSave) -> None:
        assert self._pending is None
        self._buffer = save.planner.copy_to_host(self._buffer)  # Reused, to spare page faults.
        termination.defer_signals()
        pending = PendingSave()
        try:
            threading.Thread(
                target=self._write, args=(save, pending), name="shardwise-save", daemon=False
            ).start()
        except RuntimeError:  # The thread could not be started.
            pending.end()
            raise
        self._pending = pending
        self._closers.append(self.wait)  # A script that just ends must not lose the save, or its error.

    def wait(self, report: bool = True) -> None:
        """Returns once no save is under way, or raises the error of the last."""
        if self._pending is None:
            return
        self._pending.wait()
        self._closers.remove(self.wait)
        self._pending = None
        error, self._error = self._error, None
        termination.stop_deferring()
        if error and report:
            raise error

    def close(self) -> None:
        """Waits, and releases the communicator."""
        try:
            self.wait()
        finally:
            if self._pending is None:  # Else the wait was interrupted, and the exit handler takes it up.
                self._comm.close()

    def _write(self, save: PlannedSave, pending: PendingSave) -> None:
        try:
            save.write(self._comm)
        except Exception as error:
            message = f"The last save, in the background, failed. {error}"
            self._error = error
            if isinstance(error, CheckpointError):
                self._error = CheckpointError(message)
                self._error.__cause__ = error.__cause__
            if self._comm.rank == 0:  # The next save may be hours away, or the job failing already.
                warnings.warn(message, ShardwiseWarning, stacklevel=1)
        finally:
            pending.end()


# --- Planning ---

LocalBoxes = Mapping[str, Sequence[Any]]
"""What a rank holds, as JSON: for each name a type, a shape, and each box's corner and size."""


class BoxSavePlanner(DefaultSavePlanner):
    """Plans a state dict whose values are `LocalShards`. Torch picks who writes a box that several hold."""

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
            name: [shards.meta.dtype_name, shards.shape, [box[:2] for box in shards.boxes]]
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

    def copy_to_host(self, buffer: Tensor | None) -> Tensor:
        """Copies the finished plan's tensors to the host. Returns the buffer: this one, if it has room."""
        parts = sorted(self._parts.items(), key=lambda item: -item[1].element_size())  # To keep them aligned.
        sizes = [part.nbytes for _, part in parts]
        if buffer is None or len(buffer) < sum(sizes):
            pinned = any(part.is_cuda for _, part in parts)
            # With room to spare, since the random and the user's state vary a little in size.
            size = sum(sizes) + (1 << 16)
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        for (index, part), place in zip(parts, buffer[: sum(sizes)].split(sizes), strict=True):
            self._parts[index] = place.view(part.dtype).view(part.shape).copy_(part)
        return buffer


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
            chunk = ChunkStorageMetadata(torch.Size(start), torch.Size(size))
            data = TensorWriteData(chunk, properties, torch.Size(shape))
            items.append(WriteItem(MetadataIndex(name, start), WriteItemType.SHARD, tensor_data=data))
    return SavePlan(items, planner_data=local_boxes)


def _agreed_metas(all_boxes: Sequence[LocalBoxes]) -> dict[str, TensorMeta]:
    """Torch would trust the first rank on a tensor's type and shape, and on the size of a box at a corner."""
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
        if (count := sum(math.prod(size) for _, size in distinct[name])) != math.prod(meta.shape):
            raise CheckpointError(
                f"The ranks hold {count} elements of {name}, which is {meta}. Did every rank take each step?"
            )
    return metas


# --- Writing and committing ---

_REMEDY = "Earlier checkpoints are intact. Check the path, its permissions and the free space."
_NOT_SHARED = "All ranks must save to one folder, on a file system that they share."


class ShardWriter(StorageWriter):
    """Adds one checkpoint to `folder`. Torch's own writer pickles, and neither checksums nor prunes."""

    def __init__(
        self, folder: Path, values: dict[str, Any], keep: int | None, history: History | None = None
    ) -> None:
        self._folder, self._values, self._keep = folder, values, keep
        self._history = history or History()
        self._lineage: dict[str, Any] | None = None

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Gives each rank its file, in a new hidden folder."""
        with explain_os_errors(f"save to {self._folder}", _REMEDY):
            staging = folders.begin_staging(self._folder).name
            self._lineage = asdict(self._history.next_in(self._folder))
        return [
            replace(plan, storage_data=f"{staging}/{shard_name(rank)}") for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """The one result is the file's, which has checksums even if it has no pieces."""
        items = {f"{item.index.fqn}{list(item.index.offset or ())}": item for item in plan.items}
        parts = {key: cast(Tensor, planner.resolve_data(item)) for key, item in items.items()}
        metas = widest_first({key: TensorMeta.of(part) for key, part in parts.items()})
        path = self._folder / plan.storage_data
        with explain_os_errors(f"save to {self._folder}", _REMEDY):
            # A network file system may not show rank 0's folder yet. Rank 0 will check that it is the same.
            path.parent.mkdir(parents=True, exist_ok=True)
            # A second copy, by which a checkpoint with a damaged manifest is still known as its run's.
            metadata = {"lineage": json.dumps(self._lineage)} if self._lineage else {}
            written = write_tensors(path, metas, (parts[key] for key in metas), metadata)
        pieces = [
            [items[key].index.fqn, offset, items[key].index.offset, meta.shape]
            for (key, meta), offset in zip(metas.items(), written.offsets, strict=True)
        ]
        done: Future[list[WriteResult]] = Future()
        done.set_result(
            [WriteResult(MetadataIndex(plan.storage_data), written.size, [written.checksums, pieces])]
        )
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        staging = (self._folder / results[0][0].index.fqn).parent
        shards, tensors = [], {name: TensorEntry(meta, []) for name, meta in metas_in(metadata).items()}
        with explain_os_errors(f"save to {self._folder}", _REMEDY):
            for rank, [result] in enumerate(results):
                if not (staging / shard_name(rank)).exists():
                    raise CheckpointError(f"Rank {rank}'s file is not in {self._folder}. {_NOT_SHARED}")
                checksums, pieces = result.storage_data
                shards.append(ShardFile(result.size_in_bytes, checksums))
                for name, *place in pieces:
                    tensors[name].pieces.append(Piece(rank, *place))
            Manifest(shards, tensors, self._values | {"lineage": self._lineage}).write(staging)
            checkpoint = folders.commit(staging)
        try:
            self._history.saved(checkpoint, self._keep)
        except OSError as error:
            message = f"The checkpoint is saved, but an old one could not be removed: {error}"
            warnings.warn(message, ShardwiseWarning, stacklevel=1)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A writer is for one checkpoint."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """A rank's plan says all that it needs to know."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False
