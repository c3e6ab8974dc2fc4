"""A rank, its job, and the store at which the job's ranks first meet."""

import datetime
import os
import socket
import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from shardwise._torch.distributed import default_store
from shardwise.comm.addresses import LOOPBACK, address_towards
from shardwise.comm.launchers import Launch, launched
from shardwise.comm.mpi_runtime import MPI_INSTALL, has_mpi, load_mpi
from shardwise.errors import BackendUnavailable, RankTimeout, UsageError


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    store: dist.Store
    """Where the ranks leave each other their addresses."""
    shared: dict[str, Any] | None = None
    """If the ranks are threads, objects that they have in common."""
    hosts_store: bool = False

    @classmethod
    def discover(cls, timeout: float) -> "Job":
        if dist.is_initialized() and dist.get_backend() != "mpi":
            return cls(dist.get_rank(), dist.get_world_size(), default_store())
        launch = launched()
        if launch.size == 1:
            return cls(0, 1, dist.HashStore())
        try:
            store = _open_store(launch, timeout)
        except dist.DistError as error:
            raise RankTimeout(
                f"rank {launch.rank} cannot open the job's meeting point, which rank 0 hosts: {error}. "
                "Check that rank 0 is running, and that MASTER_ADDR and MASTER_PORT name a free port there."
            ) from None
        # An agent's store outlives a restart. Any other is new, and hosts that joined later count fewer.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if _agent_hosts_store() else "0"
        return cls(
            launch.rank,
            launch.size,
            dist.PrefixStore(attempt, store),
            hosts_store=launch.rank == 0 and not _agent_hosts_store(),
        )

    @property
    def master(self) -> str:
        store = self.store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return str(store.host) if isinstance(store, dist.TCPStore) else socket.gethostname()


def loopback_store(seconds: float, port: int = 0) -> dist.TCPStore:
    """A store's server that listens on loopback alone. Left to itself, it listens on every interface."""
    listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return _tcp_store(LOOPBACK, port, seconds, is_master=True, master_listen_fd=listener.detach())


def _tcp_store(host: str, port: int, seconds: float, **options: Any) -> dist.TCPStore:
    timeout, has_libuv = datetime.timedelta(seconds=seconds), sys.platform != "win32"
    return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False, use_libuv=has_libuv, **options)


def _agent_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _open_store(launch: Launch, seconds: float) -> dist.Store:
    host, port = launch.meeting_point
    if host and _agent_hosts_store():
        return _tcp_store(host, port, seconds)
    if host and port:
        if launch.rank == 0:
            return _serve(launch, host, port, seconds)
        return _tcp_store(LOOPBACK if launch.on_one_host else host, port, seconds)

    remedy = "Set MASTER_ADDR and MASTER_PORT to a free port on rank 0's host"
    if launch.launcher == "torchrun":
        raise UsageError(f"RANK is set, but the ranks have no meeting point. {remedy}.")
    if not has_mpi():
        raise BackendUnavailable(f"Ranks meet through mpi4py, which is missing. {remedy}, or {MPI_INSTALL}")
    world = load_mpi().COMM_WORLD
    if world.size != launch.size:
        raise BackendUnavailable(
            f"{launch.launcher} started {launch.size} ranks, but mpi4py's MPI sees {world.size}, so it is "
            f"another MPI than the launcher's. {remedy}, or install an mpi4py for the launcher's MPI."
        )
    if launch.rank > 0:
        host, port = world.bcast(None)
        return _tcp_store(host, port, seconds)
    name = socket.gethostname()
    host = host or (address_towards(name) if "GLOO_SOCKET_IFNAME" in os.environ else name)
    server = _serve(launch, host, port, seconds)
    world.bcast((server.host, server.port))
    return server


def _serve(launch: Launch, host: str, port: int, seconds: float) -> dist.TCPStore:
    if not launch.on_one_host:
        return _tcp_store(host, port, seconds, is_master=True, multi_tenant=True)
    try:
        return loopback_store(seconds, port)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port} ({error}). Choose another MASTER_PORT.") from None
