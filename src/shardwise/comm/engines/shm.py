"""Collectives between processes on one host, through shared memory.

There are three routes. A small tensor is copied whole to the board, and needs one barrier. Tensors from
`alloc` are read where they lie. Others pass through the board in chunks that stay in the cache.
"""

import struct
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from shardwise.comm.calls import Call, Counts
from shardwise.comm.engines import segments
from shardwise.comm.engines.base import Engine, Step, even_counts, place, starts
from shardwise.comm.engines.board import SLOT_BYTES, Board
from shardwise.comm.engines.rings import Ring
from shardwise.comm.group import Group
from shardwise.comm.reduction import fold

_SMALL_BYTES = 64 << 10
_FOLD_BYTES = 1 << 20
_WHEREABOUTS = struct.Struct("<5q")


class ShmEngine(Engine):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        sizes = [Board.bytes_needed(self.size), Ring.bytes_needed(self.size)]
        segment = segments.create(sum(sizes)) if self.rank == 0 else None
        key = group.introduce("segment", segment and segment.key)[0]
        board, rings = (segment.data if segment else segments.attach(segments.Key(*key))).split(sizes)
        self._board = Board(group, board)
        self._outgoing = {peer: Ring(group, rings, self.rank, peer) for peer in self.peers}
        self._incoming = {peer: Ring(group, rings, peer, self.rank) for peer in self.peers}
        # Other ranks' segments, and tensors in them. Both are forgotten when a rank frees one.
        self._attach = lru_cache(maxsize=None)(segments.attach)
        self._view = lru_cache(maxsize=1024)(self._map_view)
        self._freed = 0

    def prepare(self, call: Call) -> Step:
        if call.whole and call.whole[1].numel() * call.whole[0].itemsize <= _SMALL_BYTES:
            small = self._small_gather if call.method == "all_gather" else self._small_reduction
            return small(call, call.whole[0], call.whole[1].numel())
        return super().prepare(call)

    def begin(self, digest: int) -> None:
        self._board.digest = digest  # Every collective arrives at least once, which checks it.

    def greet(self, digest: int, length: int, note: bytes) -> list[tuple[int, bytes]]:
        self._board.digest = digest
        return self._board.trade(length, note)

    def barrier(self, output: Tensor, input: Tensor) -> None:
        self._board.arrive()

    def all_reduce(self, output: Tensor, input: Tensor, op: str) -> None:
        counts = even_counts(input.numel(), self.size)
        start, stop = starts(counts)[self.rank : self.rank + 2]
        if theirs := self._borrow(input):
            self._reduce_borrowed(output[start:stop], theirs, start, op, give_back=True)
            self.group.sent += input.nbytes + (self.size - 2) * output[start:stop].nbytes
        else:
            self._reduce_staged(output[start:stop], input, counts, op)
            self._gather_staged(output, output[start:stop], counts)

    def reduce_scatter(self, output: Tensor, input: Tensor, counts: Counts, op: str) -> None:
        if theirs := self._borrow(input):
            self._reduce_borrowed(output, theirs, sum(counts[: self.rank]), op, give_back=False)
            self.group.sent += input.nbytes - output.nbytes
        else:
            self._reduce_staged(output, input, counts, op)

    def all_gather(self, output: Tensor, input: Tensor, counts: Counts) -> None:
        if output.nbytes > _SMALL_BYTES and (theirs := self._borrow(input, counts)):
            for piece, source in zip(output.split_with_sizes(counts), theirs, strict=True):
                place(piece, source)
            self._board.arrive()
            self.group.sent += input.nbytes * len(self.peers)
        else:
            self._gather_staged(output, input, counts)

    def all_to_all(self, output: Tensor, input: Tensor, received: Counts, sent: Counts, longest: int) -> None:
        arriving, leaving = output.split_with_sizes(received), input.split_with_sizes(sent)
        step = self._lane_length(input)
        for at in range(0, max(longest, 1), step):
            for piece, part in zip(arriving, self._deal(leaving, at, step), strict=True):
                window = piece[at : at + step]
                place(window, part[: window.numel()])

    def send(self, data: Tensor, peer: int, tag: int) -> None:
        self._outgoing[peer].send(data, tag)

    def recv(self, data: Tensor, peer: int, tag: int) -> None:
        self._incoming[peer].recv(data, tag)

    def alloc(self, numel: int, dtype: torch.dtype) -> Tensor:
        size = numel * dtype.itemsize
        return segments.create(size, dense=True).data[:size].view(dtype)

    def share(self, digest: int, size: int) -> Tensor:
        segment = segments.create(size, dense=True) if self.rank == 0 else None
        note = self.meet(digest, _WHEREABOUTS.pack(*segment.key, 0) if segment else b"")[0]
        data = segment.data if segment else segments.attach(segments.Key(*_WHEREABOUTS.unpack(note)[:4]))
        self._board.arrive()
        return data[:size]

    def close(self) -> None:
        del self._board, self._outgoing, self._incoming, self._attach, self._view

    def _small_reduction(self, call: Call, dtype: torch.dtype, numel: int) -> Step:
        *pieces, op = call.arguments
        counts, size = pieces[0] if pieces else None, numel * dtype.itemsize

        def reduction(slots: list[Tensor]) -> Callable[..., object]:
            parts = [slot[:numel].split(counts)[self.rank] if counts else slot[:numel] for slot in slots]
            is_plain = self.size == 2 and op == "sum"
            return partial(torch.add, *parts) if is_plain else partial(fold, parts=parts, op=op)

        sent = size - counts[self.rank] * dtype.itemsize if counts else size * len(self.peers)
        return self._small_step(call, dtype, reduction, size, sent)

    def _small_gather(self, call: Call, dtype: torch.dtype, numel: int) -> Step:
        (counts,) = call.arguments

        def joining(slots: list[Tensor]) -> Callable[..., object]:
            return partial(torch.cat, [slot[:count] for slot, count in zip(slots, counts, strict=True)])

        size = counts[self.rank] * dtype.itemsize
        return self._small_step(call, dtype, joining, size, size * len(self.peers))

    def _small_step(
        self,
        call: Call,
        dtype: torch.dtype,
        combining: Callable[[list[Tensor]], Callable[..., object]],
        size: int,
        sent: int,
    ) -> Step:
        """Posts `size` bytes of input, and calls what `combining` made of the ranks' slots with `out=`.

        Slicing and dispatch cost more here than the data does, so all that can be is settled beforehand.
        """
        board, group, digest = self._board, self.group, call.digest
        both = [board.slots(side, dtype) for side in (0, 1)]
        sides = [(slots[self.rank].data_ptr(), combining(slots)) for slots in both]

        def step(output: Tensor, input: Tensor) -> None:
            slot, combine = sides[board.side]
            segments.copy(slot, input.data_ptr(), size)
            board.digest = digest
            board.arrive()
            combine(out=output)
            group.sent += sent

        return step

    def _reduce_staged(self, output: Tensor, input: Tensor, counts: Counts, op: str) -> None:
        pieces, step = input.split_with_sizes(counts), self._lane_length(input)
        for at in range(0, max(*counts, 1), step):
            window = output[at : at + step]
            fold(window, [part[: window.numel()] for part in self._deal(pieces, at, step)], op)

    def _lane_length(self, like: Tensor) -> int:
        """A slot is divided into a lane for each rank."""
        return SLOT_BYTES // self.size // 64 * 64 // like.element_size()

    def _deal(self, pieces: tuple[Tensor, ...], at: int, step: int) -> list[Tensor]:
        """Passes a chunk of piece `i` to rank `i`. Returns the lanes in which this rank's chunks lie."""
        slots = self._board.slots(self._board.side, pieces[0].dtype)
        for peer in self.peers:
            chunk = pieces[peer][at : at + step]
            slots[self.rank][peer * step : peer * step + chunk.numel()].copy_(chunk)
            self.group.sent += chunk.nbytes
        self._board.arrive()
        lanes = [slot[self.rank * step :] for slot in slots]
        lanes[self.rank] = pieces[self.rank][at:]
        return lanes

    def _gather_staged(self, output: Tensor, input: Tensor, counts: Counts) -> None:
        pieces, step = output.split_with_sizes(counts), SLOT_BYTES // 2 // input.element_size()
        for at in range(0, max(*counts, 1), step):
            slots, chunk = self._board.slots(self._board.side, input.dtype), input[at : at + step]
            slots[self.rank][: chunk.numel()].copy_(chunk)
            self._board.arrive()
            place(pieces[self.rank][at : at + step], chunk)
            for peer in self.peers:
                window = pieces[peer][at : at + step]
                window.copy_(slots[peer][: window.numel()])
        self.group.sent += input.nbytes * len(self.peers)

    def _reduce_borrowed(
        self, output: Tensor, inputs: list[Tensor], start: int, op: str, give_back: bool
    ) -> None:
        # A plain sum of two is one pass as it is. Anything more goes by chunks, to read memory once.
        one_pass, numel = self.size == 2 and op != "avg" and not give_back, output.numel()
        step = max(1, numel if one_pass else _FOLD_BYTES // output.element_size())
        for at in range(0, numel, step):
            window = output[at : at + step]
            parts = [input[start + at : start + min(at + step, numel)] for input in inputs]
            fold(window, parts, op)
            for peer in self.peers if give_back else ():
                parts[peer].copy_(window)
        self._board.arrive()  # No rank may change its input while another reads it.

    def _borrow(self, tensor: Tensor, counts: Counts | None = None) -> list[Tensor] | None:
        """Every rank's `tensor`, if all of them lie in shared memory."""
        found = segments.locate(tensor)
        notes = self._board.trade(segments.freed(), _WHEREABOUTS.pack(*found[0], found[1]) if found else b"")
        if (freed := sum(count for count, _ in notes)) != self._freed:
            self._freed = freed
            self._attach.cache_clear()
            self._view.cache_clear()
        lengths = counts or (tensor.numel(),) * self.size
        if not all(note or not length for (_, note), length in zip(notes, lengths, strict=True)):
            return None
        return [
            tensor if rank == self.rank else self._view(note, length, tensor.dtype)
            for rank, ((_, note), length) in enumerate(zip(notes, lengths, strict=True))
        ]

    def _map_view(self, whereabouts: bytes, numel: int, dtype: torch.dtype) -> Tensor:
        if not numel:
            return torch.empty(0, dtype=dtype)
        *key, offset = _WHEREABOUTS.unpack(whereabouts)
        with torch.inference_mode(False):
            return self._attach(segments.Key(*key))[offset : offset + numel * dtype.itemsize].view(dtype)
