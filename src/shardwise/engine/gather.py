"""All-gathers the ranks' rows of a tensor, or of a nested result."""

import itertools
from typing import Any

import torch
from torch import Tensor

from shardwise._utils.wording import contrast
from shardwise.comm.calls import describe
from shardwise.comm.communicator import Communicator
from shardwise.comm.staging import to_bytes, to_tensor
from shardwise.data.rows import fields_of, map_fields, mark_rows
from shardwise.engine.serialization import Reader, Writer
from shardwise.errors import UsageError


def join_rows(comm: Communicator, tensor: Tensor, device: torch.device) -> Tensor:
    """A rank with no rows need not know their shape or dtype. A scalar counts as one row."""
    tensor = torch.atleast_1d(tensor.detach()).to(device)
    forms = comm.exchange([str(tensor.dtype).removeprefix("torch."), *tensor.shape], "gather()")
    counts = [form[1] for form in forms]
    rows = {
        rank: (getattr(torch, dtype), tuple(shape))
        for rank, (dtype, count, *shape) in enumerate(forms)
        if count
    }
    if len(set(rows.values())) > 1:
        deeds = ((rank, f"gave {describe(dtype, ('*', *shape))}") for rank, (dtype, shape) in rows.items())
        raise UsageError(f"Cannot join rows that differ: {contrast(deeds)}. Pad them to one shape and dtype.")
    if not rows:
        return tensor.clone()
    dtype, shape = next(iter(rows.values()))
    joined = tensor.new_empty((sum(counts), *shape), dtype=dtype)
    comm.all_gather(joined, tensor if len(tensor) else joined[:0], counts=counts)
    return joined


def join_results(comm: Communicator, result: Any, rows: int, device: torch.device) -> Any:
    """Joins each tensor and list in a nested result. A rank with no rows learns its form from another."""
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
        raise UsageError("The ranks' predictions differ in form. Return the same fields on every rank.")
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
    note: int | str
    try:
        message = Writer(value, name)
        note = len(message.data)
    except UsageError as error:
        note = f"{label} cannot send rank {comm.rank}'s {name} to the other ranks: {error}"
    counts = _raise_any(comm.exchange(note, label))
    joined = torch.empty(sum(counts), dtype=torch.uint8)
    comm.all_gather(joined, to_tensor(message.data), counts=counts)

    reader, found, problem = Reader(message.classes, device), [], None
    try:
        for piece in joined.split(counts):
            found.append(reader.read(to_bytes(piece)))
    except UsageError as error:
        problem = f"In {label}, rank {comm.rank} cannot read rank {len(found)}'s {name}: {error}"
    _raise_any(comm.exchange(problem, label))
    return found


def _raise_any(notes: list[Any]) -> list[Any]:
    """A note that is a string is a rank's error."""
    for note in notes:
        if isinstance(note, str):
            raise UsageError(note)
    return notes
