"""The call that one rank makes under a strategy. The validator proves this function; programs run it."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tree import leaves
from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate, Shard, local_boxes, local_shape
from shardwise.layout.execute import Group
from shardwise.layout.local import extremes, local_indices
from shardwise.rules.call import Spec, is_symbolic, mapped
from shardwise.rules.rule import Dim, Factor, Rule
from shardwise.rules.strategy import Split, Strategy, conflict, layouts, rule_under


class Share:
    """One rank's part of a call. A kernel takes it as its first argument."""

    def __init__(
        self, rule: Rule, axes: Sequence[Strategy], mesh: Mesh, rank: int, groups: Sequence[Group] = ()
    ) -> None:
        """`groups` joins the ranks along each axis. Only an exchange needs them."""
        rule = rule_under(rule, axes)
        self.op, self.call = rule.call.op, rule.call
        self._rule, self._axes, self._mesh, self._rank = rule, axes, mesh, rank
        self._exchanging = next((axis for axis, each in enumerate(axes) if each.exchanges), None)
        if self._exchanging is not None and not groups:
            raise UsageError(f"Under {axes[self._exchanging]}, {rule.call} needs the ranks' communicators.")
        self.group = None if self._exchanging is None else groups[self._exchanging]
        """The ranks with which this one exchanges, if it does."""
        self.operand_layouts, self.result_layouts = layouts(axes)
        self.result_shapes = [
            local_shape(spec.shape, layout, mesh, rank)
            for spec, layout in zip(rule.call.results, self.result_layouts, strict=True)
        ]
        by_axis = [_factors_split(strategy.split) for strategy in axes]
        # The layout of each split factor, were it a vector.
        self.splits: dict[str, Layout] = {
            name: tuple(own.get(name, Replicate()) for own in by_axis) for each in by_axis for name in each
        }
        self._indices: dict[tuple[str, torch.device], Tensor] = {}

    def length(self, factor: str) -> int:
        """How many items a factor has in all."""
        return self._rule.factors[factor].size

    def size(self, factor: str) -> int:
        """How many of a factor's items this rank holds."""
        whole = self._rule.factors[factor].size
        if factor not in self.splits:
            return whole
        return local_shape([whole], self.splits[factor], self._mesh, self._rank)[0]

    def fraction(self, factors: Iterable[str]) -> float:
        """The part of these factors' items, taken together, that this rank holds."""
        return math.prod(self.size(name) / self._rule.factors[name].size for name in factors)

    def is_first(self, factor: str) -> bool:
        """Whether this is the first rank along each axis that splits `factor`. Its share is never empty."""
        along = zip(self.splits.get(factor, ()), self._mesh.coordinates(self._rank), strict=False)
        return not any(index for placement, index in along if isinstance(placement, Shard))

    def indices(self, factor: str, device: torch.device) -> Tensor:
        """Which of a split factor's items this rank holds, in rising order."""
        if (factor, device) not in self._indices:
            whole = self._rule.factors[factor].size
            held = local_indices(whole, 0, self.splits[factor], self._mesh, self._rank)
            self._indices[factor, device] = held.to(device)
        return self._indices[factor, device]

    def spans(self, factor: str) -> list[range]:
        """The items that each rank of `group` holds, or else this one, of a factor that has no groups."""
        whole, mesh = self._rule.factors[factor].size, self._mesh
        layout = self.splits.get(factor, (Replicate(),) * len(mesh.shape))
        peers = [self._rank] if self._exchanging is None else mesh.peers(self._rank, self._exchanging)
        boxes = (local_boxes([whole], layout, mesh, peer) for peer in peers)
        return [
            range(own[0].start[0], own[0].start[0] + own[0].size[0]) if own else range(0) for own in boxes
        ]

    def locate(self, factor: str, items: Tensor) -> tuple[Tensor, Tensor]:
        """Where `items` of a split factor lie in this rank's piece, and which lie on other ranks.

        An item that is out of range stays so, and the operator refuses it as it would on one device.
        """
        held = self.indices(factor, items.device)
        positions = torch.searchsorted(held, items.contiguous()).clamp_(max=len(held) - 1)
        valid = (items >= 0) & (items < self.length(factor))
        return torch.where(valid, positions, items), valid & (held[positions] != items)


def _factors_split(split: Split | None) -> dict[str, Placement]:
    if split is None:
        return {}
    own: dict[str, Placement] = {split.factor: Shard(0, split.groups, split.block)}
    return own | {split.partner: Shard(0)} if split.partner else own


class RowShare(Share):
    """A rank's part of one micro-batch of a call. `axes` are for the micro-batch's sizes."""

    def __init__(
        self,
        rule: Rule,
        axes: Sequence[Strategy],
        mesh: Mesh,
        rank: int,
        split: Split,
        rows: int,
        own: range,
        groups: Sequence[Group] = (),
    ) -> None:
        """`split` reads one of the rule's factors as so many `rows`, of which the micro-batch has `own`."""
        rule = rule_under(rule, axes)
        self._factor, self._portion, self._is_first = split.factor, len(own) / rows, not own.start
        self._whole = rule.factors[split.factor].size
        self._items = (split.groups, rows, split.block), slice(own.start, own.stop)
        super().__init__(
            _with_size(rule, split.factor, self._whole // rows * len(own)), axes, mesh, rank, groups
        )
        self.splits.setdefault(split.factor, (Replicate(),) * len(axes))

    def fraction(self, factors: Iterable[str]) -> float:
        factors = list(factors)
        return super().fraction(factors) * (self._portion if self._factor in factors else 1)

    def is_first(self, factor: str) -> bool:
        return super().is_first(factor) and (self._is_first or factor != self._factor)

    def indices(self, factor: str, device: torch.device) -> Tensor:
        held = super().indices(factor, device)
        if factor != self._factor:
            return held
        shape, own = self._items
        return torch.arange(self._whole, device=device).view(shape)[:, own].flatten()[held]

    def length(self, factor: str) -> int:
        return self._whole if factor == self._factor else super().length(factor)


def _with_size(rule: Rule, name: str, size: int) -> Rule:
    """The rule, and the results of its call, with another size for one factor."""
    before = rule.factors[name].size

    def resized(dim: Dim) -> Dim:
        return tuple([Factor(name, size) if each.name == name else each for each in dim])

    def result(spec: Any) -> Any:
        if not isinstance(spec, Spec) or not (dims := next(results)):
            return spec
        has = (any(each.name == name for each in dim) for dim in dims)
        return Spec(
            tuple([n // before * size if it else n for n, it in zip(spec.shape, has, strict=True)]),
            spec.dtype,
        )

    results = iter(rule.results)
    return replace(
        rule,
        call=replace(rule.call, output=mapped(result, rule.call.output)),
        operands=tuple(tuple(map(resized, dims)) for dims in rule.operands),
        results=tuple(dims and tuple(map(resized, dims)) for dims in rule.results),
        resized=tuple((argument, dim and resized(dim)) for argument, dim in rule.resized),
    )


def local_call(
    rule: Rule, axes: Sequence[Strategy], mesh: Mesh, rank: int, groups: Sequence[Group] = ()
) -> Callable[..., Any]:
    """A function from `rank`'s pieces of the operands to what the operator returns, in pieces.

    `axes` holds one of the rule's strategies for each mesh axis. Build it once and call it every step.
    """
    if any(is_symbolic(size) for spec in rule.call.tensors for size in spec.shape):
        raise UsageError(f"{rule.call} has symbolic sizes. Give its rule and strategies numbers with `at`.")
    if reason := conflict(rule, axes, mesh):
        chosen = " and ".join(f"({strategy})" for strategy in axes)
        raise UsageError(f"{rule.call} cannot run as {chosen} on mesh {mesh}: {reason}. Choose others.")
    return share_call(Share(rule, axes, mesh, rank, groups))


def share_call(share: Share) -> Callable[..., Any]:
    """As `local_call`, for a share whose strategies are known to fit."""
    rule, axes = share._rule, share._axes
    if share.group is None and _is_idle(rule, axes, share):
        return functools.partial(_identities, share)

    sizes = {
        name: share.result_shapes[0]
        if dim is None
        else math.prod(factor.size if factor.name == "_" else share.size(factor.name) for factor in dim)
        for name, dim in rule.resized
    }
    call = rule.call.replacing(**sizes) if sizes else rule.call
    function = functools.partial(rule.kernel, share) if rule.kernel else call.op
    added_elsewhere = {
        operand
        for strategy, index in zip(axes, share._mesh.coordinates(share._rank), strict=True)
        if index and Partial("sum") in strategy.outputs
        for operand in rule.once
        if strategy.inputs[operand] == Replicate()
    }
    weights = _weights(rule, share)

    def run(*pieces: Tensor) -> Any:
        operands = [piece.contiguous() for piece in pieces] if rule.dense else list(pieces)
        for operand in added_elsewhere:
            operands[operand] = torch.zeros_like(operands[operand])
        args, kwargs = call.bind(operands)
        output = function(*args, **kwargs)
        if weights:
            weight = iter(weights)
            output = mapped(lambda leaf: leaf * next(weight) if isinstance(leaf, Tensor) else leaf, output)
        return output

    return run


def _weights(rule: Rule, share: Share) -> list[float]:
    """What turns each local mean into a term of the whole mean. Empty if there is none."""
    if rule.reduction != "mean":
        return []
    weights = []
    for dims in rule.results:
        kept = share.splits if dims is None else {factor.name for dim in dims for factor in dim}
        weights.append(share.fraction(name for name in share.splits if name not in kept))
    return weights if any(weight != 1 for weight in weights) else []


def _is_idle(rule: Rule, axes: Sequence[Strategy], share: Share) -> bool:
    """Whether an empty share settles every result. Many operators refuse empty tensors, or crash."""
    return bool(rule.operands) and any(
        strategy.split
        and share.size(strategy.split.factor) == 0
        and all(
            dims is None or p != Replicate() for dims, p in zip(rule.results, strategy.outputs, strict=True)
        )
        for strategy in axes
    )


def _identities(share: Share, *pieces: Tensor) -> Any:
    """The output of an idle rank: empty shards, and partial values that change nothing."""
    device = share.call.named.get("device") or max(pieces, key=Tensor.dim).device
    each = zip(share.result_shapes, share.result_layouts, strict=True)

    def identity(spec: Any) -> Any:
        if not isinstance(spec, Spec):
            return spec
        shape, layout = next(each)
        least, greatest = extremes(spec.dtype)
        value = least if Partial("max") in layout else greatest if Partial("min") in layout else 0
        return torch.full(shape, value, dtype=spec.dtype, device=device)

    return mapped(identity, share.call.output)


def tensors_in(output: Any) -> list[Tensor]:
    """The results in what an operator returned, in the order of a strategy's outputs."""
    return [leaf for leaf in leaves(output) if isinstance(leaf, Tensor)]
