"""Sequence numbers for calls, by which ranks tell whether another has reached the same one."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class SequencedCall:
    """One call on this rank. It completes once each of `ranks` has made call `number` of `series`."""

    text: str
    group: str
    series: str
    number: int
    ranks: Sequence[int]
    timeout: float
    line: str = ""
    """The user's line. A blocking call finds it only if it has to wait or fail."""
    needed_since: float = 0.0
    """The timeout runs from no earlier than this. A message may be posted long before it is needed."""

    def __str__(self) -> str:
        return f"{self.text} at {self.line}"


@dataclass(eq=False)
class Wait:
    """A stretch without progress, in which a call needs something from `ranks`."""

    sequenced: SequencedCall
    ranks: Sequence[int]
    since: float = field(default_factory=time.monotonic)
    thread: int = field(default_factory=threading.get_ident)
    gone: set[int] = field(default_factory=set)
    """The ranks that were found gone at the last look."""


class _Active(threading.local):
    sequenced: SequencedCall


active = _Active()
"""The call that the current thread is working on."""
