"""Paths in object stores, which fsspec reaches, and the few operations that differ from a disk's.

[Note: why not `UPath`] fsspec's `isfile` and `isdir`, which universal_pathlib passes on, answer False when a
request fails, so a load would skip a good checkpoint and an export would overwrite a model. Its `mkdir`
creates buckets, and a file that is closed after an error is published as far as it got.
"""

import contextlib
import errno
import io
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple

from shardwise._utils.wording import install_line
from shardwise.errors import UsageError

PART = 32 << 20
"""Bytes in one request of an upload."""
_MOST_PARTS = 9000  # S3 takes 10,000.
_RANGE = 16 << 20
_AT_ONCE = 16
_URL = re.compile(r"(?P<root>[a-z][a-z0-9]+://[^/]*)(?P<rest>.*)", re.DOTALL | re.IGNORECASE)
_URL_IN_A_PATH = re.compile(r"\b(s3a?|gs|gcs|az|abfss?|adl|oss|hf|hdfs|https?):[/\\]", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=://)[^/\s]*:\S*@|\?\S+")


class StoreError(OSError):
    """A request failed, even when it was retried. That says nothing about the object."""


class Status(NamedTuple):
    st_size: int
    is_file: bool
    version: str


@dataclass(frozen=True, order=True)
class StorePath:
    """The part of `Path` that a store can honour. A folder exists while there is an object in it.

    It is no `os.PathLike`, so that nothing can take it for a local path. No listing is cached.
    """

    root: str
    """The protocol and the bucket."""
    key: PurePosixPath

    def __str__(self) -> str:
        return "/".join([self.root, *self.key.parts])

    def __truediv__(self, name: str | os.PathLike[str]) -> "StorePath":
        return StorePath(self.root, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "StorePath":
        return StorePath(self.root, self.key.parent)

    def with_name(self, name: str) -> "StorePath":
        return self.parent / name

    def resolve(self) -> "StorePath":
        return self

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Status:
        with self._request() as (store, key):
            info = store.info(key)
        version = info.get("ETag") or info.get("etag") or repr(info)
        return Status(info["size"], info["type"] == "file", version)

    lstat = stat

    def exists(self) -> bool:
        return self._status() is not None

    def is_file(self) -> bool:
        return (status := self._status()) is not None and status.is_file

    def is_dir(self) -> bool:
        return (status := self._status()) is not None and not status.is_file

    def iterdir(self) -> Iterator["StorePath"]:
        return iter(self._entries())

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        if not exist_ok and self.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self))

    def rmdir(self) -> None:
        """A folder goes with its last object."""

    def open(self, mode: Literal["rb"]) -> "Download":
        return Download(self)

    def read_bytes(self) -> bytes:
        return self.open("rb").readall()

    def unlink(self, missing_ok: bool = True) -> None:
        """A missing object is never an error, since a retry may follow a request that did remove it."""
        with contextlib.suppress(FileNotFoundError), self._request() as (store, key):
            store.rm_file(key)

    def _status(self) -> Status | None:
        try:
            return self.stat()
        except FileNotFoundError:
            return None

    def _entries(self) -> dict["StorePath", bool]:
        """What is in this folder, and whether each is a file."""
        try:
            with self._request() as (store, key):
                listed = {each["name"]: each["type"] == "file" for each in store.ls(key, detail=True)}
        except FileNotFoundError:
            return {}
        if listed.get(key):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(self))
        # A web console makes a folder by storing an empty object under its name and a slash.
        names = {name.removeprefix(key).strip("/"): is_file for name, is_file in listed.items()}
        return {self / name: is_file for name, is_file in names.items() if name not in ("", ".", "..")}

    @contextlib.contextmanager
    def _request(self) -> Iterator[tuple[Any, str]]:
        """The file system and this path in it. Whatever its client raises becomes an `OSError`."""
        import fsspec

        try:
            store, bucket = fsspec.url_to_fs(self.root, use_listings_cache=False)
            yield store, "/".join([bucket, *self.key.parts])
        except Exception as error:
            reason = _SECRETS.sub("", str(getattr(error, "strerror", None) or error)).rstrip(".")
            if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error.__cause__):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
            if isinstance(error, PermissionError):
                raise PermissionError(errno.EACCES, reason, str(self)) from None
            raise StoreError(None, reason or type(error).__name__, str(self)) from None


AnyPath = Path | StorePath


class Download(io.RawIOBase):
    """Asks for exactly the bytes that are read, and holds at most 16 MiB beside the reader's buffer."""

    def __init__(self, path: StorePath) -> None:
        self._path, self._position = path, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        assert whence == os.SEEK_SET
        self._position = offset
        return offset

    def readall(self) -> bytes:
        return self.read(max(0, self._path.stat().st_size - self._position))

    def readinto(self, buffer: Any) -> int:
        view, count = memoryview(buffer).cast("B"), 0
        while wanted := min(_RANGE, len(view) - count):
            if len(data := self._fetch(wanted)) > wanted:
                raise StoreError(None, "The server cannot send a part of a file", str(self._path))
            view[count : count + len(data)] = data
            count, self._position = count + len(data), self._position + len(data)
            if len(data) < wanted:
                break
        return count

    def _fetch(self, count: int) -> bytes:
        try:
            with self._path._request() as (store, key):
                return bytes(store.cat_file(key, start=self._position, end=self._position + count))
        except StoreError:
            if self._position < self._path.stat().st_size:
                raise
            return b""  # A store refuses a range that begins at the end.


# --- Naming a path ---


def parse(text: str) -> AnyPath:
    """Imports nothing and asks no store, so `text` may come from a file."""
    if not (url := _URL.fullmatch(text)):
        return Path(text)
    protocol, _, bucket = url["root"].partition("://")
    if protocol.lower() == "file":
        return Path(bucket + url["rest"])
    return StorePath(
        f"{protocol.lower()}://{bucket}", PurePosixPath(posixpath.normpath(f"/{url['rest']}").lstrip("/"))
    )


def locate(path: str | os.PathLike[str]) -> AnyPath:
    """What a user's path or URL stands for. No error repeats a URL that may hold a secret."""
    text = os.fsdecode(path)
    if re.match(r"\w+::.*://", text) or (_URL.match(text) and "::" in text):
        raise UsageError("Chained URLs, which contain '::', are not supported. Give the store's own URL.")
    if not (_URL.match(text) or text.startswith("./")) and (inside := _URL_IN_A_PATH.search(text)):
        raise UsageError(
            f"The path has {inside[1]}:/ in it, which is what pathlib makes of a URL, as do abspath and a "
            f"stray blank or quote. Give the URL as a string that begins with {inside[1]}://, "
            "or a folder of that name as one that begins with ./ instead."
        )
    if isinstance(found := parse(text), Path):
        return found.expanduser()
    protocol, _, bucket = found.root.partition("://")
    if _SECRETS.search(text) or ("@" in bucket and not protocol.startswith("abfs")):  # container@account
        raise UsageError(
            f"The {protocol}:// URL has a login or a query, which would be copied to messages and "
            "checkpoints. Give credentials as the store's own tools take them, such as in the environment."
        )
    if not bucket:
        raise UsageError(f"{text} names no bucket. Write it as {protocol}://BUCKET/FOLDER.")
    _check_installed(protocol)
    return found


def _check_installed(protocol: str) -> None:
    import fsspec
    from fsspec.registry import known_implementations

    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise UsageError(f"fsspec knows no store by the name {protocol}://. Check the URL.") from None
    except ImportError as error:
        package = known_implementations[protocol]["class"].partition(".")[0]
        missing = getattr(error.__cause__, "name", None) or package
        line = install_line("s3") if package == "s3fs" else f"pip install {missing}"
        raise UsageError(f"{protocol}:// URLs need a package that is missing. Run: {line}") from error


# --- On a disk or in a store ---


@contextlib.contextmanager
def create(path: AnyPath, size: int = 0) -> Iterator[IO[bytes]]:
    """A new file of about `size` bytes, which is durable when the block ends.

    A store gets it as a stream, and shows it whole or not at all. It is not asked whether the name is free,
    since it would refuse the retry of a request whose answer was lost.
    """
    if isinstance(path, Path):
        with path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        return
    with path._request() as (store, key):
        stream = store.open(key, "wb", block_size=PART * (1 + size // (PART * _MOST_PARTS)))
    try:
        yield _Upload(path, stream)  # type: ignore[misc]
        with path._request():
            stream.close()
    except BaseException:
        with contextlib.suppress(Exception):
            stream.discard()
        with contextlib.suppress(AttributeError):
            stream.closed = True  # Or its finalizer would publish it.
        raise


@dataclass
class _Upload:
    path: StorePath
    stream: Any

    def write(self, data: bytes | memoryview) -> None:
        with self.path._request():
            self.stream.write(data)


def write_new(path: AnyPath, data: bytes) -> None:
    with create(path, len(data)) as file:
        file.write(data)


def move(file: AnyPath, target: AnyPath) -> None:
    """Within a disk or a bucket. `target` changes at once, although a store has to copy the file."""
    if isinstance(file, Path):
        file.replace(str(target))
        return
    assert isinstance(target, StorePath)
    with file._request() as (store, key), target._request() as (_, target_key):
        store.cp_file(key, target_key)
    file.unlink()


def entries_in(folder: AnyPath) -> list[AnyPath]:
    return [folder / name for name in sorted(path.name for path in folder.iterdir())]


def files_in(folder: AnyPath) -> list[AnyPath]:
    """Sorted, from one listing. There are none if it is no folder."""
    if isinstance(folder, StorePath):
        with contextlib.suppress(NotADirectoryError):
            return sorted(path for path, is_file in folder._entries().items() if is_file)
    elif folder.is_dir():
        with os.scandir(folder) as entries:
            return sorted(Path(entry) for entry in entries if entry.is_file())
    return []


def unlink_all(paths: Iterable[AnyPath]) -> None:
    """A store gets several requests at once. fsspec's own `rm` would take the names for patterns."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        requests = []
        for path in paths:
            if isinstance(path, Path):
                path.unlink(missing_ok=True)
            else:
                requests.append(pool.submit(path.unlink))
    for request in requests:
        request.result()


def abort_uploads(folder: AnyPath) -> None:
    """S3 keeps the parts of an upload that a crash cut short, and charges for them, but lists no object."""
    if isinstance(folder, Path) or not folder.root.startswith(("s3:", "s3a:")):
        return
    with contextlib.suppress(OSError), folder._request() as (store, key):  # It takes rights of its own.
        bucket, _, prefix = f"{key}/".partition("/")
        page = {"IsTruncated": True}
        while page.get("IsTruncated"):
            page = store.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            uploads: Any = page.get("Uploads", ())
            for each in uploads:
                store.call_s3(
                    "abort_multipart_upload", Bucket=bucket, Key=each["Key"], UploadId=each["UploadId"]
                )


def modified(file: AnyPath) -> float:
    """By the server's clock."""
    if isinstance(file, Path):
        return file.lstat().st_mtime
    with file._request() as (store, key):
        return float(store.modified(key).timestamp())


def version_of(file: AnyPath) -> object:
    """It changes whenever the file does."""
    if isinstance(status := file.stat(), Status):
        return status
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def real_name(path: AnyPath) -> str:
    """For `parse` to read back, in any working directory."""
    return os.path.realpath(path) if isinstance(path, Path) else str(path)


def relative_to(path: AnyPath, folder: AnyPath) -> Path:
    return Path(str(path)).relative_to(str(folder))
