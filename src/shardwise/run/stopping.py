"""Lets all ranks stop at the same step."""

from shardwise.comm.communicator import Communicator
from shardwise.comm.termination import Listener
from shardwise.store.syncing import Syncing


class Stopper:
    """SIGTERM is left alone until the first question: a script that never asks must still die of it."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._listener: Listener | None = None
        self._wished = self._agreed = False

    def should_stop(self, wish: bool, *, meet: bool = True) -> bool:
        """Without `meet`, the wish is only noted, and nothing waits for the other ranks.

        Once true it stays so, which lets the script leave one loop after another.
        """
        self._listener = self._listener or Listener()
        self._wished |= bool(wish) or self._listener.heard
        if meet and not self._agreed:
            self._agreed = any(self._comm.exchange(self._wished, "should_stop()"))
        return self._agreed

    def close(self) -> None:
        """Gives SIGTERM back to its former handler."""
        if self._listener:
            self._listener.close()
            self._listener = None


class PatientStopper(Stopper):
    """Keeps a wish until a sync policy lets the ranks meet, which may not be at every step."""

    def __init__(self, syncing: Syncing) -> None:
        super().__init__(syncing.axes.everyone)
        self._syncing = syncing

    def should_stop(self, wish: bool, *, meet: bool = True) -> bool:
        super().should_stop(wish, meet=False)
        return super().should_stop(False, meet=meet and self._syncing.may_meet(self._wished))
