"""Makes global batches, from a whole batch or from the ranks' own rows, and takes them apart again."""

import functools
import hashlib
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.tree import Contents, leaves_by_path, map_tensors, map_with_path
from shardwise._utils.wording import user_line
from shardwise.comm.agreement import Agreement
from shardwise.comm.calls import describe
from shardwise.comm.communicator import compare
from shardwise.data.rows import BatchSplit, cut_rows, fields_of, has_rows, map_fields
from shardwise.engine.base import Engine
from shardwise.engine.batch_aliases import Alias
from shardwise.engine.batch_group import BatchGroup, Crossing, across_micro_batches, report_crossing
from shardwise.engine.batch_tensor import (
    BatchTensor,
    from_whole,
    global_tensors,
    group_of,
    row_spec,
    to_local,
)
from shardwise.engine.global_batch import GlobalBatch, checksum
from shardwise.engine.rng import agree_on_generators
from shardwise.errors import UsageError
from shardwise.layout import ShardSpec
from shardwise.state.model_checks import difference_error

_EXTRA_ALIASES = 16
_JOIN_REMEDY = (
    "Or give run.batches the dataset and its collate_fn, which then sees all the samples together, or pass "
    "sw.distribute batch='local' for a loss on each rank's own rows."
)


class BatchSplitter:
    """On one rank a global batch is plain tensors, unless it is to be cut into micro-batches."""

    def __init__(self, engine: Engine, *, has_micro_batches: bool) -> None:
        self.group = BatchGroup(engine.state.axes.everyone, engine.wait_for_all)
        self._engine, self._device = engine, engine.state.device
        self._same_batch = Agreement(self.group.comm, "split()")
        self._is_plain = self.group.parts == 1 and not has_micro_batches
        self._samples = WeakIdKeyDictionary()
        self._has_whole_fields = False
        self._aliases = deque[weakref.ref[Alias]]()
        """Those that still keep a whole tensor's memory."""

    def is_global(self, batch: Any) -> bool:
        """Every rank must call it.

        Once the script has had fields that every rank holds whole, such as strings, it may make plain tensors
        from them. Those are told from the ranks' own rows by being equal on all ranks.
        """
        if global_tensors(batch):
            return True
        return self._has_whole_fields and self.is_alike(batch)

    def is_alike(self, batch: Any) -> bool:
        """Whether all ranks hold the same plain batch."""
        self._engine.wait_for_all()
        digests = compare(self.group.comm, _digest(batch), "a batch of plain tensors")
        return batch is not None and len(digests) == 1

    def samples_in(self, batch: Any) -> int | None:
        """The samples in a batch from `run.batches`: of all ranks if it is global, else of this one."""
        return self.samples_of(global_tensors(batch) or _tensors_in(batch))

    def samples_of(self, tensors: Iterable[Tensor]) -> int | None:
        counts = {self._samples.get(each) for each in tensors} - {None}
        return counts.pop() if len(counts) == 1 else None

    def note_samples(self, batch: Any, samples: int | None) -> None:
        """A tensor that comes with batches of several sizes, such as class weights, counts for none."""
        for tensor in _tensors_in(batch):
            is_alike = self._samples.get(tensor, samples) == samples
            self._samples[tensor] = samples if is_alike else None

    def note_batch(self, batch: Any, samples: int | None) -> None:
        """For a global batch that the script is about to get."""
        self.note_samples(batch, samples)
        self._note_whole_fields(batch)

    def _note_whole_fields(self, batch: Any) -> None:
        if self.group.parts > 1 and not self._has_whole_fields:
            fields = leaves_by_path(batch, "").values()
            self._has_whole_fields = not all(isinstance(each, BatchTensor | None) for each in fields)

    def split(self, batch: Any, caller: str = "run.split") -> Any:
        self.begin(caller)
        agree_on_generators(self.group.comm, self._device, "split()")
        batch = self._split(batch, None, "Give every rank the whole batch, or its own rows to run.join.")
        self._note_whole_fields(batch)
        return batch

    def split_collated(self, batch: Any, samples: int | None) -> Any:
        """For `run.batches`, when every rank has collated all the samples."""
        remedy = "Let the dataset and the collate_fn draw only from the global random generators."
        return self._split(batch, samples, remedy)

    def join(self, batch: Any, caller: str = "run.join") -> Any:
        """A rank that has run out of batches gives None. Returns None if no rank has a row."""
        self.begin(caller)
        if global_tensors(batch):
            raise UsageError("run.join takes a rank's own rows, and these are global already. Leave it out.")
        self._engine.double_counts.has_own_rows |= caller != "run.batches"
        if self.group.parts == 1:
            return None if _is_empty(batch) else self.split(batch, caller)
        try:
            joined = GlobalBatch(self.group.comm, batch, self._device, f"{caller.removeprefix('run.')}()")
        except UsageError as error:
            raise UsageError(f"{error} {_JOIN_REMEDY}") from None
        batch = joined.as_global(self.group) if joined.rows else None
        if caller == "run.join":  # The script sees no other caller's.
            self._note_whole_fields(batch)
        return batch

    def local(self, value: Any) -> Any:
        report_crossing(Crossing.SUM)  # A module that takes the batch apart itself needs global tensors.
        if any(group_of(each) is not group_of(each).whole for each in global_tensors(value)):
            raise across_micro_batches(f"run.local at {user_line()}")
        self._engine.double_counts.has_own_rows = True
        if self._engine.active:  # The script may call the model on them.
            self._engine.leave_lockstep(for_good=True)
        return value if self._is_plain else local_rows(value, self.group)

    def begin(self, caller: str) -> None:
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
        self._engine.double_counts.note_global_batch()

    def _split(self, batch: Any, samples: int | None, remedy: str) -> Any:
        """A batch that every rank holds whole. Its values are the same however a field is split."""
        group, device = self.group, self._device
        packed = [each for each in Contents(batch).sequences if isinstance(each, PackedSequence)]
        on_host = {id(each.batch_sizes) for each in packed}  # Torch reads these straight from host memory.
        dims = {} if self._is_plain else _dims_to_split(batch, samples, packed)
        self._free_earlier_sources(_EXTRA_ALIASES + len(dims))

        if group.parts > 1:  # A rank uses only its own rows of a split tensor. All else must be equal.
            facts = {
                path: describe(each.dtype, each.shape) if id(each) in dims else _describe_whole(each)
                for path, each in leaves_by_path(batch, "batch").items()
            }
            self._same_batch.check(facts, functools.partial(difference_error, remedy))

        def split(_: str, field: Tensor) -> Tensor:
            if id(field) in on_host:
                return field
            if (dim := dims.get(id(field))) is None:
                return field.to(device, non_blocking=device.type == "cuda" and _is_pinned(field))
            spec = ShardSpec.balanced(field.shape[dim], group.comm.world_size).along(dim)
            copy = from_whole(field, spec, group).to(device)
            if field.device == device:  # A move copies on one device too.
                self._aliases.append(weakref.ref(Alias(cast(BatchTensor, copy), field)))
            return copy

        return map_tensors(split, batch, "batch")

    def _free_earlier_sources(self, most: int) -> None:
        """It looks at only some, since a script may keep thousands of splits along with their sources."""
        for _ in range(min(len(self._aliases), most)):
            if (alias := (ref := self._aliases.popleft())()) and alias.let_go():
                self._aliases.append(ref)


# --- Choosing the dimensions to split ---


def _dims_to_split(batch: Any, samples: int | None, packed: list[PackedSequence]) -> dict[int, int]:
    """By the tensors' ids. Without a count of the samples, the first tensor's length stands for it."""
    kept = {id(index) for each in packed for index in each[1:]}
    for each in Contents(batch).sequences if samples else ():
        if type(each) is not PackedSequence and _has_entry_for_each(each, samples):
            kept.update(map(id, _tensors_in(each)))
    dense = [each for each in _tensors_in(batch) if _is_dense(each) and each.ndim and id(each) not in kept]
    if not dense:
        return {}
    if samples is None:
        return {id(each): 0 for each in dense if len(each) == len(dense[0])}
    largest = max(dense, key=Tensor.numel)
    dims = {id(each): each.shape.index(samples) for each in dense if samples in each.shape[:2]}
    if id(largest) not in dims and (len(largest) > samples or not dims):  # Graphs' nodes, or packed rows.
        dims |= {id(each): 0 for each in dense if len(each) == len(largest)}
    return dims


def _has_entry_for_each(value: Any, samples: int | None) -> bool:
    """Whether it is a list such as images of different sizes, and not one of fields."""
    if not isinstance(value, list | tuple) or len(value) != samples or hasattr(value, "_fields"):
        return False
    entries = list(map(_tensors_in, value))
    are_alike = len({tuple((each.dtype, each.ndim) for each in entry) for entry in entries}) == 1
    return are_alike and not all(samples in each.shape[:2] for entry in entries for each in entry)


def _tensors_in(batch: Any) -> list[Any]:
    return [each for each in leaves_by_path(batch, "").values() if isinstance(each, Tensor)]


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _is_pinned(tensor: Tensor) -> bool:
    return _is_dense(tensor) and tensor.is_pinned()


def _is_empty(batch: Any) -> bool:
    """An object whose rows cannot be counted is not."""
    fields = [each for each in fields_of(batch) if has_rows(each)]
    if tensors := [each for each in fields if isinstance(each, Tensor) and not each.is_nested]:
        return not len(tensors[0])
    return batch is None or (bool(fields) and not any(isinstance(f, Tensor) or len(f) for f in fields))


# --- Comparing what every rank holds whole ---


def _describe_whole(value: Any) -> str:
    """Of an unknown object only the type counts."""
    if isinstance(value, Tensor) and not value.is_nested:
        is_dense = value.layout is torch.strided
        parts = [value] if is_dense else [(coo := value.to_sparse().coalesce()).indices(), coo.values()]
        return f"{describe(value.dtype, value.shape)} with checksum {' '.join(map(checksum, parts))}"
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, bytes) or hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        data = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes()
        return f"a {type(value).__name__} with checksum {hashlib.blake2b(data, digest_size=8).hexdigest()}"
    return f"a {type(value).__name__}"


def _digest(batch: Any) -> str:
    facts = [(path, _describe_whole(each)) for path, each in leaves_by_path(batch, "batch").items()]
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


# --- Taking a global batch apart ---


def local_rows(value: Any, group: BatchGroup) -> Any:
    """This rank's rows of each global tensor, and of each list that is as long as the first."""
    specs: dict[int, ShardSpec] = {}
    for tensor in (each for each in global_tensors(value) if each.ndim):
        specs.setdefault(
            len(tensor), row_spec(tensor) or ShardSpec.balanced(len(tensor), group.comm.world_size)
        )
    first = next(iter(specs.values()), None)

    def own(field: Any) -> Any:
        if isinstance(field, Tensor):
            spec = specs[len(field)] if isinstance(field, BatchTensor) and field.ndim else None
            return to_local(field, spec, group).clone()
        if not has_rows(field) and global_tensors(field):  # A plain object.
            return map_with_path(lambda _, each: own(each), field, "")
        is_rows = first and has_rows(field) and len(field) == first.length
        return cut_rows(field, first.ranges[group.comm.rank]) if first and is_rows else field

    return map_fields(own, value)
