"""Lightning on any number of ranks."""

from shardwise._utils.extras import needs_extra

with needs_extra("lightning", "sw.lightning"):
    from shardwise.lightning import checkpoints
    from shardwise.lightning.checkpoints import read_checkpoint
    from shardwise.lightning.strategy import Strategy

__all__ = ["Strategy", "read_checkpoint"]

checkpoints.extend_load_from_checkpoint()
