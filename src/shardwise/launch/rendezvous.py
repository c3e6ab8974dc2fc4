"""Elastic's rendezvous handler for a job's hosts."""

import os
import uuid
from typing import Any

from torch.distributed import PrefixStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from shardwise.comm.job import loopback_store
from shardwise.errors import UsageError
from shardwise.launch.hosts import Hosts, is_local

_LAST_CALL = 5  # Seconds that a job with room to spare waits for more hosts. One that is late joins then.


def rendezvous_handler(hosts: Hosts, regroups: bool) -> RendezvousHandler:
    """Each round's ranks meet at a new store, since the old one holds the addresses of the dead."""
    try:
        if hosts.most == 1:
            return _Loopback(hosts.address, hosts.port, 0, 1, hosts.run_id or uuid.uuid4().hex, timeout=60)
        run_id = hosts.run_id or "none"
        if hosts.backend == "static":
            timeout = int(hosts.options.get("timeout", 600))
            return _Numbered(hosts.address, hosts.port, hosts.node_rank, hosts.most, run_id, timeout)
        if regroups:
            # Torch then has rank 0 open a store in each round. The one that it shares otherwise is set up
            # in the first round only, and a host that joins later waits in vain for its address.
            os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        sizes = hosts.least, hosts.most
        return get_rendezvous_handler(
            RendezvousParameters(
                hosts.backend, hosts.endpoint, run_id, *sizes, hosts.own_address(), **_options(hosts)
            )
        )
    except (ValueError, ImportError) as error:
        raise UsageError(
            f"Cannot set up the rendezvous: {error} Check --rdzv-backend and --rdzv-conf."
        ) from None


def _options(hosts: Hosts) -> dict[str, Any]:
    options: dict[str, Any] = {"last_call_timeout": _LAST_CALL, **hosts.options}
    if "timeout" in options:  # Each backend has its own name for the wait.
        options.setdefault("join_timeout", options["timeout"])
        options.setdefault("read_timeout", options["timeout"])
    # Torch knows a host only by the address that its name resolves to, and so nobody would
    # serve an endpoint on a second network.
    if hosts.backend == "c10d" and hosts.own_address() and is_local(hosts.address, hosts.port):
        options.setdefault("is_host", "true")
    return options


class _Numbered(StaticTCPRendezvous):
    """Hosts that the user has numbered. In the first round, the ranks use the launchers' store."""

    _rounds = 0

    @property
    def use_agent_store(self) -> bool:
        return self._rounds == 1

    def next_rendezvous(self) -> RendezvousInfo:
        self._rounds += 1
        meeting = super().next_rendezvous()
        if self.use_agent_store:
            return meeting
        store = PrefixStore(f"round {self._rounds}", meeting.store)
        place = RendezvousStoreInfo.build(self.rank, store, self.master_addr)
        return RendezvousInfo(store, self.rank, self.world_size, place)


class _Loopback(StaticTCPRendezvous):
    """One host, on which nothing need listen to the network."""

    def next_rendezvous(self) -> RendezvousInfo:
        try:
            store = loopback_store(self.timeout.total_seconds(), self.master_port)
        except OSError as error:
            raise UsageError(
                f"Cannot listen on {self.master_addr}:{self.master_port}: {os.strerror(error.errno or 0)}. "
                "Leave out --master-port to get a free port."
            ) from None
        self.master_port = 0  # A later round takes any.
        place = RendezvousStoreInfo(store.host, store.port)
        return RendezvousInfo(PrefixStore(self.run_id, store), 0, 1, place)
