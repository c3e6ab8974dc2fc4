"""What a layout means: which piece of a tensor each rank holds.

A layout is read from its first mesh axis to its last. Each placement takes apart the piece that the
earlier ones left, so putting the tensor together runs from the last axis to the first. That order
settles both nested shards and mixed partials: under `(P(sum), P(max))` the tensor is a sum of maxima.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.layout.placement import (
    Layout,
    Mesh,
    Partial,
    Placement,
    Replicate,
    Shard,
    check_layout,
    chunk,
    localised,
)


def local_indices(size: int, dim: int, layout: Layout, mesh: Mesh, rank: int) -> Tensor:
    """The global positions that `rank` holds, in order, along dimension `dim` of length `size`."""
    along = tuple(
        Shard(0, p.groups, p.block) if isinstance(p, Shard) and p.dim == dim else Replicate() for p in layout
    )
    return take(torch.arange(size), along, mesh, rank)


def take(tensor: Tensor, layout: Layout, mesh: Mesh, rank: int) -> Tensor:
    """The piece of the whole `tensor` that `rank` holds. It may share memory with `tensor`."""
    check_layout(tensor.shape, layout, mesh)
    layout = localised(tensor.shape, layout, mesh, rank)
    for placement, parts, index in zip(layout, mesh.shape, mesh.coordinates(rank), strict=True):
        tensor = split(tensor, placement, parts, index)
    return tensor


def assemble(pieces: Sequence[Tensor], layout: Layout, mesh: Mesh) -> Tensor:
    """The whole tensor, from every rank's piece in rank order. Of replicas, the first is read."""
    if len(pieces) != mesh.size or len(layout) != len(mesh.shape):
        raise UsageError(
            f"Mesh {mesh} needs {mesh.size} pieces and {len(mesh.shape)} placements, "
            f"not {len(pieces)} and {len(layout)}."
        )
    shape = list(pieces[0].shape)
    for dim in {each.dim for each in layout if isinstance(each, Shard)}:
        splitting = [isinstance(each, Shard) and each.dim == dim for each in layout]
        copies = mesh.size // math.prod(itertools.compress(mesh.shape, splitting))
        shape[dim] = sum(piece.shape[dim] for piece in pieces) // copies
    for axis, parts in reversed(list(enumerate(mesh.shape))):
        stride = mesh.size // len(pieces)
        pieces = [
            join(pieces[first : first + parts], localised(shape, layout, mesh, first * stride)[axis])
            for first in range(0, len(pieces), parts)
        ]
    return pieces[0]


def split(tensor: Tensor, placement: Placement, parts: int, index: int) -> Tensor:
    """Piece `index` of `parts` along one mesh axis."""
    match placement:
        case Shard(dim):
            return held_items(tensor, placement, parts, index).flatten(dim, dim + 2)
        case Partial("sum") if index > 0:
            # Dividing by `parts` would break integers, and multiplying by 0 would turn inf into NaN.
            # Minus zero is the exact identity of addition: -0.0 + 0.0 would lose its sign.
            return torch.full_like(tensor, -0.0)
        case _:
            return tensor


def join(pieces: Sequence[Tensor], placement: Placement) -> Tensor:
    """The tensor whose pieces along one mesh axis are `pieces`: the inverse of `split`."""
    match placement:
        case Shard(dim):
            return torch.cat([_items(piece, placement) for piece in pieces], dim + 1).flatten(dim, dim + 2)
        case Partial(op):
            stacked = torch.stack(list(pieces))
            if op == "max":
                return stacked.amax(0)
            if op == "min":
                return stacked.amin(0)
            total = stacked.sum(0)
            if op == "avg":
                exact = stacked.is_floating_point() or stacked.is_complex()
                total = total.div(len(pieces), rounding_mode=None if exact else "trunc")
            return total.to(stacked.dtype)
        case _:
            return pieces[0]


def held_items(tensor: Tensor, shard: Shard, parts: int, index: int) -> Tensor:
    """A view of piece `index`, with the sharded dimension spread out as `(groups, items, block)`."""
    items = _items(tensor, shard)
    held = chunk(items.shape[shard.dim + 1], parts, index)
    return items.narrow(shard.dim + 1, held.start, len(held))


def pair_pieces(whole: Tensor, packed: Tensor, shard: Shard, parts: int) -> list[tuple[Tensor, Tensor]]:
    """Views of the same elements in `whole`, and in a flat tensor that has its pieces end to end.

    One pair is for all the full pieces and one for a short one, so the copies do not grow with the ranks.
    """
    if not whole.numel():
        return []
    items, dim = _items(whole, shard), shard.dim + 1
    size = len(chunk(items.shape[dim], parts, 0))
    count, rest = divmod(items.shape[dim], size)
    full, short = items.split_with_sizes([count * size, rest], dim)
    views = torch.unflatten(full, dim, (count, size)).movedim(dim, 0), short
    places = packed.split_with_sizes([full.numel(), short.numel()])
    return [(view, place.view(view.shape)) for view, place in zip(views, places, strict=True) if view.numel()]


def _items(tensor: Tensor, shard: Shard) -> Tensor:
    items = tensor.shape[shard.dim] // (shard.groups * shard.block)
    return torch.unflatten(tensor, shard.dim, (shard.groups, items, shard.block))


def extremes(dtype: torch.dtype) -> tuple[float, float]:
    """The identities of max and of min."""
    if dtype.is_floating_point or dtype.is_complex:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
