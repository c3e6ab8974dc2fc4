"""A plan, and the figures that explain it."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardwise.cost import Cluster
from shardwise.cost.fabric import fabric_of
from shardwise.errors import PlanError
from shardwise.layout import Mesh, Move
from shardwise.plan import Plan, Prediction

if TYPE_CHECKING:
    from shardwise.graph.pipeline_schedules import Timed
    from shardwise.planner.budget import Candidate
    from shardwise.planner.search import Outcome
    from shardwise.planner.workload import Workload
    from shardwise.rules.decomposition import Coverage


class Collective(NamedTuple):
    """All the collectives of one kind in one step, summed over the stages of a pipeline."""

    carries: str  # "activations", "parameters" or "gradients"
    move: Move
    axes: tuple[str, ...]
    fabric: str
    calls: int
    bytes: float  # that the busiest rank sends
    seconds: float


def collectives_of(candidate: "Candidate") -> list[Collective]:
    solution, simulator = candidate.solution, candidate.simulator
    catalogue, variables, grid = solution.catalogue, simulator.folding.variables, solution.catalogue.grid
    totals: dict[tuple[str, Move, tuple[int, ...]], np.ndarray] = defaultdict(lambda: np.zeros(3))

    crossings = simulator.runs(candidate.recomputed)[1] * simulator.pipeline.micro_batches
    for edge, count in zip(simulator.folding.edges, crossings, strict=True):
        source = catalogue.layout(variables[edge.maker], solution.options[edge.maker], edge.made)
        target = catalogue.layout(variables[edge.reader], solution.options[edge.reader], edge.read)
        is_gradient = variables[edge.reader].param is not None
        carries = "gradients" if is_gradient else "parameters" if edge.surcharge > 1 else "activations"
        for step in grid.steps(edge.spec, source, target):
            if not step.move.is_local:
                sent = step.elements * edge.spec.dtype.itemsize
                seconds = grid.fabric(step.axis).seconds(step.move, sent) * edge.surcharge
                totals[carries, step.move, (step.axis,)] += count * np.array([1, sent, seconds])

    for variable, option in zip(variables, solution.options, strict=True):
        for move, axes, count, size, seconds in option.traffic:
            carries = "parameters" if move is Move.ALL_GATHER else "gradients"
            totals[carries, move, axes] += len(variable.names) * count * np.array([1, size, seconds])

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
    budget: int
    coverage: "Coverage | None"
    ranking: Sequence[tuple[Mesh, Plan | PlanError]]
    """Every mesh that was tried, the best first. Empty if a mesh was given."""
    _outcome: "Outcome"
    _workload: "Workload"

    def __str__(self) -> str:
        from shardwise.planner.display.text import text_of

        return text_of(self)

    def __repr__(self) -> str:
        return f"<Report of {self.title} on {self.plan}>"

    def html(self) -> str:
        """One page that needs no script and no network. It draws the `frontier`, which takes more solving."""
        from shardwise.planner.display.page import page_of

        return page_of(self)

    @property
    def batch(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor in the global batch."""
        ops = self._workload.at(1)[0].ops
        return {op.name: op.signature.tensors[0].shape for op in ops if op.name in self.plan.inputs}

    @property
    def plan(self) -> Plan:
        return self._outcome.plan

    @property
    def presets(self) -> Mapping[str, Prediction]:
        """DDP, ZeRO-3 and tensor parallelism on the same mesh. One that does not fit is at its smallest."""
        return self._outcome.presets

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """The slowest first. Small parameters that share a bucket are counted one by one."""
        return collectives_of(self._outcome.candidate)

    @functools.cached_property
    def memory_timeline(self) -> dict[str, list[float]]:
        """The fullest rank's bytes by kind, at each operator of one step."""
        candidate = self._outcome.candidate
        ranks = list(enumerate(candidate.recomputed))
        fullest = max(ranks, key=lambda each: candidate.simulator.peak(candidate.solution, *each).total)
        timeline = candidate.simulator.memory_timeline(candidate.solution, *fullest)
        return {kind: sizes.tolist() for kind, sizes in timeline.items()}

    @functools.cached_property
    def schedule(self) -> "list[list[Timed]]":
        """When each rank of the pipeline runs each of its actions."""
        candidate, link = self._outcome.candidate, fabric_of(self.cluster, self.plan.mesh, (0,))
        return candidate.simulator.times(candidate.solution, candidate.recomputed, link)[0]

    @functools.cached_property
    def frontier(self) -> list[Prediction]:
        """Plans on the mesh, none both slower and larger than another, the smallest first. It solves more."""
        front: list[Prediction] = []
        for each in sorted(self._outcome.explore(), key=lambda p: (p.peak_bytes, p.step_seconds)):
            if not front or each.step_seconds < front[-1].step_seconds:
                front.append(each)
        return front
