"""What one rank knows of the job: all its ranks (`World`), and those of one communicator (`CommGroup`)."""

import atexit
import contextlib
import ctypes
import hashlib
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwise._utils.wording import name_ranks, user_line
from shardwise.comm.addresses import LOOPBACK, address_towards, host_identity, is_loopback
from shardwise.comm.job import Job, back_off, meet, name_absent, posted_values, raise_open_file_limit
from shardwise.comm.launchers import abort_at_exit, joining, launched
from shardwise.comm.status import Absent
from shardwise.comm.watchdog import SequencedCall, Watchdog, active
from shardwise.errors import RankLost, RankTimeout, ShardwiseError, UsageError

# --- The world, which all of a rank's communicators share ---

_CHILDREN = 8  # Of a rank, in the tree down which the directory is passed.


class World:
    def __init__(self, job: Job, timeout: float) -> None:
        self.job = job
        self.rank, self.size = job.rank, job.size
        self.store = dist.PrefixStore("shardwise", job.store)
        self.closers: list[Callable[[bool], None]] = []
        """For each open communicator, its `close`, which takes whether to finish pending work."""
        self.gpus: OwnGpu | None = None
        """Made when a backend first needs it."""
        self.before_combining: Callable[[Any, Any], None] | None = None
        """Is given the communicator and the tensor of each `all_gather`, and each reduction that sums."""
        self.after_exchange: Callable[[Any, Any, bool], None] | None = None
        """Is given the communicator, the value of each unlabelled `exchange`, and whether all are equal."""
        self._timeout = timeout
        self._groups: Counter[tuple[int, ...]] = Counter()
        self._process = os.getpid()

        raise_open_file_limit()
        with job.using_store():
            self.address = self._find_address()
            self.watchdog = Watchdog(self.rank, self.size, self.address)
            directory = self._fetch_directory([host_identity(), self.watchdog.channel.endpoint])
        self.hosts: list[str] = [host for host, _ in directory]
        self.watchdog.channel.endpoints = [endpoint for _, endpoint in directory]
        self.local_size = self.hosts.count(self.hosts[self.rank])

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
        if self.job.store_in_rank_0 and self.rank == 0 and finish and self.watchdog.failure is None:
            # The others may still make groups of their own.
            self.watchdog.wait_for_peers_to_exit(self._timeout)
        if isinstance(self.watchdog.failure, RankTimeout) and self.job.shared is None:
            abort_at_exit()

    def _meet(self, topic: str, value: object, decide: Callable[[list[Any]], Sequence[object]]) -> Any:
        store, started = dist.PrefixStore(topic, self.store), time.monotonic()
        prepared = 0

        def pause() -> None:
            nonlocal started, prepared
            if (waited := time.monotonic() - started) < self._timeout:
                return
            if prepared < (prepared := self.job.seconds_prepared()):
                started = time.monotonic()
                return
            if absent := name_absent(store, self.size):
                raise RankTimeout(
                    f"rank {self.rank} waited {self._timeout:g} s for {absent} to join the job. "
                    "Every rank must call sw.connect or sw.distribute. If start-up is slow, raise timeout=."
                )
            if waited > 2 * self._timeout:
                raise RankLost("The last rank to join the job died or froze as it did. Look at its output.")

        return meet(store, self.rank, self.size, value, decide, pause)

    def _find_address(self) -> str:
        if self._meet("host", host_identity(), lambda hosts: [len(set(hosts)) == 1] * self.size):
            return LOOPBACK
        address = address_towards(self.job.master)
        # On its own host, the master's name often resolves to loopback. There, aim at another host.
        outside = self._meet(
            "address",
            address,
            lambda found: [next((a for a in found if not is_loopback(a)), None)] * self.size,
        )
        return address_towards(outside) if outside and is_loopback(address) else address

    def _fetch_directory(self, own: list[Any]) -> list[Any]:
        """Every rank's host and endpoint. It passes down a tree, so that the store need not send N copies."""

        def parents(entries: list[Any]) -> list[object]:
            return [None, *(entries[(rank - 1) // _CHILDREN][1] for rank in range(1, self.size))]

        parent, started, entries = self._meet("directory", own, parents), time.monotonic(), None
        while parent and not entries and time.monotonic() - started < self._timeout:
            if isinstance(answer := self.watchdog.channel.ask_at(parent, {"topic": "directory"}), Absent):
                break
            if not (entries := answer.get("entries")):
                back_off(started)
        directory = entries or posted_values(dist.PrefixStore("directory", self.store), self.size)
        self.watchdog.handlers["directory"] = lambda _: {"entries": directory}
        return directory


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


# --- The ranks of one communicator, and how a transport waits for them ---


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

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """Tells all ranks if the store is lost, so that none blames this one for leaving."""
        try:
            with self.world.job.using_store():
                yield
        except RankLost as error:
            self.watchdog.fail(error)
            self.watchdog.check()
            raise

    def meet(self, topic: str, value: object, decide: Callable[[list[Any]], Sequence[object]]) -> Any:
        """This rank's part of `decide(every member's value)`: for setting up, before there is a transport."""
        with self.watchdog.waiting(active.sequenced, self.ranks), self.using_store():
            store = dist.PrefixStore(topic, self.store)
            return meet(store, self.rank, self.size, value, decide, self.watchdog.check)

    def exchange_via_store(self, topic: str, value: object) -> list[Any]:
        """Every member's `value`. The store sends N copies of them all, so this is for one host's ranks."""
        return list(self.meet(topic, value, lambda values: [values] * self.size))


# --- A GPU for each rank, from what all of them see ---


class GpuView(NamedTuple):
    """What one rank knows. A scheduler or a container may show it only some of its host's GPUs."""

    gpus: Sequence[str]
    """Their UUIDs, by CUDA's index."""
    local_rank: int | None = None
    """The launcher's."""
    has_nccl: bool = True
    host_id: str = ""
    """`NCCL_HOSTID`. NCCL takes ranks that differ in it for ranks of different hosts, and lets them share."""


class GpuAssignment(NamedTuple):
    indices: list[int] | None
    """Each rank's CUDA device, or None if NCCL cannot serve these ranks."""
    obstacle: str = ""
    """Why not, and what to do about it. Empty if no rank sees a GPU."""


class OwnGpu(NamedTuple):
    """One rank's part of a `GpuAssignment`."""

    device: int | None
    obstacle: str


def assign_gpus(group: CommGroup) -> OwnGpu:
    """Made once for the job, by a group of all its ranks, so that a rank keeps its GPU in every subgroup."""

    def decide(views: list[Any]) -> list[OwnGpu]:
        indices, obstacle = choose_gpus([GpuView(*view) for view in views])
        return [OwnGpu(indices[rank] if indices else None, obstacle) for rank in range(len(views))]

    world = group.world
    if world.gpus is None:
        assert group.ranks == tuple(range(world.size))
        world.gpus = OwnGpu(*group.meet("gpus", _own_view(), decide))
    return world.gpus


def _own_view() -> GpuView:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    local_rank = launched().local_rank if gpus else None
    return GpuView(gpus, local_rank, dist.is_nccl_available(), os.environ.get("NCCL_HOSTID", ""))


def choose_gpus(views: Sequence[GpuView]) -> GpuAssignment:
    """Goes by the launcher's local ranks, as a script's own `cuda:{LOCAL_RANK}` does.

    Where those are missing or clash, as with two launchers on a host, ranks that see the same GPUs take
    them in order. Hosts play no part: a container for each rank would make each a host.
    """
    if not any(view.gpus for view in views):
        return GpuAssignment(None)
    if blind := [rank for rank, view in enumerate(views) if not view.gpus]:
        return GpuAssignment(
            None, f"No GPU is visible to {name_ranks(blind)}. Check CUDA_VISIBLE_DEVICES and the driver there"
        )
    if not all(view.has_nccl for view in views):
        return GpuAssignment(None, "This build of torch has no NCCL. Install one that has")

    seen: Counter[tuple[str, ...]] = Counter()
    in_order = []
    for view in views:
        in_order.append(seen[tuple(view.gpus)])
        seen[tuple(view.gpus)] += 1
    local_ranks = [view.local_rank for view in views if view.local_rank is not None]
    for places in (local_ranks, in_order) if len(local_ranks) == len(views) else (in_order,):
        indices = [place % len(view.gpus) for place, view in zip(places, views, strict=True)]
        users = defaultdict(list)
        for rank, view in enumerate(views):
            users[view.host_id, view.gpus[indices[rank]]].append(rank)
        if len(users) == len(views):
            return GpuAssignment(indices)
    sharing = max(users.values(), key=len)
    total = len({gpu for view in views for gpu in view.gpus})
    return GpuAssignment(
        None,
        f"NCCL needs a GPU for each rank, but {name_ranks(sharing)} would share one: the {len(views)} ranks "
        f"see {total} in all. Start no more ranks on a host than it has GPUs, and check CUDA_VISIBLE_DEVICES",
    )
