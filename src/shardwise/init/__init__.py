"""Where a model's first values come from: files, an initialisation, or the model as it was built."""

from shardwise.init.source import WeightSource

__all__ = ["WeightSource"]
