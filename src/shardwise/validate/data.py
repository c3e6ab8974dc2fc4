"""Values that make false claims fail, and their pieces on each rank."""

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from shardwise.layout import Layout, Mesh, Partial, Placement
from shardwise.layout.local import extremes, split

# The plainest come first, so that a counterexample is easy to read.
FLAVOURS = ("ties", "nan", "infinite", "given", "wide", "lopsided")


def values(flavour: str, given: Sequence[Tensor], indices: bool, generator: Generator) -> list[Tensor]:
    """Operands with the shapes and types of `given`. With `indices`, integers stay in their range."""
    if flavour == "given":
        return list(given)
    return [_values(flavour, tensor, indices, generator) for tensor in given]


def _values(flavour: str, like: Tensor, indices: bool, generator: Generator) -> Tensor:
    inexact = like.is_floating_point() or like.is_complex()
    if not like.numel():
        return like
    if not inexact and like.dtype != torch.bool and (indices or flavour == "wide"):
        return like.flatten()[torch.randint(like.numel(), like.shape, generator=generator)]
    # About two special values in a tensor: many more would drown every result in NaN.
    special = _chance(like, min(0.5, 2 / like.numel()), generator)
    if flavour == "lopsided":  # nearly all zero or nearly none, which is what `any` and `all` turn on
        return (special == torch.randint(2, (), generator=generator)).to(like.dtype)
    if not inexact:
        return _small(like, generator)
    if flavour == "wide":
        scale = 3 ** torch.randint(-2, 3, like.shape, generator=generator).double()
        return (torch.randn(like.shape, dtype=like.dtype, generator=generator) * scale).to(like.dtype)
    tensor = _small(like, generator)
    if flavour == "ties":
        return tensor
    if flavour == "nan":
        return tensor.masked_fill(special, math.nan)
    negative = _chance(like, 0.5, generator)
    return tensor.masked_fill(special, math.inf).masked_fill(special & negative, -math.inf)


def deal(whole: Tensor, layout: Layout, mesh: Mesh, generator: Generator) -> list[Tensor]:
    """Each rank's piece. Partial pieces differ from each other and from the whole."""
    pieces = [whole]
    for placement, parts in zip(layout, mesh.shape, strict=True):
        pieces = [part for piece in pieces for part in _parts(piece, placement, parts, generator)]
    return pieces


def _parts(whole: Tensor, placement: Placement, count: int, generator: Generator) -> list[Tensor]:
    if not isinstance(placement, Partial):
        return [split(whole, placement, count, index) for index in range(count)]
    # One rank owns each element: it alone holds that element's NaN, infinity or extreme.
    shape = (count, *whole.shape)
    ranks = torch.arange(count).view(count, *[1] * whole.ndim)
    owns = torch.randint(count, whole.shape, generator=generator) == ranks
    noise = _small(whole.expand(shape), generator)
    if placement.op in ("sum", "avg"):
        others = noise.masked_fill(owns, 0)
        owned = whole * (count if placement.op == "avg" else 1) - others.sum(0, dtype=whole.dtype)
        return list(torch.where(owns, owned, others))
    least, greatest = extremes(whole.dtype)
    if whole.dtype.is_signed:
        least += 1  # the least integer divided by -1 kills the process
    bound, identity = (torch.fmin, least) if placement.op == "max" else (torch.fmax, greatest)
    others = bound(whole, noise).masked_fill(_chance(noise, 0.15, generator), identity)
    return list(torch.where(owns, whole, others))


def strided(piece: Tensor) -> Tensor:
    """The same values in column-major memory. A collective need not keep a tensor's strides."""
    backwards = list(range(piece.ndim))[::-1]
    return piece.permute(backwards).contiguous().permute(backwards)


def _small(like: Tensor, generator: Generator) -> Tensor:
    """Few distinct values, with zeros and negatives. Their sums and products are exact."""
    if like.dtype == torch.bool:
        return _chance(like, 0.5, generator)
    if like.is_floating_point() or like.is_complex():
        return (torch.randint(-6, 7, like.shape, generator=generator) / 2).to(like.dtype)
    return torch.randint(-3 * like.dtype.is_signed, 4, like.shape, generator=generator, dtype=like.dtype)


def _chance(like: Tensor, probability: float, generator: Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator) < probability
