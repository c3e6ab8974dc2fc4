"""The tokenizers of several libraries behind one interface, and what a cache may know each by."""

import contextlib
import copy
import functools
import hashlib
import importlib.metadata
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from shardwise.errors import UsageError

_MOST_IDS = 1 << 32
_SAMPLE = "A  naïve Test,\n\t12345 字."


class Tokenizer:
    """It adds no special tokens, and reads their names in the text as plain text."""

    def __init__(self, tokenizer: Any) -> None:
        if _library_of(tokenizer) == "transformers" and hasattr(tokenizer, "backend_tokenizer"):
            with contextlib.suppress(Exception):  # One that has parts in Python cannot be copied.
                tokenizer = copy.deepcopy(tokenizer.backend_tokenizer)
        elif hasattr(tokenizer, "encode_special_tokens"):
            tokenizer = copy.deepcopy(tokenizer)
        self._tokenizer, self._encode = tokenizer, _batch_encoder(tokenizer)

    def encode(self, texts: list[str]) -> list[npt.NDArray[Any]]:
        return list(map(_as_ids, self._encode(texts)))

    def fingerprint(self) -> object:
        """All that decides its tokens, or None for the user's own code, which may depend on anything."""
        match library := _library_of(tokenizer := self._tokenizer):
            case "tokenizers":
                state = tokenizer.to_str().encode()
            case "tiktoken" | "sentencepiece":
                state = pickle.dumps(tokenizer)
            case _:
                return "UTF-8" if tokenizer is str.encode else None
        # SentencePiece does not pickle its options, but a sample's tokens show them.
        sample = self.encode([_SAMPLE])[0].tolist()
        return library, importlib.metadata.version(library), hashlib.sha256(state).hexdigest(), sample


def first_token(tokenizer: Any) -> int | None:
    """The `bos_token_id` of a tokenizer from transformers, if it adds that. GPT-2's does not."""
    bos: int | None = getattr(tokenizer, "bos_token_id", None)
    if bos is None or not hasattr(tokenizer, "split_special_tokens"):
        return None
    marked, plain = (tokenizer.encode("a", add_special_tokens=adds) for adds in (True, False))
    return bos if marked[: len(plain) + 1] == [bos, *plain] else None


def _library_of(tokenizer: Any) -> str:
    return type(tokenizer).__module__.partition(".")[0]


def _batch_encoder(tokenizer: Any) -> Callable[[list[str]], Any]:
    encode: Any
    if hasattr(tokenizer, "encode_special_tokens"):  # tokenizers, which uses all the cores
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        return functools.partial(tokenizer.encode_batch, add_special_tokens=False)
    if hasattr(tokenizer, "split_special_tokens"):  # transformers
        encode = functools.partial(
            tokenizer.encode, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
    else:
        encode = getattr(
            tokenizer, "encode_ordinary" if hasattr(tokenizer, "encode_ordinary") else "encode", tokenizer
        )
    if isinstance(tokenizer, str) or not callable(encode):
        raise UsageError(
            f"tokenizer must have an `encode` or be a function, not {tokenizer!r}. "
            "To load one by name, use transformers.AutoTokenizer.from_pretrained."
        )
    return functools.partial(map, encode)


def _as_ids(encoded: Any) -> npt.NDArray[Any]:
    encoded = encoded.get("input_ids") if isinstance(encoded, Mapping) else getattr(encoded, "ids", encoded)
    tokens = (
        np.frombuffer(encoded, np.uint8) if isinstance(encoded, bytes) else np.asarray(encoded).reshape(-1)
    )
    if len(tokens) and (tokens.dtype.kind not in "iu" or tokens.min() < 0 or tokens.max() >= _MOST_IDS):
        raise UsageError(
            f"The tokenizer must give token ids, integers from 0 to 2**32 - 1, not {tokens[:3].tolist()}."
        )
    return tokens.astype(np.uint32)
