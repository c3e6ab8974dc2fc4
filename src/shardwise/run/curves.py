"""`run.log()`: the script's values, with throughput, memory and model FLOPs utilisation.

[Note: who must log] On global batches every rank knows the whole batch's values and sizes. So the call is no
collective, and rank 0 may make it alone: it asks the others' status threads for their memory. Once the ranks
train on their own rows, they all must call it, and it averages.
"""

import math
import time
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from torch import Tensor

from shardwise._utils.arguments import integer
from shardwise._utils.schema import naming
from shardwise._utils.units import brief
from shardwise.comm.communicator import world_of
from shardwise.errors import UsageError
from shardwise.run.summary import Meter, peak_bytes
from shardwise.run.throughput import Interval
from shardwise.run.trackers import Trackers

if TYPE_CHECKING:
    from shardwise.cost.cluster import Peaks
    from shardwise.eager.steps import EagerSteps
    from shardwise.graph.execute.steps import GraphSteps

_LABEL = "log() (which every rank must call, since each has rows of its own)"
_TOPIC, _MEMORY = "peak memory", "perf/peak_memory_bytes"
_QUESTIONS_A_SECOND = 20  # What rank 0 asks of the others, at most.


class Curves:
    def __init__(self, steps: "EagerSteps | GraphSteps", meter: Meter) -> None:
        self._steps, self._meter, self._throughput = steps, meter, meter.throughput
        self._comm, device = steps.engine.state.axes.everyone, steps.engine.state.device
        self._device, self._trackers = device, Trackers()
        self._watchdog = world_of(self._comm).watchdog
        self._watchdog.handlers[_TOPIC] = lambda _: {"bytes": peak_bytes(device)}
        self._others_peak, self._next_survey = 0, 0.0
        self._peak: Peaks | float | None = None
        self._first_step, self._highest = 0, -1
        """The step that the run started from, and the highest that has been logged."""
        self._steps_before = 0
        self._begun_at_start: int | None = 0
        """None once the trackers have been told that training has gone on from the first step."""

    @property
    def step(self) -> int:
        return self._first_step + self._meter.steps_taken - self._steps_before

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "highest": self._highest}

    def load_state_dict(self, saved: Mapping[str, int]) -> None:
        self._first_step, self._highest = saved["step"], saved.get("highest", -1)
        self._steps_before, self._begun_at_start = self._meter.steps_taken, self._throughput.steps_begun

    def log(
        self, values: Mapping[str, Any] | None, step: int | None, to: Any, peak_flops: float | str | None
    ) -> dict[str, float]:
        if self._steps.engine.guard.closed:
            raise UsageError("This run is closed. Call run.log before run.close, or inside the with block.")
        self._steps.engine.check_idle("run.log")
        self._throughput.pause()
        try:
            written = _numbers({} if values is None else values)
            number = self.step if step is None else integer("step", _scalar(step), least=0)
            if peak_flops is not None:
                self._peak = _read_peak(peak_flops)
            if to is not None:
                self._trackers.choose(to)
            written = self._with_figures(written)
            if self._comm.rank == 0:
                self._note_restart(number, is_default=step is None)
                self._trackers.write(written, number)
            self._highest = max(self._highest, number)
            return written
        finally:
            self._throughput.resume()

    def close(self) -> None:
        self._trackers.close()

    def _note_restart(self, step: int, *, is_default: bool) -> None:
        """Only training makes earlier points obsolete. A script may load an old checkpoint to evaluate it."""
        if self._begun_at_start not in (None, self._throughput.steps_begun):
            self._begun_at_start = None
            first = min(step, self._first_step + 1) if is_default else step
            self._trackers.restart(max(first, self._highest + 1))

    def _with_figures(self, values: dict[str, float]) -> dict[str, float]:
        """See [Note: who must log]."""
        interval = self._throughput.take()
        if self._throughput.flops is None:
            self._start_counting()
        figures = self._figures(interval) if interval and interval.seconds else {}
        if self._comm.world_size > 1 and (self._throughput.has_own_rows or not self._steps.is_global):
            everyones = self._comm.exchange([values, figures], _LABEL)
            values, figures = (_means(each) for each in zip(*everyones, strict=True))
            if figures:
                figures[_MEMORY] = max(theirs.get(_MEMORY, 0) for _, theirs in everyones)
        elif figures and self._comm.rank == 0:
            figures[_MEMORY] = max(figures[_MEMORY], self._peak_of_others())
        return values | {name: value for name, value in figures.items() if value > 0 and name not in values}

    def _start_counting(self) -> None:
        # These take a while to import.
        from shardwise.cost.local import known_peaks
        from shardwise.run.flops import ModelFlops

        self._peak = self._peak or known_peaks(self._comm.backend, self._device, self._comm.ranks_on_host)
        self._throughput.flops = ModelFlops(self._steps)

    def _figures(self, interval: Interval) -> dict[str, float]:
        """What is unknown is zero or NaN."""
        flops_per_second = interval.flops / interval.seconds / self._comm.world_size
        return {
            "perf/step_seconds": interval.seconds / interval.steps,
            "perf/samples_per_second": interval.samples / interval.seconds,
            "perf/tokens_per_second": interval.tokens / interval.seconds,
            "perf/flops_per_second_per_device": flops_per_second,
            "perf/mfu": flops_per_second / self._peak_flops(),
            _MEMORY: peak_bytes(self._device),
        }

    def _peak_flops(self) -> float:
        if self._peak is None or isinstance(self._peak, float):
            return self._peak or math.nan
        assert self._throughput.flops
        precision = self._throughput.flops.precision
        return self._peak.bf16 / 2 if precision == "tf32" else float(getattr(self._peak, precision))

    def _peak_of_others(self) -> int:
        others = range(1, self._comm.world_size)
        if others and time.monotonic() >= self._next_survey:
            answers = self._watchdog.channel.survey(others, {"topic": _TOPIC}).values()
            peaks = [each.get("bytes", 0) for each in answers if isinstance(each, dict)]
            self._others_peak = max(peaks, default=self._others_peak)
            self._next_survey = time.monotonic() + max(1, len(others) / _QUESTIONS_A_SECOND)
        return self._others_peak


def _numbers(values: object) -> dict[str, float]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) and name for name in values):
        raise UsageError(
            f"run.log takes a dict with names for keys, as in {{'loss': loss}}, not {brief(values)}."
        )
    numbers: dict[str, float] = {}
    for name, given in values.items():
        if not isinstance(value := _scalar(given), Real):
            is_array = isinstance(value, Tensor | np.ndarray)
            found = f"has shape {list(value.shape)}" if is_array else f"is {brief(value)}"
            remedy = "Take its mean first." if is_array else "Give anything else to the tracker itself."
            raise UsageError(f"run.log writes single numbers, and {name!r} {found}. {remedy}")
        numbers[name] = int(value) if isinstance(value, Integral) else float(value)
    return numbers


def _scalar(value: Any) -> Any:
    is_array = isinstance(value, Tensor | np.ndarray | np.generic)
    return value.item() if is_array and math.prod(value.shape) == 1 else value


def _means(by_rank: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each over the ranks that have it. A value on which they agree stays as it is."""
    columns: dict[str, list[float]] = {}
    for values in by_rank:
        for name, value in values.items():
            columns.setdefault(name, []).append(value)
    return {name: each[0] if len(set(each)) == 1 else sum(each) / len(each) for name, each in columns.items()}


def _read_peak(given: float | str) -> "Peaks | float":
    from shardwise.cost.cluster import PRESETS, Flops

    if isinstance(given, str) and given.lower() in PRESETS:
        return PRESETS[given.lower()].compute.flops
    with naming(f"peak_flops takes a rate, or one of {', '.join(PRESETS)}"):
        return float(get_args(Flops)[-1].read(given))
