"""Gives one ILP variable to all operators that must be sharded alike: a layer's repeats, a parameter's uses.

No edge is dropped. One from a layer to the next, or from forward to backward, joins the same variables
as all its repeats, and counts as often as it occurs.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from shardwise.graph.ir import STORED, Op, OpSignature, Role, StepIR, within
from shardwise.layout import Layout, Partial, Placement, Replicate, Shard
from shardwise.plan import ParamLayout
from shardwise.rules.call import Spec
from shardwise.rules.strategy import Strategy

# `ShardedState` moves a weight more cheaply than a redistribution can, since it buckets and prefetches. And
# gradients are summed in full precision, after their cast.
_UNBUCKETED, _NEVER = 1.25, 1e3
_FEWEST_REPEATS, _MANY_BLOCKS = 4, 16  # Among many, a few alike blocks gain little by differing.
_FEWEST_WEIGHTS = 2  # Single matrices in a row do best to alternate columns and rows.

# The figures of memory that a parameter's option has. Any other option has the bytes of each result.
OWN, GRADIENT, OPTIMIZER, GATHERED, PIECE = range(5)


class ParamInfo(NamedTuple):
    """What the cost of a parameter's state depends on."""

    spec: Spec
    unshards: tuple[torch.dtype, ...]  # one for each time that a micro-batch unshards it
    trained: bool


@dataclass(eq=False)
class Variable:
    signature: OpSignature
    """For a parameter, each strategy goes from the gradient's placement to the parameter's own."""
    param: ParamInfo | None = None
    ops: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    @property
    def figures(self) -> int:
        return PIECE + 1 if self.param else len(self.signature.tensors) - self.signature.arity


class Edge(NamedTuple):
    """A kind of edge: from one variable's tensor to another's."""

    maker: int
    made: int
    reader: int
    read: int
    spec: Spec
    surcharge: float  # a factor on its price
    keeps: bool  # whether its reader keeps the tensor for backward


class Folding:
    def __init__(
        self,
        ir: StepIR,
        *,
        fold: bool = True,
        marks: Mapping[str, Hashable] | None = None,
        param_layouts: Mapping[str, ParamLayout] | None = None,
    ) -> None:
        """Layers are not folded if their parameters have different `marks`. A parameter is offered the
        splits that its operators can use, and those in `param_layouts`."""
        self.ir = ir
        self._keys = _alike(ir, marks or {}) if fold else {}
        kinds = {self._keys[i][0] if i in self._keys else None for i, op in enumerate(ir.ops) if op.block}
        self.is_uniform = len(kinds) == 1 and None not in kinds
        """Whether all blocks are folded into one."""
        self.variables: list[Variable] = []
        self._numbers: dict[Hashable, int] = {}
        self.parameters = self._add_parameters(param_layouts)
        """The variable of each."""
        of_op = [self._add_op(index, op) for index, op in enumerate(ir.ops)]
        self.of_op = np.array(of_op)
        self.offsets = np.cumsum([0, *(variable.figures for variable in self.variables)])
        """Where each variable's figures of memory begin, in an array of them all."""
        self.edges: list[Edge] = []
        self.of_read = self._add_edges(of_op)
        """The index in `edges` of each operand of each operator."""
        self.figures = int(self.offsets[-1]) + len(self.edges)
        """How many figures of memory there are: the edges have one each, after the variables'."""

    def _number(self, key: Hashable, signature: OpSignature, param: ParamInfo | None = None) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.variables)
            self.variables.append(Variable(signature, param))
        return self._numbers[key]

    def _add_parameters(self, param_layouts: Mapping[str, ParamLayout] | None) -> dict[str, int]:
        ir, signature_of, numbers = self.ir, functools.cache(_parameter_signature), {}
        uses: dict[str, list[int]] = {name: [] for name in ir.parameters}
        for index, op in enumerate(ir.ops):
            if op.role in STORED:
                uses[op.name].append(index)
        for name, indices in uses.items():
            signatures = [ir.ops[index].signature for index in indices]
            unshards = tuple(
                signature.tensors[0].dtype for signature in signatures if signature.role is Role.PARAMETER
            )
            trained = name in ir.trainable and (len(unshards) < len(signatures) or not ir.ops[-1].backward)
            spec = ir.parameters[name]
            signature = signature_of(
                spec,
                signatures[0] if signatures else None,
                param_layouts[name].compute if param_layouts else (),
            )
            key = tuple(self._keys.get(index, index) for index in indices) or name
            numbers[name] = self._number(("parameter", key), signature, ParamInfo(spec, unshards, trained))
            self.variables[numbers[name]].names.append(name)
        return numbers

    def _add_op(self, index: int, op: Op) -> int:
        if op.role in STORED:
            number = self.parameters[op.name]
        else:
            key = op.name if op.role is Role.BATCH else self._keys.get(index, index)
            number = self._number(key, op.signature)
        self.variables[number].ops.append(index)
        return number

    def _add_edges(self, of_op: list[int]) -> list[list[int]]:
        ir = self.ir
        surcharges = dict.fromkeys(weights_behind(ir), _UNBUCKETED) | dict.fromkeys(_rounded(ir), _NEVER)
        numbers: dict[Hashable, int] = {}
        of_read: list[list[int]] = [[] for _ in ir.ops]
        for index, op in enumerate(ir.ops):
            for slot, value in enumerate(op.operands):
                maker, place = ir.makers[value]
                place += ir.ops[maker].role is Role.PARAMETER
                ends, spec = (of_op[maker], place, of_op[index], slot), op.signature.tensors[slot]
                if (key := (ends, spec.dtype)) not in numbers:
                    numbers[key] = len(self.edges)
                    self.edges.append(Edge(*ends, spec, surcharges.get(value, 1.0), op.role is Role.KEEP))
                of_read[index].append(numbers[key])
        return of_read


def weights_behind(ir: StepIR) -> dict[int, str]:
    """The values that are a parameter, or a view of one."""
    behind: dict[int, str] = {}
    for op in ir.ops:
        if op.role is Role.PARAMETER:
            behind[op.results[0]] = op.name
        elif op.signature.is_view and op.operands[0] in behind:
            behind.update(dict.fromkeys(op.results, behind[op.operands[0]]))
    return behind


def _rounded(ir: StepIR) -> Iterator[int]:
    """The values that are a parameter's gradient in a narrower type than its own."""
    for sink in (op for op in ir.ops if op.role is Role.GRADIENT):
        op = sink
        while op is sink or op.signature.is_view or op.signature.name == "_to_copy":
            if ir.spec(value := op.operands[0]).dtype.itemsize < sink.signature.tensors[0].dtype.itemsize:
                yield value
            op = ir.ops[ir.makers[value][0]]


def _parameter_signature(spec: Spec, use: OpSignature | None, layout: Layout) -> OpSignature:
    offered = [each.placements[0] for each in use.strategies] if use else []
    splits = [each for each in dict.fromkeys([*offered, *layout]) if isinstance(each, Shard)]
    pairs: list[tuple[Placement, Placement]] = [(Replicate(), Replicate()), (Partial(), Replicate())]
    pairs += zip(splits, splits, strict=True)
    strategies = tuple(Strategy((gradient,), (value,)) for gradient, value in pairs)
    return OpSignature(Role.PARAMETER, "parameter", (spec, spec), 1, strategies)


def _alike(ir: StepIR, marks: Mapping[str, Hashable]) -> dict[int, tuple[int, int, OpSignature]]:
    """A key for each operator of a repeated block. Those at one place in equal blocks get the same."""
    members = defaultdict(list)
    for index, op in enumerate(ir.ops):
        if op.block:
            members[op.block].append(index)

    def fingerprint(op: Op) -> Hashable:
        if op.role not in STORED:
            return op.signature.name, op.signature.tensors
        name = op.name.removeprefix(op.block) if within(op.name, op.block) else op.name
        return op.signature, name, marks.get(op.name)

    kinds: dict[Hashable, int] = {}
    kind_of = {
        block: kinds.setdefault(tuple(fingerprint(ir.ops[index]) for index in indices), len(kinds))
        for block, indices in members.items()
        if len({op.name for i in indices if _is_matrix(op := ir.ops[i])}) >= _FEWEST_WEIGHTS
    }
    repeats = Counter(kind_of.values())
    fewest = 2 if len(kind_of) >= _MANY_BLOCKS else _FEWEST_REPEATS
    return {
        index: (kind, place, ir.ops[index].signature)
        for block, kind in kind_of.items()
        if repeats[kind] >= fewest
        for place, index in enumerate(members[block])
    }


def _is_matrix(op: Op) -> bool:
    return op.role is Role.PARAMETER and op.signature.tensors[0].ndim > 1
