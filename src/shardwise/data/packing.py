"""Documents packed into rows of one length, within which a language model keeps them apart."""

import array
import bisect
from typing import Any, Self

import numpy as np
import torch

from shardwise._torch.loading import collate_as
from shardwise._utils.arguments import integer
from shardwise.data import packed_rows
from shardwise.data.corpus import tokenize
from shardwise.data.documents import find_corpus
from shardwise.data.files import Numbers, Paths
from shardwise.data.mapped import Array
from shardwise.data.reader import Reader
from shardwise.data.tokenizer import first_token, last_token
from shardwise.errors import DataError

_FORMAT = 2  # Raise it when the same documents would give other rows.
_OPEN_ROWS = 256
_IGNORED = -100


class PackedText(Reader):
    """Gives the arguments of a transformers model for a row of whole documents. Call `model(**batch)`.

    `input_ids`, `position_ids` and `labels` are int64 tensors of `block_size`. The positions restart at each
    document, from which transformers makes a mask that keeps attention within it. The labels are -100 at a
    document's first token and on padding. `use_cache` is false, since with a cache it makes no such mask.
    A distributed model that would attend across the documents all the same is refused.

    Each text file is a document, and so is each row of a JSONL or Parquet file. One that is longer than
    `block_size` is cut into parts that overlap by a token, so that each token is still predicted once.

    Args:
        paths: Files, folders or patterns.
        tokenizer: One from Hugging Face, tiktoken or SentencePiece, or any function from text to token ids.
        column: The field of JSONL and Parquet files that has the text. With None, all files are plain text.
        bos: The token that begins each document. By default the tokenizer's `bos_token_id`, if it adds that.
        separator: The token that ends each document. By default the tokenizer's `eos_token_id`, `eot_token`
            or `eos_id()`, if any.
        special_tokens: Whether a special token's name in the text stands for that token, as it does in text
            from a chat template. By default it is plain text, and a warning tells of the first.
        encoding: Of files with no byte-order mark. By default UTF-8.
        tidy: Also evens out what cannot be seen: blanks at the ends of lines and documents, and how accents
            are encoded.
        cache_key: A name for a tokenizer written in Python, whose tokens are otherwise not cached. Change it
            whenever the tokenizer changes.
    """

    def __init__(
        self,
        paths: Paths,
        tokenizer: Any,
        block_size: int,
        *,
        column: str | None = "text",
        bos: int | None = None,
        separator: int | None = None,
        special_tokens: bool | None = None,
        encoding: str | None = None,
        tidy: bool = False,
        cache_key: str | None = None,
    ) -> None:
        self.block_size = integer("block_size", block_size, 2)
        self.files = find_corpus(paths, column)
        self._corpus = tokenize(
            self.files,
            tokenizer,
            column=column,
            bos=first_token(tokenizer) if bos is None else bos,
            separator=last_token(tokenizer) if separator is None else separator,
            special_tokens=special_tokens,
            encoding=encoding,
            tidy=tidy,
            cache_key=cache_key,
        )
        tokens, offsets = self._corpus.arrays
        self._rows = self._corpus.derive(
            f"rows-{_FORMAT}-{self.block_size}",
            ("<i8", "<i4", "<i8", "<i8", "<i4", "<i4"),
            lambda: _with_index(tokens, *_pack(offsets, self.block_size), size=self.block_size),
        )
        if not len(self):
            raise DataError(
                "No document has two tokens or more, so there is nothing to predict. Add more text."
            )
        packed_rows.register(self.block_size, self._rows.arrays[3:])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        packed_rows.register(self.block_size, self._rows.arrays[3:])

    def __len__(self) -> int:
        return len(self._rows.arrays[2]) - 1

    def _read(self, index: int) -> dict[str, Any]:
        (tokens, _), (starts, lengths, rows) = self._corpus.arrays, self._rows.arrays[:3]
        ids, positions = np.zeros(self.block_size, np.int64), np.arange(self.block_size, dtype=np.int64)
        labels = np.full(self.block_size, _IGNORED, np.int64)
        parts, at = slice(*rows[index : index + 2]), 0
        for start, length in zip(starts[parts].tolist(), lengths[parts].tolist(), strict=True):
            ids[at : at + length] = tokens[start : start + length]
            labels[at + 1 : at + length] = ids[at + 1 : at + length]
            positions[at : at + length] -= at
            at += length
        positions[at:] -= at  # The padding is one more sequence.
        return {
            "input_ids": torch.from_numpy(ids),
            "position_ids": torch.from_numpy(positions),
            "labels": torch.from_numpy(labels),
            "use_cache": _Off(),
        }


class _Off(str):
    """A sample's `use_cache`. False would be collated into a tensor, which has no truth value.

    The default collator of transformers leaves a string out, and its Trainer turns the cache off itself.
    """


class _BatchOff(dict[str, Any]):
    """A batch's. It is false, has no rows to split, and lets a script move all the batch's values."""

    def to(self, *_: object, **__: object) -> Self:
        return self

    cuda = cpu = to


collate_as(_Off, _BatchOff)


def _pack(offsets: Numbers, size: int) -> list[Numbers]:
    """The starts and lengths of the documents' parts, row by row, and the offsets of the rows in those."""
    counts = np.maximum(0, -(-(np.diff(offsets) - 1) // (size - 1)))
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(offsets[:-1], counts) + within * (size - 1)
    lengths = np.minimum(size, np.repeat(offsets[1:], counts) - starts)
    rows = _best_fit(lengths, size)
    order = np.argsort(rows, kind="stable")
    return [starts[order], lengths[order], np.append(0, np.cumsum(np.bincount(rows)))]


def _with_index(tokens: Array, starts: Numbers, lengths: Numbers, rows: Numbers, *, size: int) -> list[Array]:
    """The same, and what `packed_rows` is to know of the rows that have several parts."""
    several = np.flatnonzero(np.diff(rows) > 1)
    keys, padding = np.empty(len(several), np.int64), np.zeros(size, np.uint32)
    for at, row in enumerate(several):
        parts = (tokens[starts[part] :][: lengths[part]] for part in range(rows[row], rows[row + 1]))
        keys[at] = packed_rows.key_of(np.concatenate([*parts, padding]), size)
    several, totals = several[np.argsort(keys)], np.append(0, np.cumsum(lengths))
    first, last = rows[several], rows[several + 1]
    return [starts, lengths, rows, np.sort(keys), lengths[first], totals[last] - totals[first]]


def _best_fit(lengths: Numbers, size: int) -> Numbers:
    """The row of each part: of the open rows, the fullest that has room for it.

    Sorting by length first would pad a little less, but would put all the short documents at the end.
    """
    rows, count = array.array("q"), 0
    open_rows: list[tuple[int, int]] = []  # The room and the number of each, sorted.
    for length in map(int, lengths):
        at = bisect.bisect_left(open_rows, (length, 0))
        room, row = open_rows.pop(at) if at < len(open_rows) else (size, count)
        count = max(count, row + 1)
        rows.append(row)
        bisect.insort(open_rows, (room - length, row))
        if len(open_rows) > _OPEN_ROWS:
            del open_rows[0]
    return np.asarray(rows)
