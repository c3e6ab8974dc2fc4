"""`run.batches(loader)`: the batches of a single-device DataLoader, of which each rank reads its own samples.

Every rank runs the loader's sampler from the same generators. Nothing is read ahead on the script's thread,
so the script and the loader draw from those in the order that they do in one process.

[Note: draws while reading] In one process a sample's random numbers depend on all the samples before it.
Without workers every rank can draw them, so a dataset that draws, from any generator, is read whole by all.
In a worker each sample is seeded by its place. That gives other numbers, but the same on any ranks. It is
also how local batches are read, for which the ranks' generators differ.
"""

import base64
import contextlib
import functools
import itertools
import json
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, default_collate

from shardwise._utils import rng
from shardwise._utils.wording import name_ranks
from shardwise.comm.agreement import Agreement
from shardwise.comm.communicator import Communicator
from shardwise.data import reader
from shardwise.data.agreement import compare_datasets
from shardwise.data.batches import UNKNOWN_LENGTH, Batches, NoLength, check_unsharded
from shardwise.data.collate import Collate, check_batch
from shardwise.data.order_check import OrderCheck
from shardwise.data.rows import BatchSplit, emptied, mark_rows, to_device
from shardwise.data.share import Assembler, Collation, Share, reading_samples
from shardwise.data.sources import Fingerprint, Position, are_same_samples, fingerprint_of, fingerprints_match
from shardwise.data.workers import GlobalSeeding, user_code_lock
from shardwise.errors import DataError, UsageError
from shardwise.layout import ShardSpec


def is_loader(dataset: Any, batch_size: int | None) -> bool:
    """One that does not batch is a stream of samples, if there is a `batch_size` to batch them by."""
    return reader.gives_batches(dataset) or (isinstance(dataset, DataLoader) and batch_size is None)


def check_loader_options(loader: DataLoader[Any], options: Mapping[str, Any]) -> None:
    """Each of `run.batches`' options must have its default, or say what the loader does anyway."""
    allowed = {
        "batch_size": (None, getattr(loader.batch_sampler, "batch_size", None)),
        "shuffle": (False, any(isinstance(each, RandomSampler) for each in reader.samplers_of(loader))),
        "seed": (0,),
        "drop_last": (False, getattr(loader.batch_sampler, "drop_last", False)),
        "collate_fn": (None, loader.collate_fn),
        "on_error": ("raise",),
        "workers": (None, loader.num_workers),
    }
    for name, value in options.items():
        if value not in allowed[name]:
            raise UsageError(
                f"run.batches takes a DataLoader as it stands, and {name}={value!r} contradicts this one. "
                f"Leave out {name}=, or pass loader.dataset."
            )


# --- Reading, on the script's thread or in a worker process ---


class _Task(NamedTuple):
    indices: list[Any]
    """Of the global batch."""
    wanted: range | None
    """The places among them to read, or None for all."""
    key: str
    """What a worker seeds the samples by."""


class _Read(NamedTuple):
    fingerprint: Fingerprint
    """Of the indices, or else of the batch."""
    share: Share
    task: _Task | None = None


class _Tasks:
    """The loader's batch sampler, with this rank's part of each batch."""

    def __init__(self, batch_sampler: Any, comm: Communicator, reads_all: threading.Event) -> None:
        self._batch_sampler, self._comm, self._reads_all = batch_sampler, comm, reads_all
        self.key, self.skipped = "", 0

    def __iter__(self) -> Iterator[_Task]:
        task = functools.partial(self._task, self.key, self.skipped)
        return map(task, itertools.count(), self._batch_sampler)

    def _task(self, key: str, skipped: int, number: int, indices: Any) -> _Task:
        indices = list(indices)
        own = ShardSpec.balanced(len(indices), self._comm.world_size).ranges[self._comm.rank]
        wanted = range(0) if number < skipped else None if self._reads_all.is_set() else own
        return _Task(indices, wanted, f"{key} {number}")


class _TaskReader(Dataset[_Read]):
    """Its other attributes are the dataset's, which a `worker_init_fn` may get and set."""

    _source: Any
    _collate_fn: Collate
    _is_seeded: bool
    _draws: bool
    _own: dict[rng.Generator, int] | None
    _order_check: OrderCheck | None

    def __init__(self, loader: DataLoader[Any], *, is_seeded: bool) -> None:
        vars(self).update(_source=loader.dataset, _collate_fn=loader.collate_fn)
        vars(self).update(_is_seeded=is_seeded, _draws=False, _own=None, _order_check=None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_source" not in vars(self):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, task: _Task) -> _Read:
        return _Read(fingerprint_of(task.indices), self.read_share(task), task)

    @reading_samples()
    def read_share(self, task: _Task) -> Share:
        """Its size is None if the batch cannot be read in parts."""
        if task.wanted is None:
            samples = self._read_samples(task, range(len(task.indices)))
            return Share(len(task.indices), whole=self.collate_samples(task, samples))
        if not task.wanted:
            return Share(0, samples=[])
        watches = not self._is_seeded and reader.may_draw(self._source)
        with user_code_lock if watches else nullcontext():
            before = rng.RngSnapshot([*rng.host_generators(), *self._own_generators()] if watches else ())
            order_check = self._own_order_check()
            samples = self._read_samples(task, task.wanted)
            if before.moved():  # See [Note: draws while reading].
                before.restore()
                return Share(None)
            self._check_order(order_check, task, task.wanted, samples)
        if not isinstance(samples, list) or len(samples) != len(task.wanted):
            return Share(None)  # `__getitems__` gave a finished batch.
        if self._collate_fn is default_collate:
            return Share(len(samples), rows=default_collate(samples))
        return Share(len(samples), samples=samples)

    def read_first(self, task: _Task) -> Any:
        return self._read_samples(task, (task.wanted or range(1))[:1])[0]

    def collate_samples(self, task: _Task, samples: Any) -> Any:
        if not self._is_seeded:
            return check_batch(self._collate_fn(samples))
        with GlobalSeeding(task.key) as seeding:
            return check_batch(seeding.call("batch", self._collate_fn, samples))

    def _read_samples(self, task: _Task, places: range) -> Any:
        dataset, indices = self._source, task.indices[places.start : places.stop]
        read_many = getattr(dataset, "__getitems__", None)
        if not self._is_seeded:
            return read_many(indices) if read_many else [dataset[index] for index in indices]
        with GlobalSeeding(task.key, self._own_generators()) as seeding:
            if read_many and not self._draws:
                samples = seeding.call(places.start, read_many, indices)
                if not (seeding.drew and isinstance(samples, list)):
                    return samples
                vars(self)["_draws"] = True
            return [seeding.call(place, dataset.__getitem__, task.indices[place]) for place in places]

    def _own_order_check(self) -> OrderCheck:
        check = vars(self)["_order_check"] = self._order_check or OrderCheck(self._source, are_same_samples)
        return check

    def _check_order(self, check: OrderCheck, task: _Task, places: range, samples: Any) -> None:
        indices = task.indices[places.start : places.stop]
        check.after_reading(indices, samples, lambda: self.read_first(task))

    def _own_generators(self) -> dict[rng.Generator, int]:
        """They are looked for late, since a `worker_init_fn` may make them."""
        own = vars(self)["_own"] = reader.own_generators(self._source) if self._own is None else self._own
        return own


class _LocalTaskReader(_TaskReader):
    @reading_samples()
    def read_share(self, task: _Task) -> Share:
        """The size is the global batch's."""
        if task.wanted is None or task.wanted.stop:
            own = range(len(task.indices)) if task.wanted is None else task.wanted
            order_check, places = self._own_order_check(), own or range(1)
            samples = self._read_samples(task, places)
            if task.wanted is not None:
                self._check_order(order_check, task, places, samples)
            batch = self.collate_samples(task, samples)
            return Share(len(task.indices), rows=_as_own_rows(batch, len(own)))
        return Share(0)  # It lies before the position that was loaded.


def _as_own_rows(batch: Any, samples: int) -> Any:
    """A rank that has no samples has collated one, to see what a batch looks like."""
    return mark_rows(batch, samples) if samples else emptied(mark_rows(batch, 1))


def _collate_own(collate_fn: Collate, rank: int, ranks: int, samples: list[Any]) -> _Read:
    own = ShardSpec.balanced(len(samples), ranks).ranges[rank]
    with rng.fork(rng.host_generators()):  # The stream must go on to draw alike on all ranks.
        batch = check_batch(collate_fn(samples[own.start : own.stop] or samples[:1]))
    return _Read(fingerprint_of(samples), Share(len(samples), rows=_as_own_rows(batch, len(own))))


def _unchanged(read: Any) -> Any:
    return read


def _read_whole(batch: Any, samples: int | None = None) -> _Read:
    return _Read(fingerprint_of(batch), Share(samples, whole=check_batch(batch)))


def _collate_whole(collate_fn: Collate, samples: list[Any]) -> _Read:
    return _read_whole(collate_fn(samples), len(samples))


# --- Epochs ---


class LoaderBatches(Batches):
    """Each `for` begins an epoch, as with the DataLoader, unless a position has just been loaded."""

    def __init__(
        self,
        loader: DataLoader[Any],
        comm: Communicator,
        assembler: Assembler,
        fetching: Callable[[], AbstractContextManager[object]],
    ) -> None:
        check_unsharded(loader)
        check_unsharded(loader.dataset)
        self._loader, self._comm, self._assembler, self._fetching = loader, comm, assembler, fetching
        self._reads_all = threading.Event()
        if comm.world_size == 1:
            self._reads_all.set()
        # What any other loader gives can only be taken whole.
        self._is_stock = reader.gives_batches(loader) and type(loader).__iter__ is DataLoader.__iter__
        self._is_indexed = self._is_stock and reader.is_indexed(loader.dataset)
        self._tasks, self._reader = _Tasks(loader.batch_sampler, comm, self._reads_all), self._task_reader()
        self._inner = self._inner_loader()
        self._position, self._same_read = {}, Agreement(comm, "run.batches()")
        self._resumes = self._has_workers = self._had_workers = self._has_compared = False

    def __len__(self) -> int:
        try:
            return len(self._loader)
        except TypeError:
            raise NoLength(UNKNOWN_LENGTH) from None

    def __iter__(self) -> Iterator[Any]:
        """The pass begins at once, since a DataLoader draws its seed here and not at its first batch."""
        if self._step and not self._resumes:
            self._move_to(self._epoch + 1)
        epoch, step, self._resumes = self._epoch, self._step, False
        with self._fetching():
            self._agree_on_generators()
            reads, position = self._resume() if step else self._begin_epoch(self._inner)
        return self._batches(reads, position, epoch, step)

    def __getattr__(self, name: str) -> Any:
        """A script may go on reading `loader.dataset`, `loader.batch_size` and the like."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _batches(self, reads: Iterator[_Read], position: Position, epoch: int, step: int) -> Iterator[Any]:
        length = self._length() if self._is_indexed else None
        while True:
            with self._fetching():
                self._agree_on_generators()
                if (read := next(reads, None)) and (not step or not self._is_indexed):
                    position = position | {"seen": [step, read.fingerprint]}
                batch = self._assemble(read, step)
                step += 1
                if step == length and (beyond := next(reads, None)):
                    reads, length = itertools.chain([beyond], reads), None
            if self._epoch == epoch and (read is None or step == length):
                self._move_to(epoch + 1)
            elif self._epoch == epoch:
                self._move_to(epoch, step, position)
            if read is None:
                return
            yield batch
            if self._resumes and self._epoch == epoch:  # The script has gone back to a checkpoint.
                yield from self
                return
            if step == length or self._resumes:
                return

    def whole_epoch(self) -> Iterator[Any]:
        take_back = self._agree_on_generators()
        try:
            # Persistent workers serve one pass at a time.
            reads, _ = self._begin_epoch(self._inner_loader() if self._step else self._inner)
            for step in itertools.count():
                if (batch := self._assemble(next(reads, None), step)) is None:
                    return
                yield batch
        finally:
            take_back()

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint has the global generators, but not the loader's own."""
        own = list(map(_state_of, self._own_generators()))
        return super().state_dict() | {"generators": own, "workers": self._has_workers or self._had_workers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._resumes, self._had_workers = True, state.get("workers", False)
        for generator, saved in zip(self._own_generators(), state.get("generators", ()), strict=False):
            _set_state(generator, saved)

    def _order(self) -> dict[str, Any]:
        batch_size = getattr(self._loader.batch_sampler, "batch_size", None)
        samplers = [type(each).__name__ for each in reader.samplers_of(self._loader)]
        return {"samplers": samplers, "batch_size": batch_size, "length": self._length()}

    def _length(self) -> int | None:
        with contextlib.suppress(TypeError):
            return len(self._loader)
        return None

    def _own_generators(self) -> list[Any]:
        owners = (self._loader, *reader.samplers_of(self._loader))
        found = (getattr(owner, "generator", None) for owner in owners)
        return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))

    def _task_reader(self) -> _TaskReader:
        return _TaskReader(self._loader, is_seeded=self._loader.num_workers > 0)

    def _stream_collate(self) -> Collate:
        return functools.partial(_collate_whole, self._loader.collate_fn)

    def _agree_on_generators(self) -> Callable[[], None]:
        """Before each batch is read."""
        return self._assembler.agree_on_generators()

    def _inner_loader(self) -> DataLoader[Any]:
        loader = self._loader
        if not self._is_stock:
            return loader
        names = "num_workers timeout worker_init_fn multiprocessing_context generator prefetch_factor"
        options = {name: getattr(loader, name) for name in (*names.split(), "persistent_workers")}
        if self._is_indexed:
            return DataLoader(self._reader, None, sampler=self._tasks, collate_fn=_unchanged, **options)
        collate = self._stream_collate()
        return DataLoader(
            loader.dataset, loader.batch_size, drop_last=loader.drop_last, collate_fn=collate, **options
        )

    def _begin_epoch(self, inner: DataLoader[Any]) -> tuple[Iterator[_Read], Position]:
        if self._is_indexed and self._comm.world_size > 1 and not self._has_compared:
            self._has_compared = True
            compare_datasets(self._comm, self._loader.dataset)
        return self._begin(inner)

    def _begin(self, inner: DataLoader[Any], skipped: int = 0) -> tuple[Iterator[_Read], Position]:
        """Starts a pass. The position has what it takes to start the same one again."""
        generators = [*rng.host_generators(), *self._own_generators()]
        persists = inner is self._inner and inner.persistent_workers
        if persists and self._had_workers and not self._has_workers:
            with rng.fork(generators):  # Starting them draws a seed, as the saved run had done before.
                iter(inner)
            self._has_workers = True
        with user_code_lock:
            start = list(map(_state_of, generators))
        position = {"start": start, "workers": self._has_workers}
        self._tasks.key = f"{self._epoch} {rng.seed_from(start[0])}"
        self._tasks.skipped, self._has_workers = skipped, self._has_workers or persists
        return iter(inner) if self._is_stock else map(_read_whole, inner), position

    def _resume(self) -> tuple[Iterator[_Read], Position]:
        """Replays the epoch up to the position. Of an indexed dataset, that reads no sample."""
        position, (number, fingerprint) = self._position, self._position["seen"]
        self._had_workers = position["workers"]
        if self._has_workers and not self._had_workers:
            self._inner, self._has_workers = self._inner_loader(), False
        with user_code_lock, rng.fork(rng.host_generators()):
            generators = [*rng.host_generators(), *self._own_generators()]
            for generator, state in zip(generators, position["start"], strict=False):
                _set_state(generator, state)
            reads, _ = self._begin(self._inner, self._step)
            seen = [read.fingerprint for read in itertools.islice(reads, self._step)]
        is_same = len(seen) == self._step and fingerprints_match(seen[number], fingerprint)
        if not all(self._comm.exchange(is_same, "run.batches()")):
            raise DataError(
                "Run again up to the position, the DataLoader gives other samples than before, so some would "
                "be repeated or missed. Resume with the same data, and let the order depend only on a "
                "torch.Generator, or on the global generators as they are when the epoch begins. To begin "
                f"this epoch again instead, set batches.epoch = {self._epoch} after loading."
            )
        return reads, position

    def _assemble(self, read: _Read | None, step: int) -> Any:
        """None once the loader has ended."""
        if any(self._compare_reads(read, step, bool(read and read.task and read.share.size is None))):
            self._reads_all.set()
        if read is None:
            return None
        share, collate = read.share, None
        if task := read.task:
            read_all = functools.partial(self._reader.read_share, task._replace(wanted=None))
            read_first = (
                None if self._loader.num_workers else functools.partial(self._reader.read_first, task)
            )
            share = share._replace(read_all=read_all, read_first=read_first, total=len(task.indices))
            collate = functools.partial(self._reader.collate_samples, task)
        is_default = self._loader.collate_fn is default_collate
        return self._assembler.assemble(share, Collation(collate, is_default, self._reads_all))

    def _compare_reads(self, read: _Read | None, step: int, note: bool = False) -> Sequence[bool]:
        """Checks that all ranks have come to the same batch. Returns every rank's `note`, or one for all."""
        if self._comm.world_size == 1:
            return [note]
        own = [read and read.fingerprint, None if step or not self._is_indexed else self._length(), note]
        # A stream's floats may differ a little, and outside a worker any one sample may draw.
        may_draw = not self._loader.num_workers and reader.may_draw(self._loader.dataset)
        must_wait = not (step and read and self._is_indexed) or may_draw
        error_for = functools.partial(_other_read_error, step)
        everyones = self._same_read.compare(own, error_for, must_wait=must_wait)
        if _unlike_first(everyones):
            raise error_for(everyones)
        return [theirs for *_, theirs in everyones]


def _unlike_first(everyones: list[Any]) -> list[int]:
    first, length, _ = everyones[0]
    return [
        rank
        for rank, (fingerprint, theirs, _) in enumerate(everyones)
        if theirs != length or not fingerprints_match(first, fingerprint)
    ]


def _other_read_error(step: int, everyones: list[Any]) -> UsageError:
    what = f"batch {step:,}" if len({length for _, length, _ in everyones}) == 1 else "length"
    others = _unlike_first(everyones) or [at for at, each in enumerate(everyones) if each != everyones[0]]
    return UsageError(
        f"The DataLoader's {what} is not the same on {name_ranks(others)} as on rank 0. Give every rank the "
        "same loader, with any generator of its own seeded alike. If each rank has its own part, pass "
        "sharded=True."
    )


class LocalLoaderBatches(LoaderBatches):
    """Each rank's own rows of the loader's batches. Local SGD has no exchange at each step, so the ranks
    agree only as an epoch begins, and the loader then draws from a copy of the generators."""

    def __init__(
        self,
        loader: DataLoader[Any],
        comm: Communicator,
        assembler: Assembler,
        fetching: Callable[[], AbstractContextManager[object]],
        device: torch.device,
        on_split: Callable[[BatchSplit], None],
        on_rows: Callable[[Any, int | None], None],
    ) -> None:
        super().__init__(loader, comm, assembler, fetching)
        self._device, self._on_split, self._on_rows = device, on_split, on_rows
        if not self._is_stock:
            raise UsageError(
                "This DataLoader's dataset or class makes the batches, so each rank's own samples cannot be "
                "told apart. Give it a batch_size, drop batch='local' and local SGD, or pass sharded=True "
                "if each rank's loader has its own data."
            )

    def _task_reader(self) -> _TaskReader:
        return _LocalTaskReader(self._loader, is_seeded=True)

    def _stream_collate(self) -> Collate:
        return functools.partial(
            _collate_own, self._loader.collate_fn, self._comm.rank, self._comm.world_size
        )

    def _agree_on_generators(self) -> Callable[[], None]:
        return lambda: None

    def _begin_epoch(self, inner: DataLoader[Any]) -> tuple[Iterator[_Read], Position]:
        take_back = self._assembler.agree_on_generators()
        try:
            return super()._begin_epoch(inner)
        finally:
            take_back()

    def _begin(self, inner: DataLoader[Any], skipped: int = 0) -> tuple[Iterator[_Read], Position]:
        reads, position = super()._begin(inner, skipped)
        first = list(itertools.islice(reads, 1))  # A sampler draws its seed only now.
        with user_code_lock:
            generators = rng.RngSnapshot(rng.host_generators())
        return itertools.chain(first, _drawing_from(generators, reads)), position

    def _assemble(self, read: _Read | None, step: int) -> Any:
        if not step:
            self._compare_reads(read, step)
        if read is None:
            return None
        samples, ranks = read.share.size or 0, self._comm.world_size
        batch = to_device(read.share.rows, self._device)
        own = ShardSpec.balanced(samples, ranks).sizes[self._comm.rank]
        self._on_split(BatchSplit(samples % ranks != 0, own))
        self._on_rows(batch, own)
        return batch


def _drawing_from(generators: rng.RngSnapshot, reads: Iterator[_Read]) -> Iterator[_Read]:
    while True:
        with user_code_lock, rng.fork(generators.states):
            generators.restore()
            read = next(reads, None)
            generators = rng.RngSnapshot(generators.states)
        if read is None:
            return
        yield read


# --- Generators' states, as JSON ---


def _state_of(generator: Any) -> str:
    state = rng.get_state(generator)
    if isinstance(state, torch.Tensor):
        return base64.b64encode(state.numpy().tobytes()).decode()
    return json.dumps(state, default=np.ndarray.tolist)


def _set_state(generator: Any, text: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))
    elif generator is random:
        version, words, spare = json.loads(text)
        random.setstate((version, tuple(words), spare))
    else:
        rng.set_state(generator, json.loads(text))
