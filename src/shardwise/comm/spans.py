"""Tells a rank's stopwatches, and torch's profiler, what the rank is doing."""

import enum
import threading
from typing import Protocol

from torch.profiler import record_function

from shardwise._torch.autograd import in_backward, is_profiling


class Activity(enum.IntEnum):
    """Where spans nest the greater counts: a wait inside the loader is a wait, and one in a save is not."""

    COMPUTE = 0
    DATA = 1
    WAITING = 2
    OUTSIDE_STEP = 3
    """Work that belongs to no step, such as a save."""


class Watch(Protocol):
    def charge(self, activity: Activity) -> None:
        """The time since the last charge went to `activity`."""


class ActivityTracker:
    """What a rank is doing, and the stopwatches to tell. All communicators of a watchdog share one."""

    def __init__(self) -> None:
        self.watches: tuple[Watch, ...] = ()
        self.current = Activity.COMPUTE
        self.thread = 0
        """The script's. What a background thread waits for does not hold a step up."""

    def add(self, watch: Watch) -> None:
        self.discard(watch)
        self.watches, self.thread = (*self.watches, watch), threading.get_ident()

    def discard(self, watch: Watch) -> None:
        self.watches = tuple(other for other in self.watches if other is not watch)


class Span:
    """A context that a trace shows as `shardwise::{verb}{name}`."""

    __slots__ = ("_activity", "_name", "_outer", "_record", "_tracker", "_verb")

    def __init__(self, tracker: ActivityTracker, activity: Activity, name: str, verb: str = "") -> None:
        self._tracker, self._activity, self._name, self._verb = tracker, activity, name, verb
        self._outer: Activity | None = None
        self._record: record_function | None = None

    def __enter__(self) -> None:
        if is_profiling():
            self._record = record_function(f"shardwise::{self._verb}{self._name}").__enter__()
        tracker = self._tracker
        # On a GPU, autograd has a thread of its own, for which the script waits.
        if self._activity > tracker.current and (threading.get_ident() == tracker.thread or in_backward()):
            self._outer, tracker.current = tracker.current, self._activity
            for watch in tracker.watches:
                watch.charge(self._outer)

    def __exit__(self, *_: object) -> None:
        if self._outer is not None:
            self._tracker.current = self._outer
            for watch in self._tracker.watches:
                watch.charge(self._activity)
        if self._record:
            self._record.__exit__(None, None, None)
