"""The ranks' batches as one: for a graph strategy to compute the loss of, or as global tensors."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from shardwise._torch.tree import leaves_by_path
from shardwise._utils.wording import contrast
from shardwise.comm.calls import AllToAllRows, describe
from shardwise.comm.communicator import Communicator, all_to_few, compare
from shardwise.data.rows import (
    Rows,
    count_rows,
    fields_of,
    has_rows,
    map_fields,
    take_rows,
    to_device,
)
from shardwise.engine.batch_group import BatchGroup
from shardwise.engine.batch_tensor import from_local
from shardwise.engine.gather import all_gather_objects
from shardwise.errors import UsageError
from shardwise.layout import ShardSpec

_ROWS, _LIST, _SHARED = "rows of", "a list of rows", "one value for all rows,"


class GlobalBatch:
    def __init__(self, comm: Communicator, batch: Any, device: torch.device, label: str) -> None:
        """Every rank makes one, from its own rows or from None. No tensor moves yet."""
        self._comm, self._device = comm, device
        own = 0 if batch is None else count_rows(batch)
        fields = {} if batch is None else _named_fields(batch)
        descriptions = {
            path: describe_field(value, own) for path, value in fields.items() if own or not has_rows(value)
        }
        notes = compare(comm, [batch is not None, own, descriptions], label)
        self.exists = any(given for given, *_ in notes)
        self.spec = ShardSpec.of_counts([count for _, count, _ in notes], comm.world_size)
        self.rows = self.spec.length
        if not self.rows:
            return
        kinds = _agreed({rank: theirs for rank, (_, count, theirs) in enumerate(notes) if count})
        if 0 in self.spec.distinct_sizes:  # A rank with no rows need not know their structure.
            batch = self._with_structure(batch, kinds, [theirs for *_, theirs in notes], label)
        self._batch = to_device(batch, device)
        self._fields = fields_of(self._batch)
        self._split = [kind.startswith(_ROWS) for kind in kinds.values()]
        self._lists = {
            at: _joined(all_gather_objects(comm, self._fields[at], path, label, device))
            for at, (path, kind) in enumerate(kinds.items())
            if kind == _LIST
        }

    def _with_structure(
        self, batch: Any, kinds: dict[str, str], descriptions: list[dict[str, str]], label: str
    ) -> Any:
        """`batch`, or on a rank with no rows, another's without its rows.

        A value that every rank already has is not sent, so it may be any object.
        """
        common = {
            path
            for path, kind in kinds.items()
            if kind.startswith(_SHARED) and all(theirs.get(path) == kind for theirs in descriptions)
        }

        def without_common(whole: Any) -> Any:
            paths = iter(kinds)
            return map_fields(lambda value: torch.empty(0) if next(paths) in common else value, whole)

        has_own = self.spec.sizes[self._comm.rank] > 0
        blank = without_common(take_rows(batch, range(0))) if has_own else None
        blanks = itertools.compress(
            all_gather_objects(self._comm, blank, "batch", label, self._device), self.spec.sizes
        )
        if has_own:
            return batch
        own, paths = {} if batch is None else _named_fields(batch), iter(kinds)

        def keep_own(value: Any) -> Any:
            """An empty tensor that fits is kept too, since gradients may flow through it."""
            field = own.get(path := next(paths))
            fits = (
                isinstance(field, Tensor)
                and field.shape[:1] == (0,)
                and describe_field(field, 0) == kinds[path]
            )
            return field if fits or path in common else value

        return map_fields(keep_own, next(blanks))

    def as_global(self, group: BatchGroup) -> Any:
        """The global batch, in tensors of which this rank holds its own rows."""
        return self._with(lambda tensor: from_local(tensor, self.spec, group))

    def with_own_rows(self) -> tuple[Any, dict[str, ShardSpec]]:
        """The batch with its lists joined, and by path the tensors that hold only this rank's rows."""
        split = {id(value) for value in itertools.compress(self._fields, self._split)}
        batch = self._with(lambda tensor: tensor)
        found = leaves_by_path(batch, "batch").items()
        return batch, {path: self.spec for path, value in found if id(value) in split}

    def _with(self, change: Callable[[Tensor], Tensor]) -> Any:
        places = itertools.count()

        def changed(value: Any) -> Any:
            if (at := next(places)) in self._lists:
                return self._lists[at]
            return change(value) if self._split[at] else value

        return map_fields(changed, self._batch)


Needs = tuple[tuple[range, ...], ...]
"""For each rank, some ranges of rows, in order."""


def fetch_rows(comm: Communicator, tensor: Tensor, spec: ShardSpec, needs: Needs) -> list[Tensor]:
    """The rows in each of this rank's ranges."""
    mine, ranges, route = spec.ranges[comm.rank], needs[comm.rank], _route(spec, needs, comm.rank)

    def cut(rows: range) -> Tensor:
        return tensor[rows.start - mine.start :][: len(rows)]

    if route is None:
        return list(map(cut, ranges))
    # Ranges and ranks both come in the order of the rows, so what arrives is in that order too.
    received = tensor.new_empty(sum(map(len, ranges)), *tensor.shape[1:])
    if route.wants_all:
        comm.all_gather(received, tensor, counts=spec.sizes)
    else:
        sent = torch.cat([tensor[:0], *map(cut, route.outgoing)])
        all_to_few(comm, received, sent, route.rows)
    return list(received.split(list(map(len, ranges))))


class _Route(NamedTuple):
    wants_all: bool
    outgoing: list[range]
    rows: AllToAllRows


@functools.lru_cache(maxsize=64)
def _route(spec: ShardSpec, needs: Needs, rank: int) -> _Route | None:
    """None if every rank holds what it needs."""
    held = spec.ranges
    if all(_within(rows, own) == rows for own, theirs in zip(held, needs, strict=True) for rows in theirs):
        return None
    outgoing = [[_within(rows, held[rank]) for rows in theirs] for theirs in needs]
    return _Route(
        all(sum(map(len, theirs)) == spec.length for theirs in needs),
        [rows for theirs in outgoing for rows in theirs if rows],
        AllToAllRows(
            tuple(sum(map(len, theirs)) for theirs in outgoing),
            tuple(sum(len(_within(rows, theirs)) for rows in needs[rank]) for theirs in held),
            max(spec.sizes),
        ),
    )


def _within(rows: range, others: range) -> range:
    return range(max(rows.start, others.start), min(rows.stop, others.stop))


def _named_fields(batch: Any) -> dict[str, Any]:
    fields, places = fields_of(batch), itertools.count()
    numbered = leaves_by_path(map_fields(lambda _: next(places), batch), "batch")
    return {path: fields[at] for path, at in numbered.items()}


def describe_field(value: Any, rows: int) -> str:
    """What must be the same on every rank."""
    if isinstance(value, Rows) and any(
        isinstance(each, Tensor) for each in leaves_by_path(list(value), "").values()
    ):
        raise UsageError(
            "The batch has a list with a tensor for each row, which cannot be joined across the ranks. "
            'Pad them into one tensor, or use strategy="zero3" without run.join.'
        )
    if has_rows(value) and len(value) == rows:
        return (
            f"{_ROWS} {describe(value.dtype, ('*', *value.shape[1:]))}"
            if isinstance(value, Tensor)
            else _LIST
        )
    if isinstance(value, Tensor):
        return f"{_SHARED} {describe(value.dtype, value.shape)} with checksum {checksum(value)}"
    is_plain = isinstance(value, int | float | str | None)
    return (
        f"{_SHARED} {value!r:.200}"
        if is_plain
        else f"{_SHARED} {hashlib.sha1(cloudpickle.dumps(value)).hexdigest()}"
    )


def checksum(tensor: Tensor) -> str:
    data = tensor.detach().resolve_conj().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return hashlib.blake2b(data.data, digest_size=4).hexdigest()


def _agreed(descriptions: Mapping[int, dict[str, str]]) -> dict[str, str]:
    first = next(iter(descriptions.values()))
    for path in dict.fromkeys(itertools.chain(*descriptions.values())):
        if len(own := {each.get(path, "nothing") for each in descriptions.values()}) > 1:
            given = ((rank, f"gave {each.get(path, 'nothing')}") for rank, each in descriptions.items())
            remedy = (
                "Pad all ranks' rows to one shape"
                if all(each.startswith(_ROWS) for each in own)
                else "Give each field an entry for each row, or one value on all ranks"
            )
            raise UsageError(f"The ranks' batches cannot be joined at {path}: {contrast(given)}. {remedy}.")
    if any(list(each) != list(first) for each in descriptions.values()):
        raise UsageError("The ranks' batches have their fields in different orders. Build them alike.")
    return first


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return type(parts[0])(itertools.chain(*parts))
