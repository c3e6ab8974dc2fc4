"""The ranks of one communicator, and the way a transport waits for them."""

import ctypes
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from shardwise._utils.wording import user_line
from shardwise.comm.sequence_numbers import SequencedCall, active
from shardwise.comm.store_exchange import post_and_collect
from shardwise.comm.watchdog import Watchdog
from shardwise.comm.world import World
from shardwise.errors import RankLost, UsageError

_CLOSED = "This communicator is closed. Make a new one with sw.connect or sw.distribute."

_SPINS = 200
_YIELD_SECONDS = 2e-3
_LONGEST_SLEEP = 2e-3

# Unlike os.sched_yield, a call through ctypes also lets the process's other threads run.
_yield: Callable[[], object] = (
    ctypes.CDLL(None).sched_yield if sys.platform != "win32" else lambda: time.sleep(0)
)


class CommGroup:
    def __init__(
        self, world: World, ranks: Sequence[int], timeout: float, watchdog: Watchdog | None = None
    ) -> None:
        self.world = world
        self.watchdog = watchdog or world.watchdog
        self.ranks = tuple(ranks)
        """The members' ranks in the job. Everywhere else, a rank is an index into this."""
        self.rank, self.size = self.ranks.index(world.rank), len(self.ranks)
        self.timeout = timeout
        self.name = world.name_group(self.ranks)
        self.store = dist.PrefixStore(self.name, world.store)
        self.sent = 0
        self._subgroups: list[CommGroup] = []

    @property
    def bytes_sent(self) -> int:
        return self.sent + sum(group.bytes_sent for group in self._subgroups)

    def subgroup(self, members: Iterable[int], watchdog: Watchdog | None = None) -> "CommGroup":
        ranks = [self.ranks[member] for member in members]
        self._subgroups.append(CommGroup(self.world, ranks, self.timeout, watchdog or self.watchdog))
        return self._subgroups[-1]

    def by_host(self) -> list[list[int]]:
        members: dict[str, list[int]] = {}
        for member, rank in enumerate(self.ranks):
            members.setdefault(self.world.hosts[rank], []).append(member)
        return list(members.values())

    def issue(self, text: str, series: str = "", peer: int | None = None) -> SequencedCall:
        """Numbers a call: a collective, or the next of a `series` of messages with one peer."""
        watchdog = self.watchdog
        if watchdog.failure is not None or self.name in watchdog.closed:
            watchdog.check()
            raise UsageError(_CLOSED)
        series = self.name + series
        number = watchdog.issued[series] = watchdog.issued[series] + 1
        ranks = self.ranks if peer is None else (self.ranks[peer],)
        return SequencedCall(text, self.name, series, number, ranks, self.timeout)

    def give_up_if_due(self) -> None:
        """Ends a polling wait if the job has failed, or the communicator was closed under it."""
        self.watchdog.check()
        if active.sequenced.group in self.watchdog.abandoned:
            raise UsageError(_CLOSED)

    def fail_interrupted(self, sequenced: SequencedCall, error: BaseException) -> None:
        """A call that stopped halfway leaves the ranks out of step, and the next would mix up its data."""
        if self.name not in self.watchdog.abandoned:
            sequenced.line = sequenced.line or user_line()
            self.watchdog.fail(
                RankLost(f"rank {self.world.rank} broke off {sequenced} with {error!r}. Start the job again.")
            )

    def waiting(self, peers: Iterable[int]) -> AbstractContextManager[None]:
        """Marks a blocking call into a backend, which the transport's `abort` must be able to end."""
        return self.watchdog.waiting(active.sequenced, [self.ranks[peer] for peer in peers])

    def wait(self, ready: Callable[[], object], peers: Iterable[int]) -> None:
        """Polls until `ready()`: first spinning, then yielding to other threads, then with sleeps."""
        for _ in range(_SPINS):
            if ready():
                return
        started = time.monotonic()
        while time.monotonic() - started < _YIELD_SECONDS:
            _yield()
            if ready():
                return
        with self.waiting(peers):
            while not ready():
                self.give_up_if_due()
                # A sleep is a small part of the wait so far, so it adds little to it.
                time.sleep(min(_LONGEST_SLEEP, (time.monotonic() - started) / 32))

    def exchange_via_store(self, topic: str, value: object) -> list[Any]:
        """Every member's `value`, through the job's store: for setting up, before there is a transport."""
        others = [member for member in range(self.size) if member != self.rank]
        with self.waiting(others):
            return post_and_collect(
                self.store, topic, self.rank, range(self.size), value, lambda _: self.watchdog.check()
            )
