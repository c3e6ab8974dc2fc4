"""Writes a checkpoint on a thread, while training goes on."""

import threading
import warnings
from typing import TYPE_CHECKING

from torch import Tensor

from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.communicator import Communicator
from shardwise.comm.world import current_world
from shardwise.errors import CheckpointError, ShardwiseWarning

if TYPE_CHECKING:
    from shardwise.checkpoint.writing import Draft


class Background:
    """One save at a time. Every rank must make the same calls."""

    def __init__(self, comm: Communicator) -> None:
        own = comm.split(0)  # A communicator serves one thread.
        assert own is not None
        self._comm = own
        self._closers = current_world(DEFAULT_TIMEOUT).closers
        self._buffer: Tensor | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, draft: "Draft") -> None:
        assert self._thread is None
        self._buffer = draft.planner.copy_into(self._buffer)  # Kept, to spare the next its page faults.
        self._thread = threading.Thread(
            target=self._write, args=(draft,), name="shardwise-save", daemon=False
        )
        self._thread.start()
        self._closers.append(self.wait)  # A script that just ends must not lose the save, or its error.

    def wait(self, report: bool = True) -> None:
        """Returns once no save is under way, or raises the error of the last."""
        if self._thread is None:
            return
        self._thread.join()
        self._closers.remove(self.wait)
        self._thread, error, self._error = None, self._error, None
        if error and report:
            raise error

    def _write(self, draft: "Draft") -> None:
        try:
            draft.write(self._comm)
        except CheckpointError as error:
            self._error = CheckpointError(f"The last save, in the background, failed. {error}")
            self._error.__cause__ = error.__cause__
            if self._comm.rank == 0:  # The next save may be hours away.
                warnings.warn(str(self._error), ShardwiseWarning, stacklevel=1)
        except Exception as error:
            self._error = error
