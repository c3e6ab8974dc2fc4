"""Where `run.log` writes: TensorBoard's event files, or a tracker that the script has."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from shardwise._utils.arguments import check_callable
from shardwise._utils.extras import needs_extra
from shardwise._utils.units import brief
from shardwise.errors import UsageError

Write = Callable[[dict[str, float], int], object]


class Trackers:
    """Every rank may choose them, but only the one that writes opens a folder."""

    def __init__(self) -> None:
        self._chosen: list[str | Write] = []
        self._folders: dict[str, EventFile] = {}
        self._restart_step = 0
        self._restarted: set[str] | None = None
        """The folders that know of the last restart, if there was one."""

    def choose(self, to: Any) -> None:
        self._chosen = [
            _tracker(each) for each in (to if isinstance(to, list | tuple) else [to]) if each is not None
        ]

    def restart(self, step: int) -> None:
        """What an earlier run has written from `step` on is obsolete."""
        self._restart_step, self._restarted = step, set()

    def write(self, values: Mapping[str, float], step: int) -> None:
        for tracker in self._chosen if values else ():
            if isinstance(tracker, str):
                self._event_file(tracker).write(values, step)
            else:
                tracker(dict(values), step)

    def close(self) -> None:
        while self._folders:
            self._folders.popitem()[1].close()

    def _event_file(self, folder: str) -> "EventFile":
        if folder not in self._folders:
            self._folders[folder] = EventFile(folder)
        if self._restarted is not None and folder not in self._restarted:
            self._restarted.add(folder)
            self._folders[folder].restart(self._restart_step)
        return self._folders[folder]


def _tracker(to: Any) -> str | Write:
    if isinstance(to, str | os.PathLike) and (path := os.fspath(to)):
        return path if "://" in path else os.path.abspath(os.path.expanduser(path))
    if hasattr(to, "add_scalar"):
        return functools.partial(_add_scalars, to)
    write = getattr(to, "log_metrics", None) or getattr(to, "log", to)
    if not callable(write):
        raise UsageError(
            "to= takes a folder, a SummaryWriter, an object with log(values, step=), or a function, "
            f"not {brief(to)}."
        )
    if _takes_step_by_name(write):
        return lambda values, step: write(values, step=step)
    check_callable("to=", write, "values", "step")
    return write  # type: ignore[no-any-return]


def _takes_step_by_name(write: Callable[..., object]) -> bool:
    try:
        inspect.signature(write).bind({}, step=0)
    except (TypeError, ValueError):  # Some builtins have no signature.
        return False
    return True


def _add_scalars(writer: Any, values: Mapping[str, float], step: int) -> None:
    for name, value in values.items():
        writer.add_scalar(name, value, step)
    if hasattr(writer, "flush"):
        writer.flush()


class EventFile:
    """Each write is flushed, so a rank that is killed loses nothing."""

    def __init__(self, folder: str) -> None:
        with needs_extra("tensorboard", "Logging to a folder"):
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        self._events = event_pb2
        try:
            self._writer = EventFileWriter(folder)
        except (OSError, ValueError) as error:
            raise UsageError(f"run.log cannot write in {folder}: {error}. Pass another folder.") from None

    def restart(self, step: int) -> None:
        """TensorBoard then hides the points from `step` on that it has read so far."""
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        for _ in range(2):  # It takes the first in a folder for no restart.
            self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, session_log=start))

    def write(self, values: Mapping[str, float], step: int) -> None:
        event = self._events.Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
