"""Follows the batch dimension through the IR: whether samples interact, and what the loss is the mean of."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from shardwise.graph.ir import STORED, UPDATE, Op, OpSignature, Role, StepIR, Weighting
from shardwise.graph.ir.weighting import ADDING, REDUCING, SCALING
from shardwise.layout import Partial, Placement, Shard
from shardwise.rules.call import Spec
from shardwise.rules.strategy import Strategy

# --- Splitting the batch ---

_COUNTING = ("arange", "linspace", "eye")  # these make a row's result depend on its position in the batch
_ROUTING = ("arange", "histc", "_grouped_mm")
_BY_POSITION = ("split", "slice", "select", "unbind", "flip", "roll", "cat", "unfold")
_INDEXING = ("index", "gather", "scatter")  # and all whose names begin so


@dataclass(frozen=True)
class RowSplit:
    strategies: dict[int, int]
    """For each operator that the rows reach, its strategy that splits them."""
    independent: bool
    """Whether no row affects another's part in the loss, nor any buffer."""
    unsplit: frozenset[int] = frozenset()
    """The operators that the rows reach, and that have no strategy for them."""


def find_row_split(ir: StepIR, rows: int) -> RowSplit:
    """What data parallelism does to each operator, and whether the batch's rows interact.

    It propagates the split of the batch's first dimension along every edge, forwards and backwards.
    """
    chosen: dict[int, int] = {}
    placed: dict[int, Placement] = {}
    unsplit: set[int] = set()
    pending: list[tuple[int, Placement]] = [
        (op.results[0], Shard(0))
        for op in ir.ops
        if op.role is Role.BATCH and op.signature.tensors[0].shape[:1] == (rows,) and rows > 1
    ]
    independent = bool(pending) and not any(op.name.startswith(UPDATE) for op in ir.ops)
    for value, shard in pending:
        if value in placed:
            unsplit |= set() if placed[value] == shard else {ir.makers[value][0]}
            continue
        placed[value] = shard
        for index, place in (ir.makers[value], *ir.readers[value]):
            op = ir.ops[index]
            if index not in chosen and (found := _strategy_with(op.signature, place, shard)) is not None:
                chosen[index] = found
                tensors = zip(
                    op.operands + op.results, op.signature.strategies[found].placements, strict=True
                )
                pending += [(each, p) for each, p in tensors if isinstance(p, Shard)]
            fits = index in chosen and op.signature.strategies[chosen[index]].placements[place] == shard
            if not fits or op.signature.name.startswith(_COUNTING):
                unsplit.add(index)
    return RowSplit(chosen, independent and not (unsplit or totals_mix_rows(ir, chosen)), frozenset(unsplit))


def only_routes(ir: StepIR, split: RowSplit) -> bool:
    """Whether the rules lose track of the rows only where they are routed or looked up by their own values.

    Anything else, such as `flip(0)` or `chunk(2)`, mixes them even if no value shows it yet.
    """
    everything = range(len(ir.ops))

    def routes(op: Op) -> bool:
        name = op.signature.name.partition(".")[0]
        if op.signature.rule is None or name in _ROUTING:
            return True
        if not name.startswith(_INDEXING):
            has_values = any(each.dtype.is_floating_point for each in op.signature.tensors)
            return not (has_values or name.startswith(_BY_POSITION))
        indices = [each for each in op.operands[1:] if not ir.spec(each).dtype.is_floating_point]
        makers = ir.ancestors(indices[:1], everything).values()
        is_computed = any(each.role is Role.BATCH for each in makers)
        return is_computed or all(_keeps_numbers(each.signature) for each in makers)

    return all(routes(ir.ops[index]) for index in split.unsplit if not ir.ops[index].backward)


def _keeps_numbers(signature: OpSignature) -> bool:
    """Whether it is `arange`, or a view or copy."""
    rule = signature.rule
    return rule is None or rule.call.op.is_view or signature.name.startswith(("arange", "_to_copy", "clone"))


def with_rows(ir: StepIR, split: RowSplit, rows: int, fewer: int) -> StepIR:
    """`ir` as it would be for `fewer` of its independent `rows`. Fit for pricing, but not for running."""
    shrunk = functools.cache(_shrunk)  # Operators that shared a signature still do.
    ops = list(ir.ops)
    for index, strategy in split.strategies.items():
        ops[index] = ops[index]._replace(signature=shrunk(ops[index].signature, strategy, rows, fewer))
    return replace(ir, ops=tuple(ops))


def _is_linear_in(signature: OpSignature, places: list[int]) -> bool:
    """Whether an operator is linear in these operands together, and so accepts them as partial sums."""
    return signature.rule is None or any(
        all(s.inputs[at] == Partial() for at in places) for s in signature.strategies
    )


def _strategy_with(signature: OpSignature, place: int, shard: Placement) -> int | None:
    if signature.role in STORED:
        return None
    return next((i for i, each in enumerate(signature.strategies) if each.placements[place] == shard), None)


def totals_mix_rows(ir: StepIR, chosen: dict[int, int]) -> bool:
    """Whether forward applies a total over all rows to each of them, as BatchNorm does, or does more with
    totals than add them up, as a loss on a covariance does. `adds_up` judges what is done to scalars."""
    totals: set[int] = set()
    for index, op in enumerate(ir.ops):
        if op.backward:
            break
        if places := [place for place, value in enumerate(op.operands) if value in totals]:
            not_scalar = [place for place in places if op.signature.tensors[place].shape]
            if index in chosen or not _is_linear_in(op.signature, not_scalar):
                return True
            totals.update(op.results)
        elif index in chosen:
            for value, placement in zip(
                op.results, op.signature.strategies[chosen[index]].outputs, strict=True
            ):
                if isinstance(placement, Partial):
                    if placement != Partial() and ir.spec(value).shape:
                        return True
                    totals.add(value)
    return False


def _shrunk(signature: OpSignature, strategy: int, rows: int, fewer: int) -> OpSignature:
    by_rows = signature.strategies[strategy].placements

    def spec(old: Spec, row: Placement) -> Spec:
        sizes = (
            size // rows * fewer if isinstance(row, Shard) and dim == row.dim else size
            for dim, size in enumerate(old.shape)
        )
        return Spec(tuple(sizes), old.dtype)

    def placement(old: Placement, row: Placement) -> Placement:
        if isinstance(old, Shard) and isinstance(row, Shard) and old.dim == row.dim:
            if old.groups % (row.groups * rows) == 0:
                return replace(old, groups=old.groups // rows * fewer)
            if old.block % (row.block * rows) == 0:
                return replace(old, block=old.block // rows * fewer)
        return old

    def shrink(old: Strategy) -> Strategy:
        new = tuple(map(placement, old.placements, by_rows))
        return Strategy(new[: signature.arity], new[signature.arity :], old.split)

    return replace(
        signature,
        tensors=tuple(map(spec, signature.tensors, by_rows)),
        strategies=tuple(map(shrink, signature.strategies)),
        portion=signature.portion * fewer / rows,
    )


# --- What the loss is the mean of ---


def adds_up(whole: StepIR, split: RowSplit, part: StepIR) -> bool:
    """Whether a loss is made up of those of its micro-batches, such as `part`, as its weighting says.

    A mean is not if it sums the rows first, computes with their number, or is more than scaled.
    Where a weight is given, a sum may be divided by anything, which is taken to be that weight.
    """
    if whole.weighting is Weighting.GIVEN:
        return _is_mean_of_rows(_loss_ancestors(whole, _all_but_divisor), split, is_weighted=True)
    ancestors = _loss_ancestors(whole)
    if whole.weighting in (Weighting.COUNTED, Weighting.CLAMPED, Weighting.SUMS):
        if not _only_sums(ancestors, split):
            return False
    elif whole.weighting is Weighting.RESCALED:
        if any(whole.spec(value).shape for op in _reducing(ancestors, split) for value in op.results):
            return False
    elif whole.weighting not in (Weighting.TARGETS, Weighting.ROWS, Weighting.ASSUMED):
        return False
    if whole.weighting in (Weighting.ROWS, Weighting.ASSUMED) and not _is_mean_of_rows(ancestors, split):
        return False
    return _numbers(ancestors.values()) == _numbers(_loss_ancestors(part).values())


def updates_from_batch(ir: StepIR) -> list[str]:
    """The inputs, such as BatchNorm's statistics, whose new values are computed from the batch."""
    return [
        op.name.removeprefix(UPDATE)
        for op in ir.ops
        if op.name.startswith(UPDATE)
        and any(each.role is Role.BATCH for each in ir.ancestors(op.operands, range(len(ir.ops))).values())
    ]


def divides_by_rows(whole: StepIR, split: RowSplit, part: StepIR, share: float) -> bool:
    """Whether a loss is sums that are each divided once by a multiple of the number of rows, and so a mean.

    `part` has this `share` of the rows.
    """
    ancestors = _loss_ancestors(whole)
    ours, theirs = _numbers(ancestors.values()), _numbers(_loss_ancestors(part).values())
    varying = ours - theirs
    if whole.weighting is not Weighting.SUMS or not _only_sums(ancestors, split):
        return False
    if {(name, round(value * share, 6)) for name, value in varying} != theirs - ours:
        return False
    divisions = [op for op in ancestors.values() if _numbers([op]) & varying]
    before = whole.ancestors([value for op in divisions for value in op.operands], range(len(whole.ops)))
    after = _loss_ancestors(whole, lambda op: () if op in divisions else op.operands)
    return (
        all(op.signature.name.startswith("div.") and not op.signature.tensors[0].shape for op in divisions)
        and not any(op in divisions for op in before.values())
        and not any(index in split.strategies for index in after)
    )


def totals_are_over_rows(whole: StepIR, part: StepIR) -> bool:
    """Whether each tensor that the loss reduces from the batch to a scalar shrinks with the rows.

    One that does not may be a total itself, as a router's load is. This needs no operator's rule.
    """
    ours, theirs = _reduced_shapes(whole), _reduced_shapes(part)
    return len(ours) == len(theirs) and all(map(operator.ne, ours, theirs))


def _reduced_shapes(ir: StepIR) -> list[list[tuple[object, ...]]]:
    of_batch: set[int] = set()
    found: list[list[tuple[object, ...]]] = []
    for _, op in sorted(_loss_ancestors(ir).items()):
        shapes: list[tuple[object, ...]] = [ir.spec(each).shape for each in op.operands if each in of_batch]
        if shapes or (op.role is Role.BATCH and op.signature.tensors[0].shape):
            of_batch.update(op.results)
        if any(shapes) and not any(ir.spec(each).shape for each in op.results):
            found.append(shapes)
    return found


def _reducing(ops: Mapping[int, Op], split: RowSplit) -> list[Op]:
    """Those that reduce over the rows."""
    return [
        op
        for index, op in ops.items()
        if index in split.strategies
        and any(isinstance(p, Partial) for p in op.signature.strategies[split.strategies[index]].outputs)
    ]


def _only_sums(ops: Mapping[int, Op], split: RowSplit) -> bool:
    return {op.signature.rule and op.signature.rule.reduction for op in _reducing(ops, split)} == {"sum"}


def _is_mean_of_rows(ops: Mapping[int, Op], split: RowSplit, *, is_weighted: bool = False) -> bool:
    means: set[int] = set()
    for index, op in sorted(ops.items()):
        signature = op.signature
        operands = _all_but_divisor(op) if is_weighted else op.operands
        if places := [place for place, value in enumerate(operands) if value in means]:
            # Adding a constant to each part spoils a sum, but not a mean.
            is_scaled = signature.name in SCALING and places == [0]
            if not (is_scaled or signature.name in ADDING | REDUCING or _is_linear_in(signature, places)):
                return False
            means.update(op.results)
        elif (strategy := split.strategies.get(index)) is not None and any(
            isinstance(placement, Partial) for placement in signature.strategies[strategy].outputs
        ):
            if signature.rule and signature.rule.reduction != "mean" and not is_weighted:
                return False
            means.update(op.results)
    return True


def _all_but_divisor(op: Op) -> Sequence[int]:
    return op.operands[:1] if op.signature.name == "div.Tensor" else op.operands


def _loss_ancestors(
    ir: StepIR, through: Callable[[Op], Sequence[int]] = lambda op: op.operands
) -> dict[int, Op]:
    loss = next(op for op in ir.ops if op.role is Role.OUTPUT and op.name == "loss")
    return ir.ancestors(loss.operands, range(len(ir.ops)), through)


def _numbers(ops: Iterable[Op]) -> set[tuple[str, float]]:
    """The Python numbers that elementwise operators compute with."""
    return {
        (op.signature.name, value)
        for op in ops
        if (rule := op.signature.rule) and torch.Tag.pointwise in rule.call.op.tags
        for name, value in rule.call.named.items()
        if isinstance(value, int | float) and value == value and (name, value) != ("alpha", 1)
    }
