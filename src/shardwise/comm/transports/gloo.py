"""Moves messages over TCP, through the sends and receives of torch's Gloo."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import gloo_backend
from shardwise.comm.transports.messages import MessageTransport
from shardwise.comm.world import CommGroup

_GlooTransfers = list[tuple[int, dist.Work]]

_UNUSED_TAG = 1 << 30
# The watchdog times a wait, and knows whom to blame. Gloo's own clock must not run out first.
_FOR_EVER = datetime.timedelta(days=20)


class GlooTransport(MessageTransport[_GlooTransfers]):
    chunk_bytes = 4 << 20

    def __init__(self, group: CommGroup) -> None:
        super().__init__(group)
        timeout = datetime.timedelta(seconds=group.timeout)
        with group.waiting(self.peers), _batch_scheduling():
            self._gloo = gloo_backend(group.store, group.rank, group.size, group.world.address, timeout)

    def post(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> _GlooTransfers:
        try:
            arriving = [(peer, self._gloo.recv([data], peer, tag)) for peer, data in recvs.items()]
            return arriving + [(peer, self._gloo.send([data], peer, tag)) for peer, data in sends.items()]
        except RuntimeError:
            with self.group.waiting({*sends, *recvs}):  # A connection is already broken: find out why.
                raise

    def complete(self, pending: _GlooTransfers) -> None:
        for peer, work in pending:
            with self.group.waiting([peer]):
                work.wait(_FOR_EVER)

    def linger(self) -> None:
        # Gloo resets its connections as it closes, which discards what the kernel has yet to send.
        self.group.watchdog.linger(self.group.name, self.group.ranks, self.group.timeout)

    def abort(self) -> None:
        # Gloo has no call for this, but any timeout makes it fail all its pending operations.
        for peer in self.peers:
            with contextlib.suppress(RuntimeError, AttributeError):
                self._gloo.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))

    def close(self) -> None:
        del self._gloo


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started in here do not preempt others as they wake.

    Gloo's socket thread otherwise interrupts a caller that holds a lock, and spins on that lock for a whole
    time slice: 4 ms a message when all cores are busy.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):  # Not Linux, or not allowed: only slower.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
