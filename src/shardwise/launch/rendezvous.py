"""How the launchers of a job's hosts meet for each round, and agree on how it ends.

In each round the first host's launcher serves the store at MASTER_ADDR. It is new each time, since the old
one holds the addresses of dead ranks. Rank 0 would have torch serve it, on every interface.
"""

import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from enum import StrEnum

from torch.distributed import DistError, DistStoreError, PrefixStore, Store, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStateError,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from shardwise._torch.elastic import JsonBackend
from shardwise.comm.addresses import local_addresses
from shardwise.comm.job import join_store, serve_store
from shardwise.errors import UsageError
from shardwise.launch.failures import SETTLE, Failure
from shardwise.launch.hosts import Hosts
from shardwise.launch.ranks import wait_until

_LAST_CALL = 5  # Seconds that a job with room to spare waits for more hosts. One that is late joins then.


def rendezvous_handler(hosts: Hosts) -> RendezvousHandler:
    try:
        return _Static(hosts) if hosts.backend == "static" else _Dynamic.of(hosts)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(
            f"Cannot set up the rendezvous: {str(error).rstrip('.')}. Check --rdzv-conf."
        ) from None


class _Static(StaticTCPRendezvous):
    """One host, or hosts that the user has numbered. In round 1 the ranks use the launchers' store."""

    def __init__(self, hosts: Hosts) -> None:
        run_id = hosts.run_id or ("none" if hosts.max_nodes > 1 else uuid.uuid4().hex)
        self._hosts, self._rounds = hosts, 0
        self._seconds = int(hosts.options.get("timeout", 600))
        super().__init__(hosts.address, hosts.port, hosts.node_rank, hosts.max_nodes, run_id, self._seconds)

    def next_rendezvous(self) -> RendezvousInfo:
        self._rounds += 1
        if self._rounds == 1:
            self._launchers = self._ranks = self._open()
        elif self.rank == 0:
            self._ranks = serve_store(self.master_addr, 0, self._seconds)
        store = PrefixStore(f"{self.run_id}/round {self._rounds}", self._launchers)
        place = RendezvousStoreInfo(self.master_addr, self._meet(store))
        return RendezvousInfo(store, self.rank, self.world_size, place)

    def _open(self) -> TCPStore:
        if self.rank > 0:
            return join_store(self.master_addr, self.master_port, self._seconds)
        try:
            return serve_store(self.master_addr, self.master_port, self._seconds)
        except OSError as error:
            raise _cannot_listen(self._hosts, error) from None

    def _meet(self, store: Store) -> int:
        """Waits for all hosts, and returns the port of the ranks' store. Admits one launcher per number."""
        keys, token = [f"node/{node}" for node in range(self.world_size)], uuid.uuid4().hex
        store.set(keys[self.rank], token)
        try:
            if self.rank == 0:
                tokens = [each.decode() for each in store.multi_get(keys)]
                store.set("members", json.dumps([tokens, self._ranks.port]))
            tokens, port = json.loads(store.get("members"))
        except DistStoreError:
            missing = ", ".join(str(node) for node, key in enumerate(keys) if not store.check([key]))
            raise RendezvousTimeoutError(missing and f"no launcher came with --node-rank {missing}") from None
        if len(tokens) != self.world_size or tokens[self.rank] != token:
            raise UsageError(
                f"The job at {self._hosts.endpoint} has {len(tokens)} hosts, and this is not its host "
                f"{self.rank}. Give each job its own --master-port, and each of its hosts the same --nnodes "
                "and its own --node-rank."
            )
        return int(port)


class _Dynamic(DynamicRendezvousHandler):
    """Torch's c10d rendezvous, which numbers the hosts."""

    _address: str

    @classmethod
    def of(cls, hosts: Hosts) -> "_Dynamic":
        options = {"last_call_timeout": _LAST_CALL, **hosts.options}
        if "timeout" in options:  # Torch has a name for each wait.
            options = dict.fromkeys(("join_timeout", "read_timeout"), options["timeout"]) | options
        run_id, address = hosts.run_id or "none", hosts.own_address()
        given = RendezvousParameters("c10d", hosts.endpoint, run_id, hosts.min_nodes, hosts.max_nodes)
        given.config.update(options)
        waits = {
            name: timedelta(seconds=seconds)
            for name in ("join", "last_call", "close", "heartbeat")
            if (seconds := given.get_as_int(f"{name}_timeout")) is not None
        }
        timeout = RendezvousTimeout(**waits)
        heartbeats = {
            name: number
            for name in ("keep_alive_interval", "keep_alive_max_attempt")
            if (number := given.get_as_int(name)) is not None
        }
        store = _c10d_store(hosts, given)
        backend = JsonBackend(C10dRendezvousBackend(store, run_id))
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Or torch serves a store of its own too.
        handler: _Dynamic = cls.from_backend(
            run_id, store, backend, hosts.min_nodes, hosts.max_nodes, address, timeout, **heartbeats
        )
        # With no address of its own on the way to the rendezvous, this is the host that serves it.
        handler._address = address or hosts.address
        return handler

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        meeting = super().next_rendezvous()
        store, seconds = PrefixStore("ranks", meeting.store), self.settings.timeout.join.total_seconds()
        self._ranks = serve_store(self._address, 0, seconds) if meeting.rank == 0 else None
        port = self._ranks.port if self._ranks else None
        place = RendezvousStoreInfo.build(meeting.rank, store, self._address, port)
        return RendezvousInfo(meeting.store, meeting.rank, meeting.world_size, place)


def _c10d_store(hosts: Hosts, given: RendezvousParameters) -> TCPStore:
    """The first launcher on the endpoint's host serves it, unless `is_host` says which does."""
    seconds, is_host = given.get_as_int("read_timeout", 60), given.get_as_bool("is_host")
    if not seconds or seconds < 0:
        raise ValueError("The read timeout must be positive")
    is_endpoint = bool(local_addresses(hosts.address)) or hosts.address == socket.gethostname()
    if is_endpoint if is_host is None else is_host:
        try:
            return serve_store(hosts.address, hosts.port, seconds)
        except OSError as error:
            if is_host or error.errno != errno.EADDRINUSE:
                raise _cannot_listen(hosts, error) from None
    return join_store(hosts.address, hosts.port, seconds)


def _cannot_listen(hosts: Hosts, error: OSError) -> UsageError:
    remedy = (
        "Give all hosts another port" if hosts.max_nodes > 1 else "Leave out --master-port to get a free port"
    )
    return UsageError(f"Cannot listen on {hosts.endpoint}: {os.strerror(error.errno or 0)}. {remedy}.")


# --- What the launchers tell each other, so that all end a round at once and for one reason ---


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
            lambda: wait_until(lambda: self._store.add("told", 0) >= self._nodes, SETTLE), 2 * SETTLE
        )

    def exchange(self, own: list[Failure]) -> list[Failure]:
        """The failures of all hosts that answer in time, given this one's."""
        failures = own + self.lost
        keys = [f"failures/{node}" for node in range(self._nodes) if node != self._node]

        def collect() -> None:
            self._store.set(f"failures/{self._node}", json.dumps([asdict(each) for each in failures]))
            wait_until(lambda: self._store.check(keys), 3 * SETTLE)
            answers = [self._store.get(key) for key in keys if self._store.check([key])]
            failures.extend(Failure(**fields) for answer in answers for fields in json.loads(answer))
            self.all_answered = len(answers) == len(keys)
            # The store may live in this process, and must stay until the others have read it.
            self._store.add("informed", 1)
            wait_until(lambda: self._store.add("informed", 0) > len(answers), SETTLE)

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
        self._store.add(f"heartbeats/{self._node}", 1)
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
        heartbeats = self._store.add(f"heartbeats/{self._neighbour}", 0)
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
