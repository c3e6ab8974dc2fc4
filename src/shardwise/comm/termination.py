"""What a signal to end does to this process.

SIGTERM is a request to stop for as long as somebody listens for it. Otherwise it ends the process as usual,
but only after its background saves.
"""

import os
import signal
import threading
from types import FrameType
from typing import Any

from shardwise.comm import pending_saves

# Python's own handler of SIGINT raises, and a process that exits waits for its saves anyway.
_DEFERRED = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGINT")]


class Listener:
    def __init__(self) -> None:
        self.heard = False
        _listeners.append(self)
        take_over()

    def close(self) -> None:
        _listeners.remove(self)
        if not _listeners:
            _give_back()


_listeners: list[Listener] = []
_former: Any = signal.SIG_DFL


def take_over() -> None:
    """Only the main thread can. Where ranks are threads, it must do so beforehand."""
    global _former
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is not _on_signal:
        former = signal.signal(signal.SIGTERM, _on_signal)
        _former = signal.SIG_DFL if former in (None, _on_deferred_signal) else former


def defer_signals() -> None:
    """Makes the signals that would kill this process wait for its saves. Only the main thread can."""
    _replace(signal.SIG_DFL, _on_deferred_signal)


def stop_deferring() -> None:
    """A handler runs only between Python's instructions, so it would let native code outlive a signal."""
    if not pending_saves.exist():
        _replace(_on_deferred_signal, signal.SIG_DFL)


def _replace(old: Any, new: Any) -> None:
    for number in _DEFERRED:
        if _is_main_thread() and signal.getsignal(number) == old:
            signal.signal(number, new)


def _give_back() -> None:
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is _on_signal:
        signal.signal(signal.SIGTERM, _former)
        if pending_saves.exist():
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
    pending_saves.wait()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _after_fork() -> None:
    """Or a pool could no longer terminate its workers."""
    _give_back()
    stop_deferring()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
