"""Refuses to sum or gather over the ranks what was read from a global batch, and so has all the rows.

A count or a loss is by then a plain tensor, or has passed through a Python number. It is recognised by being
equal on all ranks, in a script that has had only global batches.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._utils.wording import user_line
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.calls import describe
from shardwise.comm.communicator import Communicator
from shardwise.comm.world import current_world, has_joined
from shardwise.engine.batch_group import PER_RANK_REMEDY
from shardwise.engine.global_batch import checksum
from shardwise.errors import UsageError

_OWN_SUMS = ("shardwise", "torch")
"""The packages whose sums are not checked."""


@dataclass
class BatchUsage:
    """What a script has done with one run."""

    has_global_batches: bool = False
    has_own_rows: bool = False
    """Whether it has also handled this rank's rows, from which equal values may come."""


class DoubleCountCheck:
    """That of the newest run checks the script's `all_reduce` and `reduce`, ours and torch's."""

    def __init__(self, usage: BatchUsage, comm: Communicator) -> None:
        self._usage, self._comm = usage, comm
        self._per_rank_lines: set[str] = set()
        """Where the ranks' values have differed before, so that equal ones are a coincidence."""
        if comm.world_size > 1:
            _check_torch_sums()
            comm.world.before_sum = self._before_sum

    def check_gather(self, tensor: Tensor, wait_for_all: Callable[[], None]) -> None:
        """Scalars pass, since their mean is right either way."""
        if self._usage.has_global_batches and self._comm.world_size > 1:
            wait_for_all()
            self._check(
                self._comm, tensor if tensor.numel() > 1 else None, "run.gather", "Leave the call out."
            )

    def close(self) -> None:
        if self._comm.world.before_sum == self._before_sum:
            self._comm.world.before_sum = None

    def _before_sum(self, comm: Communicator | None, tensor: Tensor) -> None:
        """Zeros and ones pass, since they are most likely flags."""
        package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
        if package in _OWN_SUMS or not self._usage.has_global_batches or type(tensor) is not Tensor:
            return
        if (comm := comm or self._comm).world_size > 1:
            may_count = tensor.layout is torch.strided and bool(((tensor != 0) & (tensor != 1)).any())
            remedy = 'Leave the sum out, and any division by the ranks, or reduce by "avg".'
            self._check(comm, tensor if may_count else None, "A sum over the ranks", remedy)

    def _check(self, comm: Communicator, tensor: Tensor | None, what: str, remedy: str) -> None:
        line = user_line()
        is_per_rank = self._usage.has_own_rows or line in self._per_rank_lines
        digest = None if tensor is None else f"{describe(tensor.dtype, tensor.shape)} {checksum(tensor)}"
        digests, per_rank = zip(*comm.exchange([digest, is_per_rank], what.lower()), strict=True)
        if any(per_rank):
            return
        if len(set(digests)) > 1:
            self._per_rank_lines.add(line)
        elif digest:
            raise UsageError(
                f"{what} at {line} was given the same plain tensor on every rank. What is read from a global "
                f"batch has all the rows already, so they would be counted twice. {remedy} {PER_RANK_REMEDY}"
            )


@functools.cache
def _check_torch_sums() -> None:
    """Torch has no hook before a collective on a plain tensor."""
    vars(dist).update(all_reduce=_checked(dist.all_reduce), reduce=_checked(dist.reduce))


def _checked(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def reduce(*args: Any, **kwargs: Any) -> Any:
        is_watched = not torch.compiler.is_compiling() and has_joined()
        if is_watched and (before_sum := current_world(DEFAULT_TIMEOUT).before_sum):
            given = signature.bind(*args, **kwargs).arguments
            is_sum = given.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
            if is_sum and given.get("group") in (None, dist.group.WORLD):
                before_sum(None, given["tensor"])
        return stock(*args, **kwargs)

    return reduce
