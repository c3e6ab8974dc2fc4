"""Messages between threads of one process."""

import queue
from collections.abc import Mapping

from torch import Tensor

from shardwise.comm.group import CommGroup
from shardwise.comm.transports.messages import MessageTransport

_PendingRecvs = tuple[Mapping[int, Tensor], int]


class ThreadTransport(MessageTransport[_PendingRecvs]):
    overlaps = False
    chunk_bytes = 1 << 20

    def __init__(self, group: CommGroup) -> None:
        super().__init__(group)
        assert group.world.job.shared is not None
        self._queues: dict[tuple[int, int, int], queue.SimpleQueue[Tensor]]
        self._queues = group.world.job.shared.setdefault(group.name, {})

    def post(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> _PendingRecvs:
        for peer, data in sends.items():
            self._queue(self.rank, peer, tag).put(data.clone())
        return recvs, tag

    def complete(self, pending: _PendingRecvs) -> None:
        recvs, tag = pending
        for peer, data in recvs.items():
            data.copy_(self._take(peer, tag))

    def _take(self, peer: int, tag: int) -> Tensor:
        messages = self._queue(peer, self.rank, tag)
        with self.group.waiting([peer]):
            while True:
                try:
                    return messages.get(timeout=0.05)
                except queue.Empty:
                    self.group.give_up_if_due()

    def _queue(self, source: int, target: int, tag: int) -> queue.SimpleQueue[Tensor]:
        return self._queues.setdefault((source, target, tag), queue.SimpleQueue())
