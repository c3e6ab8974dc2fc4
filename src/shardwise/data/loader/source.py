"""What `Batches` needs of a dataset, whether it is indexed or a stream."""

import collections
import dataclasses
import math
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from shardwise.errors import DataError, UsageError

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
    for number, leaf in enumerate(_leaves(samples, _DEEPEST)):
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


def _leaves(value: Any, depth: int) -> Iterator[Any]:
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
            yield from _leaves(item, depth - 1)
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

_MOST_LOST_STEPS = 1000


@dataclass
class LoadedStep:
    batch: Any
    """This rank's rows, or None if no sample of the whole batch could be read."""
    rows: int
    """In the whole batch."""
    after: Position
    skipped: list[DataError] = field(default_factory=list)
    fingerprint: Fingerprint | None = None
    """Of a stream's samples, by which ranks and restarts tell that they read the same."""


class BatchSource(Protocol):
    size: int | None

    def steps(self, epoch: int, position: Position, ahead: int) -> Generator[LoadedStep, None, None]: ...

    def count(self, position: Position) -> int | None:
        """The steps from `position` to the epoch's end, if they are known without reading."""

    def probes(self, epoch: int, position: Position) -> dict[int, Callable[[], Fingerprint | None]]:
        """Functions that fingerprint a few samples, by their indices, so that the ranks can compare them."""


class StepBuffer:
    """An epoch's steps, with a view of those to come. An error waits until its step is taken."""

    def __init__(
        self, steps: Generator[LoadedStep, None, None], on_skip: Callable[[DataError], None]
    ) -> None:
        self._steps, self._on_skip = steps, on_skip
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
                self._on_skip(error)
            if step.batch is not None:
                return step
            if lost == _MOST_LOST_STEPS:
                raise DataError(
                    f"{lost:,} batches in a row had no sample that could be read. Check the data."
                )
        return None


def blame(error: Exception, sample: int, dataset: object) -> DataError:
    """An error that names the sample. One that is no fault of the sample's is raised as it is."""
    if isinstance(error, MemoryError | ImportError | UsageError):
        raise error
    if isinstance(error, DataError):
        return error
    hint = " If it must stay on one thread, pass workers=0." if "thread" in str(error) else ""
    cause = f"{type(error).__name__}: {error}"
    blamed = DataError(f"Sample {sample:,} of the {type(dataset).__name__} cannot be read: {cause}{hint}")
    blamed.__cause__ = error
    return blamed
