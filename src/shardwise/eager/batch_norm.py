"""BatchNorm with the statistics of the global batch.

The ranks' moments are summed through the collective scheduler, so a rank with an empty batch takes part as in
any other collective. The rest is ordinary differentiable arithmetic, so second derivatives are right too.
"""

import functools
import types
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise._torch.autograd import BatchNorm
from shardwise._torch.compiling import never_entered
from shardwise._utils.wrap_forward import Forward
from shardwise.eager.scheduler import CollectiveScheduler
from shardwise.engine.loss import TargetCounter
from shardwise.errors import ShardwiseWarning, UsageError


def find_norms(model: nn.Module) -> dict[nn.Module, str]:
    return {
        module: name or "the model" for name, module in model.named_modules() if isinstance(module, BatchNorm)
    }


def takes_statistics(norm: nn.Module) -> bool:
    return norm.training or norm.running_mean is None


def make_plain(norm: nn.Module) -> None:
    """Takes away a SyncBatchNorm's own exchange, which needs a GPU, and every rank to have rows."""
    if type(norm).forward is nn.SyncBatchNorm.forward:
        vars(norm)["forward"] = types.MethodType(BatchNorm.forward, norm)


class GlobalNorms:
    def __init__(self, scheduler: CollectiveScheduler) -> None:
        self._scheduler = scheduler
        self.names: dict[nn.Module, str] = {}
        self._sums: list[Tensor] = []

    @property
    def need_others(self) -> bool:
        return any(map(takes_statistics, self.names))

    def take_sums(self) -> list[Tensor]:
        """The global moments that this rank's rows have gone into since the last call."""
        sums, self._sums = self._sums, []
        return sums

    def forward(self, norm: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with _Replacing(lambda *args, **kwargs: self._batch_norm(self.names[norm], *args, **kwargs)):
            return forward(*args, **kwargs)

    def _batch_norm(
        self,
        name: str,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = self._moments(name, wide)
        with torch.no_grad():
            for running, now in ((running_mean, mean), (running_var, variance * count / (count - 1))):
                if running is not None:
                    running.lerp_(now.to(running.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *(1,) * (input.ndim - 2))
        return torch.addcmul(shift.to(wide).view(shape), wide, scale.to(wide).view(shape)).to(input.dtype)

    def _moments(self, name: str, x: Tensor) -> tuple[Tensor, Tensor, int]:
        """Each channel's mean and variance, in doubles, and over how many values."""
        dims, own = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
        variance, mean = torch.var_mean(x, dims, correction=0) if own else (x.sum(dims),) * 2
        terms = torch.stack([mean.double(), variance.double() + mean.double().square()]) * own
        counts: list[int] = []
        sums: Tensor = _Sum.apply(terms, self._scheduler, name, own, counts)  # type: ignore[no-untyped-call]
        if (count := sum(counts)) < 2:
            raise UsageError(f"{name} needs more than one value for each channel to train. Use more rows.")
        if sums.requires_grad:
            self._sums.append(sums)
        mean, square = sums / count
        return mean, (square - mean.square()).clamp(min=0), count


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, terms: Tensor, scheduler: CollectiveScheduler, name: str, own: int, counts: list[int]
    ) -> Tensor:
        total, counts[:] = scheduler.sum(terms, name, own)
        ctx.given = scheduler, name, own, counts
        ctx.save_for_backward(terms)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        scheduler, name, own, counts = ctx.given
        _ = ctx.saved_tensors  # A rank whose backward pass starts here must recompute as the others have.
        again: list[int] = []
        total = _Sum.apply(gradient, scheduler, f"the backward pass of {name}", own, again)  # type: ignore[no-untyped-call]
        if again != counts:
            raise UsageError(
                f"The rows of {len(counts)} ranks went into the statistics of {name}, but the loss of only "
                f"{len(again)} depends on it. Use its result on every rank, or use batch_norm='local'."
            )
        return total, None, None, None, None


class _Replacing(TorchFunctionMode):
    """Replaces `F.batch_norm`, so the module's counters, and whatever a subclass adds, work as before."""

    def __init__(self, batch_norm: Forward) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


class NormWatcher(TargetCounter):
    """Notices batch statistics that `batch_norm="global"` does not cover.

    It counts targets too, since a second mode would slow every call.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.saw_one = False
        self._model = model

    @never_entered
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and not torch.compiler.is_dynamo_compiling() and kwargs["training"]:
            values, running_mean = args[:2]
            self.saw_one |= running_mean is not None or values.shape not in self._weight_shapes
        return TargetCounter.__torch_function__(self, func, types, args, kwargs)

    @functools.cached_property
    def _weight_shapes(self) -> set[tuple[int, ...]]:
        """Weight standardisation passes a weight to `F.batch_norm` as one row, which needs no other rank."""
        shapes = (weight.shape for weight in self._model.parameters() if weight.ndim > 1)
        return {(1, shape[0], shape[1:].numel()) for shape in shapes}


def warn_of_stray_norm() -> None:
    warnings.warn(
        "F.batch_norm was called outside the model's BatchNorm modules, where batch_norm='global' does not "
        "reach, so it sees only its own rank's rows. For the single-device result make it an nn.BatchNorm "
        "of the model, or use a graph strategy.",
        ShardwiseWarning,
        stacklevel=1,
    )
