"""Loads MPI, and sees to it that one rank's failure ends the job."""

import functools
import importlib.util
import os
import sys
from types import ModuleType, TracebackType

from shardwise._utils.wording import install_line
from shardwise.comm.launchers import launched
from shardwise.errors import BackendUnavailable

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
