"""Checks calls after the fact, for a transport that must launch them without a handshake.

A rank logs each call. From the watchdog's thread it compares its log with one neighbour's, and since the
neighbours form a ring, any disagreement lies between some two of them. While the logs agree that takes one
short question for each series with new calls, however many they are.
"""

import functools
import hashlib
import zlib
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise._utils.wording import user_line
from shardwise.comm.status import Absent, Message
from shardwise.comm.watchdog import SequencedCall, mismatch_error
from shardwise.comm.world import CommGroup

_LOG_LENGTH = 4096
_LONGEST_TEXT = 2048  # So that a whole log fits in one answer.


class _LogEntry(NamedTuple):
    checksum: int  # Of all entries so far, so that the last one speaks for them all.
    sequenced: SequencedCall


@dataclass
class _SeriesLog:
    partner: int
    entries: deque[_LogEntry] = field(default_factory=lambda: deque(maxlen=_LOG_LENGTH))
    agreed: int = 0

    def latest(self, limit: int) -> _LogEntry | None:
        """The last entry whose number is at most `limit`."""
        return next((each for each in reversed(self.entries.copy()) if each.sequenced.number <= limit), None)


class CallLog:
    def __init__(self, group: CommGroup) -> None:
        self._rank, self._watchdog = group.world.rank, group.watchdog
        self._topic = f"{group.name}/calls"
        self._logs: dict[str, _SeriesLog] = {}
        group.watchdog.handlers[self._topic] = self._answer
        group.watchdog.prints_failure = True

    def record(self, sequenced: SequencedCall, terms: str | None = None) -> None:
        """`terms` is what the ranks must agree on, where that is not the call's own text."""
        sequenced.line = user_line()
        if sequenced.series not in self._logs:
            me, ranks = self._rank, sequenced.ranks
            self._logs[sequenced.series] = _SeriesLog(ranks[ranks.index(me) - 1] if me in ranks else ranks[0])
        entries = self._logs[sequenced.series].entries
        checksum = zlib.crc32(_digest(terms or sequenced.text), entries[-1].checksum if entries else 0)
        entries.append(_LogEntry(checksum, sequenced))

    def audit(self) -> None:
        for series, log in list(self._logs.items()):
            newest = log.entries[-1].sequenced.number if log.entries else 0
            if newest > log.agreed and log.partner != self._rank:
                self._compare(series, log, newest)

    def _compare(self, series: str, log: _SeriesLog, newest: int) -> None:
        number, checksum = self._ask(series, log, {"limit": newest}).get("latest", (0, 0))
        mine = log.latest(number)
        if mine is None or mine.sequenced.number != number:
            return
        if mine.checksum == checksum:
            log.agreed = number
            return
        own = {entry.sequenced.number: entry for entry in log.entries.copy()}
        for number, checksum, description in self._ask(series, log, {"after": log.agreed}).get("entries", ()):
            if number in own and own[number].checksum != checksum:
                descriptions = {self._rank: str(own[number].sequenced), log.partner: description}
                self._watchdog.fail(mismatch_error(number, descriptions))
                return

    def _ask(self, series: str, log: _SeriesLog, question: Message) -> Message:
        answer = self._watchdog.channel.ask(log.partner, {"topic": self._topic, "series": series, **question})
        return {} if isinstance(answer, Absent) else answer

    def _answer(self, question: Message) -> Message:
        if (log := self._logs.get(question["series"])) is None:
            return {}
        if "limit" in question:
            entry = log.latest(question["limit"])
            return {"latest": [entry.sequenced.number, entry.checksum]} if entry else {}
        later = (entry for entry in log.entries.copy() if entry.sequenced.number > question["after"])
        return {"entries": [[call.number, checksum, str(call)[:_LONGEST_TEXT]] for checksum, call in later]}


@functools.lru_cache(maxsize=4096)
def _digest(text: str) -> bytes:
    """A call's text may list a count for every rank, so it is read only once."""
    return hashlib.blake2b(text.encode(), digest_size=8).digest()
