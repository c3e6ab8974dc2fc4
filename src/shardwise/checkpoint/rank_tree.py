"""Lets rank 0 decide something from what all ranks know, over a binomial tree.

Values are merged on their way up, and the decision comes back down. A rank talks to at most log2(N) others.
With `Communicator.exchange`, every rank would receive and parse all N values.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import torch

from shardwise.checkpoint.errors import COMM_ERRORS, describe_failure, raise_failure
from shardwise.checkpoint.tensors import memory_of
from shardwise.comm.communicator import Communicator

_TAG = (1 << 22) - 2  # Out of the way of the script's own messages, and an export's.
_LENGTH = 8
_FRAME = 65 << 10
"""The bytes of a first message, which holds the length and as much of the text as fits. `send` would queue a
message of up to 64 KiB on a thread, and the process might end before that has run."""


def decide_on_rank_0(
    comm: Communicator,
    label: str,
    offer: Callable[[], Any] = lambda: None,
    merge: Callable[[Any, Any], Any] = lambda earlier, later: None,
    decide: Callable[[Any], Any] = lambda merged: merged,
) -> Any:
    """A collective. Returns what rank 0 `decide`s, given the `merge` of every rank's `offer`.

    All values are JSON. `merge` gets those of two neighbouring ranges of ranks, and may change the first. If
    any of the three functions raises on any rank, all ranks raise the same error.
    """
    rank, lowest_bit = comm.rank, comm.rank & -comm.rank
    distances = (1 << bit for bit in range(comm.world_size.bit_length()))
    children = [rank + d for d in distances if (rank == 0 or d < lowest_bit) and rank + d < comm.world_size]
    own_error: Exception | None = None

    def attempt(task: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The result, a failure, and the ranks that had that failure."""
        nonlocal own_error
        try:
            return [task(*arguments), None, []]
        except COMM_ERRORS:
            raise
        except Exception as error:
            own_error = error
            return [None, describe_failure(error, label), [rank]]

    value, failure, failed = attempt(lambda: json.loads(json.dumps(offer())))
    for child in children:
        theirs, their_failure, their_failed = json.loads(_receive(comm, child))
        if not (failure or their_failure):
            value, failure, failed = attempt(merge, value, theirs)
        elif failure in (None, their_failure):
            value, failure, failed = None, their_failure, failed + their_failed

    if rank == 0:
        outcome = _encode([None, failure, failed] if failure else attempt(decide, value))
    else:
        _send(comm, rank - lowest_bit, _encode([value, failure, failed]))
        outcome = _receive(comm, rank - lowest_bit)
    for child in reversed(children):
        _send(comm, child, outcome)
    decision, failure, failed = json.loads(outcome)
    if failure:
        raise_failure(failure, failed, comm.world_size, own_error)
    return decision


def in_plain_words(error: Exception, label: str) -> str:
    """Its message, with `label` for any of the tree's sends and receives, which the script never made."""
    return re.sub(rf"(send|recv)\([^()]*tag={_TAG}\) at .*?:[0-9]+", label, str(error))


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _send(comm: Communicator, peer: int, text: bytes) -> None:
    data = bytearray(len(text).to_bytes(_LENGTH, "little") + text).ljust(_FRAME)
    message = torch.frombuffer(data, dtype=torch.uint8)
    for part in (message[:_FRAME], message) if len(data) > _FRAME else (message,):
        comm.send(part, peer, tag=_TAG)


def _receive(comm: Communicator, peer: int) -> bytes:
    message = torch.empty(_FRAME, dtype=torch.uint8, device="cpu")
    comm.recv(message, peer, tag=_TAG)
    end = _LENGTH + int.from_bytes(memory_of(message)[:_LENGTH], "little")
    if end > _FRAME:  # It comes again whole, so that no message is shorter than a frame.
        message = torch.empty(end, dtype=torch.uint8, device="cpu")
        comm.recv(message, peer, tag=_TAG)
    return bytes(memory_of(message)[_LENGTH:end])
