"""Keeps the ranks' collectives in one order, even when their models take different paths.

[Note: one order of collectives] FSDP2 requires every rank to run the same modules in the same order. Here,
before each all-gather or reduction, the ranks exchange their requests, and all of them run the least
one. A rank repeats this until its own request has run, so it also joins collectives that only others need. A
rank that has finished, or has an empty batch, requests a barrier. That sorts last, so it joins the others'
collectives until all request it. Usually all ranks request the same thing, and the cost is one small exchange
between hosts that no GPU waits for.

[Note: prefetching] Each all-gather starts one more: that of the group which followed the last two groups the
previous time, in a pass with the same label. The prediction depends only on the requests that have run, so
every rank prefetches the same group. A wrong prefetch is waited for and dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any

from shardwise.comm.communicator import Communicator
from shardwise.errors import UsageError
from shardwise.state.param import ParamGroup
from shardwise.state.sharded_state import AllGatherWait, Requests, ShardedState

# What a rank asks for is [kind, model, subject], and the least runs first.
_JOIN, _ALL_GATHER, _REDUCE, _MEET, _BARRIER = range(5)


class CollectiveScheduler:
    def __init__(
        self,
        state: ShardedState,
        requests: Sequence[Requests],
        control: Communicator,
        enter_nested: Callable[[int], "CollectiveScheduler"],
    ) -> None:
        """`requests` has what to all-gather for each group. `enter_nested` opens a pass of the model with
        the given number inside this one's."""
        self._requests = requests
        self._state, self._everyone, self._enter_nested = state, control, enter_nested
        self._control = control
        self._label = ""
        # What follows depends only on the requests that have run, so it is the same on every rank.
        self._outer = self
        """The scheduler that orders this model's requests: its own, unless it is a nested model."""
        self._models = [self]
        self._recent: tuple[int, int] = (-1, -1)
        self._next: dict[tuple[str, int, int], int | None] = {}
        """The group that was all-gathered after these two, the last time in this kind of pass."""

    def begin(self, label: str, note: Any = None, *, local_sgd: bool = False) -> list[Any]:
        """Starts a pass. No rank returns until all have finished writing to their parameters.

        With `local_sgd`, the pass involves only `dp_group`. Without it, the replicas are first made equal.
        """
        if not local_sgd:
            self._state.synchronise()
        self._control = (
            self._state.dp_group if local_sgd and self._state.in_local_sgd_phase else self._everyone
        )
        self._label, self._recent = label, (-1, -1)
        self._outer, self._models = self, [self]
        return self._control.exchange(note, label)

    def end(self, note: Any = None) -> list[Any]:
        """Ends a pass. No rank returns until all have finished reading the parameters."""
        notes = self.barrier(note)
        self._next[self._label, *self._recent] = None
        self._state.drop_prefetch()
        return notes

    def join_nested(self, model: int) -> None:
        """Brings another model into this pass on every rank, also on those that will never call it."""
        self._request(_JOIN, model)

    def all_gather(self, group: ParamGroup) -> AllGatherWait:
        wait: AllGatherWait = self._request(_ALL_GATHER, group.index)
        return wait

    def reduce(self, group: ParamGroup) -> None:
        held = [place for place, param in enumerate(group.params) if param in self._state.gradients.unreduced]
        if held:
            # Backward visits the last group first. Running that request first lets the slowest rank catch up.
            self._request(_REDUCE, -group.index, f"{sum(1 << place for place in held):x}")

    def barrier(self, note: Any = None) -> list[Any]:
        """Every rank's `note`, once all have come this far."""
        notes: list[Any] = self._request(_BARRIER, 0, note)
        return notes

    def meet(self, purpose: str) -> None:
        """A barrier before a collective of the script's own, which every rank must come to."""
        self._request(_MEET, 0, purpose)

    def _request(self, kind: int, subject: int, note: Any = None) -> Any:
        outer = self._outer
        mine = [kind, outer._models.index(self), subject]
        while True:
            requests = outer._control.exchange([mine, note], f"the rest of {outer._label}")
            first = min(request for request, _ in requests)
            notes = [theirs for request, theirs in requests if request == first]
            result = outer._models[first[1]]._run_request(first[0], first[2], notes, requested=first == mine)
            if first == mine:
                return result

    def _run_request(self, kind: int, subject: int, notes: list[Any], requested: bool) -> Any:
        if kind == _JOIN:
            self._models.append(self._enter_nested(subject))
            self._models[-1]._outer = self
        elif kind == _ALL_GATHER:
            wait = self._run_all_gather(subject)
            return wait if requested else wait()
        elif kind == _REDUCE:
            self._run_reduce(self._state.groups[-subject], notes, requested)
        elif kind == _MEET and notes != notes[:1] * self._outer._control.world_size:
            raise UsageError(
                f"A rank came to {notes[0]} while the model ran, and another did not, as happens to one "
                "without rows. Do that between steps, or drop batch='local'."
            )
        return notes

    def _run_all_gather(self, index: int) -> AllGatherWait:
        self._next[self._label, *self._recent] = index
        self._recent = (self._recent[1], index)
        following = self._next.get((self._label, *self._recent))
        prefetch = () if following is None else self._requests[following]
        return self._state.all_gather(self._requests[index], prefetch)

    def _run_reduce(self, group: ParamGroup, masks: Sequence[str], requested: bool) -> None:
        """A parameter that no rank has used keeps no gradient, as on one device."""
        used = 0
        for mask in masks:
            used |= int(mask, 16)
        params = [param for place, param in enumerate(group.params) if used >> place & 1]
        self._state.gradients.reduce(params, contribute=requested)
