"""What one rank knows of the whole job. All of the rank's communicators share it."""

import atexit
import contextlib
import hashlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from shardwise._utils.wording import name_ranks
from shardwise.comm.addresses import LOOPBACK, address_towards, host_identity, is_loopback
from shardwise.comm.gpus import Assignment
from shardwise.comm.job import Job
from shardwise.comm.launchers import joining, launched
from shardwise.comm.mpi_runtime import abort_at_exit
from shardwise.comm.store_exchange import post_and_collect
from shardwise.comm.watchdog import Watchdog
from shardwise.errors import RankTimeout, ShardwiseError


class World:
    def __init__(self, job: Job, timeout: float) -> None:
        self.job = job
        self.rank, self.size = job.rank, job.size
        self.store = dist.PrefixStore("shardwise", job.store)
        self.closers: list[Callable[[bool], None]] = []
        """For each open communicator, its `close`, which takes whether to finish pending work."""
        self.gpus: Assignment | None = None
        """Made when a backend first needs it."""
        self._timeout = timeout
        self._groups: Counter[tuple[int, ...]] = Counter()
        self._process = os.getpid()

        self.hosts: list[str] = self._exchange_via_store("host", host_identity())
        self.address = self._find_address()
        self.watchdog = Watchdog(self.rank, self.size, self.address)
        self.watchdog.channel.endpoints = self._exchange_via_store("card", self.watchdog.channel.endpoint)

    @property
    def local_size(self) -> int:
        return self.hosts.count(self.hosts[self.rank])

    def name_group(self, ranks: tuple[int, ...]) -> str:
        """A new name on which the members agree without talking: they make their groups in one order."""
        self._groups[ranks] += 1
        return f"{hashlib.blake2b(repr(ranks).encode(), digest_size=6).hexdigest()}.{self._groups[ranks]}"

    def leave(self, *, finish: bool) -> None:
        if os.getpid() != self._process:
            return
        with contextlib.ExitStack() as stack:
            stack.callback(self.watchdog.close)
            for close in list(self.closers):
                stack.callback(close, finish)
        if self.job.hosts_store and finish and self.watchdog.failure is None:
            self.watchdog.wait_for_peers_to_exit(
                self._timeout
            )  # The others may still make groups of their own.
        if isinstance(self.watchdog.failure, RankTimeout) and self.job.shared is None:
            abort_at_exit()

    def _exchange_via_store(self, topic: str, value: object) -> list[Any]:
        deadline = time.monotonic() + self._timeout

        def pause(missing: Callable[[], list[int]]) -> None:
            if time.monotonic() > deadline and (late := missing()):
                raise RankTimeout(
                    f"rank {self.rank} waited {self._timeout:g} s for {name_ranks(late)} to join the job. "
                    "Every rank must call sw.connect or sw.distribute. If start-up is slow, raise timeout=."
                )

        return post_and_collect(self.store, topic, self.rank, range(self.size), value, pause)

    def _find_address(self) -> str:
        if self.local_size == self.size:
            return LOOPBACK
        address = address_towards(self.job.master)
        # On its own host, the master's name often resolves to loopback. There, aim at another host.
        outside = [other for other in self._exchange_via_store("address", address) if not is_loopback(other)]
        return address_towards(outside[0]) if outside and is_loopback(address) else address


class _Current(threading.local):
    world: World | None = None


_of_thread = _Current()
_of_process: World | None = None


def current_world(timeout: float, job: Job | None = None) -> World:
    """The calling rank's world, joined at first use. `job` says where torch.distributed has put the rank."""
    global _of_process
    if _of_thread.world is not None:
        return _of_thread.world
    if _of_process is None or (job and (job.rank, job.size) != (_of_process.rank, _of_process.size)):
        with joining(
            job.size if job else dist.get_world_size() if dist.is_initialized() else launched().size
        ):
            _of_process = World(job or Job.discover(timeout), timeout)
        atexit.register(_leave_at_exit, _of_process)
    return _of_process


def has_joined() -> bool:
    return (_of_thread.world or _of_process) is not None


def _leave_at_exit(world: World) -> None:
    try:
        world.leave(finish=not hasattr(sys, "last_value"))
    except ShardwiseError as error:
        # Python would print it, and still report success.
        sys.stdout.flush()
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)


@contextlib.contextmanager
def acting_as(job: Job, timeout: float) -> Iterator[World]:
    """Makes the calling thread a rank of `job`."""
    world = _of_thread.world = World(job, timeout)
    try:
        yield world
    except BaseException:
        world.leave(finish=False)
        raise
    else:
        world.leave(finish=True)
    finally:
        _of_thread.world = None
