"""Finds the graph that serves a step's tape, and keeps each graph's IR, micro-batches and programs."""

import contextlib
import functools
import hashlib
import logging
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwise._torch.operators import Operator
from shardwise._utils.sizes import Symbols
from shardwise.comm.communicator import Communicator
from shardwise.cost import Cluster
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.graph.instructions import Program
from shardwise.graph.ir import StepIR
from shardwise.graph.ir.batch_dim import Fewer, find_row_split, with_rows
from shardwise.graph.ir.build import build_ir
from shardwise.graph.ir.micro_batches import Obstacle, RowCut, find_row_cut
from shardwise.graph.lower import Lowering, Rows
from shardwise.graph.trace.diagnosis import explaining
from shardwise.graph.trace.result import Kind
from shardwise.graph.trace.tape import CallTable, Tape
from shardwise.graph.trace.template import Template, sizes_of, structure_of, template_of
from shardwise.layout.execute import Group
from shardwise.plan import Plan
from shardwise.planner.options import Grid
from shardwise.planner.transfer import apply_plan
from shardwise.planner.unsplit import too_slow
from shardwise.rules.decomposition import decompose
from shardwise.rules.registry import has_rule

_log = logging.getLogger(__name__)

_MOST_STRUCTURES, _MOST_GRAPHS, _MOST_TAPES, _MOST_SERVED = 32, 8, 8, 512
_MANY_CAPTURES = 10


class CachedGraph:
    """One capture, and all that is derived from it."""

    def __init__(self, template: Template) -> None:
        self.template, self.step = template, template.capture
        for name in self.step.updates.keys() & self.step.inputs_of(Kind.PARAMETER).keys():
            raise UsageError(
                f"{name} was changed in place while the model ran, which a plan's parameter cannot keep. "
                "Change it between steps, make it a buffer, or use strategy='zero3'."
            )
        self.ir = functools.cache(
            lambda split_classes: build_ir(decompose(self.step, split_classes=split_classes)[0])
        )
        self._cuts: dict[Any, RowCut | Obstacle] = {}
        self._lowerings: dict[StepIR, tuple[Lowering, str]] = {}

    def cut(self, split_classes: bool, dims: Mapping[str, int]) -> RowCut | Obstacle:
        if (key := (split_classes, *dims.items())) not in self._cuts:
            ir = self.ir(split_classes)
            self._cuts[key] = find_row_cut(ir, find_row_split(ir, dims))
        return self._cuts[key]

    def program(
        self,
        ir: StepIR,
        call: "GraphCall",
        rows: Rows | None,
        plan: Plan,
        comm: Communicator,
        groups: Sequence[Group],
        *,
        compiles: bool,
    ) -> tuple[Program, str]:
        """For one of its IRs. The digest is equal on ranks with the same operators and layouts."""
        if ir not in self._lowerings:
            assert plan.cluster is not None
            sized = ir.at(call.symbols)
            solution = apply_plan(plan, with_rows(sized, Fewer(rows.total, len(rows.own))) if rows else sized)
            if comm.rank == 0 and (note := too_slow(solution)):
                warnings.warn(f"{note} The result is right, but slow.", ShardwiseWarning, stacklevel=1)
            choices = [solution.options[at].choice for at in solution.catalogue.folding.of_op.tolist()]
            route = functools.lru_cache(maxsize=4096)(
                Grid.of(Cluster.from_json(plan.cluster), plan.mesh).steps
            )
            self._lowerings[ir] = (
                Lowering(ir, choices, plan, route, comm.rank, groups, early=comm.overlaps, compiles=compiles),
                digest_of(ir, choices),
            )
        lowering, digest = self._lowerings[ir]
        return lowering.program(call.sizes, call.numbers, rows), digest

    def forget_programs(self) -> None:
        self._lowerings.clear()


class GraphCall(NamedTuple):
    """A graph, with the values that one step gives its symbols."""

    graph: CachedGraph
    sizes: Symbols
    numbers: Symbols

    @property
    def symbols(self) -> Symbols:
        return {**self.sizes, **self.numbers}


@dataclass(eq=False)
class _Family:
    """The graphs for the tapes of one structure."""

    graphs: list[CachedGraph] = field(default_factory=list)
    tapes: list[Tape] = field(default_factory=list)
    """Those that no graph served. What differs between them is symbolic in the next graph."""
    may_resize: bool = True


class GraphCache:
    def __init__(self, table: CallTable, device: torch.device) -> None:
        self._table, self._device = table, device
        self._families: OrderedDict[Any, _Family] = OrderedDict()
        self._served: OrderedDict[Any, tuple[object, GraphCall]] = OrderedDict()
        """Tapes that were seen lately."""
        self._predicted: set[tuple[CachedGraph, Any]] = set()
        self._captures_in_a_row = 0

    def expect(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """For a batch whose step is about to be recorded."""
        if not self._table.outputs or len(self._predicted) > _MOST_SERVED:
            self._predicted.clear()
        for family in self._families.values():
            for graph in family.graphs[:1]:
                if (key := (graph, tuple(shapes.values()))) not in self._predicted:
                    self._predicted.add(key)
                    graph.template.predict(self._table, shapes)

    def find(self, tape: Tape, split_classes: bool = False) -> GraphCall:
        """`split_classes` says which of the graph's IRs will run."""
        key = id(tape.wiring), tape.inputs, tape.calls
        in_a_row, self._captures_in_a_row = self._captures_in_a_row, 0
        if found := self._served.get(key):
            self._served.move_to_end(key)
            return found[1]
        structure = structure_of(tape)
        family = self._families.setdefault(structure, _Family())
        self._families.move_to_end(structure)
        if len(self._families) > _MOST_STRUCTURES:
            self._families.popitem(last=False)
        if (call := next(filter(None, (_call_of(each, tape) for each in family.graphs)), None)) is None:
            self._captures_in_a_row = in_a_row + 1
            call = self._capture(family, tape, split_classes)
        self._served[key] = tape.wiring, call  # The wiring must outlive its id.
        if len(self._served) > _MOST_SERVED:
            self._served.popitem(last=False)
        return call

    def forget_programs(self) -> None:
        """For a new plan."""
        self._served.clear()
        for family in self._families.values():
            for graph in family.graphs:
                graph.forget_programs()

    def _capture(self, family: _Family, tape: Tape, split_classes: bool) -> GraphCall:
        cause = "a size or a number that had been constant" if family.tapes else "other operators"
        _log.info(
            "capture the step%s", f" again, for {cause}" if family.tapes or len(self._families) > 1 else ""
        )
        if self._captures_in_a_row == _MANY_CAPTURES:
            warnings.warn(
                f"The step has been captured anew {_MANY_CAPTURES} times in a row, which is slow. The last "
                f"time it had {cause}. Let it run the same operators at each step, and choose with "
                "`torch.where`.",
                ShardwiseWarning,
                stacklevel=1,
            )
        family.tapes = [*family.tapes[1 - _MOST_TAPES :], tape]
        alike = [each for each in family.tapes if sizes_of(each) == sizes_of(tape)]
        call = None
        if family.may_resize and len(alike) < len(family.tapes):
            with contextlib.suppress(Exception):  # Torch cannot trace every operator with symbolic sizes.
                graph = CachedGraph(template_of(family.tapes, self._device, _may_vary))
                graph.ir(split_classes)  # Nor does every formula for a size suit the rules.
                call = _call_of(graph, tape)
            # Two tapes may suggest a formula by chance, as when both have twice as many tokens as rows.
            may_succeed = call is not None or len(family.tapes) == 2
            family.may_resize = may_succeed and len(family.graphs) < _MOST_GRAPHS - 1
        if call is None:
            with explaining():
                template = template_of(alike, self._device, _may_vary)
            call = _call_of(CachedGraph(template), tape)
        assert call is not None
        family.graphs = [call.graph, *family.graphs[: _MOST_GRAPHS - 1]]
        return call


def _may_vary(op: Operator) -> bool:
    """Whether symbols for its numbers cost nothing. They would keep it from being decomposed."""
    return has_rule(op) and not any(part in op.overloadpacket.__name__ for part in ("var", "std", "norm"))


def _call_of(graph: CachedGraph, tape: Tape) -> GraphCall | None:
    found = graph.template.symbols_for(tape)
    return found and GraphCall(graph, *found)


def digest_of(ir: StepIR, *more: object) -> str:
    texts = {each: str(each.rule.call if each.rule else each.tensors) for each in ir.signatures}
    lines = [(texts[op.signature], op.operands, op.module, op.name) for op in ir.ops]
    text = repr([lines, dict(ir.parameters), sorted(ir.trainable), ir.weighting, more])
    return hashlib.sha256(re.sub(r", index=\d+", "", text).encode()).hexdigest()[:32]  # not which GPU
