"""Writes one rank's program, step by step from the timeline that the planner simulated."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from shardwise.errors import CaptureError, PlanError
from shardwise.flow import Flow, Form, Op, Role
from shardwise.flow.flow import STORED, UPDATE
from shardwise.flow.schedules import Schedule
from shardwise.flow.timeline import RECEIVE, SEND, Staging, Step, Timeline
from shardwise.layout import Layout, Mesh, Partial, local_shape
from shardwise.layout import Step as Redistribution
from shardwise.lower import program as does
from shardwise.lower.ordering import started_early, with_frees
from shardwise.lower.program import Instruction, Program
from shardwise.plan import Plan, stage_mesh
from shardwise.rules.call import Spec
from shardwise.rules.local import local_call, tensors_in
from shardwise.rules.strategy import Strategy

Chosen = tuple[Strategy, ...]
"""An operator's strategy on each axis."""


class Router(Protocol):
    def steps(self, spec: Spec, source: Layout, target: Layout) -> tuple[Redistribution, ...]: ...


def lower(
    flow: Flow, chosen: Sequence[Chosen], plan: Plan, router: Router, rank: int, *, early: bool
) -> Program:
    """`flow` has numbers for sizes. With `early`, collectives start as soon as they can."""
    mesh = stage_mesh(plan.mesh)
    holder, place = divmod(rank, mesh.size)
    staging = Staging(flow, plan.cuts, defer_weights=plan.schedule == Schedule.ZERO_BUBBLE)
    sinks = defaultdict(set)
    for op, stage in zip(flow.ops, staging.stages, strict=True):
        if op.form.role in STORED and op.form.tensors[0].shape:
            _check_held(op, stage, plan)
        if op.form.role is Role.GRADIENT:
            sinks[op.name].add(stage)
    # A gradient that several stages add to is reduced at the end of the step.
    alone = {name for name, stages in sinks.items() if len(stages) == 1 and not _is_shared(plan, name)}
    calls = functools.cache(lambda form, strategies: _compute(form, strategies, mesh, place))
    passes = {}
    for stage in range(holder, staging.count, plan.pipeline_ranks):
        writer = _Writer(
            flow, chosen, staging.timeline(stage, plan.recompute), router, calls, mesh, place, alone
        )
        written = [writer.write(steps) for steps in writer.timeline.passes]
        passes[stage] = with_frees(
            [started_early(each, writer.slots) for each in written] if early else written
        )
    located = list(zip(flow.ops, chosen, staging.stages, strict=True))
    return Program(
        passes,
        inputs={op.name: _layout(own, 0) for op, own, _ in located if op.form.role is Role.BATCH},
        outputs={
            op.name: (stage, op.form.tensors[0]) for op, _, stage in located if op.form.role is Role.OUTPUT
        },
        trained=tuple(sinks),
        carried=_carried(flow, staging),
    )


class _Writer:
    def __init__(
        self,
        flow: Flow,
        chosen: Sequence[Chosen],
        timeline: Timeline,
        router: Router,
        calls: Callable[[Form, Chosen], does.Compute],
        mesh: Mesh,
        place: int,
        alone: set[str],
    ) -> None:
        self.timeline, self.slots = timeline, itertools.count(len(timeline.values))
        self._flow, self._chosen, self._router, self._calls = flow, chosen, router, calls
        self._mesh, self._place = mesh, place
        self._same: dict[int, int] = {}  # slots that are only another's name
        self._units = {unit[0]: unit for unit in timeline.units(flow, Role.PARAMETER)}
        deposits = timeline.units(flow, Role.GRADIENT)
        last = {self._op(at).name: unit[-1] for unit in deposits for at in unit}
        self._complete: dict[int, list[str]] = defaultdict(list)
        for name in filter(alone.__contains__, last):
            self._complete[last[name]].append(name)

    def write(self, steps: range) -> list[Instruction]:
        out: list[Instruction] = []
        units = [self._units[at] for at in steps if at in self._units]
        following = {unit[0]: later for unit, later in zip(units, [*units[1:], []], strict=False)}
        for at in steps:
            if at in self._units:
                out.append(self._acquire(self._units[at], following[at]))
            self._step(self.timeline.steps[at], out)
            if at in self._complete:
                out.append(Instruction(does.Reduce(tuple(self._complete[at]))))
        return out

    def _step(self, step: Step, out: list[Instruction]) -> None:
        if step.op == RECEIVE:
            out.append(Instruction(does.Receive(tuple(map(self._piece, step.results))), (), step.results))
            return
        if step.op == SEND:
            out.append(Instruction(does.Send(), tuple(self._same.get(slot, slot) for slot in step.operands)))
            return
        op, strategies = self._flow.ops[step.op], self._chosen[step.op]
        operands = tuple(
            self._moved(slot, op.form, at, _layout(strategies, at), out)
            for at, slot in enumerate(step.operands)
        )
        action: does.Action
        match op.form.role:
            case Role.PARAMETER:
                return
            case Role.RELAY | Role.KEEP:
                self._same[step.results[0]] = operands[0]
                return
            case Role.BATCH | Role.INPUT:
                action = does.Read(op.name)
            case Role.SCALE:
                action = does.Scale(op.form.tensors[0])
            case Role.GRADIENT:
                action = does.Deposit(op.name)
            case Role.OUTPUT:
                action = does.Emit(op.name)
            case _:
                action = self._calls(op.form, strategies)
        out.append(Instruction(action, operands, step.results))

    def _moved(self, slot: int, form: Form, at: int, target: Layout, out: list[Instruction]) -> int:
        steps = self._router.steps(form.tensors[at], self._layout_of(slot), target)
        source = self._same.get(slot, slot)
        if not steps:
            return source
        move = does.Move(steps, form.tensors[at].shape, compact=form.role is Role.KEEP)
        out.append(Instruction(move, (source,), (next(self.slots),)))
        return out[-1].results[0]

    def _acquire(self, unit: list[int], following: list[int]) -> Instruction:
        firsts: dict[object, int] = {}
        for at in unit:
            (slot,) = self.timeline.steps[at].results
            self._same[slot] = firsts.setdefault(self._loans([at]), slot)
        return Instruction(
            does.Acquire(self._loans(unit), self._loans(following)), (), tuple(firsts.values())
        )

    def _loans(self, unit: list[int]) -> does.Loans:
        return tuple(dict.fromkeys((op.name, op.form.tensors[0].dtype) for op in map(self._op, unit)))

    def _layout_of(self, slot: int) -> Layout:
        maker, place = self._flow.makers[self.timeline.values[slot]]
        return _layout(self._chosen[maker], place)

    def _piece(self, slot: int) -> Spec:
        spec = self._flow.spec(self.timeline.values[slot])
        return Spec(local_shape(spec.shape, self._layout_of(slot), self._mesh, self._place), spec.dtype)

    def _op(self, at: int) -> Op:
        return self._flow.ops[self.timeline.steps[at].op]


def as_it_rests(op: Op, plan: Plan) -> Chosen:
    """The strategies under which a parameter leaves the Store, or its gradient enters it."""
    rest = plan.parameters[op.name]
    if op.form.role is Role.PARAMETER:
        return tuple(Strategy((), (placement,)) for placement in rest.compute)
    return tuple(Strategy((Partial() if a in rest.summed else p,), ()) for a, p in enumerate(rest.compute))


def _layout(strategies: Chosen, place: int) -> Layout:
    return tuple(strategy.placements[place] for strategy in strategies)


def _compute(form: Form, strategies: Chosen, mesh: Mesh, place: int) -> does.Compute:
    assert form.rule is not None
    if form.name.startswith("as_strided"):
        raise CaptureError(
            "The step calls as_strided, which reads memory in an order that a rank's piece does not have. "
            'Use views such as unfold or permute, or strategy="zero3".'
        )
    call = local_call(form.rule, strategies, mesh, place)

    def function(*pieces: Tensor) -> Sequence[Tensor]:
        output = call(*pieces)
        return (output,) if isinstance(output, Tensor) else tensors_in(output)

    return does.Compute(function, form.name, form.is_view, form.is_heavy)


def _carried(flow: Flow, staging: Staging) -> tuple[str, ...]:
    located = list(zip(flow.ops, staging.stages, strict=True))
    reads = {(op.name, stage) for op, stage in located if op.form.role is Role.INPUT}
    writes = {op.name.removeprefix(UPDATE): (op, at) for op, at in located if op.name.startswith(UPDATE)}
    late = (
        name
        for name, stage in reads
        if name in writes and (writes[name][0].backward or writes[name][1] != stage)
    )
    return tuple(sorted(set(late))) if staging.count > 1 else ()


def _is_shared(plan: Plan, name: str) -> bool:
    rest = plan.parameters[name]
    return len(rest.holders) > 1 or (not rest.shape and plan.pipeline_ranks > 1)


def _check_held(op: Op, stage: int, plan: Plan) -> None:
    if stage % plan.pipeline_ranks not in (holders := plan.parameters[op.name].holders):
        raise PlanError(
            f"This step uses {op.name} in stage {stage}, but the plan was made for one that uses it only on "
            f"pipeline rank {', '.join(map(str, holders))}. Plan with this step first, or use run.gathered()."
        )
