"""Checks a job, picks the way to start it, and runs it to its end."""

import math
import os
from pathlib import Path
from types import ModuleType

from shardwise._utils.host import usable_cores
from shardwise.errors import UsageError
from shardwise.launch.direct import run_mpi, run_threads
from shardwise.launch.hosts import Hostfile, Hosts
from shardwise.launch.job import JobSpec
from shardwise.launch.script import Script
from shardwise.launch.supervisor import GRACE, supervise
from shardwise.plan.presets import parse_strategy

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
    if strategy is not None:  # Before anything slow. Where the ranks are not counted yet, only its spelling.
        parse_strategy(strategy, ranks if isinstance(ranks, int) and hosts.most == 1 else 1)

    def work(folder: Path) -> int:
        count = ranks if isinstance(ranks, int) else _count(ranks)
        job = JobSpec(script, count, strategy, backend, restarts, grace)
        if strategy is not None and hosts.most == 1:
            parse_strategy(strategy, job.ranks)
        if backend == "mpi":
            return run_mpi(job, entries, folder)
        if backend == "threads":
            return run_threads(job, folder)
        _import_torch()
        from shardwise.launch.agent import run_agent

        return run_agent(job, hosts, folder)

    return supervise(work, grace)


def _check_backend(backend: str | None, hosts: Hosts, hostfile: Path | None) -> None:
    if hostfile and backend != "mpi":
        raise UsageError("--hostfile is for mpirun. Add --backend mpi, or start each host with --nnodes.")
    if hosts.most > 1 and backend == "mpi":
        raise UsageError("mpirun starts the other hosts itself. List them in a --hostfile, without --nnodes.")
    if hosts.most > 1 and backend == "threads":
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
