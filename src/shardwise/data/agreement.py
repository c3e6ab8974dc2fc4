"""Checks that the ranks' data agrees, and finds how many steps they have."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwise._utils.wording import contrast, name_ranks
from shardwise.comm.communicator import Communicator, compare
from shardwise.data import reader
from shardwise.data.share import Share
from shardwise.data.sources import (
    Fingerprint,
    LoadedStep,
    fingerprint_of,
    fingerprints_match,
)
from shardwise.data.workers import GlobalSeeding
from shardwise.errors import DataError, UsageError

_REMEDY = (
    "Give every rank the same dataset, in the same order, and Shardwise will split it. "
    "If each rank has its own part, pass run.batches sharded=True."
)
_ON_THREADS = "These ranks are threads: build the stream on each, or they may take samples from one another."
_REREADINGS = 24
_MOST_ENTRIES, _MOST_ATTRIBUTES, _MOST_NESTED = 8, 32, 6


class Lookahead(NamedTuple):
    """The steps that a rank is sure to have."""

    steps: int
    reaches_end: bool
    fingerprints: list[Fingerprint | None]
    schema: Any
    """Of the first batch, as `_schema_of` gives it."""


def compare_ranks(
    comm: Communicator,
    facts: dict[str, Any],
    steps: int | None,
    probes: Mapping[int, Callable[[], Fingerprint | None]],
) -> list[int | None]:
    """Checks that the ranks have the same facts and samples. Returns each one's `steps`."""
    fingerprints = [probe() for probe in probes.values()]
    label = "the first batch of run.batches()"
    gathered = comm.exchange([facts, steps, fingerprints], label)
    all_facts, all_steps, all_fingerprints = zip(*gathered, strict=True)
    for name in facts:
        values = [theirs.get(name) for theirs in all_facts]
        if any(value != values[0] for value in values):
            remedy = _REMEDY if name == "size" else "Make the same calls on every rank."
            found = contrast((rank, f"gave {name}={value}") for rank, value in enumerate(values))
            raise UsageError(f"The ranks' batches differ: {found}. {remedy}")

    for number, (index, probe) in enumerate(probes.items()):
        theirs = [each[number] for each in all_fingerprints]
        if None not in theirs and (others := _unlike_first(theirs)):
            # A dataset with a generator of its own gives another sample each time, which proves nothing.
            is_steady = all(fingerprints_match(probe(), fingerprints[number]) for _ in range(_REREADINGS))
            if all(comm.exchange(is_steady, label)):
                raise UsageError(
                    f"Sample {index:,} is not the same on {others} as on rank 0. {_REMEDY} "
                    "A random split or shuffle of the dataset needs a seed."
                )
            break
    return list(all_steps)


def compare_datasets(comm: Communicator, dataset: Any) -> None:
    """For a DataLoader's, whose samples are read only if what it holds differs between the ranks.

    Reading one may open a file that the workers would then share, or move a generator.
    """
    size = len(dataset) if isinstance(dataset, Sized) else 0
    held = [size, fingerprint_of(list(_entries_of(dataset, _MOST_NESTED)))]
    everyones = compare(comm, held, "run.batches()")
    if len(everyones) == 1 or any(theirs != size for theirs, _ in everyones):  # The loader names a length.
        return

    def probe(index: int) -> Fingerprint | None:
        with (
            contextlib.suppress(Exception),
            GlobalSeeding("probe", reader.own_generators(dataset)) as seeding,
        ):
            return fingerprint_of(seeding.call(index, dataset.__getitem__, index))
        return None

    compare_ranks(comm, {}, None, {index: functools.partial(probe, index) for index in _some_of(range(size))})


def _entries_of(value: Any, depth: int) -> Iterator[Any]:
    """Some of those in a dataset's lists and arrays, such as its files or a `Subset`'s indices."""
    if isinstance(value, str | int):
        yield value
    elif isinstance(value, np.ndarray) or (type(value) is torch.Tensor and value.layout is torch.strided):
        yield _some_of(value) if value.ndim else None
    elif hasattr(type(value), "iloc"):  # A table of pandas.
        yield repr(_some_of(value.iloc, len(value)).to_numpy().tolist())
    elif depth and isinstance(value, list | tuple | range):
        for each in _some_of(value):
            yield from _entries_of(each, depth - 1)
    elif depth and hasattr(type(value), "__getitem__"):
        table = value if type(value) is dict else getattr(value, "__dict__", {})
        for each in itertools.islice(table.values(), _MOST_ATTRIBUTES):
            yield from _entries_of(each, depth - 1)


def _some_of(entries: Any, count: int | None = None) -> Any:
    return entries[:: (len(entries) if count is None else count) // _MOST_ENTRIES + 1]


def lookahead_of(steps: list[LoadedStep | Exception], limit: int) -> Lookahead:
    """An error counts as a step, and hides what lies beyond it."""
    good = [step for step in steps if isinstance(step, LoadedStep)]
    reaches_end = len(steps) == len(good) < limit
    schema = _schema_of(good[0].batch) if good and not isinstance(good[0].batch, Share) else None
    return Lookahead(len(steps), reaches_end, [step.fingerprint for step in good], schema)


def agree_on_lost_steps(
    comm: Communicator, own: Lookahead, upcoming: list[LoadedStep | Exception]
) -> Lookahead:
    """All ranks must pass over the same steps of an indexed dataset, though each finds them for itself."""
    kept = [step.after["steps"] - 1 for step in upcoming if isinstance(step, LoadedStep)]
    gathered = compare(comm, [kept + [None] * own.reaches_end, own.steps], "run.batches()")
    all_kept, all_steps = zip(*gathered, strict=True)
    for numbers in zip(*all_kept, strict=False):
        if len(set(numbers)) > 1:
            lost = min(number for number in numbers if number is not None)
            ranks = name_ranks([rank for rank, number in enumerate(numbers) if number != lost])
            raise DataError(
                f"No sample of batch {lost:,} could be read on {ranks}, though some could elsewhere. Check "
                "that every host has all the files, and that its storage works."
            )
    return Lookahead(min(all_steps), all(None in each for each in all_kept), [], None)


def agree_on_own_streams(comm: Communicator, own: Lookahead, step: int) -> Lookahead:
    """There is a step for as long as any rank has samples."""
    shown = own._replace(fingerprints=[]) if step else own
    lookaheads = [Lookahead(*theirs) for theirs in comm.exchange(shown, "run.batches()")]
    first = lookaheads[0].fingerprints
    same = [rank for rank, each in enumerate(lookaheads) if each.fingerprints == first]
    # Samples that are all alike, as a benchmark's are, show nothing.
    if len(same) > 1 and any(fingerprint != first[0] for fingerprint in first):
        raise UsageError(
            f"With sharded=True each rank needs its own data, but the stream gives {name_ranks(same)} the "
            "same samples. Leave out sharded=True, or split the stream by run.rank. Before sw.distribute, "
            "torch.distributed does not know the rank."
        )
    schema = next((each.schema for each in (own, *lookaheads) if each.schema), None)
    reaches_end = all(each.reaches_end for each in lookaheads)
    return Lookahead(max(each.steps for each in lookaheads), reaches_end, [], schema)


def agree_on_one_stream(comm: Communicator, own: Lookahead, step: int) -> Lookahead:
    """All ranks must have read the same. The fingerprints are rank 0's, since floats may differ a little."""
    lookaheads = [Lookahead(*theirs) for theirs in compare(comm, own._replace(schema=None), "run.batches()")]
    remedy = f"{_REMEDY} {_ON_THREADS}" if comm.backend == "threads" else _REMEDY
    for ahead, fingerprints in enumerate(zip(*(each.fingerprints for each in lookaheads), strict=False)):
        if others := _unlike_first(list(fingerprints)):
            raise UsageError(
                f"The stream's batch {step + ahead:,} is not the same on {others} as on rank 0. {remedy}"
            )
    steps = min(each.steps for each in lookaheads)
    ended = [rank for rank, each in enumerate(lookaheads) if each.reaches_end and each.steps == steps]
    if 0 < len(ended) < len(lookaheads):
        raise UsageError(
            f"The stream ends after {step + steps:,} batches only on {name_ranks(ended)}. {remedy}"
        )
    return Lookahead(steps, bool(ended), lookaheads[0].fingerprints, None)


def _schema_of(batch: Any) -> Any:
    """Enough JSON for a rank with no data at all to make an empty batch."""
    if isinstance(batch, torch.Tensor):
        return ["tensor", str(batch.dtype).removeprefix("torch."), list(batch.shape[1:])]
    if isinstance(batch, Mapping):
        return ["dict", *([key, _schema_of(batch[key])] for key in batch if isinstance(key, str | int))]
    if type(batch) in (list, tuple) and any(isinstance(item, torch.Tensor | Mapping) for item in batch):
        return ["list", *map(_schema_of, batch)]
    return ["list"]


def from_schema(schema: Any) -> Any:
    kind, *parts = schema or ["list"]
    if kind == "tensor":
        return torch.empty(0, *parts[1], dtype=getattr(torch, parts[0]))
    if kind == "dict":
        return {key: from_schema(each) for key, each in parts}
    return list(map(from_schema, parts))


def _unlike_first(fingerprints: list[Fingerprint | None]) -> str:
    """Names the ranks, if any, whose fingerprint is not rank 0's."""
    ranks = [rank for rank, each in enumerate(fingerprints) if not fingerprints_match(fingerprints[0], each)]
    return name_ranks(ranks) if ranks else ""
