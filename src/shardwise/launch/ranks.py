"""This host's rank processes in one round: how they fare, and the ways to end them."""

import math
import os
import signal
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import Popen

import psutil

from shardwise.launch import failures, linux, saves
from shardwise.launch.failures import Failure
from shardwise.launch.supervisor import pass_signal

TICK = 0.05


class Ranks:
    def __init__(self, processes: dict[int, Popen[bytes]], folder: Path) -> None:
        self.running = set(processes)
        self.failed: dict[int, Failure] = {}
        self._processes, self._folder = processes, folder
        self._looked = time.time()

    @property
    def all_running(self) -> bool:
        return len(self.running) == len(self._processes)

    @property
    def succeeded(self) -> list[int]:
        return [rank for rank, process in self._processes.items() if process.returncode == 0]

    def look(self) -> None:
        last_alive, self._looked = self._looked, time.time()
        # Exits before reports: a rank that is seen dead has written all that it ever will.
        codes = {rank: process.poll() for rank, process in self._processes.items()}
        self.failed |= failures.read_reports(self._folder)
        for rank, code in codes.items():
            if code and rank not in self.failed:
                crash = failures.crash_file(self._folder, rank)
                self.failed[rank] = failures.unreported(f"Rank {rank}", code, crash, last_alive)
        self.running = {rank for rank, code in codes.items() if code is None}

    def wait(self, seconds: float | None) -> bool:
        """Whether all ranks end in time."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while self._alive() and time.monotonic() < deadline:
            time.sleep(TICK / 5)
        return not self._alive()

    def ask_to_stop(self, number: int) -> None:
        """A rank that means to save gets SIGTERM alone: its DataLoader would raise if the workers died."""
        for process in self._alive():
            with suppress(OSError, psutil.Error):
                if not hasattr(os, "killpg") or (
                    number == signal.SIGTERM and linux.catches(process.pid, number)
                ):
                    pass_signal(process, number)
                else:
                    os.killpg(process.pid, number)
                psutil.Process(process.pid).resume()  # A stopped rank cannot act on a signal.

    def kill(self, seconds: float = 0) -> None:
        """Ends the ranks and their children, after SIGTERM and at most `seconds`."""
        family: list[psutil.Process] = []
        for process in self._alive():
            with suppress(psutil.Error):
                rank = psutil.Process(process.pid)
                family += [rank, *rank.children(recursive=True)]
                rank.terminate()
                rank.resume()
        self.wait(seconds)
        for member in family:
            with suppress(psutil.Error):
                member.kill()

    def find_cause(self) -> list[Failure]:
        """The round is lost, so the ranks get only a moment to say why."""
        self._settle()
        return [_noting_early_exit(failure, self.succeeded) for failure in self.failed.values()]

    def stop(self, grace: float) -> None:
        """Ends the ranks of a lost round, after at most `grace` seconds for a background save."""
        if saves.are_under_way(self._folder):
            saves.wait(self._folder, grace)
            if not saves.are_under_way(self._folder):
                self._settle()  # Only now do the failed rank's exit handlers run.
        self.kill(2)

    def _settle(self) -> None:
        deadline = time.monotonic() + failures.SETTLE
        while self.failed and self.running and not self._cause_has_exited() and time.monotonic() < deadline:
            time.sleep(TICK)
            self.look()

    def _alive(self) -> list[Popen[bytes]]:
        return [process for process in self._processes.values() if process.poll() is None]

    def _cause_has_exited(self) -> bool:
        return any(not each.consequence and rank not in self.running for rank, each in self.failed.items())


def _noting_early_exit(failure: Failure, finished: list[int]) -> Failure:
    """Gloo's error names only an address, and a rank that merely left has nothing to report."""
    if not (failure.consequence and finished):
        return failure
    note = f"Rank {finished[0]} had already exited with status 0. Does every rank take the same steps?"
    return replace(failure, details=failure.details + note)
