"""Labelled clips of equal length, cut from videos as DALI cuts them."""

import bisect
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch

from shardwise.data.arguments import check_callable, check_choice, integer
from shardwise.data.files.classes import class_folders
from shardwise.data.files.finding import Path, Paths, absolute, find_files
from shardwise.data.files.lists import Entry, check_list_arguments, read_list
from shardwise.data.reader import Reader
from shardwise.data.video.frames import Video
from shardwise.errors import DataError, ShardwiseWarning, UsageError

_ROUNDING = 1e-6  # Seconds.


class VideoClips(Reader):
    """Gives `(clip, label)`. The clip is upright RGB, as a uint8 tensor of shape (T, 3, H, W).

    Args:
        root: A folder with a folder for each class; or files and patterns, which all get label 0; or with
            `file_list`, what its names are relative to.
        file_list: A text file with lines of `name label [start [end]]`.
        sequence_length: The frames in a clip.
        stride: The distance between a clip's frames.
        step: The distance between clips' starts. By default `sequence_length * stride`.
        file_list_format: Whether start and end are "timestamps", in seconds, or "frames".
        pad_mode: "constant" keeps a video's last, short clips and fills them with black, and "edge" with
            their last frame. With "none" they are left out.
        transform: Is given the clip's tensor.
        encoding: Of a list with no byte-order mark. By default UTF-8.
        columns: The titles of the name, the label, and any start and end in the list's header.
        extensions: Of the files to read in class folders. All others are then left out.
    """

    decodes_in_parallel = True

    def __init__(
        self,
        root: Paths | None = None,
        *,
        file_list: Path | None = None,
        sequence_length: int,
        stride: int = 1,
        step: int | None = None,
        file_list_format: str = "timestamps",
        pad_mode: str = "none",
        transform: Callable[[torch.Tensor], Any] | None = None,
        encoding: str | None = None,
        columns: Sequence[str] | None = None,
        extensions: Iterable[str] | None = None,
    ) -> None:
        check_list_arguments(file_list, columns, extensions, 4)
        self._length, self._stride = integer("sequence_length", sequence_length), integer("stride", stride)
        span = self._length * self._stride
        step = span if step is None else integer("step", step)
        check_choice("file_list_format", file_list_format, ("timestamps", "frames"))
        check_choice("pad_mode", pad_mode, ("none", "constant", "edge"))
        if transform is not None:
            check_callable("transform=", transform, "clip")
        self._pad_mode, self.transform = pad_mode, transform
        self.classes: list[str] | None = None
        if file_list is not None:
            folder = None if root is None else absolute(cast(Path, root))
            entries = list(read_list(file_list, folder, encoding, bounds=file_list_format, columns=columns))
        else:
            entries, self.classes = _find(root, extensions)
        self.files, self.labels = [entry.file for entry in entries], [entry.label for entry in entries]

        self._videos = list(map(functools.cache(Video), self.files))
        self._frames = [
            _frames_of(video, entry, file_list, file_list_format == "frames")
            for video, entry in zip(self._videos, entries, strict=True)
        ]
        room = span if pad_mode == "none" else 1
        self._firsts = [range(frames.start, frames.stop - room + 1, step) for frames in self._frames]
        self._starts = [0, *itertools.accumulate(map(len, self._firsts))]
        if not len(self):
            raise DataError(
                f"A clip spans {span} frames, and the longest video has {max(map(len, self._frames))}. "
                "Lower sequence_length or stride, or pass pad_mode='constant'."
            )
        if short := [at for at, firsts in enumerate(self._firsts) if not firsts]:
            warnings.warn(
                f"A clip spans {span} frames, and {len(short):,} of the videos have fewer, such as "
                f"{self.files[short[0]]} with {len(self._frames[short[0]])}. They give no clip. To keep "
                "them, pass pad_mode='edge' or 'constant'.",
                ShardwiseWarning,
                stacklevel=2,
            )

    def __len__(self) -> int:
        return self._starts[-1]

    def _read(self, index: int) -> tuple[Any, int]:
        entry = bisect.bisect(self._starts, index) - 1
        first = self._firsts[entry][index - self._starts[entry]]
        frames = self._videos[entry].read(
            range(first, self._frames[entry].stop, self._stride)[: self._length]
        )
        if missing := self._length - len(frames):
            filler = frames[-1:] if self._pad_mode == "edge" else np.zeros_like(frames[-1:])
            frames = np.concatenate([frames, *[filler] * missing])
        clip = torch.from_numpy(frames)
        return self.transform(clip) if self.transform else clip, self.labels[entry]


def _find(root: Any, extensions: Iterable[str] | None) -> tuple[list[Entry], list[str] | None]:
    if root is None:
        raise UsageError("VideoClips needs a folder of class folders, files, or file_list=.")
    if not (isinstance(root, str | os.PathLike) and os.path.isdir(absolute(root))):
        if extensions is not None:
            raise UsageError("extensions= chooses files in class folders. Put the extension in the pattern.")
        return [Entry(file, 0, (), 0) for file in find_files(root)], None
    found = class_folders(root, "video", extensions)
    return [Entry(*each, (), 0) for each in zip(found.files, found.labels, strict=True)], found.classes


def _frames_of(video: Video, entry: Entry, file_list: Path | None, in_frames: bool) -> range:
    """The frames that show at some time from start to end. An end of 0 is the video's own."""
    start, end = (*entry.bounds, 0.0, 0.0)[:2]
    where = f"{file_list}, line {entry.line:,}"
    if start < 0 or (end and end <= start):
        raise DataError(f"{where}: start {start:g} and end {end:g} must be zero or more, and in that order.")
    if in_frames:
        if not (start.is_integer() and end.is_integer()):
            raise DataError(
                f"{where}: frames are whole numbers. For seconds, pass file_list_format='timestamps'."
            )
        frames = range(len(video))[int(start) : int(end) or None]
    else:
        seconds = video.seconds()
        ending = seconds[-1] + (seconds[-1] - seconds[-2] if len(seconds) > 1 else np.inf)
        first = int(np.searchsorted(np.append(seconds, ending), start + _ROUNDING)) - 1
        frames = range(first, int(np.searchsorted(seconds, end - _ROUNDING)) if end else len(video))
    if not frames:
        raise DataError(
            f"{where}: start {start:g} lies beyond the video's {len(video):,} frames. Check file_list_format."
        )
    return frames
