"""The parts of `shardwise bench`. Only `sweep` may be imported without torch."""
