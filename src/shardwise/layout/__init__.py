"""Where ranks sit, and how a tensor lies across them.

Importing this package does not import torch. The modules `local` and `execute`, which handle tensors, do.
"""

from shardwise.layout.placement import (
    Box,
    Layout,
    Mesh,
    Partial,
    Placement,
    Replicate,
    Shard,
    canonical,
    check_layout,
    chunk,
    describe,
    fits,
    local_boxes,
    local_shape,
)
from shardwise.layout.search import Move, Step, redistribution
from shardwise.layout.shard_spec import ShardSpec

__all__ = [
    "Box",
    "Layout",
    "Mesh",
    "Move",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "ShardSpec",
    "Step",
    "canonical",
    "check_layout",
    "chunk",
    "describe",
    "fits",
    "local_boxes",
    "local_shape",
    "redistribution",
]
