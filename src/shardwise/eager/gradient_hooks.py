"""The hooks on a parameter's gradient: the engine's, and the script's own, which the engine's then call.

Autograd has only one term of a gradient: that of this rank's rows, or of one micro-batch. On a global batch
the terms are summed for the script's hooks, which so get what they would on one device. On each rank's own
rows they get a term. There a hook must only read, or be linear, as a mask is.

[Note: held terms] The ranks sum a gradient as autograd comes to it, if all of them come to it next
and no micro-batch follows. Otherwise they hold their terms, and autograd gets zeros. What is still held
as the pass ends, such as an expert's that some rank has not used, is summed then.
"""

import math
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from shardwise._torch import autograd
from shardwise._torch.autograd import version
from shardwise.eager.scheduler import CollectiveScheduler
from shardwise.errors import UsageError
from shardwise.state.param import ShardedParam
from shardwise.state.sharded_state import ShardedState


class OurHook:
    """A hook of the engine's. It holds nothing, since the garbage collector cannot see a cycle through it."""

    __torch_unserializable__ = True

    def __init__(self, method: Callable[[ShardedParam, Any], Any], param: ShardedParam) -> None:
        self._method, self._param = weakref.WeakMethod(method), weakref.ref(param)

    def __call__(self, tensor: Tensor) -> Any:
        if (method := self._method()) and (param := self._param()):
            return method(param, tensor)
        return None


def hook_gradients(
    param: ShardedParam, pre: Callable[[ShardedParam, Any], Any], post: Callable[[ShardedParam, Any], Any]
) -> list[RemovableHandle]:
    """Calls `pre` with each gradient before autograd accumulates it, and `post` with the leaf afterwards."""
    parameter = param.parameter
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return []
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)  # A frozen parameter takes no hooks, but may be thawed later.
    handles = [
        parameter.register_hook(OurHook(pre, param)),
        parameter.register_post_accumulate_grad_hook(OurHook(post, param)),
    ]
    autograd.carry_hooks(parameter, param.leaf)
    parameter.requires_grad_(trainable)
    return handles


def unhook_gradients(param: ShardedParam, handles: Iterable[RemovableHandle]) -> None:
    """Removes the engine's hooks, and the checks around the script's."""
    for table in autograd.hook_tables(param.parameter):
        table.update({key: each.hook for key, each in table.items() if isinstance(each, _Checked)})
    for handle in handles:
        handle.remove()


class GlobalBackward(NamedTuple):
    """A backward pass on a global batch."""

    grad_scale: float
    """The gradient is so many times the sum of all the terms."""
    is_last: bool
    """Whether no micro-batch follows."""


class ScriptHooks:
    """Those of one model."""

    def __init__(self, state: ShardedState, scheduler: CollectiveScheduler) -> None:
        self._state, self._scheduler = state, scheduler
        self._own: dict[ShardedParam, bool] = {}
        """Those that have a hook on this rank, and whether one is for after the gradient is accumulated."""
        self._before: set[ShardedParam] = set()
        """The parameters that have a hook on any rank, since a script may log on only one."""
        self._after: set[ShardedParam] = set()
        """Those of them that have one for after the gradient is accumulated."""
        self._held: dict[ShardedParam, Tensor] = {}
        self._places = {param: at for at, param in enumerate((*state.params, *state.outside))}
        self._earlier: dict[ShardedParam, Tensor | None] = {}

    def find(self, params: Iterable[ShardedParam]) -> bool:
        """Takes over each hook that autograd still calls. Returns whether there was one."""
        self._own, has_new = {}, False
        for param in params:
            before, after = autograd.hook_tables(param.parameter)
            if len(before) < 2 and len(after) < 2:
                continue
            for table, kind in ((before, _GradientHook), (after, _AccumulationHook)):
                for key in [key for key, hook in table.items() if not isinstance(hook, OurHook | _Checked)]:
                    table[key], has_new = kind(table[key], param.name), True
            self._own[param] = len(after) > 1
            self._before.add(param)
            self._after |= {param} if len(after) > 1 else set()
        return has_new

    @property
    def exist(self) -> bool:
        """On this rank, or as of the last pass on any."""
        return bool(self._before)

    def report(self) -> list[list[str]] | None:
        """What a pass sends to the other ranks, before it gives every rank's to `agree`."""
        after = [param.name for param, is_after in self._own.items() if is_after]
        return [[param.name for param in self._own], after] if self._own else None

    def agree(self, everyones: Iterable[list[list[str]] | None]) -> None:
        self._before, self._after, self._held = set(), set(), {}
        for before, after in filter(None, everyones):
            self._before.update(self._named(before))
            self._after.update(self._named(after))

    def _named(self, names: Container[str]) -> list[ShardedParam]:
        return [param for param in (*self._state.params, *self._state.outside) if param.name in names]

    def note_earlier_gradients(self) -> None:
        self._earlier = {param: param.parameter.grad for param in self._after}

    def end_pass(self, grad_scale: float) -> None:
        """On a global batch. Every rank must call it. See [Note: held terms]."""
        held = self._scheduler.barrier(sorted(param.name for param in self._held)) if self._before else []
        for param in self._named(set().union(*held)) if held else ():
            term = self._held.pop(param) if param in self._held else param.zeros()
            term, stored = self._on_sum(param, term, grad_scale), param.leaf.grad
            param.leaf.grad = term.to_dense()
            self._after_hooks(param, param.leaf, grad_scale)
            param.leaf.grad = stored
            self._state.gradients.accumulate_grad(param, term.detach(), grad_scale)
        self._earlier = {}

    def has_any(self, param: ShardedParam) -> bool:
        return param in self._before or param in self._own

    def on_whole(self, param: ShardedParam, gradient: Tensor | None) -> Tensor | None:
        """For a gradient that is one device's already, as `autograd.grad` gives it."""
        return None if gradient is None else _before_hooks(param, gradient, is_term=False)

    def on_term(
        self, param: ShardedParam, term: Tensor, backward: GlobalBackward | None, *, is_term: bool
    ) -> Tensor:
        """Returns the term to accumulate in its place. All ranks have computed a DTensor together."""
        if backward is None or isinstance(term, DTensor) or not autograd.accumulates(param.leaf):
            return _before_hooks(param, term, is_term=is_term)
        total = term + self._held.pop(param) if param in self._held else term
        # Backward comes to the last parameters first, so a rank that has an extra one catches up.
        if not (backward.is_last and self._scheduler.try_meet(-self._places[param])):
            self._held[param] = total
            return torch.zeros_like(term)
        return self._on_sum(param, total, backward.grad_scale)

    def on_accumulated(self, param: ShardedParam, leaf: Tensor, backward: GlobalBackward | None) -> None:
        if backward is None or isinstance(leaf.grad, DTensor):
            self._after_hooks(param, leaf, None)
        elif backward.is_last:
            self._after_hooks(param, leaf, backward.grad_scale)

    def _on_sum(self, param: ShardedParam, term: Tensor, grad_scale: float) -> Tensor:
        group, mean = self._state.dp_group, term.to_dense().contiguous()
        group.all_reduce(mean, "avg")
        mean = mean.to_sparse(term.sparse_dim()) if term.is_sparse else mean
        if math.isclose(factor := grad_scale * group.world_size, 1):
            return _before_hooks(param, mean, is_term=False)
        # A hook that clamps must not hide an overflow from the loss scale.
        return _before_hooks(param, mean * factor, is_term=False) / factor + mean * 0

    def _after_hooks(self, param: ShardedParam, leaf: Tensor, grad_scale: float | None) -> None:
        """With a `grad_scale`, the leaf's `.grad` is what `_on_sum` has returned."""
        if param in self._held:
            return
        if (term := leaf.grad) is not None and grad_scale is not None and param in self._after:
            earlier: Any = self._earlier.get(param)
            earlier = earlier.full_tensor() if hasattr(earlier, "full_tensor") else earlier
            whole = term * (grad_scale * self._state.dp_group.world_size)
            leaf.grad = whole if earlier is None else earlier.to(term.device) + whole
        try:
            for each in _checked_in(autograd.hook_tables(param.parameter)[1]):
                each.call(leaf, is_term=grad_scale is None)
        finally:
            leaf.grad = term


def _before_hooks(param: ShardedParam, gradient: Tensor, *, is_term: bool) -> Tensor:
    for each in _checked_in(autograd.hook_tables(param.parameter)[0]):
        gradient = each.call(gradient, is_term=is_term)
    return gradient


def _checked_in(table: dict[int, Any]) -> "list[_Checked]":
    return [each for each in table.values() if isinstance(each, _Checked)]


class _Checked:
    __torch_unserializable__ = True

    def __init__(self, hook: Callable[[Tensor], Any], name: str) -> None:
        self.hook, self._name = hook, name

    def __call__(self, _: object) -> None:
        """It keeps the script's place in autograd's table, so that the script's handle can remove it."""

    def call(self, tensor: Tensor, /, *, is_term: bool) -> Tensor:
        raise NotImplementedError

    def refusal(self, action: str) -> UsageError:
        return UsageError(
            f"A hook on {self._name} {action}, so the result would not be one device's. Remove it, and "
            "change .grad after backward, as clip_grad_value_ does."
        )


class _GradientHook(_Checked):
    _is_linear = False

    def call(self, gradient: Tensor, /, *, is_term: bool) -> Tensor:
        before = version(gradient)
        result = self.hook(gradient)
        is_changed = (result is not None and result is not gradient) or version(gradient) != before
        if is_term and is_changed and not self._is_linear:
            # Small values show a threshold or added noise. Large ones show a clamp that has yet to bite.
            scales = (1e-3, torch.finfo(gradient.dtype).max ** 0.25)
            if not all(self._adds_up(gradient.to_dense(), scale) for scale in scales):
                raise self.refusal("changes this rank's term of the gradient in a way that is not linear")
            self._is_linear = True
        return gradient if result is None else result

    def _adds_up(self, like: Tensor, scale: float) -> bool:
        generator = torch.Generator().manual_seed(0)
        first, second = (scale * torch.randn(like.shape, generator=generator).to(like) for _ in range(2))
        of_first, of_second, of_sum = map(self._apply, (first, second, first + second))
        error, size = (of_first + of_second - of_sum).abs().max(), (of_first.abs() + of_second.abs()).max()
        return bool(error <= 16 * torch.finfo(like.dtype).eps * size)

    def _apply(self, gradient: Tensor) -> Tensor:
        result = self.hook(gradient := gradient.clone())
        return gradient if result is None else result


class _AccumulationHook(_Checked):
    def call(self, parameter: Tensor, /, *, is_term: bool) -> Tensor:
        gradient = parameter.grad
        before = None if gradient is None else version(gradient)
        self.hook(parameter)
        if parameter.grad is not gradient or (gradient is not None and version(gradient) != before):
            raise self.refusal("changes the gradient after it is accumulated")
        return parameter
