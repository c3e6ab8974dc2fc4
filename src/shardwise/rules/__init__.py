"""Sharding rules: what may be split in each operator, and what each rank then runs.

`__all__` is what a user needs to write one. The three other names apply the rules to a graph, and may change.
"""

from shardwise.rules import ops as _ops  # noqa: F401  (fills the registry)
from shardwise.rules.call import Call
from shardwise.rules.decomposition import decompose as decompose
from shardwise.rules.local import Share
from shardwise.rules.local import local_call as local_call
from shardwise.rules.notation import parse
from shardwise.rules.propagation import sites as sites
from shardwise.rules.registry import register

__all__ = ["Call", "Share", "parse", "register"]
