"""Reads rows of safetensors. The library's own reader maps whole files, whose pages would count as ours."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from shardwise.checkpoint import folder
from shardwise.checkpoint.tensor_file import BLOCK, CODES, memory_of
from shardwise.errors import CheckpointError

AGAIN = "Download or export it again."

_DTYPES = {code: dtype for dtype, code in CODES.items()}
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_SAMPLE = 256


@dataclass(frozen=True)
class Entry:
    path: Path
    stamp: tuple[int, int]
    """The file's size and time, when its header was read."""
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    sample: bytes
    """Some of its bytes, which are enough to tell two trainings apart."""

    def read(self, dtype: torch.dtype, device: torch.device, rows: slice | None = None) -> Tensor:
        shape, offset = self.shape, self.offset
        if rows is not None:
            wanted = range(shape[0])[rows]
            offset += wanted.start * math.prod(shape[1:]) * self.dtype.itemsize
            shape = (len(wanted), *shape[1:])
        result = torch.empty(shape, dtype=dtype, device=device)
        is_direct = result.is_cpu and dtype == self.dtype
        with folder.explained(f"read {self.path}", AGAIN), self.path.open("rb") as file:
            file.seek(offset)
            for piece in result.view(-1).split(BLOCK // self.dtype.itemsize) if result.numel() else ():
                block = piece if is_direct else torch.empty(len(piece), dtype=self.dtype, device="cpu")
                if file.readinto(memory_of(block)) < block.nbytes or _stamp(file) != self.stamp:
                    raise CheckpointError(f"{self.path} changed while it was being loaded. Start again.")
                if not is_direct:
                    piece.copy_(block)
        return result

    def blocks(self) -> Iterator[Tensor]:
        """Its values, flat, a few at a time."""
        flat, step = replace(self, shape=(math.prod(self.shape),)), BLOCK // self.dtype.itemsize
        for start in range(0, flat.shape[0], step):
            yield flat.read(self.dtype, torch.device("cpu"), slice(start, start + step))


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, Any]


def read_header(path: Path) -> Header:
    """Raises a `CheckpointError` unless the file is as long as its header says."""
    with path.open("rb") as file:
        header, start = _header(path, file, _stamp(file)[0])
        metadata = header.get("__metadata__")
        return Header(_entries(path, file, header, start), metadata if isinstance(metadata, dict) else {})


def refuse_pickle(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is a pickle, which can run code and cannot be read by rows. Convert it with "
        "safetensors.torch.save_file(torch.load(path), 'model.safetensors'), or with save_pretrained."
    )


def _entries(path: Path, file: BinaryIO, header: dict[str, Any], start: int) -> dict[str, Entry]:
    stamp = _stamp(file)
    try:
        spans = sorted(_span(path, key, each) for key, each in header.items() if key != "__metadata__")
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The header of {path} is malformed ({error!r}). {AGAIN}") from None
    entries, end = {}, 0
    for begin, stop, key, shape, dtype in spans:
        if begin != end or stop - begin != math.prod(shape) * dtype.itemsize:
            raise CheckpointError(f"The header of {path} gives {key} bytes that cannot be its own. {AGAIN}")
        end = stop
        file.seek(min(start + (begin + stop) // 2, stamp[0]))
        sample = file.read(min(_SAMPLE, (stop - begin + 1) // 2))
        entries[key] = Entry(path, stamp, start + begin, shape, dtype, sample)
    if start + end != stamp[0]:
        fault = "is truncated" if stamp[0] < start + end else "is too long"
        raise CheckpointError(f"{path} {fault}: it has {stamp[0]:,} bytes, not {start + end:,}. {AGAIN}")
    return entries


def _header(path: Path, file: BinaryIO, size: int) -> tuple[dict[str, Any], int]:
    """With the offset at which the values begin."""
    file.seek(0)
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


def _span(path: Path, key: str, entry: Any) -> tuple[int, int, str, tuple[int, ...], torch.dtype]:
    (begin, stop), shape = entry["data_offsets"], tuple(entry["shape"])
    if not all(type(number) is int and number >= 0 for number in (begin, stop, *shape)):
        raise ValueError(f"{key} has a size that is not a whole number")
    if entry["dtype"] not in _DTYPES:
        raise CheckpointError(f"{path} holds {key} as {entry['dtype']}. Give weights that are not quantised.")
    return begin, stop, key, shape, _DTYPES[entry["dtype"]]


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
