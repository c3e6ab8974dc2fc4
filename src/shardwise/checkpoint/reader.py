"""Our files, for `torch.distributed.checkpoint` to load from. Its own reader unpickles."""

import io
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, ReadItem, StorageReader
from torch.distributed.checkpoint.metadata import Metadata, TensorProperties, TensorStorageMetadata
from torch.futures import Future

from shardwise.checkpoint.held import Form, window
from shardwise.checkpoint.manifest import Manifest, shard_name
from shardwise.checkpoint.planners import chunk_at
from shardwise.checkpoint.tensor_file import BLOCK, memory_of
from shardwise.errors import CheckpointError


class ShardReader(StorageReader):
    """Reads a checkpoint whose checksums have been verified."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._path, self._tensors = path, manifest.tensors

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(
            {
                name: TensorStorageMetadata(
                    TensorProperties(form.dtype),
                    torch.Size(form.shape),
                    [chunk_at(piece.start, piece.size) for piece in pieces],
                )
                for name, (form, pieces) in self._tensors.items()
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
        """Straight into `target` where it lies as the file does, and else a few rows at a time."""
        assert item.storage_index.index is not None
        form, pieces = self._tensors[item.storage_index.fqn]
        piece = pieces[item.storage_index.index]
        target, (first_row, *corner) = torch.atleast_1d(target), item.storage_offsets or [0]
        row = Form(form.dtype, piece.size[1:])
        with (self._path / shard_name(piece.rank)).open("rb") as file:
            file.seek(piece.offset + first_row * row.nbytes)
            if target.is_cpu and target.is_contiguous() and (target.dtype, target.shape[1:]) == row:
                _fill(target, file)
                return
            for rows in target.split(max(1, BLOCK // row.nbytes)):
                stored = torch.empty(len(rows), *row.shape, dtype=form.dtype, device="cpu")
                _fill(stored, file)
                rows.copy_(window(stored, (0, *corner), rows.shape))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A reader serves one checkpoint."""

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kw: Any) -> None:
        """The manifest has said it all."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _fill(tensor: Tensor, file: io.BufferedReader) -> None:
    if file.readinto(memory_of(tensor)) != tensor.nbytes:
        raise CheckpointError(f"{file.name} was cut short while it was being read. Load again.")
