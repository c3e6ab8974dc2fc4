"""The machines that a plan is priced for: their devices and the links between them."""

import dataclasses
import difflib
import functools
import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints, overload

import numpy as np
from numpy.typing import NDArray

from shardwise._utils.units import brief, parse_bandwidth, parse_bytes, parse_flops, parse_seconds
from shardwise.errors import UsageError
from shardwise.layout import Mesh, Move

# --- Dataclasses to and from plain tables ---

T = TypeVar("T")
_LONGEST_NAME = 200
_LONGEST_KEY = 40
_LARGEST_COUNT = 1 << 20


def checked(accepts: Callable[[Any], bool], wanted: str) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not accepts(value):
            raise UsageError(f"{brief(value)} is not {wanted}.")
        return value

    return read


def between(low: float, high: float) -> Callable[[Any], Any]:
    return checked(lambda x: type(x) in (int, float) and low <= x <= high, f"a number from {low} to {high}")


def _is_name(value: Any) -> bool:
    if not isinstance(value, str) or not 0 < len(value) <= _LONGEST_NAME:
        return False
    return not any(unicodedata.category(character) in ("Cc", "Cs") for character in value)


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 1 <= value <= _LARGEST_COUNT and value == int(value)


# A bare `450` or `5` nearly always means GB/s or µs, and would be wrong by a factor of a million or more.
_plausible_rate = checked(
    lambda rate: rate >= 1e4, 'a plausible rate per second. Give a unit, as in "9 GB/s"'
)
_plausible_time = checked(lambda time: time < 0.5, 'a plausible number of seconds. Give a unit, as in "5 us"')
_plausible_size = checked(lambda size: size >= 1024, 'a plausible number of bytes. Give a unit, as in "80GB"')

Name = Annotated[str, checked(_is_name, f"a name of 1 to {_LONGEST_NAME} printable characters")]
Flag = Annotated[bool, checked(lambda value: isinstance(value, bool), "true or false")]
Count = Annotated[int, checked(_is_count, f"a whole number from 1 to {_LARGEST_COUNT:,}"), int]
Efficiency = Annotated[float, between(0.001, 1)]
Factor = Annotated[float, between(0.001, 1000)]
Bytes = Annotated[int, parse_bytes, _plausible_size]
Bandwidth = Annotated[float, parse_bandwidth, _plausible_rate]
Flops = Annotated[float, parse_flops, _plausible_rate]
Seconds = Annotated[float, parse_seconds, _plausible_time]


def from_table(kind: type[T], table: object, start: T | None = None, where: str = "") -> T:
    """The dataclass that `table` describes. What it leaves out comes from `start`, or else the defaults.

    Each field is annotated with the functions that read it.
    """
    if not isinstance(table, Mapping):
        raise UsageError(f"{where or 'A cluster'} must be a table of keys and values, not {brief(table)}.")
    hints = get_type_hints(kind, include_extras=True)
    prefix = f"{where}." if where else ""
    values = {} if start is None else {key: getattr(start, key) for key in hints}
    for key, value in table.items():
        if key not in hints:
            unknown = str(key)[:_LONGEST_KEY]
            close = difflib.get_close_matches(unknown.lower(), hints, 1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"The keys here are {', '.join(hints)}."
            raise UsageError(f"Unknown key {(prefix + unknown)!r}. {remedy}")
        if dataclasses.is_dataclass(hints[key]):
            values[key] = from_table(hints[key], value, values.get(key), prefix + key)
            continue
        try:
            for read in hints[key].__metadata__:
                value = read(value)
        except UsageError as error:
            raise UsageError(f"{prefix}{key}: {error}") from None
        values[key] = value
    required = (f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING)  # type: ignore[arg-type]
    if missing := [prefix + key for key in required if key not in values]:
        raise UsageError(f"No value for {', '.join(missing)}. Give them, or start from a `preset`.")
    return kind(**values)


def to_table(record: Any) -> dict[str, Any]:
    """The inverse of `from_table`. It leaves out inner tables that hold only their defaults."""
    table = {}
    for each in dataclasses.fields(record):
        if not dataclasses.is_dataclass(value := getattr(record, each.name)):
            table[each.name] = value
        elif value != each.default:
            table[each.name] = to_table(value)
    return table


# --- What one device takes to run an operator ---


@dataclass(frozen=True)
class Work:
    """What one call of an operator must do, on whatever device."""

    flops: int  # those that the result needs
    is_view: bool  # the results alias operand 0
    passes: tuple[float, ...]  # how often each operand and result is read or written in full
    dtype: str = "fp32"  # of the arithmetic: a field of `Peaks`
    kernel: str = "plain"  # a field of `Kernels`
    wasted: int = 0  # flops that the kernel spends on what it then masks
    launches: int = 1  # more for an operator that is written with other operators


@dataclass(frozen=True)
class Peaks:
    """Flops per second in large matrix products."""

    fp64: Flops
    fp32: Flops
    bf16: Flops
    fp16: Flops


@dataclass(frozen=True)
class Slowdown:
    """How many times longer a kernel takes than its flops and its bytes would at the device's peaks."""

    arithmetic: Factor = 1.0
    traffic: Factor = 1.0


@dataclass(frozen=True)
class Kernels:
    """Families of operators that run alike. Only the first four count flops."""

    matmul: Slowdown = Slowdown()
    convolution: Slowdown = Slowdown()
    depthwise: Slowdown = Slowdown()
    attention: Slowdown = Slowdown()
    transcendental: Slowdown = Slowdown()
    fused: Slowdown = Slowdown()  # activations, softmax and norms
    reduction: Slowdown = Slowdown()
    pooling: Slowdown = Slowdown()
    random: Slowdown = Slowdown()
    plain: Slowdown = Slowdown()


@dataclass(frozen=True)
class Processor:
    flops: Peaks
    bandwidth: Bandwidth  # to the device's own memory
    launch: Seconds  # of an operator on tiny tensors
    view: Seconds = 0.0
    efficiency: Efficiency = 1.0  # the part of `flops` and `bandwidth` that any kernel reaches
    overlaps: Flag = True  # launch, arithmetic and traffic hide each other, as on a GPU; or else they add
    full: Kernels = Kernels()  # in fp32 and fp64
    half: Kernels = Kernels()  # in bf16 and fp16

    def terms(self, work: Work, share: float, nbytes: Sequence[int]) -> tuple[float, float, float]:
        """The seconds of launching, of arithmetic and of memory traffic."""
        kernels = self.half if work.dtype in ("bf16", "fp16") else self.full
        slowdown: Slowdown = getattr(kernels, work.kernel)
        arithmetic = (work.flops + work.wasted) * share / getattr(self.flops, work.dtype)
        traffic = sum(map(mul, work.passes, nbytes)) / self.bandwidth
        return (
            work.launches * self.launch,
            arithmetic * slowdown.arithmetic / self.efficiency,
            traffic * slowdown.traffic / self.efficiency,
        )

    def seconds(self, work: Work, share: float, nbytes: Sequence[int]) -> float:
        if work.is_view:
            return self.view
        terms = self.terms(work, share, nbytes)
        return max(terms) if self.overlaps else sum(terms)

    def stream_seconds(self, nbytes: float) -> float:
        return nbytes / (self.bandwidth * self.efficiency)


# --- What a collective costs on the links that its group crosses ---

_MOST_RANKS = 1 << 22


@dataclass(frozen=True)
class Efficiencies:
    """The part of a link's bandwidth that each collective reaches."""

    all_gather: Efficiency = 1.0
    all_reduce: Efficiency = 1.0
    reduce_scatter: Efficiency = 1.0
    all_to_all: Efficiency = 1.0
    send: Efficiency = 1.0


@dataclass(frozen=True)
class Link:
    """A device's link to the others in its node, or all of a node's links to the network."""

    name: Name
    bandwidth: Bandwidth  # in one direction
    latency: Seconds  # of one hop
    launch: Seconds = 0.0  # of one collective, whatever its steps
    efficiency: Efficiencies = Efficiencies()


class WireProtocol(NamedTuple):
    """A way to move bytes, as multiples of a link's figures."""

    launch: float
    inner_hop: float
    outer_hop: float
    bandwidth: float


# A link's latencies are those of NCCL's ring with LL, which sends a flag with every word. Its bandwidth is
# that of Simple, which sends none but waits on fences. LL128 lies between.
_NCCL_RING = (WireProtocol(1, 1, 1, 0.25), WireProtocol(2.1, 3.2, 1.5, 0.92), WireProtocol(1.3, 5.7, 5.2, 1))
_NCCL_TREE = (
    WireProtocol(1, 1, 1.9, 0.24),
    WireProtocol(2.1, 2.1, 3.1, 0.72),
    WireProtocol(1.3, 6.7, 5.2, 0.92),
)
_PLAIN = (WireProtocol(1, 1, 1, 1),)


class Line(NamedTuple):
    latency: float
    per_byte: float


class Spread(NamedTuple):
    """How the groups along some axes lie on the nodes. They run together, so the worst placed counts."""

    size: int
    nodes: int  # that one group touches
    rivals: int  # groups that share one node's network cards


@dataclass(frozen=True)
class Fabric:
    """The prices of one group's collectives. Two fabrics are equal when their sizes and prices are.

    As in NCCL's tuner, each algorithm and protocol gives a line, base + steps × hop + bytes / bandwidth,
    and a message takes the lowest.
    """

    name: str = field(compare=False)
    size: int
    all_gather: tuple[Line, ...]
    all_reduce: tuple[Line, ...]
    reduce_scatter: tuple[Line, ...]
    all_to_all: tuple[Line, ...]
    send: tuple[Line, ...]

    @overload
    def seconds(self, move: Move, sent: float, *, calls: float = 1.0) -> float: ...
    @overload
    def seconds(self, move: Move, sent: NDArray[np.number], *, calls: float = 1.0) -> NDArray[np.float64]: ...

    def seconds(
        self, move: Move, sent: float | NDArray[np.number], *, calls: float = 1.0
    ) -> float | NDArray[np.float64]:
        """One collective in which the busiest rank sends `sent` bytes. `calls` scales only the latency."""
        lines: tuple[Line, ...] = getattr(self, move, _FREE)
        if isinstance(sent, np.ndarray):
            exact = sent.astype(np.float64, copy=False)
            return functools.reduce(np.minimum, [calls * fixed + exact * slope for fixed, slope in lines])
        return min([calls * fixed + sent * slope for fixed, slope in lines])

    def send_seconds(self, nbytes: float) -> float:
        """One message between neighbours in the group: the two that are furthest apart."""
        return min([fixed + nbytes * slope for fixed, slope in self.send])


_FREE = (Line(0.0, 0.0),)


@functools.lru_cache(maxsize=4096)
def spread_of(mesh: Mesh, axes: tuple[int, ...], per_node: int) -> Spread:
    if len(set(axes)) != len(axes) or not all(0 <= axis < len(mesh.shape) for axis in axes):
        raise UsageError(f"{axes} are not distinct axes of the mesh {mesh}.")
    if mesh.size > _MOST_RANKS:
        raise UsageError(f"The mesh {mesh} has {mesh.size:,} ranks. At most {_MOST_RANKS:,} can be priced.")
    size = math.prod(mesh.shape[axis] for axis in axes)
    others = [axis for axis in range(len(mesh.shape)) if axis not in axes]
    # One row for each group, with its members' nodes in ascending order.
    nodes = (np.arange(mesh.size) // per_node).reshape(mesh.shape)
    nodes = nodes.transpose(*others, *sorted(axes)).reshape(-1, size)
    enters = np.diff(nodes, prepend=-1) > 0
    touched = enters.sum(axis=1)
    rivals = np.bincount(nodes[enters & (touched > 1)[:, None]], minlength=1)
    return Spread(size, int(touched.max()), int(rivals.max()))


@functools.lru_cache(maxsize=4096)
def fabric_of(spread: Spread, inner: Link, outer: Link, nccl: bool) -> Fabric:
    size, nodes, rivals = spread
    if size == 1:
        return Fabric("none", 1, _FREE, _FREE, _FREE, _FREE, _FREE)
    launch = inner.launch if nodes == 1 else outer.launch
    rings, trees = (_NCCL_RING, _NCCL_TREE) if nccl else (_PLAIN, ())
    per_node = size / nodes

    def per_byte(move: str, inside: float, outside: float) -> float:
        """Both kinds of link work at once. The arguments say how much of a rank's bytes each carries."""
        within: float = inside / (inner.bandwidth * getattr(inner.efficiency, move))
        between: float = outside * rivals / (outer.bandwidth * getattr(outer.efficiency, move))
        return max(within if size > nodes else 0.0, between)

    def lines(protocols: Iterable[WireProtocol], near: float, far: float, slope: float) -> list[Line]:
        """`near` hops within nodes and `far` hops between them."""
        return [
            Line(
                launch * p.launch + near * inner.latency * p.inner_hop + far * outer.latency * p.outer_hop,
                slope / p.bandwidth,
            )
            for p in protocols
        ]

    def ring(move: str, laps: int) -> list[Line]:
        return lines(rings, laps * (size - nodes), laps * (nodes - 1), per_byte(move, 1, 1))

    # A tree is a chain within each node and a binary tree between them, climbed and then descended.
    # Each link carries the tensor twice, which is size / (size − 1) of what a ring sends.
    more = size / (size - 1)
    tree = lines(trees, 2 * (per_node - 1), 2 * math.log2(nodes), per_byte("all_reduce", more, more))
    # Every pair exchanges directly, so all of a node's ranks send through its cards, not one for the ring.
    leaving = (size - per_node) / (size - 1)
    exchange = per_byte("all_to_all", 1 - leaving, leaving * per_node)
    hop = (1, 0) if nodes == 1 else (0, 1)
    return Fabric(
        name=inner.name if nodes == 1 else outer.name if nodes == size else f"{inner.name} + {outer.name}",
        size=size,
        all_gather=_lowest(ring("all_gather", 1)),
        all_reduce=_lowest(ring("all_reduce", 2) + tree),
        reduce_scatter=_lowest(ring("reduce_scatter", 1)),
        all_to_all=_lowest(lines(rings, *hop, exchange)),
        send=_lowest(lines(rings, *hop, per_byte("send", 1, 1))),
    )


def _lowest(lines: Iterable[Line]) -> tuple[Line, ...]:
    """Without the lines that another beats at every size."""
    kept: list[Line] = []
    for line in sorted(lines):
        if not kept or line.per_byte < kept[-1].per_byte:
            kept.append(line)
    return tuple(kept)


# --- The cluster ---


@dataclass(frozen=True)
class Cluster:
    """Any number of equal nodes, each with `devices_per_node` equal devices. A rank is one device."""

    name: Name
    device: Annotated[str, checked(lambda device: device in ("cpu", "cuda"), '"cpu" or "cuda"')]
    memory: Bytes  # of one device
    devices_per_node: Count
    compute: Processor
    link: Link  # from one device to the others in its node
    network: Link  # from one node to the other nodes
    shared_memory: Flag = False  # a node keeps one copy of sharded parameters, so gathering them is free

    def fabric(self, mesh: Mesh, axes: tuple[int, ...]) -> Fabric:
        """The links crossed by ranks that differ along `axes`, while all such groups communicate."""
        spread = spread_of(mesh, tuple(axes), self.devices_per_node)
        return fabric_of(spread, self.link, self.network, self.device == "cuda")

    def operator_seconds(self, work: Work, share: float, nbytes: Sequence[int]) -> float:
        """One rank's part of a call: `share` of its flops, and its bytes of each operand and result."""
        return self.compute.seconds(work, share, nbytes)

    def stream_seconds(self, nbytes: float) -> float:
        """The time to read or write this many bytes in all, in tensors that already exist."""
        return self.compute.stream_seconds(nbytes)

    def to_json(self) -> dict[str, Any]:
        return to_table(self)

    @classmethod
    def from_json(cls, table: Mapping[str, Any]) -> "Cluster":
        return from_table(cls, table)
