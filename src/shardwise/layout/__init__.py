"""Where ranks sit, and how a tensor lies across them.

Importing this package does not import torch. The modules `local` and `execute`, which handle tensors, do.
"""

from shardwise.layout.mesh import Mesh
from shardwise.layout.placement import Layout, Partial, Placement, Replicate, Shard, chunk
from shardwise.layout.search import redistribution
from shardwise.layout.shapes import Box, canonical, check_layout, describe, fits, local_boxes, local_shape
from shardwise.layout.steps import Move, Step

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
