"""Checks a job, picks the way to start it, and runs it to its end."""

import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from subprocess import Popen, TimeoutExpired
from types import ModuleType

import psutil

from shardwise._utils.host import usable_cores
from shardwise.errors import RankLost, UsageError
from shardwise.launch import failures
from shardwise.launch.failures import SETTLE, Failure
from shardwise.launch.hosts import Hostfile, Hosts
from shardwise.launch.job import GRACE, WORKER, JobSpec, Script, check_strategy, loopback_environment
from shardwise.launch.mpirun import start_mpirun
from shardwise.launch.ranks import TICK, await_saves, catches_signal, is_alive, pass_signal, wait_until
from shardwise.launch.supervisor import STOP_SIGNALS, supervise

_ELASTIC_RESTARTS = 3  # By default. A job that may shrink is meant to outlive a host.


def launch(
    script: Script,
    ranks: int | str = "auto",
    *,
    strategy: str | None = None,
    backend: str | None = None,
    hosts: Hosts | None = None,
    hostfile: Path | None = None,
    max_restarts: int | None = None,
    grace: float = GRACE,
) -> int:
    """Runs `script` on `ranks` ranks (a number, "auto", "gpu" or "cpu") and returns the exit status.

    It forks and takes over the process's signals, so it is for commands, before they import torch.
    """
    hosts = hosts or Hosts()
    script.check()
    _check_backend(backend, hosts, hostfile)
    if max_restarts and backend in ("mpi", "threads"):
        raise UsageError(f"--backend {backend} cannot restart ranks. Choose another, or drop --max-restarts.")
    restarts = _ELASTIC_RESTARTS * hosts.is_elastic if max_restarts is None else max_restarts
    if not 0 <= grace < math.inf:
        raise UsageError(f"--grace must be a number of seconds, zero or more, not {grace}.")
    entries = Hostfile.read(hostfile) if hostfile else None
    if entries and isinstance(ranks, str):
        if not entries.slots:
            raise UsageError(
                f"{hostfile} does not give every host's slots. Add 'slots=N' to each, or pass -n."
            )
        ranks = entries.slots
    # Before anything slow. Where the ranks are not counted yet, only its spelling is checked.
    check_strategy(strategy, ranks if isinstance(ranks, int) and hosts.max_nodes == 1 else 1)

    def work(folder: Path) -> int:
        count = ranks if isinstance(ranks, int) else _count(ranks)
        job = JobSpec(script, count, folder, strategy, backend, restarts, grace)
        if hosts.max_nodes == 1:
            check_strategy(strategy, job.ranks)
        if backend == "mpi":
            return _run_mpi(job, entries)
        if backend == "threads":
            return _run_threads(job)
        _import_torch()
        from shardwise.launch.agent import run_agent

        return run_agent(job, hosts)

    return supervise(work, grace)


def _check_backend(backend: str | None, hosts: Hosts, hostfile: Path | None) -> None:
    if hostfile and backend != "mpi":
        raise UsageError("--hostfile is for mpirun. Add --backend mpi, or start each host with --nnodes.")
    if hosts.max_nodes > 1 and backend == "mpi":
        raise UsageError("mpirun starts the other hosts itself. List them in a --hostfile, without --nnodes.")
    if hosts.max_nodes > 1 and backend == "threads":
        raise UsageError("Threads cannot span hosts. Leave out --nnodes, or choose another backend.")


def _count(kind: str) -> int:
    """One rank for each of this host's GPUs or cores."""
    if kind == "cpu":
        return usable_cores()
    gpus = _import_torch().cuda.device_count()
    if kind == "gpu" and not gpus:
        raise UsageError(
            "Torch sees no GPU here. Check CUDA_VISIBLE_DEVICES and the driver, or give -n a number."
        )
    return int(gpus) or usable_cores()


def _import_torch() -> ModuleType:
    """Imports torch with its C++ log off: that prints a native stack for each connection lost.

    The level is read once, at import, so the ranks need not inherit it.
    """
    quiet = "TORCH_CPP_LOG_LEVEL" not in os.environ
    if quiet:
        os.environ["TORCH_CPP_LOG_LEVEL"] = "FATAL"
    import torch

    if quiet:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    return torch


# --- Jobs that need no agent, because one child holds all the ranks: mpirun, or a process of threads ---


_ORPHANED = 10.0  # Seconds that mpirun may outlive its ranks.
_PEER_LOST = 14  # MPI_ERR_UNKNOWN, with which Open MPI aborts a rank whose peer's socket has closed.


class _LocalRanks:
    """When each rank of a one-host mpirun was last seen alive.

    mpirun names a killed rank only as it exits, and that message is sometimes lost. But it pauses before it
    ends the other ranks, so the killed one is the first to go.
    """

    def __init__(self, mpirun: Popen[bytes], ranks: int) -> None:
        self._mpirun = mpirun
        self._last_alive = dict.fromkeys(range(ranks), -math.inf)

    def poll(self) -> None:
        now = time.monotonic()
        for process in filter(is_alive, _children(self._mpirun)):
            with suppress(psutil.Error, KeyError):
                self._last_alive[int(process.environ()["OMPI_COMM_WORLD_RANK"])] = now

    def first_to_end(self) -> int | None:
        earliest = min(self._last_alive.values())
        first = [rank for rank, seen in self._last_alive.items() if seen == earliest]
        return first[0] if len(first) == 1 else None

    @property
    def have_ended_long_ago(self) -> bool:
        return _ORPHANED < time.monotonic() - max(self._last_alive.values()) < math.inf


def _run_mpi(job: JobSpec, hostfile: Hostfile | None) -> int:
    mpirun = start_mpirun(job, hostfile.write(job.folder / "hostfile") if hostfile else None)
    ranks = None if hostfile else _LocalRanks(mpirun, job.ranks)
    if (status := _watch(mpirun, job, ranks)) is not None:
        return status
    # No rank here saw it coming. mpirun passes a signal on as 128 + N.
    code = mpirun.returncode
    if code < 0:
        return failures.show([Failure("mpirun", failures.killed_by(-code), 128 - code)])
    if code - 128 in signal.valid_signals():
        crashes = [path for path in job.folder.glob("*.crash") if path.stat().st_size]
        rank = int(crashes[0].stem) if crashes else ranks.first_to_end() if ranks else None
        who, crash = (
            "A rank" if rank is None else f"Rank {rank}",
            crashes[0] if crashes else job.folder / "none",
        )
        return failures.show([failures.unreported(who, 128 - code, crash, time.time())])
    # A surviving rank's abort may reach mpirun before the news of the failure on another host.
    return 1 if hostfile and code == _PEER_LOST else code


def _run_threads(job: JobSpec) -> int:
    process = Popen(job.command(), env=os.environ | job.environment() | loopback_environment())
    if (status := _watch(process, job)) is not None:
        return status
    crash = failures.crash_file(job.folder, 0)
    return failures.show([failures.unreported("The ranks' process", process.returncode, crash, time.time())])


def _watch(child: Popen[bytes], job: JobSpec, ranks: _LocalRanks | None = None) -> int | None:
    """Waits for `child`, and returns the exit status. None: it failed, and no rank reported why."""
    is_mpirun = job.backend == "mpi"
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if received:  # A second would make mpirun leave without tidying up.
            return
        received.append(number)
        if is_mpirun:
            if number == signal.SIGTERM and _ask_ranks_to_stop(child):
                return
            await_saves(job.folder, job.grace)  # mpirun would allow them a second.
        pass_signal(child, number)

    def has_cause() -> bool:
        return not all(each.consequence for each in failures.read_reports(job.folder).values())

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    while child.poll() is None and (received or not failures.read_reports(job.folder)):
        time.sleep(TICK)
        if ranks:
            ranks.poll()
        # When its ranks abort while MPI starts up, mpirun may never exit.
        if ranks and ranks.have_ended_long_ago:
            child.kill()
            raise RankLost("All ranks have ended, but mpirun did not exit. Look at its output above.")
    if received:
        failures.show_own_errors(job.folder)
        return 128 + received[0]

    if child.poll() is None:
        await_saves(job.folder, job.grace)
    # A process of threads exits after a failure. A rank under mpirun waits to be ended.
    wait_until(lambda: child.poll() is not None or (is_mpirun and has_cause()), SETTLE)
    reports = list(failures.read_reports(job.folder).values())
    ended_by_itself = child.poll() is not None
    child.terminate()
    with suppress(TimeoutExpired):  # The supervisor kills whatever stays.
        child.wait(SETTLE + 2)
    if not reports:
        return None if child.returncode else 0
    if ended_by_itself and is_mpirun and all(each.consequence for each in reports):
        return None  # A rank died, and these only noticed.
    return failures.show(reports)


def _ask_ranks_to_stop(mpirun: Popen[bytes]) -> bool:
    """Goes round mpirun, which would allow the ranks a second. `should_stop` tells other hosts' ranks."""
    asked = False
    with suppress(psutil.Error):
        for process in _children(mpirun):
            if WORKER in process.cmdline() and catches_signal(process.pid, signal.SIGTERM):
                process.terminate()
                asked = True
    return asked


def _children(parent: Popen[bytes]) -> list[psutil.Process]:
    try:
        return psutil.Process(parent.pid).children()
    except psutil.NoSuchProcess:
        return []
