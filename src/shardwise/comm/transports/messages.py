"""Collectives made of point-to-point messages, and the backends that move them: Gloo, MPI and threads.

Gloo's and MPI's own reductions lack averages, bf16, uneven pieces or large counts, and allocate on every
call. Here each rank is sent its piece directly and reduces it in torch, a cache-sized chunk at a time.
"""

import abc
import contextlib
import datetime
import os
import queue
import struct
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import gloo_backend
from shardwise.comm.calls import Counts
from shardwise.comm.launchers import load_mpi
from shardwise.comm.staging import as_bytes
from shardwise.comm.transports.base import NOTE_BYTES, Disagreement, Transport, fold, place
from shardwise.comm.world import CommGroup
from shardwise.errors import UsageError

Pending = TypeVar("Pending")

_HANDSHAKE = struct.Struct(f"<qq{NOTE_BYTES}s")
_COLLECTIVE_TAG = 0  # A user's tag t travels as t + 1.
_SMALL_BYTES = 1 << 15  # Up to here an all-reduce sends whole tensors, to save a round.


class MessageTransport(Transport, Generic[Pending]):
    overlaps = True
    chunk_bytes: int

    def __init__(self, group: CommGroup) -> None:
        super().__init__(group)
        self._handshakes = bytearray(self.size * _HANDSHAKE.size)
        table = torch.frombuffer(self._handshakes, dtype=torch.uint8).view(self.size, -1)
        # Bruck's all-gather: log2(size) rounds, after which row i holds the handshake of rank + i.
        self._rounds = []
        for distance in (1 << step for step in range((self.size - 1).bit_length())):
            rows = min(distance, self.size - distance)
            target, source = (self.rank - distance) % self.size, (self.rank + distance) % self.size
            self._rounds.append(({target: table[:rows].view(-1)}, {source: table[distance:][:rows].view(-1)}))
        self._pool = torch.empty(0, dtype=torch.uint8)

    @abc.abstractmethod
    def post(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> Pending:
        """Starts moving bytes to and from the given peers."""

    @abc.abstractmethod
    def complete(self, pending: Pending) -> None: ...

    def handshake(self, digest: int, length: int, note: bytes) -> list[tuple[int, bytes]]:
        _HANDSHAKE.pack_into(self._handshakes, 0, digest, length, note)
        for sends, recvs in self._rounds:
            self.complete(self.post(sends, recvs, _COLLECTIVE_TAG))
        self.group.sent += len(self.peers) * _HANDSHAKE.size
        rows = list(_HANDSHAKE.iter_unpack(self._handshakes))
        if any(row[0] != digest for row in rows):
            raise Disagreement
        return [(length, note[:length]) for _, length, note in rows[-self.rank :] + rows[: -self.rank]]

    def all_reduce(self, output: Tensor, input: Tensor, op: str) -> None:
        if input.nbytes * len(self.peers) > _SMALL_BYTES:
            return super().all_reduce(output, input, op)
        (inbox,) = self._inboxes(1, input.numel(), input.dtype)
        self.complete(self._start(dict.fromkeys(self.peers, input), inbox))
        return fold(output, [inbox.get(rank, input) for rank in range(self.size)], op)

    def reduce_scatter(self, output: Tensor, input: Tensor, counts: Counts, op: str) -> None:
        pieces = input.split_with_sizes(counts)
        step = max(1, min(self.chunk_bytes // input.element_size(), max(counts)))
        inboxes = self._inboxes(2, step, input.dtype)

        def start(at: int) -> tuple[Pending, dict[int, Tensor]]:
            due = len(output[at : at + step])
            inbox = {peer: box[:due] for peer, box in inboxes[at // step % 2].items()}
            return self._start({peer: pieces[peer][at : at + step] for peer in self.peers}, inbox), inbox

        # The next chunk is on its way while this one is reduced.
        following = start(0)
        for at in range(0, max(counts), step):
            pending, inbox = following
            following = start(at + step)
            self.complete(pending)
            mine = pieces[self.rank][at : at + step]
            fold(output[at : at + step], [inbox.get(rank, mine) for rank in range(self.size)], op)

    def all_gather(self, output: Tensor, input: Tensor, counts: Counts) -> None:
        pieces = output.split_with_sizes(counts)
        pending = self._start(dict.fromkeys(self.peers, input), {peer: pieces[peer] for peer in self.peers})
        place(pieces[self.rank], input)
        self.complete(pending)

    def all_to_all(self, output: Tensor, input: Tensor, received: Counts, sent: Counts, longest: int) -> None:
        arriving, leaving = (
            dict(enumerate(output.split_with_sizes(received))),
            dict(enumerate(input.split_with_sizes(sent))),
        )
        own_target, own_source = arriving.pop(self.rank), leaving.pop(self.rank)
        pending = self._start(leaving, arriving)
        place(own_target, own_source)
        self.complete(pending)

    def send(self, data: Tensor, peer: int, tag: int) -> None:
        self.complete(self._start({peer: data}, {}, tag + 1))

    def recv(self, data: Tensor, peer: int, tag: int) -> None:
        self.complete(self._start({}, {peer: data}, tag + 1))

    def _start(
        self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int = _COLLECTIVE_TAG
    ) -> Pending:
        self.group.sent += sum(data.nbytes for data in sends.values())
        return self.post(_raw(sends), _raw(recvs), tag)

    def _inboxes(self, count: int, numel: int, dtype: torch.dtype) -> list[dict[int, Tensor]]:
        """`count` sets of staging buffers, one for each peer, from a pool that outlives the call."""
        size = count * len(self.peers) * numel * dtype.itemsize
        if len(self._pool) < size:
            with torch.inference_mode(False):
                self._pool = torch.empty(size, dtype=torch.uint8)
        boxes = self._pool[:size].view(dtype).view(count, len(self.peers), numel)
        return [dict(zip(self.peers, row.unbind(), strict=True)) for row in boxes.unbind()]


def _raw(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    return {peer: as_bytes(tensor) for peer, tensor in tensors.items() if tensor.numel()}


# --- Threads of one process ---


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


# --- Gloo, over TCP ---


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


# --- MPI, through mpi4py ---


_LONGEST_MESSAGE = 1 << 30  # MPI counts in 32 bits.


class _MpiTransfers(NamedTuple):
    requests: list[Any]
    peers: list[int]
    buffers: object  # mpi4py keeps no reference to them.


# MPI may still write to the buffers of a wait that was given up.
_given_up: list[_MpiTransfers] = []


class MpiTransport(MessageTransport[_MpiTransfers]):
    chunk_bytes = 1 << 20

    def __init__(self, group: CommGroup) -> None:
        super().__init__(group)
        self._mpi = load_mpi()
        world = self._mpi.COMM_WORLD
        if (world.rank, world.size) != (group.world.rank, group.world.size):
            raise UsageError(
                f"The mpi backend needs ranks that MPI started, but MPI sees {world.size} of this job's "
                f"{group.world.size}. Launch with `shardwise run --backend mpi` or mpirun."
            )
        everyone = world.Get_group()
        members = everyone.Incl(group.ranks)
        self._comm = world.Create_group(members)
        members.Free()  # mpi4py leaves that to its caller.
        everyone.Free()

    def post(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> _MpiTransfers:
        transfers = _MpiTransfers([], [], (sends, recvs))
        for start, tensors in ((self._comm.Irecv, recvs), (self._comm.Isend, sends)):
            for peer, data in tensors.items():
                address, size = data.data_ptr(), data.nbytes
                for at in range(0, size, _LONGEST_MESSAGE):
                    buffer = self._mpi.buffer.fromaddress(address + at, min(_LONGEST_MESSAGE, size - at))
                    transfers.requests.append(start(buffer, peer, tag))
                    transfers.peers.append(peer)
        return transfers

    def complete(self, pending: _MpiTransfers) -> None:
        # MPI moves data only while it is being called, so polling is what makes progress.
        try:
            for peer, request in zip(pending.peers, pending.requests, strict=True):
                if not request.Test():
                    self.group.wait(request.Test, [peer])
        except BaseException:
            _given_up.append(pending)
            raise

    def close(self) -> None:
        if not _given_up and not self._mpi.Is_finalized():
            self._comm.Free()
