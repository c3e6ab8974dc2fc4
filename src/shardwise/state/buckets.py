"""Collectives over lists of tensors. A large one travels alone, uncopied; small ones share a bucket.

Each function starts its collectives, and returns a function that waits for them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from shardwise.comm.async_work import Handle
from shardwise.comm.communicator import Communicator
from shardwise.layout import ShardSpec

T = TypeVar("T")
Finish: TypeAlias = Callable[[], None]

# Below these sizes, copying a tensor costs less than a collective of its own.
_ALONE_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}


class Split(NamedTuple):
    """A tensor, this rank's shard of it, and how it is split over the ranks."""

    whole: Tensor
    shard: Tensor
    spec: ShardSpec


def all_gather(comm: Communicator, splits: Sequence[Split]) -> Finish:
    transfers = _Transfers()
    for bucket in _buckets(splits, lambda split: split.whole):
        if _needs_no_copy(bucket):
            whole, shard, spec = bucket[0]
            transfers.add(comm.all_gather(whole, shard, counts=spec.sizes, async_op=comm.overlaps))
            continue
        shards, totals = _by_rank(bucket)
        packed, own = shards[0].new_empty(sum(totals)), _pack([split.shard for split in bucket])
        transfers.add(comm.all_gather(packed, own, counts=totals, async_op=comm.overlaps), packed, shards)
    return transfers.finish


def reduce_scatter(comm: Communicator, splits: Sequence[Split]) -> Finish:
    transfers = _Transfers()
    for bucket in _buckets(splits, lambda split: split.whole):
        if _needs_no_copy(bucket):
            whole, shard, spec = bucket[0]
            transfers.add(comm.reduce_scatter(shard, whole, counts=spec.sizes, async_op=comm.overlaps))
            continue
        shards, totals = _by_rank(bucket)
        packed = shards[0].new_empty(totals[comm.rank])
        handle = comm.reduce_scatter(packed, _pack(shards), counts=totals, async_op=comm.overlaps)
        transfers.add(handle, packed, [split.shard for split in bucket])
    return transfers.finish


def all_reduce(comm: Communicator, tensors: Sequence[Tensor]) -> Finish:
    return _in_place(tensors, lambda tensor: comm.all_reduce(tensor, async_op=comm.overlaps))


def broadcast(comm: Communicator, tensors: Sequence[Tensor], root: int) -> Finish:
    return _in_place(tensors, lambda tensor: comm.broadcast(tensor, root))


def _in_place(tensors: Sequence[Tensor], start: Callable[[Tensor], Handle | None]) -> Finish:
    transfers = _Transfers()
    for bucket in _buckets(tensors, lambda tensor: tensor):
        if len(bucket) == 1:
            transfers.add(start(bucket[0]))
        else:
            packed = _pack(bucket)
            transfers.add(start(packed), packed, bucket)
    return transfers.finish


class _Transfers:
    def __init__(self) -> None:
        self._pending: list[tuple[Handle | None, Tensor | None, Sequence[Tensor]]] = []

    def add(
        self, handle: Handle | None, packed: Tensor | None = None, targets: Sequence[Tensor] = ()
    ) -> None:
        self._pending.append((handle, packed, targets))

    def finish(self) -> None:
        pending, self._pending = self._pending, []
        for handle, packed, targets in pending:
            if handle:
                handle.wait()
            if packed is not None:
                for target, place in _places(targets, packed):
                    target.copy_(place)


def _buckets(items: Iterable[T], tensor_of: Callable[[T], Tensor]) -> Iterator[list[T]]:
    small: dict[tuple[torch.dtype, torch.device], list[T]] = {}
    for item in items:
        tensor = tensor_of(item)
        if tensor.nbytes >= _ALONE_BYTES[tensor.device.type]:
            yield [item]
        else:
            small.setdefault((tensor.dtype, tensor.device), []).append(item)
    yield from small.values()


def _needs_no_copy(bucket: Sequence[Split]) -> bool:
    """Whether it is one tensor, whose shards lie one after another."""
    return len(bucket) == 1 and bucket[0].spec.dim == 0


def _by_rank(bucket: Sequence[Split]) -> tuple[list[Tensor], list[int]]:
    """The shards of a bucket's tensors, rank 0's first, and each rank's number of elements."""
    table = list(
        zip(*(whole.split_with_sizes(spec.sizes, spec.dim) for whole, _, spec in bucket), strict=True)
    )
    return [shard for row in table for shard in row], [sum(shard.numel() for shard in row) for row in table]


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    if all(tensor.is_contiguous() for tensor in tensors):
        return torch.cat([tensor.view(-1) for tensor in tensors])
    packed = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
    for tensor, place in _places(tensors, packed):
        place.copy_(tensor)
    return packed


def _places(tensors: Sequence[Tensor], packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor, with its place in a bucket."""
    for tensor, place in zip(tensors, packed.split([t.numel() for t in tensors]), strict=True):
        yield tensor, place.view(tensor.shape)
