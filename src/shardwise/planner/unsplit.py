"""Names an operator that a plan leaves whole, where that costs much memory or time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardwise._utils.units import format_bytes
from shardwise.graph.ir import Op, Role
from shardwise.layout import Shard
from shardwise.planner.space import Solution

_MUCH_MEMORY, _MUCH_TIME = 1 / 10, 1 / 4
_MANY_BYTES = 16 << 20


class _Unsplit(NamedTuple):
    """The calls of one kind, which some ranks repeat."""

    op: Op
    ranks: int
    nbytes: int
    """Of its largest tensor on a rank."""
    seconds: float

    def __str__(self) -> str:
        signature = self.op.signature
        reason = (
            "It has no rule: sw.rules.register adds one, and experts can subclass sw.Experts."
            if len(signature.strategies) == 1
            else "Its rule, or those around it, offer no split that would pay."
        )
        return (
            f"{signature.name} of {self.op.module or 'the loss'} runs whole on each of {self.ranks:,} ranks, "
            f"with a tensor of {format_bytes(self.nbytes)}. {reason}"
        )


def too_large(solution: Solution, budget: float) -> str:
    """For a plan that does not fit. Empty if no such operator is to blame."""
    large = [each for each in _unsplit(solution) if each.nbytes >= _MUCH_MEMORY * budget]
    return str(max(large, key=_blame)) if large else ""


def too_slow(solution: Solution) -> str:
    """Empty unless large operators that ranks repeat take much of the step."""
    variables = solution.catalogue.folding.variables
    pairs = zip(variables, solution.options, strict=True)
    total = sum(option.seconds * len(variable.ops) for variable, option in pairs if not variable.param)
    large = [each for each in _unsplit(solution) if each.nbytes >= _MANY_BYTES]
    return (
        str(max(large, key=_blame))
        if large and sum(each.seconds for each in large) >= _MUCH_TIME * total
        else ""
    )


def _blame(each: _Unsplit) -> tuple[bool, float]:
    """One without a rule also keeps its neighbours whole."""
    return len(each.op.signature.strategies) == 1, each.seconds


def _unsplit(solution: Solution) -> Iterator[_Unsplit]:
    catalogue = solution.catalogue
    for variable, option in zip(catalogue.folding.variables, solution.options, strict=True):
        signature = variable.signature
        if signature.role is not Role.COMPUTE or signature.is_view or not signature.tensors:
            continue
        is_split = (
            any(isinstance(p, Shard) for p in signature.strategies[i].placements) for i in option.choice
        )
        ranks = math.prod(
            size for size, it in zip(catalogue.grid.mesh.shape, is_split, strict=True) if not it
        )
        if ranks > 1:
            pairs = zip(signature.tensors, option.layouts, strict=True)
            nbytes = max(
                catalogue.layouts(spec.shape).elements[at] * spec.dtype.itemsize for spec, at in pairs
            )
            op = catalogue.folding.ir.ops[variable.ops[0]]
            yield _Unsplit(op, ranks, int(nbytes), option.seconds * len(variable.ops))
