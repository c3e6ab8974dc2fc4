"""Runs this host's ranks as processes under `torch.distributed.elastic`, round after round."""

import logging
import math
import os
import signal
import threading
import time
from subprocess import Popen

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

from shardwise._torch.elastic import MonitoredAgent, withdraw
from shardwise.errors import RankLost
from shardwise.launch import failures, supervisor
from shardwise.launch.failures import SETTLE, Failure, say
from shardwise.launch.hosts import Hosts
from shardwise.launch.job import JobSpec, check_strategy
from shardwise.launch.ranks import TICK, RankProcesses, is_saving, report_unfinished_saves
from shardwise.launch.rendezvous import PeerLaunchers, RoundVerdict, rendezvous_handler

_NOTICE_SECONDS = 15  # Seconds of rendezvous before saying what the wait is for.


def run_agent(job: JobSpec, hosts: Hosts) -> int:
    """Runs the ranks to their end, shows why they failed if they did, and returns the exit status."""
    if "LOGLEVEL" not in os.environ:  # Elastic's own switch.
        logging.disable()
    monitor = None
    try:
        monitor = _RoundMonitor(job, hosts)
        MonitoredAgent(_spec(job, monitor.handler), monitor).run()
    except SignalException as stop:  # In the moment when the ranks start.
        return 128 + int(stop.sigval)
    except RendezvousClosedError:
        pass
    except (DistError, RendezvousError) as error:
        # A spare host hears that the job has ended by losing the rendezvous.
        if not (monitor and not monitor.rounds and isinstance(error, RendezvousConnectionError)):
            raise _not_met(hosts, error, again=bool(monitor and monitor.rounds)) from None
    if monitor is None or not monitor.concluded:
        raise RankLost(
            f"The job at {hosts.endpoint} ended without this host. "
            "Unless it was meant as a spare, check --nnodes and --rdzv-id."
        )
    return monitor.status


def _spec(job: JobSpec, handler: RendezvousHandler) -> WorkerSpec:
    python, *arguments = job.command()
    return WorkerSpec(
        role="default",
        local_world_size=job.ranks,
        rdzv_handler=handler,
        entrypoint=python,
        args=tuple(arguments),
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
        remedy = "Too few are left: add one, or lower MIN in --nnodes."
    else:
        return RankLost(
            f"The job cannot start again, since the rendezvous at {hosts.endpoint} is gone or out of reach "
            f"({reason}). Start it again, with the rendezvous on a host that stays."
        )
    return RankLost(
        f"The {hosts.wanted} hosts did not meet{' again' * again} at {hosts.endpoint} ({reason}). {remedy} "
        "To wait longer, pass --rdzv-conf timeout=SECONDS."
    )


class _RoundMonitor:
    """Decides, with the other hosts' launchers, how each round ends and whether another follows."""

    def __init__(self, job: JobSpec, hosts: Hosts) -> None:
        self.rounds = self.restarts = self.status = 0
        self.concluded = False
        self._job, self._hosts, self._folder = job, hosts, job.folder
        self._regroups = hosts.backend != "static" and (hosts.is_elastic or job.max_restarts > 0)
        """Whether the job can go on with other hosts."""
        self._signal: signal.Signals | None = None
        self._notice = self._announce_wait()
        self.handler = rendezvous_handler(hosts)

    def prepare(self, store: Store, node: int, nodes: int, world_size: int) -> None:
        self._notice.cancel()
        job, hosts = self._job, self._hosts
        check_strategy(job.strategy, world_size)  # Hosts may differ in size, so the total is known only now.
        os.environ.update(job.environment() | hosts.environment())
        # One host looks out for newcomers, which keeps the load on the rendezvous constant.
        has_room = self._regroups and node == 0 and nodes < hosts.max_nodes
        self._peers = PeerLaunchers(store, node, nodes, self.handler.num_nodes_waiting if has_room else None)
        if self._regroups:
            self.restarts = self._peers.most_restarts(self.restarts)
        if self.rounds and hosts.is_elastic:
            say(f"Going on with a world size of {world_size}, on {nodes} of at most {hosts.max_nodes} hosts.")
        self.rounds += 1

    def take_signals(self) -> None:
        def note(number: int, _: object) -> None:
            self._signal = self._signal or signal.Signals(number)

        for number in supervisor.STOP_SIGNALS:
            signal.signal(number, note)

    def watch(self, processes: dict[int, Popen[bytes]]) -> bool:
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
            report_unfinished_saves(self._folder)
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
                and (waiting := failures.joining_ranks(self._folder))
            ):
                ranks.failed[waiting[0]] = failures.early_exit(waiting[0], peers.exited)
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
            say(f"Another launcher {self._peers.reason}. The ranks are asked to stop, and will start again.")
        request = self._signal or signal.SIGTERM
        ranks.ask_to_stop(request)
        # After a signal, the supervisor's keeper process enforces the grace period.
        if not ranks.wait(math.inf if self._signal and supervisor.HAS_KEEPER else self._job.grace):
            say(f"Killing the ranks, which are still running {self._job.grace:g} s after {request.name}.")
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
        was_saving = is_saving(self._folder)
        if not was_saving:
            ranks.stop(self._job.grace)
        status = failures.show(self._peers.exchange(found) or [unknown])
        if was_saving:
            ranks.stop(self._job.grace)
        # Hosts that the user has numbered cannot be replaced.
        can_meet = self._peers.reachable and (self._regroups or self._peers.all_answered)
        if verdict is RoundVerdict.FAIL or not can_meet or self._signal:
            self.status = status
            return False
        self.restarts += 1
        say(f"Starting the ranks again: restart {self.restarts} of {self._job.max_restarts}.")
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
        timer = threading.Timer(_NOTICE_SECONDS, say, [notice])
        timer.daemon = True
        if self._hosts.max_nodes > 1:
            timer.start()
        return timer
