"""The documents of a corpus: each text file is one, and so is each row of a JSONL or Parquet file."""

import contextlib
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator

from shardwise._utils.extras import needs_extra
from shardwise.data.compression import codec_of
from shardwise.data.files import Paths, find_files, listed, read_text_pieces
from shardwise.errors import DataError

_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.\w+)?$", re.IGNORECASE)
# `split`, a download and an editor may each add to the name, as in a.jsonl.01 or a.jsonl.txt.
_JSONL = re.compile(r"\.(jsonl|ndjson|json(\.(gz|gzip|bz2|xz|zst|zstd|lz4))?$)", re.IGNORECASE)
_CSV = re.compile(r"\.[ct]sv$", re.IGNORECASE)
_ABOUT_TABLES = re.compile(r"(readme|licen[cs]e)(\.(md|txt))?|dataset_infos?\.json|_[^.]*", re.IGNORECASE)

_PIECE = 1 << 20  # Characters. Tokenizers take a hundred times their input's size in memory.
# Where to cut a long text, the best place first. Few tokens span the gap between two words.
_BREAKS = [re.compile(pattern) for pattern in (r"(?<=\w)(?= \w)", r"(?<=\S\n)(?=\S)", r"(?<=\n)", r"")]


def find_corpus(paths: Paths, column: str | None) -> list[str]:
    """What the Hub and Spark put beside JSONL and Parquet files is left out, unless it is named."""
    files = []
    for path in listed(paths):
        found = find_files(path)
        kept = [each for each in found if not _ABOUT_TABLES.fullmatch(os.path.basename(each))]
        has_tables = any(_PARQUET.search(name) or _JSONL.search(name) for name in map(os.path.basename, kept))
        files += kept if column is not None and has_tables else found
    return files


def read_documents(
    path: str, column: str | None, encoding: str | None, tidy: bool, on_read: Callable[[int], None]
) -> Iterator[Iterator[str]]:
    """Each document, in pieces that a tokenizer can take. `on_read` is told about how many bytes are read."""
    name = os.path.basename(path)
    documents: Iterable[Iterable[str]]
    if column is not None and ((is_parquet := _PARQUET.search(name)) or _JSONL.search(name)):
        with needs_extra("arrow", f"Reading {path}"):
            from shardwise.data.tables import read_jsonl, read_parquet
        texts = (
            read_parquet(path, column, on_read) if is_parquet else read_jsonl(path, column, encoding, on_read)
        )
        documents = ([text] for text in texts if text)
    else:
        documents = [_plain_text(path, column, encoding, on_read)]
    return (_pieces(_tidied(document) if tidy else document) for document in documents)


def _plain_text(
    path: str, column: str | None, encoding: str | None, on_read: Callable[[int], None]
) -> Iterator[str]:
    if os.path.isfile(path):  # A look into a pipe would take its bytes.
        _check_not_binary(path)
    count = 0
    for text in read_text_pieces(path, encoding):
        if column is not None and not count:
            _check_not_table(path, text.lstrip().partition("\n")[0], column)
        yield text
        on_read(count := count + len(text))


def _check_not_binary(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:  # Reading it will say what is wrong.
        if codec := codec_of(file):
            raise DataError(
                f"{path} is compressed with {codec}, which plain text may not be. Decompress it. If it is "
                "JSONL, put .jsonl in its name, and name its field in column=."
            )
        if file.read(5) == b"PAR1\x15":
            raise DataError(f"{path} is Parquet. End its name in .parquet, and name its column in column=.")


def _check_not_table(path: str, first_line: str, column: str) -> None:
    """As plain text, a table would be one document, with its punctuation and all its other fields."""
    otherwise = "or pass column=None to read the whole file as plain text"
    if _CSV.search(path) and column in (name.strip(' "') for name in re.split(r"[,;\t]", first_line)):
        raise DataError(
            f"{path} has a column {column!r}, but only JSONL and Parquet are read by rows. Convert it, as "
            f'with datasets.load_dataset("csv", data_files=path, split="train").to_parquet(...), {otherwise}.'
        )
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        if first_line.startswith("{") and column in json.loads(first_line, parse_int=str):
            raise DataError(
                f"{path} begins as JSONL with a field {column!r}, but is not named so. Put .jsonl in its "
                f"name, {otherwise}."
            )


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
