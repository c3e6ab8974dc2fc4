"""Checks each collective's arguments, and reduces them to a `CallSpec` that all ranks must agree on.

A training loop repeats the same few calls, so the results are cached: a repeated call costs one look-up.
Counts arrive in rows along dimension 0, and leave in elements.
"""

import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from shardwise.errors import UsageError

Counts: TypeAlias = tuple[int, ...]
DtypeShape: TypeAlias = tuple[torch.dtype, torch.Size]

_OPS = ("sum", "avg", "prod", "min", "max")
_cached = functools.lru_cache(maxsize=4096)


@dataclass(frozen=True, eq=False, slots=True)
class CallSpec:
    text: str
    digest: int
    method: str
    """The transport's method that does the work, given `(output, input, *arguments)`."""
    arguments: tuple[Any, ...]
    whole: DtypeShape | None
    """The larger tensor of an all-reduce, a reduce-scatter or an all-gather."""
    own_offset: int | None
    """How many bytes after the output the input starts, if the call is made in place."""


class AllToAllRows(NamedTuple):
    """One rank's part in an all-to-all."""

    sent: Counts
    received: Counts
    most: int
    """No two ranks trade more. It is the same on all."""


@_cached
def named(
    text: str, method: str = "", *arguments: Any, whole: DtypeShape | None = None, own_offset: int | None = 0
) -> CallSpec:
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
    return CallSpec(text, digest, method, arguments, whole, own_offset)


def describe(dtype: torch.dtype, shape: tuple[object, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


@_cached
def all_reduce(dtype: torch.dtype, shape: torch.Size, op: str) -> CallSpec:
    _check_operator(op, dtype)
    return named(_text("all_reduce", describe(dtype, shape), op=op), "all_reduce", op, whole=(dtype, shape))


@_cached
def reduce(tensor: DtypeShape, root: int, op: str, size: int) -> CallSpec:
    _check_operator(op, tensor[0])
    check_rank("root", root, size)
    return named(_text("reduce", describe(*tensor), root=root, op=op), "reduce", root, op)


@_cached
def broadcast(tensor: DtypeShape, root: int, size: int) -> CallSpec:
    check_rank("root", root, size)
    return named(_text("broadcast", describe(*tensor), root=root), "broadcast", root)


@_cached
def reduce_scatter(
    piece_dtype: torch.dtype,
    piece_shape: torch.Size,
    dtype: torch.dtype,
    shape: torch.Size,
    op: str,
    rows: Counts | None,
    rank: int,
    size: int,
) -> CallSpec:
    """The dtypes and shapes come unpacked, which makes the look-up quicker."""
    piece, whole = (piece_dtype, piece_shape), (dtype, shape)
    _check_operator(op, whole[0])
    counts, _ = _pieces("reduce_scatter", piece, whole, rows, rank, size)
    text = _text("reduce_scatter", describe(*whole), op=op, counts=rows)
    return named(
        text, "reduce_scatter", counts, op, whole=whole, own_offset=-sum(counts[:rank]) * whole[0].itemsize
    )


@_cached
def all_gather(whole: DtypeShape, piece: DtypeShape, rows: Counts | None, rank: int, size: int) -> CallSpec:
    counts, shown = _pieces("all_gather", piece, whole, rows, rank, size)
    return named(
        _text("all_gather", shown, counts=rows),
        "all_gather",
        counts,
        whole=whole,
        own_offset=sum(counts[:rank]) * whole[0].itemsize,
    )


@_cached
def rooted(
    name: str,
    whole: DtypeShape | None,
    piece: DtypeShape,
    root: int,
    rows: Counts | None,
    rank: int,
    size: int,
) -> CallSpec:
    """A `gather` or a `scatter`, of which only the root has the whole."""
    check_rank("root", root, size)
    if rank == root and whole is None:
        raise UsageError(f"{name}: rank {rank} is the root, so it must pass the whole tensor, not None.")
    counts, shown = _pieces(name, piece, whole, rows, rank, size)
    text = _text(name, shown, root=root, counts=rows)
    return named(text, name, counts, root, own_offset=None)


def as_all_to_all(name: str, counts: Counts, root: int, rank: int) -> tuple[Counts, Counts, int]:
    """The elements that `rank` receives and sends in a `gather` or a `scatter`, and the longest piece."""
    pieces = counts if rank == root else (0,) * len(counts)
    own = only(root, counts[rank], len(counts))
    return (pieces, own, max(counts)) if name == "gather" else (own, pieces, max(counts))


def only(rank: int, count: int, size: int) -> Counts:
    """Counts that are zero for every rank but one."""
    return tuple(count if member == rank else 0 for member in range(size))


@_cached
def all_to_all(output: DtypeShape, input: DtypeShape, rows: AllToAllRows | None, size: int) -> CallSpec:
    """With no `rows`, all parts are equal."""
    dtype, shape = input
    if rows is None:
        if shape.numel() % size:
            raise UsageError(
                f"all_to_all: {describe(*input)} does not divide among {size} ranks. Pass counts=."
            )
        shown, longest = describe(*input), shape.numel() // size
        sent = received = (longest,) * size
    else:
        check_counts("all_to_all", rows.sent, size)
        check_counts("all_to_all", rows.received, size)
        if max(*rows.sent, *rows.received) > rows.most:
            raise UsageError(f"all_to_all: a count is over at_most={rows.most}. Raise it, or leave it out.")
        row = math.prod(shape[1:])
        shown, longest = f"{describe(dtype, ('*', *shape[1:]))}, at_most={rows.most}", row * rows.most
        sent, received = (tuple(row * count for count in each) for each in (rows.sent, rows.received))
    _check_size("all_to_all", input, dtype, sum(sent))
    _check_size("all_to_all", output, dtype, sum(received))
    return named(_text("all_to_all", shown), "all_to_all", received, sent, longest, own_offset=None)


@_cached
def all_to_few(output: DtypeShape, input: DtypeShape, rows: AllToAllRows, size: int) -> CallSpec:
    call = all_to_all(output, input, rows, size)
    return named(
        call.text.replace("all_to_all", "all_to_few"), "all_to_few", *call.arguments, own_offset=None
    )


def check_rank(role: str, rank: int, size: int) -> None:
    if not isinstance(rank, int | np.integer) or not 0 <= rank < size:
        raise UsageError(f"{role}={rank!r} is not a rank of this communicator. Use 0 to {size - 1}.")


def check_counts(name: str, rows: Counts, size: int) -> None:
    if len(rows) != size or min(rows) < 0:
        raise UsageError(
            f"{name}: counts must hold one count of rows, zero or more, for each of {size} ranks, "
            f"not {list(rows)}."
        )


def _check_operator(op: str, dtype: torch.dtype) -> None:
    if op not in _OPS:
        raise UsageError(f"Unknown reduction {op!r}. Use one of {', '.join(map(repr, _OPS))}.")
    is_storage_only = dtype in (torch.uint16, torch.uint32, torch.uint64) or (
        dtype.is_floating_point and dtype.itemsize == 1
    )
    if (
        is_storage_only
        or (op == "avg" and dtype == torch.bool)
        or (op not in ("sum", "avg") and dtype.is_complex)
    ):
        raise UsageError(f"{dtype} has no {op!r}. Convert the tensor to float32 or int64 first.")


def _pieces(
    name: str, piece: DtypeShape, whole: DtypeShape | None, rows: Counts | None, rank: int, size: int
) -> tuple[Counts, str]:
    """The elements in each rank's piece, and a description of a piece that holds on every rank."""
    dtype, shape = piece
    if rows is None:
        counts, shown = (shape.numel(),) * size, describe(*piece)
    else:
        check_counts(name, rows, size)
        counts = tuple(math.prod(shape[1:]) * count for count in rows)
        shown = describe(dtype, ("*", *shape[1:]))
        _check_size(name, piece, dtype, counts[rank])
    if whole is not None:
        _check_size(name, whole, dtype, sum(counts))
    return counts, shown


def _check_size(name: str, tensor: DtypeShape, dtype: torch.dtype, numel: int) -> None:
    if tensor[0] != dtype:
        raise UsageError(
            f"{name}: one tensor is {tensor[0]} and the other {dtype}. Give them the same dtype."
        )
    if tensor[1].numel() != numel:
        raise UsageError(
            f"{name}: {describe(*tensor)} has {tensor[1].numel()} elements where {numel} are needed. "
            "If the ranks' pieces differ in size, pass counts= with each rank's number of rows."
        )


def _text(name: str, tensor: str, **options: object) -> str:
    shown = (f", {key}={value}" for key, value in options.items() if value not in (None, "sum"))
    return f"{name}({tensor}{''.join(shown)})"
