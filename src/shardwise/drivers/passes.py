"""A pass is a stretch in which the model computes: parameters are lent, and gradients collected."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shardwise._torch import autograd
from shardwise.comm.communicator import Communicator
from shardwise.drivers.driver import check_idle
from shardwise.drivers.lending import Lender
from shardwise.drivers.norms import GlobalNorms
from shardwise.drivers.turns import Turns
from shardwise.errors import UsageError
from shardwise.store.share import Share
from shardwise.store.store import Store
from shardwise.store.units import Unit


class _Rank:
    """This rank's distributed models. All ranks make them in one order, so their numbers agree."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.models: weakref.WeakValueDictionary[int, Passes] = weakref.WeakValueDictionary()
        self.host: Passes | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.rank = _Rank()


_thread = _Thread()


class Passes:
    def __init__(
        self,
        store: Store,
        control: Communicator,
        compute_dtype: torch.dtype | None,
        on_backward: Callable[[], None],
    ) -> None:
        self.store = store
        self.turns = Turns(store, control, self._admit)
        self.lender = Lender(store, self.turns, on_backward)
        self.norms = GlobalNorms(self.turns)
        self.compute_dtype = compute_dtype
        self.active = False
        self.collecting = False
        """Whether the active pass takes gradients."""
        self.factor = 1.0
        """What each gradient is multiplied by as it arrives."""
        self.eager = True
        """Whether a unit is reduced as soon as its gradients are in."""
        self.deferring = False
        """Whether the user has asked to leave gradients unreduced."""
        self.deferred = False
        """Whether some rank may hold such gradients."""
        self.handed_out = False
        """Whether `autograd.grad` has given the script this rank's own term of a parameter's gradient."""
        self.handouts = 0
        """In how many passes it did so on any rank. All ranks count alike."""
        self.host: Passes | None = None
        self.guests: list[Passes] = []
        """Other models that the last `loss_fn` called, such as a teacher. Their passes end with this one."""
        self._visits = contextlib.ExitStack()
        self._awaited: dict[Unit, set[Share]] = {}
        self._rank = _thread.rank  # On a GPU, autograd calls back from another thread.
        self._number = next(self._rank.numbers)
        self._rank.models[self._number] = self

    @contextlib.contextmanager
    def running(
        self, label: str, *, collect: bool, refresh: bool = True, alone: bool = False, apart: bool = True
    ) -> Iterator[None]:
        """A pass that all ranks make together, unless it needs nothing from them and is made `alone`.

        Where a sync policy has parted the replicas, each makes it `apart` from the others.
        """
        check_idle(self.active, label)
        store = self.store
        if not alone:
            report = store.drift.report(store.team, is_due=collect and store.drift.is_due(store.team))
            store.drift.check(store.team, self.turns.begin(label, report, apart=apart))
        # A write through `.data` leaves no trace, so any pass may be the first since a step.
        if refresh and store.goes_stale:
            store.refresh()
        self.active, self.collecting, self.eager = True, collect, not self.deferring
        with contextlib.ExitStack() as ending:
            ending.callback(self._wind_down, collect)
            ending.callback(self.lender.close)
            self.lender.open()
            if collect:
                store.gradients.take_over()
            yield
            if collect and not self.deferring:
                self.reduce_the_rest()
            if not alone:
                self.handouts += any(self.turns.end(self.handed_out))
                self.handed_out = False

    @contextlib.contextmanager
    def hosting(self, label: str, *, collect: bool) -> Iterator[None]:
        """A pass around the user's own function, which may call other distributed models."""
        with self.running(label, collect=collect, apart=collect), self._visits:
            outer, self._rank.host, self.guests = self._rank.host, self, []
            try:
                yield
                if not collect:
                    self.turns.meet()  # Another rank may have yet to invite a guest.
            finally:
                self._rank.host = outer

    def join_host(self) -> bool:
        """Takes part in the pass of the model whose `loss_fn` is calling this one, if there is one."""
        if self._rank.host and not self.active:
            self._rank.host.turns.invite(self._number)
        return self.host is not None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """The context in which the model's own code runs."""
        device_type, dtype = self.store.device.type, self.compute_dtype
        with (
            torch.autocast(device_type, dtype) if dtype else contextlib.nullcontext(),
            self.lender.saving_receipts(),
        ):
            yield

    def deposit(self, share: Share, gradient: Tensor) -> None:
        gradients, unit = self.store.gradients, self.store.unit_of[share]
        gradients.deposit(share, gradient, (self.host or self).factor)
        if not self.eager:
            return
        if unit not in self._awaited:
            # Backward has moved on. A unit that still waits for a parameter it never used would stay whole.
            for other, awaited in list(self._awaited.items()):
                awaited -= {each for each in awaited if not autograd.is_in_this_backward(each.leaf)}
                self._reduce_if_complete(other)
            self._awaited[unit] = {each for each in unit.shares if each.parameter.requires_grad}
        self._awaited[unit].discard(share)
        self._reduce_if_complete(unit)

    def reduce_the_rest(self) -> None:
        self._awaited.clear()
        for unit in reversed(self.store.units):
            self.turns.reduce(unit)

    def flush(self) -> None:
        """Reduces deferred gradients, since something is about to use them."""
        deferring, self.deferring = self.deferring, False
        with self.running("the use of gradients left by no_sync()", collect=True, refresh=False):
            pass
        self.deferring = deferring

    def _admit(self, number: int) -> Turns:
        guest = self._rank.models[number]
        collect, trains = self.collecting, any(share.parameter.requires_grad for share in guest.store.shares)
        if collect and trains and guest.store.team.world_size != self.store.team.world_size:
            raise UsageError(
                "loss_fn calls another distributed model, but the replicas of only one of the two train "
                "apart. Give both the same strategy and sync=, or freeze the one that is called."
            )
        self._visits.callback(setattr, guest, "host", None)
        self._visits.enter_context(guest.running("another model's loss_fn", collect=collect, apart=collect))
        guest.host = self
        guest.store.gradients.set_aside()  # The host may yet correct the scale of what comes.
        self.guests.append(guest)
        return guest.turns

    def _wind_down(self, collected: bool) -> None:
        self.active = self.collecting = False
        self._awaited.clear()
        self.norms.take_sums()
        self.store.finish_refresh()
        if collected:
            self.deferred = self.deferring
            self.store.gradients.hand_back(deferred=self.deferring)

    def _reduce_if_complete(self, unit: Unit) -> None:
        if not self._awaited[unit]:
            del self._awaited[unit]
            if self.store.copies and not self.lender.in_use[unit]:
                self.lender.release(unit)
            self.turns.reduce(unit)
