"""Meshes of ranks, and how a tensor lies along each of their axes."""

import math
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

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
