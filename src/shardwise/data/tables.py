"""One column of text from a JSONL or Parquet file, read by Arrow."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator

import pyarrow
import pyarrow.json
import pyarrow.parquet

from shardwise._utils.files import quoted, shortened
from shardwise.data.compression import codec_of, inflated
from shardwise.data.files import check_encoding, unreadable
from shardwise.errors import DataError

_BLOCK = 1 << 20
_LONGEST_LINE = 1 << 28  # Characters. Arrow counts a block's bytes in 31 bits.
_PARQUET_ROWS = 256
# Files joined with `cat` have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
_AROUND_A_LINE = " \t\n\ufeff\x1a"
_MEND = "Mend or remove the line."


def read_parquet(path: str, column: str, on_read: Callable[[int], None]) -> Iterator[str | None]:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            # Parquet compresses its own pages. A file that was compressed again cannot be read out of order.
            source = pyarrow.BufferReader(inflated(file).read()) if codec_of(file) else file
            table = pyarrow.parquet.ParquetFile(
                source, buffer_size=_BLOCK, pre_buffer=False, page_checksum_verification=True
            )
            if column not in table.schema_arrow.names:
                raise DataError(f"{path} {_lacks(column, table.schema_arrow.names)}")
            row = 0
            for batch in table.iter_batches(_PARQUET_ROWS, columns=[column], use_threads=False):
                for text in batch[column].to_pylist():
                    row += 1
                    if not isinstance(text, str | None):
                        raise DataError(f"{path}, row {row:,}: {_not_text(column, text)}")
                    yield text
                on_read(size * row // table.metadata.num_rows)
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None


def read_jsonl(
    path: str, column: str, encoding: str | None, on_read: Callable[[int], None]
) -> Iterator[str | None]:
    check_encoding(encoding)
    try:
        with open(path, "rb") as file:
            for block in _blocks(path, inflated(file), encoding):
                yield from _texts(path, block, column)
                if file.seekable():
                    on_read(file.tell())
    except OSError as error:
        raise unreadable(path, error) from None


def _blocks(path: str, content: io.BufferedReader, encoding: str | None) -> Iterator[dict[int, bytes]]:
    """The lines that are not blank, in UTF-8 and by number. Arrow takes no other, and counts no lines."""
    marked = json.detect_encoding(content.peek(4)[:4])
    encoding = encoding if encoding and marked == "utf-8" else marked
    remedy = "Save the file as UTF-8, or name its encoding with encoding=, such as cp1252."
    text = io.TextIOWrapper(content, encoding, "surrogateescape")
    block, size, number = dict[int, bytes](), 0, 1
    try:
        while line := text.readline(_LONGEST_LINE + 1):
            if len(line) > _LONGEST_LINE:
                raise DataError(f"{path}, line {number:,}: over {_LONGEST_LINE:,} characters. Is this JSONL?")
            if line := line.strip(_AROUND_A_LINE):
                block[number] = line.encode()
            if (size := size + len(line)) >= _BLOCK:
                yield block
                block, size = {}, 0
            number += 1
    except UnicodeError:
        raise DataError(f"{path}, line {number:,}: it is not text in {encoding}. {remedy}") from None
    if block:
        yield block
    text.detach()  # It would close the file.


def _texts(path: str, block: dict[int, bytes], column: str) -> Iterator[str | None]:
    try:
        texts = _parse(list(block.values()), column)
    except ValueError:
        texts = [None] * len(block)
    for (number, line), text in zip(block.items(), texts, strict=True):
        try:
            yield _parse_alone(line, column) if text is None else text
        except ValueError as error:
            raise DataError(f"{path}, line {number:,}: {error}") from None


def _parse(lines: list[bytes], column: str) -> list[str | None]:
    """With no schema, Arrow would take some text for dates, and refuse other fields whose type varies."""
    if not all(line.startswith(b"{") and line.endswith(b"}") for line in lines):
        raise ValueError("A line is no object")
    data = b"\n".join(lines)
    table = pyarrow.json.read_json(
        pyarrow.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(
            pyarrow.schema({column: pyarrow.string()}), unexpected_field_behavior="ignore"
        ),
    )
    if table.num_rows != len(lines):
        raise ValueError("A line has several values")
    texts: list[str | None] = table[column].to_pylist()
    return texts


def _parse_alone(line: bytes, column: str) -> str | None:
    """For a line that Arrow gave no text for.

    Arrow names no line, gives null for a key that is missing, and refuses the NaN that Python writes.
    """
    shown = quoted(line.decode())
    if line.startswith(b"["):
        raise ValueError(
            f"{shown} begins a JSON array, but JSONL has one object a line. Convert the file, as with "
            "jq -c '.[]', or pass column=None to read it as plain text."
        )
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = re.sub(r": line 1 (column \d+).*", r": \1", str(error))
        raise ValueError(f"{shown} is not one whole JSON object ({cause}). {_MEND}") from None
    if not isinstance(record, dict):
        raise ValueError(f"{shown} is not a JSON object. {_MEND}")
    if column not in record:
        raise ValueError(f"it {_lacks(column, record)}")
    if not isinstance(text := record[column], str | None):
        raise ValueError(_not_text(column, text))
    if text and (half := re.search(r"[\ud800-\udfff]", text)):
        raise ValueError(f"{column!r} has {half[0]!a}, which is half of a character. {_MEND}")
    return text


def _lacks(column: str, names: Iterable[str]) -> str:
    return f"has no {column!r}, only {shortened(repr(list(names)))}. Name the one with the text in column=."


def _not_text(column: str, value: object) -> str:
    return f"{column!r} is {shortened(repr(value))}, which is not text. Mend it, or pass another column=."
