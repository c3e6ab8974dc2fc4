"""Crop, resize, flip and normalise: the usual preparation of images for a classifier."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F

from shardwise._utils.arguments import integer
from shardwise.data.collate import pooled_empty
from shardwise.errors import UsageError

Pixels = npt.NDArray[np.uint8]
"""Of shape (H, W, 3)."""
Planes = npt.NDArray[np.uint8]
"""Of shape (3, H, W), and contiguous: only then does NumPy vectorise their conversion to floats."""

_ATTEMPTS = 10
_CENTRE = 0.875  # As when resizing to 256 and cutting out 224.


class ImageTransform:
    """Makes a float tensor of shape (3, size, size) from a uint8 one of shape (3, H, W).

    Args:
        augment: Takes a random part of the image. Otherwise it takes the central 7/8 of the shorter side.
        scale, ratio: The bounds of a random part's share of the area, and of its width over its height.
        flip: Whether half of the random parts are mirrored.
        mean, std: Of each channel, on a scale from 0 to 1. By default ImageNet's.
    """

    def __init__(
        self,
        size: int = 224,
        *,
        augment: bool = False,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = True,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
    ) -> None:
        self.size = integer("size", size)
        for name, bounds, most in (("scale", scale, 1), ("ratio", ratio, 1e6)):
            if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1] <= most:
                raise UsageError(
                    f"{name} must be (low, high), with 0 < low <= high <= {most:g}, not {bounds!r}."
                )
        if np.shape(mean) != (3,) or np.shape(std) != (3,) or min(std) <= 0 or max(mean) > 1:
            raise UsageError(
                f"mean and std must each be three numbers from 0 to 1, not {mean!r} and {std!r}."
            )
        self._augments, self._scale, self._ratio, self._flips = augment, scale, ratio, flip
        self._gain = (1 / (255 * np.array(std))).astype(np.float32)[:, None, None]
        self._offset = (-np.array(mean) / np.array(std)).astype(np.float32)[:, None, None]

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        if not (isinstance(image, torch.Tensor) and image.dtype == torch.uint8 and image.shape[:-2] == (3,)):
            raise UsageError("ImageTransform takes a uint8 tensor of shape (3, H, W), as ImageFiles gives.")
        pixels = image.permute(1, 2, 0).numpy(force=True)
        return self.normalise([self.crop(image.shape[1], image.shape[2], lambda *_: pixels)])[0]

    def crop(self, height: int, width: int, decode: Callable[[int, int], Pixels]) -> Planes:
        """`decode(n, rows)` gives the image. It may make it n times smaller, and stop after `rows`."""
        if self._augments:
            flip_draw, *draws = torch.rand(3 + 2 * _ATTEMPTS, dtype=torch.float64).tolist()
            top, left, rows, columns = self._random_part(height, width, draws)
        else:
            flip_draw, rows = 1.0, max(1, round(min(height, width) * _CENTRE))
            top, left, columns = (height - rows) // 2, (width - rows) // 2, rows
        # The decoder's own shrinking is coarse, so it leaves at least a halving to the filter.
        shrink = next(n for n in (8, 4, 2, 1) if n == 1 or min(rows, columns) >= 2 * n * self.size)
        pixels = decode(shrink, top + rows)
        down, across = pixels.shape[0] / height, pixels.shape[1] / width
        part = pixels[round(top * down) : round((top + rows) * down)]
        part = part[:, round(left * across) : round((left + columns) * across)]
        # torch's vectorised kernel wants the channels last, which it tells by all four strides. With NumPy's
        # zero for a new axis, it takes as long again to reorder its output.
        image = torch.from_numpy(part.copy().reshape(1, *part.shape).transpose(0, 3, 1, 2))
        crop: Planes = F.interpolate(image, self.size, mode="bilinear", antialias=True).numpy()[0]
        return (crop[:, :, ::-1] if self._flips and flip_draw < 0.5 else crop).copy()

    def normalise(self, crops: Sequence[Planes]) -> torch.Tensor:
        """One by one, so that each is still in the processor's cache for the arithmetic."""
        batch = pooled_empty((len(crops), 3, self.size, self.size), torch.float32)
        for image, crop in zip(batch.numpy(), crops, strict=True):
            np.copyto(image, crop)
            image *= self._gain
            image += self._offset
        return batch

    def _random_part(self, height: int, width: int, draws: list[float]) -> tuple[int, int, int, int]:
        """Top, left, rows and columns, as in Szegedy et al., "Going deeper with convolutions" (2015)."""
        (smallest, largest), (narrowest, widest) = self._scale, self._ratio
        for size, shape in zip(draws[2::2], draws[3::2], strict=True):
            area = height * width * (smallest + size * (largest - smallest))
            ratio = narrowest * (widest / narrowest) ** shape
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return (
                    int(draws[0] * (height - rows + 1)),
                    int(draws[1] * (width - columns + 1)),
                    rows,
                    columns,
                )
        rows = max(1, min(height, round(width / narrowest)))
        columns = max(1, min(width, round(height * widest)))
        return (height - rows) // 2, (width - columns) // 2, rows, columns
