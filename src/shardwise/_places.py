"""Where Shardwise keeps what it can make again: indexes, plans and calibrations."""

import os
from pathlib import Path


def cache_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardwise")
    return Path(os.path.expanduser(os.environ.get("SHARDWISE_CACHE") or cache)).absolute()
