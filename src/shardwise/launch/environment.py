"""The settings that a rank starts with: its share of the cores, and the allocator's."""

import os
import socket

from shardwise.comm import heap
from shardwise.comm.cores import usable_cores

_ALLOCATOR = {
    # Torch then backs large tensors with huge pages. Without them, page faults on
    # freshly allocated buffers take a large part of every step.
    "THP_MEM_ALLOC_ENABLE": "1",
    **heap.KEEPING,
}


def rank_environment(local_ranks: int) -> dict[str, str]:
    """The variables to add for each of `local_ranks` ranks on this host. The user's own win."""
    return _unset({"OMP_NUM_THREADS": str(max(1, usable_cores() // local_ranks)), **_ALLOCATOR})


def loopback_environment() -> dict[str, str]:
    """The variables that keep Gloo's and NCCL's sockets off the network. The user's own win."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            return _unset({"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name})
    return {}


def _unset(settings: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if name not in os.environ}
