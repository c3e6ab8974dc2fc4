"""Plans one workload, on one mesh or on each that some devices can form."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwise._gc import no_collection
from shardwise.cost import Cluster
from shardwise.errors import PlanError
from shardwise.layout import Mesh
from shardwise.plan import PIPELINE, Plan, Prediction
from shardwise.planner.attempt import Attempt
from shardwise.planner.budget import Budgeting, Candidate
from shardwise.planner.constraints import Use
from shardwise.planner.meshes import meshes_of
from shardwise.planner.problem import Problem
from shardwise.planner.request import NothingFits, Request
from shardwise.planner.seeding import ROUGH
from shardwise.planner.workload import Workload

_NEARLY_IDEAL = 1.15  # The ideal sends nothing, so other meshes could gain far less than this.
_CONTENDS = 1.1  # A mesh that is sure to be this much slower than another gets no more than a first plan.


@dataclass(frozen=True, eq=False)
class Outcome:
    plan: Plan
    candidate: Candidate
    presets: dict[str, Prediction]
    runs: Sequence[Budgeting]

    def explore(self) -> list[Prediction]:
        """Plans from the quickest to the smallest."""
        for run in self.runs:
            run.explore()
        return [each for run in self.runs for each in run.seen]


class Planner:
    def __init__(self, workload: Workload, cluster: Cluster, request: Request | None = None) -> None:
        self.workload, self.cluster, self.request = workload, cluster, request or Request()
        self._problem = Problem(workload, cluster, self.request)
        self.budget, self.seeds = self._problem.budget, self._problem.seeds
        self._leader: tuple[Attempt, float] | None = None  # of the last ranking, with the seconds it took

    def plan(self, mesh: Mesh, uses: tuple[Use, ...] = (), *, presets: bool = True) -> Outcome:
        """The quickest plan on `mesh` that fits. `uses` makes it a preset, with a use for each stage axis."""
        if self._leader and self._leader[0].mesh == mesh and not uses:
            attempt, spent = self._leader
            attempt.started = time.perf_counter() - spent
        else:
            attempt = Attempt(self._problem, mesh, uses)
        with no_collection():
            attempt.search()
            rivals = attempt.try_presets() if presets and not uses else {}
            plan, candidate = attempt.conclude()
        return Outcome(plan, candidate, rivals, list(attempt.runs.values()))

    def meshes(self, devices: int) -> list[Mesh]:
        """The meshes worth trying. A pipeline needs layers to cut, and leave to split the batch."""
        pipelined = bool(self.request.schedule or self.request.cuts)
        may_split = pipelined or self.request.micro_batches or self.workload.divisible
        meshes = meshes_of(devices, stages=len(self.workload.at(1)[0].blocks) if may_split else 1)
        return [mesh for mesh in meshes if mesh.names[0] == PIPELINE or not pipelined] or meshes

    def rank(
        self, meshes: Sequence[Mesh], progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[tuple[Mesh, Plan | PlanError]]:
        """Each mesh with its plan, the quickest first, and then those that have none with the reason.

        These plans may be a fraction of a percent from their optimum. `plan` goes on from the first.
        """
        found: list[tuple[Mesh, Plan | PlanError]] = []
        for mesh in meshes:
            progress(len(found), len(meshes))
            found.append((mesh, self._sketch(mesh, found)))
        return sorted(found, key=_order)

    def best(self, devices: int) -> Plan:
        """The first plan of a ranking, but it looks no further once there is little left to gain."""
        enough = self._problem.ideal_seconds(devices) * _NEARLY_IDEAL
        found: list[tuple[Mesh, Plan | PlanError]] = []
        for mesh in self.meshes(devices):
            found.append((mesh, self._sketch(mesh, found)))
            if _order(found[-1]) < (0, enough):
                break
        return best_of(sorted(found, key=_order))

    def _sketch(self, mesh: Mesh, earlier: Sequence[tuple[Mesh, Plan | PlanError]]) -> Plan | PlanError:
        """A quick plan, with no more care than it needs to be compared with the `earlier` ones."""
        failed, seconds, _ = lead = min(map(_order, earlier), default=(3, 0, 0))
        ceiling = math.inf if failed else seconds
        try:
            with no_collection():
                attempt = Attempt(self._problem, mesh)
                attempt.search(ROUGH, ceiling * _CONTENDS)
                if attempt.preset_may_beat(ceiling):
                    attempt.try_presets()
                plan, _ = attempt.conclude(ceiling * _CONTENDS)
        except PlanError as error:
            return error.with_traceback(None)
        if _order((mesh, plan)) < lead:
            self._leader = attempt, time.perf_counter() - attempt.started
        return plan


def best_of(ranking: Sequence[tuple[Mesh, Plan | PlanError]]) -> Plan:
    """The first plan of a ranking. If it has none, its first reason is the one nearest to success."""
    if isinstance(best := ranking[0][1], PlanError):
        raise best
    return best


def _order(entry: tuple[Mesh, Plan | PlanError]) -> tuple[int, float, int]:
    mesh, plan = entry
    if isinstance(plan, PlanError):
        return (1, plan.smallest.peak_bytes, 0) if isinstance(plan, NothingFits) else (2, 0, 0)
    assert plan.predicted is not None
    return 0, float(f"{plan.predicted.step_seconds:.6g}"), len(mesh.shape)
