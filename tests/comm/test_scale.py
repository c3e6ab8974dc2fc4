"""What a rank opens, sends and does must not grow with the job. Ranks are threads, on real sockets."""

import math
import os
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._utils.host import no_collection
from shardwise.comm import calls, world
from shardwise.comm.addresses import LOOPBACK
from shardwise.comm.job import Job
from shardwise.comm.status import Absent, StatusChannel
from shardwise.comm.transports import gloo
from shardwise.comm.transports.messages import DIRECT_RANKS
from shardwise.comm.transports.nccl import NcclTransport
from shardwise.comm.watchdog import Watchdog
from shardwise.engine.gather import all_gather_objects
from tests.comm.test_conformance import with_device_transport_on_gloo
from tests.comm.test_large_groups import bruck_peers, move_and_reduce

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Gloo connects lazily only on Linux")


class CountingStore(dist.Store):
    """Counts the bytes of keys and values. Polls depend on the clock, so it notes only their length."""

    def __init__(self):
        super().__init__()
        self._store, self.sizes, self.keys_in_a_poll = dist.HashStore(), [], set()

    def set(self, key, value):
        self.sizes.append(len(key) + len(value))
        self._store.set(key, value)

    def get(self, key):
        value = self._store.get(key)
        self.sizes.append(len(key) + len(value))
        return value

    def add(self, key, amount):
        self.sizes.append(len(key) + 8)
        return self._store.add(key, amount)

    def check(self, keys):
        self.keys_in_a_poll.add(len(keys))
        return self._store.check(keys)

    def wait(self, keys, *timeout):
        self._store.wait(keys, *timeout)


@pytest.fixture
def job(monkeypatch):
    """Runs `task(comm)` on made-up hosts of two ranks each. Gives each rank's result, or its error."""
    here = threading.local()
    monkeypatch.setattr(world, "host_identity", lambda: f"host {here.rank // 2:05}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(task, size, backend="gloo", store=None, timeout=120, ranks=None):
        store = store or dist.HashStore()

        def run_rank(rank):
            here.rank = rank
            try:
                with world.acting_as(Job(rank, size, store), timeout):
                    return task(sw.connect(backend, timeout=timeout))
            except sw.ShardwiseError as error:
                return error

        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(run_rank, ranks or range(size)))

    return run


@pytest.fixture
def questions(monkeypatch):
    """All that any rank asks on the status channel, each with its answer."""
    asked, ask_at = [], StatusChannel.ask_at

    def noting(self, endpoint, question):
        asked.append((question, answer := ask_at(self, endpoint, question)))
        return answer

    monkeypatch.setattr(StatusChannel, "ask_at", noting)
    return asked


# --- Connecting ---


def gather_and_broadcast(comm):
    ranks = range(comm.world_size)
    values = [{"text": f"{rank} " * 20_000 * (rank % 3)} for rank in ranks]
    assert all_gather_objects(comm, values[comm.rank], "batch", "backward()", comm.device) == values
    rows = [torch.full((rank % 3,), rank) for rank in ranks]
    joined = torch.zeros_like(torch.cat(rows))
    comm.all_gather(joined, rows[comm.rank], counts=list(map(len, rows)))
    assert torch.equal(joined, torch.cat(rows))
    comm.broadcast(large := torch.arange(1 << 19) * comm.rank, root=3)
    assert torch.equal(large, torch.arange(1 << 19) * 3)


def cost_of_a_rank(job, size, backend):
    """Its descriptors after barriers and exchanges, those that gathers add, and its bytes in the store."""
    store, before, quiet = CountingStore(), psutil.Process().num_fds(), threading.Barrier(size, timeout=120)

    def count():
        quiet.wait()
        time.sleep(0.5)  # For the watchdogs' last questions.
        descriptors = psutil.Process().num_fds() - before
        quiet.wait()
        return descriptors

    def task(comm):
        comm.barrier()
        assert comm.exchange(comm.rank) == list(range(size))
        assert comm.exchange(f"{comm.rank} " * 50 * comm.rank) == [f"{at} " * 50 * at for at in range(size)]
        first = count()
        gather_and_broadcast(comm)
        return first, count()

    first, last = map(min, zip(*job(task, size, backend, store), strict=True))
    assert store.keys_in_a_poll == {1}
    return first / size, (last - first) / size, sum(store.sizes) / size


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_sockets_grow_as_log_n_and_store_traffic_not_at_all(job, backend):
    costs = {size: cost_of_a_rank(job, size, backend) for size in (8, 16, 32)}
    for size, (descriptors, added, traffic) in costs.items():
        assert descriptors <= 2 * math.ceil(math.log2(size)) + 10, costs
        assert added <= math.log2(size), costs  # Every second rank leads a host, and relays for it.
        assert traffic <= 1.2 * costs[8][2], costs


def test_objects_small_gathers_and_broadcasts_connect_no_further_peers(job):
    def task(comm):
        before = set(comm._host._connections.ready)
        gather_and_broadcast(comm)
        return comm._host._connections.ready - before

    assert job(task, 6, timeout=30) == [set()] * 6


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "size"), [("gloo", DIRECT_RANKS + 3), ("shm", 2 * DIRECT_RANKS + 3)])
def test_a_large_group_connects_no_further_peers_for_any_collective_but_all_to_all(job, backend, size):
    def task(comm):
        comm.all_reduce(total := torch.tensor(comm.rank))
        assert total == sum(range(size))
        move_and_reduce(comm, [7000 * (rank % 3) for rank in range(size)], root=5)
        networks = [comm._host] if backend == "gloo" else [comm._host._everyone, comm._host._leaders]
        return [
            each._connections.ready - bruck_peers(each.rank, each.size) for each in filter(None, networks)
        ]

    for further in job(task, size, backend):
        assert further in ([set()], [set(), set()])


def test_ranks_that_never_voted_together_connect_at_their_first_message(job):
    def task(comm):
        opposite, arrived = (comm.rank + 3) % 6, torch.zeros(1)
        handle = comm.recv(arrived, opposite, async_op=True)
        comm.send(torch.tensor([comm.rank + 0.0]), opposite)
        handle.wait()
        return arrived.item()

    assert job(task, 6) == [3, 4, 5, 0, 1, 2]


def test_gloo_that_connects_all_pairs_as_it_starts_works_too(job, monkeypatch):
    monkeypatch.setattr(gloo, "_IS_LAZY", False)
    assert job(lambda comm: comm.exchange(comm.rank), 3) == [[0, 1, 2]] * 3


def test_closing_in_the_middle_of_a_connection_does_not_hold_up_the_peer(job):
    def task(comm):
        for _ in range(5):
            with comm.split(0) as inner:
                if comm.rank == 0:
                    inner.recv(torch.zeros(1), 3, async_op=True)  # It never comes.
                elif comm.rank in (3, 8):
                    time.sleep(0.02)
                    (inner.send if comm.rank == 3 else inner.recv)(torch.zeros(1), 11 - comm.rank)

    assert job(task, 12, timeout=30) == [None] * 12


def test_an_abandoned_connection_holds_up_no_other(job):
    """Each rank accepts an introduction whose sender has given up. Gloo makes some wait for it."""
    introductions, ready = {}, threading.Barrier(12, timeout=30)

    def task(comm):
        connections = comm._host._connections
        introductions[comm.rank] = connections._introduction
        ready.wait()
        connections._accept(introductions[(comm.rank + 5) % 12])
        comm.send(torch.ones(1), (comm.rank + 6) % 12)
        comm.recv(torch.zeros(1), (comm.rank + 6) % 12)
        comm.barrier()

    assert job(task, 12, timeout=10) == [None] * 12


def test_a_peer_that_does_not_answer_an_introduction_holds_up_no_other(job, monkeypatch):
    ask, asked, sent = StatusChannel.ask, threading.Event(), threading.Event()

    def unless_rank_3(self, rank, question):
        if rank == 3 and question.get("rank") == 0 and not sent.is_set():
            asked.set()
            assert sent.wait(5)
        return ask(self, rank, question)

    def task(comm):
        if comm.rank == 0:
            handle = comm.recv(torch.zeros(1), 3, async_op=True)
            assert asked.wait(5)
            comm.recv(torch.zeros(1), 5)
            sent.set()
            handle.wait()
        elif comm.rank in (3, 5):
            (sent if comm.rank == 3 else asked).wait(10)
            time.sleep(0.1)  # So that rank 0 is the one to ask.
            comm.send(torch.ones(1), 0)

    monkeypatch.setattr(StatusChannel, "ask", unless_rank_3)
    assert job(task, 12, timeout=10) == [None] * 12


@pytest.mark.slow
def test_a_rank_that_left_before_it_was_connected_is_named(job):
    def task(comm):
        if comm.rank == 0:
            time.sleep(1)
            comm.recv(torch.zeros(1), 3)

    error = job(task, 6)[0]
    assert isinstance(error, sw.RankLost)
    assert str(error).startswith("rank 3 died or left while rank 0 waited in recv(")


@pytest.mark.full
@pytest.mark.parametrize(
    ("number", "kind", "words"),
    [(signal.SIGKILL, "RankLost", "rank 3 died"), (signal.SIGSTOP, "RankTimeout", "rank 3 did not answer")],
)
def test_a_process_that_died_or_froze_before_it_was_connected_is_named(number, kind, words, tmp_path):
    def task(outer):
        comm = sw.connect(timeout=8 if outer.rank else 60)  # So a rank that waits for rank 0 times out first.
        outer.barrier()
        if comm.rank == 3:
            os.kill(os.getpid(), number)
        time.sleep(0.5)
        try:
            comm.recv(torch.zeros(1), 0 if comm.rank else 3)
        except sw.ShardwiseError as error:
            (tmp_path / str(comm.rank)).write_text(f"{type(error).__name__} {error}")
            raise

    with pytest.raises(sw.ShardwiseError):
        sw.spawn(task, 6, "gloo", timeout=100)
    assert (tmp_path / "0").read_text().startswith(kind)
    assert words in (tmp_path / "0").read_text()


def test_ranks_that_never_join_are_named_on_all_others(job):
    for error in job(None, 8, timeout=2, ranks=[0, 1, 2, 4, 5, 7]):
        assert isinstance(error, sw.RankTimeout)
        assert "for ranks 3 and 6 to join" in str(error)


def test_the_store_has_the_directory_for_a_rank_whose_parent_does_not_answer(job, monkeypatch):
    ask_at = StatusChannel.ask_at

    def unless_for_the_directory(self, endpoint, question):
        return Absent.SILENT if question.get("topic") == "directory" else ask_at(self, endpoint, question)

    monkeypatch.setattr(StatusChannel, "ask_at", unless_for_the_directory)
    assert job(lambda comm: comm.ranks_on_host, 3) == [2, 2, 1]


def test_joining_raises_the_soft_limit_on_open_files(job):
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (min(1000, hard), hard))
    try:
        assert job(lambda _: process.rlimit(psutil.RLIMIT_NOFILE)[0], 1) == [min(hard, 1 << 20)]
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))


# --- Finding faults ---


@pytest.fixture
def surveyors(monkeypatch):
    """How many times any rank contacts more than a few others: to ask, and to tell of a failure."""
    counts, survey = Counter(), StatusChannel.survey

    def counting(self, ranks, question):
        if len(ranks := list(ranks)) > 8:
            counts["tell" if "failure" in question else "ask"] += 1
        return survey(self, ranks, question)

    monkeypatch.setattr(StatusChannel, "survey", counting)
    return counts


@pytest.mark.slow
def test_one_rank_at_a_time_looks_for_a_deadlock_in_a_long_chain_of_waits(job, surveyors):
    size, seconds = 24, []

    def task(comm):
        started = time.monotonic()
        comm.recv(torch.zeros(1), comm.rank + 1) if comm.rank < size - 1 else time.sleep(3)
        if comm.rank:
            comm.send(torch.zeros(1), comm.rank - 1)
        seconds.append(time.monotonic() - started)

    assert job(task, size) == [None] * size
    assert 0 < surveyors["ask"] <= 2 * (4 * max(seconds) + 1)  # Each tick has one look, of two surveys.


@pytest.mark.slow
def test_a_deadlock_of_two_distant_ranks_is_found_after_the_first_ranks_have_left(job):
    def task(comm):
        rest = comm.split(0 if comm.rank > 1 else None)
        if rest:
            rest.recv(torch.zeros(1), 2) if rest.rank == 13 else rest.barrier()

    for error in job(task, 20)[2:]:
        assert isinstance(error, sw.CollectiveMismatch)
        assert "rank 15 called recv(" in str(error)
        assert "rank 4 called barrier()" in str(error)


@pytest.mark.slow
def test_a_timeout_of_all_ranks_is_explained_and_announced_by_few(job, surveyors):
    done = threading.Barrier(24, timeout=60)

    def task(outer):
        comm = sw.connect("gloo", timeout=5)
        outer.barrier()
        try:
            if comm.rank != 7:
                comm.barrier()
        finally:
            done.wait()

    errors = job(task, 24)
    del errors[7]
    assert all(isinstance(error, sw.RankTimeout) for error in errors), errors
    assert all("rank 7 did not arrive" in str(error) for error in errors)
    assert surveyors["tell"] <= 2
    assert surveyors["ask"] <= 2


# --- Launching on a GPU ---


class Idle:
    """A c10d backend that does nothing."""

    def __getattr__(self, name):
        return lambda *_: SimpleNamespace(wait=lambda: None)


class Watched(tuple):
    """Counts or ranks that note each time that they are gone through."""

    reads = 0

    def __iter__(self):
        Watched.reads += 1
        return super().__iter__()


def work_of_a_launch(size, method, uneven):
    """The lines of Python that run in it, the calls that they make, and the passes over ranks or counts."""
    watchdog = Watchdog(0, size, LOOPBACK)
    watchdog.close()
    pretended = SimpleNamespace(rank=0, watchdog=watchdog, store=dist.HashStore(), name_group=lambda _: "all")
    group = world.CommGroup(pretended, range(size), 60)
    group.ranks = Watched(group.ranks)
    transport = NcclTransport(group, Idle(), torch.device("cpu"))
    transport._connected.add(group.name)
    counts = Watched(3 if rank < size // 2 or not uneven else 2 for rank in range(size))
    whole, piece = torch.zeros(sum(counts)), torch.zeros(3)
    arguments, output, input = {
        "all_reduce": (["sum"], whole, whole),
        "all_gather": ([counts], whole, piece),
        "reduce_scatter": ([counts, "sum"], piece, whole),
    }[method]
    call = calls.CallSpec(f"{method}({counts})", 0, method, tuple(arguments), None, 0)
    for _ in range(2):
        transport.launch(call, output, input)
    events, Watched.reads = Counter(), 0

    def trace(frame, event, _):
        events[event] += 1
        return trace

    sys.settrace(trace)
    try:
        transport.launch(call, output, input)
    finally:
        sys.settrace(None)
    return events, Watched.reads


@pytest.mark.parametrize(
    ("method", "uneven"),
    [("all_reduce", False), *((name, u) for name in ("all_gather", "reduce_scatter") for u in (False, True))],
)
def test_the_work_of_a_launch_does_not_depend_on_the_ranks(method, uneven):
    with no_collection():
        few, many = work_of_a_launch(8, method, uneven), work_of_a_launch(16_384, method, uneven)
    assert many == few
    assert many[1] == 0


@pytest.mark.slow
def test_call_logs_that_agree_are_compared_in_a_few_bytes_and_only_after_new_calls(job, questions):
    def audits():
        return [answer for question, answer in questions if question.get("topic", "").endswith("/calls")]

    def task(comm):
        with with_device_transport_on_gloo(comm) as inner:
            for _ in range(300):
                inner.all_reduce(torch.ones(1))
            time.sleep(2)
            before = len(audits())
            time.sleep(1)
            return len(audits()) - before

    assert job(task, 2) == [0, 0]
    assert 0 < max(len(str(answer)) for answer in audits()) < 50
