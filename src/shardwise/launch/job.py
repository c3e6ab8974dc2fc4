"""What to run, and the command and environment that start one rank of it."""

import sys
from dataclasses import dataclass
from pathlib import Path

from shardwise.launch.script import Script
from shardwise.launch.supervisor import GRACE

WORKER = "shardwise.launch.worker"


@dataclass(frozen=True)
class Job:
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
