"""Cuts the IR of a whole batch into micro-batches that give exactly its result, or says why it cannot.

[Note: micro-batches of a graph] They are like the ranks of one more mesh axis, which cannot communicate.
An operator that the rows reach runs on one micro-batch's, by its rule. A sum over the rows is then a partial
sum, which may pass through linear operators into a gradient. Any other use of one is possible only

- before the step, if the batch alone decides it, as it does a count of targets; or
- after the step, if no gradient needs it, as for a metric or the value of the loss itself.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from shardwise._utils.sizes import Symbols
from shardwise.graph.ir import GRADIENT, PRODUCTS, STORED, Op, OpSignature, Role, StepIR
from shardwise.graph.ir.batch_dim import RowSplit
from shardwise.layout import Mesh, Partial, Placement, Replicate
from shardwise.rules.call import Spec
from shardwise.rules.local import local_call, tensors_in
from shardwise.rules.strategy import Strategy

_R, _P = Replicate(), Partial()
_MIXING = (*PRODUCTS, "_softmax", "_log_softmax", "cumsum", "_cdist_forward", "_euclidean_dist")
"""Where one of these needs all the rows, each of its results depends on them."""
_ENDS = (*STORED, Role.BATCH, Role.INPUT)


class Obstacle(NamedTuple):
    reason: str
    is_interaction: bool
    """Whether the rows are sure to interact. Otherwise the rules have only lost track of them."""


@dataclass(frozen=True, eq=False)
class RowCut:
    whole: StepIR
    part: StepIR
    """What each micro-batch runs. It has the whole's sizes, and its signatures say how they are cut."""
    totals: Mapping[str, int]
    """The inputs that `part` has in addition, each with its value in `whole`."""
    pieces: Mapping[str, tuple[int, Placement]]
    """The outputs of `part`: each one's value in `whole`, and how the micro-batches' make that up."""

    @functools.cached_property
    def fields(self) -> dict[str, Placement]:
        """How the batch's tensors are cut."""
        ops = (op for op in self.part.ops if op.role is Role.BATCH)
        return {op.name: by_rows.outputs[0] for op in ops if (by_rows := op.signature.by_rows)}

    def compute(
        self,
        wanted: Mapping[str, int],
        known: dict[int, Tensor],
        read: Callable[[str], Tensor],
        symbols: Symbols,
    ) -> dict[str, Tensor]:
        """Values of `whole`, on this rank alone, from `known` ones and the inputs that `read` gives."""
        ops = _needed(self.whole, wanted.values(), known)
        for op in ops:
            operands: list[Any] = [known.get(each) for each in op.operands]
            results: list[Any]
            if op.role in (Role.BATCH, Role.INPUT):
                results = [read(op.name)]
            elif (rule := op.signature.rule) is None:
                results = operands
            elif operands and operands[0] is None:
                count = _counted_targets(*operands[1:], ignored=rule.call["ignore_index"])
                results = [None, count.to(op.signature.tensors[-1].dtype)]
            else:
                call = local_call(rule.at(symbols), op.signature.strategies[:1], Mesh.of(alone=1), 0)
                results = tensors_in(call(*operands))
            known.update(zip(op.results, results, strict=True))
        return {name: known[value] for name, value in wanted.items()}


def _counted_targets(target: Tensor, weight: Tensor | None = None, *, ignored: int) -> Tensor:
    counted = target != ignored
    return (
        counted if weight is None else weight[(target * counted).clamp(0, len(weight) - 1)] * counted
    ).sum()


def _sources(op: Op, value: int) -> Sequence[int]:
    """The operands that one result depends on. A cross-entropy's count does not need its scores."""
    is_count = op.signature.name.startswith("nll_loss") and not op.backward and value != op.results[0]
    return op.operands[is_count:]


def _needed(ir: StepIR, values: Iterable[int], known: Collection[int]) -> list[Op]:
    """The operators that lead to `values`, in order."""
    pending, seen, found = [each for each in values if each not in known], set[int](), set[int]()
    for value in pending:
        if value not in seen:
            seen.add(value)
            found.add(index := ir.makers[value][0])
            pending += [each for each in _sources(ir.ops[index], value) if each not in known]
    return [ir.ops[index] for index in sorted(found)]


def find_row_cut(ir: StepIR, split: RowSplit) -> RowCut | Obstacle:
    """See [Note: micro-batches of a graph]."""
    if not split.strategies:
        return Obstacle("The batch has no rows", False)
    roots = (
        op for op in ir.ops if op.role is Role.GRADIENT or op.name == "loss" or op.name.startswith(GRADIENT)
    )
    essential = ir.ancestors([op.operands[0] for op in roots], range(len(ir.ops)))
    unsplit = [ir.ops[at] for at in sorted(split.unsplit) if at in essential or ir.ops[at].role in _ENDS]
    # What follows a routing operator may be unsplit only because that is.
    if unsplit and unsplit[0].signature.name.startswith(_MIXING) and _is_real(unsplit[0]):
        return Obstacle(f"The rows interact in {_describe(unsplit[0])}", True)
    if unsplit:
        return Obstacle(f"{_describe(unsplit[0])} cannot be cut by rows", False)
    return _Cutter(ir, split, essential).cut()


def _is_real(op: Op) -> bool:
    return all(each.dtype.is_floating_point for each in op.signature.tensors)


def _describe(op: Op) -> str:
    name = op.name or op.signature.name.partition(".")[0].lstrip("_")
    return f"{name} of {op.module}" if op.module and not op.name else name


class _Cutter:
    def __init__(self, ir: StepIR, split: RowSplit, essential: Collection[int]) -> None:
        """The loss and the gradients need the `essential` operators. Any other may be put off."""
        self._ir, self._unsplit, self._essential = ir, split.unsplit, essential
        self._by_rows = {at: ir.ops[at].signature.strategies[each] for at, each in split.strategies.items()}
        self._placed: dict[int, Placement] = {}
        """How each value lies over the micro-batches, unless it is whole in each."""
        self._deferred: dict[int, Op] = {}
        """The values that are computed after the step, each with the first such operator that led to it."""
        self._ops: list[Op] = []
        self._totals: dict[str, int] = {}
        self._pieces: dict[str, tuple[int, Placement]] = {}
        self._spare = itertools.count(max(ir.makers) + 1)
        self._variant = functools.cache(replace)  # Operators that shared a signature still do.
        self._simple = functools.cache(_simple_signature)

    def cut(self) -> RowCut | Obstacle:
        places = []
        for at, op in enumerate(self._ir.ops):
            places.append(len(self._ops))
            if obstacle := self._row_op(at, op) if at in self._by_rows else self._other_op(op):
                return obstacle
        ops = tuple(op._replace(anchor=places[op.anchor]) if op.anchor >= 0 else op for op in self._ops)
        return RowCut(self._ir, replace(self._ir, ops=ops), self._totals, self._pieces)

    def _row_op(self, at: int, op: Op) -> Obstacle | None:
        given = (None if each in self._deferred else self._placed.get(each, _R) for each in op.operands)
        needs_all = tuple(given) != self._by_rows[at].inputs
        if (needs_all or at in self._unsplit) and at not in self._essential:
            self._defer(op)
            return None
        if needs_all:
            return Obstacle(f"Each row's part in {_describe(op)} depends on a total over all the rows", True)
        strategy, results, totals = self._by_rows[at], list(op.results), []
        for place, (value, placement) in enumerate(zip(op.results, strategy.outputs, strict=True)):
            if isinstance(placement, Partial) and self._is_computed_before(value):
                results[place] = next(self._spare)
                totals.append(value)
            elif placement != _R:
                self._placed[value] = placement
        rule = op.signature.rule
        once = (
            tuple(at for at in rule.once if strategy.inputs[at] == _R)
            if rule and _P in strategy.outputs
            else ()
        )
        signature = self._variant(op.signature, by_rows=strategy, once=once)
        self._ops.append(op._replace(signature=signature, results=tuple(results)))
        for value in totals:
            self._totals[name := f"total {value}"] = value
            source = self._simple(Role.INPUT, self._ir.spec(value), _R)
            self._ops.append(op._replace(signature=source, operands=(), results=(value,), name=name))
        return None

    def _is_computed_before(self, total: int) -> bool:
        """Whether the batch alone decides it, and the rows or the gradients need it."""
        if total in self._from_parameters:
            return False
        ir, pending = self._ir, [total]
        for value in pending:
            for index, _ in ir.readers[value]:
                if index in self._by_rows or ir.ops[index].backward:
                    return True
                pending += [each for each in ir.ops[index].results if each not in pending]
        return False

    @functools.cached_property
    def _from_parameters(self) -> set[int]:
        """The values that depend on a parameter, or on the scale of the loss."""
        found = set[int]()
        for op in self._ir.ops:
            is_source = op.role in (Role.PARAMETER, Role.SCALE)
            found.update(each for each in op.results if is_source or not found.isdisjoint(_sources(op, each)))
        return found

    def _other_op(self, op: Op) -> Obstacle | None:
        partial = [at for at, each in enumerate(op.operands) if each in self._placed]
        cause = next((self._deferred[each] for each in op.operands if each in self._deferred), None)
        if op.role is Role.OUTPUT:
            if not cause:
                self._emit(op, op.name, op.operands[0])
        elif op.role is Role.GRADIENT:
            if cause or self._placed.get(op.operands[0], _P) != _P:
                return Obstacle(
                    f"The gradient needs a total over all the rows in {_describe(cause or op)}", True
                )
            self._ops.append(op if partial else op._replace(signature=self._variant(op.signature, once=(0,))))
        elif not (cause or partial):
            self._ops.append(op)
        elif not cause and (linear := self._linear(op, partial)):
            rule_once = op.signature.rule.once if op.signature.rule else ()
            terms = {*rule_once, *(at for at, each in enumerate(linear.inputs) if each == _P)}
            once = tuple(sorted(terms.difference(partial))) if _P in linear.outputs else ()
            self._ops.append(op._replace(signature=self._variant(op.signature, once=once)) if once else op)
            self._placed.update(
                each for each in zip(op.results, linear.outputs, strict=True) if each[1] == _P
            )
        else:
            self._defer(op)
        return None

    def _defer(self, op: Op) -> None:
        for value in op.operands:
            if value not in self._deferred and f"piece {value}" not in self._pieces:
                self._emit(op, f"piece {value}", value)
        cause = next((self._deferred[each] for each in op.operands if each in self._deferred), op)
        self._deferred.update(dict.fromkeys(op.results, cause))

    def _linear(self, op: Op, partial: Sequence[int]) -> Strategy | None:
        """The strategy under which these operands stay partial sums."""
        signature = op.signature
        if any(self._placed[op.operands[at]] != _P for at in partial):
            return None
        # A rule keeps partial sums out of a narrowing cast, but a gradient may be rounded term by term.
        is_gradient = op.backward and (signature.name == "_to_copy" or signature.name.endswith("_backward"))
        if signature.rule is None or (is_gradient and list(partial) == [0] and _is_real(op)):
            inputs = tuple(_P if at in partial else _R for at in range(signature.arity))
            return Strategy(inputs, (_P,) * len(op.results))
        fitting = (
            each
            for each in signature.strategies
            if set(each.placements) <= {_P, _R} and all(each.inputs[at] == _P for at in partial)
        )
        return min(fitting, key=lambda each: each.inputs.count(_P), default=None)

    def _emit(self, beside: Op, name: str, value: int) -> None:
        self._pieces[name] = value, (placement := self._placed.get(value, _R))
        signature = self._simple(Role.OUTPUT, self._ir.spec(value), placement)
        self._ops.append(beside._replace(signature=signature, operands=(value,), results=(), name=name))


def _simple_signature(role: Role, spec: Spec, by_rows: Placement) -> OpSignature:
    """Of an input or an output, which every rank has whole."""
    if role is Role.INPUT:
        return OpSignature(role, role.value, (spec,), 0, (Strategy((), (_R,)),))
    return OpSignature(role, role.value, (spec,), 1, (Strategy((_R,), ()),), by_rows=Strategy((by_rows,), ()))
