"""Calls a function on several ranks, as threads or as processes, and collects what it returns."""

import contextlib
import functools
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from shardwise._torch.threads import isolated
from shardwise._utils.arguments import check_callable
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.addresses import LOOPBACK
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import check_request, connect
from shardwise.comm.job import Job, serve_store
from shardwise.comm.world import acting_as
from shardwise.errors import RankLost, UsageError
from shardwise.launch import saves
from shardwise.launch.failures import killed_by
from shardwise.launch.job import loopback_environment, rank_environment
from shardwise.launch.mpirun import start_mpirun
from shardwise.launch.spawned import Outcome, attempt, dumps
from shardwise.launch.supervisor import GRACE

T = TypeVar("T")

_GRACE_SECONDS = 5.0
"""After one rank fails, how long the others have to notice and end by themselves."""
_MORE_TIME = "To wait for it however long it takes, use the run in a `with` block."


def spawn(
    fn: Callable[[Communicator], T],
    ranks: int,
    backend: str | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[T]:
    """Calls `fn(comm)` on each of `ranks` ranks, and returns the results in rank order.

    With `backend="threads"` the ranks are threads of this process. Otherwise they are new processes, and
    `fn` and its results are pickled; closures and functions from a notebook will do. If a rank raises,
    the others are freed and its exception is raised here.
    """
    if not isinstance(ranks, int) or ranks < 1:
        raise UsageError(f"spawn needs a number of ranks, one or more, not {ranks!r}.")
    check_callable("spawn", fn, "comm")
    check_request(backend, timeout)
    outcomes = (
        _in_threads(fn, ranks, timeout)
        if backend == "threads"
        else _in_processes(fn, ranks, backend, timeout)
    )
    if failures := [outcome for outcome in outcomes if outcome.error]:
        # A rank that lost another only saw a consequence. The earliest of the others is the cause.
        first = min(failures, key=lambda outcome: (outcome.is_consequence, outcome.when))
        assert first.error is not None
        raise first.error
    return [outcome.result for outcome in outcomes]


def _in_threads(fn: Callable[[Communicator], Any], ranks: int, timeout: float) -> list[Outcome]:
    store, random_state = dist.HashStore(), torch.get_rng_state()
    shared: dict[str, Any] = {}
    outcomes: dict[int, Outcome] = {}

    def be(rank: int) -> None:
        def task() -> Any:
            with isolated(random_state), acting_as(Job(rank, ranks, store, shared), timeout):
                return fn(connect("threads", timeout=timeout))

        outcomes[rank] = attempt(rank, task)

    threads = [
        threading.Thread(target=be, args=(rank,), name=f"rank {rank}", daemon=True) for rank in range(ranks)
    ]
    for thread in threads:
        thread.start()
    _watch(
        lambda: any(thread.is_alive() for thread in threads),
        lambda: any(o.error for o in list(outcomes.values())),
    )
    return [outcome for _, outcome in sorted(outcomes.items())]


def _in_processes(
    fn: Callable[[Communicator], Any], ranks: int, backend: str | None, timeout: float
) -> list[Outcome]:
    try:
        task = dumps((fn, backend, timeout))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"spawn cannot send {fn!r} to another process: {error}. Make such objects inside the function, "
            "or use backend='threads'."
        ) from None
    with tempfile.TemporaryDirectory(prefix="shardwise-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "task").write_bytes(pickle.dumps((sys.path, task)))
        argv = [sys.executable, "-m", "shardwise.launch.spawned", name, str(os.getpid())]
        settings = loopback_environment() | rank_environment(ranks) | {"SHARDWISE_BACKEND": backend or ""}
        starts: list[Callable[..., subprocess.Popen[Any]]]
        if backend == "mpi":
            outer = {key: value for key, value in os.environ.items() if key not in ("RANK", "WORLD_SIZE")}
            starts = [functools.partial(start_mpirun, ranks, argv, settings, env=outer)]
        else:
            store = serve_store(LOOPBACK, 0, timeout)
            places = (os.environ | settings | _place(rank, ranks, store.port) for rank in range(ranks))
            starts = [functools.partial(subprocess.Popen, argv, env=place) for place in places]
        processes = []
        stack.callback(saves.report_unfinished, folder, _MORE_TIME)
        stack.callback(_end_ranks, folder)
        for start in starts:
            processes.append(start(stdin=subprocess.DEVNULL))
            stack.callback(_end, processes[-1])
        stack.callback(saves.wait, folder, GRACE)

        def has_failed(rank: int) -> bool:
            status = processes[rank].returncode
            return status is not None and (status != 0 or not (folder / str(rank)).exists())

        _watch(
            lambda: None in [process.poll() for process in processes],
            lambda: any(map(has_failed, range(len(processes)))),
        )
        statuses = [process.poll() for process in processes] * (ranks // len(processes))
        stack.close()
        return [_read_outcome(folder, rank, status, backend) for rank, status in enumerate(statuses)]


def _place(rank: int, ranks: int, port: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _watch(running: Callable[[], bool], failed: Callable[[], bool]) -> None:
    deadline = None
    while running() and (deadline is None or time.monotonic() < deadline):
        if deadline is None and failed():
            deadline = time.monotonic() + _GRACE_SECONDS
        time.sleep(0.005)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        _kill(family)
        process.wait()


def _end_ranks(folder: Path) -> None:
    """mpirun may exit before its ranks have."""
    for path in folder.glob("*.process"):
        with contextlib.suppress(psutil.NoSuchProcess):
            rank = psutil.Process(int(path.stem))
            if repr(rank.create_time()) == path.read_text():
                _kill([rank])


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            deadline = time.monotonic() + _GRACE_SECONDS
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def _read_outcome(folder: Path, rank: int, status: int | None, backend: str | None) -> Outcome:
    if (folder / str(rank)).exists():
        outcome: Outcome = pickle.loads((folder / str(rank)).read_bytes())
        return outcome
    when = math.inf if status is None else 0.0  # A rank that died by itself did so before any other noticed.
    if status is None:
        ending = "had to be killed, after another rank failed"
    elif backend == "mpi":
        text = f"A rank died, and mpirun ended the job with status {status}. Its output above names the rank."
        return Outcome(error=RankLost(text), when=math.inf)
    else:
        ending = killed_by(-status) if status < 0 else f"exited with status {status}"
    return Outcome(error=RankLost(f"rank {rank} {ending}. Look at its output above."), when=when)
