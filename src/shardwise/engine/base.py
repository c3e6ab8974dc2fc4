"""The base class of the two engines, and its checks of the model."""

import abc
import contextlib
import enum
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise._torch import autograd
from shardwise._torch.compiling import never_entered, outside_the_graph, plain_name
from shardwise._torch.quantised import is_quantised
from shardwise.data.rows import BatchSplit
from shardwise.engine.batch_tensor import gather_buffers
from shardwise.engine.double_counting import DoubleCountCheck
from shardwise.engine.padded_positions import zero_padded_positions
from shardwise.errors import UsageError
from shardwise.state.dtensor import DTensorSharding
from shardwise.state.model_checks import check_unwrapped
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
        self.known.update(map(id, state.quantised.parameters.values()))
        self.names = self._found = self._names()
        self._structure: list[object] = []

    def _names(self) -> dict[str, int]:
        named = self._state.model.named_parameters(remove_duplicate=False)
        # A quantised weight goes by its values, since PEFT's DoRA makes a new parameter of it at each call.
        return {plain_name(name): id(each) for name, each in named if not is_quantised(each)}

    def check(self, modules: Sequence[nn.Module] = ()) -> dict[str, int]:
        """Returns the id of the parameter that each name now stands for. `modules` are the model's."""
        if self.closed:
            raise UsageError(
                "This run is closed, and its model stays sharded. Take run.full_state_dict() before closing."
            )
        check_unwrapped([self._state.model])
        self._state.quantised.check_frozen()
        if (
            structure := autograd.structure(modules or autograd.all_modules(self._state.model))
        ) != self._structure:
            self._found, self._structure = self._names(), structure
        for name, parameter in self._found.items():
            if parameter not in self.known:
                check_unwrapped(self._state.model.modules())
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
        return self._found


class _Mark(NamedTuple):
    """What tells whether a parameter is still the tensor that `ShardedState` knows."""

    tensor: int
    wrapper_storage: int
    contents: tuple[object, ...]

    @classmethod
    def of(cls, param: ShardedParam) -> "_Mark":
        parameter = param.parameter
        meta = parameter.dtype, parameter.shape, parameter.device
        if not isinstance(parameter, DTensor):  # Any other `ShardedTensor` checks this itself.
            return cls(autograd.identity(parameter), 0, meta)
        return cls(
            autograd.identity(parameter),
            autograd.storage_identity(parameter),
            (*meta, local_part(parameter).data_ptr()),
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


class TrainingState(enum.Enum):
    """What a model is doing. Outside a pass it holds its sharded parameters."""

    IDLE = enum.auto()
    FORWARD = enum.auto()
    """A pass that takes no gradients: a plain call of the model, `evaluate` or `predict`."""
    BACKWARD = enum.auto()
    """A pass that only takes gradients: a plain `loss.backward()`, or reducing what `no_sync()` left."""
    FORWARD_BACKWARD = enum.auto()
    """The pass of `run.backward`."""
    GATHERED = enum.auto()
    """The whole model is unsharded, as in `run.gathered()`, so the engine has nothing to do."""

    @property
    def takes_gradients(self) -> bool:
        return self in (TrainingState.BACKWARD, TrainingState.FORWARD_BACKWARD)


class Engine(abc.ABC):
    """Decides when parameters are unsharded and resharded, and when gradients are reduced."""

    def __init__(self, state: ShardedState) -> None:
        self.state = state
        self.training_state = TrainingState.IDLE
        self.guard = ModelGuard(state)
        self.last_split = BatchSplit()
        self.unreduced: UnreducedLeaves | None = None
        """Set if the gradient that autograd leaves on a tensor outside `state` would be wrong."""
        self.defers = False
        """Whether the script is inside `no_sync()`."""
        self.has_deferred = False
        """Whether some rank may hold gradients that `no_sync()` left unreduced."""
        self.local_grad_passes = 0
        """Rises, alike on all ranks, when the script is given gradients that were not summed over them."""
        self.has_global_batches = False
        """Whether the script has made one, so that a buffer may have been set from it."""
        self.double_counts = DoubleCountCheck(state.axes.everyone)
        self.owner: object = None
        zero_padded_positions()

        weak = weakref.ref(self)  # A copy of a weight must not keep the run alive.
        for param in state.params:
            if isinstance(sharding := param.sharding, DTensorSharding):
                sharding.meet = lambda purpose: engine.meet(purpose) if (engine := weak()) else None
                sharding.in_local_sgd_phase = lambda: (
                    (engine := weak()) is not None and engine.state.in_local_sgd_phase
                )

    @property
    def active(self) -> bool:
        """Whether a pass is open."""
        return self.training_state is not TrainingState.IDLE and not self.is_gathered

    @property
    def is_gathered(self) -> bool:
        return self.training_state is TrainingState.GATHERED

    @abc.abstractmethod
    def barrier(self, label: str, note: Any = None) -> list[Any]:
        """Every rank's `note`, outside a pass, once all have finished writing to their parameters."""

    def wait_for_all(self) -> None:
        """Returns once no other rank needs this one to join a collective for the parameters."""

    def meet(self, purpose: str) -> None:
        """The same, and raises unless every rank has come for this `purpose`."""

    def leave_lockstep(self, *, for_good: bool = False) -> None:
        """For code in which the ranks may rightly use different parameters."""

    def check_idle(self, label: str) -> None:
        if self.active:
            raise UsageError(f"{label} was called while the model was running. Call it outside loss_fn.")

    def check_model(self) -> list[nn.Module]:
        """Returns its modules."""
        modules = autograd.all_modules(self.state.model)
        if (names := self.guard.check(modules)) != self.guard.names:
            self.follow_moved_params(min(names.items() ^ self.guard.names.items())[0])
            self.guard.names = names
        if self.has_global_batches:
            gather_buffers(modules)
        self.state.unshard_buffers(modules)
        return modules

    def follow_moved_params(self, name: str) -> None:
        """For parameters that have other names or modules, as after pruning. `name` is one of those names."""
        self.state.follow_moved_params(name)

    def gather_buffers(self) -> None:
        if self.has_global_batches:
            gather_buffers(autograd.all_modules(self.state.model))

    def drop_outside_param(self, param: ShardedParam) -> None:
        self.state.drop_outside_param(param)

    @contextlib.contextmanager
    def no_sync(self, defers: bool = True) -> Iterator[None]:
        before, self.defers = self.defers, defers and self.state.dp_group.world_size > 1
        try:
            yield
        finally:
            self.defers = before

    def flush(self) -> None:
        """Reduces the gradients that were deferred."""

    def close(self) -> None:
        self.guard.closed = True
        self.double_counts.close()

    @contextlib.contextmanager
    def entering(self, training_state: TrainingState) -> Iterator[None]:
        before, self.training_state = self.training_state, training_state
        try:
            yield
        finally:
            self.training_state = before


class _Tracing(threading.local):
    active = False
    values_of: Callable[[Tensor], Tensor | None] | None = None
    """What a tensor of the step would be if the batch were this rank's rows, repeated. None if unknown."""


tracing = _Tracing()
"""Whether this rank is capturing a step, during which no model is really running."""


@contextlib.contextmanager
def while_tracing(values_of: Callable[[Tensor], Tensor | None] | None = None) -> Iterator[None]:
    before, tracing.active, tracing.values_of = (tracing.active, tracing.values_of), True, values_of
    try:
        yield
    finally:
        tracing.active, tracing.values_of = before


class Hook:
    """A module hook that does nothing in a copy of the model, such as one kept for an EMA."""

    def __init__(
        self, method: Callable[..., Any] | None = None, *first: Any, in_traces: bool = False
    ) -> None:
        self._method, self._first, self._in_traces = method, first, in_traces

    @never_entered
    def __call__(self, *arguments: Any) -> Any:
        if self._method and torch.compiler.is_dynamo_compiling():
            return outside_the_graph(self, *arguments)
        is_due = self._in_traces or not tracing.active
        return self._method(*self._first, *arguments) if self._method and is_due else None

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()


def single_row_error(micro_batches: int) -> UsageError:
    return UsageError(
        f"micro_batches={micro_batches} splits a batch by its rows, and this one has a single row, as a "
        "packed batch does. Pack the samples into several rows, or drop micro_batches= and save memory "
        "with recompute=True or a smaller batch."
    )


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode, after which each module is in the mode that it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:  # Parents come first, and may set their children right.
                module.train(training)
