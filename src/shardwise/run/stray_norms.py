"""Notices batch statistics that `batch_norm="global"` has not taken over."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F

from shardwise._torch.compiling import never_entered
from shardwise.errors import ShardwiseWarning
from shardwise.run.targets import TargetCounter


class NormWatcher(TargetCounter):
    """It counts targets too, since a second mode would slow every call."""

    saw_one = False

    @never_entered
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and not torch.compiler.is_dynamo_compiling() and kwargs["training"]:
            values, running_mean = args[:2]
            standardises_weights = running_mean is None and values.ndim == 3 and len(values) == 1
            self.saw_one |= not standardises_weights
        return TargetCounter.__torch_function__(self, func, types, args, kwargs)


def warn_of_stray_norm() -> None:
    warnings.warn(
        "F.batch_norm was called outside the model's BatchNorm modules, where batch_norm='global' does not "
        "reach, so it sees only its own rank's rows. For the single-device result make it an nn.BatchNorm "
        "of the model, or use a graph strategy.",
        ShardwiseWarning,
        stacklevel=1,
    )
