"""Keeps torchmetrics from summing over the ranks, since every rank's metric has seen all the rows."""

import torch
from torch import nn
from torchmetrics import Metric

from shardwise.lightning.hooks import require


def move(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        if isinstance(module, Metric):
            module.to(device)


def stop_syncing() -> None:
    """For the whole process and for good, since a script may score what the Trainer has returned."""
    require(Metric, "sync")
    Metric.sync = lambda *_, **__: None  # type: ignore[method-assign]
