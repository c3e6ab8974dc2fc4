"""Batches of an iterable dataset. Each rank reads all of it, and keeps its own rows."""

import copy
import functools
import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sized
from typing import Any

from torch.utils.data import IterableDataset

from shardwise.data.loader import kinds
from shardwise.data.loader.assembly import Assembly
from shardwise.data.loader.seeding import Seeding
from shardwise.data.loader.source import (
    Fingerprint,
    LoadedStep,
    Position,
    blame,
    fingerprint_of,
    fingerprints_match,
)
from shardwise.data.loader.workers import Workers
from shardwise.errors import DataError, ShardwiseWarning, UsageError

_END = object()
_MOST_ERRORS_IN_A_ROW = 1000


class StreamSource:
    def __init__(
        self, dataset: Any, assembly: Assembly, workers: Workers, *, key: object, skips: bool
    ) -> None:
        self._dataset, self._assembly, self._workers = dataset, assembly, workers
        self._key, self._skips = key, skips
        self._gives_batches = kinds.gives_batches(dataset)
        self.size = _length(dataset)
        self._has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._origin = self._state()
        self._needs_rewinding = self._was_opened = False
        self._reading = threading.Lock()  # A pass that was given up may still have a task running.

    def steps(self, epoch: int, position: Position, ahead: int) -> Generator[LoadedStep, None, None]:
        if "state" in position:
            steps = self._pass(epoch, position, ahead, restores=True)
            first = next(steps)
            if fingerprints_match(first.fingerprint, position["next"]):
                yield first
                yield from steps
                return
            steps.close()
            warnings.warn(
                f"The state of the {type(self._dataset).__name__} does not bring back the samples that were "
                "next, as when it leaves out a shuffle buffer. The epoch is read again up to the position.",
                ShardwiseWarning,
                stacklevel=2,
            )
        steps = self._pass(epoch, position, ahead, restores=False)
        first = next(steps)
        if position.get("next") and not fingerprints_match(first.fingerprint, position["next"]):
            steps.close()
            raise DataError(
                f"Read again up to the position, the {type(self._dataset).__name__} gives other samples than "
                "before, so some would be repeated or missed. Resume with the same data, and draw its random "
                "numbers from the global generators, or seed its own in a set_epoch method. To begin this "
                f"epoch again instead, set batches.epoch = {epoch} after loading."
            )
        yield first
        yield from steps

    def count(self, position: Position) -> None:
        """A stream's `len` is often an estimate, so it is not trusted to keep the ranks in step."""

    def probes(self, epoch: int, position: Position) -> dict[int, Callable[[], Fingerprint | None]]:
        return {}  # The steps carry fingerprints.

    def _pass(
        self, epoch: int, position: Position, ahead: int, *, restores: bool
    ) -> Generator[LoadedStep, None, None]:
        cursor = _Cursor(self._dataset, self._skips)
        start = functools.partial(self._start, cursor, epoch, position, restores)
        tasks = itertools.chain([start], itertools.repeat(functools.partial(self._load, cursor)))
        results = self._workers.run(tasks, (self._key, epoch), ahead)
        try:
            for step in results:
                yield step
                if step.batch is None:
                    break
        finally:
            cursor.is_finished = True
            results.close()

    def _start(
        self, cursor: "_Cursor", epoch: int, position: Position, restores: bool, seeding: Seeding
    ) -> LoadedStep:
        dataset, taken = self._dataset, position.get("samples", 0)
        is_one_shot = isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset)
        if self._was_opened and is_one_shot and not self._has_state:
            raise UsageError(
                f"A {type(dataset).__name__} can be read only once. For more epochs, pass an object whose "
                "__iter__ starts afresh, such as an IterableDataset."
            )
        with self._reading, seeding:
            if restores or self._needs_rewinding:
                dataset.load_state_dict(copy.deepcopy(position["state"] if restores else self._origin))
            self._was_opened, self._needs_rewinding = True, self._has_state
            for each in (dataset, *kinds.samplers_of(dataset)):
                if hasattr(each, "set_epoch"):
                    each.set_epoch(epoch)
            cursor.open(seeding, taken if restores else 0)
            while cursor.taken < taken:
                if cursor.next(seeding) is _END and cursor.taken < taken:
                    raise UsageError(
                        f"The position is {taken:,} samples into the epoch, but the stream ends after "
                        f"{cursor.taken:,}. Resume with the same data, or leave the batches out of the load."
                    )
            cursor.skipped.clear()
        return self._load(cursor, seeding)

    def _load(self, cursor: "_Cursor", seeding: Seeding) -> LoadedStep:
        """The next step. One without a batch ends the pass."""
        assembly, at = self._assembly, cursor.taken
        wanted = 1 if self._gives_batches else assembly.batch_size
        with self._reading:
            with seeding:
                samples: list[Any] = []
                while len(samples) < wanted and (sample := cursor.next(seeding)) is not _END:
                    samples.append(sample)
            # Every rank meets the same errors, and the first counts them.
            skipped, cursor.skipped = cursor.skipped if assembly.part == 0 else [], []
            if not samples or (assembly.drop_last and len(samples) < wanted):
                if cursor.ran_out:  # A stream that was read from end to end starts afresh by itself.
                    self._needs_rewinding, cursor.ran_out = self._has_state and cursor.was_restored, False
                return LoadedStep(None, 0, {}, skipped)
            after = {"samples": cursor.taken} | ({"state": self._state()} if self._has_state else {})
        fingerprint = fingerprint_of(samples[:1] + samples[1:][-1:])
        if self._gives_batches:
            return LoadedStep(assembly.stage(samples[0]), assembly.batch_size, after, skipped, fingerprint)
        rows = assembly.wanted(len(samples))
        batch = assembly.assemble(
            samples[rows] or samples[:1], seeding, at + rows.start, empty=not samples[rows]
        )
        return LoadedStep(batch, len(samples), after, skipped, fingerprint)

    def _state(self) -> Any:
        return copy.deepcopy(self._dataset.state_dict()) if self._has_state else None


class _Cursor:
    """One pass through the dataset. Each sample is seeded by its number."""

    def __init__(self, dataset: Any, skips: bool) -> None:
        self._dataset, self._skips = dataset, skips
        self.taken = 0
        self.skipped: list[DataError] = []
        self.is_finished = self.ran_out = self.was_restored = False

    def open(self, seeding: Seeding, taken: int) -> None:
        self._samples = seeding.call("start", iter, self._dataset)
        self.taken, self.was_restored = taken, taken > 0

    def next(self, seeding: Seeding) -> Any:
        for attempt in itertools.count(1):
            if self.is_finished:
                break
            try:
                sample = seeding.call(self.taken, next, self._samples, _END)
            except Exception as error:
                self.is_finished = True
                blamed = blame(error, self.taken, self._dataset)
                if self._skips and inspect.isgenerator(self._samples):
                    blamed.add_note("A generator cannot go on after an error, so catch it inside __iter__.")
                elif self._skips and attempt < _MOST_ERRORS_IN_A_ROW:
                    self.is_finished = False
                if self.is_finished:
                    raise blamed from blamed.__cause__
                self.skipped.append(blamed)
                self.taken += 1
                continue
            if sample is not _END:
                self.taken += 1
                return sample
            self.is_finished = self.ran_out = True
        return _END


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except TypeError:  # As from a DataLoader of a stream.
        return None
