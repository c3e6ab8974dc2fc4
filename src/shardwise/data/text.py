"""A corpus as blocks of tokens, for language models."""

from typing import Any

import numpy as np
import torch

from shardwise._utils.arguments import integer
from shardwise.data.corpus import tokenize
from shardwise.data.documents import find_corpus
from shardwise.data.files import Paths
from shardwise.data.reader import Reader
from shardwise.errors import DataError


class TextBlocks(Reader):
    """Gives int64 tensors of `block_size` tokens. A last, short block is left out.

    Each text file is a document, and so is each row of a JSONL or Parquet file. They are joined, so a model
    attends across them. `PackedText` keeps them apart.

    Args:
        paths: Files, folders or patterns.
        tokenizer: One from Hugging Face, tiktoken or SentencePiece, or any function from text to token ids.
        column: The field of JSONL and Parquet files that has the text. With None, all files are plain text.
        separator: The token that ends each document. By default the tokenizer's `eos_token_id`, if any.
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
        separator: int | None = None,
        special_tokens: bool | None = None,
        encoding: str | None = None,
        tidy: bool = False,
        cache_key: str | None = None,
    ) -> None:
        self.block_size = integer("block_size", block_size)
        self.files = find_corpus(paths, column)
        self._corpus = tokenize(
            self.files,
            tokenizer,
            column=column,
            bos=None,
            separator=separator,
            special_tokens=special_tokens,
            encoding=encoding,
            tidy=tidy,
            cache_key=cache_key,
        )
        if (count := len(self._corpus.arrays[0])) < block_size:
            raise DataError(
                f"The text has {count:,} tokens, too few for a block of {block_size:,}. Add more text."
            )

    def __len__(self) -> int:
        return len(self._corpus.arrays[0]) // self.block_size

    def _read(self, index: int) -> torch.Tensor:
        tokens, _ = self._corpus.arrays
        return torch.from_numpy(tokens[index * self.block_size :][: self.block_size].astype(np.int64))
