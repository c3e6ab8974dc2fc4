"""TensorFlow's two ways to compress a whole file, GZIP and ZLIB."""

import gzip
import io
import zlib
from typing import Any, BinaryIO

_PIECE = 1 << 16


def compression_of(start: bytes) -> str | None:
    """By the first two bytes. RFC 1950 makes zlib's a multiple of 31, with method 8 in the lower half."""
    if start.startswith(b"\x1f\x8b"):
        return "gzip"
    is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0
    return "zlib" if is_zlib else None


def inflating(file: BinaryIO, compression: str) -> io.BufferedIOBase:
    """Reading raises EOFError if the file is cut off, and OSError or zlib.error if it is damaged."""
    return gzip.GzipFile(fileobj=file) if compression == "gzip" else io.BufferedReader(_ZlibFile(file))


class _ZlibFile(io.RawIOBase):
    """As in gzip, streams that were joined end to end read as one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._stream = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            data = left or self._file.read(_PIECE)
            if self._stream.eof:
                if not data:
                    return 0
                self._stream = zlib.decompressobj()
            if piece := self._stream.decompress(data, len(buffer)):
                buffer[: len(piece)] = piece
                return len(piece)
            if not data and not self._stream.eof:
                raise EOFError
