"""Jobs that need no agent, because one child holds all the ranks: mpirun, or a process of threads."""

import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from subprocess import Popen, TimeoutExpired

import psutil

from shardwise.errors import RankLost
from shardwise.launch import failures, saves, supervisor
from shardwise.launch.failures import Failure
from shardwise.launch.hosts import Hostfile
from shardwise.launch.job import WORKER, JobSpec, loopback_environment, rank_environment
from shardwise.launch.mpirun import start_mpirun
from shardwise.launch.supervisor import STOP_SIGNALS, pass_signal

_TICK = 0.05
_ORPHANED = 10.0
_PEER_LOST = 14  # MPI_ERR_UNKNOWN, with which Open MPI aborts a rank whose peer's socket has closed.


def run_mpi(job: JobSpec, hostfile: Hostfile | None, folder: Path) -> int:
    environment = rank_environment(job.ranks) | job.environment()
    environment.pop("OMP_NUM_THREADS", None)  # Each rank works it out for its own host.
    clean_copy = hostfile.write(folder / "hostfile") if hostfile else None
    mpirun = start_mpirun(job.ranks, job.command(folder), environment, clean_copy)
    status = _watch(mpirun, folder, job.grace, exits_on_failure=False, all_local=hostfile is None)
    if status is not None:
        return status
    # No rank here saw it coming. mpirun has named the rank; a signal it passes on as 128 + N.
    if mpirun.returncode < 0:
        return failures.show(
            [Failure("mpirun", failures.killed_by(-mpirun.returncode), 128 - mpirun.returncode)]
        )
    if mpirun.returncode - 128 in signal.valid_signals():
        crashes = [path for path in folder.glob("*.crash") if path.stat().st_size]
        who, crash = (f"Rank {crashes[0].stem}", crashes[0]) if crashes else ("A rank", folder / "none")
        return failures.show([failures.unreported(who, 128 - mpirun.returncode, crash, time.time())])
    # A surviving rank's abort may reach mpirun before the news of the failure on another host.
    return 1 if hostfile and mpirun.returncode == _PEER_LOST else mpirun.returncode


def run_threads(job: JobSpec, folder: Path) -> int:
    environment = os.environ | rank_environment(job.ranks) | loopback_environment() | job.environment()
    process = Popen(job.command(folder), env=environment)
    if (status := _watch(process, folder, job.grace, exits_on_failure=True)) is not None:
        return status
    crash = failures.crash_file(folder, 0)
    return failures.show([failures.unreported("The ranks' process", process.returncode, crash, time.time())])


def _watch(
    child: Popen[bytes], folder: Path, grace: float, exits_on_failure: bool, all_local: bool = False
) -> int | None:
    """Waits for `child`, and returns the exit status. None: it failed, and no rank reported why."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if not received:  # A second would make mpirun leave without tidying up.
            received.append(number)
            if exits_on_failure:
                pass_signal(child, number)
            elif number != signal.SIGTERM or not _ask_ranks_to_stop(child):
                saves.wait(folder, grace)  # mpirun would allow them a second.
                pass_signal(child, number)

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    last_seen = math.inf
    while child.poll() is None and (received or not failures.read_reports(folder)):
        time.sleep(_TICK)
        # When its ranks abort while MPI starts up, mpirun may never exit.
        if all_local and _has_children(child):
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > _ORPHANED:
            child.kill()
            raise RankLost("All ranks have ended, but mpirun did not exit. Look at its output above.")
    if received:
        failures.show_own_errors(folder)
        return 128 + received[0]

    if child.poll() is None:
        saves.wait(folder, grace)
    deadline = time.monotonic() + failures.SETTLE
    while child.poll() is None and time.monotonic() < deadline:
        if not exits_on_failure and not all(
            each.consequence for each in failures.read_reports(folder).values()
        ):
            break
        time.sleep(_TICK)
    reports = list(failures.read_reports(folder).values())
    ended_by_itself = child.poll() is not None
    child.terminate()
    with suppress(TimeoutExpired):  # The supervisor kills whatever stays.
        child.wait(failures.SETTLE + 2)
    if not reports:
        return None if child.returncode else 0
    if ended_by_itself and not exits_on_failure and all(each.consequence for each in reports):
        return None  # A rank died, and these only noticed.
    return failures.show(reports)


def _ask_ranks_to_stop(mpirun: Popen[bytes]) -> bool:
    """Goes round mpirun, which would allow the ranks a second. `should_stop` tells other hosts' ranks."""
    asked = False
    with suppress(psutil.Error):
        for process in psutil.Process(mpirun.pid).children():
            if WORKER in process.cmdline() and supervisor.catches_signal(process.pid, signal.SIGTERM):
                process.terminate()
                asked = True
    return asked


def _has_children(parent: Popen[bytes]) -> bool:
    try:
        return any(each.status() != psutil.STATUS_ZOMBIE for each in psutil.Process(parent.pid).children())
    except psutil.NoSuchProcess:
        return False
