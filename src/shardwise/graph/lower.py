"""Lowers a planned step to one rank's program: local operators on plain tensors, and collectives."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from shardwise.errors import CaptureError, PlanError
from shardwise.graph.ir import STORED, UPDATE, Op, OpSignature, Role, StepIR
from shardwise.graph.pipeline_schedules import Schedule
from shardwise.graph.pipeline_stages import RECEIVE, SEND, Staging, Timeline, TimelineStep
from shardwise.layout import Layout, Mesh, Partial, Step, local_shape
from shardwise.layout import Move as MoveKind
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
class Move:
    """Redistributes its operand. If it starts `early`, its result is for a `Wait`."""

    steps: tuple[Step, ...]
    shape: tuple[int, ...]
    compact: bool = False  # whether a slice is copied, so that the tensor it was cut from can be freed
    early: bool = False


@dataclass(frozen=True)
class Wait:
    pass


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
class Scale:
    """Gives the gradient of the loss."""

    spec: Spec


@dataclass(frozen=True)
class Emit:
    name: str


@dataclass(frozen=True)
class Send:
    pass


@dataclass(frozen=True)
class Receive:
    pieces: tuple[Spec, ...]


Action: TypeAlias = (
    Compute | Move | Wait | Unshard | AccumulateGrad | Reduce | Read | Scale | Emit | Send | Receive
)


class Instruction(NamedTuple):
    action: Action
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
    carried: tuple[str, ...]
    """The buffers that a stage would read for the next micro-batch before this one had finished with them."""


# --- When collectives start, and when tensors are freed ---

_BACKGROUND = (MoveKind.ALL_GATHER, MoveKind.ALL_REDUCE, MoveKind.REDUCE_SCATTER)


def overlap_collectives(instructions: list[Instruction], slots: Iterator[int]) -> list[Instruction]:
    """Starts each collective before the last matrix product that it does not depend on.

    That hides it behind the product. Going further would hold its result longer than the planner counted.
    Every rank of a stage has the same instructions, so the order of the collectives stays the same on all.
    """
    out: list[Instruction] = []
    for each in instructions:
        move = each.action
        if not (
            isinstance(move, Move)
            and any(step.move in _BACKGROUND for step in move.steps)
            and (found := _earlier_place(out, each.operands[0]))
        ):
            out.append(each)
            continue
        at, views = found
        start = Instruction(replace(move, early=True), each.operands, (next(slots),))
        passed = [other for other in out[at:] if not any(other is view for view in views)]
        out[at:] = [*views, start, *passed, Instruction(Wait(), start.results, each.results)]
    return out


def _earlier_place(before: list[Instruction], slot: int) -> tuple[int, list[Instruction]] | None:
    """Where the product stands, and the views since then that lead to `slot`."""
    views: list[Instruction] = []
    for at in reversed(range(len(before))):
        action = before[at].action
        if slot in before[at].results:
            if not (isinstance(action, Compute) and action.is_view):
                return None
            views.insert(0, before[at])
            slot = before[at].operands[0]
        elif isinstance(action, Compute) and action.is_heavy:
            return at, views
    return None


def with_frees(passes: list[list[Instruction]]) -> list[list[Instruction]]:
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

Chosen = tuple[Strategy, ...]
"""An operator's strategy on each axis."""


class Router(Protocol):
    def steps(self, spec: Spec, source: Layout, target: Layout) -> tuple[Step, ...]: ...


def lower(
    ir: StepIR, chosen: Sequence[Chosen], plan: Plan, router: Router, rank: int, *, early: bool
) -> Program:
    """Writes one rank's program, step by step from the timeline that the planner simulated.

    `ir` has numbers for sizes. With `early`, collectives start as soon as they can.
    """
    mesh = stage_mesh(plan.mesh)
    pipeline_rank, place = divmod(rank, mesh.size)
    staging = Staging(ir, plan.cuts, defer_weights=plan.schedule == Schedule.ZERO_BUBBLE)
    sinks = defaultdict(set)
    for op, stage in zip(ir.ops, staging.stages, strict=True):
        if op.role in STORED and op.signature.tensors[0].shape:
            _check_held(op, stage, plan)
        if op.role is Role.GRADIENT:
            sinks[op.name].add(stage)
    # A gradient that several stages add to is reduced at the end of the step.
    single_stage = {name for name, stages in sinks.items() if len(stages) == 1 and not _is_shared(plan, name)}
    calls = functools.cache(lambda signature, strategies: _compute(signature, strategies, mesh, place))
    passes = {}
    for stage in range(pipeline_rank, staging.count, plan.pipeline_ranks):
        writer = _ProgramWriter(
            ir, chosen, staging.timeline(stage, plan.recompute), router, calls, mesh, place, single_stage
        )
        written = [writer.write(steps) for steps in writer.timeline.passes]
        passes[stage] = with_frees(
            [overlap_collectives(each, writer.slots) for each in written] if early else written
        )
    located = list(zip(ir.ops, chosen, staging.stages, strict=True))
    return Program(
        passes,
        inputs={op.name: _layout(own, 0) for op, own, _ in located if op.role is Role.BATCH},
        outputs={
            op.name: (stage, op.signature.tensors[0]) for op, _, stage in located if op.role is Role.OUTPUT
        },
        trained=tuple(sinks),
        carried=_carried(ir, staging),
    )


class _ProgramWriter:
    def __init__(
        self,
        ir: StepIR,
        chosen: Sequence[Chosen],
        timeline: Timeline,
        router: Router,
        calls: Callable[[OpSignature, Chosen], Compute],
        mesh: Mesh,
        place: int,
        single_stage: set[str],
    ) -> None:
        self.timeline, self.slots = timeline, itertools.count(len(timeline.values))
        self._ir, self._chosen, self._router, self._calls = ir, chosen, router, calls
        self._mesh, self._place = mesh, place
        self._same: dict[int, int] = {}  # slots that are aliases of another
        self._param_groups = {
            param_group[0]: param_group for param_group in timeline.param_groups(ir, Role.PARAMETER)
        }
        grad_groups = timeline.param_groups(ir, Role.GRADIENT)
        last = {self._op(at).name: param_group[-1] for param_group in grad_groups for at in param_group}
        self._complete: dict[int, list[str]] = defaultdict(list)
        for name in filter(single_stage.__contains__, last):
            self._complete[last[name]].append(name)

    def write(self, steps: range) -> list[Instruction]:
        out: list[Instruction] = []
        param_groups = [self._param_groups[at] for at in steps if at in self._param_groups]
        prefetch = {
            param_group[0]: later
            for param_group, later in zip(param_groups, [*param_groups[1:], []], strict=False)
        }
        for at in steps:
            if at in self._param_groups:
                out.append(self._unshard(self._param_groups[at], prefetch[at]))
            self._step(self.timeline.steps[at], out)
            if at in self._complete:
                out.append(Instruction(Reduce(tuple(self._complete[at]))))
        return out

    def _step(self, step: TimelineStep, out: list[Instruction]) -> None:
        if step.op == RECEIVE:
            out.append(Instruction(Receive(tuple(map(self._piece, step.results))), (), step.results))
            return
        if step.op == SEND:
            out.append(Instruction(Send(), tuple(self._same.get(slot, slot) for slot in step.operands)))
            return
        op, strategies = self._ir.ops[step.op], self._chosen[step.op]
        operands = tuple(
            self._moved(slot, op.signature, at, _layout(strategies, at), out)
            for at, slot in enumerate(step.operands)
        )
        action: Action
        match op.role:
            case Role.PARAMETER:
                return
            case Role.RELAY | Role.KEEP:
                self._same[step.results[0]] = operands[0]
                return
            case Role.BATCH | Role.INPUT:
                action = Read(op.name)
            case Role.SCALE:
                action = Scale(op.signature.tensors[0])
            case Role.GRADIENT:
                action = AccumulateGrad(op.name)
            case Role.OUTPUT:
                action = Emit(op.name)
            case _:
                action = self._calls(op.signature, strategies)
        out.append(Instruction(action, operands, step.results))

    def _moved(
        self, slot: int, signature: OpSignature, at: int, target: Layout, out: list[Instruction]
    ) -> int:
        steps = self._router.steps(signature.tensors[at], self._layout_of(slot), target)
        source = self._same.get(slot, slot)
        if not steps:
            return source
        move = Move(steps, signature.tensors[at].shape, compact=signature.role is Role.KEEP)
        out.append(Instruction(move, (source,), (next(self.slots),)))
        return out[-1].results[0]

    def _unshard(self, param_group: list[int], prefetch: list[int]) -> Instruction:
        firsts: dict[object, int] = {}
        for at in param_group:
            (slot,) = self.timeline.steps[at].results
            self._same[slot] = firsts.setdefault(self._params([at]), slot)
        return Instruction(
            Unshard(self._params(param_group), self._params(prefetch)), (), tuple(firsts.values())
        )

    def _params(self, param_group: list[int]) -> GroupParams:
        return tuple(
            dict.fromkeys((op.name, op.signature.tensors[0].dtype) for op in map(self._op, param_group))
        )

    def _layout_of(self, slot: int) -> Layout:
        maker, place = self._ir.makers[self.timeline.values[slot]]
        return _layout(self._chosen[maker], place)

    def _piece(self, slot: int) -> Spec:
        spec = self._ir.spec(self.timeline.values[slot])
        return Spec(local_shape(spec.shape, self._layout_of(slot), self._mesh, self._place), spec.dtype)

    def _op(self, at: int) -> Op:
        return self._ir.ops[self.timeline.steps[at].op]


def param_strategies(op: Op, plan: Plan) -> Chosen:
    """The strategies, from the plan's layout, of an unsharded parameter or of a gradient to accumulate."""
    layout = plan.parameters[op.name]
    if op.role is Role.PARAMETER:
        return tuple(Strategy((), (placement,)) for placement in layout.compute)
    return tuple(
        Strategy((Partial() if a in layout.summed else p,), ()) for a, p in enumerate(layout.compute)
    )


def _layout(strategies: Chosen, place: int) -> Layout:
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


def _carried(ir: StepIR, staging: Staging) -> tuple[str, ...]:
    located = list(zip(ir.ops, staging.stages, strict=True))
    reads = {(op.name, stage) for op, stage in located if op.role is Role.INPUT}
    writes = {op.name.removeprefix(UPDATE): (op, at) for op, at in located if op.name.startswith(UPDATE)}
    late = (
        name
        for name, stage in reads
        if name in writes and (writes[name][0].backward or writes[name][1] != stage)
    )
    return tuple(sorted(set(late))) if staging.count > 1 else ()


def _is_shared(plan: Plan, name: str) -> bool:
    layout = plan.parameters[name]
    return len(layout.holders) > 1 or (not layout.shape and plan.pipeline_ranks > 1)


def _check_held(op: Op, stage: int, plan: Plan) -> None:
    if stage % plan.pipeline_ranks not in (holders := plan.parameters[op.name].holders):
        raise PlanError(
            f"This step uses {op.name} in stage {stage}, but the plan was made for one that uses it only on "
            f"pipeline rank {', '.join(map(str, holders))}. Plan with this step first, or use run.gathered()."
        )
