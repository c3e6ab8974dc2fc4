"""Handles termination signals, and tracks the background saves that must finish before the process ends.

SIGTERM is a request to stop for as long as a `Listener` is open. Otherwise it ends the process as usual, but
only after its background saves. This module needs no torch.
"""

import contextlib
import itertools
import math
import os
import signal
import socket
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

# --- Background saves ---

SAVE_MARKER_SUFFIX = ".saving"

_pending: set["PendingSave"] = set()
_numbers = itertools.count()
_folder: Path | None = None


class PendingSave:
    """A save, from now until `end`."""

    def __init__(self) -> None:
        self._marker = (
            _folder and _folder / f"{os.getpid()}-{next(_numbers)}@{socket.gethostname()}{SAVE_MARKER_SUFFIX}"
        )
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


def mark_saves_in(folder: Path) -> None:
    """From now on each save has a file in `folder` while it lasts, for the launcher to see."""
    global _folder
    _folder = folder


def has_pending_saves() -> bool:
    return bool(_pending)


def wait_for_saves(seconds: float = math.inf) -> bool:
    """Whether the saves that are under way now end in time."""
    deadline = time.monotonic() + seconds
    return all(save.wait(deadline) for save in _pending.copy())


# --- Signals ---

# Python's own handler of SIGINT raises, and a process that exits waits for its saves anyway.
_DEFERRED = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGINT")]


class Listener:
    def __init__(self) -> None:
        self.heard = False
        _listeners.append(self)
        install_handler()

    def close(self) -> None:
        _listeners.remove(self)
        if not _listeners:
            _restore_handler()


_listeners: list[Listener] = []
_former: Any = signal.SIG_DFL


def install_handler() -> None:
    """Installs the SIGTERM handler. Only the main thread can, so it must before ranks start as threads."""
    global _former
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is not _on_signal:
        former = signal.signal(signal.SIGTERM, _on_signal)
        _former = signal.SIG_DFL if former in (None, _on_deferred_signal) else former


def defer_signals() -> None:
    """Makes the signals that would kill this process wait for its saves. Only the main thread can."""
    _replace(signal.SIG_DFL, _on_deferred_signal)


def stop_deferring() -> None:
    """A handler runs only between Python's instructions, so it would let native code outlive a signal."""
    if not has_pending_saves():
        _replace(_on_deferred_signal, signal.SIG_DFL)


def _replace(old: Any, new: Any) -> None:
    for number in _DEFERRED:
        if _is_main_thread() and signal.getsignal(number) == old:
            signal.signal(number, new)


def _restore_handler() -> None:
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is _on_signal:
        signal.signal(signal.SIGTERM, _former)
        if has_pending_saves():
            defer_signals()


def _on_signal(number: int, frame: FrameType | None) -> None:
    for listener in _listeners.copy():
        listener.heard = True
    if callable(_former):
        _former(number, frame)
    elif not _listeners and _former == signal.SIG_DFL:
        _die_after_saves(number)


def _on_deferred_signal(number: int, _: FrameType | None) -> None:
    # A handler that the script installed later may call the one that it found, and does not mean to die.
    if signal.getsignal(number) is _on_deferred_signal:
        _die_after_saves(number)


def _die_after_saves(number: int) -> None:
    wait_for_saves()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _after_fork() -> None:
    _pending.clear()  # A child has none of the threads that write.
    # With our handlers in place, a pool could no longer terminate its workers.
    _restore_handler()
    stop_deferring()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
