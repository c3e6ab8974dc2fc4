"""WebDataset's tar shards as one indexed dataset.

The files of a sample share a key: their path up to the first dot of the name. The rest is their field.
"""

import array
import io
import json
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from shardwise._utils.arguments import check_callable
from shardwise._utils.extras import needs_extra
from shardwise._utils.files import shortened
from shardwise.data.compression import codec_of, inflated
from shardwise.data.files import (
    Handles,
    Paths,
    Stamp,
    cached,
    digest,
    find_files,
    is_clutter,
    listed,
    stamp_of,
    unreadable,
)
from shardwise.data.mapped import Array, cached_arrays
from shardwise.data.progress import showing_progress
from shardwise.data.reader import Reader
from shardwise.errors import DataError, UsageError

_FORMAT = 1  # Raise it when the same shards would give another index.
_BESIDE_SHARDS = (".json", ".parquet", ".idx", ".md", ".txt")


class WebDataset(Reader):
    """Gives a dict for each sample, with its `__key__` and an entry for each file, such as `jpg` and `cls`.

    An image comes as from `ImageFiles`, `cls` as an int, `txt` as a string, `json` parsed, `npy` as a tensor,
    and any other file as bytes.

    Args:
        paths: Tar files, folders or patterns, such as `train-{000..127}.tar`. They may be compressed.
        fields: Gives a tuple of these, such as `("jpg;png", "cls")`, where the first is either of two.
        transform: Is given each image's tensor. An `ImageTransform` is the fastest.
        max_value: The value of white in images that are not of 8 unsigned bits, such as 4095.
        raw: Gives each file's bytes, undecoded.
    """

    decodes_in_parallel = True

    def __init__(
        self,
        paths: Paths,
        *,
        fields: Sequence[str] | None = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        max_value: float | None = None,
        raw: bool = False,
    ) -> None:
        is_list = isinstance(fields, list | tuple) and fields and all(isinstance(f, str) for f in fields)
        if fields is not None and not is_list:
            raise UsageError(f'fields must be a list of names, such as ("jpg", "cls"), not {fields!r}.')
        if transform is not None:
            check_callable("transform=", transform, "image")
        if raw and transform is not None:
            raise UsageError(
                "With raw=True no image is decoded, so there is none to transform. Pass only one."
            )
        if max_value is not None:
            _images().check_max_value(max_value)
        self._fields = None if fields is None else [field.lower().split(";") for field in fields]
        self.transform, self._max_value, self._is_raw = transform, max_value, raw
        self.files = find_files(
            [each for path in listed(paths) for each in _expanded(path)], ignoring=_BESIDE_SHARDS
        )
        self._stamps = stamps = list(map(stamp_of, self.files))
        kind = f"index-{digest((_FORMAT, self.files))}"
        dtypes = ("<i8", "<i8", "<i8", "u1")
        self._index = cached_arrays(self.files[0], kind, stamps, dtypes, lambda: _index_of(stamps))
        self._plain_files: dict[int, str] = {}
        self._handles = Handles()
        if not len(self):
            raise DataError(
                f"{self.files[0]} has no sample, which is files with one stem, such as 1.jpg and 1.cls."
            )

    def __len__(self) -> int:
        return int(self._index.arrays[0][-1])

    def _read(self, index: int) -> Any:
        shards, samples, table, names = self._index.arrays
        shard = int(shards.searchsorted(index, "right")) - 1
        members = {}
        for *place, start, end in table.reshape(-1, 5)[slice(*samples[index : index + 2])].tolist():
            member = _Member(names[start:end].tobytes().decode(errors="surrogateescape"), *place)
            key, field = _key_and_field(member.name)
            members[field] = member

        def value(field: str) -> Any:
            return key if field == "__key__" else self._value(shard, members[field])

        present = ["__key__", *sorted(members)]
        if self._fields is None:
            return {field: value(field) for field in present}
        chosen = []
        for choices in self._fields:
            if not (found := [field for field in choices if field in present]):
                raise DataError(
                    f"{self.files[shard]}: the sample {shortened(key)!r} has no {' or '.join(choices)}, only "
                    f"{shortened(', '.join(sorted(members)))}. Check fields=, or pass on_error='skip'."
                )
            chosen.append(found[0])
        return tuple(map(value, chosen))

    def _value(self, shard: int, member: "_Member") -> Any:
        where = f"{shortened(member.name)!r} in {self.files[shard]}"
        content = self._content(shard, member)
        extension = member.name.rpartition(".")[2].lower()
        if self._is_raw:
            return content
        if extension in _IMAGES:
            return _images().ImageDecoder(where, self._max_value, content).transformed(self.transform)
        try:
            return _DECODERS.get(extension, bytes)(content)
        except (ValueError, TypeError, EOFError, RecursionError) as error:
            raise unreadable(where, error) from None

    def _content(self, shard: int, member: "_Member") -> bytes:
        try:
            (data,) = self._handles.read(
                [self._plain_file(shard)], [member.offset - _BLOCK], [_BLOCK + member.size]
            )
        except OSError as error:
            raise unreadable(self.files[shard], error) from None
        # The header holds the file's name, size and time.
        if len(data) != _BLOCK + member.size or zlib.crc32(data[:_BLOCK]) != member.checksum:
            raise DataError(
                f"{self.files[shard]} has changed since the dataset was made. Make the dataset again."
            )
        return data[_BLOCK:]

    def _plain_file(self, shard: int) -> str:
        """An inflated copy is made again if it has left the cache."""
        path = self._plain_files.get(shard)
        if path is None or (path != self.files[shard] and not os.path.exists(path)):
            try:
                path = self._plain_files[shard] = _plain_file(self._stamps[shard])
            except DataError as error:  # The sample is not at fault, so on_error="skip" must not skip it.
                raise UsageError(str(error)) from None
        return path


def _expanded(pattern: str) -> list[str]:
    """A range such as `{08..10}` stands for each of its numbers."""
    if os.path.exists(pattern) or not (found := re.search(r"\{(\d{1,9})\.\.(\d{1,9})\}", pattern)):
        return [pattern]
    head, tails = pattern[: found.start()], _expanded(pattern[found.end() :])
    first, last, width = int(found[1]), int(found[2]), min(map(len, found.groups()))
    numbers = range(first, last + 1) or range(first, last - 1, -1)
    return [f"{head}{number:0{width}}{tail}" for number in numbers for tail in tails]


# --- Decoding. No file can run code, so a pickle stays bytes. ---


_IMAGES = {"jpg", "jpeg", "png", "webp", "avif", "bmp", "gif", "tif", "tiff", "jp2", "pbm", "pgm", "ppm"}


def _images() -> Any:
    with needs_extra("images", "Decoding images"):
        from shardwise.data import images
    return images


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig")


def _tensor(content: bytes) -> torch.Tensor:
    return torch.from_numpy(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False))


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("cls", "cls2", "class", "index", "inx", "id"), lambda content: int(_text(content))),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": _tensor,
}


# --- Finding a shard's samples ---

_BLOCK = tarfile.BLOCKSIZE


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    checksum: int
    """Of the header before it."""


def _key_and_field(name: str) -> tuple[str, str]:
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, field = base.partition(".")
    return folder + slash + stem, field.lower()


def _index_of(stamps: list[Stamp]) -> list[list[Array]]:
    """Each shard's first sample, each sample's first member, five numbers a member, and the names."""
    shards, samples = array.array("q", [0]), array.array("q", [0])
    table, names = array.array("q"), bytearray()
    done = 0
    with showing_progress("Indexing", sum(stamp.size for stamp in stamps)) as show:
        for stamp in stamps:
            for sample in _samples(_members(_plain_file(stamp), stamp.path)):
                for name, *place in sample:
                    start = len(names)
                    names += name.encode(errors="surrogateescape")
                    table.extend([*place, start, len(names)])
                samples.append(samples[-1] + len(sample))
            stamp.check()
            shards.append(len(samples) - 1)
            show(done := done + stamp.size)
    return [[np.asarray(each)] for each in (shards, samples, table, names)]


def _samples(members: Iterable[_Member]) -> list[list[_Member]]:
    """A sample's files need not be adjacent, as `tar` does not sort. A repeated field begins another."""
    samples: list[dict[str, _Member]] = []
    latest: dict[str, dict[str, _Member]] = {}
    for member in members:
        key, field = _key_and_field(member.name)
        if key not in latest or field in latest[key]:
            latest[key] = {}
            samples.append(latest[key])
        latest[key][field] = member
    return [list(sample.values()) for sample in samples]


def _members(plain: str, path: str) -> Iterator[_Member]:
    """The files that belong to samples."""
    files: dict[str, _Member] = {}
    for header, checksum in _headers(plain, path):
        member = None
        if header.isreg() and not header.issparse():
            member = files[header.name] = _Member(header.name, header.offset_data, header.size, checksum)
        elif header.islnk() and header.linkname in files:
            member = files[header.name] = files[header.linkname]._replace(name=header.name)
        parts = [part for part in header.name.split("/") if part not in (".", "..")]
        if header.isdir() or any(map(is_clutter, parts)) or not _key_and_field(header.name)[1]:
            continue
        if member is None:
            raise DataError(
                f"{path}: {shortened(header.name)!r} is a link, or another file that is not stored plainly. "
                "Write the shard again, with tar --dereference and without --sparse."
            )
        yield member


def _headers(plain: str, path: str) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each with its checksum. `tarfile` alone stops silently at damage, a cut, or a second archive."""
    try:
        with open(plain, "rb") as file:
            while True:
                start = file.tell()
                with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
                    for header in archive:
                        if header.size < 0:
                            raise tarfile.ReadError("a negative size")
                        file.seek(header.offset_data - _BLOCK)
                        yield header, zlib.crc32(file.read(_BLOCK))
                if (end := file.seek(archive.offset)) == start > 0:
                    raise tarfile.ReadError(f"no header at byte {start:,}")
                while (block := file.read(_BLOCK)) and not any(block):
                    pass
                if not block and file.tell() >= end + _BLOCK:
                    return
                file.seek(-len(block), os.SEEK_CUR)
    except tarfile.TarError as error:
        raise DataError(
            f"{path} is no tar file, or is damaged or cut off ({error}). Check the path, or copy it again."
        ) from None
    except OSError as error:
        raise unreadable(path, error) from None


def _plain_file(stamp: Stamp) -> str:
    """Samples can be read in any order only from a plain tar. One process inflates it, into the cache."""
    try:
        with open(stamp.path, "rb") as source:

            def write(file: BinaryIO) -> None:
                shutil.copyfileobj(inflated(source), file)
                stamp.check()

            return cached(stamp.path, "tar", write) if codec_of(source) else stamp.path
    except OSError as error:
        raise unreadable(stamp.path, error) from None
