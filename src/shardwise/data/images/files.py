"""Labelled images, from class folders or a file list."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardwise.data.arguments import check_callable
from shardwise.data.files.finding import Path, class_folders
from shardwise.data.files.lists import read_list
from shardwise.data.images.picture import Picture
from shardwise.data.images.transform import ImageTransform, Planes
from shardwise.data.reader import Reader, Shortcut
from shardwise.errors import UsageError

_EXTENSIONS = "jpg jpeg jpe jfif mpo png bmp gif tif tiff webp avif heic heif jp2 pbm pgm pnm ppm"


class ImageFiles(Reader):
    """Gives `(image, label)`. The image is upright RGB, as a uint8 tensor of shape (3, H, W).

    Args:
        root: A folder with a folder for each class, or with `file_list`, what its names are relative to.
        file_list: A text file with lines of `name label`.
        transform: Is given the image's tensor. An `ImageTransform` is the fastest.
        encoding: Of a list that is neither UTF-8 nor UTF-16.
    """

    decodes_in_parallel = True

    def __init__(
        self,
        root: Path | None = None,
        *,
        file_list: Path | None = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        encoding: str | None = None,
    ) -> None:
        if transform is not None:
            check_callable("transform=", transform, "image")
        self.transform = transform
        self.classes: list[str] | None = None
        """The folders' names, by label."""
        if file_list is not None:
            entries = list(read_list(file_list, root, encoding))
            self.files, self.labels = [entry.file for entry in entries], [entry.label for entry in entries]
        elif root is not None:
            found = class_folders(root, _EXTENSIONS, "image")
            self.files, self.labels, self.classes = found.files, found.labels, found.classes
        else:
            raise UsageError("ImageFiles needs a folder of class folders, or file_list=.")

    def __len__(self) -> int:
        return len(self.files)

    def shortcut(self) -> Shortcut | None:
        """Crops stay uint8, a quarter of the size, until they are normalised straight into the batch."""
        if type(transform := self.transform) is not ImageTransform:
            return None

        def finish(samples: list[tuple[Planes, int]]) -> list[torch.Tensor]:
            crops, labels = zip(*samples, strict=True)
            return [transform.normalise(crops), torch.tensor(labels)]

        return Shortcut(lambda index: (self._crop(index, transform), self.labels[index]), finish)

    def _read(self, index: int) -> tuple[Any, int]:
        if type(self.transform) is ImageTransform:
            return self.transform.normalise([self._crop(index, self.transform)])[0], self.labels[index]
        image = torch.from_numpy(np.array(Picture(self.files[index]).pixels().transpose(2, 0, 1), order="C"))
        return self.transform(image) if self.transform else image, self.labels[index]

    def _crop(self, index: int, transform: ImageTransform) -> Planes:
        picture = Picture(self.files[index])
        return transform.crop(picture.height, picture.width, picture.pixels)
