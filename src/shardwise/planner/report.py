"""A plan, and the figures that explain it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwise.cost import Cluster
from shardwise.errors import PlanError
from shardwise.layout import Mesh
from shardwise.plan import Plan, Prediction
from shardwise.planner.collectives import Collective, collectives_of

if TYPE_CHECKING:
    from shardwise.flow.schedules import Timed
    from shardwise.planner.planning import Outcome
    from shardwise.planner.workload import Workload
    from shardwise.rules.decomposition import Coverage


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
        return {op.name: op.form.tensors[0].shape for op in ops if op.name in self.plan.inputs}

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
        candidate, link = self._outcome.candidate, self.cluster.fabric(self.plan.mesh, (0,))
        return candidate.simulator.times(candidate.solution, candidate.recomputed, link)[0]

    @functools.cached_property
    def frontier(self) -> list[Prediction]:
        """Plans on the mesh, none both slower and larger than another, the smallest first. It solves more."""
        front: list[Prediction] = []
        for each in sorted(self._outcome.explore(), key=lambda p: (p.peak_bytes, p.step_seconds)):
            if not front or each.step_seconds < front[-1].step_seconds:
                front.append(each)
        return front
