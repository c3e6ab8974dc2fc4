"""What each variable can be on a mesh, and what each such option costs."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.cost import Cluster
from shardwise.cost.cluster import Processor, Work
from shardwise.cost.fabric import Fabric, fabric_of
from shardwise.cost.work import chunking_of, work_of
from shardwise.graph.ir import SUMMED, OpSignature, Role
from shardwise.layout import Layout, Mesh, Move, Placement, Shard, ShardSpec, Step, redistribution
from shardwise.layout.placement import Shape
from shardwise.layout.routes import Layouts, Routes
from shardwise.layout.search import elements_sent
from shardwise.plan import PIPELINE, stage_mesh
from shardwise.planner.folding import Edge, Folding, ParamInfo, Variable
from shardwise.planner.ilp import Costs
from shardwise.rules.call import Spec
from shardwise.rules.strategy import clash

Axes = tuple[int, ...]
Choice = tuple[int, ...]
"""An index into a signature's strategies, for each axis."""

_ALONE_BYTES = 1 << 20  # In host memory, smaller parameters share a collective. On a GPU a whole group does.


class ParamCollective(NamedTuple):
    """One of the collectives that `ShardedState` runs for a parameter."""

    move: Move
    axes: tuple[int, ...]
    calls: int  # in a step
    bytes: float
    seconds: float


class Exchanged(NamedTuple):
    """What one call of an operator sends from inside its kernel."""

    move: Move
    axes: tuple[int, ...]
    calls: int
    bytes: float
    seconds: float  # that its computation does not hide


class StateSeconds(NamedTuple):
    """What one parameter's state takes in one step."""

    gathers: float = 0.0
    reductions: float = 0.0
    """These two run in the background."""
    casting: float = 0.0
    accumulating: float = 0.0
    """With the copies out of the gathers' buckets, and into the reductions'."""
    optimizer: float = 0.0


class Option(NamedTuple):
    choice: Choice
    layouts: tuple[int, ...]  # the number of each tensor's layout
    seconds: float  # of one call; or of one parameter in one step, less its collectives
    figures: tuple[float, ...]  # of memory: a parameter's from OWN to PIECE, or the bytes of each result
    zero: int = 0
    sharded: tuple[int, ...] = ()
    state: StateSeconds = StateSeconds()
    traffic: tuple[ParamCollective, ...] = ()
    exchange: Exchanged | None = None

    @property
    def summed(self) -> Axes:
        """For a parameter, the axes along which its gradient is summed."""
        return tuple(axis for axis, index in enumerate(self.choice) if index == SUMMED)


# --- The cost of a parameter's state under ZeRO ---


@dataclass(frozen=True)
class ZeroCosts:
    """What it costs to keep a parameter, its gradient and its optimizer state, at each stage of ZeRO."""

    cluster: Cluster
    fabric: Callable[..., Fabric]  # of some axes
    passes: int
    optimizer_states: int

    def options(
        self, plain: Option, param: ParamInfo, piece: float, shape: Sequence[int]
    ) -> Iterator[Option]:
        """`plain` with each way to shard the state of a parameter whose piece has this size and shape.

        Any of the axes along which its gradient is summed can shard it.
        """
        summed = plain.summed
        yield self.option(plain, param, 0, (), piece, piece)
        # The first of equals wins. ZeRO-1 saves time over ZeRO-2 only by reducing once for many passes.
        stages = (3, 2, 1) if self.cluster.shared_memory else (2, 1, 3)
        for count in range(len(summed) if param.spec.shape else 0, 0, -1):
            for sharded in itertools.combinations(summed, count):
                own = piece * _largest_shard(tuple(shape), self.fabric(*sharded).size)
                yield from (self.option(plain, param, zero, sharded, piece, own) for zero in stages)

    def option(
        self, plain: Option, param: ParamInfo, zero: int, sharded: Axes, piece: float, own: float
    ) -> Option:
        stream, passes, width = self.cluster.compute.stream_seconds, self.passes, param.spec.dtype.itemsize
        is_gathered = zero > 0 and not self.cluster.shared_memory
        unshards_per_use = is_gathered and zero == 3  # rather than once a step
        resident = piece if is_gathered and not unshards_per_use else own

        narrowed = [dtype.itemsize for dtype in param.unshards if dtype != param.spec.dtype]
        casting = passes * stream(
            (own if unshards_per_use else piece) * sum(width + each for each in narrowed)
        )
        unshards = (
            [(dtype.itemsize, passes) for dtype in param.unshards]
            if unshards_per_use
            else [(width, 1)] * is_gathered
        )
        gathers = [self._traffic(param, Move.ALL_GATHER, sharded, own, piece, *each) for each in unshards]

        gradient, stepped, often = 0.0, 0.0, 0
        reductions = []
        if param.trained:
            gradient, stepped, often = (own, own, passes) if zero >= 2 else (piece, own, 1)
            if sharded:
                reductions.append(
                    self._traffic(param, Move.REDUCE_SCATTER, sharded, piece, own, width, often)
                )
            if replicated := tuple(axis for axis in plain.summed if axis not in sharded):
                reductions.append(self._traffic(param, Move.ALL_REDUCE, replicated, own, own, width, often))

        # In host memory only small parameters are copied into a bucket, which takes no time worth counting.
        is_packed = (
            self.cluster.device == "cuda" and param.portion < 1 and self.fabric(*plain.summed).size > 1
        )
        copying = stream(2 * piece) * is_packed  # for each byte of an element
        state = StateSeconds(
            _seconds(gathers),
            _seconds(reductions),
            casting + copying * sum(itertools.starmap(operator.mul, unshards)),
            stream(3 * gradient * width) * (passes - 1) + copying * width * often,
            stream((3 + 2 * self.optimizer_states) * stepped * width),
        )
        held = (resident * width, gradient * width, stepped * width * self.optimizer_states)
        figures, traffic = (*held, piece * unshards_per_use, piece), (*gathers, *reductions)
        seconds = state.casting + state.accumulating + state.optimizer
        return Option(plain.choice, plain.layouts, seconds, figures, zero, sharded, state, traffic)

    def _traffic(
        self, param: ParamInfo, move: Move, axes: Axes, before: float, after: float, width: int, calls: int
    ) -> ParamCollective:
        fabric, share = self.fabric(*axes), self._share_of_bucket(param, max(before, after) * width)
        sent = elements_sent(move, fabric.size, before, after, False) * width
        return ParamCollective(move, axes, calls, sent, fabric.seconds(move, sent, calls=share))

    def _share_of_bucket(self, param: ParamInfo, nbytes: float) -> float:
        return param.portion if self.cluster.device == "cuda" else min(1.0, nbytes / _ALONE_BYTES)


@functools.lru_cache(maxsize=1 << 14)
def _largest_shard(shape: Shape, parts: int) -> float:
    """As a part of the piece."""
    dim = ShardSpec.dim_for_parameter(shape, parts)
    return math.ceil(shape[dim] / parts) / (shape[dim] or 1)


def _seconds(traffic: list[ParamCollective]) -> float:
    return sum(each.calls * each.seconds for each in traffic)


# --- The options on one mesh ---


@dataclass(frozen=True)
class Grid:
    """A stage's mesh, and the fabric that each set of its axes crosses."""

    mesh: Mesh
    fabrics: tuple[Fabric, ...]  # by the bit mask of the axes

    @classmethod
    def of(cls, cluster: Cluster, mesh: Mesh) -> "Grid":
        inner, first = stage_mesh(mesh), int(mesh.names[0] == PIPELINE)
        axes = range(first, len(mesh.shape))
        sets = (tuple(a for a in axes if mask >> (a - first) & 1) for mask in range(1 << len(inner.shape)))
        return cls(inner, tuple(fabric_of(cluster, mesh, each) for each in sets))

    def fabric(self, *axes: int) -> Fabric:
        return self.fabrics[sum(1 << axis for axis in axes)]

    def steps(self, spec: Spec, source: Layout, target: Layout) -> tuple[Step, ...]:
        """The redistribution that is priced, and that the ranks run."""
        return redistribution(
            spec.shape, source, target, self.mesh, _Price(self.fabrics, spec.dtype.itemsize)
        )

    def along(self, axis: int) -> "Grid":
        """One axis alone, with its own fabric."""
        return Grid(Mesh.of(alone=self.mesh.shape[axis]), (self.fabric(), self.fabric(axis)))


@dataclass(frozen=True)
class _Price:
    fabrics: tuple[Fabric, ...]
    itemsize: int

    def __call__(self, move: Move, axis: int, elements: Any) -> Any:
        return self.fabrics[1 << axis].seconds(move, elements * self.itemsize)


class Crossings(NamedTuple):
    seconds: Costs
    saved: Costs  # of those, by running during a product
    copies: Costs  # the bytes of any new tensor


class Catalogue:
    """The options of the IR's variables on one grid, each computed when it is first asked for."""

    def __init__(
        self, folding: Folding, grid: Grid, cluster: Cluster, micro_batches: int, optimizer_states: int
    ) -> None:
        self.folding, self.grid, self.cluster = folding, grid, cluster
        self.micro_batches, self.optimizer_states = micro_batches, optimizer_states
        self._placements, self._rings_hide = _placements_by_shape(folding), cluster.device == "cuda"
        self._zero_costs = ZeroCosts(cluster, grid.fabric, micro_batches, optimizer_states)
        # Plain tables: cached methods would make a cycle, and keep a sweep's catalogues in memory.
        self._layouts: dict[Shape, Layouts] = {}
        self._routes: dict[Spec, Routes] = {}
        self._tables: dict[OpSignature, list[tuple[Layouts, list[int]]]] = {}
        self._crossings: dict[tuple[Edge, int, int], tuple[float, ...]] = {}
        self._options: dict[tuple[OpSignature, ParamInfo | None, Choice], list[Option]] = {}

    def options(self, variable: Variable, choice: Choice) -> list[Option]:
        """Empty if the strategies conflict. A parameter has one for each way to shard its state."""
        if (key := (variable.signature, variable.param, choice)) not in self._options:
            self._options[key] = self._new_options(*key)
        return self._options[key]

    def crossings(self, edge: Edge, made: NDArray[np.intp], read: NDArray[np.intp]) -> Crossings:
        """From each layout in `made` to each in `read`."""
        table, routes = self.layouts(edge.spec.shape), self.routes(edge.spec)
        seconds = np.array([routes.prices(source)[read] for source in made.tolist()])
        sizes, saved = table.elements[read] * edge.spec.dtype.itemsize, np.zeros_like(seconds)
        if edge.behind and (gain := self.cluster.compute.hidden):
            gathers = table.elements[read] > table.elements[made, None]
            reduces = (table.partial[made, None] & ~table.partial[read]) != 0
            product = even_seconds(edge.behind, self.cluster.compute, self.grid.mesh.size)
            saved = gain * np.minimum(seconds, product) * (gathers | reduces)
        # Becoming partial sends nothing, but fills a tensor. A saved slice is copied, to free the rest.
        fills = (table.partial[read] & ~table.partial[made, None]) != 0
        if edge.keeps:
            fills |= (seconds == 0) & (table.elements[read] < table.elements[made, None])
        seconds = seconds * edge.surcharge + fills * sizes * self.cluster.compute.stream_seconds(1)
        return Crossings(seconds, saved, (seconds > 0) * sizes)

    def crossing(self, edge: Edge, made: int, read: int) -> tuple[float, ...]:
        """The figures of `Crossings`, for one pair."""
        if made == read:
            return 0.0, 0.0, 0.0
        if (key := (edge, made, read)) not in self._crossings:
            found = self.crossings(edge, np.array([made]), np.array([read]))
            self._crossings[key] = tuple(each.item() for each in found)
        return self._crossings[key]

    def layouts(self, shape: Shape) -> Layouts:
        if shape not in self._layouts:
            self._layouts[shape] = Layouts(shape, self._placements[shape], self.grid.mesh)
        return self._layouts[shape]

    def routes(self, spec: Spec) -> Routes:
        if spec not in self._routes:
            price = _Price(self.grid.fabrics, spec.dtype.itemsize)
            self._routes[spec] = Routes(self.layouts(spec.shape), price)
        return self._routes[spec]

    def _codes(self, signature: OpSignature) -> list[tuple[Layouts, list[int]]]:
        """For each tensor of a signature, its layouts, and the code of its placement in each strategy."""
        if signature not in self._tables:
            tables = [self.layouts(spec.shape) for spec in signature.tensors]
            self._tables[signature] = [
                (table, [table.codes[strategy.placements[place]] for strategy in signature.strategies])
                for place, table in enumerate(tables)
            ]
        return self._tables[signature]

    def _new_options(self, signature: OpSignature, param: ParamInfo | None, choice: Choice) -> list[Option]:
        if any(_clash(signature, *pair) for pair in itertools.combinations(choice, 2)):
            return []
        numbers, sizes = [], []
        for (table, codes), spec in zip(self._codes(signature), signature.tensors, strict=True):
            number = 0
            for index in choice:
                number = number * table.grid[0] + codes[index]
            numbers.append(number)
            sizes.append(table.elements.item(number) * spec.dtype.itemsize)
        if math.isnan(sum(sizes)):
            return []
        option = Option(choice, tuple(numbers), 0.0, tuple(sizes[signature.arity :]))
        if param:
            table = self.layouts(param.spec.shape)
            piece = table.elements.item(numbers[1])
            shape = [int(each) for each in table.lengths[numbers[1]]]
            return list(self._zero_costs.options(option, param, piece, shape))
        if signature.role is Role.BATCH:
            # Each rank starts with its own rows, and needs those of its peers on every other axis.
            axes = [a for a, i in enumerate(option.choice) if signature.strategies[i].outputs != (Shard(0),)]
            fabric = self.grid.fabric(*axes)
            seconds = fabric.seconds(Move.ALL_GATHER, sizes[0] * (1 - 1 / fabric.size), calls=0)
            return [option._replace(seconds=seconds)]
        return [self._priced(signature, option, sizes) if signature.rule else option]

    def _priced(self, signature: OpSignature, option: Option, sizes: Sequence[float]) -> Option:
        share, work = signature.portion, work_in(signature)
        holders = [_holder(signature, index) for index in option.choice]
        for place, dim in set(filter(None, holders)):
            piece = self._codes(signature)[place][0].lengths.item(option.layouts[place], dim)
            # An axis that sends tokens to their experts splits both, but divides the work only once.
            for index, holder, size in zip(option.choice, holders, self.grid.mesh.shape, strict=True):
                own = signature.strategies[index].placements[place]
                piece *= size if holder != (place, dim) and isinstance(own, Shard) and own.dim == dim else 1
            share *= min(1.0, piece / (signature.tensors[place].shape[dim] or 1))
        figures = (*option.figures[:-1], work.kept * share) if work.kept else option.figures
        if (
            signature.rule
            and share
            and (chunks := chunking_of(signature.rule.call, sizes, self.cluster.device))
        ):
            passed, held = chunks
            work = replace(work, between=work.between + round(passed / share))
            figures = (figures[0] + held, *figures[1:])  # The first result is soon freed.
        seconds = self.cluster.compute.seconds(work, share, [int(size) for size in sizes])
        for axis, index in enumerate(option.choice):
            if signature.strategies[index].exchanges:
                exchange = exchanged(signature, self.grid, axis, sizes, seconds * self._rings_hide)
                return option._replace(seconds=seconds + exchange.seconds, figures=figures, exchange=exchange)
        return option._replace(seconds=seconds, figures=figures)


def exchanged(
    signature: OpSignature, grid: Grid, axis: int, sizes: Sequence[float], computing: float
) -> Exchanged:
    """A ring's messages travel during `computing`, but for one of its blocks."""
    assert signature.rule is not None
    traffic, fabric = signature.exchange.traffic(signature.rule.call, sizes), grid.fabric(axis)
    steps, others = (fabric.size - 1) * bool(traffic.ring), 1 - 1 / fabric.size
    seconds = fabric.seconds(Move.ALL_TO_ALL, traffic.all_to_all * others, calls=traffic.calls)
    seconds += max(0.0, steps * fabric.send_seconds(traffic.ring) - computing * others)
    sent = traffic.all_to_all * others + steps * traffic.ring
    return Exchanged(signature.exchange.kind.move, (axis,), traffic.calls + steps, sent, seconds)


@functools.lru_cache(maxsize=1 << 12)
def even_seconds(signature: OpSignature, compute: Processor, devices: int) -> float:
    """A call's time if it and all its tensors split evenly."""
    sizes = [math.prod(spec.shape) * spec.dtype.itemsize // devices for spec in signature.tensors]
    return compute.seconds(work_in(signature), signature.portion / devices, sizes)


@functools.lru_cache(maxsize=8)
def _placements_by_shape(folding: Folding) -> dict[Shape, set[Placement]]:
    found = defaultdict(set)
    for signature in {variable.signature for variable in folding.variables}:
        for strategy in signature.strategies:
            for spec, placement in zip(signature.tensors, strategy.placements, strict=True):
                found[spec.shape].add(placement)
    return found


@functools.lru_cache(maxsize=1 << 18)
def _clash(signature: OpSignature, one: int, other: int) -> bool:
    return clash(signature.tensors, signature.strategies[one], signature.strategies[other]) is not None


@functools.lru_cache(maxsize=1 << 16)
def _holder(signature: OpSignature, strategy: int) -> tuple[int, int] | None:
    """The first tensor and dimension that a strategy splits. Two that split one factor have the same."""
    placements = enumerate(signature.strategies[strategy].placements)
    return next(((place, each.dim) for place, each in placements if isinstance(each, Shard)), None)


@functools.lru_cache(maxsize=1 << 12)
def work_in(signature: OpSignature) -> Work:
    assert signature.rule is not None
    return work_of(signature.rule.call)
