"""Times and verifies collectives over a sweep of sizes, as nccl-tests does.

[Note: test inputs] The right result is known exactly: in every type, on any number of ranks, in any order.
Each rank's input is a random cycle of small positive integers, which any rank can work out for itself.
The cycle's length is prime, so data that lands a chunk or a piece away from its place does not match.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardwise._utils.host import available_memory
from shardwise.comm.addresses import host_identity
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import connect
from shardwise.errors import ShardwiseError
from shardwise.tools.bench.sweep import DATATYPES, Sweep
from shardwise.tools.ranks import check_size

# --- Each collective as data: how to call it, what it must give, and how nccl-tests rates its traffic ---


@dataclass(frozen=True)
class Case:
    """One row of the table, as one rank sees it."""

    comm: Communicator
    output: Tensor
    input: Tensor
    count: int
    op: str
    root: int


class Piece(NamedTuple):
    """Where `count` elements of an output come from."""

    source: int | None
    """A rank's input, or None for the reduction of them all."""
    place: int = 0
    """Which piece of it."""


@dataclass(frozen=True)
class Collective:
    call: Callable[[Case], object]
    expect: Callable[[Case], Sequence[Piece]]
    bus_factor: Callable[[int], float]
    """From algbw to busbw, which is the rate on each link and so compares across numbers of ranks."""
    input: Literal["one", "each"] = "one"
    """Whether it holds one piece of `count` elements, or one for each rank."""
    output: Literal["one", "each", "in place"] = "in place"
    reduces: bool = False
    rooted: bool = False


def _all_but_own(ranks: int) -> float:
    return (ranks - 1) / ranks


def _from_each(case: Case, place: int = 0) -> list[Piece]:
    return [Piece(rank, place) for rank in range(case.comm.world_size)]


def _pass_round(case: Case) -> None:
    """Each rank sends to the next, and receives from the one before."""
    comm = case.comm
    if comm.world_size == 1:
        case.output.copy_(case.input)
        return
    transfers = [(comm.send, case.input, comm.rank + 1), (comm.recv, case.output, comm.rank - 1)]
    if comm.rank % 2:
        transfers.reverse()  # A GPU runs them in order, and would wait for ever if all ranks sent first.
    handles = [start(tensor, peer % comm.world_size, async_op=True) for start, tensor, peer in transfers]
    for handle in filter(None, handles):
        handle.wait()


BY_NAME = {
    "all_reduce": Collective(
        call=lambda c: c.comm.all_reduce(c.input, c.op),
        expect=lambda c: [Piece(None)],
        bus_factor=lambda ranks: 2 * _all_but_own(ranks),
        reduces=True,
    ),
    "reduce_scatter": Collective(
        call=lambda c: c.comm.reduce_scatter(c.output, c.input, c.op),
        expect=lambda c: [Piece(None, c.comm.rank)],
        bus_factor=_all_but_own,
        input="each",
        output="one",
        reduces=True,
    ),
    "all_gather": Collective(
        call=lambda c: c.comm.all_gather(c.output, c.input),
        expect=_from_each,
        bus_factor=_all_but_own,
        output="each",
    ),
    "all_to_all": Collective(
        call=lambda c: c.comm.all_to_all(c.output, c.input),
        expect=lambda c: _from_each(c, c.comm.rank),
        bus_factor=_all_but_own,
        input="each",
        output="each",
    ),
    "broadcast": Collective(
        call=lambda c: c.comm.broadcast(c.input, c.root),
        expect=lambda c: [Piece(c.root)],
        bus_factor=lambda ranks: 1,
        rooted=True,
    ),
    "reduce": Collective(
        call=lambda c: c.comm.reduce(c.input, c.root, c.op),
        expect=lambda c: [Piece(None if c.comm.rank == c.root else c.comm.rank)],
        bus_factor=lambda ranks: 1,
        reduces=True,
        rooted=True,
    ),
    "scatter": Collective(
        call=lambda c: c.comm.scatter(c.output, c.input, c.root),
        expect=lambda c: [Piece(c.root, c.comm.rank)],
        bus_factor=_all_but_own,
        input="each",
        output="one",
        rooted=True,
    ),
    "gather": Collective(
        call=lambda c: c.comm.gather(c.output, c.input, c.root),
        expect=lambda c: _from_each(c) if c.comm.rank == c.root else [],
        bus_factor=_all_but_own,
        output="each",
        rooted=True,
    ),
    "sendrecv": Collective(
        call=_pass_round,
        expect=lambda c: [Piece((c.comm.rank - 1) % c.comm.world_size)],
        bus_factor=lambda ranks: 1,
        output="one",
    ),
}


# --- Test inputs ---

PERIOD = 10_007
POISON = 127
"""No input or result has this value, so it gives away an output that was never written."""

# Results stay below 127, which int8 and bfloat16 both hold exactly. So only a few ranks may contribute to
# an element of a sum or product. The others give the identity.
# For each op: the largest input, the most ranks that contribute, and the identity.
_LIMITS = {"sum": (15, 8, 0), "avg": (15, 8, 0), "prod": (3, 4, 1)}
_BLOCK = 100 * PERIOD  # Elements handled at once, so that checking takes little memory.


def input_cycle(rank: int, ranks: int, op: str) -> Tensor:
    """The cycle that `rank` puts in."""
    largest, contributors, identity = _LIMITS.get(op, (100, ranks, 0))
    values = torch.randint(1, largest + 1, (PERIOD,), generator=torch.Generator().manual_seed(rank))
    return values.where((torch.arange(PERIOD) + rank) % ranks < contributors, identity)


@functools.cache
def reduced_cycle(ranks: int, op: str) -> Tensor:
    """The cycle that a reduction must give. It shares no code with the reductions that it judges."""
    combine = {"prod": torch.mul, "min": torch.minimum, "max": torch.maximum}.get(op, torch.add)
    total = functools.reduce(combine, (input_cycle(rank, ranks, op) for rank in range(ranks)))
    return total.double() / ranks if op == "avg" else total


def fill_cycle(tensor: Tensor, cycle: Tensor, start: int) -> None:
    """Writes `cycle` over and over, from its element `start`."""
    block = _block(tensor, cycle, start)
    for part in tensor.split(_BLOCK):
        part.copy_(block[: len(part)])


def count_wrong(tensor: Tensor, cycle: Tensor, start: int) -> int:
    """How many elements differ from what `fill_cycle` would have written."""
    block = _block(tensor, cycle, start)
    agrees: Callable[[Tensor, Tensor], Tensor] = torch.eq
    if cycle.is_floating_point() and tensor.is_floating_point():
        # An average alone is rounded, and a backend may divide before it adds.
        agrees = functools.partial(torch.isclose, rtol=4 * torch.finfo(tensor.dtype).eps, atol=0)
    return sum(int((~agrees(part, block[: len(part)])).sum()) for part in tensor.split(_BLOCK))


def _block(like: Tensor, cycle: Tensor, start: int) -> Tensor:
    # The cast rounds an average of integers towards zero, as the backends do.
    return cycle.roll(-(start % PERIOD)).to(like).repeat(min(len(like), _BLOCK) // PERIOD + 1)


# --- Measuring ---


@dataclass(frozen=True)
class Row:
    size: int
    """Bytes in the larger of a rank's input and output."""
    count: int
    """Elements in one piece."""
    datatype: str
    op: str
    root: int
    seconds: float
    """Of one call: the mean over calls and ranks."""
    algbw: float
    busbw: float
    """Both in bytes per second."""
    wrong: int | None
    """Elements, over all ranks and checks. None if nothing was checked."""


def run_sweep(sweep: Sweep, ranks: int | None, backend: str | None) -> None:
    """One rank's part of `shardwise bench`."""
    with connect(backend) as comm:
        check_size(ranks, comm.world_size)
        sweep.check_ranks(comm.world_size)
        if comm.device.type == "cuda":
            memory = torch.cuda.mem_get_info(comm.device)[0]
        else:
            memory = available_memory() // comm.ranks_on_host
        sweep.check_memory(min(comm.exchange(memory)))
        wrong = sum(_show(comm, sweep, name, measure(comm, sweep, name)) for name in sweep.collectives)
        comm.barrier()  # The first rank to fail ends the job, so rank 0 must have printed by then.
    if wrong:
        raise ShardwiseError(
            f"{wrong:,} elements came out wrong on backend {comm.backend}: see the #wrong column. "
            "Do not train on it. Compare another --backend, to tell a fault of this one from the hardware's."
        )


def measure(comm: Communicator, sweep: Sweep, name: str) -> Iterator[Row]:
    """Times and verifies one collective over a sweep. Every rank takes part, and gets the same rows."""
    collective, ranks = BY_NAME[name], comm.world_size
    ops = sweep.ops if collective.reduces else ["none"]
    roots = [-1] if not collective.rooted else range(ranks) if sweep.root is None else [sweep.root]
    pieces = ranks if "each" in (collective.input, collective.output) else 1
    for datatype, op, root, size in itertools.product(sweep.datatypes, ops, roots, sweep.sizes):
        dtype: torch.dtype = getattr(torch, DATATYPES[datatype])
        count = size // dtype.itemsize // pieces
        case = Case(comm, *_tensors(comm, collective, count, dtype, sweep.alloc), count, op, root)
        mine = _time(collective, case, sweep), sum(_check(collective, case, n) for n in range(sweep.checks))
        del case  # Before the next, larger one is allocated.

        times, wrongs = zip(*comm.exchange(mine), strict=True)
        size, seconds = count * pieces * dtype.itemsize, statistics.fmean(times)
        algbw, wrong = size / seconds, sum(wrongs) if sweep.checks else None
        yield Row(
            size, count, datatype, op, root, seconds, algbw, algbw * collective.bus_factor(ranks), wrong
        )


def _tensors(
    comm: Communicator, collective: Collective, count: int, dtype: torch.dtype, alloc: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the input. They hold zeros, which no number of reductions in place makes overflow."""

    def zeros(pieces: str) -> torch.Tensor:
        numel = count * (comm.world_size if pieces == "each" else 1)
        if alloc:
            return comm.alloc(numel, dtype).zero_()
        return torch.zeros(numel, dtype=dtype, device=comm.device)

    input = zeros(collective.input)
    return input if collective.output == "in place" else zeros(collective.output), input


def _time(collective: Collective, case: Case, sweep: Sweep) -> float:
    def repeat(times: int) -> None:
        for _ in range(times):
            collective.call(case)
        if case.input.is_cuda:
            torch.cuda.synchronize(case.input.device)

    repeat(sweep.warmup_iters)
    case.comm.barrier()
    started = time.perf_counter()
    repeat(sweep.iters)
    return (time.perf_counter() - started) / sweep.iters


def _check(collective: Collective, case: Case, shift: int) -> int:
    """The wrong elements of one call on this rank. A new `shift` shows up data left from the last call."""
    ranks = case.comm.world_size
    case.output.fill_(POISON)
    fill_cycle(case.input, input_cycle(case.comm.rank, ranks, case.op), shift)
    collective.call(case)
    wrong = 0
    for index, (source, place) in enumerate(collective.expect(case)):
        cycle = reduced_cycle(ranks, case.op) if source is None else input_cycle(source, ranks, case.op)
        piece = case.output.narrow(0, index * case.count, case.count)
        wrong += count_wrong(piece, cycle, shift + place * case.count)
    return wrong


# --- Printing ---

_COLUMNS = "{:>11} {:>11} {:>8} {:>5} {:>4} {:>10} {:>7} {:>7} {:>7}"
_NAMES = ("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong")
_UNITS = ("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "")


def _show(comm: Communicator, sweep: Sweep, name: str, rows: Iterable[Row]) -> int:
    """Prints each row as it comes, on rank 0, as nccl-tests does. Returns the number of wrong elements.

    All other lines start with '#', so the output feeds awk or gnuplot.
    """

    def say(line: str) -> None:
        if comm.rank == 0:
            print(line.rstrip(), flush=True)

    hosts = len(set(comm.exchange(host_identity())))
    tensors = "comm.alloc" if sweep.alloc else "ordinary"
    say(f"# {name}: backend {comm.backend}, ranks {comm.world_size}, hosts {hosts}")
    say(f"# {tensors} tensors on {comm.device.type}, iters {sweep.iters}, warmup iters {sweep.warmup_iters}")
    say("#")
    say("#" + _COLUMNS.format(*_NAMES))
    say("#" + _COLUMNS.format(*_UNITS))
    seen = []
    for row in rows:
        seen.append(row)
        say(" " + _format(row))
    wrong = sum(row.wrong or 0 for row in seen)
    verdict = f"{wrong} FAILED" if wrong else "0 OK" if sweep.checks else "not checked"
    say(f"# Out of bounds values : {verdict}")
    say(f"# Avg bus bandwidth    : {statistics.fmean(row.busbw for row in seen) / 1e9:.4f}")
    say("#")
    return wrong


def _format(row: Row) -> str:
    figures = (f"{figure:.2f}" for figure in (row.seconds * 1e6, row.algbw / 1e9, row.busbw / 1e9))
    wrong = "N/A" if row.wrong is None else row.wrong
    return _COLUMNS.format(row.size, row.count, row.datatype, row.op, row.root, *figures, wrong)
