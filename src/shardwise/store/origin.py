"""Where a model's first values come from."""

import os
from collections.abc import Callable

from torch import nn

from shardwise.comm.communicator import Communicator


class Origin:
    def __init__(
        self,
        model: nn.Module,
        weights: str | os.PathLike[str] | None,
        init: Callable[[nn.Module], object] | None,
        seed: int,
        comm: Communicator,
    ) -> None:
        self._model = model
