"""Plans one workload: over its meshes, and on each over the numbers of micro-batches."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwise._utils.host import no_collection
from shardwise.cost import Cluster
from shardwise.cost.fabric import fabric_of
from shardwise.errors import PlanError
from shardwise.graph.pipeline_schedules import Schedule
from shardwise.layout import Mesh
from shardwise.plan import PIPELINE, Plan, Prediction, Scope, Solver, pipeline_ranks, stage_mesh
from shardwise.planner.bounds import Bound, Bounds
from shardwise.planner.budget import BudgetSearch, Candidate
from shardwise.planner.constraints import Constraints, Parallelism, match_pins, parse_pin
from shardwise.planner.estimate import Estimate, Estimator
from shardwise.planner.options import Catalogue
from shardwise.planner.problem import Problem
from shardwise.planner.request import NothingFits, Request, Unsolved, check_mesh, meshes_of
from shardwise.planner.space import ROUGH, LayoutSearch, Solution
from shardwise.planner.transfer import plan_of
from shardwise.planner.unsplit import too_large
from shardwise.planner.workload import Workload

# --- The search on one mesh ---

_SEEDED_FROM = 3  # axes
_ROUNDING = 1e-6
_REFINED = 1.02  # An exact search gains less than this on a rough one.
_PERSISTENT = ("parameters", "optimizer")  # the kinds of memory that micro-batches do not shrink


class MeshSearch:
    """The search on one mesh: a run for each number of micro-batches, then the presets and the schedules."""

    def __init__(
        self,
        problem: Problem,
        mesh: Mesh,
        uses: tuple[Parallelism, ...] = (),
        estimate: Estimate | None = None,
    ) -> None:
        """With an `estimate`, it starts from that one's uses and number of micro-batches."""
        check_mesh(mesh)
        self.mesh, self._problem, self.started = mesh, problem, time.perf_counter()
        """When the search began, or would have, had it not been set aside for other meshes."""
        self.runs: dict[int, BudgetSearch] = {}
        """By the number of micro-batches."""
        request, inner = problem.request, stage_mesh(mesh)
        inputs = parse_pin(request.inputs, inner, "the inputs") if request.inputs else None
        self._constraints = Constraints(
            uses, match_pins(request.pins, problem.workload.aliases, inner), inputs
        )
        self._axes, self._ranks = len(inner.shape), pipeline_ranks(mesh)
        seeded = request.seeded
        if seeded is None:
            seeded = request.radius is not None or (self._axes >= _SEEDED_FROM and not uses)
        self._radius = (1 if request.radius is None else request.radius) if seeded else None
        self._catalogues: dict[int, Catalogue] = {}
        self._counts, self._estimate = problem.micro_batches(self._ranks), estimate
        if estimate:
            self._counts = self._counts[self._counts.index(estimate.micro_batches) :]

    def search(self, gap: float = 0.0, ceiling: float = math.inf) -> None:
        """Tries more and more micro-batches, while they could beat both the best so far and `ceiling`."""
        rival = math.inf
        for count in self._counts:
            run = self._run(count)
            if rival < math.inf and not gap and not run.minimum:  # Most later counts lose, which this shows.
                self._search(run, ROUGH, rival, content=True)
            may_win = run.seconds <= _REFINED * min(each.seconds for each in self.runs.values())
            if not run.minimum or (run.bound < rival and may_win):
                self._search(run, gap, min(ceiling, rival), content=rival < math.inf)
            # More micro-batches never mean less work. They only save memory, or shorten a bubble.
            is_spent = run.seconds >= rival if self._ranks > 1 else not run.binds
            rival = min(rival, run.seconds)
            is_spent |= self._estimate is not None and count > self._estimate.micro_batches
            if rival < math.inf and (is_spent or self._work(run) >= min(ceiling, rival)):
                break

    def preset_may_beat(self, ceiling: float) -> bool:
        """Whether the bounds leave room for one that is quicker than both this search and `ceiling`."""
        if self._ranks == 1 and self._axes >= _SEEDED_FROM:
            return False  # The same presets are on the mesh whose data axes are one.
        runs = self.runs.values()
        to_beat = min(ceiling, *(run.seconds for run in runs)) * (1 - _ROUNDING)
        return any(run.bound < to_beat or not run.search.is_full for run in runs)

    @functools.cached_property
    def presets(self) -> dict[str, Prediction]:
        """Prices the presets, and offers each to the search, so that no plan is slower than one that fits."""
        presets = {
            "DDP": (Parallelism.DDP,) * self._axes,
            "ZeRO-3": (Parallelism.ZERO3,) * self._axes,
            "tensor parallel": (*[Parallelism.ZERO1] * (self._axes - 1), Parallelism.TENSOR),
        }
        return {name: self._preset(uses) for name, uses in presets.items()}

    def conclude(self, ceiling: float = math.inf) -> tuple[Plan, Candidate]:
        """The best plan found. Raises NothingFits if there is none."""
        runs = [run for run in self.runs.values() if run.best]
        if not runs:
            misfits = (run.smallest for run in self.runs.values() if run.smallest)
            smallest, budget = min(misfits, key=lambda each: each.predicted.peak_bytes), self._problem.budget
            raise NothingFits(budget, self.mesh, smallest.predicted, too_large(smallest.solution, budget))
        for run in runs:
            if self._work(run) < min(ceiling, *(each.seconds for each in runs)):
                self._try_schedules(run)
        winner = min(runs, key=lambda run: run.seconds)
        if winner.minimum is None:  # only a preset has been here
            winner.run()
        winner.certify()
        assert winner.best
        return plan_of(winner.best, self.mesh, self._solver(winner)), winner.best

    def _search(self, run: BudgetSearch, gap: float, ceiling: float, *, content: bool) -> None:
        run.search.gap = gap
        # Each radius goes on from the one before, so that a larger one is never worse.
        radii = range(1, min(self._radius or 0, self._axes) + 1)
        for run.search.radius in radii or [self._radius]:
            run.run(ceiling, content=content)

    def _work(self, run: BudgetSearch) -> float:
        """What a run's step would take with free memory and no bubble."""
        pipeline = run.simulator.pipeline
        return run.floor * pipeline.micro_batches / (pipeline.micro_batches + pipeline.ranks - 1)

    def _run(self, count: int) -> BudgetSearch:
        if count not in self.runs:
            named = self._estimate and self._budget_search(count, Constraints(self._estimate.uses), None)
            seed = named.quickest() if named else None
            self.runs[count] = self._budget_search(count, self._constraints, self._radius, seed)
        return self.runs[count]

    def _budget_search(
        self, count: int, constraints: Constraints, radius: int | None, seed: Solution | None = None
    ) -> BudgetSearch:
        problem, request, ranks = self._problem, self._problem.request, self._ranks
        if count not in self._catalogues:
            self._catalogues[count] = problem.catalogue(self.mesh, count, self._constraints.parameters)
        catalogue, rows = self._catalogues[count], problem.workload.at(count)[1]
        folding = catalogue.folding
        simulator = problem.simulator(folding, count, ranks, problem.first_schedule(ranks))
        limits = constraints.limits(folding, rows, catalogue.grid.mesh)
        by_rows = (rows.strategies.get(each.ops[0]) if each.ops else None for each in folding.variables)
        hint = [None if index is None else (index,) * self._axes for index in by_rows]
        search = LayoutSearch(
            catalogue, limits, radius=radius, relax=request.relax, hint=hint, cache=problem.seeds, seed=seed
        )
        link = fabric_of(problem.cluster, self.mesh, (0,))
        return BudgetSearch(search, simulator, link, problem.budget, problem.recompute)

    def _preset(self, uses: tuple[Parallelism, ...]) -> Prediction:
        """At its quickest if it fits, and otherwise at its smallest."""
        problem, budget = self._problem, self._problem.budget
        competes = not (self._constraints.parameters or self._constraints.inputs or problem.request.relax)

        def merit(predicted: Prediction) -> tuple[int, float]:
            return max(predicted.peak_bytes, budget), predicted.step_seconds

        found: list[Prediction] = []
        for count in sorted(self.runs) if self._estimate else self._counts:
            run = self._budget_search(count, Constraints(uses), None)
            candidate = run.fitted(run.quickest())
            predicted = candidate.predicted
            improves = all(merit(predicted) < merit(earlier) for earlier in found)
            found.append(predicted)
            quickest = min(run.seconds for run in self.runs.values())
            if competes and (count in self.runs or merit(predicted) < (budget, quickest)):
                self._run(count).consider(candidate.solution)
            needs_room = predicted.peak_bytes > budget or any(candidate.levels)
            has_room = sum(predicted.bytes[kind] for kind in _PERSISTENT) < budget
            if not (improves and has_room and (needs_room or self._ranks > 1)):
                break
        return min(found, key=merit)

    def _try_schedules(self, run: BudgetSearch) -> None:
        if run.best and self._ranks > 1 and not self._problem.request.schedule:
            solution, count = run.best.solution, run.simulator.pipeline.micro_batches
            for schedule in (Schedule.ZERO_BUBBLE, Schedule.INTERLEAVED):
                with contextlib.suppress(PlanError):  # too few layers or cuts to interleave
                    run.consider(
                        solution, self._problem.simulator(run.search.folding, count, self._ranks, schedule)
                    )

    def _solver(self, winner: BudgetSearch) -> Solver:
        assert winner.best
        assert winner.minimum
        solved = [run for run in self.runs.values() if run.minimum]
        # A run is bounded where all blocks recompute alike. Between those levels lie only alike blocks.
        is_full = (
            self._ranks == 1
            and not self._estimate
            and all(
                run.search.is_full and (run.search.folding.is_uniform or not run.may_recompute_some)
                for run in solved
            )
        )
        bounded = solved if is_full else [winner]
        # A pipeline is solved as if its stages were equal. Its bubble is then taken to keep its share.
        scale = winner.seconds / winner.objective(winner.best) if self._ranks > 1 else 1.0
        most = math.inf if is_full else winner.seconds
        return Solver(
            objective=winner.seconds,
            lower_bound=min(most, *(run.bound * scale for run in bounded)),
            scope=Scope.FULL if is_full else Scope.RESTRICTED,
            radius=self._radius,
            lp_objective=min(most, *(run.lp_bound * scale for run in bounded)),
            lp_status=winner.minimum.lp_status,
            fractional=winner.minimum.fractional + winner.mixed,
            variables=len(winner.search.folding.variables),
            seconds=time.perf_counter() - self.started,
        )


# --- The search over meshes ---

_NOT_WORTH_WAITING = 0.1  # for a job. A bound counts no collective, so a mesh would gain far less.
_CONTENDS = 1.1  # A mesh that is sure to be this much slower than another gets no more than a first plan.
_AXIS_PENALTY = 1.03
_EFFORT = 45_000
"""For all the meshes of a ranking. It is counted, not timed, so that every machine finds the same plan."""
_PATIENCE = 4  # times that effort, while no plan fits


@dataclass(frozen=True, eq=False)
class Outcome:
    plan: Plan
    candidate: Candidate
    presets: dict[str, Prediction]
    runs: Sequence[BudgetSearch]
    workload: Workload

    def explore(self) -> list[Prediction]:
        """Plans from the quickest to the smallest."""
        for run in self.runs:
            run.explore()
        return [each for run in self.runs for each in run.seen]


class Planner:
    """Plans one workload, on one mesh or on each that some devices can form."""

    def __init__(self, workload: Workload, cluster: Cluster, request: Request | None = None) -> None:
        self.workload, self.request = workload, request or Request()
        self._problem = Problem(workload, cluster, self.request)
        self.budget, self.seeds = self._problem.budget, self._problem.seeds
        self._leader: tuple[MeshSearch, Outcome, float] | None = None
        """Of the last ranking, with the seconds that it took."""

    def plan(self, mesh: Mesh, uses: tuple[Parallelism, ...] = ()) -> Outcome:
        """The quickest plan on `mesh` that fits. `uses` makes it a preset, with a use for each stage axis."""
        if self._leader and self._leader[0].mesh == mesh and not uses:
            mesh_search, _, spent = self._leader
            mesh_search.started = time.perf_counter() - spent
        else:
            mesh_search = MeshSearch(self._problem, mesh, uses)
        with no_collection():
            mesh_search.search()
            rivals = {} if uses else mesh_search.presets
            plan, candidate = mesh_search.conclude()
        return Outcome(plan, candidate, rivals, list(mesh_search.runs.values()), self.workload)

    def meshes(self, devices: int) -> list[Mesh]:
        """The meshes worth trying. A pipeline needs layers to cut, and a batch that may be split."""
        is_asked = bool(self.request.schedule or self.request.cuts) and devices > 1
        depth = len(self.workload.at(1)[0].blocks) if is_asked or self.workload.divisible else 1
        if not is_asked:
            return meshes_of(devices, stages=depth)
        # If none suits, planning one cuts between smaller modules, or says why it cannot.
        meshes = [mesh for mesh in meshes_of(devices, stages=devices) if mesh.names[0] == PIPELINE]
        suits = self._problem.suits_cuts if self.request.cuts else lambda ranks: ranks <= depth
        return [mesh for mesh in meshes if suits(pipeline_ranks(mesh))] or meshes

    def rank(
        self,
        meshes: Sequence[Mesh],
        progress: Callable[[int, int], None] = lambda done, total: None,
        gap: float = ROUGH,
    ) -> list[tuple[Mesh, Plan | PlanError]]:
        """Each mesh with its plan, the quickest first, and then those that have none with the reason.

        It skips a mesh whose bound is within `gap` of the best plan so far. If too many are left, it takes
        the most promising. The plans may be a little off their optimum, and `plan` goes on from the first.
        """
        with no_collection():
            efforts = {mesh: self._effort(mesh) for mesh in meshes}
            estimates: dict[Mesh, Estimate] = {}
            if sum(efforts.values()) > _EFFORT:
                estimates = {mesh: self._estimator.best(mesh) for mesh in meshes}
                meshes = sorted(meshes, key=lambda mesh: _solving_order(mesh, estimates[mesh]))
        found: list[tuple[Mesh, Plan | PlanError]] = []
        skipped: list[Mesh] = []
        spent = 0
        for done, mesh in enumerate(meshes):
            effort = _EFFORT * (1 if any(isinstance(plan, Plan) for _, plan in found) else _PATIENCE)
            if found and (spent + efforts[mesh] > effort or not self._may_win(mesh, found, gap)):
                skipped.append(mesh)
                continue
            progress(done, len(meshes))
            spent += efforts[mesh]
            found.append((mesh, self._rough_plan(mesh, found, estimates.get(mesh))))
        unsolved = [
            (mesh, self._unsolved(mesh, estimates[mesh] if self._may_win(mesh, found, gap) else None))
            for mesh in skipped
        ]
        return [*sorted(found, key=_order), *unsolved]

    def best(self, devices: int) -> Outcome:
        """The first plan of a ranking, but it skips the meshes on which there is little left to gain."""
        best_of(self.rank(self.meshes(devices), gap=_NOT_WORTH_WAITING))
        assert self._leader
        return self._leader[1]

    def bound(self, mesh: Mesh) -> Bound:
        """No plan on `mesh` is predicted to take less time, or less memory."""
        with no_collection():
            return self._bounds.of(mesh)

    def _may_win(self, mesh: Mesh, found: Sequence[tuple[Mesh, Plan | PlanError]], gap: float) -> bool:
        """While nothing fits, the winner is the smallest, since the error names the budget that would do."""
        bound, (_, lead) = self.bound(mesh), min(found, key=_order)
        if isinstance(lead, PlanError):
            return not isinstance(lead, NothingFits) or bound.bytes < lead.smallest.peak_bytes
        assert lead.predicted
        return bound.bytes <= self.budget and bound.seconds * (1 + gap) < lead.predicted.step_seconds

    def _unsolved(self, mesh: Mesh, estimate: Estimate | None) -> Unsolved:
        bound = self.bound(mesh)
        seconds = bound.seconds if bound.bytes <= self.budget else math.inf
        if estimate is None:
            return Unsolved(seconds)
        return Unsolved(seconds, math.inf if estimate.excess else max(seconds, estimate.seconds))

    @functools.cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self._problem)

    @functools.cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self._problem)

    def _effort(self, mesh: Mesh) -> int:
        """Solving takes time for each variable's options, and simulating for each operator."""
        folding = self.workload.folding(1, self.request.fold, ())
        return len(folding.variables) * int(3 ** len(stage_mesh(mesh).shape)) + len(folding.ir.ops) // 4

    def _rough_plan(
        self, mesh: Mesh, earlier: Sequence[tuple[Mesh, Plan | PlanError]], estimate: Estimate | None
    ) -> Plan | PlanError:
        """A quick plan, with no more care than it needs to be compared with the `earlier` ones."""
        failed, seconds, _ = lead = min(map(_order, earlier), default=(math.inf, 0, 0))
        ceiling = math.inf if failed else seconds
        try:
            with no_collection():
                mesh_search = MeshSearch(self._problem, mesh, estimate=estimate)
                mesh_search.search(ROUGH, ceiling * _CONTENDS)
                rivals = mesh_search.presets if mesh_search.preset_may_beat(ceiling) else {}
                plan, candidate = mesh_search.conclude(ceiling * _CONTENDS)
        except PlanError as error:
            return error.with_traceback(None)
        if _order((mesh, plan)) < lead:
            outcome = Outcome(plan, candidate, rivals, list(mesh_search.runs.values()), self.workload)
            self._leader = mesh_search, outcome, time.perf_counter() - mesh_search.started
        return plan


def _solving_order(mesh: Mesh, estimate: Estimate) -> tuple[float, float]:
    """A mesh with one more axis takes longer to solve, and is searched less widely. So it goes first only
    if its estimate is clearly better."""
    return estimate.excess, estimate.seconds * _AXIS_PENALTY ** len(mesh.shape)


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
