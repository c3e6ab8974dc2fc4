"""The exchanges by which the ranks check that their data agrees, and find how many steps they have."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from shardwise._utils.wording import contrast, name_ranks
from shardwise.data.loader.source import Mark, Step, are_alike
from shardwise.errors import DataError, UsageError

_REMEDY = (
    "Give every rank the same dataset, in the same order, and run.batches will split it. "
    "If each rank has its own part, pass sharded=True."
)
_ON_THREADS = "These ranks are threads: build the stream on each, or they may take rows from one another."
_REREADINGS = 24


class Peers(Protocol):
    rank: int
    world_size: int
    backend: str

    def exchange(self, value: Any, label: str) -> list[Any]: ...


class Outlook(NamedTuple):
    """The steps that a rank is sure to have."""

    steps: int
    reaches_end: bool
    marks: list[Mark | None]
    form: Any


def introduce(
    comm: Peers, facts: dict[str, Any], steps: int | None, probes: Mapping[int, Callable[[], Mark | None]]
) -> list[int | None]:
    """Checks that the ranks have the same facts and samples. Returns each one's `steps`."""
    marks = [probe() for probe in probes.values()]
    everyones = comm.exchange([facts, steps, marks], "the first batch of run.batches()")
    for name in facts:
        values = [theirs[0].get(name) for theirs in everyones]
        if any(value != values[0] for value in values):
            remedy = _REMEDY if name == "size" else "Make the same calls on every rank."
            found = contrast((rank, f"gave {name}={value}") for rank, value in enumerate(values))
            raise UsageError(f"The ranks' batches differ: {found}. {remedy}")

    for number, (index, probe) in enumerate(probes.items()):
        theirs = [each[2][number] for each in everyones]
        if None not in theirs and (others := _unlike_first(theirs)):
            # A dataset with a generator of its own gives another sample each time, which proves nothing.
            is_steady = all(are_alike(probe(), marks[number]) for _ in range(_REREADINGS))
            if all(comm.exchange(is_steady, "the first batch of run.batches()")):
                raise UsageError(f"Sample {index:,} is not the same on {others} as on rank 0. {_REMEDY}")
            break
    return [theirs[1] for theirs in everyones]


def outlook_of(steps: list[Step | Exception], limit: int) -> Outlook:
    """An error counts as a step, and hides what lies beyond it."""
    good = [step for step in steps if isinstance(step, Step)]
    reaches_end = len(steps) == len(good) < limit
    return Outlook(
        len(steps), reaches_end, [step.mark for step in good], form_of(good[0].batch) if good else None
    )


def agree_on_lost_steps(comm: Peers, upcoming: list[Step | Exception], limit: int) -> Outlook:
    """All ranks must pass over the same steps of an indexed dataset, though each finds them for itself."""
    own = outlook_of(upcoming, limit)
    kept = [step.after["steps"] - 1 for step in upcoming if isinstance(step, Step)]
    everyones = comm.exchange([kept + [None] * own.reaches_end, own.steps], "run.batches()")
    for numbers in zip(*(theirs[0] for theirs in everyones), strict=False):
        if len(set(numbers)) > 1:
            lost = min(number for number in numbers if number is not None)
            ranks = name_ranks([rank for rank, number in enumerate(numbers) if number != lost])
            raise DataError(
                f"No sample of batch {lost:,} could be read on {ranks}, though some could elsewhere. Check "
                "that every host has all the files, and that its storage works."
            )
    ends = all(None in theirs[0] for theirs in everyones)
    return Outlook(min(theirs[1] for theirs in everyones), ends, [], None)


def agree_on_own_streams(comm: Peers, own: Outlook, step: int) -> Outlook:
    """There is a step for as long as any rank has rows."""
    shown = own._replace(marks=[]) if step else own
    outlooks = [Outlook(*theirs) for theirs in comm.exchange(shown, "run.batches()")]
    first = outlooks[0].marks
    same = [rank for rank, each in enumerate(outlooks) if each.marks == first]
    # Samples that are all alike, as a benchmark's are, show nothing.
    if len(same) > 1 and any(mark != first[0] for mark in first):
        raise UsageError(
            f"With sharded=True each rank needs its own data, but the stream gives {name_ranks(same)} the "
            "same samples. Leave out sharded=True, or split the stream by run.rank. Before sw.distribute, "
            "torch.distributed does not know the rank."
        )
    form = next((each.form for each in (own, *outlooks) if each.form), None)
    return Outlook(max(each.steps for each in outlooks), all(each.reaches_end for each in outlooks), [], form)


def agree_on_one_stream(comm: Peers, own: Outlook, step: int) -> Outlook:
    """All ranks must have read the same. The fingerprints are rank 0's, since floats may differ a little."""
    outlooks = [Outlook(*theirs) for theirs in comm.exchange(own._replace(form=None), "run.batches()")]
    remedy = f"{_REMEDY} {_ON_THREADS}" if comm.backend == "threads" else _REMEDY
    for ahead, marks in enumerate(zip(*(each.marks for each in outlooks), strict=False)):
        if others := _unlike_first(list(marks)):
            raise UsageError(
                f"The stream's batch {step + ahead:,} is not the same on {others} as on rank 0. {remedy}"
            )
    steps = min(each.steps for each in outlooks)
    ended = [rank for rank, each in enumerate(outlooks) if each.reaches_end and each.steps == steps]
    if 0 < len(ended) < len(outlooks):
        raise UsageError(
            f"The stream ends after {step + steps:,} batches only on {name_ranks(ended)}. {remedy}"
        )
    return Outlook(steps, bool(ended), outlooks[0].marks, None)


def form_of(batch: Any) -> Any:
    """Enough JSON for a rank with no data at all to make an empty batch."""
    if isinstance(batch, torch.Tensor):
        return ["tensor", str(batch.dtype).removeprefix("torch."), list(batch.shape[1:])]
    if isinstance(batch, Mapping):
        return [
            "dict",
            *([key, form_of(value)] for key, value in batch.items() if isinstance(key, str | int)),
        ]
    if type(batch) in (list, tuple) and any(isinstance(item, torch.Tensor | Mapping) for item in batch):
        return ["list", *map(form_of, batch)]
    return ["list"]


def empty_batch(form: Any) -> Any:
    kind, *parts = form or ["list"]
    if kind == "tensor":
        return torch.empty(0, *parts[1], dtype=getattr(torch, parts[0]))
    return (
        {key: empty_batch(each) for key, each in parts} if kind == "dict" else list(map(empty_batch, parts))
    )


def _unlike_first(marks: list[Mark | None]) -> str:
    ranks = [rank for rank, mark in enumerate(marks) if not are_alike(marks[0], mark)]
    return name_ranks(ranks) if ranks else ""
