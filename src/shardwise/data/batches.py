"""Gives each rank its share of every global batch."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shardwise._utils.arguments import check_callable, check_choice, integer
from shardwise.data.job import decoding_threads
from shardwise.data.loader import agreement, kinds
from shardwise.data.loader.agreement import Exchanger, Lookahead
from shardwise.data.loader.assembly import Assembly
from shardwise.data.loader.indexed import IndexedSource
from shardwise.data.loader.source import BatchSource, LoadedStep, Position, StepBuffer
from shardwise.data.loader.stream import StreamSource
from shardwise.data.loader.workers import Workers
from shardwise.data.reader import Collate
from shardwise.data.rows import BatchSplit, emptied, split_rows
from shardwise.errors import DataError, ShardwiseWarning, UsageError

# --- Choosing how a dataset is read ---


def open_source(
    dataset: Any,
    assembly: Assembly,
    threads: int | None,
    key: object,
    shuffle_seed: int | None,
    *,
    skips: bool,
    shares_process: bool,
) -> BatchSource:
    asked_for, has_collate_fn = threads is not None, assembly.collate_fn is not None
    is_indexed, watches = kinds.is_indexed(dataset), has_collate_fn or kinds.runs_users_code(dataset)
    if threads is None:
        # Ranks that are threads share the global generators, so none could tell who has drawn.
        threads = (
            0 if watches and shares_process else _default_threads(dataset, has_collate_fn, assembly.device)
        )
    workers = Workers(
        threads if is_indexed else min(threads, 1),
        assembly.device,
        asked_for=asked_for,
        watches=watches,
        can_repeat=is_indexed,
    )
    if is_indexed:
        return IndexedSource(dataset, assembly, workers, key=key, shuffle_seed=shuffle_seed, skips=skips)
    if shuffle_seed is not None:
        raise UsageError(
            f"shuffle=True needs a length and an index, and a {type(dataset).__name__} is a stream. Let it "
            "shuffle itself, as with dataset.shuffle(seed=0) from Hugging Face, and leave shuffle out."
        )
    return StreamSource(dataset, assembly, workers, key=key, skips=skips)


def _default_threads(dataset: Any, has_collate_fn: bool, device: torch.device) -> int:
    if kinds.gives_batches(dataset):
        return 0  # A DataLoader has its own workers, and should fork them from the script's thread.
    if kinds.is_in_memory(dataset) and not has_collate_fn and device.type == "cpu":
        return 0  # Handing a batch over would take longer than making it.
    return decoding_threads() if kinds.decodes_in_parallel(dataset) else 1


# --- Batches ---

_WINDOW = 8
"""Where only reading shows how many steps there are, the ranks agree on this many at a time."""


class _NoLength(UsageError, TypeError):
    """`list` and progress bars ask for a length, and do without on a TypeError."""


class Batches:
    """One `for` is one epoch. After a `break`, the next `for` goes on where that one stopped."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        collate_fn: Collate | None,
        sharded: bool,
        on_error: str,
        workers: int | None,
        comm: Exchanger,
        device: torch.device,
        on_split: Callable[[BatchSplit], None],
        collate_whole: bool = False,
        fetching: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        kinds.check_dataset(dataset, sharded=sharded)
        if collate_fn is not None:
            check_callable("collate_fn=", collate_fn, "samples")
        check_choice("on_error", on_error, ("raise", "skip"))
        batch_size, seed = integer("batch_size", batch_size), integer("seed", seed, None)
        workers = None if workers is None else integer("workers", workers, 0)
        self._gives_batches, self._is_stream = kinds.gives_batches(dataset), not kinds.is_indexed(dataset)
        if sharded and batch_size < comm.world_size and not self._gives_batches:
            raise UsageError(
                f"With sharded=True every rank needs a row of each batch, so batch_size={batch_size} is too "
                f"small. Use {comm.world_size} or more."
            )
        self._assembly = Assembly(
            batch_size=len(split_rows(batch_size, comm.world_size, comm.rank)) if sharded else batch_size,
            drop_last=drop_last,
            parts=1 if sharded else comm.world_size,
            part=0 if sharded else comm.rank,
            collate_fn=collate_fn,
            collate_whole=collate_whole and not sharded,
            locks_user_code=workers is None,
            device=device,
        )
        key, shuffle_seed = (seed, comm.rank if sharded else 0), seed if shuffle else None
        self._source = open_source(
            dataset,
            self._assembly,
            workers,
            key,
            shuffle_seed,
            skips=on_error == "skip",
            shares_process=comm.world_size > 1 and comm.backend == "threads",
        )
        self._comm, self._on_split, self._fetching = comm, on_split, fetching
        self._is_sharded = sharded and comm.world_size > 1
        self._settings = {
            "sharded": self._is_sharded,
            "batch_size": batch_size,
            "shuffle": bool(shuffle),
            "seed": seed,
            "drop_last": bool(drop_last),
            "on_error": on_error,
        }
        self._skips = _Skips()
        self._lengths: list[int | None] | None = None
        self._buffer: StepBuffer | None = None
        self._blank: Any = None
        self._epoch = self._step = 0
        self._position: Position = {}
        if self._own_length() == 0 and not self._is_sharded:
            raise UsageError(
                f"A dataset of {self._source.size} samples gives no batch of {batch_size}"
                f"{' with drop_last=True' if drop_last else ''}. Use more data or a smaller batch_size."
            )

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
        return self._skips.count

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        lengths = self._check_same_data() if self._is_sharded else [self._own_length()]
        if None in lengths:
            raise _NoLength("These batches come from a stream of unknown length. Count them as they come.")
        return max(length or 0 for length in lengths)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch
        while self._epoch == epoch:
            with self._fetching():
                try:
                    batch = self._advance()
                except BaseException:
                    self._drop_buffer()  # Another `for` tries the same step again.
                    raise
                if batch is None:
                    continue
                batch = self._assembly.deliver(batch)
            yield batch

    def whole_epoch(self) -> Iterator[Any]:
        """Every batch of the current epoch, without moving the position. If sharded, only our own."""
        self._check_same_data()
        if self._is_stream:
            self._drop_buffer()  # Two passes through one stream would disturb each other.
        buffer = StepBuffer(self._source.steps(self._epoch, {}, 1), self._skips.add)
        if self._is_stream and self._assembly.parts > 1:
            agreement.agree_on_one_stream(
                self._comm, agreement.lookahead_of(buffer.peek(_WINDOW), _WINDOW), 0
            )
        return (self._assembly.deliver(step.batch) for step in iter(buffer.take, None))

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

    def _order(self) -> dict[str, Any]:
        """All that decides which samples lie before a position."""
        order = {name: self._settings[name] for name in ("sharded", "batch_size", "shuffle")}
        if self._is_sharded:
            order |= {"world_size": self._comm.world_size, "rank": self._comm.rank}
        seed = self._settings["seed"] if self._settings["shuffle"] or self._is_stream else None
        return order | {"stream": self._is_stream, "size": self._source.size, "seed": seed}

    def _own_length(self) -> int | None:
        size = self._source.size
        return size if size is None or self._gives_batches else self._assembly.steps(size)

    def _check_same_data(self) -> list[int | None]:
        """Compares the ranks' data, once. Returns the length of each one's epoch."""
        if self._comm.world_size == 1:
            return [self._own_length()]
        if self._lengths is None:
            facts, probes = self._settings | {"epoch": self._epoch, "step": self._step}, {}
            if not self._is_sharded:
                facts["size"], probes = self._source.size, self._source.probes(self._epoch, self._position)
            self._lengths = agreement.check_same_data(self._comm, facts, self._own_length(), probes)
        return self._lengths

    def _advance(self) -> Any:
        """Moves on by a step, and returns its batch, or None if the epoch turns out to be over."""
        if self._buffer is None:
            self._check_same_data()
            ahead = _WINDOW if self._agrees_per_window() else 1
            self._buffer = StepBuffer(self._source.steps(self._epoch, self._position, ahead), self._skips.add)
            self._plan(self._buffer, self._position, self._step)
        if not self._steps_left:
            if not self._step:
                raise DataError(
                    f"Epoch {self._epoch} has no batch: the dataset is empty or used up, its samples cannot "
                    "be read, or drop_last=True leaves none."
                )
            self._move_to(self._epoch + 1)
            return None

        step = self._buffer.take() or LoadedStep(self._blank, 0, self._position)
        samples = None if self._gives_batches else len(range(step.rows)[self._assembly.own(step.rows)])
        self._on_split(BatchSplit(self._is_uneven(step), samples))
        self._steps_left -= 1
        if not (self._steps_left or self._reaches_end):
            self._plan(self._buffer, step.after, self._step + 1)
        if not self._steps_left:
            self._move_to(self._epoch + 1)
            return step.batch
        self._step, self._position = self._step + 1, step.after
        if self._is_stream:  # On resuming, the next samples show whether the stream is back at its place.
            upcoming = [each.fingerprint for each in self._buffer.peek(1) if isinstance(each, LoadedStep)]
            self._position = step.after | {"next": upcoming[0] if upcoming else None}
        return step.batch

    def _agrees_per_window(self) -> bool:
        return self._source.count({}) is None and self._comm.world_size > 1

    def _plan(self, buffer: StepBuffer, position: Position, step: int) -> None:
        """Finds how many more steps all ranks are sure to take."""
        limit, known = _WINDOW if self._agrees_per_window() else 1, self._source.count(position)
        upcoming = buffer.peek(limit)
        lookahead = agreement.lookahead_of(upcoming, limit)
        if known is not None:
            lookahead = Lookahead(known, True, [], lookahead.form)
        if self._is_sharded:
            lookahead = agreement.agree_on_own_streams(self._comm, lookahead, step)
            if upcoming and isinstance(upcoming[0], LoadedStep):
                self._blank = emptied(upcoming[0].batch)
            elif self._blank is None:
                self._blank = agreement.empty_batch(lookahead.form)
        elif self._agrees_per_window() and self._is_stream:
            lookahead = agreement.agree_on_one_stream(self._comm, lookahead, step)
            for each, fingerprint in zip(upcoming, lookahead.fingerprints, strict=False):
                if isinstance(each, LoadedStep):
                    each.fingerprint = fingerprint  # So that the position is equal on all ranks.
        elif self._agrees_per_window():
            lookahead = agreement.agree_on_lost_steps(self._comm, upcoming, limit)
        self._steps_left, self._reaches_end = lookahead.steps, lookahead.reaches_end

    def _is_uneven(self, step: LoadedStep) -> bool:
        if self._is_sharded:
            return bool(step.rows * self._comm.world_size != self._settings["batch_size"])
        return step.rows % self._comm.world_size != 0

    def _move_to(self, epoch: int, step: int = 0, position: Position | None = None) -> None:
        self._drop_buffer()
        self._epoch, self._step, self._position = epoch, step, position or {}

    def _drop_buffer(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer:
            buffer.close()


class _Skips:
    def __init__(self) -> None:
        self.count = 0

    def add(self, error: DataError) -> None:
        self.count += 1
        if self.count == 1:
            message = f"A sample is skipped, and any more are counted in batches.skipped. {error}"
            warnings.warn(message, ShardwiseWarning, stacklevel=2)
