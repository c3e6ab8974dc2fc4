"""How many of this host's cores a process may use. It needs no torch."""

import math
import os
from pathlib import Path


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
