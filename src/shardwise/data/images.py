"""Labelled images, each decoded to upright 8-bit RGB by its content and not its name.

[Note: the value of white] It follows from the file's type or from `max_value=`, and never from the pixels, so
all images of one type share a scale. An image whose values contradict that scale is refused.
"""

import contextlib
import functools
import io
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from shardwise._utils.arguments import check_callable
from shardwise.data.files import Path, unreadable
from shardwise.data.image_transform import ImageTransform, Pixels, Planes
from shardwise.data.labels import check_list_arguments, class_folders, read_list
from shardwise.data.reader import FastPath, Reader
from shardwise.errors import UsageError


class ImageFiles(Reader):
    """Gives `(image, label)`. The image is upright RGB, as a uint8 tensor of shape (3, H, W).

    Args:
        root: A folder with a folder for each class, or with `file_list`, what its names are relative to.
        file_list: A text file with lines of `name label`.
        transform: Is given the image's tensor. An `ImageTransform` is the fastest.
        encoding: Of a list with no byte-order mark. By default UTF-8.
        columns: The titles of the name and the label in the list's header.
        extensions: Of the files to read in class folders. All others are then left out.
        max_value: The value of white in images that are not of 8 unsigned bits, such as 4095.
    """

    decodes_in_parallel = True

    def __init__(
        self,
        root: Path | None = None,
        *,
        file_list: Path | None = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        encoding: str | None = None,
        columns: Sequence[str] | None = None,
        extensions: Iterable[str] | None = None,
        max_value: float | None = None,
    ) -> None:
        check_list_arguments(file_list, columns, extensions, 2)
        check_max_value(max_value)
        self._max_value = max_value
        if transform is not None:
            check_callable("transform=", transform, "image")
        self.transform = transform
        self.classes: list[str] | None = None
        """The folders' names, by label."""
        if file_list is not None:
            entries = list(read_list(file_list, root, encoding, columns=columns))
            self.files, self.labels = [entry.file for entry in entries], [entry.label for entry in entries]
        elif root is not None:
            self.files, self.labels, self.classes = class_folders(root, "image", extensions)
        else:
            raise UsageError("ImageFiles needs a folder of class folders, or file_list=.")

    def __len__(self) -> int:
        return len(self.files)

    def fast_path(self) -> FastPath | None:
        """Crops stay uint8, a quarter of the size, until they are normalised straight into the batch."""
        if type(transform := self.transform) is not ImageTransform:
            return None

        def finish(samples: list[tuple[Planes, int]]) -> list[torch.Tensor]:
            crops, labels = zip(*samples, strict=True)
            return [transform.normalise(crops), torch.tensor(labels)]

        return FastPath(lambda index: (self._crop(index, transform), self.labels[index]), finish)

    def _read(self, index: int) -> tuple[Any, int]:
        return ImageDecoder(self.files[index], self._max_value).transformed(self.transform), self.labels[
            index
        ]

    def _crop(self, index: int, transform: ImageTransform) -> Planes:
        return ImageDecoder(self.files[index], self._max_value).crop(transform)


def check_max_value(max_value: object) -> None:
    if max_value is not None and not (isinstance(max_value, Real) and 0 < float(max_value) < np.inf):
        raise UsageError(f"max_value must be a positive number, such as 4095, not {max_value!r}.")


# --- Decoding a file ---

_JPEG_START = b"\xff\xd8\xff"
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


class ImageDecoder:
    """One image file. Its size is known before a JPEG is decoded, so that less may be decoded.

    If its `content` is given, `path` only names it in errors.
    """

    def __init__(self, path: str, max_value: float | None = None, content: bytes | None = None) -> None:
        self._path, self._max_value, self._content = path, max_value, content
        if content is None:
            self._jpeg = _read_if_jpeg(path)
        else:
            self._jpeg = content if content.startswith(_JPEG_START) else None
        size = _plain_jpeg_size(self._jpeg) if self._jpeg else None
        if size and size[0] * size[1] <= _most_pixels():
            self._stored_size, self._orientation = size, _AS_STORED
        else:
            self._open_with_pillow()
        self.width, self.height = self._stored_size[:: -1 if self._orientation[0] else 1]

    def pixels(self, shrink: int = 1, rows: int | None = None) -> Pixels:
        """A JPEG comes `shrink` (1, 2, 4 or 8) times smaller, and is undefined after the first `rows`."""
        swaps, down, across = self._orientation
        if rows is None or swaps or down < 0:
            rows = self._stored_size[1]
        pixels = self._decoded if self._jpeg is None else self._decode_jpeg(self._jpeg, shrink, rows)
        return (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across]

    def crop(self, transform: ImageTransform) -> Planes:
        return transform.crop(self.height, self.width, self.pixels)

    def transformed(self, transform: Callable[[torch.Tensor], Any] | None) -> Any:
        if type(transform) is ImageTransform:
            return transform.normalise([self.crop(transform)])[0]
        image = torch.from_numpy(np.array(self.pixels().transpose(2, 0, 1), order="C"))
        return transform(image) if transform else image

    def _open_with_pillow(self) -> None:
        with self._opened() as image:
            if self._jpeg and image.info.get("progressive") and self._jpeg.count(b"\xff\xda") > _MOST_SCANS:
                raise ValueError(f"it has over {_MOST_SCANS} scans, and may be a decompression bomb")
            if not self._jpeg or image.mode not in ("RGB", "L"):
                self._jpeg, self._decoded = None, _to_rgb(image, self._max_value)
            # After decoding, since Pillow turns a TIFF itself.
            self._stored_size, self._orientation = image.size, _UPRIGHT.get(_orientation(image), _AS_STORED)

    def _decode_jpeg(self, data: bytes, shrink: int, rows: int) -> Pixels:
        width, height = self._stored_size
        try:
            return _decode_jpeg_rows(data, height, width, shrink, rows)
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise unreadable(self._path, error) from None
        with self._opened() as image:  # Pillow puts up with harmless faults, such as stray bytes.
            return _to_rgb(image, None)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        source = self._path if self._content is None else io.BytesIO(self._content)
        try:
            with Image.open(source, formats=_formats()) as image:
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
            if file.read(3) != _JPEG_START:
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


# --- Scaling values to 8 bits ---

_WHITE_16 = 0xFFFF
_DARKEST = 1 / 16  # Of white. Data of 8, 10 or 12 bits that is stored in 16 stays below this.
_SIGNED, _WHITE_IS_ZERO = 2, 0  # Values of TIFF's SampleFormat and PhotometricInterpretation.


def _to_rgb(image: Image.Image, max_value: float | None) -> Pixels:
    """Takes an image that is not yet loaded, since loading forgets how it was stored."""
    is_signed = _tiff_tag(image, ExifTags.Base.SampleFormat) == _SIGNED
    if is_signed or image.mode.startswith(("I", "F")):  # Pillow would clip these instead of scaling them.
        grey = np.asarray(image)
        grey = _scaled_to_8_bits(grey.view(np.int8) if image.mode == "L" else grey, image, max_value)
        return np.repeat(grey[..., None], 3, axis=2)
    has_16_bits = _has_16_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
    pixels = np.asarray(image.convert("RGB"))
    if image.mode == "RGBA" and (pixels == pixels[0, 0]).all() and np.ptp(np.asarray(image)[..., 3]):
        raise ValueError(
            "it is of one colour, and its picture lies in its transparency, which is dropped. Save it on a "
            "background"
        )
    if has_16_bits and max_value != _WHITE_16 and (max_value or pixels.max() < 256 * _DARKEST):
        raise ValueError(
            "it has several channels of 16 bits, of which Pillow keeps the upper 8, so it would come out too "
            f"dark. Save it with 8 bits, or if white is {_WHITE_16}, pass max_value={_WHITE_16}"
        )
    return pixels


def _scaled_to_8_bits(grey: np.ndarray, image: Image.Image, max_value: float | None) -> Pixels:
    white, least, most = max_value or _white_of(image), grey.min(), grey.max()
    if not (least >= 0 and np.isfinite(most)):
        raise ValueError(f"its values run from {least:g} to {most:g}, but black is 0. Save it with 8 bits")
    loses_nothing = white <= 255 and grey.dtype.kind != "f"
    is_too_dark = max_value is None and not loses_nothing and 0 < most < white * _DARKEST
    if most > white or is_too_dark:
        raise ValueError(
            f"its largest value is {most:g} where white would be {white:g}, so its scale is unknown. Pass "
            "the value of white as max_value="
        )
    levels = np.minimum(grey.astype(np.float64) * 256 / white, 255).astype(np.uint8)
    is_inverted = _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return ~levels if is_inverted else levels


def _white_of(image: Image.Image) -> int:
    if image.mode == "F":
        return 1
    if image.mode.startswith("I;16"):
        return (1 << (_tiff_tag(image, ExifTags.Base.BitsPerSample) or 16)) - 1
    # Pillow scales a PGM by its header. Signed and 32-bit integers have no white, so they stay as they are.
    return _WHITE_16 if image.format == "PPM" else 255


def _has_16_bits(image: Image.Image) -> bool:
    """Pillow has no mode for colour of 16 bits. Its decoder's raw mode, or a PPM's maximum, shows them."""
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "PPM") else None
    decoding = str(tiles[0][3]) if tiles else ""
    return (
        bool(re.search(f";16B|{_WHITE_16}", decoding)) or _tiff_tag(image, ExifTags.Base.BitsPerSample) == 16
    )


def _tiff_tag(image: Image.Image, tag: int) -> int | None:
    """Its value for the first channel."""
    value = getattr(image, "tag_v2", {}).get(tag)
    return value[0] if isinstance(value, tuple) else value


# --- Decoding no more of a JPEG than is needed ---

_BASELINE, _RESTARTS, _SCAN, _METADATA = 0xC0, 0xDD, 0xDA, 0xE1
_MOST_SEGMENTS = 256
_JPEG_BLOCK_ROWS = 16  # The rows that are coded together, at most.
_UNREAD_ROWS = re.compile(r"extraneous bytes before marker 0xd9")


def _decode_jpeg_rows(data: bytes, height: int, width: int, shrink: int, rows: int) -> Pixels:
    """The image, `shrink` times smaller. Of its `height` rows, only the first `rows` need be right.

    Raises ValueError at any fault, even a harmless one.
    """
    shape = (-(-height // shrink), -(-width // shrink), 3)
    pixels = np.empty(shape, np.uint8)
    rows += 3 * shrink  # Colour is interpolated from the rows below.
    rows = -(-rows // _JPEG_BLOCK_ROWS) * _JPEG_BLOCK_ROWS
    # The decoder cannot crop, but it believes a header that says that the image ends sooner.
    at = _offset_of_height(data) if rows < height else None
    if at is not None:
        data, height = b"".join([data[:at], rows.to_bytes(2), memoryview(data)[at + 2 :]]), rows
    least = {"min_height": -(-height // shrink), "min_width": shape[1]} if shrink > 1 else {}
    try:
        simplejpeg.decode_jpeg(data, buffer=pixels, **least)
    except ValueError as error:
        if at is None or not _UNREAD_ROWS.search(str(error)):  # That complaint comes after the last row.
            raise
    return pixels


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Width and height, if the header holds nothing that takes Pillow to understand, such as a rotation."""
    found = _jpeg_segments(data)
    if _BASELINE not in found or _METADATA in found:
        return None
    height, width, channels = struct.unpack_from(">HHB", data, found[_BASELINE] + 5)
    return (width, height) if channels in (1, 3) and width and height else None


def _offset_of_height(data: bytes) -> int | None:
    """None unless the rows come one after another, in a single run that has all the channels."""
    found = _jpeg_segments(data)
    if _RESTARTS in found or not found.keys() >= {_BASELINE, _SCAN}:
        return None
    return found[_BASELINE] + 5 if data[found[_SCAN] + 4] == data[found[_BASELINE] + 9] else None


def _jpeg_segments(data: bytes) -> dict[int, int]:
    """Where each kind of segment starts, up to the first scan. Nothing, if the header is irregular."""
    at, found = 2, {}
    for _ in range(_MOST_SEGMENTS):
        if len(header := data[at : at + 10]) < 10 or header[0] != 0xFF:
            break
        found[header[1]] = at
        if header[1] == _SCAN:
            return found
        at += 2 + int.from_bytes(header[2:4])
    return {}
