"""The collectives that change a layout, and the cheapest way from one layout to another.

That way is a shortest path, with layouts as the vertices. A planner asks about the same few shapes over and
over, so the work is cached in three layers: the moves for a set of placements, their prices for a shape, and
the paths from a source to every target.
"""

import enum
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from shardwise.errors import UsageError
from shardwise.layout.placement import (
    Layout,
    Mesh,
    Partial,
    Placement,
    Replicate,
    Shape,
    Shard,
    canonical,
    describe,
    fits,
    local_shape,
)

# --- The moves that change a layout along one mesh axis: when each is allowed, and how much it sends ---


class Move(enum.StrEnum):
    SLICE = "slice"
    MAKE_PARTIAL = "make_partial"
    ALL_GATHER = "all_gather"
    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"

    @property
    def is_local(self) -> bool:
        return self in (Move.SLICE, Move.MAKE_PARTIAL)


@dataclass(frozen=True)
class Step:
    """One move on one mesh axis. `elements` is how many the busiest rank sends."""

    move: Move
    axis: int
    before: Layout
    after: Layout
    elements: int

    def __str__(self) -> str:
        return f"{self.move} on axis {self.axis}: {describe(self.before)} -> {describe(self.after)}"


def move_between(old: Placement, new: Placement, inner: Layout) -> Move | None:
    """The move that turns `old` into `new` on an axis, if one can while later axes hold `inner`.

    The later axes took apart what this one left. So this one can change only what they do not depend on.
    """
    nested = {each.dim for each in inner if isinstance(each, Shard)}
    if old == new or any(isinstance(each, Shard) and each.dim in nested for each in (old, new)):
        return None
    pending = {_family(each) for each in inner if isinstance(each, Partial)}
    match old, new:
        case Replicate(), Shard():
            return Move.SLICE
        case Shard(), Replicate():
            return Move.ALL_GATHER
        case Shard(), Shard():
            return Move.ALL_TO_ALL
        case Partial() as partial, Replicate() | Shard() if pending <= {_family(partial)}:
            return Move.ALL_REDUCE if isinstance(new, Replicate) else Move.REDUCE_SCATTER
        # Nothing becomes an average by multiplying, which could overflow where the tensor does not.
        case (Replicate(), Partial()) | (Shard() | Partial("avg"), Partial("sum")):
            return Move.MAKE_PARTIAL
        # A shard is padded with the lowest or highest value, which an inner sum would wrap round.
        case Shard(), Partial("max" | "min") if "sum" not in pending:
            return Move.MAKE_PARTIAL
        case _:
            return None


def _family(partial: Partial) -> str:
    """Reductions commute within a family, and only there."""
    return "sum" if partial.op == "avg" else partial.op


def elements_sent(move: Move, parts: int, before: Any, after: Any, same_dim: bool) -> Any:
    """What the busiest rank sends, from the largest piece's size before and after: numbers or arrays."""
    match move:
        case Move.ALL_GATHER:
            return (parts - 1) * before
        case Move.REDUCE_SCATTER:
            return (parts - 1) * after
        case Move.ALL_REDUCE:
            return -(-2 * (parts - 1) * before // parts)
        case Move.ALL_TO_ALL if same_dim:
            # Sharding one dimension differently may send a whole piece, but never more than an all-gather.
            return -_larger(-_larger(before, after), (1 - parts) * before)
        case Move.ALL_TO_ALL:
            return -(-(parts - 1) * _larger(before, after) // parts)
        case _:
            return 0


def _larger(one: Any, other: Any) -> Any:
    """For numbers and arrays alike, since the launcher imports this module and needs no NumPy."""
    return one + (other - one) * (other > one)


# --- Shortest paths ---

# The cost of a collective, from its move, its mesh axis and `Step.elements`. Local moves are free.
Price: TypeAlias = Callable[[Move, int, int], float]


def redistribution(
    shape: Sequence[int], source: Layout, target: Layout, mesh: Mesh, price: Price | None = None
) -> tuple[Step, ...]:
    """The cheapest steps that take a tensor of `shape` from `source` to `target`.

    By default they send the fewest elements. Of equally cheap paths the shortest wins, and the choice
    is the same in every process. The steps' layouts are `canonical`. Results are cached by the
    `price` object, so pass the same one each time, and keep it pure.
    """
    return _cheapest(tuple(shape), tuple(source), tuple(target), mesh, price)


@lru_cache(maxsize=2**16)
def _cheapest(
    shape: Shape, source: Layout, target: Layout, mesh: Mesh, price: Price | None
) -> tuple[Step, ...]:
    source, target = canonical(shape, source, mesh), canonical(shape, target, mesh)
    if source == target:
        return ()
    graph = _graph(shape, on_the_way(len(shape), source + target), mesh, price)
    first, last = graph.numbers[source], graph.numbers[target]
    arrivals = _shortest_paths(graph, first)
    steps = []
    while last != first:
        edge = arrivals[last]
        assert edge is not None, "every layout can be undone inner axis first, and made outer axis first"
        steps.append(
            Step(edge.move, edge.axis, graph.layouts[edge.start], graph.layouts[last], edge.elements)
        )
        last = edge.start
    return tuple(reversed(steps))


def on_the_way(ndim: int, ends: Iterable[Placement]) -> tuple[Placement, ...]:
    """The placements that a path may use, given those at its ends."""
    # Any dimension can hold a split for a while, and a sum of padded shards can beat a gather.
    plain: list[Placement] = [Replicate(), *map(Shard, range(ndim)), Partial("sum")]
    return (*plain, *sorted(set(ends).difference(plain), key=str))


class _Edge(NamedTuple):
    start: int
    end: int
    cost: float
    move: Move
    axis: int
    elements: int


@dataclass(frozen=True, eq=False)
class _Graph:
    layouts: list[Layout]
    numbers: dict[Layout, int]
    edges: list[list[_Edge]]  # out of each layout


@lru_cache(maxsize=256)
def _moves(
    placements: tuple[Placement, ...], mesh: Mesh
) -> tuple[dict[Layout, int], list[tuple[int, int, Move, int, bool]]]:
    """Every layout made of `placements`, numbered, and every move between two of them."""
    choices = [placements if parts > 1 else (Replicate(),) for parts in mesh.shape]
    numbers = {layout: number for number, layout in enumerate(itertools.product(*choices))}
    moves = []
    for layout, start in numbers.items():
        for axis, old in enumerate(layout):
            inner = layout[axis + 1 :]
            for new in choices[axis]:
                if move := move_between(old, new, inner):
                    same_dim = isinstance(old, Shard) and isinstance(new, Shard) and old.dim == new.dim
                    moves.append((start, numbers[(*layout[:axis], new, *inner)], move, axis, same_dim))
    return numbers, moves


@lru_cache(maxsize=256)
def _graph(shape: Shape, placements: tuple[Placement, ...], mesh: Mesh, price: Price | None) -> _Graph:
    numbers, moves = _moves(placements, mesh)
    largest = [
        math.prod(local_shape(shape, each, mesh, 0)) if fits(shape, each, mesh) else None for each in numbers
    ]
    edges: list[list[_Edge]] = [[] for _ in numbers]
    costs: dict[tuple[Move, int, int], float] = {}
    for start, end, move, axis, same_dim in moves:
        before, after = largest[start], largest[end]
        if before is not None and after is not None:
            elements = elements_sent(move, mesh.shape[axis], before, after, same_dim)
            if (key := (move, axis, elements)) not in costs:
                costs[key] = _cost(price, *key)
            edges[start].append(_Edge(start, end, costs[key], *key))
    return _Graph(list(numbers), numbers, edges)


def _cost(price: Price | None, move: Move, axis: int, elements: int) -> float:
    if price is None or move.is_local:
        return elements
    cost = price(move, axis, elements)
    if not 0 <= cost < math.inf:
        raise UsageError(
            f"The price of {move} of {elements} elements on axis {axis} is {cost}. "
            f"Give a finite price that is not negative."
        )
    return cost


@lru_cache(maxsize=4096)
def _shortest_paths(graph: _Graph, source: int) -> list[_Edge | None]:
    """Dijkstra's algorithm on (cost, number of steps): the last edge of the best path to each layout."""
    best = [(math.inf, 0)] * len(graph.layouts)
    arrivals: list[_Edge | None] = [None] * len(graph.layouts)
    best[source] = (0, 0)
    frontier = [(best[source], source)]
    while frontier:
        distance, layout = heapq.heappop(frontier)
        if distance > best[layout]:
            continue
        cost, count = distance
        for edge in graph.edges[layout]:
            if (through := (cost + edge.cost, count + 1)) < best[edge.end]:
                best[edge.end], arrivals[edge.end] = through, edge
                heapq.heappush(frontier, (through, edge.end))
    return arrivals
