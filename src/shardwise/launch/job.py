"""What to run, and the command and environment that start one rank of it."""

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from shardwise._utils import host
from shardwise._utils.host import usable_cores
from shardwise.launch.script import Script
from shardwise.launch.supervisor import GRACE

# --- A rank's environment: its share of the cores, and the allocator's settings ---

_ALLOCATOR = {
    # Torch then backs large tensors with huge pages. Without them, page faults on
    # freshly allocated buffers take a large part of every step.
    "THP_MEM_ALLOC_ENABLE": "1",
    **host.KEEP_FREED_BLOCKS,
}


def rank_environment(local_ranks: int) -> dict[str, str]:
    """The variables to add for each of `local_ranks` ranks on this host. The user's own win."""
    return _unset({"OMP_NUM_THREADS": str(max(1, usable_cores() // local_ranks)), **_ALLOCATOR})


def loopback_environment() -> dict[str, str]:
    """The variables that keep Gloo's and NCCL's sockets off the network. The user's own win."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            return _unset({"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name})
    return {}


def _unset(settings: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if name not in os.environ}


# --- The job ---

WORKER = "shardwise.launch.worker"


@dataclass(frozen=True)
class JobSpec:
    script: Script
    ranks: int  # That this launcher starts. Launchers on other hosts may add theirs.
    strategy: str | None = None
    backend: str | None = None
    max_restarts: int = 0
    grace: float = GRACE

    def command(self, folder: Path) -> list[str]:
        """Runs a rank that reports its failure in `folder`."""
        mode = {"mpi": "mpi", "threads": f"threads={self.ranks}"}.get(self.backend or "", "process")
        # -P: a file in the user's directory must not shadow a module that the worker imports.
        return [sys.executable, "-P", "-m", WORKER, mode, str(folder), str(self.grace), *self.script.encode()]

    def environment(self) -> dict[str, str]:
        """What the launcher's flags tell the ranks."""
        flags = {"SHARDWISE_STRATEGY": self.strategy, "SHARDWISE_BACKEND": self.backend}
        return {name: value for name, value in flags.items() if value is not None}
