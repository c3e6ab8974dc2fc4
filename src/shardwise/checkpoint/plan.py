"""A save's plan: which rank writes each piece of each tensor, and where in its file.

Its size does not grow with the ranks. Tensors that are split alike share a layout, a layout lists its pieces
as a few strided runs, and byte offsets are computed.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import numpy.typing as npt

from shardwise._utils.schema import Natural
from shardwise.checkpoint.tensors import Shape, TensorMeta

Numbers = npt.NDArray[np.int64]

Region = tuple[Shape, Shape]
"""A box of a tensor: its corner and its size."""


class Piece(NamedTuple):
    """A box of a tensor, stored in row-major order from `offset` in the file of `rank`."""

    rank: Natural
    offset: Natural
    start: tuple[Natural, ...]
    size: tuple[Natural, ...]


# --- Layouts ---


class BoxRun(NamedTuple):
    """Pieces of one size. Each repeat copies all the pieces so far, as a dimension of a strided view does."""

    size: tuple[Natural, ...]
    first: tuple[Natural, ...]
    """The first piece's rank, followed by its corner."""
    repeats: tuple[tuple[Natural, tuple[int, ...]], ...] = ()
    """Each is a count, and the step that is added to `first` from one copy to the next."""


Layout = tuple[BoxRun, ...]


def to_runs(writers: Mapping[Region, int]) -> Layout:
    """Joins neighbours that are a constant step apart, and then joins the resulting runs in the same way."""
    runs = [BoxRun(size, (writers[start, size], *start)) for start, size in sorted(writers, key=_size_first)]
    while True:
        joined, at = [], 0
        while at < len(runs):
            run, count = runs[at], 1
            step = _step(run, runs[at + 1]) if at + 1 < len(runs) else None
            while step and at + count < len(runs) and _step(runs[at + count - 1], runs[at + count]) == step:
                count += 1
            joined.append(run._replace(repeats=(*run.repeats, (count, step))) if step else run)
            at += count
        if len(joined) == len(runs):
            return tuple(runs)
        runs = joined


def _size_first(region: Region) -> tuple[Shape, Shape]:
    return region[1], region[0]


def _step(run: BoxRun, following: BoxRun) -> tuple[int, ...] | None:
    if run.size != following.size or run.repeats != following.repeats:
        return None
    return tuple(map(int.__sub__, following.first, run.first))


class _Table:
    """A layout with a row for each piece, in the order of the ranks."""

    def __init__(self, layout: Layout) -> None:
        width = 2 * len(layout[0].size) + 1 if layout else 1
        parts = [np.empty((0, width), np.int64)]
        for size, first, repeats in layout:
            rows = np.array([(*first, *size)], np.int64)
            for count, step in repeats:
                steps = np.arange(count)[:, None, None] * np.array([*step, *[0] * len(size)], np.int64)
                rows = (steps + rows).reshape(-1, width)
            parts.append(rows)
        rows = np.concatenate(parts)
        rows = rows[rows[:, 0].argsort(kind="stable")]
        self.ranks = np.ascontiguousarray(rows[:, 0])
        self.starts, self.sizes = np.split(rows[:, 1:], 2, axis=1)
        self._before = np.concatenate([[0], self.sizes.prod(axis=1).cumsum()])
        """The elements in all earlier rows."""
        self._overlapping: dict[tuple[Region, ...], list[int]] = {}

    def rows_of(self, rank: int) -> range:
        return range(self.ranks.searchsorted(rank), self.ranks.searchsorted(rank, "right"))

    def elements_of(self, ranks: Numbers) -> Numbers:
        first, end = self.ranks.searchsorted(ranks), self.ranks.searchsorted(ranks, "right")
        return np.asarray(self._before[end] - self._before[first])

    def elements_before(self, row: int) -> int:
        """In the earlier rows of the same rank."""
        return int(self._before[row] - self._before[self.ranks.searchsorted(self.ranks[row])])

    def region(self, row: int) -> Region:
        return tuple(self.starts[row].tolist()), tuple(self.sizes[row].tolist())

    def overlapping(self, regions: tuple[Region, ...]) -> list[int]:
        if regions not in self._overlapping:
            found = np.zeros(len(self.ranks), bool)
            for start, size in regions if len(found) else ():
                found |= ((self.starts < np.add(start, size)) & (self.starts + self.sizes > start)).all(
                    axis=1
                )
            self._overlapping[regions] = np.flatnonzero(found).tolist()
        return self._overlapping[regions]


# --- Plans ---


class PlannedTensor(msgspec.Struct, frozen=True, omit_defaults=True):
    dtype: str
    shape: tuple[Natural, ...]
    layout: Natural
    shift: Natural = 0
    """Added to the layout's ranks. It picks a replica, or a pipeline's stage."""


class _PlanFields(msgspec.Struct):
    layouts: list[Layout]
    tensors: dict[str, PlannedTensor]


class SavePlan:
    """A rank's pieces lie end to end: the widest type first, then by name, then in the layout's order."""

    def __init__(self, layouts: Sequence[Layout], tensors: Mapping[str, PlannedTensor]) -> None:
        self._layouts, self._tensors = list(layouts), dict(tensors)
        self.metas = {name: TensorMeta.parse(each.dtype, each.shape) for name, each in tensors.items()}
        self._order = sorted(tensors, key=lambda name: (-self.metas[name].dtype.itemsize, name))
        self._places = {name: place for place, name in enumerate(self._order)}
        self._table = functools.cache(lambda layout: _Table(self._layouts[layout]))
        self._offsets = functools.lru_cache(maxsize=4096)(self._compute_offsets)

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        saved = msgspec.convert(fields, _PlanFields)
        return cls(saved.layouts, saved.tensors)

    def as_json(self) -> dict[str, Any]:
        return {"layouts": self._layouts, "tensors": msgspec.to_builtins(self._tensors)}

    def check(self, world_size: int, nbytes: int) -> None:
        """Raises `ValueError` unless the pieces fit their tensors, and files of `nbytes` in all."""
        if sum(meta.nbytes for meta in self.metas.values()) > nbytes:
            raise ValueError("the tensors are larger than the files")
        last_ranks: dict[tuple[int, Shape], int] = {}
        for name, tensor in self._tensors.items():
            if tensor.layout >= len(self._layouts):
                raise ValueError(f"{name} has no layout")
            if (key := (tensor.layout, tensor.shape)) not in last_ranks:
                last_ranks[key] = _last_rank(name, self._layouts[tensor.layout], tensor.shape)
            if last_ranks[key] + tensor.shift >= world_size:
                raise ValueError(f"a piece of {name} is out of bounds")

    def nbytes_of(self, rank: int) -> int:
        return int(self._offsets(rank)[-1])

    def regions_of(self, rank: int) -> list[tuple[str, Region]]:
        """What `rank` writes, in the order of its file."""
        names = [self._order[place] for place in np.flatnonzero(np.diff(self._offsets(rank)))]
        return [(name, region) for name in names for region in self.regions_in(name, rank)]

    def regions_in(self, name: str, rank: int) -> list[Region]:
        """What `rank` writes of one tensor."""
        tensor = self._tensors[name]
        table = self._table(tensor.layout)
        return list(map(table.region, table.rows_of(rank - tensor.shift)))

    def writers(self, name: str) -> list[int]:
        tensor = self._tensors[name]
        return [rank + tensor.shift for rank in np.unique(self._table(tensor.layout).ranks).tolist()]

    def pieces(self, name: str, regions: Iterable[Region]) -> list[Piece]:
        """Those that overlap `regions`. Their offsets count from the first piece in each file."""
        tensor, itemsize = self._tensors[name], self.metas[name].dtype.itemsize
        table, found = self._table(tensor.layout), []
        for row in table.overlapping(tuple(regions)):
            rank = int(table.ranks[row]) + tensor.shift
            offset = int(self._offsets(rank)[self._places[name]]) + table.elements_before(row) * itemsize
            found.append(Piece(rank, offset, *table.region(row)))
        return found

    def _compute_offsets(self, rank: int) -> Numbers:
        """Where each tensor's pieces begin in one file, and where the last ends."""
        sizes = np.zeros(len(self._order) + 1, np.int64)
        for layout, (places, shifts, itemsizes) in self._by_layout.items():
            sizes[places + 1] = self._table(layout).elements_of(rank - shifts) * itemsizes
        return sizes.cumsum()

    @functools.cached_property
    def _by_layout(self) -> dict[int, Numbers]:
        rows: dict[int, list[tuple[int, int, int]]] = {}
        for name, tensor in self._tensors.items():
            row = self._places[name], tensor.shift, self.metas[name].dtype.itemsize
            rows.setdefault(tensor.layout, []).append(row)
        return {layout: np.array(each, np.int64).T for layout, each in rows.items()}


def _last_rank(name: str, layout: Layout, shape: Shape) -> int:
    """Checks a layout against a shape, without listing its pieces."""
    last = elements = 0
    for size, first, repeats in layout:
        widths = {len(size) + 1, len(first), *(len(step) for _, step in repeats)}
        if widths != {len(shape) + 1} or not all(size) or any(count < 2 for count, _ in repeats):
            raise ValueError(f"a piece of {name} is out of bounds")
        moves = [[(count - 1) * step[axis] for count, step in repeats] for axis in range(len(first))]
        lowest = [at + sum(m for m in along if m < 0) for at, along in zip(first, moves, strict=True)]
        rank, *corner = (at + sum(m for m in along if m > 0) for at, along in zip(first, moves, strict=True))
        if min(lowest) < 0 or any(at + n > limit for at, n, limit in zip(corner, size, shape, strict=True)):
            raise ValueError(f"a piece of {name} is out of bounds")
        last = max(last, rank)
        elements += math.prod(size) * math.prod(count for count, _ in repeats)
    if elements != math.prod(shape):
        raise ValueError(f"the pieces of {name} do not add up")
    return last
