"""A batch is tensors, nested in mappings, sequences and dataclasses. Its rows run along dimension 0."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise._torch.tree import leaves, map_leaves, same_type
from shardwise.errors import UsageError


class Rows(list[Any]):
    """A list with an entry for each row, such as images of different sizes. Any other list of tensors is
    a list of fields."""


class BatchSplit(NamedTuple):
    """What is known of the last batch from `run.batches`, which its tensors do not show."""

    is_uneven: bool = False
    """Whether the ranks got different numbers of samples."""
    samples: int | None = None
    """How many this rank got. A `collate_fn` may have packed them into fewer rows."""


def mark_rows(batch: Any, count: int) -> Any:
    """`batch`, known to have `count` rows, with the lists that hold an entry for each of them marked."""

    def mark(items: Any) -> Any:
        fields = [field for field in fields_of(items) if isinstance(field, Tensor | np.ndarray | Rows)]
        are_columns = all(has_rows(field) and len(field) == count for field in fields)
        has_marks = any(isinstance(field, Rows) for field in fields)
        return Rows(items) if len(items) == count and not (are_columns or has_marks) else items

    if all(has_rows(field) and len(field) == count for field in fields_of(batch)):
        return batch
    return _map_lists(mark, batch)


def map_fields(change: Callable[[Any], Any], batch: Any) -> Any:
    """`batch` with each field changed. A list of plain values, such as file names, is one field."""
    return map_leaves(change, batch, _is_field)


def fields_of(batch: Any) -> list[Any]:
    return leaves(batch, _is_field)


def has_rows(field: object) -> bool:
    return field.ndim > 0 if isinstance(field, Tensor | np.ndarray) else isinstance(field, list | tuple)


def count_rows(batch: Any) -> int:
    """The length of the first tensor, or failing that, of the first list."""
    fields = [field for field in fields_of(batch) if has_rows(field)]
    if not fields:
        raise UsageError(
            f"Cannot count the rows of a batch of type {type(batch).__name__}. "
            "Pass a tensor, or tensors in a dict, list, tuple or dataclass."
        )
    if marked := [field for field in fields if isinstance(field, Rows)]:
        return len(marked[0])
    _map_lists(_refuse_ragged, batch)
    return len(min(fields, key=lambda field: isinstance(field, list | tuple)))


def take_rows(batch: Any, rows: range) -> Any:
    """Fields of another length, such as class weights, belong to all rows and are kept whole."""
    total = count_rows(batch)
    return map_fields(lambda f: cut_rows(f, rows) if has_rows(f) and len(f) == total else f, batch)


def emptied(batch: Any) -> Any:
    """A batch of the same structure with no rows."""
    return map_fields(lambda field: cut_rows(field, range(0)) if has_rows(field) else field, batch)


def map_batch_tensors(change: Callable[[Tensor], Tensor], batch: Any) -> Any:
    def visit(field: Any) -> Any:
        if isinstance(field, Rows):
            return Rows(map_batch_tensors(change, row) for row in field)
        return change(field) if isinstance(field, Tensor) else field

    return map_fields(visit, batch)


def to_device(batch: Any, device: torch.device) -> Any:
    is_there = all(
        f.device == device if isinstance(f, Tensor) else not isinstance(f, Rows) for f in fields_of(batch)
    )
    return batch if is_there else map_batch_tensors(lambda tensor: tensor.to(device), batch)


def cut_rows(field: Any, rows: range) -> Any:
    part = field[rows.start : rows.stop]
    return Rows(part) if isinstance(field, Rows) else part


def _refuse_ragged(items: Any) -> Any:
    lengths = {len(item) for item in items if isinstance(item, Tensor) and item.ndim}
    if isinstance(items, list) and len(lengths) > 1:
        raise UsageError(
            f"The batch has a list of tensors of lengths {sorted(lengths)}, which could be its rows or its "
            "fields. Pad rows into one tensor or take them from run.batches; put fields in a dict or tuple."
        )
    return items


def _map_lists(change: Callable[[Any], Any], batch: Any) -> Any:
    """`batch` with each list or plain tuple of fields changed, the innermost first."""

    def rebuild(sequence: Any, items: list[Any]) -> Any:
        rebuilt = same_type(sequence, items)
        return rebuilt if hasattr(sequence, "_fields") else change(rebuilt)

    return map_leaves(lambda field: field, batch, _is_field, rebuild)


def _is_field(value: object) -> bool:
    if isinstance(value, list | tuple):
        return isinstance(value, Rows) or not _holds_arrays(value)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return not (is_record or isinstance(value, Mapping))


def _holds_arrays(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    if isinstance(value, Mapping):
        return any(map(_holds_arrays, value.values()))
    return isinstance(value, Tensor | np.ndarray) or dataclasses.is_dataclass(value)
