"""Calibrations in the user's cache: one for each kind of machine, backend and number of ranks on it."""

import hashlib
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

from shardwise._places import cache_folder
from shardwise.cost.cluster import Cluster
from shardwise.cost.files import read_cluster
from shardwise.errors import UsageError


class Saved(NamedTuple):
    backend: str
    device: torch.device
    ranks: int  # on one host
    path: Path

    def read(self) -> Cluster:
        try:
            return read_cluster(self.path)
        except UsageError as error:
            raise UsageError(
                f"{error} Delete it, or run: shardwise calibrate -n {self.ranks} --backend {self.backend}"
            ) from None


def path_for(backend: str, device: torch.device, ranks: int) -> Path:
    return _folder(device) / f"{backend}-{ranks}.json"


def calibrations(*devices: torch.device) -> list[Saved]:
    """The newest first."""
    found = [
        Saved(name[1], device, int(name[2]), path)
        for device in set(devices)
        for path in _folder(device).glob("*.json")
        if (name := re.fullmatch(r"([a-z]+)-([1-9]\d*)", path.stem))
    ]
    return sorted(found, key=lambda each: each.path.stat().st_mtime, reverse=True)


def _folder(device: torch.device) -> Path:
    """Named after the hardware, not the host: nodes may share a home, and containers change their names."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor_name()
    digest = hashlib.blake2b(f"{hardware}, {os.cpu_count()} cores".encode(), digest_size=4).hexdigest()
    return Path(cache_folder(), "clusters", f"{device.type}-{digest}")


def _processor_name() -> str:
    try:
        with open("/proc/cpuinfo") as file:
            return "".join(re.findall(r"^(?:model|model name|CPU part)\s*:.*", file.read(512), re.MULTILINE))
    except OSError:
        return platform.machine()
