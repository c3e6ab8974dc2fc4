"""Parameters outside the model, such as a learned temperature, with the optimizers that step only those."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from shardwise.checkpoint.reading import Checkpoint
from shardwise.errors import CheckpointError, ShardwiseWarning
from shardwise.run.state.entries import Entries
from shardwise.run.stepping import parameters_of
from shardwise.store.store import Store


class OutsideState:
    """They have no names, and so go by their order in the optimizers that `distribute` was given."""

    def __init__(self, store: Store, optimizers: Sequence[Optimizer]) -> None:
        self._parameters = [share.parameter for share in store.outside]
        held = set(map(id, self._parameters))
        self._optimizers = [each for each in optimizers if held.issuperset(map(id, parameters_of(each)))]
        self._saved: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": self._layout(),
            "parameters": [(parameter, parameter.grad) for parameter in self._parameters],
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises unless `restore` will succeed. A script that has none, to evaluate say, needs none."""
        if not self._parameters or "outside" not in checkpoint.values["run"]:
            return
        saved = Entries("run", {}).read(checkpoint, "outside", 0)
        if not saved["parameters"]:
            message = (
                f"{checkpoint.path} holds no parameters outside the model, so this run's stay as they are."
            )
            warnings.warn(message, ShardwiseWarning, stacklevel=1)
        elif saved["layout"] != self._layout():
            raise CheckpointError(
                f"{checkpoint.path} has other parameters outside the model, or other optimizers of them: "
                f"{saved['layout']!r:.200} there, and {self._layout()!r:.200} here. Pass sw.distribute the "
                "same as before. To take only the model's weights, export them and pass weights=."
            )
        else:
            self._saved = saved

    def restore(self) -> None:
        if self._saved is None:
            return
        for parameter, (value, gradient) in zip(self._parameters, self._saved["parameters"], strict=True):
            parameter.data.copy_(value)
            parameter.grad = None if gradient is None else gradient.to(parameter)
        for optimizer, saved in zip(self._optimizers, self._saved["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _layout(self) -> list[Any]:
        groups = [[len(group["params"]) for group in each.param_groups] for each in self._optimizers]
        kinds = [type(optimizer).__name__ for optimizer in self._optimizers]
        return [[list(parameter.shape) for parameter in self._parameters], kinds, groups]
