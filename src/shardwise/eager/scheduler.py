"""Keeps the ranks' collectives in one order, even when their models take different paths.

[Note: one order of collectives] FSDP2 requires every rank to run the same modules in the same order. Here the
ranks compare their requests for an all-gather or a reduction, and all of them run the least one. A rank
repeats this until its own request has run, so it also joins collectives that only others need. A rank that
has finished, or has an empty batch, requests a barrier. That sorts last, so it joins the others' collectives
until all request it.

[Note: replay] A *stretch* is the part of a pass between two barriers. Once all ranks have made the same
requests in a stretch twice running, they run those collectives the next time without comparing. A rank that
requests another first runs the expected ones, with zeros for gradients, until it comes to its own or they
end. Only then does it compare, and so meets the others at the stretch's barrier. There all learn that the
order was left, and the stretch must repeat twice as often before it is replayed again.

[Note: prefetching] Each all-gather starts one more: that of the group which followed the last two groups the
previous time, in a pass with the same label. The prediction depends only on the requests that have run, so
every rank prefetches the same group. A wrong prefetch is waited for and dropped.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwise.comm.communicator import Communicator, compare
from shardwise.errors import UsageError
from shardwise.state.param import ParamGroup
from shardwise.state.sharded_state import AllGatherWait, Requests, ShardedState

_log = logging.getLogger(__name__)

_JOIN, _ALL_GATHER, _REDUCE, _TRY_MEET, _MEET, _BARRIER = range(6)
_Request = list[int]
"""What a rank asks for: [kind, model, subject]. The least runs first."""
_Collective = tuple[_Request, Any]
"""A request and its note, which for a reduction says which parameters have gradients."""

_MOST_STRETCHES, _MOST_REPEATS = 1024, 64


@dataclass
class _History:
    """What one stretch has run in earlier passes."""

    order: list[_Collective] = field(default_factory=list)
    repeats: int = 0
    needed: int = 2

    def add(self, order: list[_Collective] | None) -> None:
        """None if the ranks' requests have differed."""
        if order == self.order:
            self.repeats += 1
            return
        if self.repeats >= self.needed:
            self.needed = min(2 * self.needed, _MOST_REPEATS)
        self.order, self.repeats = order or [], int(order is not None)

    @property
    def expected(self) -> list[_Collective]:
        return self.order if self.repeats >= self.needed else []


@dataclass
class _Stretch:
    key: tuple[Any, ...] | None = None
    """What tells it from the model's other stretches. None if it is never to be replayed."""
    expected: deque[_Collective] = field(default_factory=deque)
    order: list[_Collective] = field(default_factory=list)
    is_followed: bool = True
    """Whether this rank has requested each collective that has run."""
    has_replayed_reductions: bool = False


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
        self._histories: dict[tuple[Any, ...], _History] = {}
        self._stretch = _Stretch()

    def begin(
        self, label: str, note: Any = None, *, local_sgd: bool = False, defers: bool | None = None
    ) -> list[Any]:
        """Starts a pass, and compares the notes. No rank returns until all have written to their parameters.

        With `local_sgd`, the pass involves only `dp_group`. Without it, the replicas are first made equal.
        `defers` says whether the pass leaves its gradients unreduced, and is None for a mere barrier.
        """
        if not local_sgd:
            self._state.synchronise()
        self._control = (
            self._state.dp_group if local_sgd and self._state.in_local_sgd_phase else self._everyone
        )
        self._label, self._recent = label, (-1, -1)
        self._outer, self._models = self, [self]
        notes, everyones = zip(*compare(self._control, [note, defers], label), strict=True)
        self._begin_stretch((0, label, defers) if defers is not None and len(set(everyones)) == 1 else None)
        return list(notes)

    def end(self, note: Any = None) -> list[Any]:
        """Ends a pass, and compares the notes. No rank returns until all have read the parameters."""
        notes = self.barrier(note)
        self._next[self._label, *self._recent] = None
        self._state.drop_prefetch()
        return notes

    def forget_pass(self) -> None:
        """For after a pass, whether it has ended or raised."""
        self._stretch = _Stretch()

    def join_nested(self, model: int) -> None:
        """Brings another model into this pass on every rank, also on those that will never call it."""
        self._request(_JOIN, model)

    def all_gather(self, group: ParamGroup) -> AllGatherWait:
        wait: AllGatherWait = self._request(_ALL_GATHER, group.index)
        return wait

    def reduce(self, group: ParamGroup) -> None:
        unreduced = self._state.gradients.unreduced
        while held := sum(1 << place for place, param in enumerate(group.params) if param in unreduced):
            # Backward visits the last group first. Running that request first lets the slowest rank catch up.
            self._request(_REDUCE, -group.index, f"{held:x}")

    def barrier(self, note: Any = None) -> list[Any]:
        """Once all ranks have come this far: every rank's `note`, or one if they are equal."""
        notes: list[Any] = self._request(_BARRIER, 0, note)
        return notes

    def per_rank(self, notes: list[Any]) -> list[Any]:
        """What `begin` or `barrier` has returned, with an entry for each rank."""
        return notes * (self._outer._control.world_size // len(notes))

    def meet(self, purpose: str) -> None:
        """A barrier before a collective of the script's own, which every rank must come to."""
        self._request(_MEET, 0, purpose)

    def try_meet(self, subject: int) -> bool:
        """Whether every rank has come here with this subject. If not, those with the least go on alone."""
        return bool(self._request(_TRY_MEET, subject)[0])

    def _request(self, kind: int, subject: int, note: Any = None) -> Any:
        outer = self._outer
        mine = [kind, outer._models.index(self), subject]
        while True:
            first, notes = outer._replayed(mine, note) or outer._least(mine, note)
            result = outer._models[first[1]]._run_request(first[0], first[2], notes, requested=first == mine)
            if first == mine:
                return result

    def _replayed(self, mine: _Request, note: Any) -> tuple[_Request, list[Any]] | None:
        """The next request to run and its notes, if that is known. See [Note: replay]."""
        if not (stretch := self._stretch).expected:
            return None
        request, expected_note = collective = stretch.expected.popleft()
        stretch.order.append(collective)
        stretch.is_followed &= collective == (mine, note)
        stretch.has_replayed_reductions |= request[0] == _REDUCE
        return request, [expected_note]

    def _least(self, mine: _Request, note: Any) -> tuple[_Request, list[Any]]:
        """The same, from all the ranks' requests. See [Note: one order of collectives]."""
        stretch = self._stretch
        everyones = compare(self._control, [mine, note, stretch.is_followed], f"the rest of {self._label}")
        first = min(request for request, *_ in everyones)
        notes = [theirs for request, theirs, _ in everyones if request == first]
        if first[0] in (_ALL_GATHER, _REDUCE):
            stretch.order.append((first, notes[0]))
            stretch.is_followed &= len(everyones) == 1
        else:
            self._end_stretch(first, is_followed=all(followed for *_, followed in everyones))
        if first[0] == _TRY_MEET:
            return first, [len(notes) == len(everyones)]
        if first[0] == _MEET and (len(notes) < len(everyones) or len(set(notes)) > 1):
            raise UsageError(
                f"A rank came to {notes[0]} while the model ran, and another did not, as happens to one "
                "without rows. Do that between steps, or drop batch='local'."
            )
        return first, notes

    def _begin_stretch(self, key: tuple[Any, ...] | None) -> None:
        # A sync policy would take a reduction of zeros for a step's, and send its residuals.
        if key is None or key[0] >= _MOST_STRETCHES or any(each._state.replica_sync for each in self._models):
            self._stretch = _Stretch()
        else:
            self._stretch = _Stretch(key, deque(self._histories.setdefault(key, _History()).expected))

    def _end_stretch(self, request: _Request, *, is_followed: bool) -> None:
        stretch = self._stretch
        if stretch.key is None:
            return
        if stretch.has_replayed_reductions and not is_followed:
            _log.debug("a rank has left the order of collectives in %s", self._label)
            for model in self._models:
                model._state.gradients.drop_unused(self._control)
        count, *rest = stretch.key
        history = self._histories[stretch.key]
        history.add(stretch.order if is_followed else None)
        if request[0] == _JOIN:
            rest.append(request[2])
        self._begin_stretch((count + 1, *rest))

    def _run_request(self, kind: int, subject: int, notes: list[Any], requested: bool) -> Any:
        if kind == _JOIN:
            self._models.append(nested := self._enter_nested(subject))
            nested._outer = self
            self._begin_stretch(self._stretch.key)
        elif kind == _ALL_GATHER:
            wait = self._run_all_gather(subject)
            return wait if requested else wait()
        elif kind == _REDUCE:
            self._run_reduce(self._state.groups[-subject], notes, requested)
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
