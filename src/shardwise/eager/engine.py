"""The eager engine: hooks on modules and parameters that start all-gathers and reductions.

It trains any model, traceable or not.

[Note: life cycle of a step] Under ZeRO-3 it has these stages:

1. Begin (`StepContext.running`). The ranks pass a barrier, `Unsharder.open` intercepts reads of parameters,
   and `load_grads` takes the gradients out of `.grad`.
2. Forward. The first read of a parameter all-gathers its group, and prefetches the group that came next last
   time. A group is resharded when another is unsharded, unless one of its modules is running.
3. Backward. A group is all-gathered again when autograd unpacks one of its saved parameters.
4. Reduce (`StepContext.accumulate_grad`). Once a group has all its gradients, it is resharded and they are
   reduce-scattered. `reduce_the_rest` covers the groups that still wait when backward ends.
5. End. The ranks pass a barrier, all groups are resharded, and `store_grads` fills `.grad`.

ZeRO-1 and 2 all-gather only in stage 1, to pick up the other ranks' optimizer steps. DDP never all-gathers,
and all-reduces in stage 4. Under `no_sync()` stage 4 reduces nothing. Ranks with shared memory keep one
unsharded copy between them, and skip the all-gathers: see [Note: sharded and unsharded].

[Note: passes] A pass is one run through stages 1 to 5, with or without gradients. Outside a pass the model
holds its sharded parameters. `Run` opens a pass around the whole of `loss_fn`. In a plain loop the hooks open
one pass for the outermost module call, and another for `loss.backward()`.

[Note: nested models] If a `loss_fn` calls another distributed model, such as a teacher, that nested model's
pass opens inside the outer model's on every rank and ends with it. Both use the outer model's scheduler.
"""

import contextlib
import functools
import itertools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.hooks import RemovableHandle

from shardwise._torch import autograd
from shardwise._torch.autograd import without_hooks
from shardwise._torch.compiling import compiled_entry, outside_the_graph, uncompiled_module
from shardwise.comm.communicator import Communicator
from shardwise.eager.batch_norm import GlobalNorms, takes_statistics
from shardwise.eager.gradient_hooks import OurHook, check_hooks, uncheck_hooks
from shardwise.eager.recompute import recomputed
from shardwise.eager.scheduler import CollectiveScheduler
from shardwise.eager.unshard import Unsharder
from shardwise.eager.wrap_forward import Forward, Override
from shardwise.engine.base import Engine, Hook, UnreducedLeaves, check_idle, tracing
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.state import wrappers
from shardwise.state.param import ShardedParam
from shardwise.state.param_group import ParamGroup
from shardwise.state.sharded_state import ShardedState

# --- The state of a pass ---


class _Rank:
    """This rank's distributed models. All ranks make them in one order, so their numbers agree."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.models: weakref.WeakValueDictionary[int, StepContext] = weakref.WeakValueDictionary()
        self.outer: StepContext | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.rank = _Rank()


_thread = _Thread()


class StepContext:
    """Opens and closes one model's passes, and holds their state. See [Note: life cycle of a step]."""

    def __init__(
        self,
        state: ShardedState,
        control: Communicator,
        compute_dtype: torch.dtype | None,
        on_backward: Callable[[], None],
    ) -> None:
        self.state = state
        self.scheduler = CollectiveScheduler(state, control, self._enter_nested)
        self.unsharder = Unsharder(state, self.scheduler, on_backward)
        self.norms = GlobalNorms(self.scheduler)
        self.compute_dtype = compute_dtype
        self.active = False
        self.collecting = False
        """Whether the active pass takes gradients."""
        self.grad_scale = 1.0
        """What each gradient is multiplied by as it arrives."""
        self.reduce_early = True
        """Whether a group is reduced as soon as it has all its gradients."""
        self.deferring = False
        """Whether the user has asked to leave gradients unreduced."""
        self.deferred = False
        """Whether some rank may hold such gradients."""
        self.gave_local_grads = False
        """Whether `autograd.grad` has given the script this rank's own term of a parameter's gradient."""
        self.local_grad_passes = 0
        """In how many passes it did so on any rank. All ranks count alike."""
        self.outer: StepContext | None = None
        self.nested_models: list[StepContext] = []
        """Other models that the last `loss_fn` called, such as a teacher. Their passes end with this one."""
        self._nested_passes = contextlib.ExitStack()
        self._awaited: dict[ParamGroup, set[ShardedParam]] = {}
        self._rank = _thread.rank  # On a GPU, autograd calls back from another thread.
        self._number = next(self._rank.numbers)
        self._rank.models[self._number] = self

    @contextlib.contextmanager
    def running(
        self,
        label: str,
        *,
        collect: bool,
        post_step_all_gather: bool = True,
        alone: bool = False,
        local_sgd: bool = True,
    ) -> Iterator[None]:
        """A pass that all ranks make together, unless it needs nothing from them and is made `alone`.

        With `local_sgd`, each replica makes it by itself while a sync policy is in a local-SGD phase.
        """
        check_idle(self.active, label)
        state = self.state
        if not alone:
            report = state.drift.report(state.dp_group, is_due=collect and state.drift.is_due(state.dp_group))
            state.drift.check(state.dp_group, self.scheduler.begin(label, report, local_sgd=local_sgd))
        # A write through `.data` leaves no trace, so any pass may be the first since a step.
        if post_step_all_gather and state.goes_stale:
            state.post_step_all_gather()
        self.active, self.collecting, self.reduce_early = True, collect, not self.deferring
        with contextlib.ExitStack() as ending:
            ending.callback(self._end_pass, collect)
            ending.callback(self.unsharder.close)
            self.unsharder.open()
            if collect:
                state.gradients.load_grads()
            yield
            if collect and not self.deferring:
                self.reduce_the_rest()
            if not alone:
                self.local_grad_passes += any(self.scheduler.end(self.gave_local_grads))
                self.gave_local_grads = False

    @contextlib.contextmanager
    def running_as_outer(self, label: str, *, collect: bool) -> Iterator[None]:
        """A pass around the user's own function, which may call other distributed models."""
        with self.running(label, collect=collect, local_sgd=collect), self._nested_passes:
            previous, self._rank.outer, self.nested_models = self._rank.outer, self, []
            try:
                yield
                if not collect:
                    self.scheduler.barrier()  # Another rank may have yet to call a nested model.
            finally:
                self._rank.outer = previous

    def join_outer(self) -> bool:
        """Takes part in the pass of the model whose `loss_fn` is calling this one, if there is one."""
        if self._rank.outer and not self.active:
            self._rank.outer.scheduler.join_nested(self._number)
        return self.outer is not None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """The context in which the model's own code runs."""
        device_type, dtype = self.state.device.type, self.compute_dtype
        with (
            torch.autocast(device_type, dtype) if dtype else contextlib.nullcontext(),
            self.unsharder.saving_param_refs(),
        ):
            yield

    def accumulate_grad(self, param: ShardedParam, gradient: Tensor) -> None:
        gradients, group = self.state.gradients, self.state.group_of[param]
        gradients.accumulate_grad(param, gradient, (self.outer or self).grad_scale)
        if not self.reduce_early:
            return
        if group not in self._awaited:
            # Backward has moved on. A group that still waits for an unused parameter would stay unsharded.
            for other, awaited in list(self._awaited.items()):
                awaited -= {each for each in awaited if not autograd.is_in_this_backward(each.leaf)}
                self._reduce_if_complete(other)
            self._awaited[group] = {each for each in group.params if each.parameter.requires_grad}
        self._awaited[group].discard(param)
        self._reduce_if_complete(group)

    def reduce_the_rest(self) -> None:
        self._awaited.clear()
        for group in reversed(self.state.groups):
            self.scheduler.reduce(group)

    def flush(self) -> None:
        """Reduces deferred gradients, since something is about to use them."""
        deferring, self.deferring = self.deferring, False
        with self.running("the use of gradients left by no_sync()", collect=True, post_step_all_gather=False):
            pass
        self.deferring = deferring

    def _enter_nested(self, number: int) -> CollectiveScheduler:
        nested = self._rank.models[number]
        collect, trains = self.collecting, any(param.parameter.requires_grad for param in nested.state.params)
        if collect and trains and nested.state.dp_group.world_size != self.state.dp_group.world_size:
            raise UsageError(
                "loss_fn calls another distributed model, but the replicas of only one of the two train "
                "apart. Give both the same strategy and sync=, or freeze the one that is called."
            )
        self._nested_passes.callback(setattr, nested, "outer", None)
        self._nested_passes.enter_context(
            nested.running("another model's loss_fn", collect=collect, local_sgd=collect)
        )
        nested.outer = self
        nested.state.gradients.stash_grads()  # The outer model may yet correct their scale.
        self.nested_models.append(nested)
        return nested.scheduler

    def _end_pass(self, collected: bool) -> None:
        self.active = self.collecting = False
        self._awaited.clear()
        self.norms.take_sums()
        self.state.finish_post_step_all_gather()
        if collected:
            self.deferred = self.deferring
            self.state.gradients.store_grads(deferred=self.deferring)

    def _reduce_if_complete(self, group: ParamGroup) -> None:
        if not self._awaited[group]:
            del self._awaited[group]
            if self.state.unshard_copies and not self.unsharder.in_use[group]:
                self.unsharder.reshard(group)
            self.scheduler.reduce(group)


# --- The hooks ---


class EagerEngine(Engine):
    """Installs the hooks that drive a `StepContext`. See [Note: passes]."""

    def __init__(
        self,
        state: ShardedState,
        control: Communicator,
        compute_dtype: torch.dtype | None,
        micro_batches: int,
    ) -> None:
        super().__init__(state)
        if control.world_size > 1 or compute_dtype == torch.float16 or micro_batches > 1:
            self.unreduced = UnreducedLeaves()
        self.context = StepContext(state, control, compute_dtype, self._on_backward)
        self._warned = False
        self._plain_forward: contextlib.ExitStack | None = None
        self._plain_backward: contextlib.ExitStack | None = None
        self._outermost: list[tuple[nn.Module, BaseException | None]] = []
        self._module_hooks: list[RemovableHandle] = []
        self._overrides: list[Override] = []
        self._recomputing: dict[nn.Module, Override] = {}

        group_of = {module: group for group in state.groups for module in group.modules}
        for module in state.model.modules():
            if next(module.parameters(), None) is not None:
                group = group_of.get(module)
                self._module_hooks += [
                    module.register_forward_pre_hook(Hook(self._before, group), prepend=True),
                    module.register_forward_hook(Hook(self._after, group), always_call=True),
                    module.register_load_state_dict_pre_hook(Hook(_shard_loaded)),
                ]
        self._gradient_hooks = {param: _watch(self, param) for param in (*state.params, *state.outside)}
        self._find_compiled()

    def recompute(self, blocks: Iterable[nn.Module]) -> None:
        for block in blocks:
            self._recomputing[block] = Override(block, recomputed, compiled_entry(block) or "forward")
            self._overrides.append(self._recomputing[block])

    def use_global_statistics(self, norms: dict[nn.Module, str]) -> None:
        self.context.norms.names = norms
        self._overrides += [Override(norm, self._call_norm) for norm in norms]

    @contextlib.contextmanager
    def running(self, label: str, *, collect: bool) -> Iterator[None]:
        """A pass that `Run` opens itself."""
        if self.suspended:
            yield
            return
        self.check_model()
        with self.context.running_as_outer(label, collect=collect):
            yield

    @property
    def active(self) -> bool:
        return self.context.active

    @property
    def has_deferred(self) -> bool:
        return self.context.deferred

    @property
    def local_grad_passes(self) -> int:
        return self.context.local_grad_passes

    def barrier(self, label: str, note: Any = None) -> list[Any]:
        return self.context.scheduler.begin(label, note)

    def finish_reading(self) -> None:
        self.context.scheduler.end()

    def flush(self) -> None:
        self.context.flush()

    def check_model(self) -> None:
        self._recover()
        self.guard.check()
        self._find_compiled()
        if self.unreduced is not None:
            check_hooks(self._gradient_hooks)

    def drop_outside_param(self, param: ShardedParam) -> None:
        super().drop_outside_param(param)
        self._unwatch(param)

    def close(self) -> None:
        super().close()
        for param in list(self._gradient_hooks):
            self._unwatch(param)
        # An unsharded model is an ordinary one again. A sharded one keeps the hooks that say why it cannot
        # run.
        for handle in [] if self.state.plan.shards_optimizer else self._module_hooks:
            handle.remove()
        for override in reversed(self._overrides):
            override.remove()
        self.state.move_buffers_to_host()

    def gradient_arriving(self, param: ShardedParam, gradient: Tensor | None) -> None:
        if self.context.collecting and not self._plain_backward:
            return  # `Run.backward` has seen to everything, and asking autograd is slow.
        if gradient is None or tracing.active or isinstance(gradient, DTensor):
            return
        if autograd.accumulates(param.leaf):
            if not param.owners:  # Another model's loss may use it, and not call this one.
                self.context.join_outer()
            self._on_backward(collect=True)
        else:
            self.context.gave_local_grads = True

    def gradient_arrived(self, param: ShardedParam, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None or not self.context.collecting:
            return
        if isinstance(gradient, DTensor):
            raise UsageError(
                f"The loss uses {param.name} through a reference that was taken outside the step. "
                "Read it from the model inside the loss_fn of run.backward."
            )
        parameter.grad = None
        self.context.accumulate_grad(param, gradient)

    def _unwatch(self, param: ShardedParam) -> None:
        uncheck_hooks([param])
        for handle in self._gradient_hooks.pop(param):
            handle.remove()

    def _find_compiled(self) -> None:
        """A script may compile its blocks at any time."""
        for module in self.state.model.modules():
            if (entry := compiled_entry(module)) and not isinstance(vars(module)[entry], Override):
                self._overrides.append(Override(module, self._call_compiled, entry))
                # Recomputing goes outside, or a break in the graph would leave all the block uncompiled.
                if inside := self._recomputing.pop(uncompiled_module(module), None):
                    inside.remove()
                    self.recompute([module])

    def _call_compiled(self, module: nn.Module, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Does our hooks' work beforehand, so that the compiler sees an ordinary block, in one graph."""
        if torch.compiler.is_dynamo_compiling():  # It is inside a larger one.
            return call(*args, **kwargs)
        inner = list(module.modules())

        def bare() -> Any:
            with self.context.unsharder.all_of(inner), without_hooks(inner, Hook):
                return call(*args, **kwargs)

        return self._in_a_pass(module, bare)

    def _call_norm(self, norm: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.suspended or not takes_statistics(norm):
            return forward(*args, **kwargs)
        call = functools.partial(self.context.norms.forward, norm, forward, *args, **kwargs)
        return outside_the_graph(self._in_a_pass, norm, call)

    def _in_a_pass(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """Calls as though between the module's hooks."""
        if tracing.active:
            return call()
        self._before(None, module, ())
        try:
            output = call()
        except BaseException:
            self._after(None, module, (), None)
            raise
        changed = self._after(None, module, (), output)
        return output if changed is None else changed

    def _before(self, group: ParamGroup | None, module: nn.Module, _: object) -> None:
        if self.suspended:
            return
        if autograd.in_backward():  # A checkpoint is recomputing.
            self._on_backward()
        else:
            self._recover()
            wrappers.check_caller(module, self.guard.known)
            if self._outermost:
                if module is self._outermost[0][0]:
                    self._outermost.append((module, sys.exception()))
            elif not self.context.active or self.context.outer:
                self._begin_forward(module)
        if group:
            self.context.unsharder.in_use[group] += 1

    def _after(self, group: ParamGroup | None, module: nn.Module, _: object, output: Any) -> Any:
        if group and self.context.unsharder.in_use[group]:
            self.context.unsharder.in_use[group] -= 1
        if not self._outermost or module is not self._outermost[-1][0]:
            return None
        _, handled = self._outermost.pop()
        if self._outermost:
            return None
        stack, self._plain_forward = self._plain_forward, None
        assert stack is not None
        if (error := sys.exception()) is not handled:
            _abandon(stack, error)
            return None
        stack.close()
        if self.context.compute_dtype:
            output = autograd.tree_map_only(Tensor, _to_full_precision, output)
        for leaf in autograd.tree_leaves(output):
            # The other hooks would open the pass too, but perhaps inside a checkpoint's own short backward.
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(lambda _: self._on_backward())
        return output

    @property
    def _can_run_alone(self) -> bool:
        return not (self.state.plan.shards_optimizer or self.context.norms.need_others)

    def _begin_forward(self, module: nn.Module) -> None:
        if not self.context.active:
            self.check_model()
        with contextlib.ExitStack() as stack:
            if not self.context.join_outer():
                alone = self._can_run_alone
                stack.enter_context(self.context.running("the model's forward", collect=False, alone=alone))
            stack.enter_context(self.context.forward())
            self._plain_forward = stack.pop_all()
        self._outermost = [(module, sys.exception())]

    def _on_backward(self, collect: bool = False) -> None:
        """Opens the pass of a plain `loss.backward()`, at the first sign of it."""
        context = self.context
        if self.guard.closed and not self.state.plan.shards_optimizer:
            return
        if not context.active:
            alone = context.deferring and self._can_run_alone
            stack = contextlib.ExitStack()
            stack.enter_context(
                context.running("loss.backward()", collect=True, post_step_all_gather=False, alone=alone)
            )
            self._plain_backward = stack
            autograd.after_backward(self._end_backward)
        if collect and not context.collecting:
            raise UsageError(
                "backward() was called inside a forward pass or an evaluation. Use run.backward."
            )
        if collect and self._plain_backward:
            context.grad_scale = self._plain_factor()

    def _plain_factor(self) -> float:
        if self.context.compute_dtype == torch.float16:
            raise UsageError("precision='fp16' must scale the loss. Use run.backward(loss_fn, batch).")
        if self.last_split.is_uneven and not self._warned:
            self._warned = True
            warnings.warn(
                "The ranks got different numbers of rows, but loss.backward() weights them equally. "
                "For the single-device result use run.backward(loss_fn, batch).",
                ShardwiseWarning,
                stacklevel=1,
            )
        return 1 / self.state.dp_group.world_size

    def _end_backward(self) -> None:
        stack, self._plain_backward = self._plain_backward, None
        assert stack is not None
        stack.close()
        if not self.context.deferring:
            self.state.broadcast_buffers(root=0)

    def _recover(self) -> None:
        """A backward pass that raised never reached its end."""
        if self._plain_backward and not autograd.in_backward():
            stack, self._plain_backward = self._plain_backward, None
            _abandon(stack, RuntimeError("the backward pass did not finish"))


def _watch(engine: EagerEngine, param: ShardedParam) -> list[RemovableHandle]:
    parameter = param.parameter
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return []
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)  # A frozen parameter takes no hooks, but may be thawed later.
    handles = [
        parameter.register_hook(OurHook(engine.gradient_arriving, param)),
        parameter.register_post_accumulate_grad_hook(OurHook(engine.gradient_arrived, param)),
    ]
    autograd.carry_hooks(parameter, param.leaf)
    parameter.requires_grad_(trainable)
    return handles


def _abandon(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    """Leaves a pass as an exception would: without waiting for the other ranks."""
    stack.__exit__(type(error) if error else None, error, None)


def _to_full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _shard_loaded(module: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: object) -> None:
    """Lets `load_state_dict` take whole tensors: each rank keeps its own rows."""
    for name, parameter in autograd.own_parameters(module).items():
        value: Any = state_dict.get(prefix + name)
        whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
        if whole and isinstance(parameter, DTensor) and value.shape == parameter.shape:
            state_dict[prefix + name] = distribute_tensor(
                value.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None
            )
