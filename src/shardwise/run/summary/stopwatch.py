"""Splits a rank's time by activity."""

import time
from collections import deque
from collections.abc import Callable

import torch

from shardwise.comm.spans import Activity

_BACKLOG = 256


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = [0.0] * len(Activity)
        self._since = time.perf_counter()

    def charge(self, activity: Activity) -> None:
        now = time.perf_counter()
        self._seconds[activity] += now - self._since
        self._since = now

    def take(self) -> list[float]:
        """The seconds of each activity since the last `take`. Call it through `then`."""
        seconds, self._seconds = self._seconds, [0.0] * len(Activity)
        return seconds

    def then(self, action: Callable[[], object]) -> None:
        """Calls `action` once all charges so far, and no later ones, are counted."""
        action()

    def settle(self) -> None:
        """Returns once all actions have been called."""


class GpuStopwatch(Stopwatch):
    """Keeps the time of the GPU's stream, by events that are read once it has passed them.

    So a wait of the host counts only while it leaves the GPU idle, and a wait for NCCL counts though the
    host never sees it.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._queue: deque[tuple[torch.cuda.Event, Activity] | Callable[[], object]] = deque()
        self._last: torch.cuda.Event | None = None

    def charge(self, activity: Activity) -> None:
        if torch.cuda.is_current_stream_capturing():  # A CUDA graph allows no timing.
            return
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        self._queue.append((event, activity))
        if len(self._queue) > _BACKLOG:
            self._read(block=False)

    def then(self, action: Callable[[], object]) -> None:
        self._queue.append(action)
        if not torch.cuda.is_current_stream_capturing():
            self._read(block=False)

    def settle(self) -> None:
        self._read(block=True)

    def _read(self, *, block: bool) -> None:
        while self._queue:
            entry = self._queue[0]
            if isinstance(entry, tuple):
                event, activity = entry
                if block:
                    event.synchronize()
                elif not event.query():
                    return
                if self._last is not None:
                    self._seconds[activity] += max(0.0, self._last.elapsed_time(event)) / 1000
                self._last = event
            else:
                entry()
            self._queue.popleft()
