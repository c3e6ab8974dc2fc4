"""Makes our backends known to torch.distributed.

torch calls `add_backends` as it is imported, through an entry point, so a stock program needs no import of
ours. That is why this module imports nothing until a process group is really made.
"""

import functools
from collections.abc import Sequence
from typing import Any

from shardwise.comm import DEFAULT_TIMEOUT

# DeviceMesh tells threads apart only under the name "threaded".
TORCH_NAMES = {"shm": "shm", "gloo": "shardwise_gloo", "mpi": "shardwise_mpi", "threads": "threaded"}


def register(backends: Sequence[str] = ("shm", "mpi")) -> None:
    """Offers the backends, and serves `init_process_group("mpi")` too, unless torch was built with MPI.

    That name bypasses torch's table of backends, so serving it changes `is_mpi_available` and the like.
    """
    from shardwise._torch.plugins import stand_in_for_mpi

    add_backends(backends)
    if "mpi" in backends:
        stand_in_for_mpi(_create_for_mpi)


def add_backends(backends: Sequence[str] = ("shm", "mpi")) -> None:
    """Offers them under `TORCH_NAMES`. It adds names to torch's lists, and replaces no backend."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    from shardwise._torch.plugins import add_backend

    for backend in backends:
        add_backend(TORCH_NAMES[backend], functools.partial(_create, backend))


def _create(backend: str, setting: Any, _options: object) -> Any:
    from shardwise.comm import job, process_group

    ranks = setting.global_ranks_in_group
    whole = None if ranks else job.Job(setting.group_rank, setting.group_size, setting.store)
    return process_group.create(backend, TORCH_NAMES[backend], ranks, setting.timeout.total_seconds(), whole)


def _create_for_mpi(ranks: Sequence[int]) -> Any:
    from shardwise.comm import process_group

    return process_group.create("mpi", "mpi", ranks, DEFAULT_TIMEOUT, None)
