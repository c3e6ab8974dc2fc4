"""A single-device PyTorch script, on any number of ranks, with the single-device result."""

import importlib
from typing import TYPE_CHECKING

from shardwise.errors import (
    BackendUnavailable,
    CaptureError,
    CheckpointError,
    CollectiveMismatch,
    DataError,
    PlanError,
    RankFailed,
    RankLost,
    RankTimeout,
    ShardwiseError,
    ShardwiseWarning,
    UsageError,
)

if TYPE_CHECKING:
    from shardwise import data, planner, rules, sync
    from shardwise import hf as hf
    from shardwise import lightning as lightning
    from shardwise.comm.communicator import Communicator
    from shardwise.comm.connect import connect
    from shardwise.engine.loss import Loss
    from shardwise.graph.trace.experts import Experts
    from shardwise.launch.spawn import spawn
    from shardwise.plan import Plan
    from shardwise.run.distribute import distribute
    from shardwise.run.run import Run
    from shardwise.run.summary import Summary

__all__ = [
    "BackendUnavailable",
    "CaptureError",
    "CheckpointError",
    "CollectiveMismatch",
    "Communicator",
    "DataError",
    "Experts",
    "Loss",
    "Plan",
    "PlanError",
    "RankFailed",
    "RankLost",
    "RankTimeout",
    "Run",
    "ShardwiseError",
    "ShardwiseWarning",
    "Summary",
    "UsageError",
    "connect",
    "data",
    "distribute",
    "planner",
    "rules",
    "spawn",
    "sync",
]

# These need torch, which takes seconds to import, so each is loaded at its first use.
_LAZY = {
    "Communicator": "comm.communicator",
    "connect": "comm.connect",
    "spawn": "launch.spawn",
    "Plan": "plan",
    "distribute": "run.distribute",
    "Experts": "graph.trace.experts",
    "Loss": "engine.loss",
    "Run": "run.run",
    "Summary": "run.summary",
}

# The frameworks are not in `__all__`, since `import *` would then need their extras.
_SUBPACKAGES = ("data", "hf", "lightning", "planner", "rules", "sync")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"shardwise.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardwise.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
