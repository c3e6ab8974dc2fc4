"""Batches that have shapes and no values."""

import warnings

import torch
from torch import Tensor

from shardwise.errors import ShardwiseWarning

DEFAULT_LENGTH, DEFAULT_SIDE = 1024, 224


def integers(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="meta")


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def warn_unused(**flags: int | None) -> None:
    for name, value in flags.items():
        if value is not None:
            message = f"--{name.replace('_', '-')} means nothing for this model, and is not used."
            warnings.warn(message, ShardwiseWarning, stacklevel=1)
