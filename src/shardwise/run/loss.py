"""The global loss: a weighted mean over parts of the global batch, one for each rank and micro-batch."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.data.arguments import check_callable
from shardwise.errors import UsageError
from shardwise.run.targets import TargetCounter


@dataclass(frozen=True)
class Loss:
    """What a `loss_fn` returns to say more than its mean loss."""

    value: Tensor
    weight: float | Tensor | None = None
    """How many things `value` is the mean of. By default the counted targets, or else the rows."""
    metrics: Mapping[str, float | Tensor] | None = None
    """Other means over the same things, for `Run.metrics`."""


LossFn = Callable[[Any, Any], Tensor | Loss]

_GIVEN, _TARGETS, _ROWS = "a given weight", "counted targets", "rows"


class Report(NamedTuple):
    """One part's loss, in a form that travels as JSON."""

    value: float
    weight: float
    basis: str
    premise: list[float] | None
    """Numbers that must be equal in all parts for the weight to be exact, or None if nothing shows it."""
    metrics: dict[str, float]
    is_double: bool


def check_function(caller: str, fn: object) -> None:
    remedy = "It runs the model itself, so pass `lambda model, batch: ...`. "
    if getattr(fn, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss"):
        raise UsageError(f"{caller} takes a function of (model, batch), not a criterion. {remedy}".strip())
    check_callable(caller, fn, "model", "batch", remedy=remedy)


def measure(
    loss_fn: LossFn, model: nn.Module, batch: Any, rows: int, counter: TargetCounter | None = None
) -> tuple[Tensor, Report]:
    with counter or TargetCounter() as counter:
        result = loss_fn(model, batch)
    value = _as_loss(result).value
    if mean := counter.mean_behind(value):
        return value, report_on(result, rows, mean.targets, list(mean.factors))
    return value, report_on(
        result, rows, None, None if counter.summed else [n / rows for n in counter.counts]
    )


def report_on(result: Tensor | Loss, rows: int, targets: float | None, premise: list[float] | None) -> Report:
    """Weights what `loss_fn` returned: as it says, or else by the `targets` of which it is the mean, or
    else by its rows."""
    loss = _as_loss(result)
    weight, basis = (rows, _ROWS) if targets is None else (targets, _TARGETS)
    if loss.weight is not None:
        weight, basis, premise = _number("The weight of sw.Loss", loss.weight), _GIVEN, []
        if not 0 <= weight < math.inf:
            raise UsageError(f"The weight of sw.Loss is {weight}. Give a finite count, zero or more.")
    metrics = {str(name): _number(f"Metric {name!r}", value) for name, value in (loss.metrics or {}).items()}
    return Report(loss.value.item(), weight, basis, premise, metrics, loss.value.dtype == torch.float64)


def _as_loss(result: Tensor | Loss) -> Loss:
    loss = result if isinstance(result, Loss) else Loss(result)
    if not isinstance(loss.value, Tensor) or loss.value.numel() != 1:
        found = (
            f"shape {list(loss.value.shape)}" if isinstance(loss.value, Tensor) else type(loss.value).__name__
        )
        raise UsageError(
            f"loss_fn must return the mean loss, a tensor of one element or sw.Loss, not {found}."
        )
    if not isinstance(loss.metrics, Mapping | None):
        raise UsageError(
            f"The metrics of sw.Loss need names, as in {{'accuracy': value}}, and a "
            f"{type(loss.metrics).__name__} has none."
        )
    return loss


class Tally:
    """Every rank adds the same reports in the same order, and so gets the same bits."""

    def __init__(self) -> None:
        self.weight = 0.0
        self.first_rank = 0
        """The first rank that had rows."""
        self._reports: list[Report] = []

    def add(self, rank: int, reports: Iterable[list[Any]]) -> None:
        for report in (Report(*fields) for fields in reports):
            if self._reports and report.basis != self._reports[0].basis:
                raise UsageError(
                    f"One part of the batch is weighted by {self._reports[0].basis} and another by "
                    f"{report.basis}. Return sw.Loss(value, weight=...) on every path through loss_fn."
                )
            self.first_rank = min(self.first_rank, rank) if self._reports else rank
            self._reports.append(report)
            self.weight += report.weight

    def loss(self, device: torch.device) -> Tensor:
        if not self._reports:
            raise UsageError("No rank had a row to compute the loss of. Pass a batch that is not empty.")
        dtype = torch.float64 if self._reports[0].is_double else torch.float32
        return torch.tensor(_mean((r.value, r.weight) for r in self._reports), dtype=dtype, device=device)

    def metrics(self) -> dict[str, float]:
        names = dict.fromkeys(name for report in self._reports for name in report.metrics)
        return {
            name: _mean((r.metrics[name], r.weight) for r in self._reports if name in r.metrics)
            for name in names
        }

    def is_inexact(self) -> bool:
        premises = [report.premise for report in self._reports if report.weight]
        return len(premises) > 1 and any(premise is None or premise != premises[0] for premise in premises)


def _mean(terms: Iterable[tuple[float, float]]) -> float:
    counted = [(value, weight) for value, weight in terms if weight]
    total = sum(weight for _, weight in counted)
    return sum(value * (weight / total) for value, weight in counted) if counted else math.nan


def _number(what: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{what} must be a single number, not {value!r}. Take its mean first.") from None
