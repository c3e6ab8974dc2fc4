"""TFRecord files as one dataset, read without TensorFlow.

A record is its length (8 bytes), a checksum of that (4), the payload, and a checksum of the payload (4).
"""

import array
import functools
import gzip
import hashlib
import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from shardwise._utils.files import cache_folder, quoted
from shardwise.data import tfrecord_example as example
from shardwise.data.compression import TOO_INFLATED, room_to_inflate
from shardwise.data.files import (
    Handles,
    Numbers,
    Paths,
    Stamp,
    cached,
    cached_numbers,
    find_files,
    read_lines,
    stamp_of,
    unreadable,
)
from shardwise.data.reader import FastPath, Reader
from shardwise.data.tfrecord_example import BadRecord
from shardwise.errors import DataError, UsageError


class TFRecords(Reader):
    """Gives a dict for each record, whose checksums are verified as it is read.

    Numbers come as int64 or float32 tensors, bytes as a list, and a feature with no kind as None. The feature
    lists of a `SequenceExample` come beside its context, each as a list of such values.

    Args:
        paths: Files, folders or patterns, plain or compressed with GZIP or ZLIB.
        index: DALI's `.idx` files, in the same order. By default one that lies beside its file is used, or
            else an index is built and cached.
        features: The names to keep. By default, all.
        defaults: Values for features that a record lacks.
        raw: Gives each record's bytes, unparsed.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        index: Paths | None = None,
        features: Iterable[str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        raw: bool = False,
    ) -> None:
        if not isinstance(features, Iterable | None):
            raise UsageError(f"features must be a list of the names to keep, not {features!r}.")
        self.files = find_files(paths, ignoring=(".idx", ".json"))
        indexes = list(map(_index_beside, self.files)) if index is None else find_files(index)
        if len(indexes) != len(self.files):
            raise UsageError(
                f"There are {len(self.files)} files but {len(indexes)} indexes. Give one for each."
            )
        features = [features] if isinstance(features, str) else features
        self._wanted = None if features is None else set(features)
        self._defaults = {
            name: example.as_feature(name, value)
            for name, value in (defaults or {}).items()
            if self._wanted is None or name in self._wanted
        }
        self._is_raw = raw
        self._stamps = list(map(stamp_of, self.files))
        self._copies, counts, self._offsets = _locate_all(self._stamps, indexes)
        self._starts = np.cumsum([0, *counts])
        self._handles = Handles()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fast_path(self) -> FastPath | None:
        return None if self._is_raw else FastPath(self._parse, example.collate, self._read_batch)

    def _read(self, index: int) -> Any:
        record = self._parse(index)
        return record if self._is_raw else example.with_tensors(record)

    def _read_batch(self, indices: list[int]) -> Any:
        return example.parse_batch(self._payloads(indices), self._wanted, self._defaults)

    def _payloads(self, indices: list[int]) -> list[bytes]:
        files = self._starts.searchsorted(at := np.array(indices), "right") - 1
        at += files  # Each file has one offset more than it has records.
        offsets = self._offsets[at]
        sizes = (self._offsets[at + 1] - offsets).tolist()
        numbers = files.tolist()
        paths = map({file: self._plain_file(file) for file in set(numbers)}.__getitem__, numbers)
        return _verified_payloads(self._handles.read(paths, offsets.tolist(), sizes), sizes)

    def _plain_file(self, file: int) -> str:
        """The file itself, or its inflated copy, which is made again if it has left the cache."""
        copy, stamp = self._copies[file], self._stamps[file]
        if copy and not os.path.exists(copy):
            stamp.check()
            try:
                copy = self._copies[file] = _plain_copy(stamp)
            except DataError as error:  # The record is not at fault, so on_error="skip" must not skip it.
                raise UsageError(str(error)) from None
        return copy or stamp.path

    def _parse(self, index: int) -> Any:
        file = int(self._starts.searchsorted(index, "right")) - 1
        number = index - int(self._starts[file])
        try:
            (payload,) = self._payloads([index])
            return payload if self._is_raw else example.parse(payload, self._wanted, self._defaults)
        except BadRecord as cause:
            raise _bad_record(self.files[file], number, str(cause)) from None
        except OSError as error:
            raise unreadable(self.files[file], error) from None


def _index_beside(path: str) -> str | None:
    """`train.idx` may belong to `train.tfrecord`, but not to each of `train.0` and `train.1`."""
    stem, suffix = os.path.splitext(path)
    names = [f"{path}.idx"] + [f"{stem}.idx"] * suffix.lower().startswith(".tfrec")
    return next(filter(os.path.isfile, names), None)


# --- Finding a file's records, and checking that they are intact ---

_HEADER, _FOOTER = 12, 4
_LONGEST_RECORD = 1 << 30
_CUT_OFF = "the file ends within it. Copy or write the file again"
_PUNCTUATION = str.maketrans(',;"', "   ")


def checksum(data: bytes) -> bytes:
    return int(_masked(google_crc32c.value(data))).to_bytes(4, "little")


def _masked(crc: Any) -> Any:
    """Of one number, or of an array."""
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def header_of(length: int) -> bytes:
    return (packed := struct.pack("<Q", length)) + checksum(packed)


def _verified_payloads(records: list[bytes], sizes: list[int]) -> list[bytes]:
    """`records` were read where the index puts records of these `sizes`."""
    headers = [header_of(size - _HEADER - _FOOTER) for size in sizes]
    if list(map(len, records)) != sizes or not all(map(bytes.startswith, records, headers)):
        raise BadRecord("it is not where the index says. The file is damaged, or the index is stale")
    payloads = [record[_HEADER:-_FOOTER] for record in records]
    checksums = _masked(np.fromiter(map(google_crc32c.value, payloads), np.int64)).astype("<u4")
    if checksums.tobytes() != b"".join([record[-_FOOTER:] for record in records]):
        raise BadRecord("its checksum does not match. The file is damaged")
    return payloads


def _locate_all(stamps: list[Stamp], indexes: Sequence[str | None]) -> tuple[list[str], Numbers, Numbers]:
    """Each file's inflated copy or "", how many records each has, and all their offsets.

    One process opens every file and index. The others, and later jobs, read its result from the cache.
    """

    def compute() -> list[Any]:
        copies, offsets = zip(*map(_locate, stamps, indexes), strict=True)
        names = np.array(list(map(os.path.basename, copies)), bytes)
        return [names, np.array([len(each) - 1 for each in offsets]), np.concatenate(offsets)]

    # The cache itself watches the first file, and replaces the entry when that changes.
    key = ascii([stamps[1:], [index and stamp_of(index) for index in indexes]])
    kind = f"offsets-of-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    try:
        entry = cached(stamps[0].path, kind, lambda file: np.savez(file, *compute()))
    except DataError:  # Files that bring their indexes need no cache. Any other cause is raised again.
        names, counts, offsets = compute()
    else:
        names, counts, offsets = _load_table(entry)
    folder = cache_folder()
    return [name and os.path.join(folder, name) for name in names.astype(str).tolist()], counts, offsets


def _load_table(entry: str) -> list[Any]:
    try:
        with open(entry, "rb") as file, np.load(file, allow_pickle=False) as table:
            names, counts, offsets = table.values()
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        raise DataError(f"The dataset's index is damaged. Delete {entry}, and it is made again.") from None
    return [names, counts, offsets]


def _locate(stamp: Stamp, index: str | None) -> tuple[str, Numbers]:
    """The file's inflated copy or "", and the offsets of its records and of its end."""
    path = stamp.path
    copy = _plain_copy(stamp) if _compression_of(path) else ""
    size = os.path.getsize(copy or path)

    def scan() -> Numbers:
        offsets = _scan(copy or path, path, size)
        stamp.check()  # Otherwise one version's offsets could be cached as the next one's.
        return offsets

    offsets = _read_index(index, path, size) if index else cached_numbers(path, "index", scan)
    stamp.check()
    return copy, offsets


def _length_in(header: bytes, path: str, number: int) -> int:
    length = int.from_bytes(header[:8], "little")
    if len(header) < _HEADER:
        raise _bad_record(path, number, _CUT_OFF)
    if header != header_of(length):
        cause = "The file is" if number else "This is no TFRecord file, plain, GZIP or ZLIB, or it is"
        raise _bad_record(path, number, f"the checksum of its length does not match. {cause} damaged")
    if length > _LONGEST_RECORD:
        raise _bad_record(path, number, f"it claims {length:,} bytes, and the limit is 1 GiB")
    return length


def _bad_record(path: str, number: int, cause: str) -> DataError:
    return DataError(f"{path}, record {number:,}: {cause}.")


def _scan(plain: str, path: str, size: int) -> Numbers:
    offsets = array.array("q", [0])
    with open(plain, "rb") as file:
        while (offset := offsets[-1]) < size:
            file.seek(offset)
            length = _length_in(file.read(_HEADER), path, len(offsets) - 1)
            offsets.append(offset + _HEADER + length + _FOOTER)
    if offsets[-1] > size:
        raise _bad_record(path, len(offsets) - 2, _CUT_OFF)
    return np.array(offsets)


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
        fits = 0 <= length - _HEADER - _FOOTER <= min(_LONGEST_RECORD, size - offset)
        if offset != offsets[-1] or not fits:
            raise DataError(
                f"{index}, line {number:,}: it does not fit {path}, so the index is stale. {remedy}"
            )
        offsets.append(offset + length)
    if offsets[-1] != size:
        raise DataError(
            f"{index} covers {offsets[-1]:,} bytes, but {path} has {size:,}, so it is stale. {remedy}"
        )
    return np.array(offsets)


# --- TensorFlow's two ways to compress a whole file, GZIP and ZLIB ---

_PIECE, _COMPRESSED_PIECE = 1 << 20, 1 << 16


def _compression_of(path: str) -> str | None:
    """By the first two bytes. RFC 1950 makes zlib's a multiple of 31, with method 8 in the lower half."""
    try:
        with open(path, "rb") as file:
            start = file.read(_HEADER)
    except OSError as error:
        raise unreadable(path, error) from None
    if start[8:] == checksum(start[:8]):  # A record's length may begin with the same bytes.
        return None
    if start.startswith(b"\x1f\x8b"):
        return "gzip"
    is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0
    return "zlib" if is_zlib else None


def _plain_copy(stamp: Stamp) -> str:
    """Records can be read in any order only from a plain copy. One process makes it, in the cache."""

    def write(file: BinaryIO) -> None:
        file.writelines(_inflated(stamp.path))
        stamp.check()

    return cached(stamp.path, "content", write)


def _inflated(path: str) -> Iterator[bytes]:
    """The content of a compressed file, in pieces."""
    compression = _compression_of(path)
    room = room_to_inflate(os.path.getsize(path))
    number = 0
    try:
        with open(path, "rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if compression == "gzip" else io.BufferedReader(_ZlibFile(raw))
            while header := file.read(_HEADER):
                left = _length_in(header, path, number) + _FOOTER
                if (room := room - _HEADER - left) < 0:
                    raise _bad_record(path, number, TOO_INFLATED)
                yield header
                while left:
                    if not (piece := file.read(min(left, _PIECE))):
                        raise _bad_record(path, number, _CUT_OFF)
                    left -= len(piece)
                    yield piece
                number += 1
    except EOFError:
        raise _bad_record(path, number, _CUT_OFF) from None
    except (OSError, zlib.error) as error:
        raise _bad_record(path, number, f"its {compression} data is damaged ({error})") from None


class _ZlibFile(io.RawIOBase):
    """As in gzip, streams that were joined end to end read as one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._stream = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            data = left or self._file.read(_COMPRESSED_PIECE)
            if self._stream.eof:
                if not data:
                    return 0
                self._stream = zlib.decompressobj()
            if piece := self._stream.decompress(data, len(buffer)):
                buffer[: len(piece)] = piece
                return len(piece)
            if not data and not self._stream.eof:
                raise EOFError
