"""The global loss: a weighted mean over the ranks and micro-batches."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise._torch.compiling import never_entered, outside_the_graph
from shardwise._utils.arguments import check_callable
from shardwise.comm.communicator import Communicator
from shardwise.engine.batch_tensor import is_whole
from shardwise.errors import UsageError

Number = float | Tensor
"""A tensor is one that has not been read, since the host would wait for its GPU."""

# --- Counting targets ---

_LOSSES: dict[Callable[..., Any], inspect.Signature] = {
    function: inspect.signature(function)
    for name in ("cross_entropy", "nll_loss", "linear_cross_entropy")
    if (function := getattr(F, name, None))
}

# The operations after which a mean over targets is still one, by name and without underscores.
_CONVERSIONS = {"float", "double", "to", "type", "type_as", "cpu", "cuda", "clone", "detach", "contiguous"}
_IDENTITIES = _CONVERSIONS | {"view", "reshape", "squeeze", "unsqueeze", "mean", "sum", "neg", "negative"}
_PRODUCTS = {"mul", "multiply", "rmul", "imul"}
_QUOTIENTS = {"div", "divide", "true_divide", "truediv", "itruediv"}
_ELEMENTWISE_LOSSES = {
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub"}


class Mean(NamedTuple):
    value: Tensor | float  # Holding it keeps its id from being reused.
    targets: Number
    factors: tuple[float, ...]
    """What it has been multiplied or divided by.

    Comparing micro-batches shows whether these are constants.
    """


class TargetCounter(TorchFunctionMode):
    """Finds out whether a loss is a mean over targets, and over how many, by watching it being computed."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[Number] = []
        """The counted targets of every cross-entropy or NLL that was computed."""
        self.summed = False
        """Whether one was summed, to be divided by nobody knows what."""
        self._unreduced = False
        self._means: dict[int, Mean] = {}

    def weighting_of(self, loss: Tensor, rows: float) -> tuple[Number | None, list[float] | None]:
        """The targets of the one mean of which `loss` is a multiple, if it is, and a `weighting_check`."""
        if mean := self._means.get(id(loss)):
            return mean.targets, list(mean.factors)
        return None, None if self.summed else [float(count) / rows for count in self.counts]

    @never_entered
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.counts and func not in _LOSSES:
            return func(*args, **kwargs or {})
        if torch.compiler.is_dynamo_compiling():
            return outside_the_graph(self.__torch_function__, func, types, args, kwargs)
        if func in _LOSSES:
            call = _LOSSES[func].bind(*args, **kwargs or {})
            call.apply_defaults()
            is_mean = self._count(call.arguments)
            loss = func(*call.args, **call.kwargs)
            if is_mean:
                if isinstance(count := self.counts[-1], Tensor):
                    loss = torch.where(count > 0, loss, 0)  # An ignored target's gradient is zero anyway.
                self._means[id(loss)] = Mean(loss, count, ())
            return loss
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            name = getattr(func, "__name__", "").strip("_")
            self.summed |= self._unreduced and name == "sum" and result.is_floating_point()
            self._follow(name, [*args, *(kwargs or {}).values()], result)
        return result

    def _count(self, given: dict[str, Any]) -> bool:
        """Notes a loss's arguments, and returns whether it is a mean."""
        if not (isinstance(given["target"], Tensor) and isinstance(given["weight"], Tensor | None)):
            return False  # Torch will refuse it, in its own words.
        count = self._targets_in(given)
        self.counts.append(count)
        self.summed |= given["reduction"] == "sum"
        self._unreduced |= given["reduction"] == "none"
        is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
        is_mean = given["reduction"] == "mean" and not is_legacy
        if is_mean and _is_zero(count):
            given["reduction"] = "sum"  # Zero, where the mean of nothing would be NaN.
        return is_mean

    def _targets_in(self, given: dict[str, Any]) -> Number:
        """It is read where a mean of nothing has NaN gradients: with class weights, or in chunks."""
        count = _counted_targets(given["target"], given["weight"], given["ignore_index"])
        return count if given["weight"] is None and given.get("options") is None else float(count)

    def _follow(self, name: str, operands: list[Any], result: Tensor) -> None:
        means = [self._means[id(operand)] for operand in operands if id(operand) in self._means]
        if not means:
            return
        self._means.pop(id(result), None)  # It may have been changed in place.
        if len(means) > 1 or result.numel() != 1:
            return
        mean, leads = means[0], operands[0] is means[0].value
        others = [
            each for each in operands if each is not mean.value and isinstance(each, Tensor | int | float)
        ]
        if name in _PRODUCTS or (name in _QUOTIENTS and leads):
            factors = (each.item() if isinstance(each, Tensor) else each for each in others)
            self._means[id(result)] = Mean(result, mean.targets, (*mean.factors, *factors))
        elif (name in _IDENTITIES and leads) or (name in _SUMS and not any(map(torch.is_tensor, others))):
            self._means[id(result)] = mean._replace(value=result)


class MeanCounter(TargetCounter):
    """Also follows any other mean, and a sum that is divided by a count. An evaluation weights each batch's
    loss and metrics by what they are the means of."""

    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[int, tuple[Tensor, float]] = {}

    def count_of(self, value: Tensor | float) -> float | None:
        return float(mean.targets) if (mean := self._means.get(id(value))) else None

    def _targets_in(self, given: dict[str, Any]) -> float:
        return float(super()._targets_in(given))

    @never_entered
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LOSSES or torch.compiler.is_dynamo_compiling():
            return super().__torch_function__(func, types, args, kwargs)
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").strip("_")
        if type(result) is float and name in ("item", "float") and (mean := self._means.get(id(args[0]))):
            self._means[id(result)] = mean._replace(value=result)
        if not isinstance(result, Tensor):
            return result
        self.summed |= self._unreduced and name == "sum" and result.is_floating_point()
        if not result.ndim and args and isinstance(args[0], Tensor):
            if self._begins_mean(name, args, kwargs or {}):
                self._means[id(result)] = Mean(result, args[0].numel(), ())
                return result
            if (divisor := self._divisor_after(name, args)) is not None:
                self._sums[id(result)] = result, divisor
                if name in _QUOTIENTS:
                    self._means[id(result)] = Mean(result, divisor, ())
                    return result
        self._follow(name, [*args, *(kwargs or {}).values()], result)
        return result

    def _begins_mean(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        is_mean = name == "mean" or (
            name in _ELEMENTWISE_LOSSES and kwargs.get("reduction", "mean") == "mean"
        )
        return is_mean and args[0].ndim > 0

    def _divisor_after(self, name: str, args: Any) -> float | None:
        """If a call gives sums that have been scaled, by what they have been divided in all."""
        if name == "sum" and args[0].ndim:
            return 1.0
        if id(args[0]) not in self._sums:
            return None
        divisor = self._sums[id(args[0])][1]
        if name in _QUOTIENTS and len(args) > 1 and (not isinstance(args[1], Tensor) or is_whole(args[1])):
            return divisor * abs(float(args[1]))
        others = [self._sums.get(id(each), (None, None))[1] for each in args[1:] if isinstance(each, Tensor)]
        if name in _SUMS:
            return divisor if others == [divisor] else None
        return divisor if name in _IDENTITIES or (name in _PRODUCTS and not others) else None


def _counted_targets(target: Tensor, class_weights: Tensor | None, ignored: int | None) -> Number:
    """What torch divides by."""
    if target.is_floating_point():  # Probabilities, with the classes along one dimension.
        return target.numel() // max(1, target.shape[min(1, target.ndim - 1)])
    counted = target != (-100 if ignored is None else ignored)
    if class_weights is None:
        return counted.sum(dtype=torch.float64)
    classes = target[counted].long().clamp(0, class_weights.numel() - 1)  # Torch refuses any other.
    return class_weights.detach().flatten()[classes].sum(dtype=torch.float64)


def _is_zero(number: Number) -> bool:
    """As far as the host knows."""
    return not isinstance(number, Tensor) and not number


def unless_zero(number: Number, otherwise: Number) -> Number:
    return torch.where(number > 0, number, otherwise) if isinstance(number, Tensor) else number or otherwise


# --- Weighting and accumulating ---


@dataclass(frozen=True)
class Loss:
    """What a `loss_fn` returns to say more than its mean loss."""

    value: Tensor
    weight: float | Tensor | None = None
    """How many things `value` is the mean of. By default the counted targets, or else the rows."""
    metrics: Mapping[str, float | Tensor] | None = None
    """Other means, for `Run.metrics`."""


LossFn = Callable[[Any, Any], Tensor | Loss]

_GIVEN, _TARGETS, _ROWS = "a given weight", "counted targets", "rows"


class LocalLoss(NamedTuple):
    """The loss of one micro-batch on one rank. Without its tensors it can be sent as JSON."""

    value: Number
    weight: Number
    basis: str
    weighting_check: list[float] | None
    """Numbers that must be equal in all micro-batches for the weight to be exact, or None if none show it."""
    metrics: dict[str, Number]
    is_double: bool
    metric_weights: dict[str, float]
    """Of the metrics for which it is known what they are the means of."""

    @property
    def numbers(self) -> list[Number]:
        return [self.value, self.weight, *self.metrics.values()]

    def with_numbers(self, numbers: Sequence[Any]) -> "LocalLoss":
        value, weight, *metrics = numbers
        return self._replace(
            value=value, weight=weight, metrics=dict(zip(self.metrics, metrics, strict=False))
        )

    def read(self) -> "LocalLoss":
        return self.with_numbers([float(each) for each in self.numbers])

    def without_tensors(self) -> "LocalLoss":
        return self.with_numbers([None if isinstance(each, Tensor) else each for each in self.numbers])


def check_function(caller: str, fn: object) -> None:
    remedy = "It runs the model itself, so pass `lambda model, batch: ...`. "
    if getattr(fn, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss"):
        raise UsageError(f"{caller} takes a function of (model, batch), not a criterion. {remedy}".strip())
    check_callable(caller, fn, "model", "batch", remedy=remedy)


def measure_loss(loss_fn: LossFn, model: nn.Module, batch: Any, rows: float) -> tuple[Tensor, LocalLoss]:
    with TargetCounter() as counter:
        result = loss_fn(model, batch)
    value = as_loss(result).value
    return value, local_loss_of(result, rows, *counter.weighting_of(value, rows))


def local_loss_of(
    result: Tensor | Loss,
    rows: float,
    targets: Number | None,
    weighting_check: list[float] | None,
    metric_counts: Mapping[str, float | None] | None = None,
) -> LocalLoss:
    """Weights what `loss_fn` returned: as it says, or else by the `targets` of which it is the mean, or
    else by its rows."""
    loss = as_loss(result)
    weight, basis = (rows, _ROWS) if targets is None else (targets, _TARGETS)
    if loss.weight is not None:  # It is read, since the gradient of the script's mean of nothing is NaN.
        weight, basis, weighting_check = _given_weight(loss.weight), _GIVEN, []
    metrics = {str(name): _unread(f"Metric {name!r}", value) for name, value in (loss.metrics or {}).items()}
    counts = {str(name): count for name, count in (metric_counts or {}).items() if count is not None}
    is_double = loss.value.dtype == torch.float64
    return LocalLoss(
        _unread("The loss", loss.value), weight, basis, weighting_check, metrics, is_double, counts
    )


def as_loss(result: Tensor | Loss) -> Loss:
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


class StepLoss(Protocol):
    """What `Run` reports of a step."""

    first_rank: int
    """The first rank that had rows."""

    @property
    def weight(self) -> float: ...

    def loss(self, device: torch.device) -> Tensor: ...

    def metrics(self) -> dict[str, float]: ...

    def is_inexact(self) -> bool: ...


class GlobalLoss:
    """That of one global batch, which needs no weighting. So nothing is read from the device until asked."""

    first_rank = 0

    def __init__(self, loss: Loss, samples: int) -> None:
        """The tensors of `loss` must be its own."""
        self._value, self._weight = loss.value.detach(), samples if loss.weight is None else loss.weight
        self._metrics = {str(name): value for name, value in (loss.metrics or {}).items()}
        for name, value in self._metrics.items():
            if not (isinstance(value, Tensor) and value.numel() == 1):
                _number(f"Metric {name!r}", value)
        if not isinstance(self._weight, Tensor) or self._weight.is_cpu:
            _given_weight(self._weight)

    @property
    def weight(self) -> float:
        return _given_weight(self._weight)

    def loss(self, device: torch.device) -> Tensor:
        return self._value.reshape(()).to(device, torch.promote_types(self._value.dtype, torch.float32))

    def metrics(self) -> dict[str, float]:
        return {name: _number(f"Metric {name!r}", value) for name, value in self._metrics.items()}

    def is_inexact(self) -> bool:
        return False


class LossAccumulator:
    """Every rank adds the same local losses in the same order, and so gets the same bits."""

    def __init__(self) -> None:
        self.first_rank = 0
        self._local_losses: list[LocalLoss] = []

    @property
    def weight(self) -> float:
        return sum((float(each.weight) for each in self._read()), 0.0)

    def add(self, rank: int, local_losses: Iterable[Sequence[Any]]) -> None:
        for local_loss in (LocalLoss(*fields) for fields in local_losses):
            if self._local_losses and local_loss.basis != self._local_losses[0].basis:
                raise UsageError(
                    f"One part of the batch is weighted by {self._local_losses[0].basis} and another by "
                    f"{local_loss.basis}. Return sw.Loss(value, weight=...) on every path through loss_fn."
                )
            self.first_rank = min(self.first_rank, rank) if self._local_losses else rank
            self._local_losses.append(local_loss)

    def loss(self, device: torch.device) -> Tensor:
        if not self._local_losses:
            raise UsageError("No rank had a row to compute the loss of. Pass a batch that is not empty.")
        dtype = torch.float64 if self._local_losses[0].is_double else torch.float32
        return torch.as_tensor(self._mean_loss(), dtype=dtype, device=device)

    def metrics(self) -> dict[str, float]:
        local_losses = self._read()
        names = dict.fromkeys(name for local_loss in local_losses for name in local_loss.metrics)
        return {
            name: _mean(
                (each.metrics[name], each.metric_weights.get(name, each.weight))
                for each in local_losses
                if name in each.metrics
            )
            for name in names
        }

    def is_inexact(self) -> bool:
        checks = [each.weighting_check for each in self._local_losses if each.weight != 0]
        if len(checks) < 2 or all(check is not None and check == checks[0] for check in checks):
            return False
        checks = [each.weighting_check for each in self._read() if each.weight]
        return len(checks) > 1 and any(check is None or check != checks[0] for check in checks)

    def _mean_loss(self) -> Number:
        return _mean((each.value, each.weight) for each in self._read())

    def _read(self) -> Sequence[Any]:
        """The local losses, with all their numbers on the host."""
        return self._local_losses


class DeviceLossAccumulator(LossAccumulator):
    """For a training step on each rank's own rows. The tensors travel between devices, and stay unread."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        super().__init__()
        self._comm, self._device = comm, device
        self._tables: list[Tensor] = []
        """For each micro-batch, [ranks, numbers]. A rank without rows has zeros."""
        self._rows: list[tuple[int, int]] = []
        """The table and the row of each local loss."""
        self.total_weight: Number = 0.0

    def add_micro_batch(self, own: LocalLoss | None, everyones: Sequence[Sequence[Any] | None]) -> None:
        """`everyones` has each rank's local loss `without_tensors`."""
        found = {rank: LocalLoss(*theirs) for rank, theirs in enumerate(everyones) if theirs}
        if not found:
            return
        for rank, theirs in found.items():
            self.add(rank, [theirs])
            self._rows.append((len(self._tables), rank))
        width = max(len(each.numbers) for each in found.values())
        row = torch.zeros(width, dtype=torch.float64, device=self._device)
        for place, number in enumerate(own.numbers if own else ()):
            row[place].fill_(number.to(self._device) if isinstance(number, Tensor) else number)
        self._tables.append(table := row.new_empty(len(everyones), width))
        self._comm.all_gather(table.view(-1), row)
        weights = [each.weight for each in found.values()]
        self.total_weight = self.total_weight + (table[:, 1].sum() if None in weights else sum(weights))

    def _mean_loss(self) -> Tensor:
        values, weights = torch.cat([each[:, :2] for each in self._tables]).unbind(1)
        return (torch.where(weights > 0, values, 0) * (weights / weights.sum())).sum()

    def _read(self) -> list[LocalLoss]:
        tables = [each.tolist() for each in self._tables]
        pairs = zip(self._local_losses, self._rows, strict=True)
        return [each.with_numbers(tables[table][rank]) for each, (table, rank) in pairs]


def _mean(terms: Iterable[tuple[float, float]]) -> float:
    counted = [(value, weight) for value, weight in terms if weight]
    total = sum(weight for _, weight in counted)
    return sum(value * (weight / total) for value, weight in counted) if counted else math.nan


def _given_weight(value: Any) -> float:
    if not 0 <= (weight := _number("The weight of sw.Loss", value)) < math.inf:
        raise UsageError(f"The weight of sw.Loss is {weight}. Give a finite count, zero or more.")
    return weight


def _unread(what: str, value: Any) -> Number:
    """A copy, since the script may go on to change the tensor."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().to(torch.float64, copy=True).reshape(())
    return _number(what, value)


def _number(what: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{what} must be a single number, not {value!r}. Take its mean first.") from None
