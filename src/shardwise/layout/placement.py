"""Meshes of ranks, how a tensor lies along each of their axes, and the shapes of the pieces.

This is plain arithmetic, so that planning needs no torch.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias, cast

from shardwise.errors import UsageError

# --- Meshes ---


@dataclass(frozen=True)
class Mesh:
    """Named axes and their sizes. Ranks fill it in row-major order: the last axis holds neighbours."""

    names: tuple[str, ...]
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(set(self.names)) != len(self.shape) or any(size < 1 for size in self.shape):
            raise UsageError(
                f"A mesh needs one distinct name and a positive size for each axis, "
                f"not names {self.names} and sizes {self.shape}."
            )

    @classmethod
    def of(cls, **axes: int) -> "Mesh":
        return cls(tuple(axes), tuple(axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def coordinates(self, rank: int) -> tuple[int, ...]:
        return tuple(rank // self._stride(axis) % size for axis, size in enumerate(self.shape))

    def peers(self, rank: int, axis: int) -> range:
        """The ranks that differ from `rank` along `axis` alone, `rank` among them."""
        stride = self._stride(axis)
        first = rank - self.coordinates(rank)[axis] * stride
        return range(first, first + self.shape[axis] * stride, stride)

    def _stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in zip(self.names, self.shape, strict=True))


# --- Placements, each along one mesh axis. A layout is one placement for each axis. ---

PartialOp: TypeAlias = Literal["sum", "avg", "max", "min"]


def chunk(size: int, parts: int, index: int) -> range:
    """Part `index` of `size` items. As in DTensor, parts are rounded up, so the last may be empty."""
    step = -(-size // parts)
    return range(min(index * step, size), min((index + 1) * step, size))


@dataclass(frozen=True)
class Replicate:
    """Every rank holds the whole tensor."""

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True)
class Shard:
    """Each rank holds a `chunk` of dimension `dim`.

    The dimension is read as `(groups, items, block)`, and it is the items that are sharded. So
    `block=64` splits 9 heads of 64 as 5 and 4, and `groups=3` splits each of a fused Q, K and V.

    If an earlier axis has cut the dimension only between those groups, this one splits each group that is
    left. So one axis can split the rows of a flattened (batch, sequence), and a later one each row.
    """

    dim: int
    groups: int = 1
    block: int = 1

    def __str__(self) -> str:
        plain = self.groups == self.block == 1
        return f"S{self.dim}" if plain else f"S{self.dim}[{self.groups},*,{self.block}]"


@dataclass(frozen=True)
class Partial:
    """The tensor is the reduction by `op` of the whole-shaped pieces that the ranks hold."""

    op: PartialOp = "sum"

    def __str__(self) -> str:
        return f"P({self.op})"


Placement: TypeAlias = Replicate | Shard | Partial
Layout: TypeAlias = tuple[Placement, ...]

_WRITTEN = re.compile(r"R|S(\d{1,2})(?:\[([1-9]\d{0,17}),\*,([1-9]\d{0,17})\])?|P\((sum|avg|max|min)\)")


def parse_placement(text: str) -> Placement:
    """The inverse of `str`."""
    match = _WRITTEN.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{text[:40]!r} is no placement. Write R, or S and a dimension, such as S0.")
    dim, groups, block, op = match.groups()
    if dim:
        return Shard(int(dim), int(groups or 1), int(block or 1))
    return Partial(cast(PartialOp, op)) if op else Replicate()


# --- The shapes of the pieces under a layout ---

Shape: TypeAlias = tuple[int, ...]


def local_shape(shape: Sequence[int], layout: Layout, mesh: Mesh, rank: int) -> Shape:
    """The shape of the piece that `rank` holds. Rank 0's is the largest in every dimension."""
    check_layout(shape, layout, mesh)
    sizes, layout = list(shape), localised(shape, layout, mesh, rank)
    for placement, parts, index in zip(layout, mesh.shape, mesh.coordinates(rank), strict=True):
        if isinstance(placement, Shard):
            sizes[placement.dim] = shard_size(sizes[placement.dim], placement, parts, index)
    return tuple(sizes)


def localised(shape: Sequence[int], layout: Layout, mesh: Mesh, rank: int) -> Layout:
    """`layout`, with each shard's groups counted in the piece that the earlier axes leave `rank`."""
    if not any(isinstance(each, Shard) and each.groups > 1 for each in layout[1:]):
        return layout
    sizes = list(shape)
    for axis, (parts, index) in enumerate(zip(mesh.shape, mesh.coordinates(rank), strict=True)):
        if isinstance(shard := layout[axis], Shard):
            length, sizes[shard.dim] = sizes[shard.dim], shard_size(sizes[shard.dim], shard, parts, index)
            layout = _with_groups_left(layout, axis, parts, length, sizes[shard.dim])
    return layout


def _with_groups_left(layout: Layout, axis: int, parts: int, length: int, piece: int) -> Layout:
    """`layout`, once its shard on `axis` has cut `length` down to `piece`."""
    outer = cast(Shard, layout[axis])

    def inside(inner: Placement) -> Placement:
        if not (isinstance(inner, Shard) and inner.dim == outer.dim and piece) or length % inner.groups:
            return inner
        group, cuts = length // inner.groups, (length, shard_size(length, outer, parts, 0))
        is_between = all(cut // outer.groups % group == 0 for cut in cuts)
        return replace(inner, groups=piece // group) if is_between else inner

    return (*layout[: axis + 1], *map(inside, layout[axis + 1 :]))


class Box(NamedTuple):
    """A rectangle that a rank holds: its corner in the whole tensor, its size, its corner in the piece."""

    start: Shape
    size: Shape
    local_start: Shape


def local_boxes(shape: Sequence[int], layout: Layout, mesh: Mesh, rank: int) -> list[Box]:
    """The rectangles that make up `rank`'s piece. A plain split gives one, and an empty piece none."""
    spans, layout = [[range(size)] for size in shape], localised(shape, layout, mesh, rank)
    for shard, parts, index in zip(layout, mesh.shape, mesh.coordinates(rank), strict=True):
        if isinstance(shard, Shard):
            group = sum(map(len, spans[shard.dim])) // shard.groups
            items = chunk(group // shard.block, parts, index)
            starts = (each * group + items.start * shard.block for each in range(shard.groups))
            spans[shard.dim] = [
                part for start in starts for part in _cut(spans[shard.dim], start, len(items) * shard.block)
            ]
    sides = [
        [(span.start, len(span), local) for span, local in _with_offsets(each) if span] for each in spans
    ]
    return [
        Box(*(tuple(side[field] for side in box) for field in range(3))) for box in itertools.product(*sides)
    ]


def _with_offsets(spans: list[range]) -> list[tuple[range, int]]:
    return list(zip(spans, itertools.accumulate(map(len, spans), initial=0), strict=False))


def _cut(spans: list[range], start: int, length: int) -> list[range]:
    """`length` positions from `start`, of the spans laid end to end."""
    return [span[max(start - at, 0) : max(start + length - at, 0)] for span, at in _with_offsets(spans)]


def shard_size(size: int, shard: Shard, parts: int, index: int) -> int:
    """The length of piece `index`, when `shard` splits a dimension of length `size` into `parts`."""
    unit = shard.groups * shard.block
    return unit * len(chunk(size // unit, parts, index))


def fits(shape: Sequence[int], layout: Layout, mesh: Mesh) -> bool:
    """Whether a tensor of this shape can lie in `layout`."""
    return _misfit(shape, layout, mesh) is None


def check_layout(shape: Sequence[int], layout: Layout, mesh: Mesh) -> None:
    """Raises unless a tensor of this shape can lie in `layout`."""
    if reason := _misfit(shape, layout, mesh):
        raise UsageError(
            f"A tensor of shape {tuple(shape)} cannot lie as {describe(layout)} on mesh {mesh}: {reason}."
        )


def canonical(shape: Sequence[int], layout: Layout, mesh: Mesh) -> Layout:
    """The plainest layout that gives each rank the same piece.

    An axis of one rank is replicated, and a `block` that does not move any cut is dropped.
    """
    check_layout(shape, layout, mesh)
    plain = [Replicate() if parts == 1 else each for each, parts in zip(layout, mesh.shape, strict=True)]
    for axis, cases in _lengths_to_split(shape, layout, mesh):
        parts = mesh.shape[axis]
        if isinstance(shard := plain[axis], Shard) and all(
            shard_size(length, own, parts, 0) == shard_size(length, Shard(own.dim, own.groups), parts, 0)
            for length, own in cases
        ):
            plain[axis] = Shard(shard.dim, shard.groups)
    return tuple(plain)


def describe(layout: Layout) -> str:
    """A layout in the notation of plans and errors, such as `(S0, P(sum))`."""
    return f"({', '.join(map(str, layout))})"


def _misfit(shape: Sequence[int], layout: Layout, mesh: Mesh) -> str | None:
    if len(layout) != len(mesh.shape):
        return "give one placement for each mesh axis"
    for shard in layout:
        if isinstance(shard, Shard) and not 0 <= shard.dim < len(shape):
            return f"{shard} must name one of its {len(shape)} dimensions, counted from 0"
        if isinstance(shard, Shard) and (shard.groups < 1 or shard.block < 1):
            return f"{shard} needs positive groups and block"
    for axis, cases in _lengths_to_split(shape, layout, mesh):
        for length, own in cases:
            if length % (unit := own.groups * own.block):
                return f"{layout[axis]} needs a multiple of {unit}, but is given a length of {length}"
    return None


def _lengths_to_split(
    shape: Sequence[int], layout: Layout, mesh: Mesh
) -> Iterator[tuple[int, list[tuple[int, Shard]]]]:
    """Each axis that shards, with the lengths that it is given on any rank, and its `localised` shard there.

    Each length yields whole chunks, and perhaps one cut short. Empty pieces fit anything.
    """
    given: dict[int, list[tuple[int, Layout]]] = {}
    last = {each.dim: axis for axis, each in enumerate(layout) if isinstance(each, Shard)}
    for axis, (shard, parts) in enumerate(zip(layout, mesh.shape, strict=True)):
        if not isinstance(shard, Shard):
            continue
        cases = given.get(shard.dim, [(shape[shard.dim], layout)])
        yield axis, [(length, cast(Shard, own[axis])) for length, own in cases]
        given[shard.dim] = [
            (piece, _with_groups_left(own, axis, parts, length, piece))
            for length, own in cases
            if length and axis < last[shard.dim]
            for whole in [shard_size(length, cast(Shard, own[axis]), parts, 0)]
            for piece in {whole, length % whole} - {0}
        ]
