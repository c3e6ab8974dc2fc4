"""Reads an epoch's batches from a dataset.

Each rank reads only its own samples of a dataset that has a length and an index. Of a stream, it reads
everything and keeps its own.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import math
import threading
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from shardwise.data import reader
from shardwise.data.collate import Collate, Collator
from shardwise.data.order_check import OrderCheck
from shardwise.data.sampler import shuffled
from shardwise.data.share import Share, reading_samples
from shardwise.data.workers import GlobalSeeding, Seeding, Workers, user_code_lock
from shardwise.errors import DataError, ShardwiseWarning, UsageError

# --- Fingerprints, by which two processes tell whether they have the same samples ---

Fingerprint = list[float]
"""A checksum of all that is exact, a weighted sum of the floats, and their magnitude.

Floats get a tolerance, since each rank may have computed them for itself, on other hardware.
"""

_TOLERANCE = 1e-4
_MOST_FLOATS, _MOST_VALUES = 1024, 1 << 16
_DEEPEST = 32


def fingerprint_of(samples: Any) -> Fingerprint:
    checksum, total, magnitude = 0, 0.0, 0.0
    for number, leaf in enumerate(_fingerprint_parts(samples, _DEEPEST)):
        if isinstance(leaf, bytes):
            checksum = zlib.crc32(leaf, checksum)
            continue
        # A long sum would hide differences in its tolerance.
        floats = leaf.reshape(-1)[:: leaf.size // _MOST_FLOATS + 1].astype(np.float64)
        floats = np.nan_to_num(floats, posinf=1.0, neginf=-1.0)
        total += float((floats * np.cos(np.arange(len(floats)) + number)).sum())
        magnitude += float(np.abs(floats).sum())
    return [checksum, total, magnitude]


def fingerprints_match(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    if first is None or second is None:
        return first is second
    return first[0] == second[0] and math.isclose(first[1], second[1], abs_tol=_TOLERANCE * first[2])


def are_same_samples(first: Any, second: Any) -> bool:
    return fingerprints_match(fingerprint_of(first), fingerprint_of(second))


def _fingerprint_parts(value: Any, depth: int) -> Iterator[Any]:
    """Arrays of floats, and bytes for all else. Of an unknown object only the type counts."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    elif type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        if value.numel() > _MOST_VALUES:  # It may be a DataLoader's whole batch.
            value = value.reshape(-1)[:: value.numel() // _MOST_VALUES | 1]
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)

    if isinstance(value, list | tuple) and set(map(type, value)) == {int}:  # Tokens, of which there are many.
        yield repr(list(value)).encode()
    elif isinstance(value, list | tuple) and depth:
        for item in value:
            yield from _fingerprint_parts(item, depth - 1)
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, str | int | None):
        yield repr(value).encode()
    elif isinstance(value, float) or hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        yield repr(array.shape).encode()
        if array.dtype.kind != "O":
            yield array if array.dtype.kind == "f" else array.tobytes()
    else:
        yield type(value).__name__.encode()


# --- Sources ---

Position = dict[str, Any]
"""How far a source has come in an epoch, as JSON. It is empty at the start."""


@dataclass
class LoadedStep:
    batch: Any
    """This rank's rows or `Share`, or None if no sample of the global batch could be read."""
    samples: int
    """In the global batch."""
    after: Position
    skipped: list[DataError] = field(default_factory=list)
    fingerprint: Fingerprint | None = None
    """Of a stream's samples, by which ranks and restarts tell that they read the same."""


@dataclass(eq=False)
class BatchSource(ABC):
    """What `Batches` needs of a dataset."""

    dataset: Any
    collator: Collator
    workers: Workers
    key: object
    """What the samples' random numbers are seeded by, beside the epoch and the sample."""
    shuffle_seed: int | None
    skips: bool
    size: int | None = field(init=False)
    finish: Collate | None = field(init=False, default=None)
    """What takes the place of the default `collate_fn`."""

    @abstractmethod
    def __post_init__(self) -> None:
        """Inspects the dataset, and sets `size`."""

    @abstractmethod
    def steps(self, epoch: int, position: Position, ahead: int) -> Generator[LoadedStep, None, None]: ...

    def count(self, position: Position) -> int | None:
        """The steps from `position` to the epoch's end, if they are known without reading.

        A stream's `len` is often an estimate, so it is not trusted to keep the ranks in step.
        """
        return None

    def probes(self, epoch: int, position: Position) -> dict[int, Callable[[], Fingerprint | None]]:
        """Functions that fingerprint a few samples, by their indices, so that the ranks can compare them."""
        return {}  # A stream's steps carry fingerprints instead.


def _sample_error(error: Exception, sample: int, dataset: object) -> DataError:
    """An error that names the sample. One that is no fault of the sample's is raised as it is."""
    if isinstance(error, MemoryError | ImportError | UsageError):
        raise error
    if isinstance(error, DataError):
        return error
    hint = " If it must stay on one thread, pass workers=0." if "thread" in str(error) else ""
    cause = f"{type(error).__name__}: {error}"
    failure = DataError(f"Sample {sample:,} of the {type(dataset).__name__} cannot be read: {cause}{hint}")
    failure.__cause__ = error
    return failure


# --- Datasets with a length and an index ---


_PROBES_IN_MEMORY = 16


class IndexedSource(BatchSource):
    def __post_init__(self) -> None:
        dataset = self.dataset
        self.size = len(dataset)
        self._everything = range(len(dataset))
        fast_path = None if self.collator.collate_fn else reader.fast_path_of(dataset)
        self._read_one = fast_path.read if fast_path else dataset.__getitem__
        self.finish = fast_path.finish if fast_path else None
        self._read_batch = fast_path.read_batch if fast_path else None
        self._may_draw, is_ours = reader.may_draw(dataset), reader.is_thread_safe(dataset)
        self._read_many = None if is_ours else getattr(dataset, "__getitems__", None)
        self._lock = contextlib.nullcontext() if is_ours else self.collator.lock
        self._order_check = None
        if self.collator.world_size > 1:
            self._order_check = OrderCheck(dataset, are_same_samples, is_alone=self._lock is user_code_lock)

    def steps(self, epoch: int, position: Position, ahead: int) -> Generator[LoadedStep, None, None]:
        tasks = (functools.partial(self._load, epoch, step) for step in self._steps_from(position))
        return self.workers.run(tasks, (self.key, epoch), ahead)

    def count(self, position: Position) -> int | None:
        return None if self.skips else len(self._steps_from(position))

    def probes(self, epoch: int, position: Position) -> dict[int, Callable[[], Fingerprint | None]]:
        def probe(index: int) -> Fingerprint | None:
            # A sample that cannot be read is reported by the rank that it belongs to.
            with contextlib.suppress(Exception), self._lock, GlobalSeeding((self.key, epoch)) as seeding:
                return fingerprint_of(seeding.call(index, self.dataset.__getitem__, index))
            return None

        if reader.is_in_memory(self.dataset):
            stride = len(self._everything) // _PROBES_IN_MEMORY + 1
            indices = [*self._everything[::stride], self._everything[-1]]
        else:  # These are about to be read anyway, so a cache in front of slow storage keeps them.
            upcoming = self._indices(epoch, self._positions(position.get("steps", 0)))
            indices = upcoming[:1] + upcoming[-1:]
        return {index: functools.partial(probe, index) for index in indices}

    def _steps_from(self, position: Position) -> range:
        return range(position.get("steps", 0), self.collator.count_steps(len(self._everything)))

    def _positions(self, step: int) -> range:
        return self._everything[step * self.collator.batch_size : (step + 1) * self.collator.batch_size]

    def _indices(self, epoch: int, positions: range) -> list[int]:
        if self.shuffle_seed is None:
            return list(positions)
        return shuffled(positions, len(self._everything), self.shuffle_seed, epoch)

    def _load(self, epoch: int, step: int, seeding: Seeding) -> LoadedStep:
        loaded = self._load_part(epoch, step, seeding, is_whole=self.collator.reads_whole())
        if isinstance(loaded.batch, Share) and not self.collator.is_sharded:
            read_all = functools.partial(self._read_all, epoch, step)
            read_first = functools.partial(self._read_first, epoch, step)
            positions = self._positions(step)
            total = None if self.skips else len(positions)
            loaded.batch = loaded.batch._replace(
                read_all=read_all, read_first=read_first, start=positions.start, total=total
            )
        return loaded

    def _read_all(self, epoch: int, step: int) -> Share:
        seeding = GlobalSeeding((self.key, epoch), self.workers.own_generators)
        share: Share = self._load_part(epoch, step, seeding, is_whole=True).batch
        return share

    def _read_first(self, epoch: int, step: int) -> Any:
        seeding = GlobalSeeding((self.key, epoch), self.workers.own_generators)
        positions = self._positions(step)
        indices = self._indices(epoch, positions[self.collator.own(len(positions)).start :][:1])
        return next(iter(self._read(indices, seeding)[0]), None)

    @reading_samples()
    def _load_part(self, epoch: int, step: int, seeding: Seeding, *, is_whole: bool) -> LoadedStep:
        collator, positions = self.collator, self._positions(step)
        own = collator.own(len(positions))
        wanted = positions if is_whole else positions[own.start : own.stop]
        indices, after = self._indices(epoch, wanted), {"steps": step + 1}
        if self._read_batch and indices:
            with contextlib.suppress(Exception):
                if (batch := self._read_batch(indices)) is not None:
                    batch = collator.collated(batch, len(indices), is_whole=is_whole)
                    return LoadedStep(batch, len(positions), after)
        if collator.is_global and not (indices or self.skips):
            return LoadedStep(Share(0, samples=[]), len(positions), after)

        samples, errors = self._read(indices, seeding)
        if self._order_check and not (errors or is_whole or collator.is_sharded):
            self._order_check.after_reading(indices, samples, lambda: self._read(indices[:1], seeding)[0][0])
        skipped = [error for at, error in errors.items() if wanted[at] - positions.start in own]
        is_empty = not samples
        # Any sample shows what an empty batch looks like. If there is none, the step is passed over.
        for position in positions if is_empty else ():
            if position not in wanted:
                samples, _ = self._read(self._indices(epoch, range(position, position + 1)), seeding)
            if samples:
                break
        batch = None
        if samples and is_whole:
            batch = collator.collate(samples, seeding, wanted.start, self.finish)
            batch = collator.collated(batch, len(samples), is_whole=True)
        elif samples:
            batch = collator.own_part(samples, seeding, wanted.start, empty=is_empty, default=self.finish)
        return LoadedStep(batch, len(positions) - len(errors), after, skipped)

    def _read(self, indices: list[int], seeding: Seeding) -> tuple[list[Any], dict[int, DataError]]:
        """The samples that can be read, and the errors of the rest by their places in `indices`."""
        with self._lock, seeding if self._may_draw else contextlib.nullcontext():
            if indices and (samples := self._read_at_once(indices, seeding)):
                return samples, {}
            samples, errors, read = [], {}, self._read_one
            for at, index in enumerate(indices):
                try:
                    samples.append(seeding.call(index, read, index) if self._may_draw else read(index))
                except Exception as error:
                    errors[at] = _sample_error(error, index, self.dataset)
                    if not self.skips:
                        raise errors[at] from errors[at].__cause__
            return samples, errors

    def _read_at_once(self, indices: list[int], seeding: Seeding) -> Any:
        """None where samples must be read one by one: to seed each, or to find which of them fails."""
        if (read_many := self._read_many) is None:
            return None
        with contextlib.suppress(Exception):
            samples = seeding.call(indices[0], read_many, indices)
            # Some give a finished batch, whose samples could be neither counted nor skipped.
            if not seeding.drew and isinstance(samples, list) and len(samples) == len(indices):
                return samples
            self._read_many = None
        return None


# --- Streams ---


_END = object()
_MOST_ERRORS_IN_A_ROW = 1000


class StreamSource(BatchSource):
    def __post_init__(self) -> None:
        dataset = self.dataset
        if self.shuffle_seed is not None:
            raise UsageError(
                f"shuffle=True needs a length and an index, and a {type(dataset).__name__} is a stream. Let "
                "it shuffle itself, as with dataset.shuffle(seed=0) from Hugging Face, and leave shuffle out."
            )
        try:
            self.size = len(dataset)
        except TypeError:  # A DataLoader of a stream has a `__len__` that raises this too.
            self.size = None
        self._gives_batches = reader.gives_batches(dataset)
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
                f"The state of the {type(self.dataset).__name__} does not bring back the samples that were "
                "next, as when it leaves out a shuffle buffer. The epoch is read again up to the position.",
                ShardwiseWarning,
                stacklevel=2,
            )
        steps = self._pass(epoch, position, ahead, restores=False)
        first = next(steps)
        if position.get("next") and not fingerprints_match(first.fingerprint, position["next"]):
            steps.close()
            raise DataError(
                f"Read again up to the position, the {type(self.dataset).__name__} gives other samples than "
                "before, so some would be repeated or missed. Resume with the same data, and draw its random "
                "numbers from the global generators, or seed its own in a set_epoch method. To begin this "
                f"epoch again instead, set batches.epoch = {epoch} after loading."
            )
        yield first
        yield from steps

    def _pass(
        self, epoch: int, position: Position, ahead: int, *, restores: bool
    ) -> Generator[LoadedStep, None, None]:
        cursor = _Cursor(self.dataset, self.skips)
        start = functools.partial(self._start, cursor, epoch, position, restores)
        tasks = itertools.chain([start], itertools.repeat(functools.partial(self._load, cursor)))
        results = self.workers.run(tasks, (self.key, epoch), ahead)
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
        dataset, taken = self.dataset, position.get("samples", 0)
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
            for each in (dataset, *reader.samplers_of(dataset)):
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
        collator, at = self.collator, cursor.taken
        wanted = 1 if self._gives_batches else collator.batch_size
        with self._reading:
            with seeding:
                samples: list[Any] = []
                while len(samples) < wanted and (sample := cursor.next(seeding)) is not _END:
                    samples.append(sample)
            # Every rank meets the same errors, and the first counts them.
            skipped = cursor.skipped if collator.rank == 0 else []
            cursor.skipped = []
            if not samples or (collator.drop_last and len(samples) < wanted):
                if cursor.ran_out:  # A stream that was read from end to end starts afresh by itself.
                    self._needs_rewinding = self._has_state and cursor.was_restored
                    cursor.ran_out = False
                return LoadedStep(None, 0, {}, skipped)
            after = {"samples": cursor.taken} | ({"state": self._state()} if self._has_state else {})
        fingerprint = fingerprint_of(samples[:1] + samples[1:][-1:])
        is_whole = collator.reads_whole(is_stream=True)
        if self._gives_batches:
            batch = collator.collated(samples[0], None, is_whole=is_whole)
            return LoadedStep(batch, collator.batch_size, after, skipped, fingerprint)
        if is_whole:
            batch = collator.collated(collator.collate(samples, seeding, at), len(samples), is_whole=True)
        else:
            part = collator.own(len(samples))
            own = samples[part.start : part.stop]
            batch = collator.own_part(own or samples[:1], seeding, at + part.start, empty=not own)
        return LoadedStep(batch, len(samples), after, skipped, fingerprint)

    def _state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if self._has_state else None


class _Cursor:
    """One pass through the dataset. Each sample is seeded by its number."""

    def __init__(self, dataset: Any, skips: bool) -> None:
        self.dataset, self.skips = dataset, skips
        self.taken = 0
        self.skipped: list[DataError] = []
        self.is_finished = self.ran_out = self.was_restored = False

    def open(self, seeding: Seeding, taken: int) -> None:
        self._samples = seeding.call("start", iter, self.dataset)
        self.taken, self.was_restored = taken, taken > 0

    def next(self, seeding: Seeding) -> Any:
        for attempt in itertools.count(1):
            if self.is_finished:
                break
            try:
                sample = seeding.call(self.taken, next, self._samples, _END)
            except Exception as error:
                self.is_finished = True
                failure = _sample_error(error, self.taken, self.dataset)
                if self.skips and inspect.isgenerator(self._samples):
                    failure.add_note("A generator cannot go on after an error, so catch it inside __iter__.")
                elif self.skips and attempt < _MOST_ERRORS_IN_A_ROW:
                    self.is_finished = False
                if self.is_finished:
                    raise failure from failure.__cause__
                self.skipped.append(failure)
                self.taken += 1
                continue
            if sample is not _END:
                self.taken += 1
                return sample
            self.is_finished = self.ran_out = True
        return _END
