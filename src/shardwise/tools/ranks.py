"""Lets a command run on several ranks: it joins the job that it is in, or starts one of itself."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from shardwise._utils.host import MOST_CPU_RANKS, available_memory, count_gpus, usable_cores
from shardwise._utils.units import format_bytes
from shardwise.comm.launchers import launched
from shardwise.errors import ShardwiseError, UsageError

RANK_BYTES = 200 << 20
"""About what a process takes once it has imported torch."""


def in_job() -> bool:
    """Whether a launcher started this command as one of its ranks."""
    if os.environ.get("SHARDWISE_BACKEND") == "threads":
        return threading.current_thread() is not threading.main_thread()
    launch = launched()
    is_interactive_shell = launch.launcher == "srun" and launch.size == 1
    return launch.launcher != "python" and not is_interactive_shell


def count_devices(backend: str | None) -> tuple[int, bool]:
    """The default number of ranks, and whether they will be on GPUs."""
    gpus = count_gpus() if backend in (None, "nccl") else 0
    return gpus or min(usable_cores(), MOST_CPU_RANKS), gpus > 0


def start_ranks(ranks: int, backend: str | None, strategy: str | None = None) -> NoReturn:
    """Runs this very command line under `shardwise run`, and exits with the job's status."""
    from shardwise.launch.job import Script
    from shardwise.launch.launcher import launch

    if ranks * RANK_BYTES > (available := available_memory()):
        raise UsageError(
            f"{ranks:,} ranks need about {format_bytes(ranks * RANK_BYTES)} just to start, and "
            f"{format_bytes(available)} is available. Ask for fewer with --ranks."
        )
    # Or a file such as random.py in the user's folder would stand in for a module that the ranks import.
    os.environ["PYTHONSAFEPATH"] = "1"
    itself = Script("shardwise", tuple(sys.argv[1:]), is_module=True)
    raise SystemExit(launch(itself, ranks, strategy=strategy, backend=backend))


def check_size(asked: int | None, world_size: int) -> None:
    if asked not in (None, world_size):
        raise UsageError(
            f"The launcher started {world_size} ranks, but the command asks for {asked}. "
            "Under a launcher, leave the number of ranks to it."
        )


@contextmanager
def as_rank() -> Iterator[None]:
    """Makes an error this rank's exit message, which `shardwise run` shows once, not once for each rank."""
    from shardwise.comm.launchers import abort_at_exit

    try:
        yield
    except ShardwiseError as error:
        abort_at_exit()
        raise SystemExit(f"Error: {error}") from error
    except OSError:
        abort_at_exit()
        raise
