"""One rank's shard of a model's parameters, gradients and optimizer state."""
