"""What this host has to offer, found without importing torch."""

from pathlib import Path

import psutil

MOST_CPU_RANKS = 8
"""Beyond this, cores serve small work better as threads of a rank than as more ranks."""

# A container sees its own control group at the root of the mount. Version 2, then version 1.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int:
    """In bytes, capped by a container's limit."""
    limits = [path.read_text().strip() for path in map(Path, _MEMORY_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(each) for each in limits if each.isdecimal())])


def available_memory() -> int:
    """The bytes that could be had without swapping."""
    return min(psutil.virtual_memory().available, total_memory())
