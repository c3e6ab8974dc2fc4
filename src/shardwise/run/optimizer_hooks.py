"""Hooks around every optimizer's step: deferred gradients, fp16's loss scale, and sharded state."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise._torch import autograd
from shardwise._torch.compiling import outside_the_graph
from shardwise.eager.engine import EagerEngine
from shardwise.engine.base import Engine, TrainingState
from shardwise.engine.rng import SyncedRng
from shardwise.errors import UsageError
from shardwise.run import callbacks
from shardwise.run.callbacks import StepArguments
from shardwise.run.loss_scale import LossScale, scale_plain_backward
from shardwise.state import model_checks, optim
from shardwise.state.drift import OUTSIDE_REMEDY
from shardwise.state.param import repoint_optimizer


class OptimizerHooks:
    """Lets a run act around any optimizer's step on its parameters, however and whenever that was built."""

    def __init__(self, engine: Engine, loss_scale: LossScale | None) -> None:
        self.loss_scale = loss_scale
        self._engine = engine
        self._overflowed: Tensor | None = None
        """Whether the current gradients overflowed. None once a step has acted on the answer."""
        self._has_counted = self._lags = False
        self._synced_rng: SyncedRng | None = None
        self._local_grad_passes_seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._inner_steps = weakref.WeakKeyDictionary[Optimizer, tuple[int, int]]()
        """The pass and the micro-batch in which `loss_fn` last stepped each."""
        self.replica_sync = engine.state.replica_sync
        self.before_step_listeners: list[Callable[[Optimizer], None]] = []
        self.after_step_listeners: list[Callable[[Optimizer], None]] = []
        """For other parts of the run. They hear of each optimizer that holds one of its parameters."""
        _install_hooks()
        if loss_scale:
            scale_plain_backward(_plain_loss_scale)
        model_checks.refuse_new_wrappers(is_distributed)
        _owners.update((id(parameter), self) for parameter in self._parameters())
        _rank.open_runs.add(self)

    @property
    def is_running(self) -> bool:
        """Whether `loss_fn` is, whose loss `Run.backward` scales itself."""
        return self._engine.training_state is TrainingState.FORWARD_BACKWARD

    def check_not_repeated(self, optimizer: Optimizer) -> None:
        """An optimizer that `loss_fn` makes for itself is another in each micro-batch."""
        if not (self.is_running and isinstance(self._engine, EagerEngine)):
            return
        now = self._engine.state.gradients.backward_passes, self._engine.backward_calls
        before, self._inner_steps[optimizer] = self._inner_steps.get(optimizer, now), now
        if before[0] == now[0] and before[1] != now[1]:
            raise UsageError(
                "With micro_batches=, loss_fn is called once for each, and each would step this optimizer. "
                "Call optimizer.step() outside loss_fn."
            )

    def check_overflow(self) -> None:
        """Looks for overflow, before clipping can hide it. The norm is global, so all ranks decide alike."""
        if self.loss_scale and not self._engine.has_deferred:
            self._overflowed = self._engine.state.gradients.have_overflowed()
            self._has_counted = False

    def finish_gradients(self) -> None:
        if self._engine.has_deferred:
            self._engine.flush()
            self.check_overflow()

    def before_step(self, optimizer: Optimizer, *, is_only_run: bool) -> Tensor | None:
        """May return a flag on the device, by which the optimizer is to skip the step."""
        if self._engine.active and autograd.in_backward():
            raise UsageError(
                "optimizer.step() was called during the backward pass, by a hook, when the gradients were "
                "not yet summed over the ranks. Call it after backward."
            )
        if self._engine.active and (self._engine.state.zero or self._engine.state.offloads):
            raise UsageError(
                "optimizer.step() was called while its model runs, and would not reach the weights that have "
                "been gathered. Call it outside loss_fn, between one run.backward and the next."
            )
        self._engine.state.relayout_optimizer_state(optimizer)
        self._engine.state.drift.note_step(optimizer)
        self.finish_gradients()
        self.check_assigned(optimizer)
        may_lag = is_only_run and optim.is_elementwise(optimizer) and not self.replica_sync
        skip = self._skip_if_overflowed(optimizer, may_lag=may_lag)
        for listener in self.before_step_listeners:
            listener(optimizer)
        return skip

    def _skip_if_overflowed(self, optimizer: Optimizer, *, may_lag: bool) -> Tensor | None:
        """The scale counts the first step after a backward pass. Overflowed gradients reach no step."""
        if (overflowed := self._overflowed) is None or self.loss_scale is None:
            return None
        if not self._has_counted:
            self._has_counted = True
            self._lags = self.loss_scale.update(overflowed, may_lag=may_lag)
        if self._lags and may_lag:
            return overflowed
        self._overflowed = None
        parameters = (*self._parameters(), *parameters_of(optimizer))
        for parameter in parameters if overflowed else ():
            parameter.grad = None  # An optimizer passes over a parameter that has no gradient.
        return None

    def check_assigned(self, optimizer: Optimizer) -> None:
        """Compares the ranks' gradients, but only once after each use of `autograd.grad`."""
        local_grad_passes, state = self._engine.local_grad_passes, self._engine.state
        if (
            local_grad_passes != self._local_grad_passes_seen.get(optimizer, 0)
            and state.dp_group.world_size > 1
        ):
            state.gradients.check_alike(state.dp_group, parameters_of(optimizer))
            self._local_grad_passes_seen[optimizer] = local_grad_passes

    def sync_rng(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepArguments:
        state = self._engine.state
        if state.dp_group.world_size == 1:
            return args, kwargs
        synced_rng = self._synced_rng = SyncedRng(state.dp_group, state.device)
        closures = tuple(synced_rng.outside(each) if callable(each) else each for each in args[1:2])
        if callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": synced_rng.outside(kwargs["closure"])}
        return (args[0], *closures, *args[2:]), kwargs

    def restore_rng(self) -> None:
        synced_rng, self._synced_rng = self._synced_rng, None
        if synced_rng:
            synced_rng.end()

    def check_reduced(self, optimizer: Optimizer, others: Sequence[Tensor], *, beside_ours: bool) -> None:
        """Refuses to step a parameter that no run holds, if its gradient is known to be wrong.

        Where that is not known, the drift check will show whether the ranks stay alike.
        """
        self._engine.state.drift.note_other_step(optimizer, others)
        if (unreduced := self._engine.unreduced) is None:
            return
        for tensor in others:
            is_shared = isinstance(tensor, torch.nn.Parameter) or not tensor.ndim  # Else it may be per row.
            if tensor.grad is not None and (beside_ours or (is_shared and tensor in unreduced)):
                raise UsageError(
                    f"The optimizer holds a parameter of shape {list(tensor.shape)} that is in no "
                    f"distributed model, so its gradient is not the global one. {OUTSIDE_REMEDY}"
                )
        unreduced.suspect(others)

    def is_in_model(self, parameter: Tensor) -> bool:
        return id(parameter) in self._engine.guard.known

    def drop_outside_param(self, parameter: Tensor) -> None:
        self._engine.drop_outside_param(
            next(each for each in self._engine.state.outside if each.parameter is parameter)
        )

    def close(self) -> None:
        _rank.open_runs.discard(self)
        for parameter in self._parameters():
            _owners.pop(id(parameter), None)

    def _parameters(self) -> list[Tensor]:
        state = self._engine.state
        return [
            *(param.parameter for param in (*state.params, *state.outside)),
            *state.quantised.parameters.values(),
        ]


class _Rank(threading.local):
    def __init__(self) -> None:
        self.open_runs: weakref.WeakSet[OptimizerHooks] = weakref.WeakSet()


_owners: weakref.WeakValueDictionary[int, OptimizerHooks] = weakref.WeakValueDictionary()
_rank = _Rank()


def is_owned(parameter: Tensor) -> bool:
    """Whether a run reduces its gradient, be it in that run's model or outside."""
    return id(parameter) in _owners


def is_distributed(parameters: Iterable[Tensor]) -> bool:
    return any((owner := _owners.get(id(each))) and owner.is_in_model(each) for each in parameters)


def release_outside(parameters: Iterable[Tensor]) -> None:
    """Takes these parameters away from any run that holds them as parameters outside its model.

    One optimizer may hold two models. Until the second is distributed, the first run trains its parameters.
    """
    for parameter in parameters:
        if owner := _owners.pop(id(parameter), None):
            owner.drop_outside_param(parameter)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _plain_loss_scale() -> float | None:
    runs = list(_rank.open_runs)
    scales = [run.loss_scale.value for run in runs if run.loss_scale]
    return min(scales) if scales and not any(run.is_running for run in runs) else None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _owners_of(parameters: Iterable[Tensor]) -> list[OptimizerHooks]:
    return list(dict.fromkeys(filter(None, (_owners.get(id(parameter)) for parameter in parameters))))


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepArguments:
    for run in _rank.open_runs:
        run.check_not_repeated(optimizer)
    repoint_optimizer(optimizer)
    parameters = parameters_of(optimizer)
    owners = _owners_of(parameters)
    if owners and isinstance(optimizer, torch.optim.SparseAdam):
        raise UsageError("Gradients are made dense to be summed, so SparseAdam cannot step them. Use Adam.")
    if others := [parameter for parameter in parameters if not is_owned(parameter)]:
        for run in {*owners, *_rank.open_runs}:
            run.check_reduced(optimizer, others, beside_ours=run in owners)
    skip = None
    for owner in owners:
        if owner.loss_scale and any(map(callable, (*args[1:], kwargs.get("closure")))):
            raise UsageError(
                "precision='fp16' cannot skip a step that has a closure. Call run.backward first."
            )
        skip = owner.before_step(optimizer, is_only_run=len(owners) == 1 and not others)
        if owner.replica_sync and not _is_inner_step():
            owner.replica_sync.before_step(optimizer)
    if owners and optim.is_elementwise(optimizer):
        args = (optim.local_optimizer(optimizer, skip), *args[1:])
    elif owners and _may_draw(optimizer) and not _is_inner_step():
        args, kwargs = owners[0].sync_rng(args, kwargs)
    for callback in callbacks.registered:
        args, kwargs = callback.before_step(optimizer, (args, kwargs))
    return args, kwargs


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    owners = _owners_of(parameters_of(optimizer)) if _owners else []
    if owners and not optim.is_elementwise(optimizer):
        optim.shard_optimizer_state(optimizer)
    if owners and _may_draw(optimizer) and not _is_inner_step():
        owners[0].restore_rng()
    for owner in owners:
        owner.check_assigned(optimizer)  # A closure's gradients come during the step.
        if owner.replica_sync and not _is_inner_step():
            owner.replica_sync.after_step()
        for listener in owner.after_step_listeners:
            outside_the_graph(listener, optimizer)
    for callback in callbacks.registered:
        callback.after_step(optimizer)


def _may_draw(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith("torch.optim.")


def _is_inner_step() -> bool:
    """Whether the hook that asks runs for a `step` that another has called, as a wrapper or subclass does.

    A count of open steps would go wrong when one raises, and the call stack cannot.
    """
    callers, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        callers.append(frame.f_code)
    return callers[1] in callers[2:]  # The hook comes first, and then torch's wrapper around `step`.
