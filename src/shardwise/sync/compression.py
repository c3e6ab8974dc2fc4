"""Gradient compression with error feedback: bf16, int8, PowerSGD and top-k."""

import abc
import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.comm.async_work import Handle
from shardwise.comm.communicator import Communicator
from shardwise.comm.transports.base import fold
from shardwise.layout import ShardSpec
from shardwise.sync.policies import Compress

# --- The interface of a codec ---

Stages = Iterator[None]
"""Work that pauses after starting each round of collectives, so that the caller may compute meanwhile."""


class Term(NamedTuple):
    """One rank's term of a sum. Both tensors are contiguous."""

    name: str
    value: Tensor
    """In fp32. A codec leaves in it what it did not send."""
    total: Tensor
    """Gets the sum of what the ranks sent."""


@dataclass(frozen=True)
class Route:
    """The ranks over which tensors are summed."""

    comm: Communicator
    scatters: bool = False
    """Whether each rank needs only its own shard of a sum."""
    background: bool = False
    """Whether collectives run in the background."""

    @property
    def ranks(self) -> int:
        return self.comm.world_size

    def cost(self, nbytes: int, *, scatters: bool) -> int:
        """The bytes that a rank sends for a reduce-scatter of this size, or else an all-reduce."""
        return nbytes * (1 if scatters else 2) * (self.ranks - 1) // self.ranks

    def all_reduce(self, tensors: Sequence[Tensor]) -> Stages:
        """Sums tensors of one dtype in place, as one message."""
        alone = len(tensors) == 1
        message = tensors[0] if alone else torch.cat([tensor.reshape(-1) for tensor in tensors])
        yield from pause(self.comm.all_reduce(message, async_op=self.background))
        if not alone:
            for tensor, piece in zip(tensors, message.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(piece.view(tensor.shape))


class Codec(abc.ABC):
    """The result for a tensor never depends on the others that travel with it, and so not on the link."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.memory: dict[str, Tensor] = {}
        """By tensor, what one sum learns for the next. It is equal on all ranks."""

    @abc.abstractmethod
    def cost(self, shape: torch.Size) -> int | None:
        """The bytes that a rank sends for a tensor, or None if the method does not suit it."""

    @abc.abstractmethod
    def sum(self, terms: Sequence[Term]) -> Stages:
        """Every rank gets the same bits. A term that is not finite makes the sum so."""


def pause(handle: Handle | None) -> Stages:
    yield
    if handle:
        handle.wait()


def interleave(works: Sequence[Stages]) -> Stages:
    """Runs several works side by side, a stage of each at a time."""
    while works := [work for work in works if next(work, "ended") is None]:
        yield


def finish(work: Stages) -> None:
    for _ in work:
        pass


# --- bf16 and int8 ---


class Rounding(Codec):
    """Sums in fewer bits: bf16, or int8 with a scale for each block.

    Rounded numbers cannot be added on their way. So each rank is sent its piece of every term, adds them in
    fp32, and rounds the sum once more to send it back. That keeps the saving the same on any number of ranks.
    The second rounding's error joins the residual of the rank that made it (Tang et al., 2019).

    It works on a table with a row for each rank, in which each tensor has whole blocks of columns.
    """

    block: int
    block_bytes: int

    @abc.abstractmethod
    def encode(self, table: Tensor) -> Tensor:
        """A row of bytes for each row of numbers."""

    @abc.abstractmethod
    def decode(self, message: Tensor) -> Tensor: ...

    def cost(self, shape: torch.Size) -> int:
        nbytes = self._width(shape) // self.block * self.block_bytes * self.route.ranks
        return self.route.cost(nbytes, scatters=self.route.scatters)

    def sum(self, terms: Sequence[Term]) -> Stages:
        comm, background = self.route.comm, self.route.background
        values, totals = [term.value for term in terms], [term.total for term in terms]
        table = values[0].new_zeros(comm.world_size, sum(self._width(value.shape) for value in values))
        for piece, cells in self._places(values, table):
            cells.copy_(piece)
        sent = self.encode(table)
        received = torch.empty_like(sent)
        handle = comm.all_to_all(received, sent, async_op=background)
        table -= self.decode(sent)
        yield from pause(handle)

        sums = self.decode(received)
        fold(own := sums[comm.rank], sums.unbind(), "sum")
        if not self.route.scatters:
            yield from pause(comm.all_gather(received, self.encode(own[None]), async_op=background))
            sums = self.decode(received)
            table[comm.rank] += own - sums[comm.rank]
        for piece, cells in (*self._places(values, table), *self._places(totals, sums)):
            piece.copy_(cells)

    def _dim(self, shape: torch.Size) -> int | None:
        """The dimension whose shards the ranks add up. None if each takes a run of the flat elements."""
        return ShardSpec.for_parameter(shape, self.route.ranks).dim if self.route.scatters else None

    def _width(self, shape: torch.Size) -> int:
        """How many of a tensor's elements the first rank adds up, rounded up to whole blocks."""
        length = shape.numel() if (dim := self._dim(shape)) is None else shape[dim]
        span = -(-length // self.route.ranks) * (shape.numel() // length)
        return -(-span // self.block) * self.block

    def _places(self, tensors: Sequence[Tensor], table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pieces of the tensors, each with its cells in the table. The last ranks may have fewer."""
        widths = [self._width(tensor.shape) for tensor in tensors]
        for tensor, columns in zip(tensors, table.split(widths, dim=1), strict=True):
            items = tensor.view(-1) if (dim := self._dim(tensor.shape)) is None else tensor.movedim(dim, 0)
            each = -(-len(items) // self.route.ranks)
            ranks, rest = divmod(len(items), each)
            full = items[: ranks * each].unflatten(0, (ranks, each))
            yield full, columns[:ranks, : full[0].numel()].view(full.shape)
            if rest:
                last = items[ranks * each :]
                yield last, columns[ranks, : last.numel()].view(last.shape)


class Bfloat16(Rounding):
    block, block_bytes = 1, 2

    def encode(self, table: Tensor) -> Tensor:
        return table.bfloat16().view(torch.uint8)

    def decode(self, message: Tensor) -> Tensor:
        return message.view(torch.bfloat16).float()


class Int8(Rounding):
    """Each block is scaled so that its largest magnitude is 127."""

    block, block_bytes = 128, 128 + 4

    def encode(self, table: Tensor) -> Tensor:
        blocks = table.unflatten(1, (-1, self.block))
        scales = (blocks.abs().amax(2, keepdim=True) / 127).clamp_(min=torch.finfo(table.dtype).tiny)
        codes = (blocks / scales).round_().to(torch.int8)
        return torch.cat([codes.view(torch.uint8), scales.view(torch.uint8)], dim=2).flatten(1)

    def decode(self, message: Tensor) -> Tensor:
        codes, scales = message.unflatten(1, (-1, self.block_bytes)).split(self.block, dim=2)
        blocks: Tensor = codes.view(torch.int8).float().mul_(scales.view(torch.float32))
        return blocks.flatten(1)


# --- PowerSGD ---


class PowerSGD(Codec):
    """Sums a low-rank approximation of each matrix (Vogels et al., 2019).

    A matrix is approximated as `left.T @ right`, where each factor has `rank` rows. One step of power
    iteration suffices, since it starts from the last step's answer. The factors travel in int8: that buys
    four times the rank for the same bytes, and rank is what convergence depends on.
    """

    def __init__(self, route: Route, rank: int) -> None:
        super().__init__(route)
        self._rank = rank
        self._int8 = Int8(dataclasses.replace(route, scatters=False))

    def cost(self, shape: torch.Size) -> int | None:
        sides = shape[0], shape[1:].numel()
        if self._rank >= min(sides):
            return None
        return sum(self._int8.cost(torch.Size((self._rank, side))) for side in sides)

    def sum(self, terms: Sequence[Term]) -> Stages:
        matrices = [term.value.flatten(1) for term in terms]
        guesses = [self._guess(term.name, matrix) for term, matrix in zip(terms, matrices, strict=True)]
        lefts = [_factor(_times(guess, matrix.T)) for guess, matrix in zip(guesses, matrices, strict=True)]
        yield from self._int8.sum(lefts)

        bases = [_orthonormal(left.total) for left in lefts]
        projections = [_times(basis, matrix) for basis, matrix in zip(bases, matrices, strict=True)]
        rights = [_factor(right.clone()) for right in projections]
        yield from self._int8.sum(rights)

        for term, guess, basis, own, right in zip(terms, guesses, bases, projections, rights, strict=True):
            term.value.flatten(1).addmm_(basis.T, own - right.value, alpha=-1)
            term.total.flatten(1).copy_(_times(basis.T, right.total))
            # A gradient of zeros or NaN says nothing of where to look next.
            learnt = right.total.isfinite().all() & right.total.any()
            self.memory[term.name] = torch.where(learnt, _orthonormal(right.total), guess)

    def _guess(self, name: str, matrix: Tensor) -> Tensor:
        shape = self._rank, matrix.shape[1]
        if name in self.memory and self.memory[name].shape == shape:
            return self.memory[name]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.randn(shape, generator=generator, dtype=matrix.dtype, device="cpu").to(matrix.device)


def _times(first: Tensor, second: Tensor) -> Tensor:
    """With `out`, so that a script's autocast around its backward pass leaves it alone."""
    return torch.mm(first, second, out=first.new_empty(len(first), second.shape[1]))


def _factor(value: Tensor) -> Term:
    return Term("", value, torch.empty_like(value))


def _orthonormal(rows: Tensor) -> Tensor:
    """Householder's method gives a basis even for rows that are zero or dependent."""
    basis: Tensor = torch.linalg.qr(rows.T).Q.T.contiguous()
    return basis


# --- Top-k ---

# Biases and norms cost little to send whole, and suffer most from waiting.
_SIZES = range(1024, 2**31)


class TopK(Codec):
    """Sums only the largest elements of each rank's term (Stich et al., 2018).

    They travel in bf16, whose rounding error is fed back with the rest. Their places travel as 32-bit
    indices, or as a bit for every element if that is shorter.
    """

    def __init__(self, route: Route, ratio: float) -> None:
        super().__init__(route)
        self._ratio = ratio
        self._as_bits = ratio > 1 / 32

    def cost(self, shape: torch.Size) -> int | None:
        if shape.numel() not in _SIZES or self._ratio == 1:
            return None
        return sum(self._sizes(shape.numel())) * (self.route.ranks - 1)

    def sum(self, terms: Sequence[Term]) -> Stages:
        sizes = [self._sizes(term.value.numel()) for term in terms]
        sent = torch.cat([part for term in terms for part in self._take(term.value.view(-1))])
        received = sent.new_empty(self.route.ranks, len(sent))
        yield from pause(self.route.comm.all_gather(received, sent[None], async_op=self.route.background))

        for term, parts, by_rank in zip(terms, sizes, received.split([*map(sum, sizes)], 1), strict=True):
            total = torch.zeros_like(term.value).view(-1)
            for message in by_rank:  # One rank at a time, so that a GPU adds in a fixed order too.
                places, values = (part.clone() for part in message.split(parts))  # A copy is aligned.
                indices = _unpack(places) if self._as_bits else places.view(torch.int32)
                total.index_add_(0, indices, values.view(torch.bfloat16).float())
            term.total.view(-1).copy_(total)

    def _take(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """The places and values of the largest elements, as bytes. NaN counts as the largest."""
        indices = flat.abs().topk(self._count(len(flat)), sorted=False).indices
        if self._as_bits:
            chosen = flat.new_zeros(-(-len(flat) // 8) * 8, dtype=torch.uint8).index_fill_(0, indices, 1)
            places = (chosen.view(-1, 8) << _shifts(flat)).sum(1, dtype=torch.uint8)
            indices = chosen.nonzero().view(-1)
        else:
            places = indices.int().view(torch.uint8)
        values = flat[indices].bfloat16()
        flat.index_add_(0, indices, values.float(), alpha=-1)
        return places, values.view(torch.uint8)

    def _count(self, numel: int) -> int:
        return math.ceil(self._ratio * numel)

    def _sizes(self, numel: int) -> list[int]:
        """The bytes of the places and of the values."""
        return [-(-numel // 8) if self._as_bits else 4 * self._count(numel), 2 * self._count(numel)]


def _unpack(bits: Tensor) -> Tensor:
    return (bits[:, None] >> _shifts(bits) & 1).view(-1).nonzero().view(-1)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


# --- Error feedback ---


class Reducer:
    """Sums named tensors over the slow axis, with error feedback if it compresses them."""

    def __init__(self, route: Route, compress: Compress | None, alone_bytes: int) -> None:
        """A tensor of `alone_bytes` is worth a message of its own, which saves copying it."""
        self.route = route
        self.codec = _codec(route, compress) if compress else None
        self.residuals: dict[str, Tensor] = {}
        """What this rank has yet to send. Only their sum over the ranks has a meaning."""
        self._alone_bytes = alone_bytes

    def cost(self, shape: torch.Size, dtype: torch.dtype) -> int:
        """The bytes that a rank sends for one tensor."""
        compressed = self._compressed_cost(shape, dtype)
        if compressed is not None:
            return compressed
        return self.route.cost(
            shape.numel() * dtype.itemsize, scatters=self.route.scatters and not self.codec
        )

    def exact_cost(self, shape: torch.Size, dtype: torch.dtype) -> int:
        return self.route.cost(shape.numel() * dtype.itemsize, scatters=self.route.scatters)

    def compresses(self, shape: torch.Size, dtype: torch.dtype) -> bool:
        """A tensor that compression would not shrink travels as it is."""
        return self._compressed_cost(shape, dtype) is not None

    def sum(self, tensors: Mapping[str, Tensor]) -> Stages:
        """Sums in place. If the route scatters, only this rank's shard of a compressed sum is valid."""
        terms, messages = [], []
        small: dict[torch.dtype, list[Tensor]] = {}
        for name, tensor in tensors.items():
            residual = self.residuals.pop(name, None)
            if self.compresses(tensor.shape, tensor.dtype):
                if residual is None:
                    residual = tensor.new_zeros(tensor.shape, dtype=torch.float32)
                terms.append(Term(name, residual.add_(tensor), tensor.contiguous()))
                continue
            if residual is not None:  # From a checkpoint of another layout.
                tensor.add_(residual)
            if tensor.nbytes >= self._alone_bytes:
                messages.append([tensor])
            else:
                small.setdefault(tensor.dtype, []).append(tensor)

        works = [self.route.all_reduce(message) for message in (*messages, *small.values())]
        if self.codec and terms:
            works.append(self.codec.sum(terms))
        yield from interleave(works)

        for name, left_out, total in terms:
            if total is not tensors[name]:
                tensors[name].copy_(total)
            # The sum shows an overflow, so that its step can be skipped. Later steps must not inherit it.
            left_out.nan_to_num_(0, 0, 0)
            earlier = self.residuals.get(name)  # A shared weight may be in flight twice.
            self.residuals[name] = left_out if earlier is None else earlier.add_(left_out)

    def _compressed_cost(self, shape: torch.Size, dtype: torch.dtype) -> int | None:
        if self.codec is None or not (dtype.is_floating_point and shape and shape.numel()):
            return None
        cost = self.codec.cost(shape)
        return cost if cost is not None and cost < self.exact_cost(shape, dtype) else None


def _codec(route: Route, compress: Compress) -> Codec:
    if compress.ratio is not None:
        return TopK(route, compress.ratio)
    if compress.rank is not None:
        return PowerSGD(route, compress.rank)
    return Int8(route) if compress.method == "int8" else Bfloat16(route)
