"""The parts of `shardwise plan`: from what a user calls a model to a training step on `meta`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import nn


class Sizes(NamedTuple):
    """As the user gave them."""

    devices: int
    batch: int | None
    seq: int | None
    image_size: int | None

    @property
    def rows(self) -> int:
        return self.batch or self.devices


class TrainingStep(NamedTuple):
    model: "nn.Module"
    loss_fn: Callable[[Any, Any], Any]
    batch: Any
