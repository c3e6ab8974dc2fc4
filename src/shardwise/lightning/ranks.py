"""Starts or joins the job, with Lightning's launcher or under any other."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch.strategies import launchers

from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import connect
from shardwise.comm.launchers import launched
from shardwise.comm.transports.segments import SUPPORTED as SHM_SUPPORTED
from shardwise.comm.world import current_world
from shardwise.errors import UsageError
from shardwise.launch.job import loopback_environment
from shardwise.lightning.hooks import require

_A_WEEK = 7 * 24 * 3600


def choose_launcher(environment: ClusterEnvironment, devices: Sequence[torch.device], nodes: int) -> Any:
    """Lightning's, unless another has started the ranks. That one's count then holds, and not `devices`."""
    if devices[0].type not in ("cpu", "cuda"):
        raise UsageError(
            f"Shardwise runs on CPUs and CUDA, not on {devices[0].type}. Pass accelerator='cpu'."
        )
    if devices[0].type == "cuda" and [each.index for each in devices] != list(range(len(devices))):
        raise UsageError(
            "Shardwise gives the ranks the first GPUs that they see. Choose others with "
            "CUDA_VISIBLE_DEVICES, and give devices= a number."
        )
    if launched().launcher != "python" or len(devices) * nodes == 1:
        return None
    require(launchers, "_SubprocessScriptLauncher")
    if nodes == 1:
        os.environ.update(loopback_environment())
    return launchers._SubprocessScriptLauncher(environment, len(devices), nodes)


def place_of(environment: ClusterEnvironment, devices: int, nodes: int) -> dict[str, str]:
    """torchrun's variables for a rank of Lightning's launcher, which sets only some of them."""
    variables = {
        "RANK": environment.node_rank() * devices + environment.local_rank(),
        "WORLD_SIZE": devices * nodes,
        "LOCAL_RANK": environment.local_rank(),
        "LOCAL_WORLD_SIZE": devices,
    }
    return {name: str(value) for name, value in variables.items()}


def default_backend(device: torch.device) -> str | None:
    """Keeps `accelerator="cpu"` off the GPUs."""
    if device.type == "cpu" and torch.cuda.is_available() and "SHARDWISE_BACKEND" not in os.environ:
        return "shm" if SHM_SUPPORTED else "gloo"
    return None


@functools.cache
def join(backend: str | None, timeout: float) -> Communicator:
    """For what the ranks agree on. It is needed before a run exists, and after the Trainer has returned."""
    comm = connect(backend, timeout=timeout)
    if comm.backend == "threads" and comm.world_size > 1:
        raise UsageError("Lightning keeps one rank for a process, so ranks cannot be threads. Use 'shm'.")
    return comm


def wait_without_limit(comm: Communicator) -> None:
    """For `prepare_data`, in which one rank may download for hours. A rank that dies is still noticed."""
    with connect(comm.backend, timeout=_A_WEEK) as patient:
        patient.barrier()


def local_and_node_rank(timeout: float) -> tuple[int, int]:
    world = current_world(timeout)
    host = world.hosts[world.rank]
    return world.hosts[: world.rank].count(host), list(dict.fromkeys(world.hosts)).index(host)
