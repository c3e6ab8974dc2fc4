"""Runs the steps of a redistribution on one rank."""

import functools
import math
from collections.abc import Generator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.layout.local import extremes, held_items, pair_pieces, split
from shardwise.layout.placement import (
    Mesh,
    Partial,
    PartialOp,
    Placement,
    Replicate,
    Shape,
    Shard,
    describe,
    local_shape,
    localised,
    shard_size,
)
from shardwise.layout.search import Move, Step

Transfer = Generator[Any, None, Tensor]
"""A redistribution under way. It yields what each collective returns."""


class Group(Protocol):
    """The ranks along one mesh axis, in order. Collectives work in place; `counts` are rows per rank."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def all_reduce(self, tensor: Tensor, /, op: PartialOp = ..., *, async_op: bool = ...) -> Any: ...

    def reduce_scatter(
        self,
        output: Tensor,
        input: Tensor,
        /,
        op: PartialOp = ...,
        *,
        counts: Sequence[int] | None = ...,
        async_op: bool = ...,
    ) -> Any: ...

    def all_gather(
        self, output: Tensor, input: Tensor, /, *, counts: Sequence[int] | None = ..., async_op: bool = ...
    ) -> Any: ...

    def all_to_all(
        self,
        output: Tensor,
        input: Tensor,
        /,
        *,
        counts: Sequence[int] | None = ...,
        output_counts: Sequence[int] | None = ...,
        at_most: int | None = ...,
        async_op: bool = ...,
    ) -> Any: ...


@torch.no_grad()
def execute(
    steps: Sequence[Step], piece: Tensor, shape: Sequence[int], mesh: Mesh, groups: Sequence[Group]
) -> Tensor:
    """This rank's piece, after `steps`, of a tensor of `shape`. `groups` has one entry per mesh axis.

    Every rank of the mesh makes the same call. `piece` is never written to, but the result may share
    its memory if no step communicates.
    """
    return finish(begin(steps, piece, shape, mesh, groups))


def begin(
    steps: Sequence[Step],
    piece: Tensor,
    shape: Sequence[int],
    mesh: Mesh,
    groups: Sequence[Group],
    *,
    owned: bool = False,
    early: bool = False,
) -> Transfer:
    """As `execute`, but it pauses after each collective is called. An `owned` piece may be overwritten.

    If `early`, collectives run in the background, and the caller can compute until it calls `finish`.
    """
    rank = _rank(mesh, groups)
    if steps and piece.shape != (expected := local_shape(shape, steps[0].before, mesh, rank)):
        raise UsageError(
            f"Rank {rank} holds a piece of shape {tuple(piece.shape)}, but {describe(steps[0].before)} "
            f"on mesh {mesh} gives it {expected} of {tuple(shape)}. "
            f"Pass this rank's piece and the whole tensor's shape."
        )
    input_storage = None if owned else piece.untyped_storage()
    for step in steps:
        group = groups[step.axis]
        old, new = (localised(shape, each, mesh, rank)[step.axis] for each in (step.before, step.after))
        undone = (*step.before[: step.axis], Replicate(), *step.before[step.axis + 1 :])
        whole = local_shape(shape, undone, mesh, rank)  # what the ranks of this group hold between them
        match step.move, old, new:
            case Move.SLICE, _, _:
                piece = split(piece, new, group.world_size, group.rank)
            case Move.MAKE_PARTIAL, _, Partial():
                piece = _make_partial(piece, whole, old, new, group)
            case Move.ALL_GATHER, Shard(), _:
                piece = yield from _all_gather(piece, whole, old, group, early)
            case Move.ALL_REDUCE, Partial(), _:
                if piece.untyped_storage() is input_storage or not piece.is_contiguous():
                    piece = piece.clone(memory_format=torch.contiguous_format)
                yield group.all_reduce(_flat(piece), op=_op(old, piece), async_op=early)
            case Move.REDUCE_SCATTER, Partial(), Shard():
                piece = yield from _reduce_scatter(piece, old, new, group, early)
            case Move.ALL_TO_ALL, Shard(), Shard():
                piece = (_reshard_same_dim if old.dim == new.dim else _transpose)(
                    piece, whole, old, new, group
                )
            case _:
                raise UsageError(f"There is no such step as {step}. Take the steps from `redistribution`.")
    return piece


def finish(transfer: Transfer, handle: Any = None) -> Tensor:
    """The result. `handle` is what the transfer last paused with, if it has begun."""
    try:
        while True:
            if handle:
                handle.wait()
            handle = next(transfer)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def _rank(mesh: Mesh, groups: Sequence[Group]) -> int:
    if (sizes := tuple(group.world_size for group in groups)) != mesh.shape:
        raise UsageError(f"Mesh {mesh} needs one group of that size for each axis, not groups of {sizes}.")
    rank = 0
    for group in groups:
        rank = rank * group.world_size + group.rank
    return rank


def _make_partial(piece: Tensor, whole: Shape, old: Placement, new: Partial, group: Group) -> Tensor:
    if isinstance(old, Partial):
        _op(old, piece)
        return piece / group.world_size
    if isinstance(old, Replicate):
        return split(piece, new, group.world_size, group.rank)
    padded = piece.new_full(whole, _identity(new, piece.dtype))
    held = held_items(padded, old, group.world_size, group.rank)
    held.copy_(piece.reshape(held.shape))
    return padded


def _all_gather(piece: Tensor, whole: Shape, old: Shard, group: Group, early: bool) -> Transfer:
    shapes = _shapes(whole, old, group)
    gathered = piece.new_empty(whole)
    yield group.all_gather(_flat(gathered), _flat(piece), counts=_uneven(shapes), async_op=early)
    return _unpack(gathered, old, group)


def _reduce_scatter(piece: Tensor, old: Partial, new: Shard, group: Group, early: bool) -> Transfer:
    shapes = _shapes(piece.shape, new, group)
    reduced = piece.new_empty(shapes[group.rank])
    packed, op = _pack(piece, new, group), _op(old, piece)
    yield group.reduce_scatter(_flat(reduced), packed, op=op, counts=_uneven(shapes), async_op=early)
    return reduced


def _transpose(piece: Tensor, whole: Shape, old: Shard, new: Shard, group: Group) -> Tensor:
    """Moves a split to another dimension: each pair of ranks swaps a tile."""
    result = piece.new_empty(_shapes(whole, new, group)[group.rank])
    outgoing, incoming = _shapes(piece.shape, new, group), _shapes(result.shape, old, group)
    largest = max(_counts(_shapes(max(_shapes(whole, old, group), key=math.prod), new, group)))
    group.all_to_all(
        _flat(result),
        _pack(piece, new, group),
        counts=_counts(outgoing),
        output_counts=_counts(incoming),
        at_most=largest,
    )
    return _unpack(result, old, group)


def _reshard_same_dim(piece: Tensor, whole: Shape, old: Shard, new: Shard, group: Group) -> Tensor:
    """Changes how one dimension is sharded. Both layouts keep rows in order, so the owners suffice."""
    old_owners, new_owners = (_owners(whole[old.dim], shard, group.world_size) for shard in (old, new))
    receivers, senders = new_owners[old_owners == group.rank], old_owners[new_owners == group.rank]
    outgoing = piece.movedim(old.dim, 0)[receivers.argsort(stable=True)]
    incoming = piece.new_empty(len(senders), *outgoing.shape[1:])
    row = math.prod(outgoing.shape[1:])
    counts, output_counts = (
        (ranks.bincount(minlength=group.world_size) * row).tolist() for ranks in (receivers, senders)
    )
    largest = max(_counts(_shapes(whole, old, group)))
    group.all_to_all(
        _flat(incoming), _flat(outgoing), counts=counts, output_counts=output_counts, at_most=largest
    )
    arrival = senders.argsort(stable=True).argsort()
    return incoming.movedim(0, old.dim).index_select(old.dim, arrival.to(piece.device))


def _owners(length: int, shard: Shard, parts: int) -> Tensor:
    """The rank that holds each position of a dimension."""
    owners = torch.empty(length, dtype=torch.int64, device="cpu")
    for rank in range(parts):
        held_items(owners, Shard(0, shard.groups, shard.block), parts, rank).fill_(rank)
    return owners


def _shapes(whole: Sequence[int], shard: Shard, group: Group) -> list[Shape]:
    """Each rank's part of `whole`."""
    return _shapes_of_parts(tuple(whole), shard, group.world_size)


@functools.lru_cache(maxsize=1024)
def _shapes_of_parts(whole: Shape, shard: Shard, parts: int) -> list[Shape]:
    dim = shard.dim
    return [
        (*whole[:dim], shard_size(whole[dim], shard, parts, rank), *whole[dim + 1 :]) for rank in range(parts)
    ]


def _counts(shapes: list[Shape]) -> list[int]:
    return [math.prod(shape) for shape in shapes]


def _uneven(shapes: list[Shape]) -> list[int] | None:
    """No counts for equal pieces, for which a backend may have a faster collective."""
    return None if shapes[0] == shapes[-1] else _counts(shapes)


def _in_rank_order(shape: Sequence[int], shard: Shard) -> bool:
    """Whether a contiguous tensor already is its pieces, end to end."""
    return math.prod(shape[: shard.dim]) * shard.groups == 1


def _pack(tensor: Tensor, shard: Shard, group: Group) -> Tensor:
    """Every rank's piece of `tensor`, end to end."""
    if _in_rank_order(tensor.shape, shard):
        return _flat(tensor)
    packed = tensor.new_empty(tensor.numel())
    for pieces, place in pair_pieces(tensor, packed, shard, group.world_size):
        place.copy_(pieces)
    return _flat(packed)


def _unpack(packed: Tensor, shard: Shard, group: Group) -> Tensor:
    """The inverse of `_pack`. `packed` has the result's shape already."""
    if _in_rank_order(packed.shape, shard):
        return packed
    whole = torch.empty_like(packed)
    for pieces, place in pair_pieces(whole, packed.view(-1), shard, group.world_size):
        pieces.copy_(place)
    return whole


def _flat(tensor: Tensor) -> Tensor:
    """What a collective is given: one contiguous dimension, and bytes for booleans."""
    flat = tensor.contiguous().view(-1)
    return flat.view(torch.uint8) if flat.dtype == torch.bool else flat


def _op(partial: Partial, piece: Tensor) -> PartialOp:
    if partial.op == "avg" and not (piece.is_floating_point() or piece.is_complex()):
        raise UsageError(
            f"A partial average of {piece.dtype} would be rounded. Use a partial sum, or floats."
        )
    # Booleans add as `or`. Their bytes would add up to more than 1.
    return "max" if piece.dtype == torch.bool and partial.op == "sum" else partial.op


def _identity(partial: Partial, dtype: torch.dtype) -> float:
    """The value that changes nothing under the partial's reduction."""
    return -0.0 if partial.op == "sum" else extremes(dtype)[partial.op != "max"]
