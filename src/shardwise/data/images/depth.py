"""Brings an image's values to 8 bits.

The value that is white follows from the file's type or from `max_value=`, and never from the pixels, so all
images of one type share a scale. An image whose values contradict that scale is refused.
"""

import re

import numpy as np
from PIL import ExifTags, Image

from shardwise.data.images.transform import Pixels

_WHITE_16 = 0xFFFF
_DARKEST = 1 / 16  # Of white. Data of 8, 10 or 12 bits that is stored in 16 stays below this.
_SIGNED, _WHITE_IS_ZERO = 2, 0  # Values of TIFF's SampleFormat and PhotometricInterpretation.


def to_rgb(image: Image.Image, max_value: float | None) -> Pixels:
    """Takes an image that is not yet loaded, since loading forgets how it was stored."""
    is_signed = _tiff_tag(image, ExifTags.Base.SampleFormat) == _SIGNED
    if is_signed or image.mode.startswith(("I", "F")):  # Pillow would clip these instead of scaling them.
        grey = np.asarray(image)
        grey = _scaled(grey.view(np.int8) if image.mode == "L" else grey, image, max_value)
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


def _scaled(grey: np.ndarray, image: Image.Image, max_value: float | None) -> Pixels:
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
