"""Makes global batches, from a whole batch or from the ranks' own rows, and takes them apart again."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardwise._torch.tree import leaves, leaves_by_path, map_with_path
from shardwise.comm.calls import describe
from shardwise.data.rows import BatchSplit, cut_rows, fields_of, has_rows, map_fields
from shardwise.engine.base import Engine
from shardwise.engine.batch_group import BatchGroup, Crossing, report_crossing
from shardwise.engine.batch_tensor import BatchTensor, from_whole, global_tensors, row_spec, to_local
from shardwise.engine.global_batch import GlobalBatch, describe_field
from shardwise.engine.rng import agree_on_generators
from shardwise.errors import UsageError
from shardwise.layout import ShardSpec
from shardwise.state.model_checks import check_alike


class BatchSplitter:
    """On one rank a global batch is plain tensors, unless it is to be cut into micro-batches."""

    def __init__(self, engine: Engine, *, has_micro_batches: bool) -> None:
        self.group = BatchGroup(engine.state.axes.everyone, engine.wait_for_all)
        self._engine, self._device = engine, engine.state.device
        self._is_plain = self.group.parts == 1 and not has_micro_batches

    def is_global(self, batch: Any) -> bool:
        return bool(global_tensors(batch))

    def samples_in(self, batch: Any) -> int | None:
        """The samples in a batch from `run.batches`: of all ranks if it is global, else of this one."""
        return None

    def split(self, batch: Any, caller: str = "run.split") -> Any:
        self._begin(caller)
        if self._is_plain:
            return map_with_path(lambda _, x: x.to(self._device) if isinstance(x, Tensor) else x, batch, "")
        agree_on_generators(self.group.comm, self._device, "split()")
        return split_batch(batch, self.group, self._device)

    def join(self, batch: Any, caller: str = "run.join") -> Any:
        """None if no rank has a row."""
        self._begin(caller)
        if self.is_global(batch):
            raise UsageError("run.join takes a rank's own rows, and these are global already. Leave it out.")
        if self.group.parts == 1:
            return self.split(batch, caller)
        global_batch = GlobalBatch(self.group.comm, batch, self._device, f"{caller.removeprefix('run.')}()")
        return global_batch.as_global(self.group) if global_batch.rows else None

    def from_loader(self, batch: Any) -> Any:
        if self.group.parts > 1:
            agree_on_generators(self.group.comm, self._device, "run.batches()")
        return self.join(batch, "run.batches")

    def local(self, value: Any) -> Any:
        report_crossing(Crossing.SUM)  # A module that takes the batch apart itself needs global tensors.
        return value if self._is_plain else local_rows(value, self.group)

    def _begin(self, caller: str) -> None:
        replica_sync = self._engine.state.replica_sync
        if replica_sync and replica_sync.policy.has_local_sgd_phase:
            raise UsageError(
                f"Under {replica_sync.policy} the replicas train independently, so {caller} "
                "cannot make a batch that spans them. Give each rank its own rows, or use sw.sync.Compress."
            )
        report_crossing(Crossing.SUM)
        self._engine.wait_for_all()
        self._engine.last_split = BatchSplit()
        self._engine.has_global_batches = True


def split_batch(batch: Any, group: BatchGroup, device: torch.device) -> Any:
    """A batch that every rank holds whole, with its tensors split where they are as long as the first.

    The values are the same however a field is split, so one that only happens to be that long does no harm.
    """
    containers = leaves(batch, lambda each: type(each) not in (list, tuple, dict))
    # Torch reads these straight from host memory.
    kept = {id(each.batch_sizes) for each in containers if isinstance(each, PackedSequence)}
    fields = leaves_by_path(batch, "batch")
    dense = [each for each in fields.values() if type(each) is Tensor and each.layout is torch.strided]
    rows = next((len(each) for each in dense if each.ndim), 0)
    to_split = {id(each) for each in dense if each.shape[:1] == (rows,)} - kept

    # A rank uses only its own rows of a split tensor. All else must be equal.
    facts = {path: repr(each) for path, each in fields.items() if isinstance(each, int | float | str | None)}
    for path, each in fields.items():
        if type(each) is Tensor and each.layout is torch.strided:
            facts[path] = (
                describe(each.dtype, each.shape) if id(each) in to_split else describe_field(each, -1)
            )
    check_alike(group.comm, facts, "Give every rank the whole batch, or its own rows to run.join.", "split()")

    def split(_: str, field: Any) -> Any:
        if id(field) in to_split:
            field = from_whole(field, ShardSpec.balanced(rows, group.comm.world_size), group)
        return field.to(device) if isinstance(field, Tensor) and id(field) not in kept else field

    return map_with_path(split, batch, "batch")


def local_rows(value: Any, group: BatchGroup) -> Any:
    """This rank's rows of each global tensor, and of each list that is as long as the first."""
    specs: dict[int, ShardSpec] = {}
    for tensor in (each for each in fields_of(value) if isinstance(each, BatchTensor) and each.ndim):
        specs.setdefault(
            len(tensor), row_spec(tensor) or ShardSpec.balanced(len(tensor), group.comm.world_size)
        )
    first = next(iter(specs.values()), None)

    def own(field: Any) -> Any:
        if isinstance(field, Tensor):
            spec = specs[len(field)] if isinstance(field, BatchTensor) and field.ndim else None
            return to_local(field, spec, group).clone()
        is_rows = first and has_rows(field) and len(field) == first.length
        return cut_rows(field, first.ranges[group.comm.rank]) if first and is_rows else field

    return map_fields(own, value)
