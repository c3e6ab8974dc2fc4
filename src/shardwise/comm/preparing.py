"""Lets a rank prepare its data for longer than the others' `timeout`, as a host with its own cache may.

A rank that has joined the job says so in its status. One that has not yet counts the seconds in the job's
store, where the ranks that wait for it look.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch.distributed as dist

from shardwise.comm.job import PREPARING, early_store
from shardwise.comm.watchdog import preparation
from shardwise.comm.world import has_joined
from shardwise.errors import ShardwiseError

_SECONDS = 1.0


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """The others' `timeout` runs only from the end of it."""
    done = threading.Event()
    thread = threading.Thread(target=_count, args=(done,), name="shardwise-preparing", daemon=True)
    with preparation.running(), contextlib.ExitStack() as ending:
        if not has_joined():
            thread.start()
            ending.callback(thread.join)
            ending.callback(done.set)
        yield


def _count(done: threading.Event) -> None:
    store = None
    with contextlib.suppress(dist.DistError, ShardwiseError):  # Joining the job will say what is wrong.
        while not done.wait(_SECONDS):
            if store := store or early_store():
                store.add(PREPARING, 1)
