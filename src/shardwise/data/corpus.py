"""Tokenizes a corpus, in one process for all that share the cache."""

import array
import contextlib
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardwise._utils.arguments import integer
from shardwise._utils.files import cache_folder
from shardwise.comm.preparing import preparing
from shardwise.data.documents import read_documents
from shardwise.data.files import Stamp, digest, stamp_of
from shardwise.data.mapped import Array, Arrays, cached_arrays
from shardwise.data.progress import showing_progress
from shardwise.data.tokenizer import Tokenizer
from shardwise.errors import ShardwiseWarning, UsageError

_FORMAT = 1  # Raise it when the same files and arguments would give another entry.
_BATCH = 1 << 20  # Characters.


def tokenize(
    files: list[str],
    tokenizer: Any,
    *,
    column: str | None,
    bos: int | None,
    separator: int | None,
    special_tokens: bool | None,
    encoding: str | None,
    tidy: bool,
    cache_key: str | None,
) -> Arrays:
    """Two arrays: the tokens of all the documents, and the offsets of each document and of the end."""
    for name, value in {"column": column, "cache_key": cache_key}.items():
        if not isinstance(value, str | None):
            raise UsageError(f"{name} must be a string or None, not {value!r}.")
    if not isinstance(special_tokens, bool | None):
        raise UsageError(f"special_tokens must be True, False or None, not {special_tokens!r}.")
    separator = getattr(tokenizer, "eos_token_id", None) if separator is None else separator
    before = [] if bos is None else [integer("bos", bos, 0)]
    after = [] if separator is None else [integer("separator", separator, 0)]
    encoder, stamps = Tokenizer(tokenizer, special_tokens), list(map(stamp_of, files))

    def compute(title: str) -> list[Iterable[Array]]:
        offsets = array.array("q", [0])
        documents = _documents(stamps, column, encoding, tidy, title)
        # Both are lazy, so the offsets are taken only once the tokens have been.
        return [_tokens(documents, encoder, before, after, offsets), map(np.asarray, [offsets])]

    names = encoder.fingerprint(), cache_key
    if names == (None, None):
        title = "Tokenizing in every process (pass cache_key= to do it once)"
    elif not all(stamp.size or os.path.isfile(stamp.path) for stamp in stamps) or not _can_cache():
        title = "Tokenizing in every process"  # A pipe's stamp says nothing of its content.
    else:
        options = column, before, after, bool(special_tokens), encoding, bool(tidy)
        kind = f"tokens-{digest((_FORMAT, files, names, options))}"
        return cached_arrays(files[0], kind, stamps, ("<u4", "<i8"), lambda: compute("Tokenizing"))
    tokens, offsets = compute(title)
    with preparing():
        compact = [part.astype(np.min_scalar_type(part.max(initial=0))) for part in tokens]
    return Arrays([np.concatenate(compact), *offsets])


def _can_cache() -> bool:
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    if cache_folder().is_dir() and os.access(cache_folder(), os.W_OK):
        return True
    warnings.warn(
        f"Cannot write to {cache_folder()}, so every rank tokenizes all the text, and keeps it in memory. "
        "Set SHARDWISE_CACHE to a folder that is writable and has room.",
        ShardwiseWarning,
        stacklevel=4,
    )
    return False


def _documents(
    stamps: list[Stamp], column: str | None, encoding: str | None, tidy: bool, title: str
) -> Iterator[Iterator[str]]:
    done = 0
    with showing_progress(title, sum(stamp.size for stamp in stamps)) as show:

        def on_read(count: int) -> None:
            show(done + count)

        for stamp in stamps:
            yield from read_documents(stamp.path, column, encoding, tidy, on_read)
            if os.path.isfile(stamp.path):
                stamp.check()  # Otherwise a mix of two versions could be cached as the first.
            done += stamp.size


def _tokens(
    documents: Iterable[Iterable[str]],
    tokenizer: Tokenizer,
    before: list[int],
    after: list[int],
    offsets: "array.array[int]",
) -> Iterator[Array]:
    """The tokens in parts. Each document's end is added to `offsets`."""
    opening, ending, count = np.array(before, np.uint32), np.array(after, np.uint32), 0
    text = nothing = np.empty(0, np.uint32)

    def unless_in(edge: Array, mark: Array) -> Array:
        """Text from a chat template may begin and end with these tokens already."""
        return nothing if tokenizer.reads_special_tokens and np.array_equal(edge, mark) else mark

    for batch in _batches(documents):
        encoded = deque(tokenizer.encode([piece for piece in batch if isinstance(piece, str)]))
        parts = [nothing]
        for piece in batch:
            if piece is _BEGIN:
                parts.append(unless_in(encoded[0][:1], opening))
            elif piece is _END:
                parts.append(unless_in(text[-1:], ending))
            else:
                parts.append(text := encoded.popleft())
            count += len(parts[-1])
            if piece is _END:
                offsets.append(count)
        yield np.concatenate(parts)


_BEGIN, _END = object(), object()


def _batches(documents: Iterable[Iterable[str]]) -> Iterator[list[object]]:
    """Pieces of text, with `_BEGIN` and `_END` around those of each document that has any."""
    batch, size = list[object](), 0
    for document in documents:
        marks = [_BEGIN]
        for piece in document:
            batch += [*marks, piece]
            marks = []
            if (size := size + len(piece)) >= _BATCH:
                yield batch
                batch, size = [], 0
        if not marks:
            batch.append(_END)
    yield batch
