"""Joins the job, on the backend that was asked for or the fastest that fits."""

import math
import os

import torch
import torch.distributed as dist

from shardwise._utils.wording import REINSTALL_TORCH
from shardwise.comm import BACKENDS, DEFAULT_TIMEOUT
from shardwise.comm.communicator import Communicator
from shardwise.comm.launchers import has_mpi, load_mpi, started_by_mpi
from shardwise.comm.transports.segments import SUPPORTED as SHM_SUPPORTED
from shardwise.comm.watchdog import active
from shardwise.comm.world import CommGroup, World, assign_gpus, current_world
from shardwise.errors import BackendUnavailable, UsageError


def connect(backend: str | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> Communicator:
    """A communicator of all the job's ranks. Every rank must call it, and may call it many times.

    Args:
        backend: "shm", "gloo", "mpi", "nccl" or "threads". By default the launcher's `--backend`,
            else the fastest that fits.
        timeout: Seconds that a rank waits for the others before it says who is missing.
    """
    check_request(backend, timeout)
    world = current_world(timeout)
    group = CommGroup(world, range(world.size), timeout)
    if backend is None:
        backend = _launchers_backend(world)
        backend = check_available(backend) if backend else _fastest(group)
    return Communicator(group, backend)


def check_request(backend: str | None, timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if backend is not None:
        check_available(backend)


def check_available(backend: str) -> str:
    if backend not in BACKENDS:
        raise UsageError(f"Unknown backend {backend!r}. Use one of {', '.join(BACKENDS)}.")
    if backend == "shm" and not SHM_SUPPORTED:
        raise BackendUnavailable("The shm backend needs Linux. Use backend='gloo'.")
    if backend == "mpi" and not has_mpi():
        load_mpi()
    if backend == "nccl" and not dist.is_nccl_available():
        raise BackendUnavailable(
            f"The nccl backend needs a CUDA build of torch, and this is {torch.__version__}. "
            f"To get one, run: {REINSTALL_TORCH}"
        )
    if backend == "nccl" and not torch.cuda.is_available():
        raise BackendUnavailable(
            "The nccl backend needs a GPU, and torch sees none. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or use backend='shm' to run on the CPU."
        )
    return backend


def check_cpu_is_meant(backend: str | None) -> None:
    """For a model that is about to train on the CPU, after `connect(backend)`: refuses to leave GPUs idle."""
    world = current_world(DEFAULT_TIMEOUT)
    if not (backend or _launchers_backend(world)) and world.gpus and world.gpus.obstacle:
        on_cpu = "shm" if SHM_SUPPORTED else "gloo"
        raise UsageError(
            f"The job sees a GPU, but the model would train on the CPU. {world.gpus.obstacle}. "
            f"To train on the CPU, pass backend={on_cpu!r} or --backend {on_cpu}. "
            "To let ranks share a GPU, move the model there before sw.distribute."
        )


def _launchers_backend(world: World) -> str | None:
    return "threads" if world.job.shared is not None else os.environ.get("SHARDWISE_BACKEND")


def _fastest(group: CommGroup) -> str:
    world = group.world
    active.sequenced = group.issue("connect()", "/choice")
    if assign_gpus(group).device is not None:
        return "nccl"
    if world.local_size < world.size and started_by_mpi() and has_mpi():
        return "mpi"
    return "shm" if SHM_SUPPORTED else "gloo"
