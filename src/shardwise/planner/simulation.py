"""Plays one training step of a solution on every rank of a pipeline: its time, and its memory."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.cost import Fabric
from shardwise.flow.schedules import Pass, Schedule, Timed, play
from shardwise.flow.stages import holders
from shardwise.flow.timeline import Staging
from shardwise.layout import Move
from shardwise.plan import Prediction
from shardwise.planner.folding import GRADIENT, OPTIMIZER, OWN, Folding
from shardwise.planner.liveness import Liveness, Profile
from shardwise.planner.space import Solution, Weights
from shardwise.planner.terms import Costs

_TIMELINES = 8  # kept for each stage. One of a large model takes ten megabytes.
MEMORY_KINDS = ("parameters", "optimizer", "gradients", "activations", "gathered")
TIME_KINDS = ("compute", "recomputation", "redistribution", "gathers", "reductions", "optimizer", "bubble")


@dataclass(frozen=True)
class Pipeline:
    """A step without a pipeline is one of a single stage."""

    micro_batches: int = 1
    ranks: int = 1
    cuts: tuple[str, ...] = ()
    schedule: Schedule = Schedule.ONE_F_ONE_B


class Moment(NamedTuple):
    """A point in a rank's step: just when it runs an operator, or ends, in one of its actions."""

    rank: int
    action: int
    op: int | None


class Peak(NamedTuple):
    bytes: dict[str, int]
    moment: Moment

    @property
    def total(self) -> int:
        return sum(self.bytes.values())


class Simulator:
    """Nothing here depends on a stage's mesh, so one simulator serves them all."""

    def __init__(self, folding: Folding, pipeline: Pipeline, *, overlaps: bool) -> None:
        self.folding, self.pipeline, self._overlaps = folding, pipeline, overlaps
        flow, ranks = folding.flow, pipeline.ranks
        self.staging = Staging(flow, pipeline.cuts, defer_weights=pipeline.schedule is Schedule.ZERO_BUBBLE)
        self.holders = holders(flow, self.staging.stages, ranks)
        self.actions = pipeline.schedule.actions(ranks, self.staging.count, pipeline.micro_batches)
        forward = zip(flow.ops, self.staging.stages, strict=True)
        self._homes = {op.block: stage for op, stage in forward if op.block and not op.backward}
        self.blocks = [[b for b, s in self._homes.items() if s % ranks == rank] for rank in range(ranks)]
        self._held = np.zeros((ranks, len(folding.variables)))  # how many of a variable's parameters
        for name, own in self.holders.items():
            self._held[list(own), folding.parameters[name]] += 1
        self._liveness = functools.lru_cache(_TIMELINES * self.staging.count)(self._new_liveness)
        self.time_weights = functools.cache(self._new_time_weights)
        """The step's time as a linear form, with no block recomputed or with all. For a pipeline it is that
        of equal stages. Otherwise it is exact."""

    def peak(self, solution: Solution, rank: int, recomputed: int) -> Peak:
        """The most that a rank holds, if it recomputes so many of its blocks."""
        stages = self._stages(rank, recomputed)
        profiles = {stage: liveness.profile(solution) for stage, liveness in stages.items()}
        resting = {kind: self._resting(rank, kind) @ solution.figures for kind in (OWN, GRADIENT, OPTIMIZER)}

        @functools.cache
        def extremes(stage: int, kind: Pass, room: float) -> tuple[int, Costs, Costs]:
            """When a pass holds most, how much more than at its start, and how much more at its end."""
            steps = stages[stage].timeline.passes[kind]
            growth = _growth(profiles[stage], steps, room)
            at = int(growth.sum(0).argmax())
            return steps.start + max(at - 1, 0) // 2, growth[:, at], growth[:, -1]

        held = np.zeros(3)
        most, where = np.array([0, 0, resting[GRADIENT]]), Moment(rank, len(self.actions[rank]), None)
        for index, (kind, stage, micro_batch) in enumerate(self.actions[rank]):
            step, rise, change = extremes(stage, kind, 0 if micro_batch else resting[GRADIENT] - held[-1])
            if (held + rise).sum() > most.sum():
                later = stages[stage].timeline.steps[step : stages[stage].timeline.passes[kind].stop]
                op = next((each.op for each in later if each.op >= 0 and not each.again), None)
                most, where = held + rise, Moment(rank, index + (op is None), op)
            held = held + change
        kinds = {"parameters": resting[OWN], "optimizer": resting[OPTIMIZER], **Profile(*most)._asdict()}
        return Peak({kind: round(kinds[kind]) for kind in MEMORY_KINDS}, where)

    def memory_timeline(self, solution: Solution, rank: int, recomputed: int) -> dict[str, Costs]:
        """A rank's bytes by kind, at each step of each of its actions."""
        stages, held, parts = self._stages(rank, recomputed), np.zeros((3, 1)), []
        profiles = {stage: liveness.profile(solution) for stage, liveness in stages.items()}
        resting = {kind: self._resting(rank, kind) @ solution.figures for kind in (OWN, GRADIENT, OPTIMIZER)}
        for kind, stage, micro_batch in self.actions[rank]:
            room = 0 if micro_batch else resting[GRADIENT] - held[-1, 0]
            growth = _growth(profiles[stage], stages[stage].timeline.passes[kind], room)
            parts.append(held + growth[:, 1::2])
            held = held + growth[:, -1:]
        kinds = Profile(*np.concatenate([*parts, held], 1))._asdict()
        flat = np.ones_like(kinds["gradients"])
        kinds |= {"parameters": resting[OWN] * flat, "optimizer": resting[OPTIMIZER] * flat}
        return {kind: kinds[kind] for kind in MEMORY_KINDS}

    def predict(self, solution: Solution, recomputed: Sequence[int], link: Fabric) -> Prediction:
        """`link` joins the pipeline's ranks. No collective is taken to hide behind computation."""
        peak = max((self.peak(solution, *each) for each in enumerate(recomputed)), key=lambda p: p.total)
        timed, kinds = self.times(solution, recomputed, link)
        ends = [actions[-1].end + rest["after"] for actions, rest in zip(timed, kinds, strict=True)]
        busiest = max(kinds, key=lambda own: sum(own.values()) - own["after"])
        seconds = {kind: value for kind, value in busiest.items() if kind != "after"}
        seconds["bubble"] = float(max(ends)) - sum(seconds.values()) if self.pipeline.ranks > 1 else 0.0
        return Prediction(float(max(ends)), peak.total, seconds, peak.bytes)

    def times(
        self, solution: Solution, recomputed: Sequence[int], link: Fabric
    ) -> tuple[list[list[Timed]], list[dict[str, float]]]:
        """When each rank runs its actions; and its seconds by kind, with those "after" the last action."""
        passes = self.pipeline.micro_batches
        state = np.array([option.state for option in solution.options])
        zero = np.array([option.zero for option in solution.options])
        durations: dict[tuple[int, int], float] = {}
        transits: dict[tuple[int, int], float] = {}
        kinds = []
        for rank, count in enumerate(recomputed):
            stages, held = self._stages(rank, count), self._held[rank]
            gathers, reductions, optimizer = held @ state
            each_pass = [held * (zero == 3) @ state[:, 0] / 2, held * (zero >= 2) @ state[:, 1]]
            traffic = np.array([each_pass[0], sum(each_pass), 0]) / (passes * len(stages))
            totals = np.zeros(3)
            for stage, liveness in stages.items():
                seconds = liveness.seconds(solution)
                totals += seconds.sum(0) * passes
                for kind in Pass:
                    durations[stage, kind] = seconds[kind].sum() + traffic[kind]
                    transits[stage, kind] = sum(map(link.send_seconds, liveness.sent(solution, kind)))
            tied = (name for name, own in self.holders.items() if len(own) > 1 and rank in own)
            for name in tied:
                sent = solution.figures[self.folding.offsets[self.folding.parameters[name]] + GRADIENT]
                reductions += link.seconds(Move.ALL_REDUCE, sent) if sent else 0
            own = dict(zip(TIME_KINDS, map(float, (*totals, gathers, reductions, optimizer)), strict=False))
            after = gathers + reductions + optimizer - each_pass[0] - sum(each_pass)
            kinds.append(own | {"after": float(after)})
        timed = play(self.actions, lambda a: durations[a.stage, a.kind], lambda a: transits[a.stage, a.kind])
        return timed, kinds

    def recomputed(self, counts: Sequence[int]) -> tuple[str, ...]:
        """The first blocks of each rank: they would be kept longest."""
        return tuple(
            block for blocks, count in zip(self.blocks, counts, strict=True) for block in blocks[:count]
        )

    def _new_time_weights(self, recomputes: bool) -> Weights:
        passes, ranks = self.pipeline.micro_batches, self.pipeline.ranks
        depth = self.staging.count // ranks
        factor = (passes * depth + ranks - 1) / (ranks * depth)
        calls, crossings = self.runs([len(blocks) * recomputes for blocks in self.blocks])
        stored = self._held.sum(0) / ranks
        return Weights(factor * calls + stored, factor * crossings, np.zeros(self.folding.figures))

    def runs(self, recomputed: Sequence[int]) -> tuple[Costs, Costs]:
        """How often a micro-batch runs each variable's operator, and crosses each link."""
        stages = [each for rank in enumerate(recomputed) for each in self._stages(*rank).values()]
        calls, crossings = zip(*(each.runs() for each in stages), strict=True)
        return np.sum(calls, axis=0), np.sum(crossings, axis=0)

    def memory_weights(self, moment: Moment) -> tuple[Costs, Costs]:
        """Memory at a moment as a linear form that is never too high: with no block recomputed, and all."""
        rank = moment.rank
        stages, reached = self._stages(rank, 0), self._reached(moment)
        gradients = self._resting(rank, GRADIENT)
        if moment.action < len(self.actions[rank]):
            made = (liveness.gradients_held(reached.get((stage, 0), 0)) for stage, liveness in stages.items())
            gradients = np.minimum(gradients, sum(made))
        kept = self._resting(rank, OWN) + self._resting(rank, OPTIMIZER) + gradients
        spared = np.zeros_like(kept)
        for (stage, when), count in Counter((stage, when) for (stage, _), when in reached.items()).items():
            held, dropped = stages[stage].least_held(when)
            kept, spared = kept + count * held, spared + count * dropped
        return kept, kept - spared

    def sparing_share(self, moment: Moment) -> float:
        """The share of alike blocks that need recomputing to spare all that can be at a moment.

        A block whose backward has begun spares nothing more. Where blocks or stages differ, this is 1.
        """
        if self.pipeline.ranks > 1 or not self.folding.is_uniform:
            return 1.0
        waiting = map(self._stages(0, 0)[0].waiting_blocks, set(self._reached(moment).values()))
        return min(filter(None, waiting), default=len(self.blocks[0])) / len(self.blocks[0])

    def _reached(self, moment: Moment) -> dict[tuple[int, int], int]:
        """How far along its profile each stage of the rank has come with each micro-batch."""
        stages, actions = self._stages(moment.rank, 0), self.actions[moment.rank]
        reached = {
            (a.stage, a.micro_batch): 2 * stages[a.stage].timeline.passes[a.kind].stop - 1
            for a in actions[: moment.action]
        }
        if moment.op is not None:
            _, stage, micro_batch = actions[moment.action]
            reached[stage, micro_batch] = 2 * [step.op for step in stages[stage].timeline.steps].index(
                moment.op
            )
        return reached

    def _resting(self, rank: int, figure: int) -> Costs:
        weights, stored = np.zeros(self.folding.figures), np.flatnonzero(self._held[rank])
        weights[self.folding.offsets[stored] + figure] = self._held[rank, stored]
        return weights

    def _stages(self, rank: int, recomputed: int) -> dict[int, Liveness]:
        blocks = self.blocks[rank][:recomputed]
        own = range(rank, self.staging.count, self.pipeline.ranks)
        return {s: self._liveness(s, frozenset(b for b in blocks if self._homes[b] == s)) for s in own}

    def _new_liveness(self, stage: int, recompute: frozenset[str]) -> Liveness:
        return Liveness(self.folding, self.staging.timeline(stage, recompute), overlaps=self._overlaps)


def _growth(profile: Profile, steps: range, room: float) -> Costs:
    """By kind, how many more bytes a pass holds at each moment than at its start.

    Gradients grow by `room` at most: later micro-batches add to those of the first, as do stages that share
    a parameter.
    """
    table = np.pad(np.array(profile), ((0, 0), (1, 0)))[:, 2 * steps.start : 2 * steps.stop + 1]
    growth = table - table[:, :1]
    growth[-1] = np.minimum(growth[-1], room)
    return np.asarray(growth, float)
