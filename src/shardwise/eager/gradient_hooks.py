"""The hooks on a parameter's gradient: the engine's, and a check of the script's own.

Autograd calls them with one term of the gradient: that of this rank's rows, or of one micro-batch. A hook
that only reads, or that is linear, as a mask is, gives the single-device result. Any other is refused.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise._torch import autograd
from shardwise._torch.autograd import version
from shardwise.errors import UsageError
from shardwise.state.param import ShardedParam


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


def check_hooks(params: Iterable[ShardedParam]) -> None:
    """Puts a check around each hook that has none yet."""
    for param in params:
        before, after = autograd.hook_tables(param.parameter)
        for table, kind in ((before, _GradientHook), (after, _AccumulationHook)):
            if len(table) > 1 and not all(isinstance(each, OurHook | _Checked) for each in table.values()):
                # Ours go last, since after them the gradient is no longer in `.grad`.
                for key, hook in sorted(table.items(), key=lambda item: isinstance(item[1], OurHook)):
                    del table[key]
                    table[key] = hook if isinstance(hook, OurHook | _Checked) else kind(hook, param.name)


class _Checked:
    __torch_unserializable__ = True

    def __init__(self, hook: Callable[[Tensor], Any], name: str) -> None:
        self.hook, self._name = hook, name

    def refusal(self, action: str) -> UsageError:
        return UsageError(
            f"A hook on {self._name} {action}. It is given only one rank's or micro-batch's term of that, so "
            "the result would not be one device's. Remove it, and change .grad after backward, as "
            "clip_grad_value_ does."
        )


class _GradientHook(_Checked):
    _is_linear = False

    def __call__(self, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None
        before = version(gradient)
        result = self.hook(gradient)
        is_changed = (result is not None and result is not gradient) or version(gradient) != before
        if is_changed and not self._is_linear:
            # Small values show a threshold or added noise. Large ones show a clamp that has yet to bite.
            scales = (1e-3, torch.finfo(gradient.dtype).max ** 0.25)
            if not all(self._adds_up(gradient.to_dense(), scale) for scale in scales):
                raise self.refusal("changes the gradient in a way that is not linear")
            self._is_linear = True
        return result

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
    def __call__(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        before = None if gradient is None else version(gradient)
        self.hook(parameter)
        if parameter.grad is not gradient or (gradient is not None and version(gradient) != before):
            raise self.refusal("changes the gradient after it is accumulated")
