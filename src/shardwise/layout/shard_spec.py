"""How a parameter or a batch is split over a group of ranks."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwise.layout.placement import chunk

if TYPE_CHECKING:
    from torch import Tensor

_EVEN_ENOUGH = 1.05
"""The largest shard, as a multiple of the mean, up to which an earlier dimension is preferred."""


@dataclass(frozen=True)
class ShardSpec:
    """Dimension `dim` in consecutive shards, one of each of `sizes`. Any of them may be empty."""

    sizes: tuple[int, ...]
    dim: int = 0
    groups: int = 1
    """The dimension is this many equal runs, each split by `sizes`, as when (time, batch) is flattened."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """With thousands of ranks, what reads all the sizes is done once. So specs are shared, too."""
        return hash((self.sizes, self.dim, self.groups))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def balanced(length: int, parts: int) -> "ShardSpec":
        """For a batch: sizes that differ by at most one, the larger first."""
        each, extra = divmod(length, parts)
        return ShardSpec((each + 1,) * extra + (each,) * (parts - extra))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def chunked(length: int, parts: int, dim: int) -> "ShardSpec":
        """The sizes that DTensor requires. The largest is no larger than a balanced one."""
        return ShardSpec(tuple(len(chunk(length, parts, index)) for index in range(parts)), dim)

    @classmethod
    def for_parameter(cls, shape: Sequence[int], parts: int) -> "ShardSpec":
        dim = cls.dim_for_parameter(shape, parts)
        return cls.chunked(shape[dim], parts, dim)

    @staticmethod
    def dim_for_parameter(shape: Sequence[int], parts: int) -> int:
        """The first dimension that divides nearly evenly, or failing that, the one that does best.

        That is nearly always dimension 0, whose shards are contiguous and so travel without a copy. It is a
        later one for, say, 8 stacked experts on 64 ranks.
        """
        largest = [len(chunk(length, parts, 0)) * parts / length if length else 1 for length in shape]
        return min(range(len(shape)), key=lambda dim: max(largest[dim], _EVEN_ENOUGH))

    @staticmethod
    def of_counts(counts: Sequence[int], parts: int) -> "ShardSpec":
        """For a batch, from each part's rows, or from one count that all have."""
        return ShardSpec.balanced(counts[0] * parts, parts) if len(counts) == 1 else ShardSpec(tuple(counts))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def scaled(self, entries: int, rows: int, dim: int) -> "ShardSpec | None":
        """How a dimension lies that has `entries` for so many `rows`, if no entry spans two shards."""
        if not rows or not entries or any(size * entries % rows for size in self.sizes):
            return None
        return ShardSpec(tuple([size * entries // rows for size in self.sizes]), dim)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def along(self, dim: int) -> "ShardSpec":
        return ShardSpec(self.sizes, dim)

    @functools.cached_property
    def distinct_sizes(self) -> frozenset[int]:
        return frozenset(self.sizes)

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether a contiguous tensor's shards are the rows of a matrix."""
        return self.dim == 0 and len(self.distinct_sizes) == 1

    @functools.cached_property
    def length(self) -> int:
        return self.groups * self.ranges[-1].stop

    @functools.cached_property
    def ranges(self) -> tuple[range, ...]:
        """Each shard's positions along `dim`, within a run."""
        return tuple(
            itertools.starmap(range, itertools.pairwise(itertools.accumulate(self.sizes, initial=0)))
        )

    def index(self, shard: int) -> tuple[slice, ...]:
        """What to index the whole tensor with, for a view of one shard. There must be one run."""
        positions = self.ranges[shard]
        return (*[slice(None)] * self.dim, slice(positions.start, positions.stop))

    def take(self, whole: "Tensor", shard: int) -> "Tensor":
        """One shard of a tensor. It may share memory with it."""
        if self.groups == 1 and whole.shape[self.dim] == self.length:  # This keeps a single row's stride.
            return whole.narrow(self.dim, self.ranges[shard].start, self.sizes[shard])
        runs = whole.unflatten(self.dim, (self.groups, self.ranges[-1].stop))
        own: Tensor = runs.narrow(self.dim + 1, self.ranges[shard].start, self.sizes[shard])
        return own.flatten(self.dim, self.dim + 1)

    def shard_shape(self, shape: Sequence[int], shard: int) -> tuple[int, ...]:
        return (*shape[: self.dim], self.groups * self.sizes[shard], *shape[self.dim + 1 :])
