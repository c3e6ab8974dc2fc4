"""Counts the bytes that a rank holds."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._torch.autograd import tree_leaves
from shardwise.store.placed import local_part
from shardwise.store.store import Store


def parameter_bytes(store: Store) -> int:
    """Of a copy that ranks have in common, each counts its own rows."""
    total = 0
    for share in store.shares:
        whole, shards = share.whole, (share.axes or store.axes).shards
        total += (share.local if whole is None or (shards and shards.has_shared(whole)) else whole).nbytes
    return total


def gradient_bytes(store: Store) -> int:
    total = 0
    for share in store.shares:
        if (gradient := share.parameter.grad) is None:
            continue
        if share.zero >= 2:
            total += local_part(gradient).nbytes
        else:  # Under ZeRO-1 a rank's rows keep the whole alive.
            total += torch.Size(share.piece).numel() * share.dtype.itemsize
    return total


def optimizer_bytes(store: Store, optimizers: Iterable[Optimizer]) -> int:
    states = [each.state.get(share.parameter) for each in optimizers for share in store.shares]
    return sum(local_part(leaf).nbytes for leaf in tree_leaves(states) if isinstance(leaf, Tensor))


def buffer_bytes(store: Store) -> int:
    return sum(buffer.untyped_storage().nbytes() for buffer in store.model.buffers())


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    # On Linux, getrusage remembers the peak of the process that started this one.
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
