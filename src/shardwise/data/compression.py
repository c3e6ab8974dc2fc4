"""Reads a file that may be compressed as a whole. Its first bytes say how, whatever its name is."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from typing import Any, BinaryIO

from shardwise._utils.extras import needs_extra
from shardwise.errors import DataError

_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # pzstd begins with a frame to skip.
    b"\x04\x22\x4d\x18": "lz4",
    **{
        b"BZh%d%s" % (level, block): "bz2" for level in range(1, 10) for block in (b"1AY&SY", b"\x17rE8P\x90")
    },
}
_IN_PYTHON: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_BUFFER = 1 << 20

_MOST_INFLATION, _ANY_INFLATION_UP_TO = 200, 64 << 20
TOO_INFLATED = (
    f"the file inflates to over {_MOST_INFLATION} times its size, so it may be a decompression bomb. "
    "If you trust it, decompress it first"
)


def room_to_inflate(size: int) -> int:
    return max(_ANY_INFLATION_UP_TO, _MOST_INFLATION * size)


def codec_of(file: io.BufferedReader) -> str | None:
    start = file.peek(16)
    return next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)


def inflated(file: io.BufferedReader) -> io.BufferedReader:
    """The content of `file`, which is itself if it is not compressed."""
    codec = codec_of(file)
    return io.BufferedReader(_Inflater(file, codec), _BUFFER) if codec else file


class _Inflater(io.RawIOBase):
    def __init__(self, file: BinaryIO, codec: str) -> None:
        self._path, self._codec = file.name, codec
        self._room = room_to_inflate(os.fstat(file.fileno()).st_size)
        if codec in _IN_PYTHON:
            self._stream = _IN_PYTHON[codec](file)
        else:
            with needs_extra("arrow", f"Reading {file.name}"):
                import pyarrow
            self._stream = pyarrow.CompressedInputStream(file, codec)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size: int = self._stream.readinto(buffer)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if "requires too much memory" in str(error):
                raise DataError(
                    f"{self._path} was compressed with zstd --long, and Arrow reads no window over 128 MiB. "
                    "Decompress it with zstd -d --long=31, or compress it again without --long."
                ) from None
            raise DataError(
                f"{self._path}: its {self._codec} data is damaged or cut off ({error}). Copy the file again."
            ) from None
        self._room -= size
        if self._room < 0:
            raise DataError(f"{self._path}: {TOO_INFLATED}.")
        return size
