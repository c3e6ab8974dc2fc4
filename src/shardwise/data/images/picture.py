"""Decodes an image file to upright RGB, by its content and not its name."""

import contextlib
import functools
import re
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from shardwise.data.files.finding import unreadable
from shardwise.data.images import jpeg
from shardwise.data.images.depth import to_rgb
from shardwise.data.images.transform import Pixels

_MOST_SCANS = 500  # Each is a pass over the whole image. Encoders write about ten.
_LOST_PIXELS = re.compile(r"premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
# For each EXIF orientation: whether to swap the axes, and then the directions of rows and columns.
_AS_STORED = (False, 1, 1)
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Picture:
    """Its size is known before a JPEG is decoded, so that the decoder may be asked for less."""

    def __init__(self, path: str, max_value: float | None = None) -> None:
        self._path, self._max_value = path, max_value
        self._jpeg = _read_if_jpeg(path)
        size = jpeg.plain_size(self._jpeg) if self._jpeg else None
        if size and size[0] * size[1] <= _most_pixels():
            self._stored_size, self._turn = size, _AS_STORED
        else:
            self._consult_pillow()
        self.width, self.height = self._stored_size[:: -1 if self._turn[0] else 1]

    def pixels(self, shrink: int = 1, rows: int | None = None) -> Pixels:
        """A JPEG comes `shrink` (1, 2, 4 or 8) times smaller, and is undefined after the first `rows`."""
        swaps, down, across = self._turn
        if rows is None or swaps or down < 0:
            rows = self._stored_size[1]
        pixels = self._decoded if self._jpeg is None else self._decode_jpeg(self._jpeg, shrink, rows)
        return (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across]

    def _consult_pillow(self) -> None:
        with self._opened() as image:
            if self._jpeg and image.info.get("progressive") and self._jpeg.count(b"\xff\xda") > _MOST_SCANS:
                raise ValueError(f"it has over {_MOST_SCANS} scans, and may be a decompression bomb")
            if not self._jpeg or image.mode not in ("RGB", "L"):
                self._jpeg, self._decoded = None, to_rgb(image, self._max_value)
            # After decoding, since Pillow turns a TIFF itself.
            self._stored_size, self._turn = image.size, _UPRIGHT.get(_orientation(image), _AS_STORED)

    def _decode_jpeg(self, data: bytes, shrink: int, rows: int) -> Pixels:
        width, height = self._stored_size
        try:
            return jpeg.decode(data, height, width, shrink, rows)
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise unreadable(self._path, error) from None
        with self._opened() as image:  # Pillow puts up with harmless faults, such as stray bytes.
            return to_rgb(image, None)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(self._path, formats=_formats()) as image:
                if image.width * image.height > (limit := _most_pixels()):
                    raise ValueError(
                        f"its {image.width:,}×{image.height:,} pixels exceed PIL.Image.MAX_IMAGE_PIXELS "
                        f"({limit:,}), so it may be a decompression bomb"
                    )
                yield image
        except MemoryError:
            raise
        except UnidentifiedImageError:
            raise unreadable(self._path, ValueError("it is no image of a format that Pillow knows")) from None
        except Exception as error:  # Pillow's decoders raise errors of a dozen types.
            raise unreadable(self._path, error) from None


def _read_if_jpeg(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            if file.read(3) != b"\xff\xd8\xff":
                return None
            file.seek(0)
            return file.readall()
    except OSError as error:
        raise unreadable(path, error) from None


def _most_pixels() -> float:
    return Image.MAX_IMAGE_PIXELS or np.inf


def _orientation(image: Image.Image) -> int:
    """Viewers show an image as it is stored if its metadata is broken."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


@functools.cache
def _formats() -> list[str]:
    """All but those that are programs."""
    Image.preinit()  # So that the common ones are tried first.
    Image.init()
    return sorted((name for name in Image.ID if name not in ("EPS", "WMF")), key=lambda name: name != "JPEG")
