"""One rank of `spawn`. As a program: python -m shardwise.launch.spawned FOLDER PARENT_PID."""

import contextlib
import io
import marshal
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import psutil

from shardwise._utils.files import atomic_write
from shardwise.comm import termination
from shardwise.comm.connect import connect
from shardwise.comm.launchers import launched
from shardwise.comm.world import current_world
from shardwise.errors import RankFailed, RankLost
from shardwise.launch.supervisor import GRACE


@dataclass
class Outcome:
    result: Any = None
    error: BaseException | None = None
    when: float = field(default_factory=time.time)

    @property
    def is_consequence(self) -> bool:
        return isinstance(self.error, RankLost)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the file name of a function that it sends, and errors could not name its lines."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def attempt(rank: int, task: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(result=task())
    except SystemExit as error:
        return Outcome(
            error=RankLost(f"rank {rank} called sys.exit({error.code!r}). Return a result instead.")
        )
    except BaseException as error:
        error.add_note(f"(raised on rank {rank})")
        return Outcome(error=error)


def _serialise(outcome: Outcome) -> bytes:
    """A traceback does not survive pickling, so it travels as a note. Nor does every exception."""
    if outcome.error:
        text = "".join(traceback.format_exception(outcome.error))
        outcome.error.add_note("".join(traceback.format_tb(outcome.error.__traceback__)).rstrip())
        try:
            pickle.loads(dumps(outcome.error))
        except Exception:
            outcome.error = RankFailed(text)
    try:
        return dumps(outcome)
    except Exception as error:
        return pickle.dumps(
            Outcome(error=RankFailed(f"A rank's result cannot be pickled: {error}. Return plain data."))
        )


def _end_with(parent: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    termination.wait_for_saves(GRACE)
    os._exit(1)


def main(folder: Path, parent: int) -> None:
    threading.Thread(target=_end_with, args=(psutil.Process(parent),), daemon=True).start()
    (folder / f"{os.getpid()}.process").write_text(repr(psutil.Process().create_time()))
    termination.mark_saves_in(folder)
    sys.path[:], pickled = pickle.loads((folder / "task").read_bytes())

    def task() -> Any:
        fn, backend, timeout = pickle.loads(pickled)
        with connect(backend, timeout=timeout) as comm:
            result = fn(comm)
        # Not left to the exit handler: the caller must hear of a last save or message that fails.
        current_world(timeout).leave(finish=True)
        return result

    rank = launched().rank
    outcome = attempt(rank, task)
    with atomic_write(folder / str(rank)) as file:
        file.write(_serialise(outcome))
    if outcome.error:
        termination.wait_for_saves(GRACE)
        # No other clean-up: it could wait for ranks that will never come.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


if __name__ == "__main__":
    from shardwise.launch import spawned  # So that an Outcome is pickled under a name that the parent has.

    spawned.main(Path(sys.argv[1]), int(sys.argv[2]))
