"""Joins the job, on the backend that was asked for or the fastest that fits."""

import math
import os

import torch
import torch.distributed as dist

from shardwise._requirements import REINSTALL_TORCH
from shardwise.comm import BACKENDS, DEFAULT_TIMEOUT
from shardwise.comm.communicator import Communicator
from shardwise.comm.engines.nccl import has_a_gpu_each
from shardwise.comm.engines.segments import SUPPORTED as SHM_SUPPORTED
from shardwise.comm.group import Group
from shardwise.comm.mpi_runtime import has_mpi, load_mpi, started_by_mpi
from shardwise.comm.tickets import serving
from shardwise.comm.world import current_world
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
    group = Group(world, range(world.size), timeout)
    if backend is None:
        backend = "threads" if world.job.shared is not None else os.environ.get("SHARDWISE_BACKEND")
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


def _fastest(group: Group) -> str:
    world = group.world
    if torch.cuda.is_available() and dist.is_nccl_available():
        serving.ticket = group.issue("connect()", "/choice")
        if has_a_gpu_each(group):
            return "nccl"
    if world.local_size < world.size and started_by_mpi() and has_mpi():
        return "mpi"
    return "shm" if SHM_SUPPORTED else "gloo"
