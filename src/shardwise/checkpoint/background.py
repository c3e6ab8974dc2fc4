"""Writes a checkpoint on a thread, while training goes on.

[Note: a save outlives its job] A save needs every rank until it is committed, and the last one before a
failure is the one that the user will want. So it has a communicator that no failure of the others ends,
and exit handlers, signals and launchers all wait for it, through `comm.termination`.
"""

import threading
import warnings
from typing import TYPE_CHECKING

from torch import Tensor

from shardwise.comm import DEFAULT_TIMEOUT, termination
from shardwise.comm.communicator import Communicator, IndependentCommunicator
from shardwise.comm.termination import PendingSave
from shardwise.comm.world import current_world
from shardwise.errors import CheckpointError, ShardwiseWarning

if TYPE_CHECKING:
    from shardwise.checkpoint.save import PlannedSave


class Background:
    """One save at a time. Every rank must make the same calls."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = IndependentCommunicator(comm)
        self._closers = current_world(DEFAULT_TIMEOUT).closers
        self._buffer: Tensor | None = None
        self._save: PendingSave | None = None
        self._error: Exception | None = None

    def start(self, draft: "PlannedSave") -> None:
        assert self._save is None
        self._buffer = draft.planner.copy_into(self._buffer)  # Kept, to spare the next its page faults.
        termination.defer_signals()
        save = PendingSave()
        try:
            threading.Thread(
                target=self._write, args=(draft, save), name="shardwise-save", daemon=False
            ).start()
        except RuntimeError:  # No thread was to be had.
            save.end()
            raise
        self._save = save
        self._closers.append(self.wait)  # A script that just ends must not lose the save, or its error.

    def wait(self, report: bool = True) -> None:
        """Returns once no save is under way, or raises the error of the last."""
        if self._save is None:
            return
        self._save.wait()
        self._closers.remove(self.wait)
        self._save, error, self._error = None, self._error, None
        termination.stop_deferring()
        if error and report:
            raise error

    def close(self) -> None:
        """Waits, and releases the communicator."""
        try:
            self.wait()
        finally:
            if self._save is None:  # Else the wait was interrupted, and the exit handler takes it up.
                self._comm.close()

    def _write(self, draft: "PlannedSave", save: PendingSave) -> None:
        try:
            draft.write(self._comm)
        except Exception as error:
            message = f"The last save, in the background, failed. {error}"
            self._error = error
            if isinstance(error, CheckpointError):
                self._error = CheckpointError(message)
                self._error.__cause__ = error.__cause__
            if self._comm.rank == 0:  # The next save may be hours away, or the job failing already.
                warnings.warn(message, ShardwiseWarning, stacklevel=1)
        finally:
            save.end()
