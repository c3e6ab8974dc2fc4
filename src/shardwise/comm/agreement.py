"""A comparison between the ranks that comes in every step, and moves to the background once it is steady."""

import math
from collections.abc import Callable
from typing import Any

from shardwise.comm.communicator import Communicator, compare, start_compare
from shardwise.errors import ShardwiseError

STEADY = 8
"""After so many steps in which the ranks have agreed, a rank stops waiting to hear that they still do."""

ErrorFor = Callable[[list[Any]], ShardwiseError]
"""Says how the ranks differ, given the value of each."""


class Agreement:
    """For values that differ only in a faulty script. Once it is steady, a difference fails the job."""

    def __init__(self, comm: Communicator, label: str) -> None:
        self._comm, self._label = comm, label
        self._times_alike = 0.0

    def compare(self, value: Any, error_for: ErrorFor, *, must_wait: bool = False) -> list[Any]:
        """Every rank's `value`, or one if all are equal. Ranks that have differed once always wait."""
        if must_wait or not self._comm.overlaps:
            return compare(self._comm, value, self._label)
        if self._times_alike >= STEADY:
            start_compare(
                self._comm, value, self._label, lambda all_: error_for(all_) if len(all_) > 1 else None
            )
            return [value]
        everyones = compare(self._comm, value, self._label)
        self._times_alike = self._times_alike + 1 if len(everyones) == 1 else -math.inf
        return everyones

    def check(self, value: Any, error_for: ErrorFor, *, must_wait: bool = False) -> None:
        """Raises on every rank unless all have this value: at once, or when steady at a later call."""
        if len(everyones := self.compare(value, error_for, must_wait=must_wait)) > 1:
            raise error_for(everyones)
