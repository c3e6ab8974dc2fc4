"""Follows the batch dimension through the IR, and shrinks it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardwise.graph.ir import STORED, OpSignature, Role, StepIR
from shardwise.layout import Placement, Shard
from shardwise.rules.call import Spec
from shardwise.rules.strategy import Strategy


@dataclass(frozen=True)
class RowSplit:
    strategies: dict[int, int]
    """For each operator that the rows reach, its strategy that splits them."""
    unsplit: frozenset[int]
    """The operators that the rows reach, and that have no strategy for them."""


def leading_rows(ir: StepIR, rows: int) -> dict[str, int]:
    """Takes each tensor of the batch that begins with so many entries to have the rows there."""
    return {
        op.name: 0 for op in ir.ops if op.role is Role.BATCH and op.signature.tensors[0].shape[:1] == (rows,)
    }


def find_row_split(ir: StepIR, dims: Mapping[str, int]) -> RowSplit:
    """What data parallelism does to each operator. `dims` says where the batch's tensors have their rows.

    It propagates their split along every edge, forwards and backwards.
    """
    chosen: dict[int, int] = {}
    placed: dict[int, Placement] = {}
    unsplit: set[int] = set()
    fields = (op for op in ir.ops if op.role is Role.BATCH and op.name in dims)
    pending: list[tuple[int, Placement]] = [
        (op.results[0], Shard(dims[op.name]))
        for op in fields
        if op.signature.tensors[0].shape[dims[op.name]] != 1
    ]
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
            if not fits:
                unsplit.add(index)
    return RowSplit(chosen, frozenset(unsplit))


def _strategy_with(signature: OpSignature, place: int, shard: Placement) -> int | None:
    if signature.role in STORED:
        return None
    return next((i for i, each in enumerate(signature.strategies) if each.placements[place] == shard), None)


class Fewer(NamedTuple):
    """Shrinks what has all the `rows` to what has only so many. `row` is a tensor's placement by rows."""

    rows: int
    fewer: int

    def spec(self, whole: Spec, row: Placement) -> Spec:
        if not isinstance(row, Shard):
            return whole
        sizes = (
            size // self.rows * self.fewer if dim == row.dim else size for dim, size in enumerate(whole.shape)
        )
        return Spec(tuple(sizes), whole.dtype)

    def placement(self, whole: Placement, row: Placement) -> Placement:
        if isinstance(whole, Shard) and isinstance(row, Shard) and whole.dim == row.dim:
            if whole.groups % (row.groups * self.rows) == 0:
                return replace(whole, groups=whole.groups // self.rows * self.fewer)
            if whole.block % (row.block * self.rows) == 0:
                return replace(whole, block=whole.block // self.rows * self.fewer)
        return whole

    def strategy(self, whole: Strategy, by_rows: Strategy) -> Strategy:
        placements, split = tuple(map(self.placement, whole.placements, by_rows.placements)), whole.split
        if split and by_rows.split and split.factor == by_rows.split.factor:
            own = self.placement(*(Shard(0, each.groups, each.block) for each in (split, by_rows.split)))
            assert isinstance(own, Shard)
            split = replace(split, groups=own.groups, block=own.block)
        return Strategy(placements[: len(whole.inputs)], placements[len(whole.inputs) :], split)

    def signature(self, whole: OpSignature, by_rows: Strategy) -> OpSignature:
        return replace(
            whole,
            tensors=tuple(map(self.spec, whole.tensors, by_rows.placements)),
            strategies=tuple(self.strategy(each, by_rows) for each in whole.strategies),
            portion=whole.portion * self.fewer / self.rows,
        )


def with_rows(ir: StepIR, fewer: Fewer) -> StepIR:
    """A micro-batch's `ir` with its own sizes. It is for pricing, since its rules keep the whole's."""
    shrunk = {each: fewer.signature(each, each.by_rows) if each.by_rows else each for each in ir.signatures}
    return replace(ir, ops=tuple(op._replace(signature=shrunk[op.signature]) for op in ir.ops))
