"""Collectives made of point-to-point messages, and how MPI and threads move those.

Gloo's and MPI's own reductions lack averages, bf16, uneven pieces or large counts, and allocate on every
call. Here each rank is sent its piece directly and reduces it in torch, a cache-sized chunk at a time.
Notes, broadcasts and small all-gathers are relayed in log N rounds instead, between the same few peers.
"""

import abc
import hashlib
import itertools
import queue
import struct
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise.comm.calls import Counts
from shardwise.comm.launchers import load_mpi
from shardwise.comm.staging import as_bytes
from shardwise.comm.transports.base import NOTE_BYTES, Disagreement, Transport, fold, place, starts
from shardwise.comm.world import CommGroup
from shardwise.errors import UsageError

Pending = TypeVar("Pending")

_HANDSHAKE = struct.Struct(f"<q{NOTE_BYTES}s")
_VOTE = struct.Struct("<q16s??")
"""A call's digest and its note's, and whether some rank is known to have another of each."""
_COLLECTIVE_TAG = 0  # A user's tag t travels as t + 1.
_SMALL_BYTES = 1 << 15  # Up to here an all-reduce sends whole tensors, to save a round.
_RELAYED_BYTES = 1 << 15  # Up to here for each rank, an all-gather is relayed. That takes one more copy.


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
        self._votes = bytearray(2 * _VOTE.size)
        own, theirs = torch.frombuffer(self._votes, dtype=torch.uint8).chunk(2)
        self._vote_rounds = [
            (dict.fromkeys(sends, own), dict.fromkeys(recvs, theirs)) for sends, recvs in self._rounds
        ]
        self._pool = torch.empty(0, dtype=torch.uint8)

    @abc.abstractmethod
    def post(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> Pending:
        """Starts moving bytes to and from the given peers."""

    @abc.abstractmethod
    def complete(self, pending: Pending) -> None: ...

    def begin(self, digest: int) -> None:
        self._vote(digest, bytes(16))

    def compare_notes(self, digest: int, note: bytes) -> list[bytes]:
        is_alike = self._vote(digest, hashlib.blake2b(note, digest_size=16).digest())
        return [note] if is_alike else self._gather_notes(digest, note)

    def _vote(self, digest: int, note: bytes) -> bool:
        """Whether all ranks have this note. After round k, a rank knows of the 2**k that begin with it."""
        calls_differ = notes_differ = False
        for sends, recvs in self._vote_rounds:
            _VOTE.pack_into(self._votes, 0, digest, note, calls_differ, notes_differ)
            self.complete(self.post(sends, recvs, _COLLECTIVE_TAG))
            their_digest, their_note, other_call, other_note = _VOTE.unpack_from(self._votes, _VOTE.size)
            calls_differ |= other_call or their_digest != digest
            notes_differ |= other_note or their_note != note
        self.group.sent += len(self._vote_rounds) * _VOTE.size
        if calls_differ:
            raise Disagreement
        return not notes_differ

    def handshake(self, digest: int, length: int, note: bytes) -> list[tuple[int, bytes]]:
        """It follows a vote, which has compared the digests."""
        _HANDSHAKE.pack_into(self._handshakes, 0, length, note)
        for sends, recvs in self._rounds:
            self.complete(self.post(sends, recvs, _COLLECTIVE_TAG))
        self.group.sent += len(self.peers) * _HANDSHAKE.size
        rows = list(_HANDSHAKE.iter_unpack(self._handshakes))
        return [(length, note[:length]) for length, note in rows[-self.rank :] + rows[: -self.rank]]

    def _gather_long_notes(self, note: bytes, lengths: Counts) -> list[bytes]:
        ends = starts(lengths[self.rank :] + lengths[: self.rank])
        notes = bytearray(note.ljust(ends[-1]))
        self._relay(torch.frombuffer(notes, dtype=torch.uint8), ends)
        found = [bytes(notes[start:end]) for start, end in itertools.pairwise(ends)]
        return found[-self.rank :] + found[: -self.rank]

    def _relay(self, data: Tensor, ends: list[int]) -> None:
        """An all-gather in the handshake's rounds, so that it connects no further peers.

        The piece of rank + i belongs at `data[ends[i] : ends[i + 1]]`, and this rank's is there already.
        """
        for step, ((target,), (source,)) in enumerate(self._rounds):
            distance = 1 << step
            rows = min(distance, self.size - distance)
            arriving = data[ends[distance] : ends[distance + rows]]
            self.complete(self._start({target: data[: ends[rows]]}, {source: arriving}))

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
        is_broadcast = max(counts) == len(output)
        if not is_broadcast and output.nbytes > _RELAYED_BYTES * self.size:
            pieces = output.split_with_sizes(counts)
            pending = self._start(dict.fromkeys(self.peers, input), {at: pieces[at] for at in self.peers})
            place(pieces[self.rank], input)
            self.complete(pending)
            return
        rotated = output if is_broadcast else torch.empty_like(output)
        place(rotated[: len(input)], input)
        self._relay(rotated, starts(counts[self.rank :] + counts[: self.rank]))
        if not is_broadcast:
            start = sum(counts[: self.rank])
            output[start:], output[:start] = rotated.split_with_sizes([len(output) - start, start])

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
