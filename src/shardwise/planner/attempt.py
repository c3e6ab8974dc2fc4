"""The search on one mesh: a run for each number of micro-batches, then the presets and the schedules."""

import contextlib
import math
import time

from shardwise.errors import PlanError
from shardwise.flow.schedules import Schedule
from shardwise.layout import Mesh
from shardwise.plan import Plan, Prediction, Scope, Solver, pipeline_ranks, stage_mesh
from shardwise.planner.budget import Budgeting, Candidate
from shardwise.planner.constraints import Constraints, Use, match_pins, parse_pin
from shardwise.planner.meshes import check_mesh
from shardwise.planner.options import Catalogue
from shardwise.planner.problem import Problem
from shardwise.planner.request import NothingFits
from shardwise.planner.seeding import ROUGH, Search
from shardwise.planner.transfer import plan_of

_SEEDED_FROM = 3  # axes
_ROUNDING = 1e-6
_RESTING = ("parameters", "optimizer")  # the kinds of memory that micro-batches do not shrink


class Attempt:
    def __init__(self, problem: Problem, mesh: Mesh, uses: tuple[Use, ...] = ()) -> None:
        check_mesh(mesh)
        self.mesh, self._problem, self.started = mesh, problem, time.perf_counter()
        """When the search began, or would have, had it not been set aside for other meshes."""
        self.runs: dict[int, Budgeting] = {}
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

    def search(self, gap: float = 0.0, ceiling: float = math.inf) -> None:
        """Tries more and more micro-batches, while they could beat both the best so far and `ceiling`."""
        rival = math.inf
        for count in self._problem.micro_batches(self._ranks):
            run = self._run(count)
            if rival < math.inf and not gap:  # Most later counts lose, which a rough run shows.
                self._search(run, ROUGH, rival, content=True)
            if run.bound < rival or not run.minimum:
                self._search(run, gap, min(ceiling, rival), content=rival < math.inf)
            # More micro-batches never mean less work. They only save memory, or shorten a bubble.
            is_spent = run.seconds >= rival if self._ranks > 1 else not run.binds
            rival = min(rival, run.seconds)
            if rival < math.inf and (is_spent or self._work(run) >= min(ceiling, rival)):
                break

    def preset_may_beat(self, ceiling: float) -> bool:
        """Whether the bounds leave room for one that is quicker than both this search and `ceiling`."""
        if self._ranks == 1 and self._axes >= _SEEDED_FROM:
            return False  # The same presets are on the mesh whose data axes are one.
        runs = self.runs.values()
        to_beat = min(ceiling, *(run.seconds for run in runs)) * (1 - _ROUNDING)
        return any(run.bound < to_beat or not run.search.is_full for run in runs)

    def try_presets(self) -> dict[str, Prediction]:
        """Prices the presets, and offers each to the search, so that no plan is slower than one that fits."""
        presets = {
            "DDP": (Use.DDP,) * self._axes,
            "ZeRO-3": (Use.ZERO3,) * self._axes,
            "tensor parallel": (*[Use.ZERO1] * (self._axes - 1), Use.TENSOR),
        }
        return {name: self._preset(uses) for name, uses in presets.items()}

    def conclude(self, ceiling: float = math.inf) -> tuple[Plan, Candidate]:
        """The best plan found. Raises NothingFits if there is none."""
        runs = [run for run in self.runs.values() if run.best]
        if not runs:
            misfits = (run.smallest.predicted for run in self.runs.values() if run.smallest)
            raise NothingFits(self._problem.budget, self.mesh, min(misfits, key=lambda each: each.peak_bytes))
        for run in runs:
            if self._work(run) < min(ceiling, *(each.seconds for each in runs)):
                self._try_schedules(run)
        winner = min(runs, key=lambda run: run.seconds)
        if winner.minimum is None:  # only a preset has been here
            winner.run()
        winner.certify()
        assert winner.best
        return plan_of(winner.best, self.mesh, self._solver(winner)), winner.best

    def _search(self, run: Budgeting, gap: float, ceiling: float, *, content: bool) -> None:
        run.search.gap = gap
        # Each radius goes on from the one before, so that a larger one is never worse.
        radii = range(1, min(self._radius or 0, self._axes) + 1)
        for run.search.radius in radii or [self._radius]:
            run.run(ceiling, content=content)

    def _work(self, run: Budgeting) -> float:
        """What a run's step would take with free memory and no bubble."""
        pipeline = run.simulator.pipeline
        return run.floor * pipeline.micro_batches / (pipeline.micro_batches + pipeline.ranks - 1)

    def _run(self, count: int) -> Budgeting:
        if count not in self.runs:
            self.runs[count] = self._budgeting(count, self._constraints, self._radius)
        return self.runs[count]

    def _budgeting(self, count: int, constraints: Constraints, radius: int | None) -> Budgeting:
        problem, request, ranks = self._problem, self._problem.request, self._ranks
        if count not in self._catalogues:
            self._catalogues[count] = problem.catalogue(self.mesh, count, self._constraints.parameters)
        catalogue, rows = self._catalogues[count], problem.workload.at(count)[1]
        folding = catalogue.folding
        simulator = problem.simulator(folding, count, ranks, problem.first_schedule(ranks))
        limits = constraints.limits(folding, rows, catalogue.grid.mesh)
        by_rows = (rows.strategies.get(each.ops[0]) if each.ops else None for each in folding.variables)
        hint = [None if index is None else (index,) * self._axes for index in by_rows]
        search = Search(catalogue, limits, radius=radius, relax=request.relax, hint=hint, cache=problem.seeds)
        link = problem.cluster.fabric(self.mesh, (0,))
        return Budgeting(search, simulator, link, problem.budget, request.recompute)

    def _preset(self, uses: tuple[Use, ...]) -> Prediction:
        """At its quickest if it fits, and otherwise at its smallest."""
        problem, budget = self._problem, self._problem.budget
        competes = not (self._constraints.parameters or self._constraints.inputs or problem.request.relax)

        def merit(predicted: Prediction) -> tuple[int, float]:
            return max(predicted.peak_bytes, budget), predicted.step_seconds

        found: list[Prediction] = []
        for count in problem.micro_batches(self._ranks):
            candidate = self._budgeting(count, Constraints(uses), None).run_once()
            predicted = candidate.predicted
            improves = all(merit(predicted) < merit(earlier) for earlier in found)
            found.append(predicted)
            quickest = min(run.seconds for run in self.runs.values())
            if competes and (count in self.runs or merit(predicted) < (budget, quickest)):
                self._run(count).consider(candidate.solution)
            needs_room = predicted.peak_bytes > budget or any(candidate.recomputed)
            has_room = sum(predicted.bytes[kind] for kind in _RESTING) < budget
            if not (improves and has_room and (needs_room or self._ranks > 1)):
                break
        return min(found, key=merit)

    def _try_schedules(self, run: Budgeting) -> None:
        if run.best and self._ranks > 1 and not self._problem.request.schedule:
            solution, count = run.best.solution, run.simulator.pipeline.micro_batches
            for schedule in (Schedule.ZERO_BUBBLE, Schedule.INTERLEAVED):
                with contextlib.suppress(PlanError):  # too few layers or cuts to interleave
                    run.consider(
                        solution, self._problem.simulator(run.search.folding, count, self._ranks, schedule)
                    )

    def _solver(self, winner: Budgeting) -> Solver:
        assert winner.best
        assert winner.minimum
        solved = [run for run in self.runs.values() if run.minimum]
        # A run is bounded with no block recomputed and with all. Between those lie only alike blocks.
        is_full = self._ranks == 1 and all(
            run.search.is_full and (run.search.folding.is_uniform or not run.may_recompute_some)
            for run in solved
        )
        bounded = solved if is_full else [winner]
        # A pipeline is solved as if its stages were equal. Its bubble is then taken to keep its share.
        scale = winner.seconds / winner.objective(winner.best)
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
