"""Where ranks sit, and how a tensor lies across them.

Importing this package does not import torch. The modules `local` and `execute`, which handle tensors, do.
"""

from shardwise.layout.placement import Layout, Mesh, Partial, Placement, Replicate, Shard, chunk
from shardwise.layout.search import Move, Step, redistribution
from shardwise.layout.shapes import Box, canonical, check_layout, describe, fits, local_boxes, local_shape

__all__ = [
    "Box",
    "Layout",
    "Mesh",
    "Move",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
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
