"""Makes a step's writes to parameters once, though `loss_fn` runs for each micro-batch.

Each micro-batch starts from the same values. Copying all of them at every step would be slow, so the first
step finds the parameters that are written to, and later steps copy only those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch import autograd
from shardwise.engine.batch_group import across_micro_batches
from shardwise.state.param import ShardedParam


class ParamWrites:
    def __init__(self, params: Sequence[ShardedParam]) -> None:
        self._params = params
        self._written: set[int] | None = None
        """The places among them of those that are written to, once that is known."""
        self._copies: dict[int, Tensor] = {}
        self._marks: list[tuple[int, int]] = []

    def begin(self) -> None:
        """Before the first micro-batch."""
        places = range(len(self._params)) if self._written is None else self._written
        self._copies = {at: self._params[at].local.to("cpu", copy=True) for at in places}
        self._marks = list(map(_mark, self._params))

    def undo(self, exchange: Callable[[Any], list[Any]]) -> None:
        """Before each later one. Every rank must call it."""
        changed = {at for at, param in enumerate(self._params) if _mark(param) != self._marks[at]}
        if self._written is None:  # A write through a plain parameter's `.data` leaves no mark.
            unlike = [at for at, copy in self._copies.items() if not _is_same(self._params[at].local, copy)]
            self._written = changed.union(*exchange(unlike))
            self._copies = {at: self._copies[at] for at in self._written}
        if new := changed - self._written:
            raise across_micro_batches(f"A write to {self._params[min(new)].name} that the first step lacked")
        with torch.no_grad():
            for at in sorted(self._written):
                param = self._params[at]
                param.parameter.copy_(param.wrap(self._copies[at].to(param.local.device)))


def _mark(param: ShardedParam) -> tuple[int, int]:
    return autograd.version(param.parameter), param.writes


def _is_same(tensor: Tensor, copy: Tensor) -> bool:
    return torch.allclose(tensor.cpu(), copy, rtol=0, atol=0, equal_nan=True)
