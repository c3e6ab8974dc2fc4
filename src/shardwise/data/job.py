"""This rank's place in the job, found without waiting for the other ranks."""

import torch
import torch.distributed as dist

from shardwise._utils.host import usable_cores
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.launchers import launched
from shardwise.comm.world import current_world, has_joined

_MOST_THREADS = 16


def global_place() -> tuple[int, int]:
    """The rank among all hosts, and the world size."""
    if has_joined():
        world = current_world(DEFAULT_TIMEOUT)
        return world.rank, world.size
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launch = launched()
    return launch.rank, launch.size


def decoding_threads() -> int:
    """This rank's share of the host's cores. torch's own count will not do alone: torchrun sets it to 1."""
    neighbours = current_world(DEFAULT_TIMEOUT).local_size if has_joined() else 1
    return min(_MOST_THREADS, max(torch.get_num_threads(), usable_cores() // neighbours))
