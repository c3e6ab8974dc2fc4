"""A plan with the figures that explain it."""

import functools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardwise.cost import Cluster
from shardwise.cost.cluster import CHECKED, PRESETS
from shardwise.errors import PlanError
from shardwise.layout import Mesh, Move
from shardwise.plan import Plan, Prediction, stage_mesh
from shardwise.plan.presets import StrategySpec, parse_strategy
from shardwise.planner.request import Request
from shardwise.planner.tables import (
    confidence_of,
    headlines_of,
    predictions_of,
    subject_of,
    tables_of,
    text_of,
)

if TYPE_CHECKING:
    from shardwise.graph.ir import StepIR
    from shardwise.graph.pipeline_schedules import Timed
    from shardwise.planner.budget import Candidate
    from shardwise.planner.search import Outcome
    from shardwise.rules.decomposition import Coverage


class Collective(NamedTuple):
    """All the collectives of one kind in one step, summed over the stages of a pipeline."""

    carries: str  # "activations", "parameters", "gradients", "tokens" or "keys"
    move: Move
    axes: tuple[str, ...]
    fabric: str
    calls: int
    bytes: float  # that the busiest rank sends
    seconds: float


class Throughput(NamedTuple):
    unit: str  # "tokens" or "samples"
    per_second: float  # on each device
    utilisation: float  # the model's flops, with none recomputed, as a part of the devices' peak


def _work_of(ir: "StepIR", rows: int, cluster: Cluster) -> tuple[str, int, float]:
    """What the batch counts, how many of those, and the seconds of its flops at one device's peak."""
    from shardwise.graph.ir import Role  # These need torch.
    from shardwise.planner.options import work_in

    calls = Counter(op.signature for op in ir.ops if op.signature.rule and not op.backward)
    # What a checkpoint of the model's own runs again is like a forward operator, and differentiates none.
    calls += Counter(
        op.signature
        for op in ir.ops
        if op.signature.rule and op.backward and (op.anchor >= 0 or op.signature not in calls)
    )
    works = ((work_in(signature), count) for signature, count in calls.items())
    ideal = sum(count * work.flops / cluster.peak_flops(work) for work, count in works)
    specs = (op.signature.tensors[0] for op in ir.ops if op.role is Role.BATCH)
    ids = [math.prod(spec.shape) for spec in specs if spec.ndim == 2 and not spec.dtype.is_floating_point]
    has_tokens = ids and any(signature.name == "embedding" for signature in calls)
    return ("tokens", max(ids), ideal) if has_tokens else ("samples", rows, ideal)


def _collectives_of(candidate: "Candidate") -> list[Collective]:
    solution, simulator = candidate.solution, candidate.simulator
    variables, grid = simulator.folding.variables, solution.catalogue.grid
    totals: dict[tuple[str, Move, tuple[int, ...]], np.ndarray] = defaultdict(lambda: np.zeros(3))

    crossings = simulator.runs(candidate.levels)[1] * simulator.pipeline.micro_batches
    for edge, count in zip(simulator.folding.edges, crossings, strict=True):
        source, target = solution.layout(edge.maker, edge.made), solution.layout(edge.reader, edge.read)
        for step in grid.steps(edge.spec, source, target):
            if not step.move.is_local:
                sent = step.elements * edge.spec.dtype.itemsize
                seconds = grid.fabric(step.axis).seconds(step.move, sent) * edge.surcharge
                totals[edge.carries, step.move, (step.axis,)] += count * np.array([1, sent, seconds])

    for variable, option in zip(variables, solution.options, strict=True):
        for move, axes, count, size, seconds in option.traffic:
            carries = "parameters" if move is Move.ALL_GATHER else "gradients"
            totals[carries, move, axes] += len(variable.names) * count * np.array([1, size, seconds])

    calls = simulator.runs(candidate.levels)[0] * simulator.pipeline.micro_batches
    for variable, option, count in zip(variables, solution.options, calls, strict=True):
        if exchange := option.exchange:
            key = variable.signature.exchange.kind.carries, exchange.move, exchange.axes
            totals[key] += count * np.array([exchange.calls, exchange.bytes, exchange.seconds])

    found = []
    for (carries, move, axes), total in totals.items():
        names, (calls, size, seconds) = tuple(grid.mesh.names[axis] for axis in axes), total.tolist()
        found.append(Collective(carries, move, names, grid.fabric(*axes).name, round(calls), size, seconds))
    return sorted(found, key=lambda each: -each.seconds)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """`str` gives the text that `shardwise plan` prints."""

    title: str
    precision: str | None
    cluster: Cluster
    ranking: Sequence[tuple[Mesh, Plan | PlanError]]
    """Every mesh of the devices, the best first. Empty if a mesh or a strategy was given."""
    strategy: str | None
    """The one that the plan is for, if any was given."""
    _request: Request
    _outcome: "Outcome"

    def __str__(self) -> str:
        return text_of(self)

    def __repr__(self) -> str:
        return f"<Report of {self.title} on {self.plan}>"

    def html(self) -> str:
        """One page that needs no script and no network. It draws the `frontier`, which takes more solving."""
        from shardwise.planner.page import render  # Only this needs Jinja.

        return render(
            report=self,
            subject=subject_of(self),
            headlines=headlines_of(self),
            tables=tables_of(self),
            predictions=predictions_of(self),
            confidence=confidence_of(self),
            axes=stage_mesh(self.plan.mesh).names,
            held_kinds=[kind for kind, held in self.memory_timeline.items() if any(held)],
        )

    def distribute_line(self, path: str | os.PathLike[str] = "plan.json") -> str:
        """The call that runs what was priced. Without a strategy, the plan must be saved at `path`."""
        request, options = self._request, dict[str, object](precision=self.precision)
        options["fuse_loss"] = request.fuse_loss
        if self.strategy:
            runs = parse_strategy(self.strategy, self.plan.mesh.size)
            options |= {"micro_batches": request.micro_batches, "recompute": request.recompute}
            if isinstance(runs, StrategySpec):
                options["memory"] = request.memory
            if self.plan.cuts:
                options |= {"schedule": request.schedule and request.schedule.value, "cuts": request.cuts}
        given = {"strategy": self.strategy or os.fspath(path)} | options
        keywords = ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)
        return f"run = sw.distribute(model, optimizer, {keywords})"

    def throughput(self, predicted: Prediction | None = None) -> Throughput:
        """Of the plan, or of one of the `presets`."""
        predicted = predicted or self._outcome.candidate.predicted
        seconds, (unit, count, ideal) = predicted.step_seconds * self.plan.mesh.size, self._work
        return Throughput(unit, count / seconds, ideal / seconds)

    @functools.cached_property
    def _work(self) -> tuple[str, int, float]:
        return _work_of(self._outcome.workload.at(1)[0], self._outcome.workload.rows, self.cluster)

    @property
    def budget(self) -> int:
        return self._request.memory or self.cluster.usable_memory

    @property
    def coverage(self) -> "Coverage | None":
        return self._outcome.workload.coverage

    @property
    def likely_seconds(self) -> tuple[float, float] | None:
        """The range of a real step, by published runs. None unless those have checked this cluster."""
        if PRESETS.get(self.cluster.name) != self.cluster or not (checked := CHECKED.get(self.cluster.name)):
            return None
        seconds = self._outcome.candidate.predicted.step_seconds
        return checked.low * seconds, checked.high * seconds

    @property
    def batch(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor in the global batch."""
        ops = self._outcome.workload.at(1)[0].ops
        return {op.name: op.signature.tensors[0].shape for op in ops if op.name in self.plan.inputs}

    @property
    def plan(self) -> Plan:
        return self._outcome.plan

    @property
    def presets(self) -> Mapping[str, Prediction]:
        """The strategies that were given, or else DDP, ZeRO-3 and tensor parallelism on the same mesh.

        One that does not fit is at its smallest.
        """
        return self._outcome.presets

    @property
    def unsplit(self) -> str:
        """Names a large operator that ranks repeat, if those take much of the step."""
        from shardwise.planner.unsplit import too_slow  # It needs torch.

        return too_slow(self._outcome.candidate.solution)

    @property
    def exchanges(self) -> dict[str, str]:
        """The axes of each kind of exchange that the plan has."""
        solution, found = self._outcome.candidate.solution, dict[str, dict[str, None]]()
        for variable, option in zip(solution.catalogue.folding.variables, solution.options, strict=True):
            for name, index in zip(solution.catalogue.grid.mesh.names, option.choice, strict=True):
                if variable.signature.strategies[index].exchanges:
                    found.setdefault(variable.signature.exchange.kind.name, {})[name] = None
        return {kind: f"along {', '.join(axes)}" for kind, axes in found.items()}

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """The slowest first. Small parameters that share a bucket are counted one by one."""
        return _collectives_of(self._outcome.candidate)

    @functools.cached_property
    def memory_timeline(self) -> dict[str, list[float]]:
        """The fullest rank's bytes by kind, at each operator of one step."""
        candidate = self._outcome.candidate
        ranks = list(enumerate(candidate.levels))
        fullest = max(ranks, key=lambda each: candidate.simulator.peak(candidate.solution, *each).total)
        timeline = candidate.simulator.memory_timeline(candidate.solution, *fullest)
        return {kind: held.tolist() for kind, held in timeline.items()}

    @functools.cached_property
    def schedule(self) -> "list[list[Timed]]":
        """When each rank of the pipeline runs each of its actions."""
        return self._outcome.candidate.time.actions

    @functools.cached_property
    def frontier(self) -> list[Prediction]:
        """Plans on the mesh, none both slower and larger than another, the smallest first. It solves more."""
        front: list[Prediction] = []
        for each in sorted(self._outcome.explore(), key=lambda p: (p.peak_bytes, p.step_seconds)):
            if not front or each.step_seconds < front[-1].step_seconds:
                front.append(each)
        return front
