"""Writes a checkpoint with `torch.distributed.checkpoint`: each rank one file, then rank 0 the manifest."""

import contextlib
import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor
from torch.distributed.checkpoint import SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardwise.checkpoint import folder as folders
from shardwise.checkpoint.dcp import BoxSavePlanner, metas_in
from shardwise.checkpoint.errors import SAVE, all_gather_results, explain_os_errors, on_rank_0
from shardwise.checkpoint.lineage import History
from shardwise.checkpoint.manifest import Manifest, Piece, ShardFile, TensorEntry, shard_name
from shardwise.checkpoint.safetensors import widest_first, write_tensors
from shardwise.checkpoint.tensors import LocalShards, TensorMeta
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, ShardwiseWarning

_REMEDY = "Earlier checkpoints are intact. Check the path, its permissions and the free space."
_NOT_SHARED = "All ranks must save to one folder, on a file system that they share."


class PlannedSave:
    """The steps of torch's `save`, over our communicator, with a pause between planning and writing.

    docs/internals/formats.md says why that function cannot take them. Every rank must make the same calls.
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
        self._path = (folder / files[comm.rank]).parent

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
                folders.remove(self._path)
            raise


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
        metas = widest_first({key: TensorMeta(part.dtype, tuple(part.shape)) for key, part in parts.items()})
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
