"""Reads and writes the text files of users and of the cache.

A byte-order mark is followed, and no encoding is guessed.
"""

import codecs
import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import webencodings

from shardwise._utils.stores import StorePath
from shardwise.errors import ShardwiseError, UsageError

# --- Reading text ---

_CHUNK = 1 << 20
_LONGEST_QUOTE = 120


class UnreadableText(Exception):
    """Its text is the cause. Whoever catches it knows the file and the remedy."""


class TooLarge(UnreadableText):
    def __init__(self, limit: int) -> None:
        power, unit = next(each for each in ((30, "GiB"), (20, "MiB"), (10, "KiB")) if limit >> each[0])
        super().__init__(f"larger than the limit of {limit >> power} {unit}")


class NotText(UnreadableText):
    def __init__(self, encoding: str, line: int, found: str) -> None:
        super().__init__(f"not text in {encoding}: line {line:,} has {found}")


def read_user_file(
    path: str | os.PathLike[str],
    kind: str,
    limit: int,
    *,
    error: type[ShardwiseError] = UsageError,
    remedy: str = "Check the path.",
) -> str:
    """The text of a file that a user named, or an `error` that says why it cannot be read.

    `kind` is what messages call it, such as "hostfile". `remedy` is for a path that leads to the wrong file.
    """
    try:
        return read_text(os.path.expanduser(path), limit)
    except OSError as cause:
        problem = f"{cause.strerror}. {remedy}"
    except TooLarge as cause:
        problem = f"It is {cause}. {remedy}"
    except NotText as cause:
        problem = f"It is {cause}. Save it as UTF-8."
    raise error(f"Cannot read the {kind} {os.fspath(path)}: {problem}")


def read_text(path: str | os.PathLike[str] | StorePath, limit: int) -> str:
    """A whole file of at most `limit` bytes, in UTF-8 unless it has a byte-order mark."""
    return "".join(read_pieces(path, limit))


def read_pieces(
    path: str | os.PathLike[str] | StorePath, limit: int | None, encoding: str = "utf-8"
) -> Iterator[str]:
    """The text, with "\\n" for line endings. `encoding` is Python's name for that of a file with no mark."""
    codec = codecs.lookup(encoding)
    decoder: codecs.IncrementalDecoder | webencodings.IncrementalDecoder
    if codec.name.startswith("utf-32"):  # The web has no UTF-32, and would take its mark for UTF-16's.
        decoder = codec.incrementaldecoder("strict")
    else:
        decoder = webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), "strict")

    def used() -> str:
        return (getattr(decoder, "encoding", None) or codec).name

    line, held = 1, ""
    for data in _chunks(path, limit):
        try:
            text = held + decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = held + error.object[: error.start].decode(used(), "replace")
            line += _with_plain_endings(before).count("\n")
            raise NotText(used(), line, f"the byte {error.object[error.start]:#04x}") from None
        except UnicodeError:  # "utf-16" and "utf-32" leave the order of the bytes to a mark.
            raise NotText(used(), line, "no byte-order mark") from None
        # The end of a piece may be part of a line ending, or the Ctrl-Z with which DOS ends a file.
        end = re.search(r"\r{0,2}\x1a?\Z" if data else r"\x1a?\Z", text[-3:])
        held = end[0] if end else ""
        text = _with_plain_endings(text.removesuffix(held))
        if "\0" in text:  # It is valid in UTF-8, but comes from a binary file or from a wider encoding.
            raise NotText(used(), line + text.partition("\0")[0].count("\n"), "a NUL")
        line += text.count("\n")
        yield text.replace("\ufeff", "")  # Files joined with `cat` have marks in the middle.


def shortened(text: str, most: int = _LONGEST_QUOTE) -> str:
    """Text from a file, short enough for a message."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def quoted(text: str) -> str:
    return shortened(repr(shortened(text)), _LONGEST_QUOTE + 5)


def _chunks(path: str | os.PathLike[str] | StorePath, limit: int | None) -> Iterator[bytes]:
    """The last is empty. A pipe has no size, so the bytes are counted too."""
    with path.open("rb") if isinstance(path, StorePath) else open(path, "rb") as file:
        status = path.stat() if isinstance(path, StorePath) else os.fstat(file.fileno())
        size, count, data = status.st_size, 0, None
        while data != b"":
            count += len(data := file.read(_CHUNK))
            if limit is not None and max(size, count) > limit:
                raise TooLarge(limit)
            yield data


def _with_plain_endings(text: str) -> str:
    """Converting a file to Windows' endings twice leaves "\\r\\r\\n"."""
    return re.sub(r"\r\r?\n", "\n", text).replace("\r", "\n") if "\r" in text else text


# --- Plan files, cluster files and reports ---


@contextlib.contextmanager
def atomic_write(target: Path, *, mode: int = 0o666, temporary: Path | None = None) -> Iterator[BinaryIO]:
    """A reader finds the old file or the new one, and never half of it.

    A writer that holds a lock may name the `temporary` file, so that the next one replaces what a crash left.
    """
    temporary = temporary or target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            yield file
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_whole(text: str, path: str | os.PathLike[str]) -> None:
    """Writes a user's file atomically, and returns once it is on disk."""
    target = resolved(path)
    try:
        if _is_stream(path):
            Path(path).expanduser().write_text(text, encoding="utf-8")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UsageError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from None


def check_writable(path: str | os.PathLike[str]) -> None:
    """For a command to call before its work. A folder that is not there is more likely a slip than a wish."""
    target = resolved(path)
    if os.path.isdir(target):
        raise UsageError(f"Cannot write {os.fspath(path)}: it is a folder. Name a file in it.")
    if not _is_stream(path) and not (os.path.isdir(target.parent) and os.access(target.parent, os.W_OK)):
        raise UsageError(
            f"Cannot write {os.fspath(path)}: {target.parent} is not a folder that you can write to."
        )


def resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe or a device, which must be written to and not replaced."""
    path = os.path.expanduser(path)
    return os.path.exists(path) and not os.path.isfile(path)


# --- The cache ---


def cache_folder() -> Path:
    """Where Shardwise keeps what it can make again: indexes, plans and calibrations."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardwise")
    return Path(os.path.expanduser(os.environ.get("SHARDWISE_CACHE") or cache)).absolute()
