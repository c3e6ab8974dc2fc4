"""Reads this process's place in a job from the variables that its launcher set. It needs no torch."""

import os
import re
from dataclasses import dataclass

from shardwise.errors import UsageError

# The variables that give the rank and the world size. A launcher may run inside one further down.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    # Not SLURM_NTASKS: a batch script has that too, and runs as one process.
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
}
_LOCAL_SIZES = {
    "torchrun": "LOCAL_WORLD_SIZE",
    "mpirun": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "mpiexec": "MPI_LOCALNRANKS",
}


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int

    @property
    def on_one_host(self) -> bool:
        if self.launcher == "srun":
            return os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        return os.environ.get(_LOCAL_SIZES.get(self.launcher, "")) == str(self.size)

    @property
    def meeting_point(self) -> tuple[str, int]:
        """Rank 0's host and port, as far as they are known: else "" and 0."""
        host, port = os.environ.get("MASTER_ADDR", ""), _number("MASTER_PORT")
        if self.launcher != "srun":
            return host, port
        step = _number("SLURM_JOB_ID") * 97 + _number("SLURM_STEP_ID")
        # The first name of a list such as "gpu[03-07,09],cpu1".
        nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
        return host or nodes.partition(",")[0], port or 20_000 + step % 10_000


def launched() -> Launch:
    for launcher, (rank, size) in _VARIABLES.items():
        if rank in os.environ and size in os.environ:
            if _number(rank) >= _number(size):
                raise UsageError(
                    f"{rank}={_number(rank)} is no rank of a job of {size}={_number(size)}. "
                    "Unset both, or start the script with `shardwise run`."
                )
            return Launch(launcher, _number(rank), _number(size))
    return Launch("python", 0, 1)


def _number(name: str) -> int:
    value = os.environ.get(name, "0").strip()
    if not value.isdecimal():
        raise UsageError(f"{name}={value!r} is not a number. Correct it, or unset it.")
    return int(value)
