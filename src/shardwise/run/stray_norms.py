"""Notices batch statistics that `batch_norm="global"` has not taken over."""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardwise._torch.compiling import never_entered
from shardwise.errors import ShardwiseWarning
from shardwise.run.targets import TargetCounter


class NormWatcher(TargetCounter):
    """It counts targets too, since a second mode would slow every call."""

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
