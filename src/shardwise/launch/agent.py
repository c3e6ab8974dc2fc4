"""Runs this host's ranks as processes under `torch.distributed.elastic`, round after round."""

import logging
import math
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import Popen

import psutil
from torch.distributed import DistError, Store
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousError,
    RendezvousHandler,
    RendezvousTimeoutError,
)

from shardwise._torch.elastic import OverseenAgent, withdraw
from shardwise.errors import RankLost
from shardwise.launch import early_exits, failures, saves, supervisor
from shardwise.launch.failures import SETTLE, Failure
from shardwise.launch.hosts import Hosts
from shardwise.launch.job import JobSpec, loopback_environment, rank_environment
from shardwise.launch.peers import PeerLaunchers, RoundVerdict
from shardwise.launch.rendezvous import rendezvous_handler
from shardwise.launch.supervisor import catches_signal, pass_signal
from shardwise.plan.presets import parse_strategy

# --- The ranks of one round ---

TICK = 0.05


class RankProcesses:
    """This host's rank processes in one round: their status, and the ways to end them."""

    def __init__(self, processes: dict[int, Popen[bytes]], folder: Path) -> None:
        self.running = set(processes)
        self.failed: dict[int, Failure] = {}
        self._processes, self._folder = processes, folder
        self._polled_at = time.time()

    @property
    def all_running(self) -> bool:
        return len(self.running) == len(self._processes)

    @property
    def succeeded(self) -> list[int]:
        return [rank for rank, process in self._processes.items() if process.returncode == 0]

    def poll(self) -> None:
        last_alive, self._polled_at = self._polled_at, time.time()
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
                    number == signal.SIGTERM and catches_signal(process.pid, number)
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
            self.poll()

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


# --- The agent ---

_NOTICE_SECONDS = 15  # Seconds of rendezvous before saying what the wait is for.


def run_agent(job: JobSpec, hosts: Hosts, folder: Path) -> int:
    """Runs the ranks to their end, shows why they failed if they did, and returns the exit status."""
    if "LOGLEVEL" not in os.environ:  # Elastic's own switch.
        logging.disable()
    overseer = None
    try:
        overseer = _Overseer(job, hosts, folder)
        OverseenAgent(_spec(job, overseer.handler, folder), overseer).run()
    except SignalException as stop:  # In the moment when the ranks start.
        return 128 + int(stop.sigval)
    except RendezvousClosedError:
        pass
    except (DistError, RendezvousError) as error:
        # A spare host hears that the job has ended by losing the rendezvous.
        if not (overseer and not overseer.rounds and isinstance(error, RendezvousConnectionError)):
            raise _not_met(hosts, error, again=bool(overseer and overseer.rounds)) from None
    if overseer is None or not overseer.concluded:
        raise RankLost(
            f"The job at {hosts.endpoint} ended without this host. "
            "Unless it was meant as a spare, check --nnodes and --rdzv-id."
        )
    return overseer.status


def _spec(job: JobSpec, handler: RendezvousHandler, folder: Path) -> WorkerSpec:
    python, *arguments = job.command(folder)
    return WorkerSpec(
        role="default",
        local_world_size=job.ranks,
        rdzv_handler=handler,
        entrypoint=python,
        args=tuple(argument.replace("$", "$$") for argument in arguments),
        max_restarts=job.max_restarts,
        monitor_interval=TICK,
    )


def _not_met(hosts: Hosts, error: BaseException, again: bool) -> RankLost:
    reason = str(error.__cause__ or error).partition("\n")[0].rstrip(".") or "timed out"
    if not again:
        remedy = (
            "Start each with the same --nnodes and address, and check that the port is free and open to them."
        )
    elif isinstance(error, RendezvousTimeoutError):
        remedy = "Too few are left: add one, or lower the least in --nnodes."
    else:
        return RankLost(
            f"The job cannot form anew, since the rendezvous at {hosts.endpoint} is gone or out of reach "
            f"({reason}). Start it again, with the rendezvous on a host that stays."
        )
    return RankLost(
        f"The {hosts.wanted} hosts did not meet{' again' * again} at {hosts.endpoint} ({reason}). {remedy} "
        "To wait longer, pass --rdzv-conf timeout=SECONDS."
    )


class _Overseer:
    """Decides, together with the other hosts' launchers, how each round ends and whether another follows."""

    def __init__(self, job: JobSpec, hosts: Hosts, folder: Path) -> None:
        self.rounds = self.restarts = self.status = 0
        self.concluded = False
        self._job, self._hosts, self._folder = job, hosts, folder
        self._regroups = hosts.backend != "static" and (hosts.is_elastic or job.max_restarts > 0)
        """Whether the job can go on with other hosts."""
        self._signal: signal.Signals | None = None
        self._notice = self._announce_wait()
        self.handler = rendezvous_handler(hosts)

    def prepare(self, store: Store, node: int, nodes: int, world_size: int) -> None:
        self._notice.cancel()
        job, hosts = self._job, self._hosts
        if job.strategy is not None:  # Hosts may differ in size, so the total is known only now.
            parse_strategy(job.strategy, world_size)
        network = loopback_environment() if hosts.most == 1 else hosts.environment()
        os.environ.update(rank_environment(job.ranks) | network | job.environment())
        # One host looks out for newcomers, which keeps the load on the rendezvous constant.
        has_room = self._regroups and node == 0 and nodes < hosts.most
        self._peers = PeerLaunchers(store, node, nodes, self.handler.num_nodes_waiting if has_room else None)
        if self._regroups:
            self.restarts = self._peers.most_restarts(self.restarts)
        if self.rounds and hosts.is_elastic:
            _say(f"Going on with a world size of {world_size}, on {nodes} of at most {hosts.most} hosts.")
        self.rounds += 1

    def take_signals(self) -> None:
        def note(number: int, _: object) -> None:
            self._signal = self._signal or signal.Signals(number)

        for number in supervisor.STOP_SIGNALS:
            signal.signal(number, note)

    def oversee(self, processes: dict[int, Popen[bytes]]) -> bool:
        ranks = RankProcesses(processes, self._folder)
        verdict = self._await_verdict(ranks)
        if verdict in (RoundVerdict.REGROUP, RoundVerdict.STOP):
            again = self._stop_round(ranks, verdict)
        else:
            again = verdict is not None and self._fail_round(ranks, verdict)
        if again:
            for number in supervisor.STOP_SIGNALS:  # A handler could not run while the rendezvous blocks.
                signal.signal(number, signal.SIG_DFL)
        if again and not self._signal:
            supervisor.sweep_orphans()
            saves.report_unfinished(self._folder)
            failures.clear(self._folder)
            self._notice = self._announce_wait()
            return True
        self._leave(job_goes_on=verdict in (RoundVerdict.REGROUP, RoundVerdict.RETRY))
        return False

    def _await_verdict(self, ranks: RankProcesses) -> RoundVerdict | None:
        """None if the ranks of all hosts have succeeded."""
        peers = self._peers
        while True:
            ranks.poll()
            peers.exited = next(iter(ranks.succeeded), peers.exited)
            # No rank that has joined can end until all have, so one that waits after an exit waits in vain.
            if (
                peers.exited is not None
                and not ranks.failed
                and (waiting := early_exits.joining(self._folder))
            ):
                ranks.failed[waiting[0]] = early_exits.failure(waiting[0], peers.exited)
            if self._signal:
                verdict = RoundVerdict.REGROUP if self._regroups else RoundVerdict.STOP
                peers.propose(verdict, f"was stopped by {self._signal.name}")
            elif ranks.failed or peers.lost:
                peers.propose(
                    RoundVerdict.RETRY if self.restarts < self._job.max_restarts else RoundVerdict.FAIL
                )
            elif peers.newcomers and ranks.all_running:
                peers.propose(RoundVerdict.REGROUP, "has joined")
            else:
                peers.heartbeat(finished=not ranks.running)
                # A host that is done stays for the others: it may hold the store, and they may yet fail.
                if not ranks.running and peers.others_finished:
                    return None
            if peers.verdict:
                return peers.verdict
            time.sleep(TICK)

    def _stop_round(self, ranks: RankProcesses, verdict: RoundVerdict) -> bool:
        """Asks the ranks to stop, and gives them the time to save."""
        if verdict is RoundVerdict.REGROUP and not self._signal:
            _say(f"Another launcher {self._peers.reason}. The ranks are asked to stop, and will start again.")
        request = self._signal or signal.SIGTERM
        ranks.ask_to_stop(request)
        # After a signal, the supervisor's keeper process enforces the grace period.
        if not ranks.wait(None if self._signal and supervisor.HAS_KEEPER else self._job.grace):
            _say(f"Killing the ranks, which are still running {self._job.grace:g} s after {request.name}.")
            ranks.kill()
        failures.show_own_errors(self._folder)
        if verdict is RoundVerdict.STOP and not self._signal:
            self.status = failures.show([Failure("Another launcher", self._peers.reason)])
        return verdict is RoundVerdict.REGROUP

    def _fail_round(self, ranks: RankProcesses, verdict: RoundVerdict) -> bool:
        """Finds out why the round failed, and shows it."""
        unknown = Failure("Another host", "failed. Look at its output", consequence=True)
        found = ranks.find_cause()
        # The other hosts wait only seconds for this one's failures, so a save must not come before those.
        if not (is_saving := saves.are_under_way(self._folder)):
            ranks.stop(self._job.grace)
        status = failures.show(self._peers.exchange(found) or [unknown])
        if is_saving:
            ranks.stop(self._job.grace)
        # Hosts that the user has numbered cannot be replaced.
        can_meet = self._peers.reachable and (self._regroups or self._peers.all_answered)
        if verdict is RoundVerdict.FAIL or not can_meet or self._signal:
            self.status = status
            return False
        self.restarts += 1
        _say(f"Starting the ranks again: restart {self.restarts} of {self._job.max_restarts}.")
        return True

    def _leave(self, job_goes_on: bool) -> None:
        self.concluded = True
        if self._signal:
            self.status = 128 + self._signal
            self._peers.stay_until_all_know()
        if self._regroups and job_goes_on:
            self._peers.attempt(lambda: withdraw(self.handler, SETTLE), SETTLE)
        elif self._regroups:
            self._peers.attempt(self.handler.shutdown, SETTLE)  # Spare hosts need wait no longer.

    def _announce_wait(self) -> threading.Timer:
        notice = f"Waiting for {self._hosts.wanted} hosts to meet at {self._hosts.endpoint}."
        timer = threading.Timer(_NOTICE_SECONDS, _say, [notice])
        timer.daemon = True
        if self._hosts.most > 1:
            timer.start()
        return timer


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
