"""Finds what one rank runs for an operator on tensors of a global batch, from the planner's rules.

The answer depends only on shapes, strides and placements, so every rank finds the same one, and it is cached.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from shardwise._torch.operators import Operator, bind
from shardwise._torch.tracing import fake_tensors
from shardwise._torch.tree import map_leaves
from shardwise.layout import Mesh, Partial, Placement, Replicate, Shard, ShardSpec
from shardwise.rules import Call, Share, parse
from shardwise.rules.decomposition import SPLIT_SOFTMAX, expansion
from shardwise.rules.local import share_call, tensors_in
from shardwise.rules.registry import rule_for
from shardwise.rules.rule import Dim, Rule, elementwise
from shardwise.rules.strategy import Split, Strategy, admits, splitting, strategies

Where: TypeAlias = ShardSpec | Partial | None
"""How a tensor lies over the ranks. None is a plain tensor, which is the same on all."""
Operand: TypeAlias = tuple[torch.Size, tuple[int, ...], int, torch.dtype, torch.device, Where]
"""A tensor's shape, strides, storage offset, dtype, device and placement."""

_FEW = 64
"""So many elements, such as a stack of losses, take no longer to sum over the ranks than one."""
_LIKE_SCORES = (
    torch.ops.aten.multi_margin_loss_backward.default,
    torch.ops.aten.multilabel_margin_loss_backward.default,
)
"""Torch cannot give the shapes of these gradients without data."""


class LocalCall(NamedTuple):
    output: Any
    """What the operator returns for the whole batch, with meta tensors."""
    expansion: Callable[..., Any] | None = None
    """The same operator in terms of simpler ones, which can be split further."""
    run: Callable[..., Any] | None = None
    """From this rank's pieces of the operands to its pieces of the results. None if they must be gathered."""
    operands: tuple[Where, ...] = ()
    results: tuple[Where, ...] = ()


@functools.lru_cache(maxsize=8192)
def local_call(
    op: Operator,
    arguments: tuple[Any, ...],
    operands: tuple[Operand, ...],
    rank: int,
    ranks: int,
    default_dtype: torch.dtype,
) -> LocalCall | None:
    """`arguments` has one entry for each parameter, as `batch_dispatch` freezes them. The results' dtypes may
    depend on `default_dtype`, so it is part of the cache's key.

    Returns None where only running the operator shows what it returns, as for `nonzero`, or that it fails.
    """
    try:
        with fake_tensors():
            fakes = (_empty(operand, operand[4]) for operand in operands)
            args, kwargs = bind(op, [_thaw(each, lambda: next(fakes)) for each in arguments])
            output = torch.empty_like(args[1]) if op in _LIKE_SCORES else op(*args, **kwargs)
    except Exception:
        return None
    if any(each.layout is not torch.strided for each in tensors_in(output)):
        return None
    call = Call.of(op, args, kwargs, output)
    output = map_leaves(lambda leaf: _as_meta(leaf) if isinstance(leaf, Tensor) else leaf, output)
    given = [operand[5] for operand in operands]
    specs = [each for each in given if isinstance(each, ShardSpec)]
    if specs and (function := expansion(call)):
        return LocalCall(output, expansion=function)
    if call.name in SPLIT_SOFTMAX and any(each.dim == call["dim"] % call.results[0].ndim for each in specs):
        return LocalCall(output, expansion=SPLIT_SOFTMAX[call.name])  # As for CLIP's transposed similarities.
    rule = _rule(call)
    if not (rule and (found := _by_rows(rule, given) or _by_terms(rule, given))):
        return LocalCall(output)

    strategy, items = found
    needs, results = ([_where(each, items) for each in side] for side in (strategy.inputs, strategy.outputs))
    if op.is_view and not all(isinstance(each, type(given[0])) for each in results):
        return LocalCall(output)  # The result would not share the operand's memory.
    share = _Share(rule, strategy, items, results, rank, ranks)
    return LocalCall(output, None, share_call(share), tuple(needs), tuple(results))


def _rule(call: Call) -> Rule | None:
    tags = call.op.tags
    if torch.Tag.view_copy in tags or not call.results:
        return None  # Some of those rules return views, which only a graph can allow.
    if rule := rule_for(call):
        return rule
    is_elementwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return parse(call, elementwise(call)) if is_elementwise else None


def _by_rows(rule: Rule, given: Sequence[Where]) -> tuple[Strategy, ShardSpec | None] | None:
    """The strategy that leaves the largest split operand as it is, and how it splits its factor."""
    tensors = rule.call.tensors
    for at in sorted(range(len(given)), key=lambda at: -math.prod(tensors[at].shape)):
        if isinstance(spec := given[at], ShardSpec) and (found := _factor(rule.operands[at][spec.dim], spec)):
            name, items = found
            strategy = splitting(rule, Split(name, items.groups))
            if all(admits(each.dtype, p) for each, p in zip(tensors, strategy.placements, strict=True)):
                return strategy, items
    return None


def _factor(dim: Dim, spec: ShardSpec) -> tuple[str, ShardSpec] | None:
    """The factor of a dimension at whose items `spec` cuts, and `spec` in terms of those items."""
    for at, factor in enumerate(dim):
        outer, inner = (math.prod(each.size for each in side) for side in (dim[:at], dim[at + 1 :]))
        if factor.name != "_" and spec.groups % outer == 0 and all(size % inner == 0 for size in spec.sizes):
            return factor.name, ShardSpec(
                tuple(size // inner for size in spec.sizes), 0, spec.groups // outer
            )
    return None


def _by_terms(rule: Rule, given: Sequence[Where]) -> tuple[Strategy, None] | None:
    """The strategy that leaves partial sums as they are, unless that would leave more to sum later."""
    if any(isinstance(each, ShardSpec) for each in given):
        return None
    elements = sum(math.prod(each.shape) for each, at in zip(rule.call.operands, given, strict=True) if at)
    if any(math.prod(each.shape) > max(elements, _FEW) for each in rule.call.results):
        return None
    for strategy in strategies(rule):
        is_kept = all(need == Partial() for need, at in zip(strategy.inputs, given, strict=True) if at)
        if is_kept and set(strategy.placements) <= {Partial(), Replicate()}:
            return strategy, None
    return None


def _where(placement: Placement, items: ShardSpec | None) -> Where:
    if isinstance(placement, Shard) and items:
        sizes = tuple(size * placement.block for size in items.sizes)
        return ShardSpec(sizes, placement.dim, placement.groups)
    return placement if isinstance(placement, Partial) else None


class _Share(Share):
    """A share of a factor that is split in explicit sizes, of which any may be empty."""

    def __init__(
        self,
        rule: Rule,
        strategy: Strategy,
        items: ShardSpec | None,
        results: Sequence[Where],
        rank: int,
        ranks: int,
    ) -> None:
        # What only one rank may add to a sum is left to the first that has items.
        first = next(at for at, size in enumerate(items.sizes) if size) if items else 0
        super().__init__(rule, [strategy], Mesh.of(dp=ranks), (rank - first) % ranks)
        self._items, self._shard = items, rank
        self.result_shapes = [
            where.shard_shape(each.shape, rank) if isinstance(where, ShardSpec) else each.shape
            for each, where in zip(rule.call.results, results, strict=True)
        ]

    def size(self, factor: str) -> int:
        if self._items and factor in self.splits:
            return self._items.groups * self._items.sizes[self._shard]
        return super().size(factor)

    def indices(self, factor: str, device: torch.device) -> Tensor:
        assert self._items is not None
        return self._items.take(torch.arange(self._items.length, device=device), self._shard)


def _thaw(frozen: Any, tensor: Callable[[], Tensor]) -> Any:
    kind, value = frozen
    if kind is Tensor:
        return tensor()
    if kind is list:
        return [_thaw(each, tensor) for each in value]
    return float(value) if kind is float else value


def _empty(operand: Operand, device: torch.device | str) -> Tensor:
    shape, strides, offset, dtype, *_ = operand
    span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(span, dtype=dtype, device=device).as_strided(shape, strides, offset)


def _as_meta(fake: Tensor) -> Tensor:
    return _empty(
        (fake.shape, fake.stride(), int(fake.storage_offset()), fake.dtype, fake.device, None), "meta"
    )
