"""The base class of the two engines, and its checks of the model."""

import abc
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise._torch import autograd
from shardwise._torch.compiling import never_entered, outside_the_graph
from shardwise.data.rows import BatchSplit
from shardwise.errors import UsageError
from shardwise.state import wrappers
from shardwise.state.param import ShardedParam
from shardwise.state.sharded_state import ShardedState
from shardwise.state.sharded_tensor import local_part


class ModelGuard:
    """Notices changes to a distributed model that would be lost, or would make the ranks drift apart."""

    def __init__(self, state: ShardedState) -> None:
        self.closed = False
        self._state = state
        self._marks = {param: _Mark.of(param) for param in state.params}
        self.known = {id(param.parameter) for param in state.params}

    def check(self) -> None:
        if self.closed:
            raise UsageError(
                "This run is closed, and its model stays sharded. Take run.full_state_dict() before closing."
            )
        wrappers.check_unwrapped([self._state.model])
        for name, parameter in self._state.model.named_parameters():
            if id(parameter) not in self.known:
                wrappers.check_unwrapped(self._state.model.modules())
                raise UsageError(
                    f"{name} was added or replaced after sw.distribute. Change the model first, or if "
                    "torch.func.functional_call replaced it, call that inside the loss_fn of run.backward."
                )
        for param, before in self._marks.items():
            if (now := _Mark.of(param)) == before:
                continue
            # `Module.to` swaps a DTensor for a new one even when it has nothing to convert.
            if now.tensor == before.tensor or now.contents != before.contents:
                raise UsageError(
                    f"{param.name} was given other storage after sw.distribute, by `.data =`, `.to()` or the "
                    "like. Write to it in place, or convert the model first."
                )
            self._marks[param] = now
            autograd.carry_hooks(param.parameter, param.parameter)


class _Mark(NamedTuple):
    """What tells whether a parameter is still the tensor that `ShardedState` knows."""

    tensor: int
    wrapper_storage: int
    contents: tuple[object, ...]

    @classmethod
    def of(cls, param: ShardedParam) -> "_Mark":
        parameter = param.parameter
        form = parameter.dtype, parameter.shape, parameter.device
        if param.wrap_sharded is None or param.spec:  # `ShardedTensor` checks this itself.
            return cls(autograd.identity(parameter), 0, form)
        return cls(
            autograd.identity(parameter),
            autograd.storage_identity(parameter),
            (*form, local_part(parameter).data_ptr()),
        )


class UnreducedLeaves:
    """Finds the tensors outside a model that get gradients from `Run.backward`, which scales them by rank.

    Walking autograd's graph at every step would be slow. So only the first loss is walked, and later passes
    ask about the parameters of the other optimizers that have stepped.
    """

    def __init__(self) -> None:
        self._suspects = WeakTensorKeyDictionary()
        self._found = WeakTensorKeyDictionary()
        self._has_walked = False

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._found

    def suspect(self, tensors: Iterable[Tensor]) -> None:
        self._suspects.update((tensor, None) for tensor in tensors)

    def watch(self, loss: Tensor) -> None:
        """For a backward pass that is about to start from `loss`."""
        if not self._has_walked:
            self._has_walked = True
            self._found.update((leaf, None) for leaf in autograd.leaves_behind(loss))
        elif self._suspects:
            loss.register_hook(self._look)

    def _look(self, _: Tensor) -> None:
        for tensor in list(self._suspects):
            if tensor.requires_grad and autograd.accumulates(tensor):
                self._found[tensor] = self._suspects.pop(tensor)


class Engine(abc.ABC):
    """Decides when parameters are unsharded and resharded, and when gradients are reduced."""

    def __init__(self, state: ShardedState) -> None:
        self.state = state
        self.guard = ModelGuard(state)
        self.suspended = False
        """Whether the whole model is unsharded, as in `run.gathered()`, so that the engine has nothing to do.
        """
        self.last_split = BatchSplit()
        self.unreduced: UnreducedLeaves | None = None
        """Set if the gradient that autograd leaves on a tensor outside `state` would be wrong."""
        self.owner: object = None

    @property
    @abc.abstractmethod
    def active(self) -> bool:
        """Whether the model is running."""

    @abc.abstractmethod
    def barrier(self, label: str, note: Any = None) -> list[Any]:
        """Every rank's `note`, once all have finished writing to their parameters."""

    @abc.abstractmethod
    def finish_reading(self) -> None:
        """Returns once all ranks have finished reading the parameters."""

    def check_model(self) -> None:
        self.guard.check()

    def drop_outside_param(self, param: ShardedParam) -> None:
        self.state.drop_outside_param(param)

    def flush(self) -> None:
        """Reduces the gradients that were deferred."""

    @property
    def has_deferred(self) -> bool:
        return False

    @property
    def local_grad_passes(self) -> int:
        """Rises, alike on all ranks, when the script is given gradients that were not summed over them."""
        return 0

    def close(self) -> None:
        self.guard.closed = True


def check_idle(is_running: bool, label: str) -> None:
    if is_running:
        raise UsageError(f"{label} was called while the model was running. Call it outside loss_fn.")


class _Tracing(threading.local):
    active = False


tracing = _Tracing()
"""Whether this rank is capturing a step, during which no model is really running."""


@contextlib.contextmanager
def while_tracing() -> Iterator[None]:
    before, tracing.active = tracing.active, True
    try:
        yield
    finally:
        tracing.active = before


class Hook:
    """A module hook that does nothing in a copy of the model, such as one kept for an EMA."""

    def __init__(self, method: Callable[..., Any] | None = None, *first: Any) -> None:
        self._method, self._first = method, first

    @never_entered
    def __call__(self, *arguments: Any) -> Any:
        if self._method and torch.compiler.is_dynamo_compiling():
            return outside_the_graph(self, *arguments)
        return self._method(*self._first, *arguments) if self._method and not tracing.active else None

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()
