"""Caches the captured graphs of a script's functions, and each graph's program for each size."""

import enum
import functools
import hashlib
import logging
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor

from shardwise._torch.tree import map_with_path
from shardwise.cost import Cluster
from shardwise.engine.base import while_tracing
from shardwise.errors import PlanError, ShardwiseWarning, UsageError
from shardwise.graph.ir import StepIR, Weighting
from shardwise.graph.ir.build import build_ir
from shardwise.graph.ir.rescale import Rescaling, rescale
from shardwise.graph.ir.weighting import averaged
from shardwise.graph.lower import Program, lower
from shardwise.graph.pipeline_stages import stages_of
from shardwise.graph.trace.capture import capture
from shardwise.graph.trace.guards import Snapshot, format_route, refusing_draws_from, snapshot
from shardwise.graph.trace.result import MODEL_STATE, Capture, Kind
from shardwise.layout import Partial
from shardwise.plan import Plan
from shardwise.planner.options import Choice, Grid
from shardwise.planner.transfer import apply_plan
from shardwise.rules.call import describe_value, evaluate
from shardwise.rules.decomposition import decompose

_log = logging.getLogger(__name__)

_MOST_ENTRIES, _MOST_PROGRAMS = 8, 128
_MANY_CAPTURES = 10


class Cut(enum.Enum):
    """How the losses of micro-batches make up the batch's."""

    NONE = enum.auto()
    MEAN = enum.auto()
    SUM = enum.auto()
    """A sum in the loss is over the whole batch, and is not divided by the number of rows."""


class CachedGraph:
    """One capture, and a program for each set of sizes that it has met."""

    def __init__(self, step: Capture, found: Snapshot, may_rescale: bool) -> None:
        _check_supported(step)
        self.step, self._may_rescale = step, may_rescale
        self.rescalings: dict[bool, Rescaling | None] = {}
        """For each `ir` that has been built."""
        routes = {id(tensor): route for route, tensor in found.tensors.items()}
        self._routes = {
            name: routes.get(id(each.tensor)) for name, each in step.inputs_of(Kind.OUTSIDE).items()
        }
        self.ir = functools.cache(self._build_ir)
        self._choices: list[Choice] | None = None
        self._programs: OrderedDict[tuple[int, ...], Program] = OrderedDict()
        self.digest = ""
        """Equal on ranks that run the same operators in the same layouts."""

    def program(self, batch: Any, plan: Plan, rank: int, early: bool) -> Program:
        symbols = self.step.guards.symbols(batch)
        if (key := tuple(symbols.values())) not in self._programs:
            self._programs[key] = self._lower(symbols, plan, rank, early)
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]

    def inputs(self, model: nn.Module, now: Snapshot) -> dict[str, Tensor]:
        """The tensors that it reads, other than the parameters, the batch and the seed."""
        found = {}
        for each in self.step.inputs:
            if each.kind in MODEL_STATE and each.kind is not Kind.PARAMETER:
                found[each.name] = attrgetter(each.name)(model)
            elif each.tensor is not None:
                route = self._routes.get(each.name)
                found[each.name] = each.tensor if route is None else now.tensors[route]
        return found

    def label(self, name: str) -> str:
        """An input as the script would name it."""
        route = self._routes.get(name)
        return format_route(route) if route else name

    def result(self, outputs: dict[str, Tensor], batch: Any) -> Any:
        """What the function returned, from a program's outputs."""
        step, symbols = self.step, self.step.guards.symbols(batch)

        def fill(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, fx.Node):
                return leaf
            if isinstance(leaf.meta["val"], Tensor):
                return outputs[path if path in step.extras else "loss"]
            return evaluate(describe_value(leaf.meta["val"]), symbols)

        return map_with_path(fill, step.result, "result")

    def counts(self, batch: Any) -> tuple[int | None, dict[str, int | None]]:
        """For the loss and for each metric, of how many elements it is the mean, if it is one."""
        symbols = self.step.guards.symbols(batch)

        def count(value: Any) -> int | None:
            if (source := averaged(value)) is None:
                return None
            return int(evaluate(describe_value(source.meta["val"].numel()), symbols))

        metrics = getattr(self.step.result, "metrics", None) or {}
        return count(self.step.loss), {name: count(value) for name, value in metrics.items()}

    def _lower(self, symbols: dict[str, int], plan: Plan, rank: int, early: bool) -> Program:
        assert plan.cluster is not None
        symbolic = self.ir(splits_classes(plan))
        ir = symbolic.at(symbols)
        if self._choices is None:
            _check_stages(ir, plan)
            solution = apply_plan(plan, ir)
            self._choices = [solution.options[at].choice for at in solution.catalogue.folding.of_op.tolist()]
            self.digest = digest_of(symbolic, self._choices)
        grid = Grid.of(Cluster.from_json(plan.cluster), plan.mesh)
        return lower(ir, self._choices, plan, grid.steps, rank, early=early)

    def _build_ir(self, split_classes: bool) -> StepIR:
        step = decompose(self.step, split_classes=split_classes)[0]
        ir = build_ir(step)
        has_unlike_terms = ir.weighting in (Weighting.UNEQUAL, Weighting.MIXED, Weighting.ASSUMED)
        rescaling = rescale(step) if self._may_rescale and has_unlike_terms else None
        self.rescalings[split_classes] = rescaling
        return replace(build_ir(rescaling.capture), weighting=Weighting.RESCALED) if rescaling else ir


@dataclass(eq=False)
class CacheEntry:
    """One function, with all that it closes over as it was. It has a graph for each structure of batch."""

    snapshot: Snapshot
    gradients: bool
    graphs: list[CachedGraph] = field(default_factory=list)
    cuts: dict[int, Cut] = field(default_factory=dict)
    """Whether micro-batches are exact, for each structure of batch."""

    def __post_init__(self) -> None:
        self._first = dict(self.snapshot.values)

    @property
    def reads_lists(self) -> bool:
        return any(each.step.guards.reads_lists for each in self.graphs)

    def suits(self, now: Snapshot) -> bool:
        """The script may undo a capture's side effects, as by emptying a list that a hook fills."""
        return now.values in (self.snapshot.values, self._first)


class GraphCache:
    """Finds a function's entry by a snapshot of what it closes over, and captures it when no graph fits."""

    def __init__(
        self, model: nn.Module, device: torch.device, compute_dtype: torch.dtype | None, *, may_rescale: bool
    ) -> None:
        self._may_rescale = may_rescale
        self._model, self._device, self._compute_dtype = model, device, compute_dtype
        self._known: list[CacheEntry] = []
        """The last used first."""
        self._captures_in_a_row, self._has_captured = 0, False

    def find(self, function: Callable[..., Any], gradients: bool) -> "CachedCall":
        if not self._has_captured:
            self._captures_in_a_row = 0
        self._has_captured = False
        now = snapshot(function, self._model, self._device)
        if now.scalers:
            for scaler in now.scalers:  # Its first call makes its state, which a capture would leave fake.
                scaler.scale(torch.zeros((), device=self._device))
            now = snapshot(function, self._model, self._device)
        alike = [each for each in self._known if each.gradients == gradients]
        entry = next((each for each in alike if each.suits(now)), None)
        if entry:
            self._known.remove(entry)
        del self._known[_MOST_ENTRIES - 1 :]
        self._known.insert(0, entry or CacheEntry(Snapshot(dict(now.values)), gradients))
        cause = None if entry or not alike else now.difference(alike[0].snapshot)
        return CachedCall(self, self._known[0], function, now, not entry, cause)

    def graph(self, call: "CachedCall", batch: Any, steady: bool) -> CachedGraph:
        """A graph that is right for `batch`. Symbolic sizes are slow to trace, so they wait until sizes
        are seen to vary. Equal micro-batches of an entry's first batch, which are `steady`, do not count."""
        graphs = call.entry.graphs
        current = [each for each in graphs if not each.step.outdated_by(self._model)]
        if fitting := next((each for each in current if each.step.accepts(batch)), None):
            return fitting
        cause = call.cause or (current and current[0].step.guards.objection(batch)) or "the model"
        _log.info("capture the step%s", f" again, for a change in: {cause}" if graphs or call.cause else "")
        self._warn_if_endless(cause)
        casts = torch.autocast(self._device.type, self._compute_dtype)
        function = casts(call.function) if self._compute_dtype else call.function
        varies = bool(current) and not (steady and call.is_first)
        with while_tracing(), refusing_draws_from(call.now.generators):
            step = capture(function, self._model, batch, gradients=call.entry.gradients, symbolic=varies)
        graphs[:] = [CachedGraph(step, call.now, self._may_rescale), *graphs[: _MOST_ENTRIES - 1]]
        after = snapshot(call.function, self._model, self._device)
        for flag in call.now.flags_flipped(after):
            warnings.warn(
                f"The step sets the flag {flag}, and later steps will repeat what this one did before that. "
                'If it chooses what is computed, set it between steps, or use strategy="zero3".',
                ShardwiseWarning,
                stacklevel=1,
            )
        for entry in self._known:
            entry.snapshot.follow(call.now, after)
        call.now = Snapshot(after.values, after.tensors | call.now.tensors, after.generators)
        return graphs[0]

    def _warn_if_endless(self, cause: str) -> None:
        self._captures_in_a_row += 1
        self._has_captured = True
        if self._captures_in_a_row == _MANY_CAPTURES:
            warnings.warn(
                f"The step has been captured anew {_MANY_CAPTURES} times in a row, which is slow. The last "
                f"change was in: {cause}. Keep a value that changes in a tensor, and out of the batch if "
                "the step does not need it.",
                ShardwiseWarning,
                stacklevel=1,
            )


@dataclass(eq=False)
class CachedCall:
    """A cache entry, with its function as the script is calling it now."""

    graph_cache: GraphCache
    entry: CacheEntry
    function: Callable[..., Any]
    now: Snapshot
    is_first: bool
    cause: str | None
    """What has changed, if this entry is new."""

    def graph(self, batch: Any, *, steady: bool = False) -> CachedGraph:
        return self.graph_cache.graph(self, batch, steady)

    def ir(self, batch: Any, split_classes: bool, *, steady: bool) -> StepIR:
        graph = self.graph(batch, steady=steady)
        return graph.ir(split_classes).at(graph.step.guards.symbols(batch))


def _check_supported(step: Capture) -> None:
    for each in step.inputs:
        if each.kind is Kind.PARAMETER and each.name in step.updates:
            raise UsageError(
                f"{each.name} was changed in place while the model ran, which a sharded parameter cannot "
                "keep. Change it between steps, make it a buffer, or use strategy='ddp'."
            )
        if isinstance(each.tensor, DTensor) and step.gradients.get(each.name) is not None:
            raise UsageError(
                "loss_fn sends gradients into a model that ZeRO has sharded, which a graph cannot train too. "
                "Freeze that model, or give both the same strategy."
            )


def _check_stages(ir: StepIR, plan: Plan) -> None:
    try:
        stages_of(ir, plan.cuts)
    except PlanError:
        raise PlanError(
            f"The plan's pipeline stages begin at {', '.join(plan.cuts)}, and this function does not call "
            "them all in that order. Call it inside `with run.gathered():`, or use a strategy without pp."
        ) from None


def splits_classes(plan: Plan) -> bool:
    """Whether the plan splits a softmax, for which that must be written out as a maximum and a sum.

    A plan file has no field for this. It shows in the strategies, which the file holds as text.
    """
    partial_max = str(Partial("max"))
    return any(partial_max in line for lines in plan.operators.values() for line in lines)


def digest_of(ir: StepIR, *more: object) -> str:
    texts = {each: str(each.rule.call if each.rule else each.tensors) for each in ir.signatures}
    lines = [(texts[op.signature], op.operands, op.module, op.name) for op in ir.ops]
    text = repr([lines, dict(ir.parameters), sorted(ir.trainable), ir.weighting, more])
    return hashlib.sha256(re.sub(r", index=\d+", "", text).encode()).hexdigest()[:32]  # not which GPU
