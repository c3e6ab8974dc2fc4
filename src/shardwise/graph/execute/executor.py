"""Carries out one step's instructions on one rank."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import is_sole_user
from shardwise.comm.async_work import Handle
from shardwise.comm.communicator import Communicator
from shardwise.errors import DataError
from shardwise.graph import lower
from shardwise.graph.ir.ops import UPDATE
from shardwise.graph.lower import Program
from shardwise.graph.pipeline.schedules import Action, Pass
from shardwise.layout import Mesh, execute
from shardwise.state.planned_state import PlannedState

Scale = Callable[[int], float]
"""The gradient of a micro-batch's loss. Only the last stage asks, once that has its forward outputs."""


@dataclass(frozen=True)
class Links:
    mesh: Mesh
    groups: Sequence[execute.Group]
    pairs: Mapping[tuple[Pass, int], Communicator]
    """By direction and the earlier of two neighbouring pipeline ranks, which is rank 0 of the pair."""
    ranks: int


@dataclass(eq=False)
class Part:
    """One micro-batch."""

    program: Program
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class _Frame:
    """One micro-batch in one stage."""

    inputs: Mapping[str, Tensor]
    slots: dict[int, Any] = field(default_factory=dict)
    is_void: bool = False
    """Whether it has no weight. Its gradients are then zeroed: those of a mean of nothing may be NaN."""


class Executor:
    def __init__(
        self,
        store: PlannedState,
        links: Links,
        state: dict[str, Tensor],
        micro_batches: int,
        scale: Scale | None,
    ) -> None:
        """`state` has the inputs other than the batch. Updated buffers replace theirs in it."""
        self._store, self._links, self._state, self._last = store, links, state, micro_batches - 1
        self._scale = scale
        self._shares = {share.name: share for share in store.shares}
        self._frames: dict[tuple[int, int], _Frame] = {}
        self._ahead: tuple[lower.Loans, Callable[[], list[Tensor]]] | None = None
        self._sending: list[Handle | None] = []
        self._arriving: dict[Action, list[tuple[Tensor, Handle | None]]] = {}
        self._reduced: set[str] = set()

    def expect(self, action: Action, part: Part) -> None:
        """Starts to receive what a later action needs."""
        for task, *_ in part.program.passes[action.stage][action.kind]:
            if isinstance(task, lower.Receive):
                self._arriving[action] = self._receive(task, action, async_op=True)

    def perform(self, action: Action, part: Part) -> None:
        key, passes = (action.stage, action.micro_batch), part.program.passes[action.stage]
        if action.kind is Pass.FORWARD:  # Backward must see buffers as they were, whatever came since.
            self._frames[key] = _Frame(ChainMap(part.inputs, dict(self._state)))
        frame = self._frames[key]
        slots = frame.slots
        for task, reads, fills, frees, unread in passes[action.kind]:
            operands = [slots[slot] for slot in reads]
            for slot in frees:
                del slots[slot]
            if type(task) is lower.Compute:
                try:
                    slots.update(zip(fills, task.function(*operands), strict=True))
                except IndexError as error:  # A capture sees no values, so this comes to light only now.
                    raise DataError(
                        f"The step failed in {task.name}: {str(error).rstrip('.')}. Check the batch's labels "
                        "and token ids against the model's numbers of classes and embeddings."
                    ) from None
            else:
                # A tensor that stays in its slot must look shared, so that nothing overwrites it.
                operands = operands if frees else [each.detach() for each in operands]
                slots.update(zip(fills, self._carry_out(task, operands, action, part, frame), strict=True))
            del operands
            for slot in unread:
                del slots[slot]

    def finish(self, trained: Collection[str]) -> None:
        """Reduces what is left. A rank that holds none of a parameter gets an empty gradient for it."""
        unreduced = self._store.gradients.unreduced
        rest = [
            s
            for name, s in self._shares.items()
            if name in trained and (name not in self._reduced or s in unreduced)
        ]
        self._store.gradients.reduce(rest, contribute=True)
        for handle in filter(None, self._sending):
            handle.wait()

    def _carry_out(
        self, task: lower.Action, operands: list[Any], action: Action, part: Part, frame: _Frame
    ) -> Sequence[Any]:
        match task:
            case lower.Move():
                return [self._move(task, operands.pop())]
            case lower.Wait():
                return [execute.finish(*operands.pop())]
            case lower.Acquire(loans, following):
                wait = self._ahead[1] if self._ahead and self._ahead[0] == loans else self._lend(loans)
                self._ahead = (following, self._lend(following)) if following else None
                return wait()
            case lower.Read(name):
                return [frame.inputs[name].detach()]
            case lower.Scale(spec):
                assert self._scale is not None
                frame.is_void = not (scale := self._scale(action.micro_batch))
                return [torch.full(spec.shape, scale, dtype=spec.dtype, device=self._store.device)]
            case lower.Deposit(name):
                term = operands.pop()
                self._store.gradients.add(
                    self._shares[name], torch.zeros_like(term) if frame.is_void else term
                )
            case lower.Reduce(names):
                # A gradient that stays whole anyway is reduced once, after the last micro-batch.
                due = [n for n in names if self._shares[n].zero >= 2 or action.micro_batch == self._last]
                self._store.gradients.reduce([self._shares[name] for name in due], contribute=True)
                self._reduced.update(due)
            case lower.Emit(name) if name.startswith(UPDATE):
                self._state[name.removeprefix(UPDATE)] = operands.pop()
            case lower.Emit(name):
                part.outputs[name] = torch.zeros_like(operands[0]) if frame.is_void else operands[0]
            case lower.Send():
                link, peer = self._link(action, sending=True)
                for each in operands:
                    is_void = frame.is_void and each.is_floating_point()
                    self._sending.append(
                        link.send(torch.zeros_like(each) if is_void else each, peer, async_op=True)
                    )
            case lower.Receive():
                arriving = self._arriving.pop(action, None) or self._receive(task, action, async_op=False)
                for _, handle in arriving:
                    if handle:
                        handle.wait()
                return [tensor for tensor, _ in arriving]
        return ()

    def _receive(
        self, task: lower.Receive, action: Action, async_op: bool
    ) -> list[tuple[Tensor, Handle | None]]:
        link, peer = self._link(action, sending=False)
        tensors = (
            torch.empty(each.shape, dtype=each.dtype, device=self._store.device) for each in task.pieces
        )
        return [(tensor, link.recv(tensor, peer, async_op=async_op)) for tensor in tensors]

    def _move(self, task: lower.Move, piece: Tensor) -> Any:
        mesh, groups = self._links.mesh, self._links.groups
        transfer = execute.begin(
            task.steps, piece, task.shape, mesh, groups, owned=is_sole_user(piece), early=task.early
        )
        if task.early:
            return transfer, next(transfer)
        moved = execute.finish(transfer)
        return moved.clone() if task.compact and moved.nbytes < moved.untyped_storage().nbytes() else moved

    def _lend(self, loans: lower.Loans) -> Callable[[], list[Tensor]]:
        return self._store.lend([(self._shares[name], dtype) for name, dtype in loans])

    def _link(self, action: Action, *, sending: bool) -> tuple[Communicator, int]:
        is_earlier = sending == (action.kind is Pass.FORWARD)
        return self._links.pairs[action.kind, (action.stage - (not is_earlier)) % self._links.ranks], int(
            is_earlier
        )
