"""All-gathers the ranks' rows of a tensor, or nested results and batches."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise._utils.wording import contrast
from shardwise.comm.calls import describe
from shardwise.comm.communicator import Communicator, compare, exchange_bytes
from shardwise.data.rows import fields_of, map_fields, mark_rows
from shardwise.engine.serialization import Reader, Writer
from shardwise.errors import UsageError

_VALUE, _ERROR = b"v", b"e"
"""The first byte of what a rank sends, which says what the rest is."""


def join_rows(comm: Communicator, tensor: Tensor, device: torch.device) -> Tensor:
    """A rank with no rows need not know their shape or dtype. A scalar counts as one row."""
    tensor = torch.atleast_1d(tensor.detach()).to(device)
    notes = comm.exchange([str(tensor.dtype).removeprefix("torch."), *tensor.shape], "gather()")
    counts = [note[1] for note in notes]
    rows = {
        rank: (getattr(torch, dtype), tuple(shape))
        for rank, (dtype, count, *shape) in enumerate(notes)
        if count
    }
    if len(set(rows.values())) > 1:
        given = ((rank, f"gave {describe(dtype, ('*', *shape))}") for rank, (dtype, shape) in rows.items())
        raise UsageError(f"Cannot join rows that differ: {contrast(given)}. Pad them to one shape and dtype.")
    if not rows:
        return tensor.clone()
    dtype, shape = next(iter(rows.values()))
    joined = tensor.new_empty((sum(counts), *shape), dtype=dtype)
    comm.all_gather(joined, tensor if len(tensor) else joined[:0], counts=counts)
    return joined


def join_results(comm: Communicator, result: Any, rows: int, device: torch.device) -> Any:
    """Joins each tensor and list in a nested result. A rank with no rows learns what those are."""
    result = mark_rows(result, rows)
    fields = fields_of(result) if rows else []
    for field in fields:
        if not (field.ndim if isinstance(field, Tensor) else isinstance(field, list | tuple | None)):
            kind = "a scalar" if isinstance(field, Tensor | int | float) else f"a {type(field).__name__}"
            raise UsageError(
                f"predict joins the ranks' rows, and {kind} has none. Return tensors or lists with an entry "
                "for each row, such as the logits, and no cache (use_cache=False). "
                "For a mean, use run.evaluate."
            )
    skeleton = map_fields(lambda field: torch.empty(0) if isinstance(field, Tensor) else field, result)
    everyone = all_gather_objects(comm, skeleton if rows else None, "result", "predict()", device)
    skeletons = list(itertools.compress(everyone, comm.exchange(rows, "predict()")))
    if not skeletons:
        raise UsageError("No rank had a row to predict for. Pass a batch that is not empty.")
    if len({tuple(map(type, fields_of(skeleton))) for skeleton in skeletons}) > 1:
        raise UsageError("The ranks' predictions differ in structure. Return the same fields on every rank.")
    columns, own = zip(*map(fields_of, skeletons), strict=True), iter(fields)

    def join(field: Any) -> Any:
        column, mine = next(columns), next(own, field)
        if isinstance(field, Tensor):
            return join_rows(comm, mine, device)
        return None if field is None else type(field)(item for part in column for item in part)

    return map_fields(join, skeletons[0])


def all_gather_objects(
    comm: Communicator, value: object, name: str, label: str, device: torch.device
) -> list[Any]:
    """Every rank's `value`, which errors call `name`. If it fails on one rank, it raises on all."""
    try:
        message = Writer(value, name)
        own = _VALUE + message.data
    except UsageError as error:
        text = f"{label} cannot send rank {comm.rank}'s {name} to the other ranks: {error}"
        own = _ERROR + text.encode(errors="backslashreplace")
    notes = exchange_bytes(comm, own, label)
    _raise_any(note[1:].decode() for note in notes if note.startswith(_ERROR))

    reader, found, problem = Reader(message.classes, device), [], None
    try:
        for note in notes:
            found.append(reader.read(note[1:]))
    except UsageError as error:
        problem = f"In {label}, rank {comm.rank} cannot read rank {len(found)}'s {name}: {error}"
    _raise_any(compare(comm, problem, label))
    return found


def _raise_any(problems: Iterable[str | None]) -> None:
    if problem := next(filter(None, problems), None):
        raise UsageError(problem)
