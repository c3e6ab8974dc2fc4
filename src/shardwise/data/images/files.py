"""Labelled images, from class folders or a file list."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from shardwise._utils.arguments import check_callable
from shardwise.data.files.classes import class_folders
from shardwise.data.files.finding import Path
from shardwise.data.files.lists import check_list_arguments, read_list
from shardwise.data.images.decode import Picture
from shardwise.data.images.transform import ImageTransform, Planes
from shardwise.data.reader import Reader, Shortcut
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
        if max_value is not None and not (isinstance(max_value, Real) and 0 < float(max_value) < np.inf):
            raise UsageError(f"max_value must be a positive number, such as 4095, not {max_value!r}.")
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
            found = class_folders(root, "image", extensions)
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
        pixels = Picture(self.files[index], self._max_value).pixels()
        image = torch.from_numpy(np.array(pixels.transpose(2, 0, 1), order="C"))
        return self.transform(image) if self.transform else image, self.labels[index]

    def _crop(self, index: int, transform: ImageTransform) -> Planes:
        picture = Picture(self.files[index], self._max_value)
        return transform.crop(picture.height, picture.width, picture.pixels)
