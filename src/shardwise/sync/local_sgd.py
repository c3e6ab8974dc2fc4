"""Local SGD and asynchronous SGD: replicas step independently, and are averaged later."""

import abc
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.sync.compression import Reducer, Stages, finish, interleave
from shardwise.sync.policies import LocalSGD

# --- Counting steps ---


class StepCounter:
    """Counts a model's steps, when all that can be seen is optimizers stepping some of its parameters.

    A step ends once all the parameters that are being trained have been stepped, by however many optimizers.
    If some are stepped again first, the others were not part of it.
    """

    def __init__(self, trained: Iterable[str], on_step: Callable[[], None]) -> None:
        self.steps = 0
        self._expected, self._on_step = set(trained), on_step
        self._stepped: set[str] = set()

    @property
    def has_started(self) -> bool:
        return bool(self.steps or self._stepped)

    def before(self, names: set[str]) -> None:
        if names & self._stepped:
            self._tick()

    def after(self, names: set[str], frozen: set[str]) -> None:
        self._stepped |= names
        if self._stepped >= self._expected - frozen:
            self._tick()

    def _tick(self) -> None:
        self._expected, self._stepped = self._stepped, set()
        self.steps += 1
        self._on_step()


# --- What both algorithms share ---

Weights = Mapping[str, Tensor]
"""This rank's shards of the parameters, by name."""


class Rounds(abc.ABC):
    """Averages the replicas, weighted as in the global loss by the rows or targets that they trained on."""

    def __init__(self, reducer: Reducer, groups: Sequence[Sequence[str]]) -> None:
        self.momentum: dict[str, Tensor] = {}
        """The outer optimizer's, which is equal on all replicas."""
        self.wish = False
        """Whether this rank wishes to stop."""
        self.may_exchange = False
        """Whether the ranks may compare their wishes. It becomes true on all of them in the same step."""
        self._reducer, self._groups, self._comm = reducer, groups, reducer.route.comm

    @abc.abstractmethod
    def track(self, weights: Weights) -> None:
        """Takes note of weights that are about to be stepped."""

    @abc.abstractmethod
    def step(self, weights: Weights, number: int, work: float) -> bool:
        """Ends a step, and says whether the replicas are equal. `number` starts from 1 after any warm-up."""

    @abc.abstractmethod
    def synchronise(self, weights: Weights, number: int) -> None:
        """Makes the replicas equal."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forgets all that came before, since other weights have been loaded."""

    def _sums(self, tensors: Mapping[str, Tensor]) -> Stages:
        groups = ({name: tensors[name] for name in group if name in tensors} for group in self._groups)
        return interleave([self._reducer.sum(group) for group in groups])


def _wide_copy(weight: Tensor) -> Tensor:
    """A copy, in a type that small changes do not vanish in."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)


def _comm_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which changes to a parameter are sent. fp16 lacks the range."""
    return torch.float32 if dtype == torch.float16 else dtype


# --- Local SGD ---


class LocalRounds(Rounds):
    """Local SGD (Stich, 2019), with DiLoCo's outer optimizer if asked for (Douillard et al., 2023)."""

    def __init__(self, reducer: Reducer, groups: Sequence[Sequence[str]], policy: LocalSGD) -> None:
        super().__init__(reducer, groups)
        self._policy = policy
        self._sends_changes = bool(policy.compress or policy.outer_momentum or policy.outer_lr != 1)
        self._starts: dict[str, Tensor | None] = {}
        """The weights that this round has stepped, as they began it. A plain average needs no copy."""
        self._work = 0.0

    def track(self, weights: Weights) -> None:
        # Not at the last sync, since what the script has written since then is no update to amplify.
        for name in weights.keys() - self._starts.keys():
            self._starts[name] = weights[name].clone() if self._needs_start(weights[name]) else None

    def step(self, weights: Weights, number: int, work: float) -> bool:
        self._work += work
        if is_due := number % self._policy.every == 0:
            self.synchronise(weights, number)
        return is_due

    def synchronise(self, weights: Weights, number: int) -> None:
        works = self._comm.exchange(self._work, f"LocalSGD's average after {number} local steps")
        fraction = self._work / sum(works) if any(works) else 1 / len(works)
        for group in self._groups:  # One at a time, so that the changes take little memory.
            starts = {name: self._starts[name] for name in group if name in self._starts}
            terms = {name: _term(weights[name], start).mul_(fraction) for name, start in starts.items()}
            finish(self._reducer.sum(terms))
            for name, start in starts.items():
                if start is not None:
                    weights[name].copy_(self._outer_step(name, _wide_copy(start), terms[name]))
        self.reset()
        self.may_exchange = True

    def reset(self) -> None:
        self._starts, self._work = {}, 0.0

    def _needs_start(self, weight: Tensor) -> bool:
        """Scaling a 16-bit weight would round away more than a step changes it by."""
        return self._sends_changes or weight.element_size() < 4

    def _outer_step(self, name: str, start: Tensor, change: Tensor) -> Tensor:
        if beta := self._policy.outer_momentum:
            if name not in self.momentum:
                self.momentum[name] = torch.zeros_like(start)
            change = change + beta * self.momentum[name].mul_(beta).add_(change)
        return start.add_(change, alpha=self._policy.outer_lr)


def _term(weight: Tensor, start: Tensor | None) -> Tensor:
    """The change since `start`, or without one the weight itself, which is then averaged in place."""
    return weight if start is None else (weight - start).to(_comm_dtype(weight.dtype))


# --- Asynchronous SGD ---

_NO_WORK = 2.0**-40  # If no replica has done any, they count alike.


class _Update(NamedTuple):
    own: dict[str, Tensor]
    sums: dict[str, Tensor]
    """Of each replica's update times its work."""
    totals: Tensor
    """The sums of their work, and of their wishes to stop."""
    transfer: Stages


class DelayedRounds(Rounds):
    """Asynchronous SGD with bounded staleness (Ho et al., 2013), by delayed averaging (Zhu et al., 2021).

    A replica's weights are the common ones plus its own last S updates. Each update is averaged in the
    background, and S steps later the average takes its place. That is the only wait. An average that comes
    early is not used early, so the result does not depend on timing.
    """

    def __init__(self, reducer: Reducer, groups: Sequence[Sequence[str]], staleness: int) -> None:
        super().__init__(reducer, groups)
        self._staleness = staleness
        self._pending: deque[_Update] = deque()
        self._common: dict[str, Tensor] = {}
        self._last: dict[str, Tensor] = {}
        """The weights as they were left here. Whatever has changed them since is the next update."""
        self._stepped: set[str] = set()

    def track(self, weights: Weights) -> None:
        self._stepped |= weights.keys()
        for name in weights.keys() - self._common.keys():
            self._common[name], self._last[name] = _wide_copy(weights[name]), weights[name].clone()

    def step(self, weights: Weights, number: int, work: float) -> bool:
        self._start_average(weights, work or _NO_WORK)
        self._apply_averages(weights, keep=self._staleness)
        return False

    def synchronise(self, weights: Weights, number: int) -> None:
        # The script may have written to some since the last step, as in clamping.
        written = [name for name, last in self._last.items() if not torch.equal(weights[name], last)]
        by_rank = self._comm.exchange(written, f"AsyncSGD's synchronisation after {number} steps")
        self._stepped.update(*by_rank)
        if self._stepped:
            self._start_average(weights, 1.0)
        self._apply_averages(weights, keep=0)
        self.may_exchange = True

    def reset(self) -> None:
        while self._pending:
            finish(self._pending.popleft().transfer)
        self._common, self._last, self._stepped = {}, {}, set()

    def _start_average(self, weights: Weights, work: float) -> None:
        own = {name: weights[name] - self._last[name] for name in self._stepped}
        sums = {name: update.to(_comm_dtype(update.dtype)) * work for name, update in own.items()}
        totals = torch.tensor([work, self.wish], dtype=torch.float64, device="cpu")
        transfer = interleave([self._reducer.route.all_reduce([totals]), self._sums(sums)])
        next(transfer)
        self._pending.append(_Update(own, sums, totals, transfer))
        for name in own:
            self._last[name].copy_(weights[name])
        self._stepped = set()

    def _apply_averages(self, weights: Weights, keep: int) -> None:
        moved: set[str] = set()
        while len(self._pending) > keep:
            update = self._pending.popleft()
            finish(update.transfer)
            work, wishes = update.totals.tolist()
            self.may_exchange |= wishes > 0
            for name, total in update.sums.items():
                self._common[name].add_(total, alpha=1 / work)
            moved |= update.sums.keys()
        for name in moved:
            # Built anew each time, so that rounding cannot build up between the replicas.
            value = self._common[name].clone()
            for update in self._pending:
                if name in update.own:
                    value += update.own[name]
            weights[name].sub_(self._last[name]).add_(self._last[name].copy_(value))
