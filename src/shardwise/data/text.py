"""Text files as blocks of tokens, for language models."""

import copy
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shardwise._utils.arguments import integer
from shardwise.data.files import Paths, find_files, read_text_pieces
from shardwise.data.reader import Reader
from shardwise.errors import DataError, UsageError

_PIECE = 1 << 20  # Characters. Tokenizers take a hundred times their input's size in memory.
# Where to cut a long text, the best place first. Few tokens span the gap between two words.
_BREAKS = [re.compile(pattern) for pattern in (r"(?<=\w)(?= \w)", r"(?<=\S\n)(?=\S)", r"(?<=\n)", r"")]


class TextBlocks(Reader):
    """Gives int64 tensors of `block_size` tokens. The files are joined, and a last, short block is left out.

    Args:
        paths: Files, folders or patterns.
        tokenizer: One from Hugging Face, tiktoken or SentencePiece, or any function from text to token ids.
        separator: The token that follows each file. By default the tokenizer's `eos_token_id`, if it has one.
        encoding: Of files with no byte-order mark. By default UTF-8.
        tidy: Also evens out what cannot be seen: blanks at the ends of lines and files, and how accents are
            encoded.
    """

    def __init__(
        self,
        paths: Paths,
        tokenizer: Any,
        block_size: int,
        *,
        separator: int | None = None,
        encoding: str | None = None,
        tidy: bool = False,
    ) -> None:
        self.block_size = integer("block_size", block_size)
        self.files = find_files(paths)
        encode = _encoder(tokenizer)
        separator = getattr(tokenizer, "eos_token_id", None) if separator is None else separator
        ending = [] if separator is None else [_compact([integer("separator", separator, 0)])]
        parts = []
        for file in self.files:
            texts = read_text_pieces(file, encoding)
            tokens = [_compact(encode(piece)) for piece in _pieces(_tidied(texts) if tidy else texts)]
            parts += tokens + ending if tokens else []
        if (count := sum(map(len, parts))) < block_size:
            raise DataError(
                f"The text has {count:,} tokens, too few for a block of {block_size:,}. Add more text."
            )
        self._tokens = np.concatenate(parts)

    def __len__(self) -> int:
        return len(self._tokens) // self.block_size

    def _read(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self._tokens[index * self.block_size :][: self.block_size].astype(np.int64))


def _encoder(tokenizer: Any) -> Callable[[str], Any]:
    """It adds no special tokens, and reads their names in the text as plain text."""
    if hasattr(tokenizer, "split_special_tokens"):  # transformers
        return functools.partial(
            tokenizer.encode, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
    if hasattr(tokenizer, "encode_special_tokens"):  # tokenizers
        plain = copy.deepcopy(tokenizer)
        plain.no_truncation()
        plain.no_padding()
        plain.encode_special_tokens = True
        return functools.partial(plain.encode, add_special_tokens=False)
    method = "encode_ordinary" if hasattr(tokenizer, "encode_ordinary") else "encode"
    encode: Callable[[str], Any] = getattr(tokenizer, method, tokenizer)
    if isinstance(tokenizer, str) or not callable(encode):
        raise UsageError(
            f"tokenizer must have an `encode` or be a function, not {tokenizer!r}. "
            "To load one by name, use transformers.AutoTokenizer.from_pretrained."
        )
    return encode


def _compact(encoded: Any) -> npt.NDArray[Any]:
    encoded = encoded.get("input_ids") if isinstance(encoded, Mapping) else getattr(encoded, "ids", encoded)
    tokens = (
        np.frombuffer(encoded, np.uint8) if isinstance(encoded, bytes) else np.asarray(encoded).reshape(-1)
    )
    if len(tokens) and (tokens.dtype.kind not in "iu" or tokens.min() < 0):
        raise UsageError(f"The tokenizer must give token ids, integers from 0 up, not {tokens[:3].tolist()}.")
    return tokens.astype(np.min_scalar_type(int(tokens.max(initial=0))))


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    rest = ""
    for text in texts:
        rest += text
        while len(rest) > 2 * _PIECE:
            cut = next(filter(None, (each.search(rest, _PIECE, 2 * _PIECE) for each in _BREAKS))).start()
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest


def _tidied(texts: Iterable[str]) -> Iterator[str]:
    rest, has_begun = "", False
    for text in texts:
        text = rest + text
        # The last visible character waits too, for any accent that follows it.
        cut = max(0, len(text.rstrip()) - 1)
        while cut and (unicodedata.combining(text[cut]) or text[cut - 1].isspace()):
            cut -= 1
        rest = text[cut:]
        if cut:
            yield _tidy(text[:cut], has_begun)
            has_begun = True
    if rest.strip():
        yield _tidy(rest.rstrip(), has_begun) + "\n"


def _tidy(text: str, has_begun: bool) -> str:
    text = unicodedata.normalize("NFC", "\n".join(line.rstrip() for line in text.split("\n")))
    return text if has_begun else text.lstrip("\n")
