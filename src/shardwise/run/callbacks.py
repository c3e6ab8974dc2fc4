"""Lets a tool, such as `shardwise check`, watch every run of a script that knows nothing of it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engine.loss import LossFn

if TYPE_CHECKING:
    from shardwise.run.config import Options
    from shardwise.run.run import Run

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]
Backward = Callable[[LossFn, Any], Tensor]


class Callback:
    """Each method does nothing until it is overridden. Add an instance to `registered`."""

    def adjust_options(self, options: "Options") -> None:
        """Under a data-parallel strategy, may change `dropout` before it is applied."""

    def devices_in_batch(self, ranks: int) -> int:
        """By how much Trainer or Lightning is to multiply a batch size that is meant for one device."""
        return ranks

    def after_distribute(
        self, run: "Run", model: nn.Module, optimizers: Sequence[Optimizer], options: "Options"
    ) -> None:
        """The model is sharded, and the script does not have its run yet."""

    def around_backward(self, run: "Run", backward: Backward, loss_fn: LossFn, batch: Any) -> Tensor:
        """Is called in place of `run.backward`, and must call `backward`."""
        return backward(loss_fn, batch)

    def before_step(self, optimizer: Optimizer, arguments: StepArguments) -> StepArguments:
        """For any optimizer, once its gradients are final. Returns the arguments for its `step`."""
        return arguments

    def after_step(self, optimizer: Optimizer) -> None:
        """For any optimizer."""


registered: list[Callback] = []
