"""From a rule to its strategies: the placements of operands and results along one mesh axis."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import torch

from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate, Shard
from shardwise.layout.placement import PartialOp, fits
from shardwise.rules.call import Size, Spec, evaluate, product, quotient
from shardwise.rules.rule import PARTIAL_PROPAGATIONS, Dims, PartialPropagation, Rule

_R = Replicate()
_REAL = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_INEXACT = _REAL | {torch.complex64, torch.complex128}
_ORDERED = _REAL | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_REDUCIBLE = {"sum": _INEXACT | {torch.int32, torch.int64}, "avg": _INEXACT, "max": _ORDERED, "min": _ORDERED}


@dataclass(frozen=True)
class Split:
    """A factor, read as `(groups, items, block)` with its items sharded, as `Shard` reads a dimension."""

    factor: str
    groups: Size = 1
    block: Size = 1
    partner: str | None = None
    """The other factor of an `Exchange`, which the same axis splits item by item."""


@dataclass(frozen=True)
class Strategy:
    """With its operands placed as `inputs`, the local calls leave the results placed as `outputs`."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    split: Split | None = field(default=None, compare=False)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.inputs + self.outputs

    @property
    def exchanges(self) -> bool:
        """Whether the ranks communicate inside the call."""
        return bool(self.split and self.split.partner)

    def at(self, symbols: Mapping[str, int]) -> "Strategy":
        """This strategy with numbers for its symbolic sizes."""

        def concrete(how: Placement | Split | None) -> Placement | Split | None:
            if isinstance(how, Shard | Split) and not (type(how.groups) is type(how.block) is int):
                return replace(how, groups=evaluate(how.groups, symbols), block=evaluate(how.block, symbols))
            return how

        inputs, outputs = (tuple(map(concrete, side)) for side in (self.inputs, self.outputs))
        return Strategy(inputs, outputs, concrete(self.split))  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}".strip()


def strategies(rule: Rule, splits: Iterable[Split] = ()) -> list[Strategy]:
    """Every local strategy for one mesh axis, the replicated one first.

    Each factor is split item by item. It may also be split in blocks or groups of any size that
    divides it, which is useful only where a neighbour does so: `splits` asks for those.
    """
    found = [Strategy((_R,) * len(rule.operands), (_R,) * len(rule.results))]
    found += [splitting(rule, split) for split in [*map(Split, rule.factors), *splits]]
    for propagation in rule.propagations:
        found += _propagating_partials(rule, propagation)
    for operand, op in itertools.product(rule.ignored, get_args(PartialOp)):
        found.append(replace(found[0], inputs=_placing(len(rule.operands), [operand], Partial(op))))
    dtypes = [spec.dtype for spec in rule.call.tensors]
    return [s for s in dict.fromkeys(found) if all(map(admits, dtypes, s.placements))]


def exchanging(rule: Rule, splits: Iterable[Split] = ()) -> list[Strategy]:
    """The strategies of the rule's `Exchange`, if it has one."""
    if (
        not (exchange := rule.exchange)
        or not {exchange.factor, exchange.partner} <= exchange.rule.factors.keys()
    ):
        return []
    own = dict.fromkeys(
        [Split(exchange.factor), *(each for each in splits if each.factor == exchange.factor)]
    )
    return [splitting(exchange.rule, replace(each, partner=exchange.partner)) for each in own]


def rule_under(rule: Rule, axes: Iterable[Strategy]) -> Rule:
    """The rule whose factors and kernel these strategies mean."""
    return rule.exchange.rule if rule.exchange and any(each.exchanges for each in axes) else rule


def split_for(dims: Dims | None, shard: Shard) -> Split | None:
    """The split under which a tensor with these dimensions lies as `shard`, if there is one."""
    dim = dims[shard.dim] if dims else ()
    for i, factor in enumerate(dim):
        groups = quotient(shard.groups, product(f.size for f in dim[:i]))
        block = quotient(shard.block, product(f.size for f in dim[i + 1 :]))
        if factor.name != "_" and groups and block and quotient(factor.size, groups * block) not in (None, 1):
            return Split(factor.name, groups, block)
    return None


def layouts(axes: Sequence[Strategy]) -> tuple[list[Layout], list[Layout]]:
    """The layouts of the operands and of the results, under one strategy for each mesh axis."""
    inputs, outputs = [s.inputs for s in axes], [s.outputs for s in axes]
    return list(zip(*inputs, strict=True)), list(zip(*outputs, strict=True))


def conflict(rule: Rule, axes: Sequence[Strategy], mesh: Mesh) -> str | None:
    """Why these strategies, one for each axis of `mesh`, cannot be used together. None if they can.

    Sizes must be numbers: see `Rule.at`.
    """
    if len(axes) != len(mesh.shape):
        return f"the mesh has {len(mesh.shape)} axes"
    for pair in itertools.combinations(axes, 2):
        if reason := clash(rule.call.tensors, *pair):
            return reason
    for spec, layout in zip(rule.call.tensors, itertools.chain(*layouts(axes)), strict=True):
        if not fits(spec.shape, layout, mesh):
            return f"the pieces of {spec} that one axis leaves do not divide into the next one's blocks"
    return None


def clash(specs: Sequence[Spec], one: Strategy, other: Strategy) -> str | None:
    """Why a mesh axis and a later one, of any sizes, cannot use these two strategies. None if they can."""
    if one.exchanges and other.exchanges:
        return "the ranks can exchange along only one axis"
    ours, theirs = ({each.split.factor, each.split.partner} if each.split else set() for each in (one, other))
    share_a_factor = bool(ours & theirs - {None}) or ours == theirs
    for spec, a, b in zip(specs, one.placements, other.placements, strict=True):
        # A sum of maxima is not a maximum of sums, and the operator knows nothing of the axes' order.
        if isinstance(a, Partial) and isinstance(b, Partial) and a != b and {a.op, b.op} != {"sum", "avg"}:
            return f"{spec} would be partial by reductions that do not commute"
        if not (share_a_factor or nests(spec, a, b)):
            return f"two factors of one dimension of {spec} would be split, the inner one first"
    return None


def nests(spec: Spec, outer: Placement, inner: Placement) -> bool:
    """Whether `inner` splits each item of `outer` alike, as splitting the sequence does each row."""
    if not (isinstance(outer, Shard) and isinstance(inner, Shard) and outer.dim == inner.dim):
        return True
    return quotient(outer.block * inner.groups, spec.shape[outer.dim]) is not None


def admits(dtype: torch.dtype, placement: Placement) -> bool:
    """Whether a tensor of this type can be placed so. Narrow integers would overflow as partial sums."""
    return not isinstance(placement, Partial) or dtype in _REDUCIBLE[placement.op]


def splitting(rule: Rule, split: Split) -> Strategy:
    """Tensors that hold the factor are sharded. Other operands are whole, and other results partial."""
    inputs = tuple(_shard(dims, split) or _R for dims in rule.operands)
    holders = [i for i, placement in enumerate(inputs) if placement != _R]
    unread = holders and set(holders) <= set(rule.ignored)
    reduced = _R if unread else Partial("sum" if rule.reduction == "mean" else rule.reduction)
    outputs = tuple(_R if dims is None else _shard(dims, split) or reduced for dims in rule.results)
    return Strategy(inputs, outputs, split)


def _shard(dims: Dims | None, split: Split) -> Shard | None:
    for index, dim in enumerate(dims or ()):
        for i, factor in enumerate(dim):
            if factor.name == split.factor:
                groups = product([split.groups, *(f.size for f in dim[:i])])
                return Shard(index, groups, product([split.block, *(f.size for f in dim[i + 1 :])]))
    return _shard(dims, Split(split.partner)) if split.partner else None


def _propagating_partials(rule: Rule, propagation: PartialPropagation) -> Iterator[Strategy]:
    for before, after in PARTIAL_PROPAGATIONS[propagation.kind].items():
        outputs = _placing(len(rule.results), propagation.results, Partial(after))
        if before == "sum":
            groups = [propagation.operands, tuple(i for i in propagation.operands if i not in rule.once)]
        else:
            # A replica is its own average, maximum and minimum, so any of the operands may be one.
            # Long lists of operands get no such choice, which would double with each.
            count = len(propagation.operands)
            sizes = range(count, 0, -1) if count <= 3 else [count]
            groups = [group for n in sizes for group in itertools.combinations(propagation.operands, n)]
        for group in groups:
            if group and _keeps_values(rule, propagation, group):
                yield Strategy(_placing(len(rule.operands), group, Partial(before)), outputs)


def _keeps_values(rule: Rule, propagation: PartialPropagation, group: Sequence[int]) -> bool:
    sources = {rule.call.operands[i].dtype for i in group}
    # An empty shard leaves the least integer as its partial maximum, and arithmetic on that overflows.
    if propagation.kind in ("increasing", "decreasing") and not all(d.is_floating_point for d in sources):
        return False
    # A narrowing cast rounds or overflows each piece alone, which is not what it does to the whole.
    targets = {rule.call.results[i].dtype for i in propagation.results}
    return all(_widens(source, target) for source in sources for target in targets)


def _widens(source: torch.dtype, target: torch.dtype) -> bool:
    if target.is_floating_point and not (source.is_floating_point or source.is_complex):
        return target.itemsize >= 4 or source == torch.bool
    return source == target or (torch.can_cast(source, target) and source.itemsize < target.itemsize)


def _placing(count: int, chosen: Sequence[int], placement: Placement) -> tuple[Placement, ...]:
    return tuple(placement if i in chosen else _R for i in range(count))
