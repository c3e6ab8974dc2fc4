"""Finds this rank's job, and opens the TCP store through which the job's ranks first connect."""

import contextlib
import datetime
import ipaddress
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from shardwise._torch.distributed import default_store
from shardwise._utils.wording import name_ranks
from shardwise.comm.addresses import (
    LOOPBACK,
    address_towards,
    host_identity,
    is_loopback,
    local_addresses,
    means_loopback,
)
from shardwise.comm.launchers import MPI_INSTALL, Launch, has_mpi, launched, load_mpi
from shardwise.errors import BackendUnavailable, RankLost, RankTimeout, UsageError

# --- Stores ---

_LONGEST_SLEEP = 0.05
_POLLS_A_SECOND = 10_000  # Of all ranks together, once they have waited a while.
_OPEN_FILES = 1 << 20


def serve_store(host: str, port: int, seconds: float) -> dist.TCPStore:
    """Starts the store that clients find at `host`. Port 0 is any free one. Raises OSError if it is taken.

    It listens only where its clients will look for it. Torch's own server listens on every interface,
    whichever host it is given, so the socket is made here.
    """
    raise_open_file_limit()
    listener = _listen(host, port)
    port = listener.getsockname()[1]
    # Multi-tenant: if the script starts torch.distributed on this port, torch shares the server.
    return _store(host, port, seconds, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def join_store(host: str, port: int, seconds: float) -> dist.TCPStore:
    return _store(host, port, seconds)


def meet(
    store: dist.Store,
    rank: int,
    size: int,
    value: object,
    decide: Callable[[list[Any]], Sequence[object]],
    pause: Callable[[], None],
) -> Any:
    """Waits for `size` ranks that have no transport yet. `store` has a prefix that is used only once.

    The last to arrive reads every rank's `value`, and `decide` makes of them a reply for each. The others
    poll one key, and call `pause` meanwhile. So with short replies, the store's traffic is linear in `size`.
    """
    store.set(f"value/{rank}", json.dumps(value))
    if store.add("arrived", 1) == size:
        replies = [json.dumps(reply) for reply in decide(posted_values(store, size))]
        store.multi_set([f"reply/{member}" for member in range(size)], replies)  # type: ignore[attr-defined]
    started = time.monotonic()
    while not store.check([f"reply/{rank}"]):
        pause()
        back_off(started, max(_LONGEST_SLEEP, size / _POLLS_A_SECOND))
    return json.loads(store.get(f"reply/{rank}"))


def posted_values(store: dist.Store, size: int) -> list[Any]:
    """What the ranks brought to `meet`."""
    return [json.loads(raw) for raw in store.multi_get([f"value/{member}" for member in range(size)])]


def name_absent(store: dist.Store, size: int) -> str:
    """The ranks that have not come to `meet`, or "". All ranks time out at once, so one looks for all."""
    key = f"absent/{store.add('arrived', 0)}"
    if store.add(f"{key}/askers", 1) == 1:
        absent = [member for member in range(size) if not store.check([f"value/{member}"])]
        store.set(key, name_ranks(absent) if absent else "")
    return store.get(key).decode()


def back_off(started: float, longest: float = _LONGEST_SLEEP) -> None:
    """Sleeps between two polls of another process, for a small part of the wait so far."""
    time.sleep(min(longest, 2e-4 + (time.monotonic() - started) / 10))


def raise_open_file_limit() -> None:
    """The usual soft limit is 1,024, and a store has a socket for each rank."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it reports.
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _store(host: str, port: int, seconds: float, **options: Any) -> dist.TCPStore:
    timeout, has_libuv = datetime.timedelta(seconds=seconds), sys.platform != "win32"
    return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False, use_libuv=has_libuv, **options)


def _listen(host: str, port: int) -> socket.socket:
    address = _address_for(host)
    both_families = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families or ":" in address else socket.AF_INET
    place = socket.getaddrinfo(address, port, family)[0][4] if address else ("", port)
    return socket.create_server(place, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both_families)


def _address_for(host: str) -> str:
    """The address of this host at which connections to `host` arrive, or "" if that cannot be told.

    Debian resolves a host's own name to 127.0.1.1, which says nothing of how other hosts resolve it. Nor
    does a name with several addresses here, or an address that a router forwards to this host.
    """
    found = local_addresses(host)
    if not means_loopback(host):
        found = [each for each in found if not is_loopback(each)]
    found = [each for each in found if ipaddress.ip_address(each).version == 4] or found
    return found[0] if len(found) == 1 or (found and means_loopback(host)) else ""


# --- The job ---

# The variables that are the same on all ranks of a job, and differ between jobs.
_JOB_NAMES = {"srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"), "mpirun": ("PMIX_NAMESPACE",)}
_PROBE_SECONDS = 1.0
_NOTE_BYTES = 512  # Holds any host name and port.
_EARLY_SECONDS = 10.0

PREPARING = "shardwise/preparing"
"""A counter that rises while a rank that has yet to join prepares its data."""
_served_early: dict[int, dist.TCPStore] = {}


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    store: dist.Store
    """Where the ranks leave each other their addresses."""
    shared: dict[str, Any] | None = None
    """If the ranks are threads, objects that they have in common."""
    store_in_rank_0: bool = False
    """Whether rank 0's process serves the store, for want of a launcher that does."""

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
        prefixed = dist.PrefixStore(attempt, store)
        return cls(launch.rank, launch.size, prefixed, store_in_rank_0=not _agent_hosts_store())

    @property
    def master(self) -> str:
        return place[0] if (place := self._store_address()) else socket.gethostname()

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """Raises RankLost if the store has gone with rank 0."""
        if not self.store_in_rank_0:
            yield
            return
        lost = RankLost(
            f"rank 0 died or left, and rank {self.rank} still needs the job's store, which rank 0 hosts, to "
            "join the job or make a communicator. Look at the output of rank 0. If it only reached its end "
            "early, make all communicators before that, end the script with a barrier of all ranks, or "
            "launch with `shardwise run`."
        )
        # Torch prints a C++ stack for each call that fails, so look before making one.
        if (place := self._store_address()) and _is_refused(place):
            raise lost
        try:
            yield
        except dist.DistNetworkError:
            raise lost from None

    def seconds_prepared(self) -> int:
        return _without_prefix(self.store).add(PREPARING, 0)

    def _store_address(self) -> tuple[str, int] | None:
        store = _without_prefix(self.store)
        return (store.host, store.port) if isinstance(store, dist.TCPStore) else None


def early_store() -> dist.Store | None:
    """The job's store, for a rank that has not joined. None if no rank can be waiting there.

    Ranks that meet through MPI wait for each other as it starts, with no timeout.
    """
    if dist.is_initialized() and dist.get_backend() != "mpi":
        return _without_prefix(default_store())
    host, port = (launch := launched()).meeting_point
    if launch.size == 1 or not (host and port):
        return None
    if launch.rank == 0 and not _agent_hosts_store():
        _served_early[port] = server = _serve(launch, host, port, _EARLY_SECONDS)
        _claim_rank(launch, server)
        return server
    host = LOOPBACK if launch.on_one_host and not _agent_hosts_store() else host
    return None if _is_refused((host, port)) else join_store(host, port, _EARLY_SECONDS)


def _without_prefix(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _is_refused(place: tuple[str, int]) -> bool:
    """Whether nothing listens there. A server that is only slow or out of reach does not count."""
    try:
        socket.create_connection(place, _PROBE_SECONDS, all_errors=True).close()
    except ExceptionGroup as failures:
        return all(isinstance(each, ConnectionRefusedError) for each in failures.exceptions)
    except OSError:  # The name did not resolve.
        pass
    return False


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
    if server := _served_early.get(port):
        server.set_timeout(datetime.timedelta(seconds=seconds))
        return server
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
