"""The parts of `shardwise plan`: from what a user calls a model to a training step on `meta`."""
