"""Collectives made of messages, for backends that can only be trusted to move bytes.

Gloo's and MPI's own reductions lack averages, bf16, uneven pieces or large counts, and allocate on every
call. Here each rank is sent its piece directly and reduces it in torch, a cache-sized chunk at a time.
"""

import abc
import struct
from collections.abc import Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

from shardwise.comm.calls import Counts
from shardwise.comm.group import CommGroup
from shardwise.comm.reduction import fold
from shardwise.comm.staging import as_bytes
from shardwise.comm.transports.base import NOTE_BYTES, Disagreement, Transport, place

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
