"""Makes one rank's trouble with a file every rank's error."""

from collections.abc import Callable
from typing import Any

from shardwise import errors
from shardwise._utils.wording import name_ranks
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, CollectiveMismatch, RankLost, RankTimeout, ShardwiseError

SAVE, LOAD, EXPORT = "save()", "load()", "export()"
"""The labels by which errors name these calls."""


def together(comm: Communicator, label: str, task: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `task`, which must be JSON. If it raises on any rank, all raise alike."""
    result, complaint = None, None
    cause: BaseException | None = None
    try:
        result = task()
    except (CollectiveMismatch, RankLost, RankTimeout):
        raise  # The others know already, or cannot be told.
    except ShardwiseError as error:
        kind = type(error) if hasattr(errors, type(error).__name__) else CheckpointError
        complaint, cause = [kind.__name__, str(error)], error
    except Exception as error:
        complaint, cause = [CheckpointError.__name__, f"{label} failed with {error!r}."], error

    results, complaints = zip(*comm.exchange([result, complaint], label), strict=True)
    if first := next(filter(None, complaints), None):
        ranks = [rank for rank, theirs in enumerate(complaints) if theirs == first]
        where = f" (Seen by {name_ranks(ranks)}.)" if len(ranks) < comm.world_size else ""
        if isinstance(cause, ShardwiseError):
            cause = cause.__cause__
        raise getattr(errors, first[0])(first[1] + where) from cause
    return list(results)


def on_rank_0(comm: Communicator, label: str, task: Callable[[], Any]) -> Any:
    """As `together`, but only rank 0 runs `task`."""
    return together(comm, label, task if comm.rank == 0 else lambda: None)[0]
