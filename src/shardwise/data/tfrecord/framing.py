"""Finds a TFRecord file's records, and checks that they are intact.

A record is its length (8 bytes), a checksum of that (4), the payload, and a checksum of the payload (4).
"""

import array
import functools
import gzip
import io
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from shardwise._utils.files import quoted
from shardwise.data.files.cache import Numbers, cached, cached_numbers
from shardwise.data.files.finding import read_lines, unreadable
from shardwise.errors import DataError

# --- TensorFlow's two ways to compress a whole file, GZIP and ZLIB ---

_INFLATE_BYTES = 1 << 16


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
            data = left or self._file.read(_INFLATE_BYTES)
            if self._stream.eof:
                if not data:
                    return 0
                self._stream = zlib.decompressobj()
            if piece := self._stream.decompress(data, len(buffer)):
                buffer[: len(piece)] = piece
                return len(piece)
            if not data and not self._stream.eof:
                raise EOFError


# --- Records ---

_HEADER, _FOOTER = 12, 4
_LONGEST_RECORD = 1 << 30
_MOST_INFLATION, _ANY_INFLATION_UP_TO = 200, 64 << 20
_PIECE = 1 << 20
_PUNCTUATION = str.maketrans(',;"', "   ")


class BadRecord(Exception):
    """Its text is the cause. Whoever catches it knows the file and the record."""


def checksum(data: bytes) -> bytes:
    return int(_masked(google_crc32c.value(data))).to_bytes(4, "little")


def _masked(crc: Any) -> Any:
    """Of one number, or of an array."""
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def header_of(length: int) -> bytes:
    return (packed := struct.pack("<Q", length)) + checksum(packed)


def payloads_of(records: list[bytes], sizes: list[int]) -> list[bytes]:
    """`records` were read where the index puts records of these `sizes`."""
    headers = [header_of(size - _HEADER - _FOOTER) for size in sizes]
    if list(map(len, records)) != sizes or not all(map(bytes.startswith, records, headers)):
        raise BadRecord("it is not where the index says. The file is damaged, or the index is stale")
    payloads = [record[_HEADER:-_FOOTER] for record in records]
    checksums = _masked(np.fromiter(map(google_crc32c.value, payloads), np.int64)).astype("<u4")
    if checksums.tobytes() != b"".join([record[-_FOOTER:] for record in records]):
        raise BadRecord("its checksum does not match. The file is damaged")
    return payloads


def locate(path: str, index: str | None) -> tuple[str, Numbers]:
    """The file to read, and the offsets of its records and of its end."""
    try:
        with open(path, "rb") as file:
            start, size = file.read(_HEADER), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise unreadable(path, error) from None
    plain = path
    if (compression := compression_of(start)) and start[8:] != checksum(start[:8]):
        plain = cached(path, "content", functools.partial(_inflate, path, compression, size))
        size = os.path.getsize(plain)
    if index:
        return plain, _read_index(index, path, size)
    return plain, cached_numbers(path, "index", functools.partial(_scan, plain, path, size))


def _length_in(header: bytes, path: str, number: int) -> int:
    length = int.from_bytes(header[:8], "little")
    if len(header) < _HEADER:
        raise _cut_off(path, number)
    if header != header_of(length):
        cause = (
            "The file is damaged"
            if number
            else "This is no TFRecord file, plain, GZIP or ZLIB, or it is damaged"
        )
        raise DataError(f"{path}, record {number:,}: the checksum of its length does not match. {cause}.")
    if length > _LONGEST_RECORD:
        raise DataError(f"{path}, record {number:,}: it claims {length:,} bytes, and the limit is 1 GiB.")
    return length


def _cut_off(path: str, number: int) -> DataError:
    return DataError(f"{path}, record {number:,}: the file ends within it. Copy or write the file again.")


def _scan(plain: str, path: str, size: int) -> Numbers:
    offsets = array.array("q", [0])
    with open(plain, "rb") as file:
        while (offset := offsets[-1]) < size:
            file.seek(offset)
            offsets.append(
                offset + _HEADER + _length_in(file.read(_HEADER), path, len(offsets) - 1) + _FOOTER
            )
    if offsets[-1] > size:
        raise _cut_off(path, len(offsets) - 2)
    return np.array(offsets)


def _inflate(path: str, compression: str, size: int, output: BinaryIO) -> None:
    """Records can be read in any order only from a plain copy."""
    room = max(_ANY_INFLATION_UP_TO, _MOST_INFLATION * size)
    for piece in _inflated_pieces(path, compression, room):
        output.write(piece)


def _inflated_pieces(path: str, compression: str, room: int) -> Iterator[bytes]:
    number = 0
    try:
        with open(path, "rb") as packed, inflating(packed, compression) as file:
            while header := file.read(_HEADER):
                left = _length_in(header, path, number) + _FOOTER
                if (room := room - _HEADER - left) < 0:
                    raise DataError(
                        f"{path}, record {number:,}: the file inflates to over {_MOST_INFLATION} times its "
                        "size, so it may be a decompression bomb. If you trust it, decompress it first."
                    )
                yield header
                while left:
                    if not (piece := file.read(min(left, _PIECE))):
                        raise _cut_off(path, number)
                    left -= len(piece)
                    yield piece
                number += 1
    except EOFError:
        raise _cut_off(path, number) from None
    except (OSError, zlib.error) as error:
        raise DataError(f"{path}, record {number:,}: its {compression} data is damaged ({error}).") from None


def _read_index(index: str, path: str, size: int) -> Numbers:
    """DALI's format: a line of `offset size` for each record."""
    remedy = "Write the index again, or delete it and one is made."
    offsets = array.array("q", [0])
    for number, line in read_lines(index, None, remedy=remedy):
        fields = line.translate(_PUNCTUATION).split()
        if not fields or line.lstrip().startswith("#"):
            continue
        if len(fields) != 2 or not all(field.isdecimal() and len(field) < 19 for field in fields):
            raise DataError(
                f"{index}, line {number:,}: {quoted(line.strip())} is not `offset size`. {remedy}"
            )
        offset, length = map(int, fields)
        if offset != offsets[-1] or not 0 <= length - _HEADER - _FOOTER <= min(
            _LONGEST_RECORD, size - offset
        ):
            raise DataError(
                f"{index}, line {number:,}: it does not fit {path}, so the index is stale. {remedy}"
            )
        offsets.append(offset + length)
    if offsets[-1] != size:
        raise DataError(
            f"{index} covers {offsets[-1]:,} bytes, but {path} has {size:,}, so it is stale. {remedy}"
        )
    return np.array(offsets)
