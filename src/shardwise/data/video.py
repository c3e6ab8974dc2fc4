"""Labelled clips of equal length, cut from videos as DALI cuts them."""

import bisect
import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, cast

import av
import numpy as np
import numpy.typing as npt
import torch

from shardwise._utils.arguments import check_callable, check_choice, integer
from shardwise.data.files import Numbers, Path, Paths, absolute, cached_numbers, find_files, unreadable
from shardwise.data.labels import ListEntry, check_list_arguments, class_folders, read_list
from shardwise.data.reader import Reader
from shardwise.errors import DataError, ShardwiseWarning, UsageError

# --- Truncated files ---

_MOST_BOXES = 64  # Only a fragmented file has more, and any whole number of fragments is a valid file.


def _is_truncated(path: str) -> bool:
    """Whether a video was cut off, as by a broken download. FFmpeg would take it for a shorter one."""
    with open(path, "rb") as file:
        start, size = file.read(12), os.fstat(file.fileno()).st_size
        if start.startswith(b"RIFF"):  # AVI. One that was written to a pipe declares the largest size.
            return size < int.from_bytes(start[4:8], "little") < 0xFFFFFFFF
        if start.startswith(b"\x1a\x45\xdf\xa3"):
            return size < _matroska_end(file)
        return start[4:8] == b"ftyp" and size < _mp4_end(file)


def _matroska_end(file: BinaryIO) -> int:
    """The file is two elements, each a name of four bytes, a size of variable width, and content."""
    end = 0
    for _ in range(2):
        file.seek(end + 4)
        if not (field := file.read(8)):
            return end
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1
        if (length := int.from_bytes(field[:width]) & unknown) == unknown:
            return 0
        end += 4 + width + length
    return end


def _mp4_end(file: BinaryIO) -> int:
    """Where the last box of frames ends. Some cameras append bytes that are no box."""
    end = frames_end = 0
    for _ in range(_MOST_BOXES):
        file.seek(end)
        header = file.read(16)
        length = int.from_bytes(header[:4])
        if (length := int.from_bytes(header[8:]) if length == 1 else length) < 8:
            break
        end += length
        frames_end = end if header[4:8] == b"mdat" else frames_end
    return frames_end


# --- Decoding frames by their numbers ---

_MOST_PIXELS = 8192 * 8192


class _VideoDecoder:
    """Headers often lack the number of frames or get it wrong, so the frames' timestamps are listed."""

    def __init__(self, path: str) -> None:
        self.path = path
        numbers = cached_numbers(path, "timestamps", functools.partial(_scan_timestamps, path))
        self._can_seek, self._tick, self._stamps = bool(numbers[0]), numbers[1] / numbers[2], numbers[3:]
        if not len(self):
            raise unreadable(path, ValueError("none of its frames can be decoded"))

    def __len__(self) -> int:
        return len(self._stamps)

    def seconds(self) -> npt.NDArray[np.float64]:
        """When each frame appears, counted from the first."""
        return np.asarray((self._stamps - self._stamps[:1]) * self._tick, np.float64)

    def read(self, numbers: range) -> npt.NDArray[np.uint8]:
        """Upright RGB, of shape (T, 3, H, W)."""
        # Some containers' seeks land beyond the frame that was asked for, or beyond its key frame.
        starts = [numbers.start - back for back in (0, 32, 256) if self._can_seek and back < numbers.start]
        for start in starts:
            with contextlib.suppress(DataError):  # A decoder may refuse what it finds there.
                if len(frames := self._decode(numbers, start)) == len(numbers):
                    return np.stack(frames)
        if len(frames := self._decode(numbers, None)) < len(numbers):
            raise unreadable(self.path, ValueError(f"frame {numbers[len(frames)]:,} is missing or damaged"))
        return np.stack(frames)

    def _decode(self, numbers: range, seek_to: int | None) -> list[npt.NDArray[np.uint8]]:
        """As many of the frames as come, in order."""
        wanted = [int(self._stamps[number]) if self._can_seek else number for number in numbers]
        found: list[npt.NDArray[np.uint8]] = []
        size: dict[str, int] = {}  # A stream may change its size midway.
        with _opened(self.path) as (container, stream):
            if seek_to is not None:
                container.seek(int(self._stamps[seek_to]), stream=stream)
            has_key_frame = seek_to is None  # Before a key frame, some decoders make up what they lack.
            for count, frame in enumerate(container.decode(stream)):
                has_key_frame = has_key_frame or frame.key_frame
                stamp = frame.pts if self._can_seek else count
                if stamp is None or stamp < wanted[len(found)]:
                    continue
                if stamp > wanted[len(found)] or frame.is_corrupt or not has_key_frame:
                    break
                size = size or {"width": frame.width, "height": frame.height}
                pixels = frame.to_ndarray(format="rgb24", **size)
                upright = np.rot90(pixels, round(frame.rotation / 90))
                found.append(np.ascontiguousarray(upright.transpose(2, 0, 1)))
                if len(found) == len(wanted):
                    break
        return found


def _scan_timestamps(path: str) -> Numbers:
    """Whether the timestamps can be sought, their unit as a fraction, and the timestamps themselves."""
    with _opened(path) as (container, stream):
        if _is_truncated(path):
            raise ValueError("it is shorter than its header says")
        packets = [(p.pts, p.is_keyframe, p.is_discard) for p in container.demux(stream) if p.size]
        stamps = [stamp for stamp, _, is_discarded in packets if not is_discarded]
        if not packets:
            raise ValueError("it has no frames")
        # AVI has no times of showing, and a recording may begin with frames that cannot be decoded.
        if packets[0][1] and container.format.name != "avi" and len({*stamps} - {None}) == len(stamps):
            return np.array([1, stream.time_base.numerator, stream.time_base.denominator, *sorted(stamps)])
    with _opened(path) as (container, stream):
        count, rate = sum(1 for _ in container.decode(stream)), stream.guessed_rate or 25
        return np.array([0, rate.denominator, rate.numerator, *range(count)])


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any]]:
    """The file and its main video stream. A playlist in its place may not reach the network."""
    options = {"protocol_whitelist": "file"}
    try:
        with av.open(f"file:{path}", container_options=options, metadata_errors="replace") as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ValueError("it has no video stream that FFmpeg can decode")
            if stream.width * stream.height > _MOST_PIXELS:
                raise ValueError(
                    f"its frames of {stream.width}×{stream.height} exceed the limit of 8192×8192"
                )
            stream.codec_context.thread_count = 1  # The loader decodes several clips at once instead.
            stream.codec_context.options = {"max_pixels": str(_MOST_PIXELS)}
            yield container, stream
    except (av.FFmpegError, OSError, ValueError) as error:
        raise unreadable(path, error) from None


# --- Clips ---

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
            folder = cast(Path | None, root)
            entries = list(read_list(file_list, folder, encoding, bounds=file_list_format, columns=columns))
        else:
            entries, self.classes = _find_videos(root, extensions)
        self.files, self.labels = [entry.file for entry in entries], [entry.label for entry in entries]

        self._videos = list(map(functools.cache(_VideoDecoder), self.files))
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
        numbers = range(first, self._frames[entry].stop, self._stride)[: self._length]
        frames = self._videos[entry].read(numbers)
        if missing := self._length - len(frames):
            filler = frames[-1:] if self._pad_mode == "edge" else np.zeros_like(frames[-1:])
            frames = np.concatenate([frames, *[filler] * missing])
        clip = torch.from_numpy(frames)
        return self.transform(clip) if self.transform else clip, self.labels[entry]


def _find_videos(root: Any, extensions: Iterable[str] | None) -> tuple[list[ListEntry], list[str] | None]:
    if root is None:
        raise UsageError("VideoClips needs a folder of class folders, files, or file_list=.")
    if not (isinstance(root, str | os.PathLike) and os.path.isdir(absolute(root))):
        if extensions is not None:
            raise UsageError("extensions= chooses files in class folders. Put the extension in the pattern.")
        return [ListEntry(file, 0) for file in find_files(root)], None
    files, labels, classes = class_folders(root, "video", extensions)
    return list(map(ListEntry, files, labels)), classes


def _frames_of(video: _VideoDecoder, entry: ListEntry, file_list: Path | None, in_frames: bool) -> range:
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
