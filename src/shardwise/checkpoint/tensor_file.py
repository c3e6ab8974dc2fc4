"""Writes safetensors one tensor at a time. The library's own writer needs them all in memory."""

import contextlib
import ctypes
import json
import os
import struct
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.held import Form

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


@dataclass
class Written:
    offsets: list[int] = field(default_factory=list)
    """Where in the file each tensor begins."""
    size: int = 0
    checksums: list[int] = field(default_factory=list)


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU. `.numpy()` would forbid resizing it ever after."""
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    array: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")


def bytes_of(tensor: Tensor) -> memoryview:
    """The values of any dense tensor, copied only if need be."""
    return memory_of(tensor.detach().resolve_conj().resolve_neg().cpu().contiguous())


def has_same_bits(one: Tensor, other: Tensor) -> bool:
    """Of flat tensors. `torch.equal` takes no float8, and finds NaN unlike itself."""
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def widest_first(forms: Mapping[str, Form]) -> dict[str, Form]:
    """The order in which every tensor is aligned, although the format allows no gaps."""
    return dict(sorted(forms.items(), key=lambda item: -item[1].dtype.itemsize))


def write_tensors(
    path: Path,
    forms: Mapping[str, Form],
    tensors: Iterable[Tensor],
    metadata: Mapping[str, str] | None = None,
) -> Written:
    """Creates `path` with `tensors`, which come in the order of `forms`. Returns once it is on disk."""
    written = Written()
    with path.open("xb") as file:

        def append(data: memoryview) -> None:
            while data:
                if not written.size % BLOCK:
                    written.checksums.append(0)
                room = BLOCK - written.size % BLOCK
                piece, data = data[:room], data[room:]
                file.write(piece)
                written.checksums[-1] = zlib.crc32(piece, written.checksums[-1])
                written.size += len(piece)
                if not written.size % BLOCK:
                    _start_flushing(file.fileno(), written.size - BLOCK)

        append(memoryview(_header(forms, metadata or {})))
        for _, tensor in zip(forms, tensors, strict=True):
            written.offsets.append(written.size)
            append(bytes_of(tensor))
        file.flush()
        os.fsync(file.fileno())
    return written


def _header(forms: Mapping[str, Form], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {**METADATA, **metadata}}
    end = 0
    for name, form in forms.items():
        code, shape = (CODES[form.dtype], form.shape) if form.dtype in CODES else ("U8", (form.nbytes,))
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end + form.nbytes]}
        end += form.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _start_flushing(descriptor: int, offset: int) -> None:
    """Linux takes this advice by starting to write the block out, so the disk works while we do."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, BLOCK, os.POSIX_FADV_DONTNEED)
