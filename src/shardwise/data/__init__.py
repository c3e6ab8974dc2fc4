"""Readers of data files, and batches that do not depend on the number of ranks."""

import importlib
from typing import TYPE_CHECKING

from shardwise._utils.wording import install_line
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from shardwise.data.image_transform import ImageTransform
    from shardwise.data.images import ImageFiles
    from shardwise.data.sampler import ShardSampler
    from shardwise.data.text import TextBlocks
    from shardwise.data.tfrecord import TFRecords
    from shardwise.data.video import VideoClips

__all__ = ["ImageFiles", "ImageTransform", "ShardSampler", "TFRecords", "TextBlocks", "VideoClips"]

# Each is loaded at its first use, since some need an extra: the one that their module is named after.
_LAZY = {
    "ImageFiles": "images",
    "ImageTransform": "image_transform",
    "ShardSampler": "sampler",
    "TFRecords": "tfrecord",
    "TextBlocks": "text",
    "VideoClips": "video",
}
_MODULES_OF_EXTRAS = ("PIL", "simplejpeg", "google", "google_crc32c", "av")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'shardwise.data' has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"shardwise.data.{_LAZY[name]}"), name)
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] not in _MODULES_OF_EXTRAS:
                raise
            extra = _LAZY[name]
            raise UsageError(f"{name} needs the {extra} extra. Run: {install_line(extra)}") from None

    def __dir__() -> list[str]:
        return __all__
