"""Batches of a dataset with a length and an index. Each rank reads only its own samples."""

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any

from shardwise.data.loader import kinds
from shardwise.data.loader.assembly import Assembly, user_code_lock
from shardwise.data.loader.seeding import GlobalSeeding, Seeding
from shardwise.data.loader.source import Fingerprint, LoadedStep, Position, blame, fingerprint_of
from shardwise.data.loader.workers import Workers
from shardwise.data.order import shuffled
from shardwise.errors import DataError

_PROBES_IN_MEMORY = 16


class IndexedSource:
    def __init__(
        self,
        dataset: Any,
        assembly: Assembly,
        workers: Workers,
        *,
        key: object,
        shuffle_seed: int | None,
        skips: bool,
    ) -> None:
        self._dataset, self._assembly, self._workers = dataset, assembly, workers
        self._key, self._shuffle_seed, self._skips = key, shuffle_seed, skips
        self.size: int | None = len(dataset)
        self._everything = range(len(dataset))
        shortcut = None if assembly.collate_fn else kinds.shortcut_of(dataset)
        self._read_one = shortcut.read if shortcut else dataset.__getitem__
        self._finish = shortcut.finish if shortcut else None
        self._read_batch = shortcut.read_batch if shortcut else None
        self._may_draw, is_ours = kinds.may_draw(dataset), kinds.is_thread_safe(dataset)
        self._read_many = None if is_ours else getattr(dataset, "__getitems__", None)
        self._lock = user_code_lock if assembly.locks_user_code and not is_ours else contextlib.nullcontext()

    def steps(self, epoch: int, position: Position, ahead: int) -> Generator[LoadedStep, None, None]:
        tasks = (functools.partial(self._load, epoch, step) for step in self._steps_from(position))
        return self._workers.run(tasks, (self._key, epoch), ahead)

    def count(self, position: Position) -> int | None:
        return None if self._skips else len(self._steps_from(position))

    def probes(self, epoch: int, position: Position) -> dict[int, Callable[[], Fingerprint | None]]:
        def probe(index: int) -> Fingerprint | None:
            # A sample that cannot be read is reported by the rank whose row it is.
            with contextlib.suppress(Exception), self._lock, GlobalSeeding((self._key, epoch)) as seeding:
                return fingerprint_of(seeding.call(index, self._dataset.__getitem__, index))
            return None

        if kinds.is_in_memory(self._dataset):
            indices = [
                *self._everything[:: len(self._everything) // _PROBES_IN_MEMORY + 1],
                self._everything[-1],
            ]
        else:  # These are about to be read anyway, so a cache in front of slow storage keeps them.
            upcoming = self._indices(epoch, self._positions(position.get("steps", 0)))
            indices = upcoming[:1] + upcoming[-1:]
        return {index: functools.partial(probe, index) for index in indices}

    def _steps_from(self, position: Position) -> range:
        return range(position.get("steps", 0), self._assembly.steps(len(self._everything)))

    def _positions(self, step: int) -> range:
        return self._everything[step * self._assembly.batch_size : (step + 1) * self._assembly.batch_size]

    def _indices(self, epoch: int, positions: range) -> list[int]:
        if self._shuffle_seed is None:
            return list(positions)
        return shuffled(positions, len(self._everything), self._shuffle_seed, epoch)

    def _load(self, epoch: int, step: int, seeding: Seeding) -> LoadedStep:
        everyones = self._positions(step)
        wanted, own = (
            everyones[self._assembly.wanted(len(everyones))],
            everyones[self._assembly.own(len(everyones))],
        )
        indices, after = self._indices(epoch, wanted), {"steps": step + 1}
        if self._read_batch and indices:
            with contextlib.suppress(Exception):
                if (batch := self._read_batch(indices)) is not None:
                    return LoadedStep(self._assembly.finish(batch, len(indices)), len(everyones), after)

        samples, errors = self._read(indices, seeding)
        skipped = [error for row, error in errors.items() if wanted[row] in own]
        is_empty = not samples
        # Any row shows an empty batch's form. If there is none, the step is passed over.
        for position in everyones if is_empty else ():
            if position not in wanted:
                samples, _ = self._read(self._indices(epoch, range(position, position + 1)), seeding)
            if samples:
                break
        batch = None
        if samples:
            batch = self._assembly.assemble(
                samples, seeding, wanted.start, empty=is_empty, default=self._finish
            )
        return LoadedStep(batch, len(everyones) - len(errors), after, skipped)

    def _read(self, indices: list[int], seeding: Seeding) -> tuple[list[Any], dict[int, DataError]]:
        """The samples that can be read, and by their rows the errors of the rest."""
        with self._lock, seeding if self._may_draw else contextlib.nullcontext():
            if indices and (together := self._read_together(indices, seeding)):
                return together, {}
            samples, errors, read = [], {}, self._read_one
            for row, index in enumerate(indices):
                try:
                    samples.append(seeding.call(index, read, index) if self._may_draw else read(index))
                except Exception as error:
                    errors[row] = blame(error, index, self._dataset)
                    if not self._skips:
                        raise errors[row] from errors[row].__cause__
            return samples, errors

    def _read_together(self, indices: list[int], seeding: Seeding) -> Any:
        """None where samples must be read one by one: to seed each, or to find which of them fails."""
        if (read_many := self._read_many) is None:
            return None
        with contextlib.suppress(Exception):
            samples = seeding.call(indices[0], read_many, indices)
            # Some give a finished batch, whose rows could be neither counted nor skipped.
            if not seeding.drew and isinstance(samples, list) and len(samples) == len(indices):
                return samples
            self._read_many = None
        return None
