"""The loss scale of fp16, and how a plain `loss.backward()` comes to use it."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch import autograd
from shardwise._torch.tree import leaves
from shardwise.comm.agreement import STEADY
from shardwise.eager.engine import scaled_backward
from shardwise.eager.gradient_hooks import OurHook
from shardwise.errors import ShardwiseError, ShardwiseWarning
from shardwise.state.offload import start_to_host

_INITIAL = 2.0**16
_GROWTH_INTERVAL = 2000
_MOST_SKIPS_IN_A_ROW = 24


class LossScale:
    """The dynamic loss scale that keeps fp16 gradients in range (Micikevicius et al., 2018).

    Every rank reports the same overflows to it, so every rank's scale is the same. Once a scale has served
    for some steps, it learns of each step's overflow only in the next, so that the host waits for no GPU.
    """

    def __init__(self) -> None:
        self.value = _INITIAL
        self._skipped = self._good_streak = self._bad_streak = 0
        self._unread: Callable[[], Any] | None = None
        """Gives whether the last step has overflowed."""

    @property
    def skipped(self) -> int:
        return self._skipped + bool(self._unread and self._unread())

    def state_dict(self) -> dict[str, Any]:
        return {
            "value": self.value,
            "skipped": self._skipped,
            "streaks": [self._good_streak, self._bad_streak],
            "unread": self._unread and bool(self._unread()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._skipped = state["value"], state["skipped"]
        self._good_streak, self._bad_streak = state["streaks"]
        self._unread = None if (unread := state.get("unread")) is None else lambda: unread

    def update(self, overflowed: Tensor, *, may_lag: bool) -> bool:
        """For a step. Returns whether it has left `overflowed` unread."""
        used, unread, self._unread = self.value, self._unread, None
        if unread:
            self._count(bool(unread()), used)
        if may_lag and self._good_streak % _GROWTH_INTERVAL >= STEADY:
            self._unread = start_to_host(overflowed)
        else:
            self._count(bool(overflowed), used)
        return self._unread is not None

    def _count(self, overflowed: bool, used: float) -> None:
        if not overflowed:
            self._good_streak, self._bad_streak = self._good_streak + 1, 0
            if self._good_streak % _GROWTH_INTERVAL == 0:
                self.value *= 2
            return
        self._good_streak, self._bad_streak = 0, self._bad_streak + 1
        self._skipped += 1
        if self._bad_streak >= _MOST_SKIPS_IN_A_ROW:
            raise ShardwiseError(
                f"{self._bad_streak} steps in a row had gradients that are not finite, the last at a loss "
                f"scale of {self.value:g}, so the scale is not the cause. Look for NaN in the data, "
                "or use precision='bf16'."
            )
        self.value = used / 2
        warnings.warn(
            f"A step was skipped, since its fp16 gradients overflowed. The loss scale is now {self.value:g}.",
            ShardwiseWarning,
            stacklevel=3,
        )


@functools.cache
def scale_plain_backward(current_scale: Callable[[], float | None]) -> None:
    """Torch has no hook at the start of `loss.backward()`, and only there can the whole loss be scaled.

    `current_scale` gives None where the loss is to be left alone.
    """
    stock = torch.autograd.backward

    @functools.wraps(stock)
    def backward_with_loss_scale(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        scale, losses = current_scale(), leaves(tensors)
        are_losses = all(isinstance(each, Tensor) and each.grad_fn for each in losses)
        if scale is None or autograd.in_backward() or not are_losses:
            return stock(tensors, grad_tensors, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            stack.enter_context(scaled_backward(scale))
            for leaf in {leaf for loss in losses for leaf in autograd.leaves_behind(loss)}:
                if not any(isinstance(hook, OurHook) for hook in autograd.gradient_hooks(leaf)):
                    stack.enter_context(leaf.register_hook(lambda gradient: gradient / scale))
            scaled = [loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale for loss in losses]
            return stock(scaled, grad_tensors, *args, **kwargs)

    torch.autograd.backward = backward_with_loss_scale
