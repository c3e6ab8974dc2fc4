"""Finds out whether a loss is a mean over targets, and over how many, by watching it being computed."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise._torch.compiling import never_entered, outside_the_graph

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
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub"}


class Mean(NamedTuple):
    tensor: Tensor  # Holding it keeps its id from being reused.
    targets: float
    factors: tuple[float, ...]
    """What it has been multiplied or divided by. Comparing the parts shows whether these are constants."""


class TargetCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: list[float] = []
        """The counted targets of every cross-entropy or NLL that was computed."""
        self.summed = False
        """Whether one was summed, to be divided by nobody knows what."""
        self._unreduced = False
        self._means: dict[int, Mean] = {}

    def mean_behind(self, loss: Tensor) -> Mean | None:
        """The one mean over targets of which `loss` is a multiple, if it is."""
        return self._means.get(id(loss))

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
                self._means[id(loss)] = Mean(loss, self.counts[-1], ())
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
        count = _counted_targets(given["target"], given["weight"], given["ignore_index"])
        self.counts.append(count)
        self.summed |= given["reduction"] == "sum"
        self._unreduced |= given["reduction"] == "none"
        is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
        is_mean = given["reduction"] == "mean" and not is_legacy
        if is_mean and not count:
            given["reduction"] = "sum"  # Zero, where the mean of nothing would be NaN.
        return is_mean

    def _follow(self, name: str, operands: list[Any], result: Tensor) -> None:
        means = [self._means[id(operand)] for operand in operands if id(operand) in self._means]
        if not means:
            return
        self._means.pop(id(result), None)  # It may have been changed in place.
        if len(means) > 1 or result.numel() != 1:
            return
        mean, leads = means[0], operands[0] is means[0].tensor
        others = [
            each for each in operands if each is not mean.tensor and isinstance(each, Tensor | int | float)
        ]
        if name in _PRODUCTS or (name in _QUOTIENTS and leads):
            factors = (each.item() if isinstance(each, Tensor) else each for each in others)
            self._means[id(result)] = Mean(result, mean.targets, (*mean.factors, *factors))
        elif (name in _IDENTITIES and leads) or (name in _SUMS and not any(map(torch.is_tensor, others))):
            self._means[id(result)] = mean._replace(tensor=result)


def _counted_targets(target: Tensor, class_weights: Tensor | None, ignored: int | None) -> float:
    """What torch divides by."""
    if target.is_floating_point():  # Probabilities, with the classes along one dimension.
        return target.numel() // max(1, target.shape[min(1, target.ndim - 1)])
    counted = target != (-100 if ignored is None else ignored)
    if class_weights is None:
        return int(counted.sum())
    classes = target[counted].long().clamp(0, class_weights.numel() - 1)  # Torch refuses any other.
    return float(class_weights.detach().flatten()[classes].sum(dtype=torch.float64))
