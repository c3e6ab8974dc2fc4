"""Reads rows of safetensors. The library's own reader maps whole files, whose pages would count as ours."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import torch
from torch import Tensor

from shardwise.checkpoint import folder
from shardwise.checkpoint.tensor_file import BLOCK, CODES, SIGNATURE, memory_of
from shardwise.errors import CheckpointError
from shardwise.store.origin import finding

_DTYPES = {code: dtype for dtype, code in CODES.items()}
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_SAMPLE = 256
_AGAIN = "Download or export it again."


class Source(Protocol):
    """A tensor that files can give."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, dtype: torch.dtype, device: torch.device, rows: slice | None = None) -> Tensor: ...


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
        with folder.explained(f"read {self.path}", _AGAIN), self.path.open("rb") as file:
            file.seek(offset)
            for piece in result.view(-1).split(BLOCK // self.dtype.itemsize) if result.numel() else ():
                block = piece if is_direct else torch.empty(len(piece), dtype=self.dtype, device="cpu")
                if file.readinto(memory_of(block)) < block.nbytes or _stamp(file) != self.stamp:
                    raise CheckpointError(f"{self.path} changed while it was being loaded. Start again.")
                if not is_direct:
                    piece.copy_(block)
        return result


class Weights:
    """The checked headers of a file, or of an index's parts."""

    def __init__(self, weights: str | os.PathLike[str]) -> None:
        self.name = os.fspath(weights)
        self.entries: dict[str, Entry] = {}
        self.is_export = False
        """Whether we wrote it, and so under the names that a model has in memory."""
        with folder.explained(f"read {self.name}", "Check the path and its permissions."):
            for path, keys in finding.find(weights).items():
                with path.open("rb") as file:
                    self.is_export = file.read(8 + len(SIGNATURE))[8:] == SIGNATURE
                    entries = _entries(path, file)
                if lacking := [key for key in keys or () if key not in entries]:
                    raise CheckpointError(
                        f"{path} lacks {some(lacking)}, against what its index says. {_AGAIN}"
                    )
                self.entries |= {key: entries[key] for key in keys or entries}

    @property
    def fingerprint(self) -> str:
        facts = sorted((key, e.shape, str(e.dtype), e.sample) for key, e in self.entries.items())
        return hashlib.blake2b(repr(facts).encode(), digest_size=6).hexdigest()


def some(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _entries(path: Path, file: BinaryIO) -> dict[str, Entry]:
    stamp = _stamp(file)
    header, start = _header(path, file, stamp[0])
    try:
        spans = sorted(_span(path, key, each) for key, each in header.items() if key != "__metadata__")
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The header of {path} is malformed ({error!r}). {_AGAIN}") from None
    entries, end = {}, 0
    for begin, stop, key, shape, dtype in spans:
        if begin != end or stop - begin != math.prod(shape) * dtype.itemsize:
            raise CheckpointError(f"The header of {path} gives {key} bytes that cannot be its own. {_AGAIN}")
        end = stop
        file.seek(min(start + (begin + stop) // 2, stamp[0]))
        sample = file.read(min(_SAMPLE, (stop - begin + 1) // 2))
        entries[key] = Entry(path, stamp, start + begin, shape, dtype, sample)
    if start + end != stamp[0]:
        fault = "is truncated" if stamp[0] < start + end else "is too long"
        raise CheckpointError(f"{path} {fault}: it has {stamp[0]:,} bytes, not {start + end:,}. {_AGAIN}")
    return entries


def _header(path: Path, file: BinaryIO, size: int) -> tuple[dict[str, Any], int]:
    """With the offset at which the values begin."""
    file.seek(0)
    opening = file.read(64)
    length = int.from_bytes(opening[:8], "little")
    if opening[8:9] != b"{" or length > _LONGEST_HEADER:
        if opening.startswith((b"PK\x03\x04", b"\x80")):
            raise finding.refuse_pickle(path)
        if opening.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        raise CheckpointError(f"{path} ({size:,} bytes) is not a safetensors file. {_AGAIN}")
    if 8 + length > size:
        raise CheckpointError(f"{path} is truncated: its {size:,} bytes end within the header. {_AGAIN}")
    file.seek(8)
    try:
        return json.loads(file.read(length)), 8 + length
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"The header of {path} is malformed ({error}). {_AGAIN}") from None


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
