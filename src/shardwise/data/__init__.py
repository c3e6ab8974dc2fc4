"""Readers of data files, and batches that do not depend on the number of ranks."""

import importlib
from typing import TYPE_CHECKING

from shardwise._utils.extras import needs_extra

if TYPE_CHECKING:
    from shardwise.data.image_transform import ImageTransform
    from shardwise.data.images import ImageFiles
    from shardwise.data.packing import PackedText
    from shardwise.data.sampler import ShardSampler
    from shardwise.data.text import TextBlocks
    from shardwise.data.tfrecord import TFRecords
    from shardwise.data.video import VideoClips
    from shardwise.data.webdataset import WebDataset

__all__ = [
    "ImageFiles",
    "ImageTransform",
    "PackedText",
    "ShardSampler",
    "TFRecords",
    "TextBlocks",
    "VideoClips",
    "WebDataset",
]

# Each is loaded at its first use, since some need an extra: the one that their module is named after.
_LAZY = {
    "ImageFiles": "images",
    "ImageTransform": "image_transform",
    "PackedText": "packing",
    "ShardSampler": "sampler",
    "TFRecords": "tfrecord",
    "TextBlocks": "text",
    "VideoClips": "video",
    "WebDataset": "webdataset",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'shardwise.data' has no attribute {name!r}")
        with needs_extra(_LAZY[name], name):
            return getattr(importlib.import_module(f"shardwise.data.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
