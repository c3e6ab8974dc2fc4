"""Sharding rules: what may be split in each operator, and what each rank then runs."""

from shardwise.rules import ops as _ops  # noqa: F401  (fills the registry)
from shardwise.rules.call import Call
from shardwise.rules.local import Share
from shardwise.rules.registry import register
from shardwise.rules.rule import parse

__all__ = ["Call", "Share", "parse", "register"]
