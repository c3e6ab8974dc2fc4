"""This process's place in a job, from the variables that its launcher set, and the MPI that started it.

This module needs no torch.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType, TracebackType
from typing import NamedTuple

from shardwise._utils.wording import install_line
from shardwise.errors import BackendUnavailable, UsageError

# --- The launcher's variables ---


class _Variables(NamedTuple):
    launcher: str
    rank: str
    size: str
    local_rank: str
    local_size: str = ""
    required: tuple[str, ...] = ()
    """Besides the rank and the size."""


# A launcher may run inside one further down, whose variables its ranks then inherit.
_LAUNCHERS = (
    _Variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _Variables(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    # Hydra, the mpiexec of MPICH and Intel MPI. In Slurm it starts a proxy on each node with srun, so that
    # Slurm's variables count nodes. srun may set PMI_RANK too, but not MPI_LOCALNRANKS.
    _Variables("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ("MPI_LOCALNRANKS",)),
    # Not SLURM_NTASKS: a batch script has that too, and runs as one process.
    _Variables("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    # Others, such as Cray's. Inside a step of srun these may be left over from an outer one.
    _Variables("mpiexec", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
)


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    local_rank: int | None = None
    """Among the ranks that the launcher started on this host, if it says."""
    on_one_host: bool = False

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
    names = next((each for each in _LAUNCHERS if _are_set(each.rank, each.size, *each.required)), None)
    # With -pmi-port, Hydra gives no size, and any variables of Slurm's are still its proxy's.
    if (names is None or names.launcher == "srun") and _are_set("PMI_ID", "MPI_LOCALNRANKS"):
        raise _no_size("PMI_ID", "Leave out mpiexec's -pmi-port")
    if names is None:
        if os.environ.get("PMIX_RANK", "0") != "0":
            raise _no_size("PMIX_RANK", "Start the job with mpirun, srun or `shardwise run`")
        return Launch("python", 0, 1)
    rank, size = _number(names.rank), _number(names.size)
    if rank >= size:
        raise UsageError(
            f"{names.rank}={rank} is no rank of a job of {names.size}={size}. "
            "Unset both, or start the script with `shardwise run`."
        )
    if names.launcher == "srun":
        on_one_host = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    else:
        on_one_host = os.environ.get(names.local_size) == str(size)
    # Scripts write LOCAL_RANK=-1 for "none".
    local_rank = int(text) if (text := os.environ.get(names.local_rank, "").strip()).isdecimal() else None
    return Launch(names.launcher, rank, size, local_rank, on_one_host)


def _no_size(name: str, remedy: str) -> UsageError:
    return UsageError(
        f"{name}={os.environ[name]} says that this process is a rank of a job, but nothing gives the job's "
        f"size, so each rank would train alone. {remedy}, or set RANK and WORLD_SIZE."
    )


def _are_set(*names: str) -> bool:
    return all(name in os.environ for name in names)


def _number(name: str) -> int:
    value = os.environ.get(name, "0").strip()
    if not value.isdecimal():
        raise UsageError(f"{name}={value!r} is not a number. Correct it, or unset it.")
    return int(value)


# --- Telling the launcher that this rank waits for the others to join ---

_Watcher = Callable[[], AbstractContextManager[object]]
_watchers: dict[int, _Watcher] = {}


def watch_joining(size: int, watcher: _Watcher) -> None:
    """For the launcher of `size` ranks: gives the context in which this rank is to wait for the others."""
    _watchers[size] = watcher


def joining(size: int) -> AbstractContextManager[object]:
    """A job of another size is not the launcher's, but one that the script has made of some of its ranks."""
    return _watchers.get(size, contextlib.nullcontext)()


# --- Loading MPI, so that one rank's failure ends the job ---


MPI_INSTALL = f"run: {install_line('mpi')}"

WITHOUT_TCP = {"OMPI_MCA_btl": "^tcp"}
"""For one host. Its ranks talk through shared memory, but Open MPI would still listen on every interface."""


def started_by_mpi() -> bool:
    """Not so the ranks of a launcher that srun or mpirun started, though they inherit its variables."""
    names = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
    return launched().launcher != "torchrun" and any(name in os.environ for name in names)


def has_mpi() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


@functools.cache
def load_mpi() -> ModuleType:
    if launched().on_one_host:
        for name, value in WITHOUT_TCP.items():
            os.environ.setdefault(name, value)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise BackendUnavailable(f"MPI is not available ({reason}). To get it, {MPI_INSTALL}") from None
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise BackendUnavailable(
            "MPI was started without MPI_THREAD_MULTIPLE, which asynchronous collectives need. "
            "Leave mpi4py.rc.thread_level at its default, and use an MPI built with thread support."
        )
    show = sys.excepthook

    def show_and_abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        abort_at_exit()

    sys.excepthook = show_and_abort
    return MPI


def abort_at_exit() -> None:
    """A rank that exits waits in MPI_Finalize for all the others. After a failure they may never come."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
