"""Explains a failure with a file, and raises it on every rank, so that none is left waiting."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from shardwise import errors
from shardwise._utils.wording import name_ranks
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, CollectiveMismatch, RankLost, RankTimeout, ShardwiseError

SAVE, LOAD, EXPORT = "save()", "load()", "export()"
"""The labels by which errors name these calls."""

COMM_ERRORS = (CollectiveMismatch, RankLost, RankTimeout)
"""The other ranks know of these already, or cannot be told."""


@contextlib.contextmanager
def explain_os_errors(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except ShardwiseError:  # A rank's timeout is an OSError too.
        raise
    except OSError as error:
        culprit = f" ({error.filename})" if error.filename and str(error.filename) not in action else ""
        raise CheckpointError(f"Cannot {action}: {error.strerror or error}{culprit}. {remedy}") from error


@contextlib.contextmanager
def raise_on_all_ranks(comm: Communicator, label: str) -> Iterator[None]:
    """A collective: if the block raises on any rank, all raise the same error at its end."""
    try:
        yield
    except COMM_ERRORS:
        raise
    except Exception as error:
        _exchange_outcomes(comm, label, None, error)
    else:
        _exchange_outcomes(comm, label, None, None)


def all_gather_results(comm: Communicator, label: str, task: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `task`, which must be JSON. If it raises on any rank, all raise alike."""
    try:
        result = task()
    except COMM_ERRORS:
        raise
    except Exception as error:
        return _exchange_outcomes(comm, label, None, error)
    return _exchange_outcomes(comm, label, result, None)


def on_rank_0(comm: Communicator, label: str, task: Callable[[], Any]) -> Any:
    """Only rank 0 runs `task`. All ranks get its result, or raise its error."""
    return all_gather_results(comm, label, task if comm.rank == 0 else lambda: None)[0]


def first_few(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def describe_failure(error: Exception, label: str) -> list[str]:
    """The name of the error that other ranks should raise, and its message."""
    if isinstance(error, ShardwiseError):
        kind = type(error) if hasattr(errors, type(error).__name__) else CheckpointError
        return [kind.__name__, str(error)]
    return [CheckpointError.__name__, f"{label} failed with {error!r}."]


def raise_failure(
    failure: Sequence[str], ranks: Sequence[int], world_size: int, own: Exception | None
) -> NoReturn:
    """`ranks` had that failure, and this rank had `own`."""
    where = f" (Seen by {name_ranks(ranks)}.)" if len(ranks) < world_size else ""
    cause = own.__cause__ if isinstance(own, ShardwiseError) else own
    raise getattr(errors, failure[0])(failure[1] + where) from cause


def _exchange_outcomes(comm: Communicator, label: str, result: Any, error: Exception | None) -> list[Any]:
    """Returns every rank's result, or raises the error of the first rank that has one."""
    failure = None if error is None else describe_failure(error, label)
    results, failures = zip(*comm.exchange([result, failure], label), strict=True)
    if first := next(filter(None, failures), None):
        ranks = [rank for rank, theirs in enumerate(failures) if theirs == first]
        raise_failure(first, ranks, comm.world_size, error)
    return list(results)
