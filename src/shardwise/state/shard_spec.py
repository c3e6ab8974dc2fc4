"""Describes which shard of a parameter each rank holds."""

import math
from functools import cached_property
from typing import Literal, Protocol

from torch import Tensor

from shardwise.comm.communicator import Communicator
from shardwise.layout import Box, Mesh, Shard, chunk, local_boxes, local_shape
from shardwise.plan import ParamLayout, stage_mesh


class ShardSpec(Protocol):
    """How a tensor is sharded over the ranks. Two are equal if every rank has the same shard under both."""

    shape: tuple[int, ...]
    boxes: list[Box]
    is_first: bool
    reduce_group: object
    """The same for all tensors that `all_reduce` over the same ranks."""

    def part_of(self, whole: Tensor) -> Tensor: ...

    def gather(self, local: Tensor) -> Tensor: ...

    def all_reduce(self, own: Tensor, op: Literal["sum", "max"]) -> None:
        """Reduces over a set of ranks that holds every shard."""

    def broadcast(self, whole: Tensor) -> None:
        """Gives the first rank's values to all that must have the same."""


class PlannedSpec:
    """Under a solved plan, a rank computes with a piece of the parameter, and holds some rows of that."""

    def __init__(self, layout: ParamLayout, mesh: Mesh, comm: Communicator) -> None:
        self.layout, self.shape, self.comm = layout, layout.shape, comm
        self.reduce_group: object = comm
        self._mesh = stage_mesh(mesh)
        # A scalar has no empty shard, so every stage keeps it.
        self.holders = layout.holders if layout.shape else tuple(range(mesh.size // self._mesh.size))
        self._key = (layout.shape, layout.compute, layout.sharded, self.holders, mesh)
        self.is_held = comm.rank // self._mesh.size in self.holders
        self.piece = self._piece(comm.rank)
        self.rows = self._rows(comm.rank)
        self.local_shape = self._local_shape(comm.rank)
        self.boxes = self._boxes(comm.rank)
        self.is_first = self._is_first(comm.rank)
        """Whether this is the first of the ranks that hold the same shard."""
        place = self._mesh.coordinates(comm.rank % self._mesh.size)
        self.part = str([self.holders, self.is_held, [(axis, place[axis]) for axis in self._split_axes]])
        """Equal on the ranks that hold the same shard."""
        parts = math.prod(self._mesh.shape[axis] for axis in self._split_axes)
        self.has_replicas = parts < len(self.holders) * self._mesh.size

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, PlannedSpec) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def part_of(self, whole: Tensor) -> Tensor:
        """This rank's shard of a tensor of the parameter's shape. It may share memory with it."""
        if len(self.boxes) == 1:
            return whole[_slices(self.boxes[0].start, self.boxes[0].size)]
        local = whole.new_empty(self.local_shape)
        for start, size, local_start in self.boxes:
            local[_slices(local_start, size)] = whole[_slices(start, size)]
        return local

    def gather(self, local: Tensor) -> Tensor:
        """A new whole tensor, from every rank's shard. Every rank must call it."""
        whole = local.new_empty(self.shape)
        if self._is_everywhere:
            return whole.copy_(local)
        counts = [math.prod(shape) if boxes else 0 for shape, boxes in self._sources]
        joined = local.new_empty(sum(counts))
        self.comm.all_gather(joined, local.reshape(-1)[: counts[self.comm.rank]], counts=counts)
        for part, (shape, boxes) in zip(joined.split(counts), self._sources, strict=True):
            for start, size, local_start in boxes:
                whole[_slices(start, size)] = part.view(shape)[_slices(local_start, size)]
        return whole

    def all_reduce(self, own: Tensor, op: Literal["sum", "max"]) -> None:
        self.comm.all_reduce(own, op)

    def broadcast(self, whole: Tensor) -> None:
        self.comm.broadcast(whole)

    @cached_property
    def _sources(self) -> list[tuple[tuple[int, ...], list[Box]]]:
        ranks = range(self.comm.world_size)
        return [(self._local_shape(r), self._boxes(r) if self._is_first(r) else []) for r in ranks]

    @cached_property
    def _split_axes(self) -> list[int]:
        along = enumerate(self.layout.compute)
        return [axis for axis, each in along if isinstance(each, Shard) or axis in self.layout.sharded]

    @property
    def _is_everywhere(self) -> bool:
        return not self._split_axes and len(self.holders) * self._mesh.size == self.comm.world_size

    def _piece(self, rank: int) -> tuple[int, ...]:
        stage, place = divmod(rank, self._mesh.size)
        piece = local_shape(self.shape, self.layout.compute, self._mesh, place)
        return piece if stage in self.holders else (0, *piece[1:])

    def _rows(self, rank: int) -> range:
        """The sharding axes split the rows together, as one axis."""
        coordinates, parts, index = self._mesh.coordinates(rank % self._mesh.size), 1, 0
        for axis in self.layout.sharded:
            parts, index = parts * self._mesh.shape[axis], index * self._mesh.shape[axis] + coordinates[axis]
        return chunk(self._piece(rank)[0], parts, index) if self.shape else range(1)

    def _local_shape(self, rank: int) -> tuple[int, ...]:
        return (len(self._rows(rank)), *self._piece(rank)[1:]) if self.shape else ()

    def _boxes(self, rank: int) -> list[Box]:
        boxes = local_boxes(self.shape, self.layout.compute, self._mesh, rank % self._mesh.size)
        if not self.shape:
            return boxes
        rows, kept = self._rows(rank), []
        for start, size, at in boxes:
            first, stop = max(at[0], rows.start), min(at[0] + size[0], rows.stop)
            if first < stop:
                corner = (start[0] + first - at[0], *start[1:])
                kept.append(Box(corner, (stop - first, *size[1:]), (first - rows.start, *at[1:])))
        return kept

    def _is_first(self, rank: int) -> bool:
        stage, place = divmod(rank, self._mesh.size)
        along = enumerate(self._mesh.coordinates(place))
        return stage == self.holders[0] and all(at == 0 or axis in self._split_axes for axis, at in along)


def _slices(start: tuple[int, ...], size: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(first, first + length) for first, length in zip(start, size, strict=True))
