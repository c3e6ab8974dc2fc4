"""Simulates one training step of a solution on every pipeline stage: its time and its memory."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.cost.fabric import Fabric
from shardwise.graph.ir import STORED, Role
from shardwise.graph.pipeline_schedules import Pass, Schedule, Timed, simulate
from shardwise.graph.pipeline_stages import SEND, Staging, Timeline, holders, recomputed_results
from shardwise.layout import Move
from shardwise.plan import Prediction
from shardwise.planner.folding import GATHERED, GRADIENT, OPTIMIZER, OWN, PIECE, Folding
from shardwise.planner.ilp import Costs
from shardwise.planner.space import Solution, Weights

# --- Liveness: the bytes that one stage holds at each step of one micro-batch, under any solution ---

Indices = NDArray[np.intp]

_SPREADING = ("expand", "unfold", "as_strided")  # views that may be larger than their memory


class Profile(NamedTuple):
    """Bytes during each step, and then in the gap after it: twice as many entries as steps."""

    activations: Costs
    gathered: Costs
    gradients: Costs


class Liveness:
    """The timeline as arrays. Each slot and each reading of one may own memory, or alias what it came from.

    A reading owns memory if it redistributes. A view aliases its reading, and so keeps that alive.
    """

    def __init__(self, folding: Folding, timeline: Timeline, *, overlaps: bool) -> None:
        ir, steps, slots = folding.ir, timeline.steps, len(timeline.values)
        self.timeline, self._folding = timeline, folding
        of_op, offsets = folding.of_op.tolist(), folding.offsets.tolist()
        born, parent, figure, scale = [0] * slots, list(range(slots)), [0] * slots, [1] * slots
        edges: list[int] = []
        reading: dict[int, int] = {}
        for at, step in enumerate(steps):
            reading[at] = len(born)
            for slot in step.results:
                maker, place = ir.makers[timeline.values[slot]]
                signature = ir.ops[maker].signature
                born[slot], figure[slot] = at, offsets[of_op[maker]] + place - signature.arity
                if signature.role is Role.PARAMETER:
                    dtype = signature.tensors[0].dtype
                    is_cast = dtype != ir.parameters[ir.ops[maker].name].dtype
                    figure[slot] += PIECE if is_cast else GATHERED
                    scale[slot] = dtype.itemsize
                elif step.op >= 0 and (signature.is_view or signature.role is Role.KEEP):
                    parent[slot] = reading[at]
            born += [at] * len(step.operands)
            parent += step.operands
            edges += folding.of_read[step.op] if step.op >= 0 else [-1] * len(step.operands)
        self._figure, self._scale, self._edges = np.array(figure, int), np.array(scale), np.array(edges, int)
        self._parent, self._start = np.array(parent, int), np.array(born, int)
        self._end = np.array(timeline.last + born[slots:], int)
        self._is_weight = np.zeros(len(born), bool)
        self._mark_unshards()
        self._mark_grad_reductions(reading, overlaps)

        ops = np.array([step.op for step in steps], int)
        self._again = np.array([step.is_recompute for step in steps], bool)
        self._pass = np.repeat(range(3), list(map(len, timeline.passes)))
        computes = [index >= 0 and ir.ops[index].role not in STORED for index in ops.tolist()]
        self._computes = np.flatnonzero(computes)
        self._variables = folding.of_op[ops[self._computes]]
        self._reading_steps = np.array(born[slots:], int)
        self._sent = [
            [step.operands for step in steps[p.start : p.stop] if step.op == SEND] for p in timeline.passes
        ]

    def profile(self, solution: Solution) -> Profile:
        slots, everything = len(self._figure), np.arange(len(self._parent))
        sizes = np.concatenate(
            [solution.figures[self._figure] * self._scale, np.append(solution.copies, 0)[self._edges]]
        )
        owner = self._parent.copy()
        owner[slots:] = np.where(sizes[slots:] > 0, everything[slots:], owner[slots:])
        while not np.array_equal(further := owner[owner], owner):
            owner = further
        end = self._end.copy()
        np.maximum.at(end, owner, self._end)
        sizes[owner != everything] = 0

        def held(sizes: Costs, start: Indices, stop: Indices | None = None) -> Costs:
            length = 2 * len(self.timeline.steps)
            freed = 0 if stop is None else np.bincount(stop, sizes, length)
            change = np.bincount(start, sizes, length) - freed
            return np.asarray(change, float).cumsum()

        # A gradient that stays whole is the term itself. A sharded one is made while the term still lives.
        kept, whole = (solution.figures[self._gradients + each] for each in (GRADIENT, PIECE))
        arrives = 2 * self._reduced + (kept >= whole * self._widths)
        return Profile(
            held(sizes * ~self._is_weight, 2 * self._start, 2 * end + 1),
            held(sizes * self._is_weight, 2 * self._start, 2 * end + 1),
            held(kept, arrives),
        )

    def seconds(self, solution: Solution) -> Costs:
        """By pass: the time to compute, to compute again, and to redistribute."""
        kinds = 3 * self._pass[self._computes] + self._again[self._computes]
        transfers = np.append(solution.transfers, 0)[self._edges]
        sending = solution.sending[self._variables]
        totals = np.bincount(kinds, solution.seconds[self._variables] - sending, 9)
        totals += np.bincount(3 * self._pass[self._computes] + 2, sending, 9)
        moving = np.bincount(3 * self._pass[self._reading_steps] + 2, transfers, 9)
        return np.asarray(totals + moving, float).reshape(3, 3)

    def runs(self) -> tuple[Indices, Indices]:
        """How often each variable's operator runs, and each edge is crossed."""
        calls = np.bincount(self._variables, minlength=len(self._folding.variables))
        return calls, np.bincount(self._edges[self._edges >= 0], minlength=len(self._folding.edges))

    def sent(self, solution: Solution, which: int) -> list[float]:
        """The bytes of each tensor that a pass sends."""
        return [solution.figures[self._figure[slot]] for slots in self._sent[which] for slot in slots]

    def least_held(self, moment: int) -> tuple[Costs, Costs]:
        """How often each figure of memory is held at a moment of the profile, whatever the layouts.

        The second array is the part that a block's recomputation spares. Of views that may share memory
        only one counts, so the sum never exceeds the profile.
        """
        folding, timeline, ir = self._folding, self.timeline, self._folding.ir
        held, spared = np.zeros((2, folding.figures))
        for slot, block in self._surely_held(moment):
            held[self._figure[slot]] += self._scale[slot]
            if block:
                spared[self._figure[slot]] += self._scale[slot]
        step = timeline.steps[moment // 2]
        if moment % 2 == 0 and step.op >= 0:
            signature = ir.ops[step.op].signature
            if not (signature.is_view or signature.role is Role.KEEP):
                np.add.at(held, folding.offsets[-1] + np.array(folding.of_read[step.op], int), 1)
        return held, spared

    def waiting_blocks(self, moment: int) -> int:
        """How many of a stage's alike blocks still keep all that their recomputation would spare."""
        counts = list(Counter(block for _, block in self._surely_held(moment) if block).values())
        return counts.count(max(counts, default=0))

    def gradients_held(self, moment: int) -> Costs:
        held = np.bincount(self._gradients + GRADIENT, 2 * self._reduced < moment, self._folding.figures)
        return np.asarray(held, float)

    def _surely_held(self, moment: int) -> Iterator[tuple[int, str]]:
        """Slots that share no memory, each with the block whose recomputation spares it, or with ""."""
        ir, timeline, slots = self._folding.ir, self.timeline, len(self._figure)
        last, counted = np.array(timeline.last, int), set()
        for slot in np.flatnonzero((2 * self._start[:slots] <= moment) & (moment <= 2 * last)).tolist():
            root, spreads = self._root(slot)
            if root in counted or spreads or (root != slot and self._is_weight[root]):
                continue
            counted.add(root)
            maker = ir.makers[value := timeline.values[slot]][0]
            op = ir.ops[maker]
            is_saved = not op.backward and last[slot] >= timeline.passes[0].stop
            yield slot, op.block if is_saved and op.block and value in recomputed_results(ir, maker) else ""

    def _root(self, slot: int) -> tuple[int, bool]:
        """The slot whose memory this one has if nothing is redistributed, and whether it may be larger."""
        ir, parent, slots = self._folding.ir, self._parent, len(self._figure)
        spreads = False
        while parent[slot] >= slots:  # a reading, whose own parent is the slot that was read
            signature = ir.ops[ir.makers[self.timeline.values[slot]][0]].signature
            slot, spreads = parent[parent[slot]], spreads or signature.name in _SPREADING
            if not signature.is_view:  # a KEEP
                return slot, spreads
        return int(parent[slot]), spreads

    def _mark_unshards(self) -> None:
        """A parameter group is unsharded together, and is prefetched when the group before it begins."""
        ir, steps = self._folding.ir, self.timeline.steps
        param_groups = self.timeline.param_groups(Role.PARAMETER)
        for earlier, param_group in zip([*param_groups[:1], *param_groups], param_groups, strict=False):
            same_pass = any(earlier[0] in each and param_group[0] in each for each in self.timeline.passes)
            firsts: dict[object, int] = {}
            for at in param_group:
                op, (slot,) = ir.ops[steps[at].op], steps[at].results
                self._parent[slot] = firsts.setdefault((op.name, op.signature), slot)
                self._start[slot], self._is_weight[slot] = (earlier if same_pass else param_group)[0], True

    def _mark_grad_reductions(self, reading: dict[int, int], overlaps: bool) -> None:
        """A gradient's first term lives until its parameter group is reduced.

        On a network the reduction overlaps with the next group, and so ends one group later.
        """
        folding, steps = self._folding, self.timeline.steps
        param_groups = self.timeline.param_groups(Role.GRADIENT)
        ends = [param_group[-1] for param_group in param_groups]
        firsts: dict[str, int] = {}
        reduced: dict[str, int] = {}
        for param_group, end in zip(param_groups, ends[1:] + ends[-1:] if overlaps else ends, strict=True):
            for at in param_group:
                firsts.setdefault(name := folding.ir.ops[steps[at].op].name, at)
                reduced[name] = end
        for name, at in firsts.items():
            self._end[reading[at]] = reduced[name]
        self._reduced = np.array(list(reduced.values()), int)
        self._gradients = folding.offsets[[folding.parameters[name] for name in reduced]]
        self._widths = np.array([folding.ir.parameters[name].dtype.itemsize for name in reduced])


# --- One training step on every rank of a pipeline ---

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
    """Simulates a solution's step. Nothing here depends on a stage's mesh, so all meshes share one."""

    def __init__(self, folding: Folding, pipeline: Pipeline, *, overlaps: bool) -> None:
        self.folding, self.pipeline, self._overlaps = folding, pipeline, overlaps
        ir, ranks = folding.ir, pipeline.ranks
        self.staging = Staging(ir, pipeline.cuts, defer_weights=pipeline.schedule is Schedule.ZERO_BUBBLE)
        self.holders = holders(ir, self.staging.stages, ranks)
        self.actions = pipeline.schedule.actions(ranks, self.staging.count, pipeline.micro_batches)
        forward = zip(ir.ops, self.staging.stages, strict=True)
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
        parameters, gradients, optimizer = self._persistent_bytes(solution, rank)

        @functools.cache
        def extremes(stage: int, kind: Pass, room: float) -> tuple[int, Costs, Costs]:
            """When a pass holds most, how much more than at its start, and how much more at its end."""
            steps = stages[stage].timeline.passes[kind]
            growth = _growth(profiles[stage], steps, room)
            at = int(growth.sum(0).argmax())
            return steps.start + max(at - 1, 0) // 2, growth[:, at], growth[:, -1]

        held = np.zeros(3)
        most, where = np.array([0, 0, gradients]), Moment(rank, len(self.actions[rank]), None)
        for index, (kind, stage, micro_batch) in enumerate(self.actions[rank]):
            step, rise, change = extremes(stage, kind, 0 if micro_batch else gradients - held[-1])
            if (held + rise).sum() > most.sum():
                later = stages[stage].timeline.steps[step : stages[stage].timeline.passes[kind].stop]
                op = next((each.op for each in later if each.op >= 0 and not each.is_recompute), None)
                most, where = held + rise, Moment(rank, index + (op is None), op)
            held = held + change
        kinds = {"parameters": parameters, "optimizer": optimizer, **Profile(*most)._asdict()}
        return Peak({kind: round(kinds[kind]) for kind in MEMORY_KINDS}, where)

    def memory_timeline(self, solution: Solution, rank: int, recomputed: int) -> dict[str, Costs]:
        """A rank's bytes by kind, at each step of each of its actions."""
        stages, held, parts = self._stages(rank, recomputed), np.zeros((3, 1)), []
        profiles = {stage: liveness.profile(solution) for stage, liveness in stages.items()}
        parameters, gradients, optimizer = self._persistent_bytes(solution, rank)
        for kind, stage, micro_batch in self.actions[rank]:
            room = 0 if micro_batch else gradients - held[-1, 0]
            growth = _growth(profiles[stage], stages[stage].timeline.passes[kind], room)
            parts.append(held + growth[:, 1::2])
            held = held + growth[:, -1:]
        kinds = Profile(*np.concatenate([*parts, held], 1))._asdict()
        flat = np.ones_like(kinds["gradients"])
        kinds |= {"parameters": parameters * flat, "optimizer": optimizer * flat}
        return {kind: kinds[kind] for kind in MEMORY_KINDS}

    def predict(self, solution: Solution, recomputed: Sequence[int], link: Fabric) -> Prediction:
        """`link` joins the pipeline's ranks. No collective is taken to hide behind computation."""
        peak = max((self.peak(solution, *each) for each in enumerate(recomputed)), key=lambda p: p.total)
        timed, kinds = self.times(solution, recomputed, link)
        ends = [
            actions[-1].end + rank_seconds["after"]
            for actions, rank_seconds in zip(timed, kinds, strict=True)
        ]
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
        timed = simulate(
            self.actions, lambda a: durations[a.stage, a.kind], lambda a: transits[a.stage, a.kind]
        )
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
        """How often a micro-batch runs each variable's operator, and crosses each edge."""
        stages = [each for rank in enumerate(recomputed) for each in self._stages(*rank).values()]
        calls, crossings = zip(*(each.runs() for each in stages), strict=True)
        return np.sum(calls, axis=0), np.sum(crossings, axis=0)

    def memory_weights(self, moment: Moment) -> tuple[Costs, Costs]:
        """Memory at a moment as a linear form that is never too high: with no block recomputed, and all."""
        rank = moment.rank
        stages, reached = self._stages(rank, 0), self._reached(moment)
        gradients = self._persistent(rank, GRADIENT)
        if moment.action < len(self.actions[rank]):
            made = (liveness.gradients_held(reached.get((stage, 0), 0)) for stage, liveness in stages.items())
            gradients = np.minimum(gradients, sum(made))
        kept = self._persistent(rank, OWN) + self._persistent(rank, OPTIMIZER) + gradients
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

    def _persistent_bytes(self, solution: Solution, rank: int) -> list[float]:
        return [float(self._persistent(rank, each) @ solution.figures) for each in (OWN, GRADIENT, OPTIMIZER)]

    def _persistent(self, rank: int, figure: int) -> Costs:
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
