"""What operators and collectives cost on a cluster."""

import os
from pathlib import Path

from shardwise.cost.cluster import PRESETS, Cluster, read_cluster
from shardwise.errors import UsageError

__all__ = ["Cluster", "load_cluster"]


def load_cluster(spec: str | os.PathLike[str] | Cluster) -> Cluster:
    """A preset by name, `"local"` for this machine, or the path of a TOML or JSON file."""
    if isinstance(spec, Cluster):
        return spec
    if isinstance(spec, str) and spec.lower() in PRESETS:
        return PRESETS[spec.lower()]
    if isinstance(spec, str) and spec.lower() == "local":
        from shardwise.cost.local import this_machine  # Only this needs torch.

        return this_machine()
    if not isinstance(spec, str | os.PathLike) or not os.path.exists(path := os.path.expanduser(spec)):
        shown = os.fspath(spec) if isinstance(spec, os.PathLike) else spec
        raise UsageError(
            f"There is no cluster {shown!r}. Give {', '.join(PRESETS)}, local, or a TOML or JSON file."
        )
    return read_cluster(Path(path))
