"""Makes a batch of `run.batches` from what each rank has read.

The first of these that applies is used, and every rank finds the same one:

1. Rows from the default `collate_fn` are joined where they are. Only lists travel.
2. The ranks trade their samples, and each collates all of them. See `cached_samples` for when that is wrong.
3. Each rank reads and collates all the samples.
4. Sharded data is collated on each rank, and joined as `run.join` does it.
"""

import itertools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tree import Path, leaves, leaves_by_path
from shardwise._utils import rng
from shardwise.comm.calls import describe
from shardwise.comm.communicator import compare
from shardwise.data.cached_samples import SampleWatch, is_kept
from shardwise.data.rows import Rows, fields_of, map_fields, mark_rows, to_device
from shardwise.data.share import Collation, Share
from shardwise.data.workers import user_code_lock
from shardwise.engine.batch_split import BatchSplitter
from shardwise.engine.batch_tensor import from_local, global_tensors
from shardwise.engine.gather import all_gather_objects
from shardwise.engine.rng import agree_on_generators
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.layout import ShardSpec

NOTHING_TO_SPLIT = "This batch has no tensor that can be split between the ranks"
_CALLER, _LABEL, _LIST = "run.batches", "run.batches()", "list"


class BatchAssembler:
    def __init__(self, splitter: BatchSplitter, device: torch.device) -> None:
        self._splitter, self._device, self._comm = splitter, device, splitter.group.comm
        self._has_warned = False
        self._harmless = weakref.WeakKeyDictionary[threading.Event, set[Path]]()
        """For each source, the places in a sample that its dataset has been seen to make anew."""

    def agree_on_generators(self) -> Callable[[], None]:
        self._splitter.group.wait_for_all()
        return agree_on_generators(self._comm, self._device, _LABEL)

    def assemble(self, share: Share, collation: Collation) -> Any:
        self._splitter.begin(_CALLER)
        batch, samples = self._assemble(share, collation)
        if batch is None:
            return None
        self._splitter.note_batch(batch, samples)
        if self._comm.world_size > 1 and not (self._has_warned or global_tensors(batch)):
            self._has_warned = True
            warnings.warn(
                f"{NOTHING_TO_SPLIT}, so every rank computes all of it. The result is right, but slow. Give "
                "the tensors that you make from it to run.split, or pass sw.distribute batch='local' for "
                "each rank's own samples.",
                ShardwiseWarning,
                stacklevel=1,
            )
        return batch

    def _assemble(self, share: Share, collation: Collation) -> tuple[Any, int | None]:
        """The batch, and its samples."""
        if share.whole is not None:
            return self._splitter.split_collated(share.whole, share.size), share.size
        if share.read_all and collation.unsendable.is_set():
            return self._assemble(share.read_all(), collation)
        if collation.is_default and (joined := self._join_rows(share)):
            return joined
        if collation.collate and not (collation.is_default and share.read_all):
            if (samples := self._trade(share, collation)) == []:
                return None, 0
            if samples and (whole := self._collate_copies(samples, share, collation)) is not None:
                return self._assemble(Share(len(samples), whole=whole), collation)
        if share.read_all:
            return self._assemble(share.read_all(), collation)
        rows = share.rows
        if rows is None and share.samples and collation.collate:
            rows = mark_rows(collation.collate(share.samples), len(share.samples))
        counts = self._comm.exchange(share.size, _LABEL)
        return self._splitter.join(rows, _CALLER), None if None in counts else sum(counts)

    def _join_rows(self, share: Share) -> tuple[Any, int] | None:
        """None if the ranks' rows do not simply follow one another."""
        rows, count, ranks = share.rows, share.size or 0, self._comm.world_size
        total = share.total  # With it, uneven shares have equal notes too, which then need not be gathered.
        notes = compare(
            self._comm, [total or count, _describe_rows(rows, count)] if count else [0, None], _LABEL
        )
        spec = (
            ShardSpec.balanced(total, ranks) if total else ShardSpec.of_counts([n for n, _ in notes], ranks)
        )
        if not spec.length:
            return None, 0
        kinds, *others = (theirs for size, theirs in notes if size)
        if kinds is None or any(theirs != kinds for theirs in others):
            return None
        parts = []
        if 0 in spec.distinct_sizes or any(kind == _LIST for _, kind in kinds):
            without_tensors = map_fields(lambda f: f[:0] if isinstance(f, Tensor) else f, rows)
            if (everyones := self._all_gather(without_tensors)) is None:
                return None
            parts = list(itertools.compress(everyones, spec.sizes))
        columns = zip(*map(fields_of, parts), strict=True)

        def join(field: Any) -> Any:
            column = next(columns, ())
            if not isinstance(field, Tensor):
                return to_device(type(field)(itertools.chain(*column)), self._device)
            own = field.to(self._device, non_blocking=field.is_cpu and self._device.type == "cuda")
            return from_local(own, spec, self._splitter.group)

        return map_fields(join, rows if count else parts[0]), spec.length

    def _trade(self, share: Share, collation: Collation) -> list[Any] | None:
        """All the ranks' samples, or None if they cannot be sent."""
        if collation.unsendable.is_set():
            return None
        # A subclass would arrive as a plain tensor.
        is_plain = all(type(each) is Tensor for each in leaves(share.samples) if isinstance(each, Tensor))
        everyones = self._all_gather(share.samples if is_plain else None)
        if everyones is None or any(theirs is None for theirs in everyones):
            collation.unsendable.set()
            return None
        if share.read_all is None:  # The samples of sharded data are this rank's alone.
            everyones[self._comm.rank] = share.samples
        return list(itertools.chain(*everyones))

    def _collate_copies(self, samples: list[Any], share: Share, collation: Collation) -> Any:
        """None if the `collate_fn` must be given the dataset's own samples, from now on."""
        assert collation.collate is not None
        if share.read_first is None:
            return collation.collate(samples)
        harmless = self._harmless.setdefault(collation.unsendable, set())
        watch = SampleWatch(samples, harmless)
        with user_code_lock:
            generators = rng.RngSnapshot(rng.host_generators())
            whole = collation.collate(samples)
            moved = generators.moved()
        if not (paths := watch.exposed(whole)):
            return whole
        is_exposed = bool(share.samples and is_kept(share.samples[0], share.read_first(), paths))
        if not any(compare(self._comm, is_exposed, _LABEL)):
            harmless |= paths
            return whole
        with user_code_lock:
            for generator in moved:
                rng.set_state(generator, generators.states[generator])
        collation.unsendable.set()
        return None

    def _all_gather(self, value: Any) -> list[Any] | None:
        """None on every rank, if any rank's value cannot be sent."""
        try:
            return all_gather_objects(self._comm, value, "samples", _LABEL, self._device)
        except UsageError:
            return None


def _describe_rows(rows: Any, count: int) -> list[list[str]] | None:
    """Each field's path and kind, or None unless all have an entry for each of `count` samples."""
    kinds = []
    for field in fields_of(rows):
        if type(field) is Tensor and field.layout is torch.strided and field.shape[:1] == (count,):
            kinds.append(describe(field.dtype, field.shape[1:]))
        elif isinstance(field, list | tuple) and len(field) == count and _has_entries(field):
            kinds.append(_LIST)
        else:
            return None
    paths = leaves_by_path(map_fields(lambda _: None, rows), "batch")
    return [[path, kind] for path, kind in zip(paths, kinds, strict=True)]


def _has_entries(field: list[Any] | tuple[Any, ...]) -> bool:
    """The default `collate_fn` transposes a sample's own list of strings, whose length says nothing."""
    return isinstance(field, Rows) or isinstance(field[0], str | bytes)
