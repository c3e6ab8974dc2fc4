"""Which optimizers train a model, whether or not the script has said so."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.checkpoint.reading import Checkpoint
from shardwise.errors import CheckpointError, ShardwiseWarning
from shardwise.run.state.optimizers import Named, Saved
from shardwise.run.stepping import parameters_of
from shardwise.store import retired
from shardwise.store.gradients import Gradients
from shardwise.store.share import Share


class Roster:
    def __init__(
        self,
        given: Sequence[Optimizer],
        shares: Callable[[], Mapping[str, Share]],
        gradients: Gradients,
        count_backwards: Callable[[], int],
    ) -> None:
        self._given, self._shares, self._gradients = given, shares, gradients
        self._stepped: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        """For each optimizer that has stepped, whether it is one of this model's."""
        self._unclaimed: list[Saved] = []
        """What the last load had no optimizer for."""
        self._count_backwards, self._backwards_at_step = count_backwards, 0
        self._passes_at_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        with _lock:
            _install_hook()
            _rosters.add(self)

    @property
    def step_is_due(self) -> bool:
        """Whether this run's own `backward` has left gradients, and no optimizer has stepped since."""
        return self._count_backwards() != self._backwards_at_step and bool(self.awaiting_step())

    def awaiting_step(self) -> list[str]:
        """The parameters whose gradients no step has used since the last backward pass."""
        with _lock:
            done = [each for each, passes in self._passes_at_step.items() if passes == self._gradients.passes]
        used = {id(parameter) for optimizer in done for parameter in parameters_of(optimizer)}
        return [
            name
            for name, share in self._shares().items()
            if share.parameter.grad is not None and id(share.parameter) not in used
        ]

    def find(self, state: Iterable[Any]) -> list[Named]:
        """Those given to `distribute`, in `state` or behind its schedulers, and any that has stepped."""
        with _lock:
            stepped = [optimizer for optimizer, ours in self._stepped.items() if ours]
        in_state = [each for value in state for each in (value, getattr(value, "optimizer", None))]
        found = dict.fromkeys(o for o in (*self._given, *in_state, *stepped) if isinstance(o, Optimizer))
        return [named for named in map(self._named, found) if named.trains_model()]

    def pair(self, optimizers: Sequence[Named], checkpoint: Checkpoint) -> list[tuple[Named, Saved]]:
        """Gives each optimizer the saved one that fits, however either was passed in."""
        left: list[Saved] = list(checkpoint.values["optimizers"])
        pairs, unpaired = [], []
        for named in optimizers:
            place = next((place for place, saved in enumerate(left) if not named.objection(saved)), None)
            if place is None:
                unpaired.append(named)
            else:
                pairs.append((named, left.pop(place)))
        for named in unpaired:
            if rivals := [saved for saved in left if named.overlap(saved)]:
                raise CheckpointError(
                    f"{checkpoint.path} is of another optimizer: {named.objection(rivals[0])}. Build the "
                    "optimizer as it was. To take only the weights, build the new one after run.load."
                )
            message = f"{checkpoint.path} holds no state for this run's {named.kind}, which stays as it is."
            warnings.warn(message, ShardwiseWarning, stacklevel=1)
        return pairs

    def note_load(self, checkpoint: Checkpoint, pairs: Sequence[tuple[Named, Saved]]) -> None:
        claimed = {id(saved) for _, saved in pairs}
        self._unclaimed = [s for s in checkpoint.values["optimizers"] if id(s) not in claimed and s["state"]]
        with _lock:
            self._stepped |= {named.optimizer: True for named, _ in pairs}
        self._passes_at_step.clear()
        self._backwards_at_step = self._count_backwards()

    def close(self) -> None:
        with _lock:
            _rosters.discard(self)

    def note_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._stepped:
            named = self._named(optimizer)
            # Some, such as Adagrad, make their state when they are built.
            is_fresh = named.trains_model() and all(s.get("step") == 0 for s in optimizer.state.values() if s)
            if is_fresh and any(not named.objection(saved) for saved in self._unclaimed):
                raise CheckpointError(
                    f"The checkpoint holds the state of this {named.kind}, but run.load did not know of it. "
                    "Build it first, and pass it: run.load(path, {'optimizer': optimizer}). "
                    "To start it afresh, then call optimizer.state.clear()."
                )
            self._stepped[optimizer] = named.trains_model()
        if self._stepped[optimizer]:
            self._passes_at_step[optimizer] = self._gradients.passes
            self._backwards_at_step = self._count_backwards()

    def _named(self, optimizer: Optimizer) -> Named:
        retired.adopt(optimizer)
        return Named(optimizer, self._shares())


_rosters: weakref.WeakSet[Roster] = weakref.WeakSet()
_lock = threading.Lock()  # Ranks may be threads.


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    with _lock:
        for roster in list(_rosters):
            roster.note_step(optimizer)
