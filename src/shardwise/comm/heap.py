"""How glibc's allocator treats freed blocks: it keeps them for speed, until memory is short."""

import ctypes
import os
import platform

KEEPING = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
"""The variables under which a step reuses the last one's blocks, and has no page faults."""

_OPTIONS = {"MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_TRIM_THRESHOLD_": -1}  # Their numbers for `mallopt`.
_LARGE = 128 << 10


def stop_keeping() -> None:
    """From now on, large blocks go back to the kernel as they are freed. The user's own variables win.

    A heap that keeps them fragments, and grows to about one and a half times what the tensors take.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for name, option in _OPTIONS.items():
        if os.environ.get(name, KEEPING[name]) == KEEPING[name]:
            libc.mallopt(option, _LARGE)
    libc.malloc_trim(0)
