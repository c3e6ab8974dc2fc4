"""What operators and collectives cost on a cluster.

Names load on first use, so that a cluster file can be checked before torch is imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise._utils.units import format_bytes, parse_bytes

if TYPE_CHECKING:
    from shardwise.cost.cluster import Cluster, Fabric, Work
    from shardwise.cost.loading import load_cluster
    from shardwise.cost.local import local_cluster
    from shardwise.cost.work import work_of

__all__ = [
    "Cluster",
    "Fabric",
    "Work",
    "format_bytes",
    "load_cluster",
    "local_cluster",
    "parse_bytes",
    "work_of",
]

_HOMES = {
    "Cluster": "cluster",
    "Fabric": "cluster",
    "Work": "cluster",
    "load_cluster": "loading",
    "local_cluster": "local",
    "work_of": "work",
}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
