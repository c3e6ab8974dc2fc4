"""This process's background saves, for which whatever ends the process waits first. It needs no torch."""

import contextlib
import itertools
import math
import os
import socket
import time
from pathlib import Path

SUFFIX = ".saving"

_pending: set["PendingSave"] = set()
_numbers = itertools.count()
_folder: Path | None = None


class PendingSave:
    """A save, from now until `end`."""

    def __init__(self) -> None:
        self._marker = _folder and _folder / f"{os.getpid()}-{next(_numbers)}@{socket.gethostname()}{SUFFIX}"
        if self._marker:
            with contextlib.suppress(OSError):  # The launcher is on another host.
                self._marker.touch()
        _pending.add(self)

    def end(self) -> None:
        if self._marker:
            with contextlib.suppress(OSError):
                self._marker.unlink()
        _pending.discard(self)

    def wait(self, deadline: float = math.inf) -> bool:
        """Whether it ends in time.

        It polls. A lock could deadlock in a signal handler, and after a Ctrl-C inside `Thread.join`,
        Python 3.11 takes the thread for ended.
        """
        while self in _pending and time.monotonic() < deadline:
            time.sleep(0.002)
        return self not in _pending


def mark_in(folder: Path) -> None:
    """From now on each save has a file in `folder` while it lasts, for the launcher to see."""
    global _folder
    _folder = folder


def exist() -> bool:
    return bool(_pending)


def wait(seconds: float = math.inf) -> bool:
    """Whether the saves that are under way now end in time."""
    deadline = time.monotonic() + seconds
    return all(save.wait(deadline) for save in _pending.copy())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pending.clear)  # A child has none of the threads that write.
