"""Collectives made of point-to-point messages, and how threads move those.

Gloo's and MPI's own reductions lack averages, bf16, uneven pieces or large counts, and allocate on every
call. Here ranks reduce in torch, a cache-sized chunk at a time.

Notes, broadcasts and small all-gathers are relayed in the log N rounds of Bruck's all-gather, in which a rank
meets only those at a distance of a power of two. In a small group, other pieces go directly to their ranks.
In a large one, every collective but an all-to-all keeps to those 2 log N peers.

[Note: votes that carry data] Every call begins with a vote on its digest, in Bruck's rounds. A small call's
data travels in the same messages, so it takes no further round. Whatever the call, each round has one message
between the same ranks, that message starts with a vote, and its receive has room for the longest. So ranks
that make different calls stay in step, and what they have received goes no further than the ballot table.
"""

import abc
import functools
import hashlib
import itertools
import mmap
import queue
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from shardwise.comm.calls import CallSpec, Counts
from shardwise.comm.staging import as_bytes, copy_if_overlapping
from shardwise.comm.transports import segments
from shardwise.comm.transports.base import (
    NOTE_BYTES,
    Disagreement,
    PreparedCall,
    Transport,
    accumulator,
    combining,
    divide,
    even_counts,
    fold,
    place,
    starts,
    summing,
)
from shardwise.comm.world import CommGroup

Pending = TypeVar("Pending")

_HANDSHAKE = struct.Struct(f"<q{NOTE_BYTES}s")
_VOTE = struct.Struct("<q16s??6x")
"""A call's digest and its note's, and whether some rank is known to have another of each."""
_NO_NOTE = bytes(16)
_COLLECTIVE_TAG = 0  # A user's tag t travels as t + 1.
_SMALL_BYTES = 1 << 15  # Up to here a reduction sends whole tensors, to save a round.
_RELAYED_BYTES = 1 << 15  # Up to here for each rank, an all-gather is relayed. That takes one more copy.
_CARRIED_BYTES = 2 << 20  # Beyond this, a vote of its own is a small part of a call.
_PAIR_WHOLE_BYTES = 1 << 20  # Beyond this, a pair's all-reduce is quicker in halves.
_PAIR_PIECE_BYTES = 1 << 19  # Up to here, copying a piece behind the vote of a pair is quicker than a round.
_CACHED_BYTES = 4 << 20  # On one host, an all-reduce finishes so much of its tensor at a time.
DIRECT_RANKS = 16
"""The largest group that trades pieces directly, which takes one round in place of log N.

That costs a rank at most 8 sockets beyond the 7 that it votes on, and 30 chunks of staging memory.
"""

_Round = tuple[Callable[[], None], int]
"""What trades a round's messages, and where in the ballot table the other rank's vote then lies."""


class _Chunk:
    """Part `index` of `parts` of every rank's piece. It is staged in the order rank, rank + 1, and so on."""

    def __init__(self, counts: Counts, rank: int, index: int, parts: int) -> None:
        # Neighbours whose pieces are equally long are copied together.
        self._runs: list[tuple[int, int, int, slice]] = []
        lengths: list[int] = []
        for start, side in ((sum(counts[:rank]), counts[rank:]), (0, counts[:rank])):
            for count, run in itertools.groupby(side):
                ranks, part = len(list(run)), slice(count * index // parts, count * (index + 1) // parts)
                self._runs.append((start, ranks, count, part))
                lengths += [part.stop - part.start] * ranks
                start += ranks * count
        self.own = self._runs[0][-1]
        """Where it lies in this rank's piece."""
        self.ends = starts(lengths)
        """The part for rank + i is staged at `ends[i] : ends[i + 1]`."""

    def pair_up(self, whole: Tensor, staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same elements in `whole` and in `staged`."""
        at = 0
        for start, ranks, count, part in self._runs:
            if length := part.stop - part.start:
                rows = whole[start : start + ranks * count].view(ranks, count)
                yield rows[:, part], staged[at : at + ranks * length].view(ranks, length)
                at += ranks * length


class MessageTransport(Transport, Generic[Pending]):
    overlaps = True
    chunk_bytes: int
    takes_short_messages = False
    """Whether a receive may be longer than its message. Only then can a vote carry data."""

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
        carried = min(self.chunk_bytes, _CARRIED_BYTES) if self.takes_short_messages else 0
        self._room = _VOTE.size + carried
        """The longest message of a vote."""
        self._ballots = mmap.mmap(-1, 3 * self._room, access=mmap.ACCESS_COPY)
        """The ballot table: what a vote sends and receives. It takes memory only as far as it is used."""
        self._table = torch.frombuffer(self._ballots, dtype=torch.uint8)
        self._pool = torch.empty(0, dtype=torch.uint8)

    @abc.abstractmethod
    def post(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> Pending:
        """Starts moving the bytes of flat tensors, of any type, to and from the given peers."""

    @abc.abstractmethod
    def complete(self, pending: Pending) -> None: ...

    def prepare_round(
        self, target: int, data: Tensor, source: int, inbox: Tensor, tag: int
    ) -> Callable[[], None]:
        """What sends `data` and receives into `inbox`, each time that it is called."""
        sends, recvs = {target: data}, {source: inbox}
        return lambda: self.complete(self.post(sends, recvs, tag))

    def prepare(self, call: CallSpec) -> PreparedCall:
        if call.whole and (counts := self._carried_counts(call, call.whole[0], call.whole[1].numel())):
            return self._carrying_vote(call, call.whole[0], counts)
        if call.whole and call.method == "all_reduce" and self.size == 2:
            dtype, halves = call.whole[0], even_counts(call.whole[1].numel(), 2)
            if _row_bytes(max(halves), dtype) <= self._room:
                return self._vote_with_half(call, dtype, halves)
        return super().prepare(call)

    def begin(self, digest: int) -> None:
        self._vote(digest, _NO_NOTE)

    def compare_notes(self, digest: int, note: bytes) -> list[bytes]:
        is_alike = self._vote(digest, hashlib.blake2b(note, digest_size=16).digest())
        return [note] if is_alike else self._gather_notes(digest, note)

    @functools.cached_property
    def _bare_rounds(self) -> list[_Round]:
        """Those of a vote that carries no data."""
        hops = self._hops([0] * (self.size + 1))
        return [self._round(below, above, _VOTE.size, _VOTE.size) for below, above, _, _ in hops]

    def _vote(self, digest: int, note: bytes) -> bool:
        self.group.sent += len(self._bare_rounds) * _VOTE.size
        return self._tally(self._bare_rounds, digest, note)

    def _tally(self, rounds: list[_Round], digest: int, note: bytes) -> bool:
        """Whether all ranks have this note. After round k, a rank knows of the 2**k that begin with it."""
        calls_differ = notes_differ = False
        for trade, theirs in rounds:
            _VOTE.pack_into(self._ballots, 0, digest, note, calls_differ, notes_differ)
            trade()
            their_digest, their_note, other_call, other_note = _VOTE.unpack_from(self._ballots, theirs)
            calls_differ |= other_call or their_digest != digest
            notes_differ |= other_note or their_note != note
        if calls_differ:
            raise Disagreement
        return not notes_differ

    def _round(self, target: int, source: int, length: int, theirs: int) -> _Round:
        """Sends the first `length` bytes of the ballot table, and receives at offset `theirs`."""
        data, inbox = self._table[:length], self._table[theirs : theirs + self._room]
        return self.prepare_round(target, data, source, inbox, _COLLECTIVE_TAG), theirs

    def _carried_counts(self, call: CallSpec, dtype: torch.dtype, numel: int) -> Counts | None:
        """The elements that each rank's vote carries for `call`, or None if they are too many."""
        if self.size > DIRECT_RANKS:
            return None
        counts: Counts
        if call.method == "all_gather" or (call.method == "reduce_scatter" and self.size == 2):
            counts = call.arguments[0] if call.method == "all_gather" else call.arguments[0][::-1]
            most = _PAIR_PIECE_BYTES if self.size == 2 else _RELAYED_BYTES
            is_worth_it = max(counts) * dtype.itemsize <= most
        else:
            counts = (numel,) * self.size
            is_worth_it = self._sends_whole(numel * dtype.itemsize)
        longest = max(1, self.size // 2) * _row_bytes(max(counts), dtype)
        return counts if is_worth_it and longest <= self._room else None

    def _carrying_vote(self, call: CallSpec, dtype: torch.dtype, counts: Counts) -> PreparedCall:
        """See [Note: votes that carry data]. Row i of the ballot table is a vote and the data of rank + i."""
        rank, table, group, digest = self.rank, self._table, self.group, call.digest
        ends = starts([_row_bytes(count, dtype) for count in counts[rank:] + counts[:rank]])
        hops = self._hops(ends)
        rounds = [self._round(below, above, near.stop, far.start) for below, above, near, far in hops]
        sent = sum(near.stop for _, _, near, _ in hops)
        rows = [table[ends[(each - rank) % self.size] + _VOTE.size :] for each in range(self.size)]
        parts = [row[: count * dtype.itemsize].view(dtype) for row, count in zip(rows, counts, strict=True)]
        staged = [parts[rank]]  # Where the input goes, piece by piece.
        if call.method == "reduce_scatter" and self.size == 2:
            parts[rank] = table[2 * self._room :][: parts[1 - rank].nbytes].view(dtype)
            staged.insert(rank, parts[rank])
        elif call.method == "reduce_scatter":
            parts = [part.split_with_sizes(call.arguments[0])[rank] for part in parts]
        offsets = starts([each.nbytes for each in staged])
        copies = [(each.data_ptr(), at, each.nbytes) for each, at in zip(staged, offsets, strict=False)]
        combine = combining(call, parts)

        def step(output: Tensor, input: Tensor) -> None:
            address = input.data_ptr()
            for target, offset, size in copies:
                segments.copy(target, address + offset, size)
            group.sent += sent
            self._tally(rounds, digest, _NO_NOTE)
            combine(out=output)

        return step

    def _vote_with_half(self, call: CallSpec, dtype: torch.dtype, halves: Counts) -> PreparedCall:
        """A pair's all-reduce, whose vote carries the half that the other rank reduces."""
        rank, peer, size = self.rank, 1 - self.rank, halves[1 - self.rank] * dtype.itemsize
        rounds, outbox = [self._round(peer, peer, _VOTE.size + size, self._room)], self._table[_VOTE.size :]
        inbox = outbox[self._room :][: halves[rank] * dtype.itemsize].view(dtype)

        def step(output: Tensor, input: Tensor) -> None:
            results = output.split_with_sizes(halves)
            pieces = copy_if_overlapping(output, input, 0).split_with_sizes(halves)
            segments.copy(outbox.data_ptr(), pieces[peer].data_ptr(), size)
            self.group.sent += _VOTE.size + size
            self._tally(rounds, call.digest, _NO_NOTE)
            fold(results[rank], (inbox, pieces[1]) if rank else (pieces[0], inbox), call.arguments[-1])
            self.complete(self._start({peer: results[rank]}, {peer: results[peer]}))

        return step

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
        for below, above, near, far in self._hops(ends):
            self.complete(self._start({below: data[near]}, {above: data[far]}))

    def _hops(self, ends: list[int]) -> list[tuple[int, int, slice, slice]]:
        """For each round: rank - distance, rank + distance, and the pieces shared with each of the two."""
        hops = []
        for distance in self._distances():
            rows = min(distance, self.size - distance)
            below, above = (self.rank - distance) % self.size, (self.rank + distance) % self.size
            hops.append((below, above, slice(ends[rows]), slice(ends[distance], ends[distance + rows])))
        return hops

    def _branches(self, ends: list[int], root: int) -> tuple[dict[int, slice], dict[int, slice]]:
        """This rank's parent, if any, and children in a binomial tree, with the pieces that each shares."""
        children: dict[int, slice] = {}
        offset = (self.rank - root) % self.size
        rest = self.size - offset
        for distance in self._distances():
            if offset & distance:
                return {(self.rank - distance) % self.size: slice(ends[min(distance, rest)])}, children
            if distance < rest:
                subtree = slice(ends[distance], ends[min(2 * distance, rest)])
                children[(self.rank + distance) % self.size] = subtree
        return {}, children

    def _distances(self) -> list[int]:
        return [1 << step for step in range((self.size - 1).bit_length())]

    def _chunks(self, counts: Counts, dtype: torch.dtype) -> Iterator[_Chunk]:
        """Each takes from all the pieces, so that all ranks have work in every round."""
        parts = -(-sum(counts) * dtype.itemsize // self.chunk_bytes)
        return (_Chunk(counts, self.rank, index, parts) for index in range(parts))

    @functools.cached_property
    def _is_on_one_host(self) -> bool:
        return len(self.group.by_host()) == 1

    def _sends_whole(self, size: int) -> bool:
        """Whether each rank reduces all of a tensor of `size` bytes. Between two, that sends no more."""
        most = min(self._room, _PAIR_WHOLE_BYTES) if self.size == 2 else 0
        return self.size <= DIRECT_RANKS and size * len(self.peers) <= max(most, _SMALL_BYTES)

    def all_reduce(self, output: Tensor, input: Tensor, op: str) -> None:
        if self._sends_whole(input.nbytes):
            self._reduce_at_once(output, [input] * self.size, op)
        elif self.size > DIRECT_RANKS:
            super().all_reduce(output, input, op)
        elif self._is_on_one_host and input.nbytes >= 2 * _CACHED_BYTES:
            # Passes over memory take the time here. On a network, it pays more to keep the link busy.
            step = _CACHED_BYTES // input.element_size()
            for at in range(0, input.numel(), step):
                self._all_reduce_at_once(output[at : at + step], input[at : at + step], op)
        elif input.nbytes <= self.size * self.chunk_bytes:
            self._all_reduce_at_once(output, input, op)
        else:
            super().all_reduce(output, input, op)

    def _all_reduce_at_once(self, output: Tensor, input: Tensor, op: str) -> None:
        counts = even_counts(input.numel(), self.size)
        pieces = output.split_with_sizes(counts)
        mine = pieces[self.rank]
        self._reduce_at_once(mine, pieces if output is input else input.split_with_sizes(counts), op)
        self.complete(self._start(dict.fromkeys(self.peers, mine), {at: pieces[at] for at in self.peers}))

    def _reduce_at_once(self, output: Tensor, pieces: Sequence[Tensor], op: str) -> None:
        """`_reduce_directly` for short pieces, where slicing would take a tenth of the time."""
        numel, others = output.numel(), len(self.peers)
        boxes = self._staging(others * numel, output.dtype).split_with_sizes([numel] * others)
        inbox = dict(zip(self.peers, boxes, strict=True))
        self.complete(self._start({peer: pieces[peer] for peer in self.peers}, inbox))
        fold(output, [inbox.get(rank, pieces[self.rank]) for rank in range(self.size)], op)

    def reduce_scatter(self, output: Tensor, input: Tensor, counts: Counts, op: str) -> None:
        reduce = self._reduce_relayed if self.size > DIRECT_RANKS else self._reduce_directly
        reduce(output, input, counts, op)

    def _reduce_relayed(self, output: Tensor, input: Tensor, counts: Counts, op: str) -> None:
        """The all-gather's rounds in reverse. Each adds what arrives to the partial results that stay."""
        dtype = input.dtype if op in ("min", "max") else accumulator(input.dtype)
        for chunk in self._chunks(counts, dtype):
            totals, inbox = self._staging(2 * chunk.ends[-1], dtype).view(2, chunk.ends[-1])
            for part, staged in chunk.pair_up(input, totals):
                staged.copy_(part)
            for below, above, near, far in reversed(self._hops(chunk.ends)):
                kept, arriving = totals[near], inbox[near]
                self.complete(self._start({above: totals[far]}, {below: arriving}))
                fold(kept, [kept, arriving], summing(op))
            total = totals[: chunk.ends[1]]
            output[chunk.own] = divide(total, self.size) if op == "avg" else total

    def _reduce_directly(self, output: Tensor, input: Tensor, counts: Counts, op: str) -> None:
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
            if at + step < max(counts):
                following = start(at + step)
            self.complete(pending)
            mine = pieces[self.rank][at : at + step]
            fold(output[at : at + step], [inbox.get(rank, mine) for rank in range(self.size)], op)

    def all_gather(self, output: Tensor, input: Tensor, counts: Counts) -> None:
        if max(counts) == len(output):  # A broadcast, whose one piece needs no staging.
            place(output[: len(input)], input)
            self._relay(output, starts(counts[self.rank :] + counts[: self.rank]))
        elif self.size <= DIRECT_RANKS and output.nbytes > _RELAYED_BYTES * self.size:
            pieces = output.split_with_sizes(counts)
            pending = self._start(dict.fromkeys(self.peers, input), {at: pieces[at] for at in self.peers})
            place(pieces[self.rank], input)
            self.complete(pending)
        elif output.nbytes <= self.chunk_bytes:  # Dividing it would take longer than a small message does.
            rotated, start = torch.empty_like(output), sum(counts[: self.rank])
            place(rotated[: len(input)], input)
            self._relay(rotated, starts(counts[self.rank :] + counts[: self.rank]))
            output[start:], output[:start] = rotated.split_with_sizes([len(output) - start, start])
        else:
            for chunk in self._chunks(counts, input.dtype):
                data = self._staging(chunk.ends[-1], input.dtype)
                data[: chunk.ends[1]] = input[chunk.own]
                self._relay(data, chunk.ends)
                for part, staged in chunk.pair_up(output, data):
                    part.copy_(staged)

    def gather(self, output: Tensor, input: Tensor, counts: Counts, root: int) -> None:
        if self.size <= DIRECT_RANKS:
            super().gather(output, input, counts, root)
            return
        for chunk in self._chunks(counts, input.dtype):
            data = self._staging(chunk.ends[-1], input.dtype)
            data[: chunk.ends[1]] = input[chunk.own]
            parent, children = self._branches(chunk.ends, root)
            self.complete(self._start({}, _select(data, children)))
            self.complete(self._start(_select(data, parent), {}))
            for part, staged in chunk.pair_up(output, data) if self.rank == root else ():
                part.copy_(staged)

    def scatter(self, output: Tensor, input: Tensor, counts: Counts, root: int) -> None:
        if self.size <= DIRECT_RANKS:
            super().scatter(output, input, counts, root)
            return
        for chunk in self._chunks(counts, output.dtype):
            data = self._staging(chunk.ends[-1], output.dtype)
            for part, staged in chunk.pair_up(input, data) if self.rank == root else ():
                staged.copy_(part)
            parent, children = self._branches(chunk.ends, root)
            self.complete(self._start({}, _select(data, parent)))
            self.complete(self._start(_select(data, children), {}))
            output[chunk.own] = data[: chunk.ends[1]]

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
        return self.post(_not_empty(sends), _not_empty(recvs), tag)

    def _inboxes(self, count: int, numel: int, dtype: torch.dtype) -> list[dict[int, Tensor]]:
        """`count` sets of staging buffers, one for each peer."""
        boxes = self._staging(count * len(self.peers) * numel, dtype).view(count, len(self.peers), numel)
        return [dict(zip(self.peers, row.unbind(), strict=True)) for row in boxes.unbind()]

    def _staging(self, numel: int, dtype: torch.dtype) -> Tensor:
        """The start of a pool that outlives the call."""
        size = numel * dtype.itemsize
        if len(self._pool) < size:
            with torch.inference_mode(False):
                self._pool = self._pool.new_empty(size)
        return self._pool[:size].view(dtype)


def _row_bytes(count: int, dtype: torch.dtype) -> int:
    """A vote and `count` elements, padded so that the next row is aligned for any type."""
    return _VOTE.size * (1 + -(-count * dtype.itemsize // _VOTE.size))


def _select(data: Tensor, spans: Mapping[int, slice]) -> dict[int, Tensor]:
    return {peer: data[span] for peer, span in spans.items()}


def _not_empty(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    return {peer: tensor for peer, tensor in tensors.items() if tensor.numel()}


# --- Threads of one process ---


_PendingRecvs = tuple[Mapping[int, Tensor], int]


class ThreadTransport(MessageTransport[_PendingRecvs]):
    overlaps = False
    chunk_bytes = 1 << 20
    takes_short_messages = True

    def __init__(self, group: CommGroup) -> None:
        super().__init__(group)
        assert group.world.job.shared is not None
        self._queues: dict[tuple[int, int, int], queue.SimpleQueue[Tensor]]
        self._queues = group.world.job.shared.setdefault(group.name, {})

    def post(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor], tag: int) -> _PendingRecvs:
        for peer, data in sends.items():
            self._queue(self.rank, peer, tag).put(as_bytes(data).clone())
        return recvs, tag

    def complete(self, pending: _PendingRecvs) -> None:
        recvs, tag = pending
        for peer, data in recvs.items():
            message = self._take(peer, tag)
            as_bytes(data)[: len(message)] = message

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
