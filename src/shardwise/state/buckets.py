"""Collectives over lists of tensors, which are packed into buckets.

Each function starts its collectives, and returns a function that waits for them.

[Note: buckets] A bucket of shards is a matrix with a row for each rank, in which every shard is padded to the
size of the first. So the copies into and out of it are as many whatever the ranks, and the tensors that
divide evenly along dimension 0 take one copy between them. On a GPU a copy is cheap beside a collective, and
a group's tensors all share a bucket. In host memory a large tensor travels alone, uncopied.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from shardwise._torch.operators import flatten_tensors, unflatten_tensors
from shardwise.comm.async_work import Handle
from shardwise.comm.communicator import Communicator, is_on_accelerator
from shardwise.layout import ShardSpec

T = TypeVar("T")
Finish: TypeAlias = Callable[[], None]

_ALONE_BYTES = 1 << 20
"""In host memory, copying a smaller tensor costs less than a collective of its own."""


class Split(NamedTuple):
    """A contiguous tensor, this rank's shard of it, and how it is split, in the sizes of `chunked`."""

    whole: Tensor
    shard: Tensor
    spec: ShardSpec

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return self.spec.shard_shape(self.whole.shape, 0)


def all_gather(comm: Communicator, splits: Sequence[Split]) -> Finish:
    transfers = _Transfers()
    for own in _buckets(comm, splits, lambda split: split.whole, lambda tensor: tensor.device):
        if _needs_no_copy(comm, own):
            whole, shard, spec = own[0]
            counts = None if spec.is_even else spec.sizes
            transfers.add(comm.all_gather(whole, shard, counts=counts, async_op=comm.overlaps))
            continue
        bucket = _Bucket(own, comm.world_size)
        row = bucket.pack_shards(comm.rank)
        transfers.add(comm.all_gather(bucket.flat, row, async_op=comm.overlaps), bucket.unpack_wholes)
    return transfers.finish


def reduce_scatter(comm: Communicator, splits: Sequence[Split]) -> Finish:
    transfers = _Transfers()
    for own in _buckets(comm, splits, lambda split: split.whole, _kind):
        if _needs_no_copy(comm, own):
            whole, shard, spec = own[0]
            counts = None if spec.is_even else spec.sizes
            transfers.add(comm.reduce_scatter(shard, whole, counts=counts, async_op=comm.overlaps))
            continue
        bucket = _Bucket(own, comm.world_size)
        row, unpack = bucket.pack_wholes()
        transfers.add(comm.reduce_scatter(row, bucket.flat, async_op=comm.overlaps), unpack)
    return transfers.finish


def all_reduce(comm: Communicator, tensors: dict[T, Tensor]) -> Finish:
    """Sums the values of `tensors`. One that is packed is replaced at once by its view of the bucket."""
    transfers = _Transfers()
    for keys in list(_buckets(comm, tensors, tensors.__getitem__, _kind)):
        own = [tensors[key] for key in keys]
        if len(own) == 1:
            transfers.add(comm.all_reduce(own[0], async_op=comm.overlaps))
            continue
        packed = flatten_tensors(own)
        strided = []
        for key, tensor, place in zip(keys, own, unflatten_tensors(packed, own), strict=True):
            if tensor.is_contiguous():
                tensors[key] = place.data  # With a version of its own.
            else:
                strided.append((tensor, place))
        transfers.add(comm.all_reduce(packed, async_op=comm.overlaps), _copying(strided))
    return transfers.finish


def broadcast(comm: Communicator, tensors: Sequence[Tensor], root: int) -> None:
    """It blocks, and packs only small tensors."""
    for own in _by_size(tensors, lambda tensor: tensor, _kind, _ALONE_BYTES):
        comm.broadcast(packed := own[0] if len(own) == 1 else flatten_tensors(own), root)
        if len(own) > 1:
            _copying(list(zip(own, unflatten_tensors(packed, own), strict=True)))()


class _Transfers:
    def __init__(self) -> None:
        self._pending: list[tuple[Handle | None, Finish | None]] = []

    def add(self, handle: Handle | None, unpack: Finish | None = None) -> None:
        self._pending.append((handle, unpack))

    def finish(self) -> None:
        pending, self._pending = self._pending, []
        for handle, unpack in pending:
            if handle:
                handle.wait()
            if unpack:
                unpack()


# --- Choosing the buckets ---


def _kind(tensor: Tensor) -> Hashable:
    return tensor.dtype, tensor.device


def _buckets(
    comm: Communicator,
    items: Iterable[T],
    tensor_of: Callable[[T], Tensor],
    kind: Callable[[Tensor], Hashable],
) -> Iterator[list[T]]:
    return _by_size(items, tensor_of, kind, math.inf if is_on_accelerator(comm) else _ALONE_BYTES)


def _by_size(
    items: Iterable[T], tensor_of: Callable[[T], Tensor], kind: Callable[[Tensor], Hashable], alone: float
) -> Iterator[list[T]]:
    small: dict[Hashable, list[T]] = {}
    for item in items:
        tensor = tensor_of(item)
        if tensor.nbytes >= alone:
            yield [item]
        elif tensor.nbytes:
            small.setdefault(kind(tensor), []).append(item)
    yield from small.values()


def _needs_no_copy(comm: Communicator, splits: Sequence[Split]) -> bool:
    """Whether it is one tensor, whose shards lie one after another. NCCL needs them equal, too."""
    return len(splits) == 1 and (
        splits[0].spec.is_even if is_on_accelerator(comm) else splits[0].spec.dim == 0
    )


# --- Packing ---


def _copying(pairs: Sequence[tuple[Tensor, Tensor]]) -> Finish:
    def copy() -> None:
        for target, source in pairs:
            target.copy_(source)

    return copy


class _Bucket:
    """See [Note: buckets]. If the tensors differ in dtype it holds bytes."""

    def __init__(self, splits: Sequence[Split], ranks: int) -> None:
        is_mixed = len({split.whole.dtype for split in splits}) > 1
        self._dtype, self._ranks = torch.uint8 if is_mixed else splits[0].whole.dtype, ranks
        self._even = [split for split in splits if split.spec.is_even]
        self._uneven = [split for split in splits if not split.spec.is_even]
        self._widths = [split.shard.nbytes // self._dtype.itemsize for split in self._even]
        # An uneven tensor is copied in its own type, and so must begin at a multiple of that one's size.
        align = 16 if is_mixed else 1
        padded = (
            math.prod(each.padded_shape) * each.whole.itemsize // self._dtype.itemsize
            for each in self._uneven
        )
        sizes = (size + -size % align for size in (sum(self._widths), *padded))
        *self._starts, width = itertools.accumulate(sizes)
        self.flat = splits[0].whole.new_empty(ranks * width, dtype=self._dtype)
        self._rows = self.flat.view(ranks, width)

    def pack_shards(self, rank: int) -> Tensor:
        """Fills this rank's row, and returns it."""
        row, even = self._rows[rank], sum(self._widths)
        if self._even:
            torch.cat(self._in_own_type([each.shard.flatten() for each in self._even]), out=row[:even])
        if even < len(row):
            row[even:].zero_()
        for shard, place in self._uneven_shards(row):
            place.copy_(shard)
        return row

    def unpack_wholes(self) -> None:
        if self._even:
            even = self._rows[:, : sum(self._widths)]
            torch.split_with_sizes_copy(even, self._widths, dim=1, out=self._even_wholes())
        for whole, packed in self._uneven_parts():
            whole.copy_(packed)

    def pack_wholes(self) -> tuple[Tensor, Finish]:
        """Fills all the rows. Returns a row for the sum, and what unpacks it, which keeps no whole alive."""
        even = sum(self._widths)
        if self._even:
            torch.cat(self._even_wholes(), dim=1, out=self._rows[:, :even])
        if self._uneven:
            self._rows[:, even:].zero_()
        for whole, packed in self._uneven_parts():
            packed.copy_(whole)
        row, widths = self.flat.new_empty(self._rows.shape[1]), self._widths
        shards = [each.shard.view(-1) for each in self._even]
        copy_uneven = _copying(self._uneven_shards(row))

        def unpack() -> None:
            if shards:
                torch.split_with_sizes_copy(row[:even], widths, out=shards)
            copy_uneven()

        return row, unpack

    def _in_own_type(self, tensors: list[Tensor]) -> list[Tensor]:
        return [each.view(self._dtype) for each in tensors] if self._dtype is torch.uint8 else tensors

    def _even_wholes(self) -> list[Tensor]:
        return self._in_own_type([each.whole.view(self._ranks, -1) for each in self._even])

    def _uneven_parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of each tensor and of the bucket: one pair for its full shards, and one for a short one."""
        typed = _in_types_of(self.flat, self._uneven)
        for split, start in zip(self._uneven, self._starts, strict=True):
            whole, dim, size, shape = split.whole, split.spec.dim, split.spec.sizes[0], split.padded_shape
            full, rest = divmod(whole.shape[dim], size)
            width, at = (
                each * self._dtype.itemsize // whole.itemsize for each in (self._rows.shape[1], start)
            )
            shards = typed[whole.dtype].as_strided((full + bool(rest), *shape), (width, *_strides(shape)), at)
            own = whole.as_strided((full, *shape), (size * whole.stride(dim), *whole.stride()))
            yield own, shards[:full] if rest else shards
            if rest:
                yield whole.narrow(dim, full * size, rest), shards[full].narrow(dim, 0, rest)

    def _uneven_shards(self, row: Tensor) -> list[tuple[Tensor, Tensor]]:
        """This rank's shard of each uneven tensor, and its place in a row."""
        typed, pairs = _in_types_of(row, self._uneven), []
        for split, start in zip(self._uneven, self._starts, strict=True):
            at = (int(row.storage_offset()) + start) * row.itemsize // split.whole.itemsize
            place = typed[split.whole.dtype].as_strided(split.shard.shape, _strides(split.padded_shape), at)
            pairs.append((split.shard, place))
        return pairs


def _in_types_of(flat: Tensor, splits: Sequence[Split]) -> dict[torch.dtype, Tensor]:
    return {dtype: flat.view(dtype) for dtype in {split.whole.dtype for split in splits}}


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
