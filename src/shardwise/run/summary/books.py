"""Adds laps up into steps, and steps into means."""

from collections.abc import Sequence

import numpy as np

from shardwise.comm.spans import Activity


class Books:
    """An account has the seconds of compute, of waiting and of data, and the bytes sent."""

    def __init__(self) -> None:
        self._open, self._first, self._later = np.zeros((3, 4))
        self._has_first, self._count = False, 0

    def add_work(self, seconds: Sequence[float], sent: int) -> None:
        self._open += (seconds[Activity.OWN], seconds[Activity.WAITING], seconds[Activity.DATA], sent)

    def add_gap(self, seconds: Sequence[float], sent: int) -> None:
        """The script's time before a forward pass. Unless our own loader shows otherwise, it went to data."""
        if seconds[Activity.DATA]:
            self.add_work(seconds, sent)
        else:
            self._open += (0, seconds[Activity.WAITING], seconds[Activity.OWN], sent)

    def close_step(self, weight: int) -> None:
        """`weight` is how many steps this one stands for."""
        if self._has_first:
            self._later += weight * self._open
            self._count += weight
        else:
            self._first[:], self._has_first = self._open, True
        self._open[:] = 0

    def reopen(self) -> None:
        """Makes all steps so far parts of the first."""
        self._open += self._first + self._later
        self._later[:], self._has_first, self._count = 0, False, 0

    @property
    def first_step_seconds(self) -> float:
        return float(self._first[:3].sum())

    @property
    def means(self) -> list[float]:
        return [float(each) for each in (self._later / self._count if self._count else self._first)]
