"""Finds a rank that has exited with status 0 while others wait for it to join the job.

Ranks that have joined watch each other. Until then only a launcher can tell an exit from a slow start, and
an exit is a fault only if some rank waits: ranks that never connect may end when they like.
"""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from shardwise.comm import launchers
from shardwise.comm.launchers import load_mpi
from shardwise.launch.failures import Failure

_NAME = "shardwise-early-exit"
_LOOKUP_SECONDS = 0.5


def failure(waiting: int, exited: int) -> Failure:
    return Failure(
        f"Rank {waiting}",
        f"waited for rank {exited}, which exited with status 0 before it called sw.distribute or sw.connect. "
        "Every rank must make that call. If there is nothing to do, let all ranks exit",
    )


def mark_joining(folder: Path, rank: int, size: int) -> None:
    """For a rank under the agent: keeps a file in `folder` while it waits for the others to join."""

    @contextlib.contextmanager
    def marked() -> Iterator[None]:
        marker = folder / f"{rank}.joining"
        with contextlib.suppress(OSError):  # The disk is full.
            marker.touch()
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)

    launchers.watch_joining(size, marked)


def joining(folder: Path) -> list[int]:
    """For the agent: this host's ranks that are waiting."""
    return sorted(int(path.stem) for path in folder.glob("*.joining"))


def watch_through_mpi(rank: int, size: int, fail: Callable[[Failure], object]) -> None:
    """For a rank under mpirun, which may be on a host that has no launcher.

    A rank that ends without having joined starts MPI, since the others would wait in `MPI_Init` for ever.
    It leaves its number with MPI's name service, where they look while they wait.
    """
    process, has_joined = os.getpid(), threading.Event()

    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        mpi, done = load_mpi(), threading.Event()

        def look() -> None:
            while not done.wait(_LOOKUP_SECONDS):
                with contextlib.suppress(mpi.Exception):  # Nobody has published it.
                    fail(failure(rank, int(mpi.Lookup_name(_NAME))))

        thread = threading.Thread(target=look, name=_NAME, daemon=True)
        thread.start()
        try:
            yield
            has_joined.set()
        finally:
            done.set()
            thread.join()

    def publish() -> None:
        if os.getpid() != process or has_joined.is_set() or size == 1:
            return
        sys.stdout.flush()
        from mpi4py import MPI

        if MPI.Is_initialized() and not MPI.Is_finalized():
            with contextlib.suppress(MPI.Exception):  # Another rank has published it.
                MPI.Publish_name(_NAME, str(rank))

    launchers.watch_joining(size, watched)
    atexit.register(publish)  # Before the script's handlers, and so called after them and its threads.
