"""Writes a checkpoint, at once or on a thread.

1. Rank 0 takes the checkpoint's number, and learns whether the last plan still holds.
2. A background save now copies its tensors, and training goes on.
3. If there is no plan, rank 0 makes one.
4. Each rank writes one file, flushes it to disk, and reports its checksums to rank 0.
5. Rank 0 commits the save by writing the manifest, and only then prunes older checkpoints.
"""

import contextlib
import json
import operator
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import msgspec

from shardwise._utils.stores import AnyPath
from shardwise.checkpoint.errors import COMM_ERRORS, SAVE, explain_os_errors
from shardwise.checkpoint.folder import Draft, History
from shardwise.checkpoint.host_buffer import HostBuffer
from shardwise.checkpoint.manifest import Manifest
from shardwise.checkpoint.plan import SavePlan
from shardwise.checkpoint.planner import SavePlanner, local_boxes
from shardwise.checkpoint.rank_tree import decide_on_rank_0, in_plain_words
from shardwise.checkpoint.shard_file import OwnState, ShardFile, shard_name, write_shard
from shardwise.checkpoint.tensors import LocalShards
from shardwise.comm import DEFAULT_TIMEOUT, termination
from shardwise.comm.communicator import Communicator, IndependentCommunicator
from shardwise.comm.termination import PendingSave
from shardwise.comm.world import current_world
from shardwise.errors import CheckpointError, ShardwiseWarning

_REMEDY = "Earlier checkpoints are intact. Check the path, its permissions and the free space."
_NOT_SHARED = "All ranks must save to one folder, in a bucket or on a file system that they share."

SPARE_SHARE, SPARE_BYTES = 1.25, 16 << 20
"""A background save with no plan yet may copy this multiple of a rank's even share, and these bytes more."""


class Save:
    """One checkpoint, on its way into `folder`. Every rank must make the same calls."""

    def __init__(
        self,
        comm: Communicator,
        folder: AnyPath,
        tensors: Mapping[str, LocalShards],
        values: dict[str, Any],
        *,
        keep: int | None,
        own: OwnState | None = None,
        spread: bool = True,
        history: History | None = None,
        planner: SavePlanner | None = None,
    ) -> None:
        """Only rank 0's `values` and `history` count. With `keep` None, nothing is pruned."""
        self._comm, self._folder, self._values, self._keep = comm, folder, values, keep
        self._own, self._spread = own or OwnState(), spread
        self._history, self._planner = history or History(), planner or SavePlanner()
        self._lineage: dict[str, Any] | None = None
        self._boxes = local_boxes(tensors)
        self._pieces = {
            (name, box[:2]): shards.view(box) for name, shards in tensors.items() for box in shards.boxes
        }
        share = sum(shards.meta.nbytes for shards in tensors.values()) / comm.world_size
        has_replicas = (
            sum(piece.nbytes for piece in self._pieces.values()) > SPARE_SHARE * share + SPARE_BYTES
        )
        last_plan = self._planner.last_plan(self._boxes, spread=spread)
        marker, has_changed, self._has_replicas = decide_on_rank_0(
            comm,
            SAVE,
            lambda: [last_plan is None, has_replicas],
            lambda earlier, later: list(map(operator.or_, earlier, later)),
            lambda flags: [self._begin(), *flags],
        )
        self._draft, self._plan = Draft(folder / marker), None if has_changed else last_plan

    def copy_to(self, buffer: HostBuffer) -> None:
        """Afterwards the tensors may change.

        With no plan, a rank copies all that it holds, and `write` plans. Where replicas would make that far
        more than a rank writes, as under DDP, the plan is made first.
        """
        if self._plan or self._has_replicas:
            self._select_pieces(self._comm)
        copies = buffer.copy({**self._pieces, **self._own.tensors})
        self._pieces = {key: copies[key] for key in self._pieces}
        self._own = replace(self._own, tensors={name: copies[name] for name in self._own.tensors})

    def write(self, comm: Communicator) -> None:
        plan = self._select_pieces(comm)
        with self._discarding_on_failure():
            decide_on_rank_0(comm, SAVE, self._write_shard, operator.add, lambda all: self._commit(plan, all))
        decide_on_rank_0(comm, SAVE, decide=lambda _: self._prune())

    def _begin(self) -> str:
        with self._explaining():
            draft = Draft.begin(self._folder)
            self._lineage = asdict(self._history.next_in(self._folder))
        return draft.marker.name

    def _select_pieces(self, comm: Communicator) -> SavePlan:
        """Keeps only those that this rank writes, in the order of its file."""
        if self._plan is None:
            with self._discarding_on_failure():
                self._plan = self._planner.plan(comm, SAVE, self._boxes, spread=self._spread)
        self._pieces = {key: self._pieces[key] for key in self._plan.regions_of(comm.rank)}
        return self._plan

    def _write_shard(self) -> list[Any]:
        # A second copy, by which a checkpoint with a damaged manifest is still known as its run's.
        metadata = {"lineage": json.dumps(self._lineage)} if self._lineage else {}
        with self._explaining():
            if not self._draft.join():
                raise CheckpointError(f"The save that rank 0 began is not in {self._folder}. {_NOT_SHARED}")
            shard = write_shard(
                self._draft.path / shard_name(self._comm.rank), self._own, self._pieces, metadata
            )
        return [msgspec.to_builtins(shard)]

    def _commit(self, plan: SavePlan, receipts: list[Any]) -> None:
        shards = msgspec.convert(receipts, list[ShardFile])
        with self._explaining():
            # One listing spares a request for each file, but a network file system's may be out of date.
            listed = {path.name for path in self._draft.path.iterdir()}
            for rank in range(len(shards)):
                if not (shard_name(rank) in listed or (self._draft.path / shard_name(rank)).exists()):
                    raise CheckpointError(f"Rank {rank}'s file is not in {self._folder}. {_NOT_SHARED}")
            self._draft.commit(Manifest(shards, plan, self._values | {"lineage": self._lineage}))

    def _prune(self) -> None:
        try:
            self._history.saved(self._draft.path, self._keep)
        except OSError as error:
            message = f"The checkpoint is saved, but an old one could not be removed: {error}"
            warnings.warn(message, ShardwiseWarning, stacklevel=1)

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        return explain_os_errors(f"save to {self._folder}", _REMEDY)

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        """After such an error no rank is still writing. After a lost rank, a later save clears up."""
        try:
            yield
        except CheckpointError:
            if self._comm.rank == 0:
                with contextlib.suppress(OSError):
                    self._draft.discard()
            raise


# At exit, Python shuts its thread pools down before it joins threads, and a store's client needs one to look
# up a host. These hooks run in reverse, and that of the pools came with the import of `stores`.
threading._register_atexit(termination.wait_for_saves)  # type: ignore[attr-defined]


class AsyncSaver:
    """Writes one save at a time on a thread. Every rank must make the same calls.

    [Note: a save outlives its job] A save needs every rank until it is committed, and the last one before a
    failure is the one that the user will want. So it has a communicator that no failure of the others ends,
    and exit handlers, signals and launchers all wait for it, through `comm.termination`.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = IndependentCommunicator(comm)
        self._closers = current_world(DEFAULT_TIMEOUT).closers
        self._buffer = HostBuffer()
        self._pending: PendingSave | None = None
        self._error: Exception | None = None

    def start(self, save: Save) -> None:
        assert self._pending is None
        save.copy_to(self._buffer)
        termination.defer_signals()
        pending = PendingSave()
        try:
            threading.Thread(
                target=self._write, args=(save, pending), name="shardwise-save", daemon=False
            ).start()
        except RuntimeError:  # The thread could not be started.
            pending.end()
            raise
        self._pending = pending
        self._closers.append(self.wait)  # A script that just ends must not lose the save, or its error.

    def wait(self, report: bool = True) -> None:
        """Returns once no save is under way, or raises the error of the last."""
        if self._pending is None:
            return
        self._pending.wait()
        self._closers.remove(self.wait)
        self._pending = None
        error, self._error = self._error, None
        termination.stop_deferring()
        if error and report:
            raise error

    def close(self) -> None:
        """Waits, and releases the communicator."""
        try:
            self.wait()
        finally:
            if self._pending is None:  # Else the wait was interrupted, and the exit handler takes it up.
                self._comm.close()

    def _write(self, save: Save, pending: PendingSave) -> None:
        try:
            save.write(self._comm)
        except Exception as error:
            message = f"The last save, in the background, failed. {in_plain_words(error, SAVE)}"
            self._error = error
            if isinstance(error, (CheckpointError, *COMM_ERRORS)):
                self._error = type(error)(message)
                self._error.__cause__ = error.__cause__
            if self._comm.rank == 0:  # The next save may be hours away, or the job failing already.
                warnings.warn(message, ShardwiseWarning, stacklevel=1)
        finally:
            pending.end()
