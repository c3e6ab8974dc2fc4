"""Where a model's first values come from: files, an initialisation, or the model as it was built."""

from shardwise.store.origin.origin import Origin

__all__ = ["Origin"]
