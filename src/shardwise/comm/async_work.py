"""Runs asynchronous calls in order on a worker thread, so that they progress while the caller computes."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

import torch

from shardwise._utils.wording import user_line
from shardwise.comm.spans import Activity, ActivityTracker, Span
from shardwise.comm.watchdog import SequencedCall, Watchdog, active


class Handle(Protocol):
    """An asynchronous call. It keeps its tensors alive; leave them alone until `wait` has returned."""

    def wait(self) -> None:
        """Returns once the result can be used, or raises the call's error."""

    def is_completed(self) -> bool: ...


class QueuedWork:
    def __init__(self, sequenced: SequencedCall, worker: "WorkerThread") -> None:
        self.sequenced = sequenced
        self.future: Future[None] = Future()
        self.waited = False
        self._worker = worker

    def wait(self) -> None:
        self.waited = True
        with Span(self._worker.watchdog.activity, Activity.WAITING, self.sequenced.text, "wait for "):
            if not self.future.done():
                self._block()
        self.future.result()

    def is_completed(self) -> bool:
        return self.future.done()

    def _block(self) -> None:
        for sequenced in reversed(self._worker.pending.copy()):
            if sequenced.needed_since < math.inf:  # Then so are all before it.
                break
            sequenced.needed_since = time.monotonic()
        # The worker thread names the ranks that it waits for. This wait says that the caller is blocked too.
        with self._worker.watchdog.waiting(self.sequenced, ()):
            self.future.exception()


class GpuWork:
    """A call that runs on a GPU, and needs no worker thread."""

    def __init__(self, work: Handle, text: str, tracker: ActivityTracker) -> None:
        self._work, self._text, self._tracker = work, text, tracker

    def wait(self) -> None:
        with Span(self._tracker, Activity.WAITING, self._text, "wait for "):
            self._work.wait()

    def is_completed(self) -> bool:
        return self._work.is_completed()


class WorkerThread:
    def __init__(self, watchdog: Watchdog, idle_seconds: float) -> None:
        """The thread ends after `idle_seconds` without a call."""
        self.failed: list[QueuedWork] = []
        self._idle_seconds = idle_seconds
        self.last: QueuedWork | None = None
        """The newest call, until it has ended."""
        self.pending: deque[SequencedCall] = deque()
        self.watchdog = watchdog
        self._tasks: queue.SimpleQueue[tuple[QueuedWork, Callable[[], object]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def submit(self, sequenced: SequencedCall, task: Callable[[], object]) -> QueuedWork:
        sequenced.line = sequenced.line or user_line()
        with self._lock:
            handle = self.last = QueuedWork(sequenced, self)
            self.pending.append(sequenced)
            self._tasks.put((handle, task))
            if not self._running:
                self._running = True
                threading.Thread(target=self._work, name="shardwise-comm", daemon=True).start()
        return handle

    def finish(self) -> None:
        """Waits for every call, and raises any error that nobody has waited for."""
        if last := self.last:
            last.wait()
        self.raise_unseen()

    def raise_unseen(self) -> None:
        for handle in self.failed:
            if not handle.waited:
                handle.wait()

    def _work(self) -> None:
        while True:
            try:
                self._perform()
            except queue.Empty:
                with self._lock:
                    if self._tasks.empty():
                        self._running = False
                        return

    def _perform(self) -> None:
        handle, task = self._tasks.get(timeout=self._idle_seconds)
        active.sequenced = handle.sequenced
        failure = None
        try:
            with torch.inference_mode():  # The only mode that may write to any tensor.
                task()
        except Exception as error:
            failure = error
            self.failed.append(handle)
        del task  # Its tensors go now, not when the next task comes.
        with self._lock:
            self.pending.popleft()
            if self.last is handle:
                self.last = None
        if failure is None:
            handle.future.set_result(None)
        else:
            handle.future.set_exception(failure)
