"""Parameters outside the model, such as a learned temperature, with the optimizers that step only those."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from shardwise.errors import ShardwiseWarning
from shardwise.run.stepping import parameters_of
from shardwise.store.store import Store


class OutsideState:
    """They have no names, and so go by their order in the optimizers that `distribute` was given."""

    def __init__(self, store: Store, optimizers: Sequence[Optimizer]) -> None:
        self._parameters = [share.parameter for share in store.outside]
        held = set(map(id, self._parameters))
        self._optimizers = [each for each in optimizers if held.issuperset(map(id, parameters_of(each)))]

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": self._layout(),
            "parameters": [(parameter, parameter.grad) for parameter in self._parameters],
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._parameters:
            return
        if state["layout"] != self._layout():
            warnings.warn(
                "The checkpoint lacks this run's parameters outside the model, which stay as they are.",
                ShardwiseWarning,
                stacklevel=1,
            )
            return
        for parameter, (value, gradient) in zip(self._parameters, state["parameters"], strict=True):
            parameter.data.copy_(value)
            parameter.grad = None if gradient is None else gradient.to(parameter)
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _layout(self) -> list[Any]:
        groups = [[len(group["params"]) for group in each.param_groups] for each in self._optimizers]
        kinds = [type(optimizer).__name__ for optimizer in self._optimizers]
        return [[list(parameter.shape) for parameter in self._parameters], kinds, groups]
