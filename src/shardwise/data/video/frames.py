"""Finds and decodes a video's frames by their numbers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
import numpy.typing as npt

from shardwise.data.files.cache import Numbers, cached_numbers
from shardwise.data.files.finding import unreadable
from shardwise.data.video.containers import is_cut_off
from shardwise.errors import DataError

_MOST_PIXELS = 8192 * 8192


class Video:
    """Headers often lack the number of frames or get it wrong, so the frames' timestamps are listed."""

    def __init__(self, path: str) -> None:
        self.path = path
        numbers = cached_numbers(path, "timestamps", functools.partial(_survey, path))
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
            is_anchored = seek_to is None  # Before a key frame, some decoders make up what they lack.
            for count, frame in enumerate(container.decode(stream)):
                is_anchored = is_anchored or frame.key_frame
                stamp = frame.pts if self._can_seek else count
                if stamp is None or stamp < wanted[len(found)]:
                    continue
                if stamp > wanted[len(found)] or frame.is_corrupt or not is_anchored:
                    break
                size = size or {"width": frame.width, "height": frame.height}
                pixels = frame.to_ndarray(format="rgb24", **size)
                found.append(
                    np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)).transpose(2, 0, 1))
                )
                if len(found) == len(wanted):
                    break
        return found


def _survey(path: str) -> Numbers:
    """Whether the timestamps can be sought, their unit as a fraction, and the timestamps themselves."""
    with _opened(path) as (container, stream):
        if is_cut_off(path):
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
