"""Lowers a planned step to one rank's program: local operators on plain tensors, and collectives."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from shardwise.errors import CaptureError, PlanError
from shardwise.graph.ir import STORED, Op, OpSignature, Role, StepIR, Weighting
from shardwise.graph.pipeline_schedules import Schedule
from shardwise.graph.pipeline_stages import RECEIVE, SEND, Staging, Timeline, TimelineStep
from shardwise.layout import Layout, Mesh, Move, Partial, Step, fits, local_shape
from shardwise.plan import Plan, stage_mesh
from shardwise.rules.call import Spec
from shardwise.rules.local import local_call, tensors_in
from shardwise.rules.strategy import Strategy

# --- Instructions ---

GroupParams: TypeAlias = tuple[tuple[str, torch.dtype], ...]
"""The parameters of one group, which are unsharded together, each with the dtype to compute in."""


@dataclass(frozen=True)
class Compute:
    function: Callable[..., Sequence[Tensor]]
    name: str
    is_view: bool = False
    is_heavy: bool = False


@dataclass(frozen=True)
class Redistribute:
    """Redistributes its operand. If it starts `early`, its result is for a `Wait`."""

    steps: tuple[Step, ...]
    shape: tuple[int, ...]
    compact: bool = False  # whether a slice is copied, so that the tensor it was cut from can be freed
    early: bool = False


@dataclass(frozen=True)
class Wait:
    """Finishes a redistribution that started early."""


@dataclass(frozen=True)
class Unshard:
    """Unshards a parameter group, and prefetches the next."""

    params: GroupParams
    prefetch: GroupParams


@dataclass(frozen=True)
class AccumulateGrad:
    """Accumulates its operand into the gradient of a parameter."""

    name: str


@dataclass(frozen=True)
class Reduce:
    """Marks these parameters' gradients as complete for this pass, so that they can be reduced."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Read:
    name: str


@dataclass(frozen=True)
class LossGrad:
    """Gives the gradient of the loss."""

    spec: Spec


@dataclass(frozen=True)
class Emit:
    name: str


@dataclass(frozen=True)
class Send:
    """Sends its operands to the neighbouring stage."""


@dataclass(frozen=True)
class Receive:
    pieces: tuple[Spec, ...]


_ParamTask: TypeAlias = Unshard | AccumulateGrad | Reduce
Task: TypeAlias = Compute | Redistribute | Wait | Read | LossGrad | Emit | Send | Receive | _ParamTask


class Instruction(NamedTuple):
    task: Task
    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    frees: tuple[int, ...] = ()  # the operands that it is the last to read
    unread: tuple[int, ...] = ()  # the results that nothing reads


@dataclass(frozen=True, eq=False)
class Program:
    """One rank's instructions for one micro-batch."""

    passes: dict[int, list[list[Instruction]]]
    """For each of this rank's stages: forward, backward, and the weights' gradients if they are put off."""
    inputs: dict[str, Layout]
    """The layout of each of the batch's tensors."""
    outputs: dict[str, tuple[int, Spec]]
    """The stage that makes each output."""
    trained: tuple[str, ...]
    """The parameters that get a gradient, on whichever rank."""
    weighting: Weighting


# --- When collectives start, and when tensors are freed ---

_BACKGROUND = (Move.ALL_GATHER, Move.ALL_REDUCE, Move.REDUCE_SCATTER)


def _overlap_collectives(instructions: list[Instruction], slots: Iterator[int]) -> list[Instruction]:
    """Starts each collective before the last matrix product that it does not depend on.

    That hides it behind the product. Going further would hold its result longer than the planner counted.
    Every rank of a stage has the same instructions, so the order of the collectives stays the same on all.
    """
    out: list[Instruction] = []
    for each in instructions:
        task = each.task
        if not (
            isinstance(task, Redistribute)
            and any(step.move in _BACKGROUND for step in task.steps)
            and (found := _earlier_place(out, each.operands[0]))
        ):
            out.append(each)
            continue
        at, views = found
        start = Instruction(replace(task, early=True), each.operands, (next(slots),))
        passed = [other for other in out[at:] if not any(other is view for view in views)]
        out[at:] = [*views, start, *passed, Instruction(Wait(), start.results, each.results)]
    return out


def _earlier_place(before: list[Instruction], slot: int) -> tuple[int, list[Instruction]] | None:
    """Where the product stands, and the views since then that lead to `slot`."""
    views: list[Instruction] = []
    for at in reversed(range(len(before))):
        task = before[at].task
        if slot in before[at].results:
            if not (isinstance(task, Compute) and task.is_view):
                return None
            views.insert(0, before[at])
            slot = before[at].operands[0]
        elif isinstance(task, Compute) and task.is_heavy:
            return at, views
    return None


def _with_frees(passes: list[list[Instruction]]) -> list[list[Instruction]]:
    """Marks each slot's last use, over all the passes of a micro-batch."""
    needed: set[int] = set()

    def marked(each: Instruction) -> Instruction:
        unread = tuple(slot for slot in each.results if slot not in needed)
        frees = tuple(slot for slot in dict.fromkeys(each.operands) if slot not in needed)
        needed.update(frees)
        return each._replace(frees=frees, unread=unread)

    backwards = [[marked(each) for each in reversed(instructions)] for instructions in reversed(passes)]
    return [instructions[::-1] for instructions in reversed(backwards)]


# --- Lowering ---

Chosen: TypeAlias = tuple[Strategy, ...]
"""An operator's strategy on each axis."""


Route: TypeAlias = Callable[[Spec, Layout, Layout], tuple[Step, ...]]
"""The redistribution of a tensor from one layout to another."""


def lower(
    ir: StepIR, choices: Sequence[tuple[int, ...]], plan: Plan, route: Route, rank: int, *, early: bool
) -> Program:
    """Writes one rank's program, step by step from the timeline that the planner simulated.

    `ir` has numbers for sizes. `choices` has the index of each operator's strategy on each axis. With
    `early`, collectives start as soon as they can.
    """
    mesh = stage_mesh(plan.mesh)
    pipeline_rank, place = divmod(rank, mesh.size)
    fitting = functools.cache(lambda signature, choice: _fitting_strategies(signature, choice, mesh))
    compute = functools.cache(lambda signature, strategies: _compute(signature, strategies, mesh, place))
    chosen = [
        _param_strategies(op, plan) if op.role in STORED else fitting(op.signature, choice)
        for op, choice in zip(ir.ops, choices, strict=True)
    ]
    staging = Staging(ir, plan.cuts, defer_weights=plan.schedule == Schedule.ZERO_BUBBLE)
    inputs, outputs, sinks = {}, {}, defaultdict(set)
    for op, strategies, stage in zip(ir.ops, chosen, staging.stages, strict=True):
        if op.role in STORED and op.signature.tensors[0].shape:
            _check_held(op, stage, plan)
        if op.role is Role.BATCH:
            inputs[op.name] = _layout(strategies, 0)
        elif op.role is Role.OUTPUT:
            outputs[op.name] = (stage, op.signature.tensors[0])
        elif op.role is Role.GRADIENT:
            sinks[op.name].add(stage)
    # A gradient that several stages add to is reduced at the end of the step.
    single_stage = {name for name, stages in sinks.items() if len(stages) == 1 and not _is_shared(plan, name)}
    passes = {}
    for stage in range(pipeline_rank, staging.count, plan.pipeline_ranks):
        writer = _StageWriter(staging.timeline(stage, plan.recompute), chosen, route, compute, mesh, place)
        passes[stage] = writer.write(single_stage, early)
    return Program(passes, inputs, outputs, tuple(sinks), ir.weighting)


@dataclass(eq=False)
class _StageWriter:
    """Writes the instructions of one stage, for the rank at `place` in its `mesh`."""

    timeline: Timeline
    chosen: Sequence[Chosen]
    route: Route
    compute: Callable[[OpSignature, Chosen], Compute]
    mesh: Mesh
    place: int

    def __post_init__(self) -> None:
        self._ir = self.timeline.ir
        self._new_slots = itertools.count(len(self.timeline.values))
        self._aliases: dict[int, int] = {}

    def write(self, reduced: set[str], early: bool) -> list[list[Instruction]]:
        """Each pass. The gradients in `reduced` are complete once this stage has added to them."""
        timeline = self.timeline
        unsharded = timeline.param_groups(Role.PARAMETER)
        ends = {
            timeline.op(at).name: group[-1] for group in timeline.param_groups(Role.GRADIENT) for at in group
        }
        complete = defaultdict(list)
        for name in filter(reduced.__contains__, ends):
            complete[ends[name]].append(name)
        passes = []
        for steps in timeline.passes:
            groups = [group for group in unsharded if group[0] in steps]
            starts = {group[0]: (group, later) for group, later in itertools.pairwise([*groups, []])}
            out: list[Instruction] = []
            for at in steps:
                if at in starts:
                    out.append(self._unshard(*starts[at]))
                self._step(timeline.steps[at], out)
                if at in complete:
                    out.append(Instruction(Reduce(tuple(complete[at]))))
            passes.append(out)
        if early:
            passes = [_overlap_collectives(each, self._new_slots) for each in passes]
        return _with_frees(passes)

    def _step(self, step: TimelineStep, out: list[Instruction]) -> None:
        if step.op == RECEIVE:
            out.append(Instruction(Receive(tuple(map(self._piece, step.results))), (), step.results))
            return
        if step.op == SEND:
            out.append(Instruction(Send(), tuple(self._aliases.get(slot, slot) for slot in step.operands)))
            return
        op, strategies = self._ir.ops[step.op], self.chosen[step.op]
        operands = tuple(
            self._redistributed(slot, op.signature, at, _layout(strategies, at), out)
            for at, slot in enumerate(step.operands)
        )
        task: Task
        match op.role:
            case Role.PARAMETER:
                return
            case Role.RELAY | Role.KEEP:
                self._aliases[step.results[0]] = operands[0]
                return
            case Role.BATCH | Role.INPUT:
                task = Read(op.name)
            case Role.SCALE:
                task = LossGrad(op.signature.tensors[0])
            case Role.GRADIENT:
                task = AccumulateGrad(op.name)
            case Role.OUTPUT:
                task = Emit(op.name)
            case _:
                task = self.compute(op.signature, strategies)
        out.append(Instruction(task, operands, step.results))

    def _redistributed(
        self, slot: int, signature: OpSignature, at: int, target: Layout, out: list[Instruction]
    ) -> int:
        steps = self.route(signature.tensors[at], self._layout_of(slot), target)
        source = self._aliases.get(slot, slot)
        if not steps:
            return source
        task = Redistribute(steps, signature.tensors[at].shape, compact=signature.role is Role.KEEP)
        out.append(Instruction(task, (source,), (next(self._new_slots),)))
        return out[-1].results[0]

    def _unshard(self, group: list[int], prefetch: list[int]) -> Instruction:
        firsts: dict[object, int] = {}
        for at in group:
            (slot,) = self.timeline.steps[at].results
            self._aliases[slot] = firsts.setdefault(self._params([at]), slot)
        return Instruction(Unshard(self._params(group), self._params(prefetch)), (), tuple(firsts.values()))

    def _params(self, group: list[int]) -> GroupParams:
        ops = map(self.timeline.op, group)
        return tuple(dict.fromkeys((op.name, op.signature.tensors[0].dtype) for op in ops))

    def _layout_of(self, slot: int) -> Layout:
        maker, place = self._ir.makers[self.timeline.values[slot]]
        return _layout(self.chosen[maker], place)

    def _piece(self, slot: int) -> Spec:
        spec = self._ir.spec(self.timeline.values[slot])
        return Spec(local_shape(spec.shape, self._layout_of(slot), self.mesh, self.place), spec.dtype)


def _param_strategies(op: Op, plan: Plan) -> Chosen:
    """The strategies, from the plan's layout, of an unsharded parameter or of a gradient to accumulate."""
    layout = plan.parameters[op.name]
    if op.role is Role.PARAMETER:
        return tuple(Strategy((), (placement,)) for placement in layout.compute)
    return tuple(
        Strategy((Partial() if a in layout.summed else p,), ()) for a, p in enumerate(layout.compute)
    )


def _fitting_strategies(signature: OpSignature, choice: tuple[int, ...], mesh: Mesh) -> Chosen:
    """Nested splits in blocks may not divide at every size. The inner axes then compute alike."""
    strategies = [signature.strategies[index] for index in choice]
    for axis in reversed(range(len(choice))):
        if all(fits(spec.shape, _layout(strategies, at), mesh) for at, spec in enumerate(signature.tensors)):
            break
        strategies[axis] = signature.strategies[0]
    return tuple(strategies)


def _layout(strategies: Sequence[Strategy], place: int) -> Layout:
    return tuple(strategy.placements[place] for strategy in strategies)


def _compute(signature: OpSignature, strategies: Chosen, mesh: Mesh, place: int) -> Compute:
    assert signature.rule is not None
    if signature.name.startswith("as_strided"):
        raise CaptureError(
            "The step calls as_strided, which reads memory in an order that a rank's piece does not have. "
            'Use views such as unfold or permute, or strategy="zero3".'
        )
    call = local_call(signature.rule, strategies, mesh, place)

    def function(*pieces: Tensor) -> Sequence[Tensor]:
        output = call(*pieces)
        return (output,) if isinstance(output, Tensor) else tensors_in(output)

    return Compute(function, signature.name, signature.is_view, signature.is_heavy)


def _is_shared(plan: Plan, name: str) -> bool:
    layout = plan.parameters[name]
    return len(layout.holders) > 1 or (not layout.shape and plan.pipeline_ranks > 1)


def _check_held(op: Op, stage: int, plan: Plan) -> None:
    if stage % plan.pipeline_ranks not in (holders := plan.parameters[op.name].holders):
        raise PlanError(
            f"This step uses {op.name} in stage {stage}, but the plan was made for one that uses it only on "
            f"pipeline rank {', '.join(map(str, holders))}. Plan with this step first, or use run.gathered()."
        )
