"""What `Run.summary` returns."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from shardwise._utils.units import format_bytes

_MOST_COLUMNS = 4


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    parameters: int
    gradients: int
    """The most that any backward pass has left."""
    optimizer_state: int
    buffers: int
    peak: int
    """The most that the process has had resident, or on a GPU that torch has had allocated."""


@dataclass(frozen=True)
class Figures:
    """Times and traffic are the means for a step. They leave out the first, unless there is no other."""

    steps: int
    first_step_seconds: float
    step_seconds: float
    """The sum of the next three."""
    compute_seconds: float
    waiting_seconds: float
    data_seconds: float
    bytes_per_step: float
    bytes_sent: int
    """In all, inside steps and out."""
    memory: Memory


@dataclass(frozen=True)
class Summary(Figures):
    """Times and traffic are the means over the ranks. Steps and memory are the most on any."""

    slowest_rank: int | None
    """The one that the others wait for: it takes longest over compute and data. None before any step."""
    ranks: tuple[Figures, ...]

    @classmethod
    def of(cls, ranks: Sequence[Figures]) -> Self:
        def mean(name: str) -> float:
            return statistics.fmean(getattr(each, name) for each in ranks)

        steps = max(each.steps for each in ranks)
        return cls(
            steps=steps,
            first_step_seconds=mean("first_step_seconds"),
            step_seconds=mean("step_seconds"),
            compute_seconds=mean("compute_seconds"),
            waiting_seconds=mean("waiting_seconds"),
            data_seconds=mean("data_seconds"),
            bytes_per_step=mean("bytes_per_step"),
            bytes_sent=round(mean("bytes_sent")),
            memory=Memory(*map(max, zip(*(dataclasses.astuple(each.memory) for each in ranks), strict=True))),
            slowest_rank=_by_busy_time(ranks)[-1] if steps else None,
            ranks=tuple(ranks),
        )

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        fields = dataclasses.asdict(self)
        return fields | {"ranks": list(fields["ranks"])}

    def __str__(self) -> str:
        order = _by_busy_time(self.ranks)
        shown = sorted(order) if len(order) <= _MOST_COLUMNS else [order[0], order[-1]]
        columns = {f"rank {rank}": self._cells(self.ranks[rank]) for rank in shown}
        if len(order) > _MOST_COLUMNS:
            columns["all ranks"] = self._cells(self)
        rows = [("", list(columns))]
        rows += [(name, [cells[name] for cells in columns.values()]) for name in self._cells(self)]
        lines = [f"{name:16}" + "".join(f"{cell:>12}" for cell in cells) for name, cells in rows]
        return "\n".join([self._headline(), *lines])

    def _headline(self) -> str:
        if not self.steps:
            return "No step yet."
        first = f"The first took {_duration(self.first_step_seconds)}, and is left out."
        steps = f"{self.steps:,} steps. {first}" if self.steps > 1 else "1 step."
        return f"{steps} Rank {self.slowest_rank} is the slowest." if len(self.ranks) > 1 else steps

    def _cells(self, figures: Figures) -> dict[str, str]:
        times = {
            "step": _duration(figures.step_seconds),
            "  compute": _duration(figures.compute_seconds),
            "  waiting": _duration(figures.waiting_seconds),
            "  data": _duration(figures.data_seconds),
            "sent in a step": format_bytes(figures.bytes_per_step),
        }
        sizes = {"sent_in_all": figures.bytes_sent} | vars(figures.memory)
        return (times if self.steps else {}) | {
            name.replace("_", " "): format_bytes(size) for name, size in sizes.items()
        }


def _by_busy_time(ranks: Sequence[Figures]) -> list[int]:
    return sorted(range(len(ranks)), key=lambda rank: ranks[rank].compute_seconds + ranks[rank].data_seconds)


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
