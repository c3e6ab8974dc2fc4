"""Memory that processes on one host share.

A segment is an anonymous file (`memfd_create`). It has no name, so the kernel frees it with its last
user, SIGKILL or not, and it does not count against /dev/shm. Others open it through /proc.
"""

import bisect
import ctypes
import mmap
import os
import platform
import threading
import weakref
from typing import NamedTuple

import torch

from shardwise.errors import BackendUnavailable

SUPPORTED = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")

ORDERED = platform.machine() in ("x86_64", "AMD64")
"""Whether other cores see this one's loads and stores in program order, so that flags need no `fence`."""

_NAME = "shardwise"
_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

if SUPPORTED:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
    _libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    _libc.munmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
    _semaphore = ctypes.create_string_buffer(64)
    _libc.sem_init(_semaphore, 0, 0)


copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
"""`memmove` that keeps the interpreter's lock: for a few kilobytes, half the time of `Tensor.copy_`."""


def fence() -> None:
    """Orders the accesses before it against those after it. POSIX promises that of semaphore calls."""
    _libc.sem_post(_semaphore)
    _libc.sem_trywait(_semaphore)


class Key(NamedTuple):
    """What another process needs to map a segment, for as long as its creator holds it."""

    process: int
    descriptor: int
    inode: int
    size: int


class Segment(NamedTuple):
    key: Key
    data: torch.Tensor
    """The bytes. The mapping lasts as long as any view of them."""


def create(size: int, *, dense: bool = False) -> Segment:
    """A zeroed segment. Its pages appear as they are touched; if `dense`, at once, and as huge pages."""
    size = max(size, 1)
    try:
        descriptor = os.memfd_create(_NAME)
    except OSError as error:
        raise BackendUnavailable(
            f"Cannot make a shared segment ({error}). Each takes a file descriptor: raise `ulimit -n`, "
            "or use backend='gloo'."
        ) from None
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, size)
    buffer = _map(descriptor, size)
    address, key = ctypes.addressof(buffer), Key(os.getpid(), descriptor, os.fstat(descriptor).st_ino, size)
    with _own.lock:
        bisect.insort(_own.segments, (address, key))
    weakref.finalize(buffer, _forget, address, key).atexit = False
    data = _wrap(buffer)
    if dense:
        # Few systems give shared memory huge pages unasked. Without them, streaming it is slower.
        data[::_HUGE_PAGE] = 0
        _libc.madvise(address, size // _HUGE_PAGE * _HUGE_PAGE, _MADV_COLLAPSE)
    return Segment(key, data)


def attach(key: Key) -> torch.Tensor:
    try:
        descriptor = os.open(f"/proc/{key.process}/fd/{key.descriptor}", os.O_RDWR)
    except OSError as error:
        raise BackendUnavailable(
            f"Cannot map the memory of process {key.process} ({error}). Either it has died, or the ranks "
            "run as different users or without /proc: then use backend='gloo'."
        ) from None
    try:
        # The key came from a peer, and any file that this user has open could be at that path.
        status, name = os.fstat(descriptor), os.readlink(f"/proc/self/fd/{descriptor}")
        if (name, status.st_ino, status.st_size) != (f"/memfd:{_NAME} (deleted)", key.inode, key.size):
            raise BackendUnavailable(
                f"Descriptor {key.descriptor} of process {key.process} is not the shared segment that a rank "
                "announced. Either that rank has died, or something else writes to the job's store."
            )
        return _wrap(_map(descriptor, key.size))
    finally:
        os.close(descriptor)


def locate(tensor: torch.Tensor) -> tuple[Key, int] | None:
    """The segment of this process that holds `tensor`, and the offset in it."""
    address = tensor.data_ptr()
    with _own.lock:
        index = bisect.bisect_right(_own.segments, address, key=lambda entry: entry[0])
        if index:
            start, key = _own.segments[index - 1]
            if address < start + key.size:
                return key, address - start
    return None


def freed() -> int:
    """How many segments this process has dropped. When it rises, others should unmap theirs."""
    return _own.freed


class _Own:
    def __init__(self) -> None:
        self.segments: list[tuple[int, Key]] = []
        self.freed = 0
        self.lock = threading.RLock()  # The garbage collector may call `_forget` while it is held.


_own = _Own()


def _forget(address: int, key: Key) -> None:
    with _own.lock:
        _own.segments.remove((address, key))
        _own.freed += 1
    os.close(key.descriptor)


def _map(descriptor: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """Maps on a huge-page boundary, which Python's own mmap cannot be told to do."""
    span = size + _HUGE_PAGE
    reserved = _libc.mmap(0, span, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    address = -(-reserved // _HUGE_PAGE) * _HUGE_PAGE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if reserved == -1 or _libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == -1:
        raise BackendUnavailable(
            f"Cannot map {size:,} bytes of shared memory ({os.strerror(ctypes.get_errno())}). "
            "Check `ulimit -v`, or use backend='gloo'."
        )
    buffer = (ctypes.c_char * size).from_address(address)
    weakref.finalize(buffer, _libc.munmap, reserved, span).atexit = False
    return buffer


def _wrap(buffer: ctypes.Array[ctypes.c_char]) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(buffer, dtype=torch.uint8)
