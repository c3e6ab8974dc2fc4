"""The text of a corpus, a file list or an index, with errors that name the file and the remedy."""

import re
from collections.abc import Iterator

from shardwise._text import NotText, TooLarge, read_pieces
from shardwise.data.files.finding import unreadable
from shardwise.errors import DataError, UsageError

_LARGEST_LIST = 4 << 30  # ImageNet-21k's 14 million names take 600 MB.
_LONGEST_LINE = 1 << 16
_NAME_THE_ENCODING = (
    "If it is text, save it as UTF-8, or name its encoding with encoding=, such as cp1252, utf-16-le, "
    "utf-16-be or utf-32."
)


def read_text(
    path: str, encoding: str | None, *, limit: int | None = None, remedy: str = _NAME_THE_ENCODING
) -> Iterator[str]:
    """The text in pieces, with "\\n" for line endings. A byte-order mark outranks `encoding`."""
    try:
        "\n".encode(encoding or "utf-8")
    except (LookupError, TypeError):
        raise UsageError(f"There is no encoding {encoding!r}. Use a name such as utf-8 or cp1252.") from None
    try:
        yield from read_pieces(path, limit, encoding or "utf-8")
    except OSError as error:
        raise unreadable(path, error) from None
    except TooLarge as cause:
        raise DataError(f"{path} is {cause}. Check the path, or split the data.") from None
    except NotText as cause:
        raise DataError(f"{path} is {cause}. {remedy}") from None


def read_lines(
    path: str, encoding: str | None, *, remedy: str = _NAME_THE_ENCODING
) -> Iterator[tuple[int, str]]:
    """The lines of a list or an index with their numbers, less the blank ones."""
    number, rest = 1, ""
    for text in read_text(path, encoding, limit=_LARGEST_LIST, remedy=remedy):
        # Each line is followed by its run of line endings, so a file of nothing else is passed over quickly.
        *parts, rest = re.split(r"(\n+)", rest + text)
        for line, endings in zip([*parts[::2], rest], [*parts[1::2], ""], strict=True):
            if len(line) > _LONGEST_LINE:
                raise DataError(
                    f"{path}, line {number:,}: over {_LONGEST_LINE:,} characters. Is this a list?"
                )
            if endings and line.strip():
                yield number, line
            number += len(endings)
    if rest.strip():
        yield number, rest
