"""One set of values for a sample: the result on one device, and whether simulated ranks reach it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor

from shardwise._utils.wording import first_line
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate, local_shape
from shardwise.layout.local import assemble, extremes, split
from shardwise.layout.placement import fits, localised
from shardwise.rules.call import Call, Spec
from shardwise.rules.local import tensors_in

# --- Values that make false claims fail, and their pieces on each rank ---

# The plainest come first, so that a counterexample is easy to read.
VALUE_PATTERNS = ("ties", "nan", "infinite", "given", "wide", "lopsided")


def make_values(pattern: str, like: Tensor, indices: bool, generator: Generator) -> Tensor:
    """An operand with the shape and type of `like`. With `indices`, integers stay in their range."""
    inexact = like.is_floating_point() or like.is_complex()
    if pattern == "given" or not like.numel():
        return like
    if not inexact and like.dtype != torch.bool and (indices or pattern == "wide"):
        return like.flatten()[torch.randint(like.numel(), like.shape, generator=generator)]
    # About two special values in a tensor: many more would drown every result in NaN.
    special = _chance(like, min(0.5, 2 / like.numel()), generator)
    if pattern == "lopsided":  # nearly all zero or nearly none, which is what `any` and `all` turn on
        return (special == torch.randint(2, (), generator=generator)).to(like.dtype)
    if not inexact:
        return _small(like, generator)
    if pattern == "wide":
        scale = 3 ** torch.randint(-2, 3, like.shape, generator=generator).double()
        return (torch.randn(like.shape, dtype=like.dtype, generator=generator) * scale).to(like.dtype)
    tensor = _small(like, generator)
    if pattern == "ties":
        return tensor
    if pattern == "nan":
        return tensor.masked_fill(special, math.nan)
    negative = _chance(like, 0.5, generator)
    return tensor.masked_fill(special, math.inf).masked_fill(special & negative, -math.inf)


def _split_values(whole: Tensor, layout: Layout, mesh: Mesh, generator: Generator) -> list[Tensor]:
    """Each rank's piece. Partial pieces differ from each other and from the whole."""
    pieces = [whole]
    for axis, parts in enumerate(mesh.shape):
        firsts = range(0, mesh.size, mesh.size // len(pieces))
        placements = [localised(whole.shape, layout, mesh, rank)[axis] for rank in firsts]
        pieces = [
            part for each in zip(pieces, placements, strict=True) for part in _parts(*each, parts, generator)
        ]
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


def _column_major(piece: Tensor) -> Tensor:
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


# --- Trials ---

_UNINITIALISED = ("empty.memory_format", "empty_like", "new_empty")
# Split by their inner width, they multiply each term of a sum by the router's weight.
_SCALING_TERMS = "shardwise.experts"
# Torch's vectorised and scalar loops disagree about NaN in these, so even on one device an element's
# result depends on where it lies in memory.
ERRATIC_ON_NAN = (
    "elu_backward",
    "hardshrink_backward",
    "hardswish_backward",
    "hardtanh_backward",
    "logit_backward",
    "softshrink_backward",
)


@dataclass(frozen=True, eq=False)
class Sample:
    call: Call
    operands: tuple[Tensor, ...]

    @cached_property
    def size(self) -> int:
        return sum(torch.Size(spec.shape).numel() for spec in self.call.tensors)

    @cached_property
    def magnitudes(self) -> list[float]:
        """How large each result gets on the sample's own values."""
        return [_magnitude(result) for result in tensors_in(self.call.run(*self.operands))]


@dataclass(frozen=True)
class Failure:
    problem: str
    expected: Tensor | None = None
    got: Tensor | None = None


class Trial:
    """Raises whatever the operator does, if it refuses these values."""

    def __init__(self, sample: Sample, pattern: str, generator: Generator, *, strides: bool = False) -> None:
        self.call = sample.call
        indices = holds_indices(self.call)
        self.operands = [  # Offsets must rise, or a grouped product leaves rows unwritten.
            each if name == "offs" else make_values(pattern, each, indices, generator)
            for name, each in zip(self.call.operand_names, sample.operands, strict=True)
        ]
        self.expected = tensors_in(self.call.run(*self.operands))
        self._sample = sample
        self._generator = generator
        self._arrange = _column_major if strides else Tensor.contiguous
        self._pieces: dict[tuple[int, Layout, Mesh], list[Tensor]] = {}

    def pieces(self, layouts: Sequence[Layout], mesh: Mesh) -> list[list[Tensor]]:
        """For each operand, each rank's piece."""
        keys = [(operand, layout, mesh) for operand, layout in enumerate(layouts)]
        for key in keys:
            if key not in self._pieces:
                pieces = _split_values(self.operands[key[0]], key[1], mesh, self._generator)
                self._pieces[key] = list(map(self._arrange, pieces))
        return [self._pieces[key] for key in keys]

    def run(
        self, calls: Sequence[Callable[..., Any]], inputs: Sequence[Layout], mesh: Mesh
    ) -> list[list[Tensor]]:
        """For each result, each rank's piece."""
        pieces = self.pieces(inputs, mesh)
        outputs = [tensors_in(call(*(each[rank] for each in pieces))) for rank, call in enumerate(calls)]
        return [list(each) for each in zip(*outputs, strict=True)]

    def failure(
        self,
        calls: Sequence[Callable[..., Any]],
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        mesh: Mesh,
    ) -> Failure | None:
        """What goes wrong when each rank makes its call, if anything does."""
        try:
            results = self.run(calls, inputs, mesh)
        except Exception as error:
            return Failure(f"a rank raised {type(error).__name__}: {first_line(error)}")
        if len(results) != len(self.expected):
            return Failure(f"the ranks return {len(results)} tensors, not {len(self.expected)}")
        failures = (self.mismatch(i, results[i], inputs, outputs[i], mesh) for i in range(len(results)))
        return next(filter(None, failures), None)

    def mismatch(
        self, result: int, pieces: Sequence[Tensor], inputs: Sequence[Layout], layout: Layout, mesh: Mesh
    ) -> Failure | None:
        """How `pieces` differ from a result that lies in `layout`, if they do."""
        whole = self.expected[result]
        if not fits(whole.shape, layout, mesh):
            return Failure(f"result {result} is {Spec.of(whole)}, which cannot lie as claimed")
        for rank, piece in enumerate(pieces):
            shape = local_shape(whole.shape, layout, mesh, rank)
            if piece.shape != shape or piece.dtype != whole.dtype:
                wanted = Spec(shape, whole.dtype)
                return Failure(f"rank {rank} holds {Spec.of(piece)} of result {result}, not {wanted}")
        if self.call.name in _UNINITIALISED:
            return None
        summed = any(isinstance(p, Partial) and p.op in ("sum", "avg") for each in inputs for p in each)
        summed |= self.call.name.startswith(_SCALING_TERMS) and Partial("sum") in layout
        for got in _assemblies(pieces, layout, mesh):
            if not (torch.equal(got, whole) or self._close(got, result, pieces, summed)):
                return Failure(f"result {result} differs", whole, got)
        return None

    def _close(self, got: Tensor, result: int, pieces: Sequence[Tensor], summed: bool) -> bool:
        whole = self.expected[result]
        if not (whole.is_floating_point() or whole.is_complex()):
            return False
        # Rounding grows with the terms of a sum, however they cancel.
        terms = [whole, *(piece for piece in pieces if piece.shape == whole.shape)]
        scale = torch.stack(terms).abs().nan_to_num(0, 0, 0).amax(0)
        near = (got - whole).abs() <= self._tolerance * (scale + scale.mean() + self._unit(result))
        if near.all():
            return True
        if summed:  # (2 - 1) * inf is inf, but 2 * inf - 1 * inf is NaN
            return bool((near | ~(got.isfinite() | whole.isfinite())).all())
        return bool((near | (got == whole) | (got.isnan() & whole.isnan())).all())

    def _unit(self, result: int) -> float:
        """The size of the terms that may cancel inside the operator, where we cannot see them.

        ATen's are about as large as our values. A custom operator may scale all its results down,
        and then no error would be large next to 1.
        """
        if self.call.op.namespace == "aten":
            return 1
        return min(1, max(self._sample.magnitudes[result], _magnitude(self.expected[result])))

    @cached_property
    def _tolerance(self) -> float:
        """Three fifths of the digits of the least precise type in the call."""
        if self.call.name == "nextafter":  # all that it does is within rounding
            return 0
        dtypes = [spec.dtype for spec in self.call.tensors]
        return float(max(torch.finfo(d).eps for d in dtypes if d.is_floating_point or d.is_complex) ** 0.6)


def holds_indices(call: Call) -> bool:
    """Whether a call's integers may be indices. Some kernels follow those without a check."""
    return torch.Tag.pointwise not in call.op.tags and any(s.dtype.is_floating_point for s in call.operands)


def _magnitude(tensor: Tensor) -> float:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if inexact and tensor.numel() else 0


def _assemblies(pieces: Sequence[Tensor], layout: Layout, mesh: Mesh) -> Iterator[Tensor]:
    """The whole tensor, as read from each choice of replicas."""
    replicas: dict[tuple[int, ...], list[Tensor]] = {}
    copied = [isinstance(placement, Replicate) for placement in layout]
    for rank, piece in enumerate(pieces):
        where = tuple(index for index, copy in zip(mesh.coordinates(rank), copied, strict=True) if copy)
        replicas.setdefault(where, []).append(piece)
    one = Mesh(mesh.names, tuple(1 if copy else size for size, copy in zip(mesh.shape, copied, strict=True)))
    return (assemble(each, layout, one) for each in replicas.values())


def trials(sample: Sample, generator: Generator, *, strides: bool = False) -> Iterator[Trial]:
    """A trial of each pattern that the operator accepts. With `strides`, one has unusual strides."""
    for pattern in VALUE_PATTERNS:
        if pattern == "nan" and sample.call.name in ERRATIC_ON_NAN:
            continue
        try:
            yield Trial(sample, pattern, generator, strides=strides and pattern == "given")
        except Exception:  # values outside its domain; the given ones ran when the sample was made
            if pattern == "given":
                raise
