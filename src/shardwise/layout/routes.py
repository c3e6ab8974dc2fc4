"""The prices of all redistributions of one shape at once.

This walks the same moves as `redistribution`, and finds the same least prices. A planner compares
thousands of pairs of layouts, so here a layout is a number and the search runs on arrays.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwise.layout.placement import (
    Layout,
    Mesh,
    Partial,
    Placement,
    Replicate,
    Shape,
    Shard,
    canonical,
    fits,
    local_shape,
)
from shardwise.layout.search import Move, elements_sent, move_between, on_the_way

Prices: TypeAlias = Callable[[Move, int, NDArray[np.float64]], NDArray[np.float64]]
"""As `Price`, for an array of sizes."""

_MOVES = (None, *Move)


class Layouts:
    """Every layout of a shape that is made of some placements, numbered."""

    def __init__(self, shape: Shape, placements: Iterable[Placement], mesh: Mesh) -> None:
        self.mesh = mesh
        self.placements = on_the_way(len(shape), placements)
        self.codes = {placement: code for code, placement in enumerate(self.placements)}
        self.grid = (len(self.placements),) * len(mesh.shape)
        codes = np.indices(self.grid).reshape(len(self.grid), -1)
        plain, lengths = codes.copy(), np.ones((len(shape), codes.shape[1]))
        for dim, length in enumerate(shape):
            own = [each for each in self.placements if isinstance(each, Shard) and each.dim == dim]
            ways = (Replicate(), *(Shard(0, each.groups, each.block) for each in own))
            pieces, unblocked = _splits_of(length, ways, mesh.shape)
            which = tuple(np.array([own.index(p) + 1 if p in own else 0 for p in self.placements])[codes])
            lengths[dim] = pieces[which]
            without = np.array([self._without_block(each) for each in self.placements])
            plain = np.where(unblocked[which].T, without[codes], plain)
        plain[np.array(mesh.shape) == 1] = self.codes[Replicate()]
        self.lengths = lengths.T
        """The largest piece's shape, with NaN where the layout does not fit."""
        self.elements: NDArray[np.float64] = lengths.prod(0)
        partial = np.array([isinstance(each, Partial) for each in self.placements])
        self.partial: NDArray[np.intp] = (1 << np.arange(len(codes))) @ partial[plain]
        """The axes on which each layout is partial, as a bit mask."""
        self.plain: NDArray[np.intp] = np.asarray(np.ravel_multi_index(tuple(plain), self.grid))
        """An equivalent layout, as `canonical` picks it where that is among these."""

    def __getitem__(self, number: int) -> Layout:
        return tuple(self.placements[code] for code in np.unravel_index(number, self.grid))

    def number(self, layout: Layout) -> int:
        return functools.reduce(lambda total, each: total * len(self.codes) + self.codes[each], layout, 0)

    def _without_block(self, placement: Placement) -> int:
        plain = Shard(placement.dim, placement.groups) if isinstance(placement, Shard) else placement
        return self.codes.get(plain, self.codes[placement])


class Routes:
    """The least price between any two of some layouts."""

    def __init__(self, layouts: Layouts, prices: Prices) -> None:
        self._layouts, self._prices = layouts, prices
        self._rows: dict[int, NDArray[np.float64]] = {}

    def prepare(self, sources: Iterable[int]) -> None:
        """Searches from many layouts together, which is quicker than one by one."""
        plain, grid = self._layouts.plain, self._layouts.grid
        fresh = [source for source in dict.fromkeys(sources) if source not in self._rows]
        if not fresh:
            return
        starts, which = np.unique(plain[fresh], return_inverse=True)
        best = np.full((len(plain), len(starts)), np.inf)
        best[starts, np.arange(len(starts))] = 0
        # Bellman and Ford, with all moves along one axis as one operation.
        axes, settled = itertools.cycle(range(len(grid))), 0
        while settled < len(grid):
            axis = next(axes)
            before, view = best.copy(), best.reshape(grid[0] ** axis, grid[0], -1, len(starts))
            for old, prices in enumerate(self._edges[axis]):
                np.minimum(view, view[:, old, None] + prices, out=view)
            settled = settled + 1 if np.array_equal(before, best) else 0
        self._rows.update(zip(fresh, np.ascontiguousarray(best[plain].T)[which], strict=True))

    def prices(self, source: int) -> NDArray[np.float64]:
        """From `source` to every layout."""
        if source not in self._rows:
            self.prepare([source])
        return self._rows[source]

    @functools.cached_property
    def _edges(self) -> list[NDArray[np.float64]]:
        """For each axis, the price of a move by old placement, outer axes, new placement and inner axes."""
        layouts, edges = self._layouts, []
        count = len(layouts.placements)
        for axis, parts in enumerate(layouts.mesh.shape):
            moves, same_dim = _moves(layouts.placements, len(layouts.grid) - axis - 1)
            sizes = layouts.elements.reshape(count**axis, count, -1)
            before, after, moves, same_dim = np.broadcast_arrays(
                sizes.transpose(1, 0, 2)[:, :, None], sizes, moves[:, None], same_dim[:, None, :, None]
            )
            prices, possible = np.full(moves.shape, np.inf), ~np.isnan(before + after)
            for move in Move:
                for same in (False, True) if move is Move.ALL_TO_ALL else (False,):
                    at = possible & (moves == _MOVES.index(move)) & (same_dim == same)
                    sent = elements_sent(move, parts, before[at], after[at], same)
                    prices[at] = 0 if move.is_local else self._prices(move, axis, sent)
            edges.append(prices[..., None])
        return edges


@functools.lru_cache(maxsize=4096)
def _splits_of(
    length: int, ways: tuple[Placement, ...], sizes: Shape
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each way to split one dimension over all axes: the largest piece, and which blocks move no cut."""
    mesh = Mesh(tuple(map(str, range(len(sizes)))), sizes)
    pieces = np.full((len(ways),) * len(sizes), np.nan)
    unblocked = np.zeros((*pieces.shape, len(sizes)), bool)
    for at in np.ndindex(pieces.shape):
        if fits((length,), layout := tuple(ways[code] for code in at), mesh):
            pieces[at] = local_shape((length,), layout, mesh, 0)[0]
            unblocked[at] = [a != b for a, b in zip(layout, canonical((length,), layout, mesh), strict=True)]
    return pieces, unblocked


def _moves(placements: Sequence[Placement], inner: int) -> tuple[NDArray[np.int8], NDArray[np.bool_]]:
    """The move by old placement, new placement and inner axes; and whether the two split one dimension."""
    plain = [Shard(each.dim) if isinstance(each, Shard) else each for each in placements]
    kinds = tuple(dict.fromkeys(plain))
    codes = np.array([kinds.index(each) for each in plain])
    moves = _moves_by_kind(kinds, inner)[np.ix_(*[codes] * (inner + 2))].reshape(len(codes), len(codes), -1)
    moves[np.diag_indices(len(codes))] = 0
    return moves, codes[:, None] == codes


@functools.lru_cache(maxsize=256)
def _moves_by_kind(kinds: tuple[Placement, ...], inner: int) -> NDArray[np.int8]:
    """Groups and blocks do not affect which move is allowed, except that there is none to the same split."""
    moves = [
        _MOVES.index(move_between(old, Shard(new.dim, 2) if isinstance(new, Shard) else new, tuple(rest)))
        for old, new, *rest in itertools.product(kinds, repeat=inner + 2)
    ]
    return np.array(moves, np.int8).reshape((len(kinds),) * (inner + 2))
