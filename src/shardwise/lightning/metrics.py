"""Keeps torchmetrics from summing over the ranks, since every rank's metric has seen all the rows."""

import contextlib
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from shardwise.lightning.hooks import replaced


def adopt(model: nn.Module, device: torch.device) -> None:
    """For good, since a script may compute them after the Trainer has returned."""
    for module in model.modules():
        if isinstance(module, Metric):
            module.to(device).distributed_available_fn = _is_distributed


def adopting_all() -> contextlib.AbstractContextManager[None]:
    """For those outside the model, as in a callback, and those that a hook makes."""
    sync = Metric.sync

    def adopt_and_sync(metric: Metric, *args: Any, **kwargs: Any) -> None:
        metric.distributed_available_fn = _is_distributed
        sync(metric, *args, **kwargs)

    return replaced(Metric, "sync", adopt_and_sync)


def _is_distributed() -> bool:
    return False
