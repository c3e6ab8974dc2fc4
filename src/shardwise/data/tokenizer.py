"""The tokenizers of several libraries behind one interface, and what a cache may know each by."""

import contextlib
import copy
import functools
import hashlib
import importlib.metadata
import pickle
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from shardwise.errors import ShardwiseWarning, UsageError

_MOST_IDS = 1 << 32
_SAMPLE = "A  naïve Test,\n\t12345 字."


class Tokenizer:
    """It adds no special tokens, and reads their names in the text as plain text unless `special_tokens`."""

    def __init__(self, tokenizer: Any, special_tokens: bool | None) -> None:
        if _library_of(tokenizer) == "transformers" and hasattr(tokenizer, "backend_tokenizer"):
            with contextlib.suppress(Exception):  # One that has parts in Python cannot be copied.
                tokenizer = copy.deepcopy(tokenizer.backend_tokenizer)
        elif hasattr(tokenizer, "encode_special_tokens"):
            tokenizer = copy.deepcopy(tokenizer)
        self.reads_special_tokens = bool(special_tokens)
        self._tokenizer, self._encode = tokenizer, _batch_encoder(tokenizer, self.reads_special_tokens)
        names = _special_names(tokenizer) if special_tokens is None else []
        self._unexpected = re.compile("|".join(map(re.escape, names))) if names else None

    def encode(self, texts: list[str]) -> list[npt.NDArray[Any]]:
        if self._unexpected and (name := next(filter(None, map(self._unexpected.search, texts)), None)):
            self._unexpected = None
            warnings.warn(
                f"The text has {name[0]!r}, the name of a special token, which is read as plain text. If it "
                "stands for the token, as in text from a chat template, pass special_tokens=True. "
                "Otherwise pass special_tokens=False.",
                ShardwiseWarning,
                stacklevel=1,
            )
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
        sample = _as_ids(*self._encode([_SAMPLE])).tolist()
        return library, importlib.metadata.version(library), hashlib.sha256(state).hexdigest(), sample


def last_token(tokenizer: Any) -> int | None:
    """What ends a document, by its name in tiktoken or SentencePiece."""
    match _library_of(tokenizer):
        case "tiktoken" if "<|endoftext|>" in tokenizer.special_tokens_set:
            return int(tokenizer.eot_token)
        case "sentencepiece" if tokenizer.eos_id() >= 0:
            return int(tokenizer.eos_id())
    return None


def first_token(tokenizer: Any) -> int | None:
    """The `bos_token_id` of a tokenizer from transformers, if it adds that. GPT-2's does not."""
    bos: int | None = getattr(tokenizer, "bos_token_id", None)
    if bos is None or not hasattr(tokenizer, "split_special_tokens"):
        return None
    marked, plain = (tokenizer.encode("a", add_special_tokens=adds) for adds in (True, False))
    return bos if marked[: len(plain) + 1] == [bos, *plain] else None


def _library_of(tokenizer: Any) -> str:
    return type(tokenizer).__module__.partition(".")[0]


def _special_names(tokenizer: Any) -> list[str]:
    if hasattr(tokenizer, "encode_special_tokens"):
        return [each.content for each in tokenizer.get_added_tokens_decoder().values() if each.special]
    return list(getattr(tokenizer, "all_special_tokens", getattr(tokenizer, "special_tokens_set", ())))


def _batch_encoder(tokenizer: Any, special_tokens: bool) -> Callable[[list[str]], Any]:
    encode: Any
    if hasattr(tokenizer, "encode_special_tokens"):  # tokenizers, which uses all the cores
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = not special_tokens  # It means "as other text".
        return functools.partial(tokenizer.encode_batch, add_special_tokens=False)
    if hasattr(tokenizer, "split_special_tokens"):  # transformers
        encode = functools.partial(
            tokenizer.encode, add_special_tokens=False, split_special_tokens=not special_tokens, verbose=False
        )
    elif special_tokens and hasattr(tokenizer, "encode_ordinary"):  # tiktoken
        encode = functools.partial(tokenizer.encode, allowed_special="all")
    elif special_tokens:
        raise UsageError(
            "special_tokens=True needs a tokenizer from transformers, tokenizers or tiktoken, not a "
            f"{type(tokenizer).__name__}. Leave it out: any other tokenizer reads their names in its own way."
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
