"""Keeps the ranks' collectives in one order, even when their models take different paths.

Before it needs the others, a rank says what for, and hears what they need. All then serve one request
together. A rank that has finished, or has no rows at all, asks to meet, and serves until everyone does.
Usually all ask for the same thing, and a turn is one small exchange between hosts that no GPU waits for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.communicator import Communicator
from shardwise.errors import UsageError
from shardwise.state.param_group import ParamGroup
from shardwise.state.sharded_state import Fetch, ShardedState

# A request is [kind, model, subject], and the least is served first.
_JOIN, _GATHER, _REDUCE, _SUM, _MEET = range(5)


class CollectiveScheduler:
    def __init__(
        self, store: ShardedState, control: Communicator, admit: Callable[[int], "CollectiveScheduler"]
    ) -> None:
        """`admit` opens a pass of the model with the given number inside this one's."""
        self._store, self._everyone, self._admit = store, control, admit
        self._control = control
        self._label = ""
        self._terms: Tensor | None = None
        # What follows depends only on what was served, so it is the same on every rank.
        self._host = self
        """Whose turns this model takes: its own, unless another's `loss_fn` has called it."""
        self._models = [self]
        self._recent: tuple[int, int] = (-1, -1)
        self._next: dict[tuple[str, int, int], int | None] = {}
        """The unit that was gathered after these two, the last time in this kind of pass."""
        self._ahead: tuple[int, Fetch] | None = None

    def begin(self, label: str, note: Any = None, *, apart: bool = False) -> list[Any]:
        """Starts a pass. No rank returns until all have finished writing to their parameters.

        A pass that may be made `apart` involves only the Store's team. Any other needs the replicas equal.
        """
        if not apart:
            self._store.synchronise()
        self._control = self._store.team if apart and self._store.is_apart else self._everyone
        self._label, self._recent, self._ahead = label, (-1, -1), None
        self._host, self._models = self, [self]
        return self._control.exchange(note, label)

    def end(self, note: Any = None) -> list[Any]:
        """Ends a pass. No rank returns until all have finished reading the parameters."""
        notes = self.meet(note)
        self._next[self._label, *self._recent] = None
        self._drop_ahead()
        return notes

    def invite(self, model: int) -> None:
        """Brings another model into this pass on every rank, also on those that will never call it."""
        self._ask(_JOIN, model)

    def gather(self, unit: ParamGroup) -> Fetch:
        fetch: Fetch = self._ask(_GATHER, unit.index)
        return fetch

    def reduce(self, unit: ParamGroup) -> None:
        held = [place for place, share in enumerate(unit.shares) if share in self._store.gradients.unreduced]
        if held:
            # Backward runs through the units from the last. Serving that first lets the slowest catch up.
            self._ask(_REDUCE, -unit.index, f"{sum(1 << place for place in held):x}")

    def sum(self, terms: Tensor, name: str, count: int) -> tuple[Tensor, list[int]]:
        """The sum of `terms`, which are doubles, and each `count`, over the ranks that come to `name`."""
        self._terms = terms
        result: tuple[Tensor, list[int]] = self._ask(_SUM, 0, [name, terms.shape, count])
        return result

    def meet(self, note: Any = None) -> list[Any]:
        """Every rank's `note`, once all have come this far."""
        notes: list[Any] = self._ask(_MEET, 0, note)
        return notes

    def _ask(self, kind: int, subject: int, note: Any = None) -> Any:
        host = self._host
        mine = [kind, host._models.index(self), subject]
        while True:
            requests = host._control.exchange([mine, note], f"the rest of {host._label}")
            first = min(request for request, _ in requests)
            notes = [theirs for request, theirs in requests if request == first]
            result = host._models[first[1]]._serve(first[0], first[2], notes, asked=first == mine)
            if first == mine:
                return result

    def _serve(self, kind: int, subject: int, notes: list[Any], asked: bool) -> Any:
        if kind == _JOIN:
            self._models.append(self._admit(subject))
            self._models[-1]._host = self
        elif kind == _GATHER:
            fetch = self._serve_gather(subject)
            return fetch if asked else fetch()
        elif kind == _REDUCE:
            self._serve_reduction(self._store.units[-subject], notes, asked)
        elif kind == _SUM:
            return self._serve_sum(notes, asked)
        return notes

    def _serve_sum(self, notes: list[Any], asked: bool) -> tuple[Tensor, list[int]]:
        """A sum is served only when no rank can do anything else, so nobody is still on the way to it."""
        names, shapes, counts = zip(*notes, strict=True)
        if others := set(names) - {names[0]}:
            raise UsageError(
                f"One rank came to {names[0]}, and another to {min(others)}. BatchNorm with global "
                "statistics needs the ranks to take one path through the model. Use batch_norm='local'."
            )
        total = torch.zeros(shapes[0], dtype=torch.float64, device=self._store.device)
        if asked and self._terms is not None:
            total, self._terms = total.copy_(self._terms), None
        self._host._control.all_reduce(total)
        return total, list(counts)

    def _serve_gather(self, index: int) -> Fetch:
        if self._ahead and self._ahead[0] == index:
            fetch, self._ahead = self._ahead[1], None
        else:
            self._drop_ahead()
            fetch = self._store.fetch(self._store.units[index])
        self._next[self._label, *self._recent] = index
        self._recent = (self._recent[1], index)
        if (following := self._next.get((self._label, *self._recent))) is not None:
            self._ahead = following, self._store.fetch(self._store.units[following])
        return fetch

    def _drop_ahead(self) -> None:
        if self._ahead:
            self._ahead[1]()
            self._ahead = None

    def _serve_reduction(self, unit: ParamGroup, masks: Sequence[str], asked: bool) -> None:
        """A parameter that no rank has used keeps no gradient, as on one device."""
        used = 0
        for mask in masks:
            used |= int(mask, 16)
        shares = [share for place, share in enumerate(unit.shares) if used >> place & 1]
        self._store.gradients.reduce(shares, contribute=asked)
