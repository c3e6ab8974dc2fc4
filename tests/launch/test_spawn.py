import ctypes
import os
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import shardwise as sw
from shardwise.launch.ranks import is_alive, kill_all, wait_until
from tests.training.models import NET
from tests.training.parity import Recipe, distance, train


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["threads", None])
def test_results_come_in_rank_order(backend):
    offset = torch.tensor(10)
    results = sw.spawn(lambda comm: (comm.rank + offset, os.getpid()), 3, backend)
    assert [int(value) for value, _ in results] == [10, 11, 12]
    assert len({pid for _, pid in results}) == (1 if backend == "threads" else 3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["threads", "shm", "mpi"])
def test_exception_reaches_the_caller_and_frees_the_others(backend):
    def task(comm):
        if comm.rank == 1:
            raise KeyError("no such sample")
        comm.barrier()

    children = set(psutil.Process().children(recursive=True))
    with pytest.raises(KeyError, match=r"(?s)no such sample.*raised on rank 1"):
        sw.spawn(task, 3, backend, timeout=100)
    assert set(psutil.Process().children(recursive=True)) <= children
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rank ")]


def crash_in_native_code():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        (crash_in_native_code, sw.RankLost, r"(?s)rank 1 was killed by SIGSEGV.*in crash_in_native_code"),
        (sys.exit, sw.RankLost, r"rank 1 called sys.exit\(None\)"),
        (threading.Lock, sw.RankFailed, "result cannot be pickled"),
    ],
    ids=["crash", "exit", "unpicklable"],
)
def test_a_rank_that_gives_no_result_is_explained(ending, error, words):
    with pytest.raises(error, match=words):
        sw.spawn(lambda comm: ending() if comm.rank else None, 2, "shm")


@pytest.mark.slow
def test_ranks_end_when_their_caller_is_killed():
    code = "import time, shardwise as sw; sw.spawn(lambda _: (print('up'), time.sleep(600)), 1, 'shm')"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as caller:
        try:
            assert caller.stdout.readline() == "up\n"
            ranks = psutil.Process(caller.pid).children()
        finally:
            caller.kill()
    try:
        assert wait_until(lambda: not any(map(is_alive, ranks)), 30)
    finally:
        kill_all(ranks)


@pytest.mark.slow
@pytest.mark.slow
def test_the_compiler_finds_the_globals_of_the_calling_script():
    script = """
import torch, shardwise as sw

factor = 2

def scaled(x):
    return factor * x

def job(comm):
    global factor
    layer = torch.nn.Identity()
    layer.forward = scaled
    compiled = torch.compile(torch.nn.Sequential(layer), backend="eager", fullgraph=True)
    first = compiled(torch.ones(())).item()
    factor = 3
    return first, compiled(torch.ones(())).item()

print(sw.spawn(job, 1, "shm"), factor)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "[(2.0, 3.0)] 2\n", done.stderr


def test_two_groups_of_threads_train_at_once():
    recipes = {2: Recipe(NET), 3: Recipe(NET, batch_size=4)}
    expected = {ranks: train(recipe)["weights"] for ranks, recipe in recipes.items()}
    state = torch.get_rng_state()

    def group(ranks):
        return sw.spawn(lambda comm: train(recipes[ranks], "zero3", comm.rank), ranks, "threads")

    with ThreadPoolExecutor() as pool:
        for ranks, traces in zip(recipes, pool.map(group, recipes), strict=True):
            assert all(distance(trace["weights"], expected[ranks]) < 1e-5 for trace in traces)
    assert torch.equal(torch.get_rng_state(), state)
    assert not dist.is_initialized()


def test_each_thread_has_its_own_generator():
    def draws(seed, between=lambda: None):
        torch.manual_seed(seed)
        return [(between(), torch.nn.functional.dropout(torch.randn(4)))[1] for _ in range(5)]

    actual = sw.spawn(lambda comm: draws(comm.rank, comm.barrier), 3, "threads")
    torch.testing.assert_close(actual, [draws(rank) for rank in range(3)], rtol=0, atol=0)


def test_mistakes():
    lock = threading.Lock()
    with pytest.raises(sw.UsageError, match="cannot send"):
        sw.spawn(lambda comm: lock, 2)
    with pytest.raises(sw.UsageError, match="number of ranks"):
        sw.spawn(print, 0)
    with pytest.raises(sw.UsageError, match="cannot join ranks that are threads"):
        sw.spawn(lambda comm: sw.connect("gloo"), 2, "threads")


def test_threads_that_end_in_any_order_leave_torch_in_no_dispatch_mode() -> None:
    def script(comm):
        comm.barrier()
        time.sleep(0.05 * comm.rank)

    sw.spawn(script, 2, "threads", timeout=30)
    assert not is_in_torch_dispatch_mode()
