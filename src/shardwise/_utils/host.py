"""This host's cores, memory and GPUs, and how this process frees memory. Nothing here imports torch."""

import ctypes
import gc
import math
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from shardwise.errors import ShardwiseError

# --- Cores ---


def usable_cores() -> int:
    """The cores that this process may use: its affinity, capped by a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Round down: threads beyond the quota get the whole group throttled.
    return max(1, math.floor(min(cores, cpu_quota())))


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest quota, in cores, on this process's control group or any above it."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return math.inf
    quota = math.inf
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controller.
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            quota = min(quota, *(_quota_of(mount / controllers / each) for each in (group, *group.parents)))
    return quota


def _quota_of(group: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (word for name in files for word in (group / name).read_text().split())
        except OSError:
            continue
        if quota not in ("max", "-1"):
            return int(quota) / int(period)
    return math.inf


# --- The host's capacity ---

MOST_CPU_RANKS = 8
"""Beyond this, small work runs better on more threads for each rank than on more ranks."""

# A container sees its own control group at the root of the mount. Version 2, then version 1.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int:
    """In bytes, capped by a container's limit."""
    limits = [path.read_text().strip() for path in map(Path, _MEMORY_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(each) for each in limits if each.isdecimal())])


def available_memory() -> int:
    """The bytes that could be had without swapping."""
    return min(psutil.virtual_memory().available, total_memory())


# --- This process's memory, and the GPUs ---

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and WSL's.


def own_memory() -> tuple[int, str]:
    """The bytes that this process holds, and the name of the measure.

    PSS splits each shared page among its users, so it adds up over ranks. RSS would count it in each.
    """
    if sys.platform == "linux":
        return psutil.Process().memory_full_info().pss, "PSS"
    return psutil.Process().memory_info().rss, "RSS"


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DRIVERS))


def count_gpus() -> int:
    """The GPUs that torch can use. Another process asks, since this one may yet fork a launcher."""
    if not has_gpu_driver():
        return 0
    question = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(question, capture_output=True)
    if answer.returncode:
        raise ShardwiseError("Torch failed as it counted the GPUs. To see why, run: shardwise doctor")
    return int(answer.stdout.split()[-1])


# --- glibc's allocator, which keeps freed blocks for speed until memory is short ---

KEEP_FREED_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
"""The variables under which a step reuses the last one's blocks, and has no page faults."""

_MMAP = "MALLOC_MMAP_THRESHOLD_"
_OPTIONS = {_MMAP: -3, "MALLOC_TRIM_THRESHOLD_": -1}  # Their numbers for `mallopt`.
_LARGE = 128 << 10
_reasons_to_map: set[object] = set()
"""While there is one, each large block is a mapping of its own, outside the heap."""


def stop_keeping_freed_blocks() -> None:
    """From now on, large blocks go back to the kernel as they are freed. The user's own variables win.

    A heap that keeps them fragments, and grows to about one and a half times what the tensors take.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    _reasons_to_map.add("memory is short")
    libc = ctypes.CDLL(None)
    for name, option in _OPTIONS.items():
        if os.environ.get(name, KEEP_FREED_BLOCKS[name]) == KEEP_FREED_BLOCKS[name]:
            libc.mallopt(option, _LARGE)
    libc.malloc_trim(0)


@contextmanager
def large_blocks_outside_the_heap() -> Iterator[None]:
    """For work that fills caches while it makes large tensors. The caches' small blocks would lie between
    those, and leave gaps that later steps cannot use."""
    if os.environ.get(_MMAP) != KEEP_FREED_BLOCKS[_MMAP] or platform.libc_ver()[0] != "glibc":
        yield
        return
    _reasons_to_map.add(reason := object())
    ctypes.CDLL(None).mallopt(_OPTIONS[_MMAP], _LARGE)
    try:
        yield
    finally:
        _reasons_to_map.remove(reason)
        if not _reasons_to_map:
            ctypes.CDLL(None).mallopt(_OPTIONS[_MMAP], int(KEEP_FREED_BLOCKS[_MMAP]))


# --- Python's cycle collector ---

_lock = threading.RLock()
_pauses = 0
_was_enabled = False


@contextmanager
def no_collection() -> Iterator[None]:
    """For work that makes millions of objects and few cycles, or inside which no finaliser may run.

    Pauses in several threads may overlap. The collector stays off until the last of them ends.
    """
    global _pauses, _was_enabled
    with _lock:
        if not _pauses:
            _was_enabled = gc.isenabled()
        gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses and _was_enabled:
                gc.enable()
