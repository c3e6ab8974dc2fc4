"""Trainer, its subclasses and TRL's trainers, on any number of ranks."""

from shardwise._utils.extras import needs_extra

with needs_extra("hf", "sw.hf"):
    from shardwise.hf.trainer import distributed

__all__ = ["distributed"]
