"""How many bytes one stage holds at each step of one micro-batch, under any solution."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.flow import Role
from shardwise.flow.flow import STORED
from shardwise.flow.timeline import SEND, Timeline, spared_results
from shardwise.planner.folding import GATHERED, GRADIENT, PIECE, Folding
from shardwise.planner.space import Solution
from shardwise.planner.terms import Costs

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
        flow, steps, slots = folding.flow, timeline.steps, len(timeline.values)
        self.timeline, self._folding = timeline, folding
        of_op, offsets = folding.of_op.tolist(), folding.offsets.tolist()
        born, parent, figure, scale = [0] * slots, list(range(slots)), [0] * slots, [1] * slots
        links: list[int] = []
        reading: dict[int, int] = {}
        for at, step in enumerate(steps):
            reading[at] = len(born)
            for slot in step.results:
                maker, place = flow.makers[timeline.values[slot]]
                form = flow.ops[maker].form
                born[slot], figure[slot] = at, offsets[of_op[maker]] + place - form.arity
                if form.role is Role.PARAMETER:
                    dtype = form.tensors[0].dtype
                    is_cast = dtype != flow.parameters[flow.ops[maker].name].dtype
                    figure[slot] += PIECE if is_cast else GATHERED
                    scale[slot] = dtype.itemsize
                elif step.op >= 0 and (form.is_view or form.role is Role.KEEP):
                    parent[slot] = reading[at]
            born += [at] * len(step.operands)
            parent += step.operands
            links += folding.of_read[step.op] if step.op >= 0 else [-1] * len(step.operands)
        self._figure, self._scale, self._links = np.array(figure, int), np.array(scale), np.array(links, int)
        self._parent, self._start = np.array(parent, int), np.array(born, int)
        self._end = np.array(timeline.last + born[slots:], int)
        self._is_weight = np.zeros(len(born), bool)
        self._lend()
        self._deposit(reading, overlaps)

        ops = np.array([step.op for step in steps], int)
        self._again = np.array([step.again for step in steps], bool)
        self._pass = np.repeat(range(3), list(map(len, timeline.passes)))
        computes = [index >= 0 and flow.ops[index].form.role not in STORED for index in ops.tolist()]
        self._computes = np.flatnonzero(computes)
        self._variables = folding.of_op[ops[self._computes]]
        self._reading_steps = np.array(born[slots:], int)
        self._sent = [
            [step.operands for step in steps[p.start : p.stop] if step.op == SEND] for p in timeline.passes
        ]

    def profile(self, solution: Solution) -> Profile:
        slots, everything = len(self._figure), np.arange(len(self._parent))
        sizes = np.concatenate(
            [solution.figures[self._figure] * self._scale, np.append(solution.copies, 0)[self._links]]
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
        transfers = np.append(solution.transfers, 0)[self._links]
        totals = np.bincount(kinds, solution.seconds[self._variables], 9)
        moving = np.bincount(3 * self._pass[self._reading_steps] + 2, transfers, 9)
        return np.asarray(totals + moving, float).reshape(3, 3)

    def runs(self) -> tuple[Indices, Indices]:
        """How often each variable's operator runs, and each link is crossed."""
        calls = np.bincount(self._variables, minlength=len(self._folding.variables))
        return calls, np.bincount(self._links[self._links >= 0], minlength=len(self._folding.links))

    def sent(self, solution: Solution, which: int) -> list[float]:
        """The bytes of each tensor that a pass sends."""
        return [solution.figures[self._figure[slot]] for slots in self._sent[which] for slot in slots]

    def least_held(self, moment: int) -> tuple[Costs, Costs]:
        """How often each figure of memory is held at a moment of the profile, whatever the layouts.

        The second array is the part that a block's recomputation spares. Of views that may share memory
        only one counts, so the sum never exceeds the profile.
        """
        folding, timeline, flow = self._folding, self.timeline, self._folding.flow
        held, spared = np.zeros((2, folding.figures))
        for slot, block in self._surely_held(moment):
            held[self._figure[slot]] += self._scale[slot]
            if block:
                spared[self._figure[slot]] += self._scale[slot]
        step = timeline.steps[moment // 2]
        if moment % 2 == 0 and step.op >= 0:
            form = flow.ops[step.op].form
            if not (form.is_view or form.role is Role.KEEP):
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
        flow, timeline, slots = self._folding.flow, self.timeline, len(self._figure)
        last, counted = np.array(timeline.last, int), set()
        for slot in np.flatnonzero((2 * self._start[:slots] <= moment) & (moment <= 2 * last)).tolist():
            root, spreads = self._root(slot)
            if root in counted or spreads or (root != slot and self._is_weight[root]):
                continue
            counted.add(root)
            maker = flow.makers[value := timeline.values[slot]][0]
            op = flow.ops[maker]
            is_saved = not op.backward and last[slot] >= timeline.passes[0].stop
            yield slot, op.block if is_saved and op.block and value in spared_results(flow, maker) else ""

    def _root(self, slot: int) -> tuple[int, bool]:
        """The slot whose memory this one has if nothing is redistributed, and whether it may be larger."""
        flow, parent, slots = self._folding.flow, self._parent, len(self._figure)
        spreads = False
        while parent[slot] >= slots:  # a reading, whose own parent is the slot that was read
            form = flow.ops[flow.makers[self.timeline.values[slot]][0]].form
            slot, spreads = parent[parent[slot]], spreads or form.name in _SPREADING
            if not form.is_view:  # a KEEP
                return slot, spreads
        return int(parent[slot]), spreads

    def _lend(self) -> None:
        """A unit's parameters come together, and are sent for when the unit before it begins."""
        flow, steps = self._folding.flow, self.timeline.steps
        units = self.timeline.units(flow, Role.PARAMETER)
        for earlier, unit in zip([*units[:1], *units], units, strict=False):
            same_pass = any(earlier[0] in each and unit[0] in each for each in self.timeline.passes)
            firsts: dict[object, int] = {}
            for at in unit:
                op, (slot,) = flow.ops[steps[at].op], steps[at].results
                self._parent[slot] = firsts.setdefault((op.name, op.form), slot)
                self._start[slot], self._is_weight[slot] = (earlier if same_pass else unit)[0], True

    def _deposit(self, reading: dict[int, int], overlaps: bool) -> None:
        """A gradient's first term lives until its unit is reduced, which on a network takes one unit more."""
        folding, steps = self._folding, self.timeline.steps
        units = self.timeline.units(folding.flow, Role.GRADIENT)
        ends = [unit[-1] for unit in units]
        firsts: dict[str, int] = {}
        reduced: dict[str, int] = {}
        for unit, end in zip(units, ends[1:] + ends[-1:] if overlaps else ends, strict=True):
            for at in unit:
                firsts.setdefault(name := folding.flow.ops[steps[at].op].name, at)
                reduced[name] = end
        for name, at in firsts.items():
            self._end[reading[at]] = reduced[name]
        self._reduced = np.array(list(reduced.values()), int)
        self._gradients = folding.offsets[[folding.parameters[name] for name in reduced]]
        self._widths = np.array([folding.flow.parameters[name].dtype.itemsize for name in reduced])
