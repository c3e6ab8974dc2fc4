"""Elastic's rendezvous handler for a job's hosts.

In each round the first host's launcher serves the store at MASTER_ADDR. It is new each time, since the old
one holds the addresses of dead ranks. Rank 0 would have torch serve it, on every interface.
"""

import errno
import json
import os
import socket
import uuid
from datetime import timedelta

from torch.distributed import DistStoreError, PrefixStore, Store, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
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
from shardwise.launch.hosts import Hosts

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
        run_id = hosts.run_id or ("none" if hosts.most > 1 else uuid.uuid4().hex)
        self._hosts, self._rounds = hosts, 0
        self._seconds = int(hosts.options.get("timeout", 600))
        super().__init__(hosts.address, hosts.port, hosts.node_rank, hosts.most, run_id, self._seconds)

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
        given = RendezvousParameters("c10d", hosts.endpoint, run_id, hosts.least, hosts.most)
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
            run_id, store, backend, hosts.least, hosts.most, address, timeout, **heartbeats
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
    remedy = "Give all hosts another port" if hosts.most > 1 else "Leave out --master-port to get a free port"
    return UsageError(f"Cannot listen on {hosts.endpoint}: {os.strerror(error.errno or 0)}. {remedy}.")
