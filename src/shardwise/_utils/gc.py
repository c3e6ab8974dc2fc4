"""Pauses Python's cycle collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_pauses = 0
_was_enabled = False


@contextmanager
def no_collection() -> Iterator[None]:
    """For work that makes millions of objects and few cycles, or inside which no finaliser may run.

    Pauses in several threads may overlap. The collector stays off until the last of them ends.
    """
    global _pauses, _was_enabled
    with _lock:
        if not _pauses:
            _was_enabled = gc.isenabled()
        gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses and _was_enabled:
                gc.enable()
