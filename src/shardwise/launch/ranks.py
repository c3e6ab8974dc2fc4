"""This host's ranks as their launcher sees them: processes to watch and end, and saves to wait for."""

import math
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import Popen

import psutil

from shardwise.comm.termination import SAVE_MARKER_SUFFIX
from shardwise.launch import failures
from shardwise.launch.failures import SETTLE, Failure, say

TICK = 0.05  # Seconds between a launcher's looks at its ranks.


class RankProcesses:
    """The processes of one round, by rank: their status, and the ways to end them."""

    def __init__(self, processes: dict[int, Popen[bytes]], folder: Path) -> None:
        self.processes = processes
        self.running = set(processes)
        self.failed: dict[int, Failure] = {}
        self._folder = folder
        self._polled_at = time.time()

    @property
    def all_running(self) -> bool:
        return len(self.running) == len(self.processes)

    @property
    def succeeded(self) -> list[int]:
        return [rank for rank, process in self.processes.items() if process.returncode == 0]

    def poll(self) -> None:
        last_alive, self._polled_at = self._polled_at, time.time()
        # Exits before reports: a rank that is seen dead has written all that it ever will.
        codes = {rank: process.poll() for rank, process in self.processes.items()}
        self.failed |= failures.read_reports(self._folder)
        for rank, code in codes.items():
            if code and rank not in self.failed:
                crash = failures.crash_file(self._folder, rank)
                self.failed[rank] = failures.unreported(f"Rank {rank}", code, crash, last_alive)
        self.running = {rank for rank, code in codes.items() if code is None}

    def wait(self, seconds: float) -> bool:
        """Whether all ranks end in time."""
        return wait_until(lambda: not self._alive(), seconds, TICK / 5)

    def ask_to_stop(self, number: int) -> None:
        """A rank that means to save gets SIGTERM alone: its DataLoader would raise if the workers died."""
        for process in self._alive():
            with suppress(OSError, psutil.Error):
                if not hasattr(os, "killpg") or (
                    number == signal.SIGTERM and catches_signal(process.pid, number)
                ):
                    pass_signal(process, number)
                else:
                    os.killpg(process.pid, number)
                psutil.Process(process.pid).resume()  # A stopped rank cannot act on a signal.

    def kill(self, seconds: float = 0) -> list[psutil.Process]:
        """Kills the ranks and their children, after SIGTERM and at most `seconds`, and returns them."""
        family: list[psutil.Process] = []
        for process in self._alive():
            with suppress(psutil.Error):
                rank = psutil.Process(process.pid)
                family += [rank, *rank.children(recursive=True)]
                rank.terminate()
                rank.resume()
        self.wait(seconds)
        kill_all(family)
        return family

    def find_cause(self) -> list[Failure]:
        """The round is lost, so the ranks get only a moment to say why."""
        wait_until(self._has_settled, SETTLE)
        found = list(self.failed.values())
        if not self.succeeded:
            return found
        # Gloo's error names only an address, and a rank that merely left has nothing to report.
        left = self.succeeded[0]
        note = f"Rank {left} had already exited with status 0. Does every rank take the same steps?"
        return [replace(each, details=each.details + note) if each.consequence else each for each in found]

    def stop(self, grace: float) -> None:
        """Ends the ranks of a lost round, after at most `grace` seconds for a background save."""
        if is_saving(self._folder):
            await_saves(self._folder, grace)
            if not is_saving(self._folder):
                wait_until(self._has_settled, SETTLE)  # Only now do the failed rank's exit handlers run.
        self.kill(2)

    def _has_settled(self) -> bool:
        """Whether the rank at fault has exited, or none is left to wait for."""
        if not self.failed:
            return True
        self.poll()
        at_fault = {rank for rank, failure in self.failed.items() if not failure.consequence}
        return not self.running or bool(at_fault - self.running)

    def _alive(self) -> list[Popen[bytes]]:
        return [process for process in self.processes.values() if process.poll() is None]


# --- Processes and signals ---


def wait_until(condition: Callable[[], object], seconds: float = math.inf, pause: float = TICK) -> bool:
    """Polls `condition`, and returns whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
    return True


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def catches_signal(pid: int, number: int) -> bool:
    """Whether a process is known to have a handler for a signal."""
    try:
        mask = re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    except OSError:
        return False
    return bool(mask and int(mask[1], 16) >> (number - 1) & 1)


def pass_signal(process: Popen[bytes], number: int) -> None:
    """Windows can send no Ctrl-C to one process, and need not: all of a console's processes get it."""
    if sys.platform != "win32" or number == signal.SIGTERM:
        process.send_signal(number)


# --- Background saves, each of which has a file in the job's folder while it lasts ---

_MORE_GRACE = "If it needed more time, raise --grace."


def is_saving(folder: Path) -> bool:
    return _may_finish(_markers(folder))


def await_saves(folder: Path, seconds: float) -> None:
    """Returns once the saves that are under way now have ended or lost a rank, or after `seconds`."""
    markers = _markers(folder)
    if _may_finish(markers):
        say(f"Waiting up to {seconds:g} s for a background save to finish.")
        wait_until(lambda: not _may_finish(markers), seconds, 0.02)


def report_unfinished_saves(folder: Path, remedy: str = _MORE_GRACE) -> None:
    """For when the ranks have ended."""
    if markers := _markers(folder):
        say_save_is_unfinished(remedy)
    for marker in markers:
        marker.unlink(missing_ok=True)


def say_save_is_unfinished(remedy: str = _MORE_GRACE) -> None:
    say(
        "A background save did not finish before its ranks ended, so the newest checkpoint is probably "
        f"the one before it. {remedy}"
    )


def _markers(folder: Path) -> list[Path]:
    return list(folder.glob(f"*{SAVE_MARKER_SUFFIX}"))


def _may_finish(markers: list[Path]) -> bool:
    left = [marker for marker in markers if marker.exists()]
    return bool(left) and all(map(_has_writer, left))


def _has_writer(marker: Path) -> bool:
    if marker.stem.partition("@")[2] != socket.gethostname():
        return True  # Under mpirun, hosts may share the folder.
    try:
        return is_alive(psutil.Process(int(marker.stem.partition("-")[0])))
    except psutil.NoSuchProcess:
        return False
