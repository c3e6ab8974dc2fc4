"""Writes safetensors one tensor at a time, and reads any box of a tensor.

Checkpoints, exports and `weights=` all go through this file. The library's own writer needs all the tensors
in memory, and its reader maps whole files, whose pages would count as the rank's memory.
"""

import contextlib
import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import BufferedReader, BufferedWriter
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from shardwise._utils import stores
from shardwise._utils.schema import Natural
from shardwise._utils.stores import AnyPath, Download, StorePath
from shardwise.checkpoint.errors import explain_os_errors
from shardwise.checkpoint.tensors import Shape, TensorMeta, bytes_of, memory_of, window
from shardwise.errors import CheckpointError

BLOCK = 16 << 20
"""Bytes under one checksum. Any number of ranks can then share the checking of a file."""

METADATA = {"writer": "shardwise", "format": "pt"}
SIGNATURE = b'{"__metadata__":{"writer":"shardwise"'

CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
"""A tensor of any other type is entered as bytes."""


# --- Writing ---


@dataclass
class Written:
    offsets: list[int] = field(default_factory=list)
    """Where in the file each tensor begins."""
    size: int = 0
    checksums: list[int] = field(default_factory=list)


def widest_first(metas: Mapping[str, TensorMeta]) -> dict[str, TensorMeta]:
    """The order in which every tensor is aligned, although the format allows no gaps."""
    return dict(sorted(metas.items(), key=lambda item: -item[1].dtype.itemsize))


def write_tensors(
    path: AnyPath,
    metas: Mapping[str, TensorMeta],
    tensors: Iterable[Tensor],
    metadata: Mapping[str, str] | None = None,
) -> Written:
    """Creates `path` with `tensors`, which come in the order of `metas`. Returns once it is on disk."""
    with stores.create(path, sum(meta.nbytes for meta in metas.values())) as file:

        def write(piece: memoryview, end: int) -> None:
            file.write(piece)
            if isinstance(file, BufferedWriter) and not end % BLOCK:
                _start_flushing(file.fileno(), end - BLOCK)

        return encode_tensors(metas, tensors, metadata or {}, write)


def encode_tensors(
    metas: Mapping[str, TensorMeta],
    tensors: Iterable[Tensor],
    metadata: Mapping[str, str],
    write: Callable[[memoryview, int], None],
) -> Written:
    """Gives `write` each piece of the file, and where it ends. None crosses the end of a block."""
    written = Written()

    def append(data: memoryview) -> None:
        while data:
            if not written.size % BLOCK:
                written.checksums.append(0)
            room = BLOCK - written.size % BLOCK
            piece, data = data[:room], data[room:]
            written.size += len(piece)
            write(piece, written.size)
            written.checksums[-1] = zlib.crc32(piece, written.checksums[-1])

    append(memoryview(_encode_header(metas, metadata)))
    for _, tensor in zip(metas, tensors, strict=True):
        written.offsets.append(written.size)
        append(bytes_of(tensor))
    return written


def _encode_header(metas: Mapping[str, TensorMeta], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {**METADATA, **metadata}}
    end = 0
    for name, meta in metas.items():
        code, shape = (CODES[meta.dtype], meta.shape) if meta.dtype in CODES else ("U8", (meta.nbytes,))
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end + meta.nbytes]}
        end += meta.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _start_flushing(descriptor: int, offset: int) -> None:
    """Linux takes this advice by starting to write the block out, so the disk works while we do."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, BLOCK, os.POSIX_FADV_DONTNEED)


# --- Reading tensors ---

AGAIN = "Download or export it again."

_WORTH_A_SEEK = 64 << 10
"""A shorter gap between the bytes of a box is read and dropped, which is faster than another call."""
_WORTH_A_REQUEST = 1 << 20
"""The same in a store."""

_File = BufferedReader | Download

Index = tuple[slice, ...]
"""A box, as in `tensor[index]`. Its slices have no step, and it may leave out the last dimensions."""


def empty_box(
    shape: Shape, index: Index | None, dtype: torch.dtype, device: torch.device | str
) -> tuple[Tensor, list[int]]:
    """A tensor to read a box into, and the box's corner."""
    spans = [range(size) for size in shape]
    for dim, part in enumerate(index or ()):
        assert part.step in (None, 1)
        spans[dim] = spans[dim][part]
    return torch.empty(list(map(len, spans)), dtype=dtype, device=device), [span.start for span in spans]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that lies in a file in row-major order."""

    path: AnyPath
    offset: int
    meta: TensorMeta
    stamp: tuple[int, object] | None = None
    """The file's size, and its time or version, when its header was read, if it was."""
    sample: bytes = b""
    """Some of its bytes, which are enough to tell two trainings apart. In a store, the file's version."""

    def read(
        self, index: Index | None = None, dtype: torch.dtype | None = None, device: torch.device | str = "cpu"
    ) -> Tensor:
        """All of it or a box, by default in the type that it is stored in."""
        target, corner = empty_box(self.meta.shape, index, dtype or self.meta.dtype, device)
        with explain_os_errors(f"read {self.path}", AGAIN):
            self.read_into(target, corner)
        return target

    def read_into(self, target: Tensor, corner: Sequence[int]) -> None:
        """Fills `target` with the box at `corner`. Holds at most one `BLOCK` beside it."""
        if not target.numel():
            return
        with self.path.open("rb") as file:
            self._read_rows(
                file, self.offset, self.meta.shape or (1,), torch.atleast_1d(target), corner or [0]
            )
            if self.stamp and self.stamp != _stamp(self.path, file):
                raise self._changed()

    def blocks(self) -> Iterator[Tensor]:
        """Its values, flat, a few at a time."""
        dtype, count = self.meta.dtype, math.prod(self.meta.shape)
        flat, step = replace(self, meta=TensorMeta(dtype, (count,))), BLOCK // dtype.itemsize
        for start in range(0, count, step):
            yield flat.read((slice(start, start + step),))

    def _read_rows(
        self, file: _File, offset: int, shape: Shape, target: Tensor, corner: Sequence[int]
    ) -> None:
        """`offset` and `shape` are those of the tensor, or of one of its rows."""
        row = TensorMeta(self.meta.dtype, shape[1:])
        offset += corner[0] * row.nbytes
        gap = row.nbytes - math.prod(target.shape[1:]) * row.dtype.itemsize
        long_gap = _WORTH_A_REQUEST if isinstance(file, Download) else _WORTH_A_SEEK
        file.seek(offset)
        if target.is_cpu and target.is_contiguous() and (target.dtype, target.shape[1:]) == row:
            self._fill(target, file)
        elif gap >= long_gap or row.nbytes > BLOCK:
            for number in range(len(target)):
                self._read_rows(file, offset + number * row.nbytes, row.shape, target[number], corner[1:])
        else:
            buffer = TensorMeta(row.dtype, (min(len(target), BLOCK // row.nbytes), *row.shape)).empty("cpu")
            for rows in target.split(len(buffer)):
                self._fill(buffer[: len(rows)], file)
                rows.copy_(window(buffer, (0, *corner[1:]), rows.shape))

    def _fill(self, tensor: Tensor, file: _File) -> None:
        if file.readinto(memory_of(tensor)) < tensor.nbytes:
            raise self._changed()

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} changed while it was being loaded. Start again.")


# --- Reading and checking a header ---

_DTYPES = {code: dtype for dtype, code in CODES.items()}
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_SAMPLE = 256


class Header(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, Any]


def read_header(path: AnyPath) -> Header:
    """Raises a `CheckpointError` unless the file is as long as its header says."""
    with path.open("rb") as file:
        stamp = _stamp(path, file)
        size = stamp[0]
        header, start = _decode_header(path, file, size)
        metadata = header.pop("__metadata__", None)
        spans = sorted(_span(path, key, entry) for key, entry in header.items())
        tensors, end = {}, 0
        for begin, stop, key, meta in spans:
            if begin != end or stop - begin != meta.nbytes:
                raise CheckpointError(
                    f"The header of {path} gives {key} bytes that cannot be its own. {AGAIN}"
                )
            end = stop
            if isinstance(file, Download):  # Each sample would take a request.
                sample = str(stamp).encode()
            else:
                file.seek(min(start + (begin + stop) // 2, size))
                sample = file.read(min(_SAMPLE, (stop - begin + 1) // 2))
            tensors[key] = StoredTensor(path, start + begin, meta, stamp, sample)
    if start + end != size:
        fault = "is truncated" if size < start + end else "is too long"
        raise CheckpointError(f"{path} {fault}: it has {size:,} bytes, not {start + end:,}. {AGAIN}")
    return Header(tensors, metadata if isinstance(metadata, dict) else {})


def refuse_pickle(path: AnyPath) -> CheckpointError:
    return CheckpointError(
        f"{path} is a pickle, which can run code and cannot be read by rows. Convert it with "
        "safetensors.torch.save_file(torch.load(path), 'model.safetensors'), or with save_pretrained."
    )


def _decode_header(path: AnyPath, file: _File, size: int) -> tuple[dict[str, Any], int]:
    """With the offset at which the values begin."""
    opening = file.read(64)
    length = int.from_bytes(opening[:8], "little")
    if opening[8:9] != b"{" or length > _LONGEST_HEADER:
        if opening.startswith((b"PK\x03\x04", b"\x80")):
            raise refuse_pickle(path)
        if opening.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        raise CheckpointError(f"{path} ({size:,} bytes) is not a safetensors file. {AGAIN}")
    if 8 + length > size:
        raise CheckpointError(f"{path} is truncated: its {size:,} bytes end within the header. {AGAIN}")
    file.seek(8)
    try:
        return json.loads(file.read(length)), 8 + length
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"The header of {path} is malformed ({error}). {AGAIN}") from None


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Natural, ...]
    data_offsets: tuple[Natural, Natural]


def _span(path: AnyPath, key: str, fields: Any) -> tuple[int, int, str, TensorMeta]:
    try:
        entry = msgspec.convert(fields, _HeaderEntry)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The header of {path} is malformed ({key}: {error}). {AGAIN}") from None
    if entry.dtype not in _DTYPES:
        raise CheckpointError(f"{path} holds {key} as {entry.dtype}. Give weights that are not quantised.")
    return *entry.data_offsets, key, TensorMeta(_DTYPES[entry.dtype], entry.shape)


def _stamp(path: AnyPath, file: _File) -> tuple[int, object]:
    if isinstance(path, StorePath):
        size, _, version = path.stat()
        return size, version
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
