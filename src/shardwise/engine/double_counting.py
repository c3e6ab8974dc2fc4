"""Refuses to sum or gather over the ranks what was read from a global batch, and so has all the rows.

A count or a loss is by then a plain tensor, or has passed through a Python number. It is recognised by being
equal on all ranks, in a script that has had only global batches.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._utils.wording import user_line
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.calls import describe
from shardwise.comm.communicator import Communicator, world_of
from shardwise.comm.world import current_world, has_joined
from shardwise.engine.batch_group import PER_RANK_REMEDY
from shardwise.engine.global_batch import checksum
from shardwise.errors import UsageError

_OWN_SUMS = ("shardwise", "torch", "")
"""The packages whose sums are not checked."""
_ON_THE_WAY = (
    __name__,
    Communicator.__module__,
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
)
"""The modules between the script's call and the check."""


class DoubleCountCheck:
    """That of the run which last made a global batch checks `all_reduce` and `reduce`, ours and torch's."""

    def __init__(self, comm: Communicator) -> None:
        self.has_own_rows = False
        """Whether the script has also handled this rank's rows, from which equal values may come."""
        self._comm, self._has_global_batches = comm, False
        self._per_rank_lines: set[str] = set()
        """Where the ranks' values have differed before, so that equal ones are a coincidence."""
        world_of(comm).before_sum = None

    def note_global_batch(self) -> None:
        self._has_global_batches = True
        if self._comm.world_size > 1:
            world_of(self._comm).before_sum = self._before_sum
            if dist.is_initialized():
                _check_sums_of(cast(Any, type(dist.group.WORLD)))

    def check_gather(self, tensor: Tensor, wait_for_all: Callable[[], None]) -> None:
        """Scalars pass, since their mean is right either way."""
        if self._has_global_batches and self._comm.world_size > 1:
            wait_for_all()
            self._check(
                self._comm, tensor if tensor.numel() > 1 else None, "run.gather", "Leave the call out."
            )

    def close(self) -> None:
        if world_of(self._comm).before_sum == self._before_sum:
            world_of(self._comm).before_sum = None

    def _before_sum(self, comm: Communicator | None, tensor: Tensor) -> None:
        """Zeros and ones pass, since they are most likely flags."""
        if _calling_package() in _OWN_SUMS or type(tensor) is not Tensor:
            return
        if (comm := comm or self._comm).world_size > 1:
            may_count = tensor.layout is torch.strided and bool(((tensor != 0) & (tensor != 1)).any())
            remedy = 'Leave the sum out, and any division by the ranks, or reduce by "avg".'
            self._check(comm, tensor if may_count else None, "A sum over the ranks", remedy)

    def _check(self, comm: Communicator, tensor: Tensor | None, what: str, remedy: str) -> None:
        line = user_line()
        is_per_rank = self.has_own_rows or line in self._per_rank_lines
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


def _calling_package() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _ON_THE_WAY:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")).partition(".")[0] if frame else ""


@functools.cache
def _check_sums_of(process_group: type) -> None:
    """Torch has no hook before a collective on a plain tensor."""
    for name in ("allreduce", "reduce"):
        setattr(process_group, name, _checked(getattr(process_group, name)))


def _checked(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def reduce(group: Any, *args: Any, **kwargs: Any) -> Any:
        before_sum = current_world(DEFAULT_TIMEOUT).before_sum if has_joined() else None
        is_sum = len(args) == 2 and getattr(args[1], "reduceOp", dist.ReduceOp.MAX) == dist.ReduceOp.SUM
        if before_sum and is_sum and group is dist.group.WORLD and isinstance(args[0], list):
            before_sum(None, args[0][0])
        return stock(group, *args, **kwargs)

    return reduce
