"""The step's IR: operators over numbered values, in the blocks (repeated layers) of the model.

Inputs and outputs are operators too, so every layout is some operator's choice, and every redistribution
lies on an edge.
"""

import enum
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shardwise.rules.call import Spec
from shardwise.rules.rule import Exchange, Rule
from shardwise.rules.strategy import Strategy

_ITEM = re.compile(r"(?:^|\.)\d+(?=\.|$)")
_LARGE_PART = 1 / 3


def find_blocks(modules: Iterable[str]) -> dict[str, str]:
    """The block of each path in `modules`, which has one path for each operator. "" if it is in none.

    A block is a repeated layer: an item of a module list, unless that item is much of the model and has a
    longer list of its own.
    """
    counts = Counter(modules)
    items = {path: [path[: match.end()] for match in _ITEM.finditer(path)] for path in counts}
    sizes: Counter[str] = Counter()
    inner: dict[str, set[str]] = {}
    for path, enclosing in items.items():
        for depth, item in enumerate(enclosing):
            sizes[item] += counts[path]
            inner.setdefault(item, set()).update(enclosing[depth + 1 : depth + 2])

    def is_block(item: str) -> bool:
        # The parts of one layer, such as T5's attention and feed-forward, are a list too.
        return sizes[item] <= counts.total() * _LARGE_PART or len(inner[item]) <= 3

    return {path: next(filter(is_block, enclosing), "") for path, enclosing in items.items()}


def within(path: str, module: str) -> bool:
    """Whether `path` is `module`, or something inside it."""
    return path == module or path.startswith(f"{module}.")


class Role(enum.StrEnum):
    COMPUTE = "compute"
    RELAY = "relay"  # lets several readers share one redistribution
    KEEP = "keep"  # chooses the layout in which a value is saved for the backward pass
    PARAMETER = "parameter"
    GRADIENT = "gradient"  # takes one term of a parameter's gradient
    BATCH = "batch"
    INPUT = "input"  # any other tensor, which is whole on every rank
    SCALE = "scale"  # the gradient of the loss itself
    OUTPUT = "output"  # takes a value, whole


class Weighting(enum.StrEnum):
    """What a batch's loss weighs beside other batches', in an evaluation."""

    ROWS = "rows"
    COUNTED = "counted"  # it is sums divided by one count, as a mean cross-entropy is
    MIXED = "mixed"  # a cross-entropy among other terms: by the rows, if its targets are spread evenly


# The names of OUTPUT operators begin with one of these, or are a path into what `loss_fn` returned.
TARGETS, UPDATE, GRADIENT = "targets", "update of ", "gradient of "

# PARAMETER and GRADIENT operators list their strategies in one order: these two, and then the splits.
WHOLE, SUMMED = 0, 1
STORED = (Role.PARAMETER, Role.GRADIENT)

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "matmul", "convolution")
GROUPED_PRODUCTS = ("_grouped_mm", "transformers.grouped_mm_fallback")
ATTENTION, EXPERTS, HEAD_LOSS = "_scaled_dot_product", "shardwise.experts", "shardwise.head_loss"


@dataclass(frozen=True, eq=False)
class OpSignature:
    """What operators of one kind have in common. Signatures are shared, and compared by identity."""

    role: Role
    name: str
    tensors: tuple[Spec, ...]  # the operands, then the results
    arity: int
    strategies: tuple[Strategy, ...]  # for one mesh axis, the replicated one first
    rule: Rule | None = None
    is_view: bool = False
    portion: float = 1.0  # of the rule's work, where the rows were cut down after capture
    by_rows: Strategy | None = None  # how micro-batches cut its tensors
    once: tuple[int, ...] = ()  # the operands that count only in the first micro-batch

    @property
    def is_heavy(self) -> bool:
        """Whether it is a matrix product, attention, experts or a fused head, forward or backward."""
        return self.name.startswith((*PRODUCTS, *GROUPED_PRODUCTS, ATTENTION, EXPERTS, HEAD_LOSS))

    @property
    def exchange(self) -> Exchange:
        """For one with a strategy that exchanges."""
        assert self.rule is not None
        assert self.rule.exchange is not None
        return self.rule.exchange

    def at(self, symbols: Mapping[str, int]) -> "OpSignature":
        return replace(
            self,
            tensors=tuple(spec.at(symbols) for spec in self.tensors),
            strategies=tuple(strategy.at(symbols) for strategy in self.strategies),
            rule=self.rule and self.rule.at(symbols),
            by_rows=self.by_rows and self.by_rows.at(symbols),
        )


class Op(NamedTuple):
    signature: OpSignature
    operands: tuple[int, ...]
    results: tuple[int, ...]
    module: str
    block: str  # the repeated layer that holds the module, if any
    backward: bool
    anchor: int  # the forward operator that this one differentiates, or -1
    name: str = ""  # of an input or an output

    @property
    def role(self) -> Role:
        return self.signature.role


@dataclass(frozen=True, eq=False)
class StepIR:
    """The forward operators, then the backward ones."""

    ops: tuple[Op, ...]
    parameters: Mapping[str, Spec]  # all of the model's, used or not
    trainable: frozenset[str]
    weighting: Weighting

    @cached_property
    def makers(self) -> dict[int, tuple[int, int]]:
        """For each value, its operator and its place among that operator's tensors."""
        return {
            value: (index, op.signature.arity + slot)
            for index, op in enumerate(self.ops)
            for slot, value in enumerate(op.results)
        }

    @cached_property
    def readers(self) -> dict[int, list[tuple[int, int]]]:
        """For each value, the operators that read it, and as which operand."""
        found: dict[int, list[tuple[int, int]]] = {value: [] for value in self.makers}
        for index, op in enumerate(self.ops):
            for slot, value in enumerate(op.operands):
                found[value].append((index, slot))
        return found

    @cached_property
    def outputs(self) -> dict[str, int]:
        return {op.name: op.operands[0] for op in self.ops if op.role is Role.OUTPUT}

    @cached_property
    def blocks(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(op.block for op in self.ops if op.block and not op.backward))

    @cached_property
    def signatures(self) -> tuple[OpSignature, ...]:
        return tuple(dict.fromkeys(op.signature for op in self.ops))

    def ancestors(
        self,
        values: Iterable[int],
        among: Sequence[int],
        through: Callable[[Op], Sequence[int]] = lambda op: op.operands,
    ) -> dict[int, Op]:
        """Those of the operators `among` that lead to `values`, by index, from the last to the first."""
        wanted, found = set(values), {}
        for index in reversed(among):
            if wanted.intersection(self.ops[index].results):
                wanted.update(through(self.ops[index]))
                found[index] = self.ops[index]
        return found

    def spec(self, value: int) -> Spec:
        index, place = self.makers[value]
        return self.ops[index].signature.tensors[place]

    def at(self, symbols: Mapping[str, int]) -> "StepIR":
        """This IR with numbers for its symbolic sizes."""
        if not symbols:
            return self
        signatures = {each: each.at(symbols) for each in self.signatures}
        return replace(self, ops=tuple(op._replace(signature=signatures[op.signature]) for op in self.ops))
