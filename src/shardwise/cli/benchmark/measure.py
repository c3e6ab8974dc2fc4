"""Times and verifies one collective over a sweep. Every rank takes part, and gets the same rows."""

import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from shardwise.cli.benchmark import patterns
from shardwise.cli.benchmark.collectives import BY_NAME, Case, Collective
from shardwise.cli.benchmark.sweep import DATATYPES, Sweep
from shardwise.comm.addresses import host_identity
from shardwise.comm.communicator import Communicator
from shardwise.cost.host import available_memory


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


def measure(comm: Communicator, sweep: Sweep, name: str) -> Iterator[Row]:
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


def memory_per_rank(comm: Communicator) -> int:
    """The bytes that the worst-off rank can have."""
    hosts = comm.exchange(host_identity())
    if comm.device.type == "cuda":
        mine = torch.cuda.mem_get_info(comm.device)[0]
    else:
        mine = available_memory() // hosts.count(hosts[comm.rank])
    return int(min(comm.exchange(mine)))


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
    case.output.fill_(patterns.POISON)
    patterns.fill(case.input, patterns.given(case.comm.rank, ranks, case.op), shift)
    collective.call(case)
    wrong = 0
    for index, (source, place) in enumerate(collective.expect(case)):
        cycle = patterns.reduced(ranks, case.op) if source is None else patterns.given(source, ranks, case.op)
        piece = case.output.narrow(0, index * case.count, case.count)
        wrong += patterns.count_wrong(piece, cycle, shift + place * case.count)
    return wrong
