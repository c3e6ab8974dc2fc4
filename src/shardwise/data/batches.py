"""`run.batches`: gives each rank its share of every global batch, and keeps the ranks on the same step."""

import collections
import copy
import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from shardwise._utils.arguments import check_callable, check_choice, integer
from shardwise._utils.host import usable_cores
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.communicator import Communicator, PerRank
from shardwise.comm.world import current_world, has_joined
from shardwise.data import reader
from shardwise.data.agreement import (
    Lookahead,
    agree_on_lost_steps,
    agree_on_one_stream,
    agree_on_own_streams,
    compare_ranks,
    from_schema,
    lookahead_of,
)
from shardwise.data.collate import Collate, Collator
from shardwise.data.rows import BatchSplit, emptied
from shardwise.data.sampler import ShardSampler
from shardwise.data.share import Assembler, Collation, Share
from shardwise.data.sources import (
    IndexedSource,
    LoadedStep,
    Position,
    StreamSource,
)
from shardwise.data.workers import GlobalSeeding, Workers, user_code_lock
from shardwise.errors import DataError, ShardwiseWarning, UsageError
from shardwise.layout import ShardSpec

_WINDOW = 8
"""Where only reading shows how many steps there are, the ranks agree on this many at a time."""
_MOST_LOST_STEPS = 1000
UNKNOWN_LENGTH = "These batches come from a stream of unknown length. Count them as they come."


class NoLength(UsageError, TypeError):
    """`list` and progress bars ask for a length, and do without on a TypeError."""


class Batches(ABC):
    """What `run.batches` returns. One `for` is one epoch."""

    _epoch = _step = 0
    _position: Position

    @property
    def epoch(self) -> int:
        """Setting it moves to the start of that epoch."""
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._move_to(integer("epoch", epoch, 0))

    @property
    def skipped(self) -> int:
        """How many samples this rank has skipped. No two ranks count the same one."""
        return 0

    @abstractmethod
    def __len__(self) -> int:
        """The steps of a whole epoch."""

    def __bool__(self) -> bool:
        return True

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abstractmethod
    def whole_epoch(self) -> Iterator[Any]:
        """Every batch of the current epoch, without moving the position.

        Afterwards a rank has its own generators again, from which the script may draw that rank's data.
        """

    def state_dict(self) -> dict[str, Any]:
        """The position, as JSON. Unless sharded, it is equal on all ranks and resumes on any number."""
        within = {"order": self._order(), "place": copy.deepcopy(self._position)} if self._step else {}
        return {"epoch": self._epoch, "step": self._step, **within}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Between epochs any batches may take over. Within one, they must come in the same order."""
        if not isinstance(state, Mapping) or not {"epoch", "step"} <= state.keys():
            raise UsageError("This is no position of run.batches. Pass what its state_dict() returned.")
        for name, now in self._order().items() if state["step"] else ():
            if (then := state.get("order", {}).get(name)) != now:
                raise UsageError(
                    f"The position was saved in mid-epoch with {name}={then}, and now {name}={now}, so "
                    "samples would be repeated or missed. Restore that, or leave the batches out of the load."
                )
        self._move_to(state["epoch"], state["step"], copy.deepcopy(state.get("place")))

    @abstractmethod
    def _order(self) -> dict[str, Any]:
        """All that decides which samples lie before a position."""

    def _move_to(self, epoch: int, step: int = 0, position: Position | None = None) -> None:
        self._epoch, self._step, self._position = epoch, step, position or {}


class DatasetBatches(Batches):
    """After a `break`, the next `for` goes on where that one stopped.

    Without an `assembler`, a batch is this rank's own rows, and `on_rows` is told how many samples those are.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None,
        *,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        collate_fn: Collate | None,
        sharded: bool,
        on_error: str,
        workers: int | None,
        comm: Communicator,
        device: torch.device,
        on_split: Callable[[BatchSplit], None],
        assembler: Assembler | None = None,
        on_rows: Callable[[Any, int | None], None] = lambda batch, samples: None,
        fetching: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        _check_dataset(dataset, sharded=sharded)
        if collate_fn is not None:
            check_callable("collate_fn=", collate_fn, "samples")
        check_choice("on_error", on_error, ("raise", "skip"))
        if batch_size is None and not reader.gives_batches(dataset):
            raise UsageError("run.batches needs a batch_size for a dataset. Pass one, or a DataLoader.")
        if batch_size is None:
            batch_size = (getattr(dataset.batch_sampler, "batch_size", None) or 1) * comm.world_size
        batch_size, seed = integer("batch_size", batch_size), integer("seed", seed, None)
        workers = None if workers is None else integer("workers", workers, 0)
        self._gives_batches, self._is_stream = reader.gives_batches(dataset), not reader.is_indexed(dataset)
        if sharded and batch_size < comm.world_size and not self._gives_batches:
            raise UsageError(
                f"With sharded=True every rank needs a sample of each batch, so batch_size={batch_size} is "
                f"too small. Use {comm.world_size} or more."
            )
        self._collator = Collator(
            batch_size=ShardSpec.balanced(batch_size, comm.world_size).sizes[comm.rank]
            if sharded
            else batch_size,
            drop_last=drop_last,
            world_size=1 if sharded else comm.world_size,
            rank=0 if sharded else comm.rank,
            collate_fn=collate_fn,
            is_global=assembler is not None,
            is_sharded=sharded and comm.world_size > 1,
            lock=user_code_lock if workers is None else nullcontext(),
            device=device,
        )
        self._source = (StreamSource if self._is_stream else IndexedSource)(
            dataset,
            self._collator,
            _workers_for(dataset, workers, self._collator, comm),
            key=(seed, comm.rank if sharded else 0),
            shuffle_seed=seed if shuffle else None,
            skips=on_error == "skip",
        )
        self._comm, self._on_split, self._fetching = comm, on_split, fetching
        self._assembler, self._on_rows, self._seed = assembler, on_rows, seed
        self._is_sharded = sharded and comm.world_size > 1
        self._settings = {
            "sharded": self._is_sharded,
            "batch_size": batch_size,
            "shuffle": bool(shuffle),
            "seed": seed,
            "drop_last": bool(drop_last),
            "on_error": on_error,
        }
        self._window = _WINDOW if self._source.count({}) is None and comm.world_size > 1 else 1
        self._skips = _Skips()
        self._lengths: list[int | None] | None = None
        self._buffer: _StepBuffer | None = None
        self._empty_batch: Any = Share(0, samples=[]) if assembler else None
        self._position = {}
        if self._own_length() == 0 and not self._is_sharded:
            raise UsageError(
                f"A dataset of {self._source.size} samples gives no batch of {batch_size}"
                f"{' with drop_last=True' if drop_last else ''}. Use more data or a smaller batch_size."
            )

    @property
    def skipped(self) -> int:
        return PerRank(self._skips.count)

    def __len__(self) -> int:
        lengths = self._check_same_data() if self._is_sharded else [self._own_length()]
        if None in lengths:
            raise NoLength(UNKNOWN_LENGTH)
        return max(length or 0 for length in lengths)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch
        while self._epoch == epoch:
            with self._fetching():
                number, position = self._step, self._position
                try:
                    # This comes first, or the threads would take it for a draw. Sharded data stays
                    # different on each rank, since it is read under generators that are seeded by the rank.
                    if self._assembler:
                        self._assembler.agree_on_generators()
                    step = self._advance()
                    batch = None if step is None else self._deliver(step, epoch, number)
                except BaseException:
                    self._move_to(epoch, number, position)  # Another `for` tries the same step again.
                    raise
            if batch is not None:
                yield batch

    def whole_epoch(self) -> Iterator[Any]:
        if self._assembler:
            return self._global_epoch(self._assembler, self._epoch)
        return (self._deliver(step, self._epoch, 0) for step in self._all_steps(self._epoch))

    def _global_epoch(self, assembler: Assembler, epoch: int) -> Iterator[Any]:
        take_back = assembler.agree_on_generators()
        try:
            steps = self._all_steps(epoch)
            if self._is_sharded:
                steps = itertools.chain(steps, itertools.repeat(LoadedStep(self._empty_batch, 0, {})))
            for number, step in enumerate(steps):
                if (batch := self._deliver(step, epoch, number)) is None:
                    return
                yield batch
        finally:
            take_back()

    def _all_steps(self, epoch: int) -> Iterator[LoadedStep]:
        self._check_same_data()
        if self._is_stream:
            self._drop_buffer()  # Two passes through one stream would disturb each other.
        buffer = _StepBuffer(self._source.steps(epoch, {}, 1), self._skips)
        if self._is_stream and self._collator.world_size > 1:
            agree_on_one_stream(self._comm, lookahead_of(buffer.peek(_WINDOW), _WINDOW), 0)
        return iter(buffer.take, None)

    def _deliver(self, step: LoadedStep, epoch: int, number: int) -> Any:
        """The batch on the device, or None if no rank has a sample."""
        collator = self._collator
        if self._assembler is None:
            batch = collator.to_device(step.batch)
            self._on_rows(batch, self._own_samples(step))
            return batch

        def collate(samples: list[Any]) -> Any:
            start = number if self._is_sharded else step.batch.start
            seeding = GlobalSeeding(((self._seed, 0), epoch))
            return collator.collate(samples, seeding, start, self._source.finish)

        is_default = collator.collate_fn is None and not self._gives_batches
        collation = Collation(None if self._gives_batches else collate, is_default, collator.unsendable)
        return self._assembler.assemble(step.batch, collation)

    def _own_samples(self, step: LoadedStep) -> int | None:
        return None if self._gives_batches else len(self._collator.own(step.samples))

    def _order(self) -> dict[str, Any]:
        order = {name: self._settings[name] for name in ("sharded", "batch_size", "shuffle")}
        if self._is_sharded:
            order |= {"world_size": self._comm.world_size, "rank": self._comm.rank}
        seed = self._settings["seed"] if self._settings["shuffle"] or self._is_stream else None
        return order | {"stream": self._is_stream, "size": self._source.size, "seed": seed}

    def _own_length(self) -> int | None:
        size = self._source.size
        return size if size is None or self._gives_batches else self._collator.count_steps(size)

    def _check_same_data(self) -> list[int | None]:
        """Compares the ranks' data, once. Returns the length of each one's epoch."""
        if self._comm.world_size == 1:
            return [self._own_length()]
        if self._lengths is None:
            facts, probes = self._settings | {"epoch": self._epoch, "step": self._step}, {}
            if not self._is_sharded:
                facts["size"], probes = self._source.size, self._source.probes(self._epoch, self._position)
            self._lengths = compare_ranks(self._comm, facts, self._own_length(), probes)
        return self._lengths

    def _advance(self) -> LoadedStep | None:
        """Moves on by a step, and returns it, or None if the epoch turns out to be over."""
        if self._buffer is None:
            self._check_same_data()
            steps = self._source.steps(self._epoch, self._position, self._window)
            self._buffer = _StepBuffer(steps, self._skips)
            self._plan(self._buffer, self._position, self._step)
        if not self._steps_left:
            if not self._step:
                raise DataError(
                    f"Epoch {self._epoch} has no batch: the dataset is empty or used up, its samples cannot "
                    "be read, or drop_last=True leaves none."
                )
            self._move_to(self._epoch + 1)
            return None

        step = self._buffer.take() or LoadedStep(self._empty_batch, 0, self._position)
        if self._assembler is None:
            self._on_split(BatchSplit(self._is_uneven(step), self._own_samples(step)))
        self._steps_left -= 1
        if not (self._steps_left or self._reaches_end):
            self._plan(self._buffer, step.after, self._step + 1)
        if not self._steps_left:
            self._move_to(self._epoch + 1)
            return step
        self._step, self._position = self._step + 1, step.after
        if self._is_stream:  # On resuming, the next samples show whether the stream is back at its place.
            upcoming = [each.fingerprint for each in self._buffer.peek(1) if isinstance(each, LoadedStep)]
            self._position = step.after | {"next": upcoming[0] if upcoming else None}
        return step

    def _plan(self, buffer: "_StepBuffer", position: Position, step: int) -> None:
        """Finds how many more steps all ranks are sure to take."""
        upcoming = buffer.peek(self._window)
        lookahead = lookahead_of(upcoming, self._window)
        if (known := self._source.count(position)) is not None:
            lookahead = Lookahead(known, True, [], lookahead.schema)
        if self._is_sharded:
            lookahead = agree_on_own_streams(self._comm, lookahead, step)
            if self._assembler is None and upcoming and isinstance(upcoming[0], LoadedStep):
                self._empty_batch = emptied(upcoming[0].batch)
            elif self._empty_batch is None:
                self._empty_batch = from_schema(lookahead.schema)
        elif self._window > 1 and self._is_stream:
            lookahead = agree_on_one_stream(self._comm, lookahead, step)
            for each, fingerprint in zip(upcoming, lookahead.fingerprints, strict=False):
                if isinstance(each, LoadedStep):
                    each.fingerprint = fingerprint  # So that the position is equal on all ranks.
        elif self._window > 1:
            lookahead = agree_on_lost_steps(self._comm, lookahead, upcoming)
        self._steps_left, self._reaches_end = lookahead.steps, lookahead.reaches_end

    def _is_uneven(self, step: LoadedStep) -> bool:
        if self._is_sharded:
            return bool(step.samples * self._comm.world_size != self._settings["batch_size"])
        return step.samples % self._comm.world_size != 0

    def _move_to(self, epoch: int, step: int = 0, position: Position | None = None) -> None:
        self._drop_buffer()
        super()._move_to(epoch, step, position)

    def _drop_buffer(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer:
            buffer.close()


class _Skips:
    """Separate from `Batches`, so that the buffer does not refer back to it and keep its threads alive."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, error: DataError) -> None:
        self.count += 1
        if self.count == 1:
            message = f"A sample is skipped, and any more are counted in batches.skipped. {error}"
            warnings.warn(message, ShardwiseWarning, stacklevel=2)


class _StepBuffer:
    """An epoch's steps, with a view of those to come. An error waits until its step is taken."""

    def __init__(self, steps: Generator[LoadedStep, None, None], skips: _Skips) -> None:
        self._steps, self._skips = steps, skips
        self._ready: collections.deque[LoadedStep | Exception] = collections.deque()

    def peek(self, limit: int) -> list[LoadedStep | Exception]:
        """The next `limit` steps, or as many as are left."""
        try:
            while len(self._ready) < limit and (step := self._pull()):
                self._ready.append(step)
        except Exception as error:
            self._ready.append(error)
        return list(self._ready)[:limit]

    def take(self) -> LoadedStep | None:
        step = self._ready.popleft() if self._ready else self._pull()
        if isinstance(step, Exception):
            raise step
        return step

    def close(self) -> None:
        self._steps.close()

    def _pull(self) -> LoadedStep | None:
        for lost, step in enumerate(self._steps, start=1):
            for error in step.skipped:
                self._skips.add(error)
            if step.batch is not None:
                return step
            if lost == _MOST_LOST_STEPS:
                raise DataError(
                    f"{lost:,} batches in a row had no sample that could be read. Check the data."
                )
        return None


# --- Choosing how a dataset is read ---

_MOST_THREADS = 16


def _check_dataset(dataset: Any, *, sharded: bool) -> None:
    if isinstance(dataset, type):
        raise UsageError(f"run.batches needs a dataset, not its class. Pass {dataset.__name__}(...).")
    name = type(dataset).__name__
    has_names = isinstance(dataset, Mapping) and 0 not in dataset
    has_samples = reader.is_indexed(dataset) or isinstance(dataset, Iterable)
    if has_names or isinstance(dataset, str | bytes | set) or not has_samples:
        hint = " Choose one of its entries, such as a split." if has_names else ""
        raise UsageError(
            f"run.batches needs a dataset with a length and an index, or a stream, not a {name}.{hint}"
        )
    if not sharded:
        check_unsharded(dataset)


def check_unsharded(dataset: Any) -> None:
    if sharder := _sharder(dataset):
        raise UsageError(
            f"This {type(dataset).__name__} is already split between the ranks by {sharder}, and splitting "
            "it again would lose samples. Pass the whole dataset, or sharded=True."
        )


def _sharder(dataset: Any) -> str | None:
    for each in (dataset, *reader.samplers_of(dataset)):
        if isinstance(each, DistributedSampler | ShardSampler):
            return f"a {type(each).__name__}"
    return "split_dataset_by_node" if getattr(dataset, "_distributed", None) else None


def _workers_for(dataset: Any, threads: int | None, collator: Collator, comm: Communicator) -> Workers:
    """`threads` is the user's `workers=`."""
    asked_for, is_indexed = threads is not None, reader.is_indexed(dataset)
    watches = collator.collate_fn is not None or reader.runs_users_code(dataset)
    if threads is None:
        # Ranks that are threads share the global generators, so none could tell who has drawn.
        shares_process = comm.world_size > 1 and comm.backend == "threads"
        threads = 0 if watches and shares_process else _default_threads(dataset, collator)
    threads = threads if is_indexed else min(threads, 1)
    own = reader.own_generators(dataset)
    return Workers(threads, collator.device, own, asked_for=asked_for, watches=watches, can_repeat=is_indexed)


def _default_threads(dataset: Any, collator: Collator) -> int:
    if reader.gives_batches(dataset):
        return 0  # A DataLoader has its own workers, and should fork them from the script's thread.
    if reader.is_in_memory(dataset) and collator.collate_fn is None and collator.device.type == "cpu":
        return 0  # Handing a batch over would take longer than making it.
    if not reader.decodes_in_parallel(dataset):
        return 1
    # This rank's share of the host's cores. torch's own count will not do alone: torchrun sets it to 1.
    local_ranks = current_world(DEFAULT_TIMEOUT).local_size if has_joined() else 1
    return min(_MOST_THREADS, max(torch.get_num_threads(), usable_cores() // local_ranks))
