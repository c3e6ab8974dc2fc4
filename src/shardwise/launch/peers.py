"""What the launchers of a job's hosts tell each other, so that all end a round together, for one reason."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum

from torch.distributed import DistError, PrefixStore, Store
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousStateError

from shardwise.launch.failures import SETTLE, Failure

_HEARTBEAT_SECONDS = 0.5  # Between accesses to the store, which all hosts share.
_SILENCE = 60  # Seconds without an answer after which a host counts as lost.


class RoundVerdict(StrEnum):
    """Why a round ends early. The first that any launcher proposes holds for all."""

    REGROUP = "regroup"
    """A host comes or goes. The ranks get their grace, and start again."""
    STOP = "stop"
    """A host goes that the job cannot do without. The ranks get their grace."""
    RETRY = "retry"
    FAIL = "fail"


class PeerLaunchers:
    def __init__(
        self, store: Store, node: int, nodes: int, count_newcomers: Callable[[], int] | None
    ) -> None:
        self.verdict: RoundVerdict | None = None
        self.reason = ""
        """What the launcher did that caused the verdict."""
        self.others_finished = self.all_answered = nodes == 1
        self.exited: int | None = None
        """A rank of any host that has exited with status 0. Setting it tells the other hosts."""
        self.newcomers = 0
        self.reachable = True
        self.lost: list[Failure] = []
        self._store = PrefixStore("shardwise/launchers", store)
        self._node, self._nodes, self._count_newcomers = node, nodes, count_newcomers
        self._accessed_at, self._told_finished = 0.0, False
        # Each launcher watches the next one only, which keeps the store's load linear.
        self._neighbour = (node + 1) % nodes
        self._heartbeats, self._heard = 0, time.monotonic()

    def most_restarts(self, own: int) -> int:
        """The job's count, of which a host that has just joined knows nothing."""
        counts = [own]

        def compare() -> None:
            self._store.set(f"restarts/{self._node}", str(own))
            counts.extend(map(int, self._store.multi_get([f"restarts/{n}" for n in range(self._nodes)])))

        self._access_store(compare, _SILENCE)
        return max(counts)

    def heartbeat(self, finished: bool) -> None:
        """Says that this host lives, and whether its ranks have succeeded, and hears from the others."""
        if time.monotonic() > self._accessed_at + _HEARTBEAT_SECONDS:
            self._accessed_at = time.monotonic()
            self._access_store(lambda: self._exchange_heartbeats(finished), _SILENCE)
            if self._count_newcomers:
                self.attempt(self._check_newcomers, _SILENCE)

    def propose(self, verdict: RoundVerdict, reason: str = "") -> None:
        text = f"{verdict} {reason}"
        self._access_store(lambda: self._adopt(self._store.compare_set("verdict", "", text)), SETTLE)
        if self.verdict is None:
            self.verdict, self.reason = verdict, reason

    def stay_until_all_know(self) -> None:
        """The store may live in this process."""
        self._access_store(
            lambda: _wait(lambda: self._store.add("told", 0) >= self._nodes, SETTLE), 2 * SETTLE
        )

    def exchange(self, own: list[Failure]) -> list[Failure]:
        """The failures of all hosts that answer in time, given this one's."""
        failures = own + self.lost
        keys = [f"failures/{node}" for node in range(self._nodes) if node != self._node]

        def collect() -> None:
            self._store.set(f"failures/{self._node}", json.dumps([asdict(each) for each in failures]))
            _wait(lambda: self._store.check(keys), 3 * SETTLE)
            answers = [self._store.get(key) for key in keys if self._store.check([key])]
            failures.extend(Failure(**fields) for answer in answers for fields in json.loads(answer))
            self.all_answered = len(answers) == len(keys)
            # The store may live in this process, and must stay until the others have read it.
            self._store.add("informed", 1)
            _wait(lambda: self._store.add("informed", 0) > len(answers), SETTLE)

        self._access_store(collect, 5 * SETTLE)
        return failures or self.lost

    def attempt(self, task: Callable[[], object], seconds: float) -> None:
        """Runs `task` on a thread: across a cut cable, a call to the store blocks for many minutes."""
        if not self.reachable:
            return
        done = threading.Event()

        def run() -> None:
            with suppress(DistError, RendezvousError):
                task()
                done.set()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(seconds)
        if not done.is_set():
            self.reachable = False
            self._lose("The launcher that hosts the rendezvous", "is gone or out of reach")

    def _access_store(self, task: Callable[[], object], seconds: float) -> None:
        if self._nodes > 1:
            self.attempt(task, seconds)

    def _exchange_heartbeats(self, finished: bool) -> None:
        self._store.add(f"pulse/{self._node}", 1)
        # Comes first: this host's ranks may have ended only because another's were asked to stop.
        if self._store.check(["verdict"]):
            self._adopt(self._store.get("verdict"))
        elif finished:
            self.others_finished = self._store.add("finished", int(not self._told_finished)) == self._nodes
            self._told_finished = True
        if self._store.check(["exited"]):
            self.exited = int(self._store.get("exited"))
        elif self.exited is not None:
            self._store.set("exited", str(self.exited))
        heartbeats = self._store.add(f"pulse/{self._neighbour}", 0)
        if heartbeats != self._heartbeats:
            self._heartbeats, self._heard = heartbeats, time.monotonic()
        elif time.monotonic() > self._heard + _SILENCE:
            self._lose(f"Node {self._neighbour}", f"has not answered for {_SILENCE} s")

    def _check_newcomers(self) -> None:
        assert self._count_newcomers is not None
        try:
            self.newcomers = self._count_newcomers()
        except RendezvousStateError as error:
            self.lost = [Failure("The rendezvous", f"cannot go on: {error}")]

    def _adopt(self, text: bytes) -> None:
        verdict, _, self.reason = text.decode().partition(" ")
        self.verdict = RoundVerdict(verdict)
        self._store.add("told", 1)

    def _lose(self, who: str, what: str) -> None:
        self.lost = [Failure(who, f"{what}. Look at that host's output, and at the network")]


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
