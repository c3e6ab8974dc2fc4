"""Times work on all ranks at once, and fits the cost model's figures to the times.

Every rank does the same work while it is timed, since ranks compete for cores, caches and memory.
"""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx, nn

from shardwise.comm.communicator import Communicator
from shardwise.cost import Work, work_of
from shardwise.cost.cluster import Kernels, Processor, Slowdown
from shardwise.rules.call import Call

# --- Timing ---

Times = NDArray[np.float64]


class Stopwatch:
    """Times calls without making a GPU wait between them."""

    clock = staticmethod(time.perf_counter)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._timestamps: list[Any] = []

    def time(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._record_timestamp()
        result = function(*args, **kwargs)
        self._record_timestamp()
        return result

    def read(self) -> list[float]:
        spans = zip(self._timestamps[::2], self._timestamps[1::2], strict=True)
        if self._device.type != "cuda":
            return [end - start for start, end in spans]
        torch.cuda.synchronize(self._device)
        return [start.elapsed_time(end) / 1e3 for start, end in spans]

    def _record_timestamp(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            self._timestamps.append(torch.cuda.current_stream(self._device).record_event(event))
        else:
            self._timestamps.append(self.clock())


Task = Callable[[Stopwatch], object]


def in_rounds(comm: Communicator, tasks: Sequence[Task], seconds: float) -> list[Times]:
    """For each task, its timed calls in each round, averaged over the ranks. All ranks get the same.

    Tasks take turns, so that a machine whose speed drifts slows them alike. The first round only warms up.
    At least one more follows, and as many as start within `seconds`.
    """
    rounds: list[list[list[float]]] = []
    deadline = math.inf
    while not any(comm.exchange(len(rounds) > 1 and time.monotonic() > deadline)):
        rounds.append([_run(comm, task) for task in tasks])
        deadline = min(deadline, time.monotonic() + seconds)
    results = [torch.tensor(times, dtype=torch.float64) for times in zip(*rounds[1:], strict=True)]
    for times in results:
        comm.all_reduce(times, "avg")
    return [times.numpy() for times in results]


def _run(comm: Communicator, task: Task) -> list[float]:
    stopwatch = Stopwatch(comm.device)
    comm.barrier()
    task(stopwatch)
    return stopwatch.read()


@dataclass(frozen=True)
class Sample:
    work: Work
    nbytes: tuple[int, ...]
    seconds: float


class TimedGraph:
    """A task that runs a graph and times each operator, with the caches as the ones before left them."""

    def __init__(self, graph: fx.Graph, arguments: Sequence[Tensor]) -> None:
        self._graph, self._arguments = graph, arguments

    @torch.no_grad()
    def __call__(self, stopwatch: Stopwatch) -> None:
        class Interpreter(fx.Interpreter):
            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                return stopwatch.time(target, *args, **kwargs)

        Interpreter(nn.Module(), graph=self._graph).run(*self._arguments)

    def samples(self, rounds: Times) -> list[Sample]:
        calls = (Call.of_node(node) for node in self._graph.nodes if node.op == "call_function")
        return [
            Sample(work_of(call), _nbytes(call), float(seconds))
            for call, seconds in zip(calls, np.median(rounds, axis=0), strict=True)
            if call
        ]


def _nbytes(call: Call) -> tuple[int, ...]:
    specs = itertools.chain(call.operands, call.results)
    return tuple(int(math.prod(spec.shape)) * spec.dtype.itemsize for spec in specs)


# --- Fitting the cost model to timed operators ---

_TINY_BYTES = 64 << 10
# 2% apart, with 1 among them. Caches beat the memory's peak a little, and TF32 beats fp32's by far.
_TRAFFIC, _ARITHMETIC = np.geomspace(1 / 4, 256, 321), np.geomspace(1 / 32, 256, 417)


def fit_processor(start: Processor, samples: Sequence[Sample]) -> Processor:
    """`start` with its overheads and its kernels' slowdowns taken from the samples."""
    views = [each.seconds for each in samples if each.work.is_view]
    computing = [each for each in samples if not each.work.is_view]
    tiny = [each.seconds / each.work.launches for each in computing if sum(each.nbytes) < _TINY_BYTES]
    bare = replace(
        start,
        launch=significant(statistics.fmean(tiny)),
        # Where launches overlap, the host makes views while the device is busy.
        view=0.0 if start.overlaps else significant(statistics.fmean(views)),
        full=Kernels(),
        half=Kernels(),
    )
    families: defaultdict[tuple[bool, str], list[Sample]] = defaultdict(list)
    for each in computing:
        families[each.work.dtype in ("bf16", "fp16"), each.work.kernel].append(each)
    found: dict[bool, dict[str, Slowdown]] = {False: {}, True: {}}
    for (half, kernel), members in families.items():
        found[half][kernel] = _slowdown(bare, members)
    return replace(bare, full=Kernels(**found[False]), half=Kernels(**found[True]))


def _slowdown(bare: Processor, samples: Sequence[Sample]) -> Slowdown:
    """The best pair on a grid. That needs no solver, and fits a roofline's `max` as well as a sum."""
    flops = _ARITHMETIC[:, None] if any(each.work.flops for each in samples) else np.ones((1, 1))
    # A figure that the samples say nothing about stays at 1.
    error = 1e-5 * sum(each.seconds for each in samples) * (np.log(flops) ** 2 + np.log(_TRAFFIC) ** 2)
    for each in samples:
        launch, arithmetic, traffic = bare.terms(each.work, 1.0, each.nbytes)
        join = np.maximum if bare.overlaps else np.add
        predicted = join(join(launch, arithmetic * flops), traffic * _TRAFFIC)
        # Poisson's deviance is least where the total comes out right, and a step's time is a total.
        error += predicted - each.seconds * np.log(predicted)
    row, column = divmod(int(error.argmin()), len(_TRAFFIC))
    return Slowdown(significant(flops[row, 0]), significant(_TRAFFIC[column]))


def significant(figure: float) -> float:
    """No timing is good to more than three digits."""
    return float(f"{figure:.3g}")
