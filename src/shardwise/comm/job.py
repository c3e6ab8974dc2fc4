"""A rank, its job, and the store at which the job's ranks first meet."""

import json
import os
import socket
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from shardwise._torch.distributed import default_store
from shardwise.comm.addresses import LOOPBACK, address_towards, host_identity
from shardwise.comm.launchers import Launch, launched
from shardwise.comm.mpi_runtime import MPI_INSTALL, has_mpi, load_mpi
from shardwise.comm.stores import join_store, serve_store
from shardwise.errors import BackendUnavailable, RankTimeout, UsageError

# The variables that are the same on all ranks of a job, and differ between jobs.
_JOB_NAMES = {"srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"), "mpirun": ("PMIX_NAMESPACE",)}
_NOTE_BYTES = 512  # Holds any host name and port.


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
            if not _agent_hosts_store():
                _claim_rank(launch, store)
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


def _agent_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _open_store(launch: Launch, seconds: float) -> dist.TCPStore:
    host, port = launch.meeting_point
    if host and _agent_hosts_store():
        return join_store(host, port, seconds)
    if host and port:
        if launch.rank == 0:
            return _serve(launch, host, port, seconds)
        return join_store(LOOPBACK if launch.on_one_host else host, port, seconds)

    remedy = "Set MASTER_ADDR and MASTER_PORT to a free port on rank 0's host"
    if launch.launcher == "torchrun":
        raise UsageError(f"RANK is set, but the ranks have no meeting point. {remedy}.")
    if not has_mpi():
        raise BackendUnavailable(f"Ranks meet through mpi4py, which is missing. {remedy}, or {MPI_INSTALL}")
    # Not mpi4py's lower-case `bcast`, which unpickles what it receives.
    world, note = load_mpi().COMM_WORLD, bytearray(_NOTE_BYTES)
    if world.size != launch.size:
        raise BackendUnavailable(
            f"{launch.launcher} started {launch.size} ranks, but mpi4py's MPI sees {world.size}, so it is "
            f"another MPI than the launcher's. {remedy}, or install an mpi4py for the launcher's MPI."
        )
    if launch.rank > 0:
        world.Bcast(note)
        host, port = json.loads(note)
        return join_store(host, port, seconds)
    name = socket.gethostname()
    host = host or (address_towards(name) if "GLOO_SOCKET_IFNAME" in os.environ else name)
    server = _serve(launch, host, port, seconds)
    world.Bcast(bytearray(json.dumps([server.host, server.port]).encode().ljust(_NOTE_BYTES)))
    return server


def _serve(launch: Launch, host: str, port: int, seconds: float) -> dist.TCPStore:
    try:
        return serve_store(LOOPBACK if launch.on_one_host else host, port, seconds)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port} ({error}). Choose another MASTER_PORT.") from None


def _claim_rank(launch: Launch, store: dist.TCPStore) -> None:
    """Of two jobs that were given one port, the second's ranks reach the first's store. They stop here."""
    job = json.dumps([launch.size, *map(os.environ.get, _JOB_NAMES.get(launch.launcher, ()))])
    process = f"{host_identity()}/{os.getpid()}"
    if launch.rank == 0:
        store.set("shardwise/job", job)
    if (
        store.get("shardwise/job").decode() != job
        or store.compare_set(f"shardwise/rank/{launch.rank}", "", process).decode() != process
    ):
        raise UsageError(
            f"Another job meets at {store.host}:{store.port}, or another process is rank {launch.rank} of "
            "this one. Give each job its own MASTER_PORT, and each process its own rank of one world size."
        )
