"""Collectives over lists of tensors. A large one travels alone, uncopied; small ones share a bucket.

Each function starts its collectives, and returns a function that waits for them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from shardwise.comm.async_work import Handle
from shardwise.comm.communicator import Communicator

T = TypeVar("T")
Finish: TypeAlias = Callable[[], None]

# Below these sizes, copying a tensor costs less than a collective of its own.
_ALONE_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}


class Split(NamedTuple):
    """A tensor, this rank's rows of it, and every rank's number of rows."""

    whole: Tensor
    mine: Tensor
    counts: tuple[int, ...]


def all_gather(comm: Communicator, splits: Sequence[Split]) -> Finish:
    transfers = _Transfers()
    for bucket in _buckets(splits, lambda split: split.whole):
        if len(bucket) == 1:
            whole, mine, counts = bucket[0]
            transfers.add(comm.all_gather(whole, mine, counts=counts, async_op=comm.overlaps))
            continue
        pieces, totals = _by_rank(bucket)
        packed = pieces[0].new_empty(sum(totals))
        handle = comm.all_gather(
            packed, _pack(split.mine for split in bucket), counts=totals, async_op=comm.overlaps
        )
        transfers.add(handle, packed, pieces)
    return transfers.finish


def reduce_scatter(comm: Communicator, splits: Sequence[Split]) -> Finish:
    transfers = _Transfers()
    for bucket in _buckets(splits, lambda split: split.whole):
        if len(bucket) == 1:
            whole, mine, counts = bucket[0]
            transfers.add(comm.reduce_scatter(mine, whole, counts=counts, async_op=comm.overlaps))
            continue
        pieces, totals = _by_rank(bucket)
        packed = pieces[0].new_empty(totals[comm.rank])
        handle = comm.reduce_scatter(packed, _pack(pieces), counts=totals, async_op=comm.overlaps)
        transfers.add(handle, packed, [split.mine for split in bucket])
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
                for target, piece in zip(targets, packed.split([t.numel() for t in targets]), strict=True):
                    target.copy_(piece.view(target.shape))


def _buckets(items: Iterable[T], tensor_of: Callable[[T], Tensor]) -> Iterator[list[T]]:
    small: dict[tuple[torch.dtype, torch.device], list[T]] = {}
    for item in items:
        tensor = tensor_of(item)
        if tensor.nbytes >= _ALONE_BYTES[tensor.device.type]:
            yield [item]
        else:
            small.setdefault((tensor.dtype, tensor.device), []).append(item)
    yield from small.values()


def _by_rank(bucket: Sequence[Split]) -> tuple[list[Tensor], list[int]]:
    """The pieces of a bucket's tensors, rank 0's first, and each rank's number of elements."""
    table = list(zip(*(split.whole.split_with_sizes(split.counts) for split in bucket), strict=True))
    return [piece for row in table for piece in row], [sum(piece.numel() for piece in row) for row in table]


def _pack(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
