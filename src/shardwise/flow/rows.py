"""Follows the batch's rows through a flow: what data parallelism does, and whether rows interact."""

from dataclasses import dataclass, replace

from shardwise.flow.flow import STORED, UPDATE, Flow, Form, Role
from shardwise.layout import Partial, Placement, Shard
from shardwise.rules.call import Spec
from shardwise.rules.strategy import Strategy

_COUNTING = ("arange", "linspace", "eye")  # these tell a row where in the batch it is


@dataclass(frozen=True)
class RowSplit:
    strategies: dict[int, int]
    """For each operator that the rows reach, its strategy that splits them."""
    independent: bool
    """Whether no row affects another's part in the loss, nor any buffer."""


def split_rows(flow: Flow, rows: int) -> RowSplit:
    """Spreads the split of the batch's first dimension along every edge, forwards and backwards."""
    chosen: dict[int, int] = {}
    placed: dict[int, Placement] = {}
    pending: list[tuple[int, Placement]] = [
        (op.results[0], Shard(0))
        for op in flow.ops
        if op.form.role is Role.BATCH and op.form.tensors[0].shape[:1] == (rows,) and rows > 1
    ]
    independent = bool(pending) and not any(op.name.startswith(UPDATE) for op in flow.ops)
    for value, shard in pending:
        if value in placed:
            independent &= placed[value] == shard
            continue
        placed[value] = shard
        for index, place in (flow.makers[value], *flow.readers[value]):
            op = flow.ops[index]
            if index not in chosen and (found := _strategy_with(op.form, place, shard)) is not None:
                chosen[index] = found
                tensors = zip(op.operands + op.results, op.form.strategies[found].placements, strict=True)
                pending += [(each, p) for each, p in tensors if isinstance(p, Shard)]
            fits = index in chosen and op.form.strategies[chosen[index]].placements[place] == shard
            independent &= fits and not op.form.name.startswith(_COUNTING)
    return RowSplit(chosen, independent and not _totals_mix_rows(flow, chosen))


def with_rows(flow: Flow, split: RowSplit, rows: int, fewer: int) -> Flow:
    """`flow` as it would be for `fewer` of its independent `rows`. Fit for pricing, but not for running."""
    forms: dict[tuple[Form, int], Form] = {}
    ops = list(flow.ops)
    for index, strategy in split.strategies.items():
        if (key := (ops[index].form, strategy)) not in forms:
            forms[key] = _shrunk(*key, rows, fewer)
        ops[index] = ops[index]._replace(form=forms[key])
    return replace(flow, ops=tuple(ops))


def takes_terms(form: Form, places: list[int]) -> bool:
    """Whether an operator is linear in these operands together, and so takes the terms of their sums."""
    return form.rule is None or any(all(s.inputs[at] == Partial() for at in places) for s in form.strategies)


def _strategy_with(form: Form, place: int, shard: Placement) -> int | None:
    if form.role in STORED:
        return None
    return next((i for i, each in enumerate(form.strategies) if each.placements[place] == shard), None)


def _totals_mix_rows(flow: Flow, chosen: dict[int, int]) -> bool:
    """Whether forward applies a total over all rows to each of them, as BatchNorm does, or does more with
    totals than add them up, as a loss on a covariance does. `adds_up` judges what is done to scalars."""
    totals: set[int] = set()
    for index, op in enumerate(flow.ops):
        if op.backward:
            break
        if places := [place for place, value in enumerate(op.operands) if value in totals]:
            not_scalar = [place for place in places if op.form.tensors[place].shape]
            if index in chosen or not takes_terms(op.form, not_scalar):
                return True
            totals.update(op.results)
        elif index in chosen:
            for value, placement in zip(op.results, op.form.strategies[chosen[index]].outputs, strict=True):
                if isinstance(placement, Partial):
                    if placement != Partial() and flow.spec(value).shape:
                        return True
                    totals.add(value)
    return False


def _shrunk(form: Form, strategy: int, rows: int, fewer: int) -> Form:
    by_rows = form.strategies[strategy].placements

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
        return Strategy(new[: form.arity], new[form.arity :], old.split)

    return replace(
        form,
        tensors=tuple(map(spec, form.tensors, by_rows)),
        strategies=tuple(map(shrink, form.strategies)),
        portion=form.portion * fewer / rows,
    )
