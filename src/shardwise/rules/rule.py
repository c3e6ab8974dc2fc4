"""A rule: how one call of an operator may be split. It is data, after Shardy's sharding rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from shardwise.layout.placement import PartialOp
from shardwise.rules.call import Call
from shardwise.rules.sizes import Size, evaluate

Reduction: TypeAlias = Literal["sum", "mean", "max", "min"]

# For each kind of partial propagation, what a partial operand becomes in the results.
PARTIAL_PROPAGATIONS: Mapping[str, Mapping[PartialOp, PartialOp]] = {
    "linear": {"sum": "sum", "avg": "avg"},
    "affine": {"avg": "avg"},
    "increasing": {"max": "max", "min": "min"},
    "decreasing": {"max": "min", "min": "max"},
    "max": {"max": "max"},
    "min": {"min": "min"},
    "moves": {"sum": "sum", "avg": "avg", "max": "max", "min": "min"},
}


@dataclass(frozen=True)
class Factor:
    """A loop of the operator, like an index of an einsum. One named `_` is never split."""

    name: str
    size: Size

    def __str__(self) -> str:
        return str(self.size) if self.name == "_" and isinstance(self.size, int) else self.name


Dim: TypeAlias = tuple[Factor, ...]  # major to minor; none if it is broadcast or never split
Dims: TypeAlias = tuple[Dim, ...]

# Called as `kernel(share, *args, **kwargs)` in place of the operator, on one rank's pieces.
Kernel: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class PartialPropagation:
    """Partial values in `operands` together propagate to `results`. Everything else is replicated."""

    kind: str
    operands: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    """Made by `parse`, and printed in the notation that it reads."""

    call: Call
    operands: tuple[Dims, ...]
    results: tuple[Dims | None, ...]  # None for bookkeeping that no split affects, such as a seed
    reduction: Reduction = "sum"  # of a factor that a result lacks
    propagations: tuple[PartialPropagation, ...] = ()
    once: tuple[int, ...] = ()  # operands that are added to the result, so that one rank must add them
    ignored: tuple[int, ...] = ()  # operands whose values are never read
    resized: tuple[tuple[str, Dim | None], ...] = ()  # arguments that hold a size; None: the result's shape
    dense: bool = False  # whether the operator needs contiguous operands, which a piece may not be
    kernel: Kernel | None = None

    @cached_property
    def factors(self) -> Mapping[str, Factor]:
        """The factors that may be split, by name."""
        tensors = (*self.operands, *self.results)
        return {f.name: f for dims in tensors for dim in dims or () for f in dim if f.name != "_"}

    def at(self, symbols: Mapping[str, int]) -> "Rule":
        """This rule with numbers for its symbolic sizes. Its factors keep their names."""

        def concrete(dim: Dim) -> Dim:
            return tuple(Factor(f.name, evaluate(f.size, symbols)) for f in dim)

        return replace(
            self,
            call=self.call.at(symbols),
            operands=tuple(tuple(map(concrete, dims)) for dims in self.operands),
            results=tuple(dims and tuple(map(concrete, dims)) for dims in self.results),
            resized=tuple((name, dim and concrete(dim)) for name, dim in self.resized),
        )

    def __str__(self) -> str:
        operands, results = (", ".join(map(_term, side)) for side in (self.operands, self.results))
        return "; ".join([f"{operands} -> {results}".strip(), *self.clauses()])

    def clauses(self) -> list[str]:
        def names(operands: tuple[int, ...]) -> str:
            return " ".join(dict.fromkeys(self.call.operand_names[i] for i in operands))

        clauses = [] if self.reduction == "sum" else [f"reduce {self.reduction}"]
        for propagation in self.propagations:
            reached = " ".join(str(self.call.result_positions[i]) for i in propagation.results)
            some = len(propagation.results) < len(self.results)
            clauses.append(
                f"{propagation.kind} {names(propagation.operands)}" + (f" -> {reached}" if some else "")
            )
        clauses += [f"once {names(self.once)}"] if self.once else []
        clauses += [f"ignores {names(self.ignored)}"] if self.ignored else []
        clauses += ["dense"] if self.dense else []
        return clauses + [f"{name}={'shape' if dim is None else _dim(dim)}" for name, dim in self.resized]


def _term(dims: Dims | None) -> str:
    return "*" if dims is None else " ".join(map(_dim, dims)) or "()"


def _dim(dim: Dim) -> str:
    if len(dim) > 1:
        return f"({' '.join(map(str, dim))})"
    return dim[0].name if dim else "_"
