"""Watches this rank's waits, so that none of them lasts for ever or ends unexplained.

The first rank to find a fault tells all the others before it raises. They then raise the same error,
instead of blaming the rank that found it for leaving.

[Note: the arbiter] A waiting rank asks after a few others only. To find a deadlock, to explain a timeout or
to announce a fault it must contact all, and in a stuck job every rank wants to at once. So it first asks the
arbiter, the lowest rank that answers, which lets one rank at a time do so.
"""

import contextlib
import graphlib
import math
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from shardwise import errors
from shardwise._torch.autograd import in_backward
from shardwise._utils.host import no_collection
from shardwise._utils.wording import contrast, name_ranks, user_line
from shardwise.comm.spans import ActivityTracker
from shardwise.comm.status import Absent, Message, StatusChannel, run_concurrently
from shardwise.errors import CollectiveMismatch, RankLost, RankTimeout

# --- Sequence numbers, by which a rank tells whether another has reached the same call ---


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
    """A stretch without progress, in which a call needs something from the others in `ranks`."""

    sequenced: SequencedCall
    ranks: Sequence[int]
    blocks_script: bool = False
    """Whether the script can make no other call until this wait ends."""
    since: float = field(default_factory=time.monotonic)
    gone: set[int] = field(default_factory=set)
    """The ranks that were found gone at the last look."""


class _Active(threading.local):
    sequenced: SequencedCall


active = _Active()
"""The call that the current thread is working on."""


class _Preparation:
    """This process's work on its data, for which the other ranks wait however long it takes."""

    def __init__(self) -> None:
        self._running: set[object] = set()
        self._ended = -math.inf

    @property
    def seconds_ago(self) -> float:
        return 0.0 if self._running else time.monotonic() - self._ended

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._running.add(token := object())
        try:
            yield
        finally:
            self._ended = time.monotonic()
            self._running.remove(token)


preparation = _Preparation()


# --- Diagnosis: from the ranks' statuses to an error that names the ones at fault ---

Survey = Mapping[int, Message | Absent]


def has_reached(status: Message, series: str, number: int) -> bool:
    return bool(status["issued"].get(series, 0) >= number)


def has_left(status: Message | Absent, sequenced: SequencedCall) -> bool:
    if isinstance(status, Absent):
        return status is Absent.GONE
    return sequenced.group in status["closed"] and not has_reached(status, sequenced.series, sequenced.number)


def rank_lost_error(rank: int, sequenced: SequencedCall, gone: set[int]) -> RankLost:
    return RankLost(
        f"{name_ranks(gone)} died or left while rank {rank} waited in {sequenced}. Look at the output of "
        f"{name_ranks(gone)}: a rank that leaves no traceback was killed, or reached its end early."
    )


def timeout_error(rank: int, sequenced: SequencedCall, survey: Survey, silent: Sequence[int]) -> RankTimeout:
    """`silent` are the ranks that do not answer, among those for which the late ones wait in turn."""
    late = []
    for peer, status in survey.items():
        if isinstance(status, Absent):
            late.append((peer, "did not answer (stopped, frozen or cut off)"))
        elif not has_reached(status, sequenced.series, sequenced.number):
            late.append((peer, f"did not arrive (now at {status['line']})"))
    cause = contrast(late) if late else "every rank made the call, but no data moved"
    if silent:
        cause += f". That is a wait too, and {name_ranks(silent)} did not answer (stopped, frozen or cut off)"
    return RankTimeout(
        f"rank {rank} waited {sequenced.timeout:g} s in {sequenced}: {cause}. "
        "If a wait this long is expected, raise timeout=."
    )


def blocked_calls(survey: Survey) -> dict[int, Message]:
    """For each rank whose script is blocked, the call that it is in."""
    return {
        rank: each["blocked"] for rank, each in survey.items() if isinstance(each, dict) and each["blocked"]
    }


def find_deadlock(survey: Survey) -> dict[int, Message]:
    """The calls of ranks that wait for each other in a circle, each for a call that the next has not made.

    A rank waits for its call, and a call for its absent members. One status for each call must list those.
    """
    statuses = {rank: status for rank, status in survey.items() if not isinstance(status, Absent)}
    blocked = blocked_calls(survey)
    awaited: dict[object, Sequence[object]] = {}
    for rank, call in blocked.items():
        key = call["series"], call["number"]
        awaited[rank] = [key]
        if members := statuses[rank]["members"]:
            awaited[key] = [
                peer for peer in members if peer in blocked and not has_reached(statuses[peer], *key)
            ]
    try:
        graphlib.TopologicalSorter(awaited).prepare()
    except graphlib.CycleError as cycle:
        return {node: blocked[node] for node in cycle.args[1] if node in blocked}
    return {}


def deadlock_error(calls: Mapping[int, Message]) -> CollectiveMismatch:
    descriptions = (
        (rank, f"called {call['text']} at {call['line']}") for rank, call in sorted(calls.items())
    )
    return CollectiveMismatch(
        f"{contrast(descriptions)}, and each waits for the other. "
        "Make these calls in the same order on every rank, or pass async_op=True."
    )


def mismatch_error(number: int, descriptions: Mapping[int, str]) -> CollectiveMismatch:
    return CollectiveMismatch(
        f"call {number}: {contrast((rank, f'called {text}') for rank, text in descriptions.items())}. "
        "Every rank must make the same calls in the same order. Did one skip a call, or take an extra batch?"
    )


# --- The watchdog ---

_TICK = 0.25
_ROUNDS_TO_EXPLAIN = 12  # Of the monitor. Seconds would run out on a busy host before it had looked.
_SILENT_SECONDS = 10.0  # After so long, a rank that is leaving takes a silent one for gone, not for busy.
_SUSPECTS = 4  # A waiting rank asks after this many others, so that a large job is not flooded.
_SECONDS_TO_ANNOUNCE = 10.0  # For the rank that explains a timeout, before another may try.
_REQUESTS_A_SECOND = 500  # What the arbiter gets, at most, while all ranks want to make a survey.


class Watched(Protocol):
    def abort(self) -> None:
        """Frees every thread that is blocked inside the backend."""

    def audit(self) -> None:
        """Checks calls that were launched without waiting for the other ranks."""


class Watchdog:
    def __init__(self, rank: int, size: int, address: str) -> None:
        self.rank = rank
        self.failure: errors.ShardwiseError | None = None
        self.issued: defaultdict[str, int] = defaultdict(int)
        """For each series, the number of calls made."""
        self.closed: set[str] = set()
        """The groups in which this rank will make no more calls."""
        self.abandoned: set[str] = set()
        """The closed groups whose pending calls are to end, too."""
        self.waits: set[Wait] = set()
        self.watched: set[Watched] = set()
        self.handlers: dict[str, Callable[[Message], Message]] = {}
        """By topic, what answers another rank's question."""
        self.prints_failure = False
        """For a script that may be stuck behind the GPU, or read a spoilt result before a call raises."""
        self.activity = ActivityTracker()
        self._others = [peer for peer in range(size) if peer != rank]
        self._owner = threading.get_ident()
        self._failing = threading.Lock()
        self._first_report: list[str] | None = None
        self._arbiter = 0
        self._survey_interval = max(_TICK, size / _REQUESTS_A_SECOND)
        self._next_request: defaultdict[str, float] = defaultdict(float)
        self._next_grant: defaultdict[str, float] = defaultdict(float)
        self._arbitrating = threading.Lock()
        self._rounds = 0
        self.channel = StatusChannel(address, self._answer)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._monitor, name="shardwise-watchdog", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def waiting(self, sequenced: SequencedCall, ranks: Sequence[int]) -> Iterator[None]:
        """Marks a wait for `ranks`. A backend's own error inside it is replaced by the cause."""
        self.check()
        sequenced.line = sequenced.line or user_line()
        # On a GPU, autograd has a thread of its own, for which the script waits.
        wait = Wait(sequenced, ranks, threading.get_ident() == self._owner or in_backward())
        self.waits.add(wait)
        try:
            yield
        except RuntimeError as error:
            self._await_cause(sequenced)
            self.check()
            raise errors.ShardwiseError(f"rank {self.rank} failed in {sequenced}: {error}") from error
        finally:
            self.waits.discard(wait)

    def check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args) from None

    def fail(self, error: errors.ShardwiseError) -> None:
        """Ends every wait of the job, present and future, with `error`, or with one reported before it."""
        if not self._failing.acquire(blocking=False):
            return
        report = [type(error).__name__, str(error)]
        if earlier := self._first_report or self._ask_arbiter({"report": report})["earlier"]:
            error = _error_of(earlier)
        else:
            self.channel.survey(self._others, {"failure": report})
        self.failure = error

    def linger(self, group: str, ranks: Sequence[int], timeout: float) -> None:
        """Returns once none of `ranks` is still inside a call of `group` that this rank has made."""
        started = time.monotonic()
        busy = [rank for rank in ranks if rank != self.rank]
        while busy and self.failure is None and (waited := time.monotonic() - started) < timeout:
            busy = [rank for rank in busy if self._may_be_receiving(rank, group, waited)]
            time.sleep(0.002 if busy else 0)

    def wait_for_peers_to_exit(self, timeout: float) -> None:
        """Returns once all other ranks have left."""
        deadline = time.monotonic() + timeout
        for rank in self._others:
            while self.channel.ask(rank, {}) is not Absent.GONE and time.monotonic() < deadline:
                time.sleep(0.02)

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        self.channel.close()

    def _await_cause(self, sequenced: SequencedCall) -> None:
        """A broken connection is seen at once; the monitor thread takes a moment to find why it broke."""
        last_round, deadline = self._rounds + _ROUNDS_TO_EXPLAIN, time.monotonic() + sequenced.timeout + 1
        while self.failure is None and self._rounds < last_round and time.monotonic() < deadline:
            if sequenced.group in self.abandoned or self._stopped.wait(0.01):
                return

    def _may_be_receiving(self, rank: int, group: str, waited: float) -> bool:
        status = self.channel.ask(rank, {})
        if isinstance(status, Absent):
            return status is Absent.SILENT and waited < _SILENT_SECONDS
        return any(
            series.startswith(group) and self.issued.get(series, 0) >= number
            for series, number in status["waits"]
        )

    def _answer(self, question: Message) -> Message:
        if "topic" in question:
            handler = self.handlers.get(question["topic"])
            return handler(question) if handler else {}
        if "failure" in question:
            self._first_report = self._first_report or question["failure"]
            if self._failing.acquire(blocking=False):
                self.failure = _error_of(question["failure"])
            return {}
        if "report" in question or "survey" in question:
            return self._arbitrate(question)
        return self._status(with_members="members" in question)

    def _status(self, with_members: bool) -> Message:
        waits = list(self.waits)
        blocked, members = None, None
        if wait := min((wait for wait in waits if wait.blocks_script), key=lambda w: w.since, default=None):
            blocked = {name: getattr(wait.sequenced, name) for name in ("text", "line", "series", "number")}
            blocked["since"] = wait.since
            members = wait.sequenced.ranks if with_members else None
        # Python 3.11 may collect in this call, with its list of threads locked, and deadlock (gh-106883).
        with no_collection():
            frame = sys._current_frames().get(self._owner)
        return {
            "issued": dict(self.issued),
            "closed": list(self.closed),
            "line": user_line(frame) if frame else "its end",
            "blocked": blocked,
            "members": members,
            "prepared": preparation.seconds_ago,
            "waits": [(wait.sequenced.series, wait.sequenced.number) for wait in waits],
        }

    def _arbitrate(self, question: Message) -> Message:
        with self._arbitrating:
            if "report" in question:
                earlier, self._first_report = self._first_report, self._first_report or question["report"]
                return {"earlier": earlier}
            seconds = self._survey_interval + question["pause"]
            return {"granted": _is_due(self._next_grant, question["survey"], seconds)}

    def _ask_arbiter(self, question: Message) -> Message:
        while (arbiter := self._arbiter) < self.rank and self._first_report is None:
            if not isinstance(answer := self.channel.ask(arbiter, question), Absent):
                return answer
            self._arbiter = arbiter + 1
        return self._arbitrate(question)

    def _may_survey(self, purpose: str, pause: float = 0.0) -> bool:
        """See [Note: the arbiter]. If this rank may, the next waits `pause` seconds longer than usual."""
        if not _is_due(self._next_request, purpose, self._survey_interval):
            return False
        return bool(self._ask_arbiter({"survey": purpose, "pause": pause})["granted"])

    def _monitor(self) -> None:
        try:
            while self.failure is None and not self._stopped.wait(_TICK):
                for watched in list(self.watched):
                    watched.audit()
                for wait in list(self.waits):
                    if wait.ranks and time.monotonic() - wait.since > _TICK and self.failure is None:
                        self._examine(wait)
                self._rounds += 1
        except Exception as error:  # A fault on the GPU, say. Unwatched, the job could hang.
            self.fail(errors.ShardwiseError(f"rank {self.rank} can no longer check its calls: {error!r}"))
        if self.failure is None:
            return
        if self.prints_failure:
            print(f"shardwise: {self.failure}", file=sys.stderr, flush=True)
        # Aborting one NCCL communicator waits for the kernels of the others, which end only in their turn.
        run_concurrently(watched.abort for watched in list(self.watched))

    def _examine(self, wait: Wait) -> None:
        sequenced = wait.sequenced
        is_late = time.monotonic() - max(wait.since, sequenced.needed_since) > sequenced.timeout
        if is_late and self._may_survey("timeout", _SECONDS_TO_ANNOUNCE):
            survey = self.channel.survey((rank for rank in sequenced.ranks if rank != self.rank), {})
            gone = {rank for rank, status in survey.items() if has_left(status, sequenced)}
            if not gone and (ago := self._since_preparation(sequenced, survey)) < sequenced.timeout:
                sequenced.needed_since = time.monotonic() - ago
            elif wait in self.waits:
                late = timeout_error(self.rank, sequenced, survey, self._silent_behind(sequenced, survey))
                self.fail(rank_lost_error(self.rank, sequenced, gone) if gone else late)
        if is_late:
            return

        # Besides the ranks that hold this one up, look at the next few: they will hold it up later.
        survey = self.channel.survey({*self._following(wait.ranks), *self._following(sequenced.ranks)}, {})
        absentees = [
            status
            for rank, status in survey.items()
            if status is Absent.SILENT
            or (isinstance(status, dict) and not has_reached(status, sequenced.series, sequenced.number))
        ]
        # A rank may leave once its part in a call is done, but not while another has yet to make that call.
        gone = {
            rank
            for rank, status in survey.items()
            if has_left(status, sequenced) and (rank in wait.ranks or absentees)
        }
        # It takes two looks, since the last messages of a rank that left may still be on their way.
        if gone & wait.gone and wait in self.waits:
            self.fail(rank_lost_error(self.rank, sequenced, gone))
        wait.gone = gone
        if (
            any(isinstance(status, dict) and status["blocked"] for status in absentees)
            and time.monotonic() - wait.since > self._survey_interval
            and self._may_survey("deadlock")
        ):
            self._look_for_deadlock()

    def _since_preparation(self, sequenced: SequencedCall, survey: Survey) -> float:
        """Seconds since a rank that may be holding this call up was last preparing its data."""
        if any(call["series"] != sequenced.series for call in blocked_calls(survey).values()):
            survey = {**survey, **self.channel.survey(set(self._others) - survey.keys(), {})}
        statuses = (each for each in survey.values() if isinstance(each, dict))
        return min((float(each["prepared"]) for each in statuses), default=math.inf)

    def _silent_behind(self, sequenced: SequencedCall, survey: Survey) -> list[int]:
        """Follows the waits of late ranks. Any rank in a chain of them may be the first to time out."""
        seen = {self.rank, *survey}
        calls = blocked_calls(survey).items()
        waiting = [rank for rank, call in calls if call["series"] != sequenced.series]
        while waiting:
            statuses = self.channel.survey(waiting[:_SUSPECTS], {"members": True}).values()
            awaited = {rank for each in statuses if isinstance(each, dict) for rank in each["members"] or ()}
            survey = self.channel.survey(awaited - seen, {})
            if silent := [rank for rank, status in survey.items() if status is Absent.SILENT]:
                return silent
            seen, waiting = seen | awaited, list(blocked_calls(survey))
        return []

    def _following(self, ranks: Sequence[int]) -> set[int]:
        """The few of `ranks` that come after this one, so that no rank is asked by all."""
        start = ranks.index(self.rank) + 1 if self.rank in ranks else 0
        wrapped = ranks[: max(0, start + _SUSPECTS - len(ranks))]
        return {*ranks[start : start + _SUSPECTS], *wrapped} - {self.rank}

    def _look_for_deadlock(self) -> None:
        calls = self._deadlock_among([self.rank, *self._others])
        # The answers were not taken at one instant, so the circle counts only if it is still there later.
        if calls and not self._stopped.wait(2 * _TICK):
            again = self._deadlock_among(list(calls))
            if again and all(calls[rank] == call for rank, call in again.items()):
                self.fail(deadlock_error(again))

    def _deadlock_among(self, ranks: Sequence[int]) -> dict[int, Message]:
        survey = self.channel.survey(ranks, {})
        one_in_each = {(call["series"], call["number"]): rank for rank, call in blocked_calls(survey).items()}
        return find_deadlock(survey | self.channel.survey(one_in_each.values(), {"members": True}))


def _is_due(times: defaultdict[str, float], purpose: str, seconds: float) -> bool:
    """True at most once in `seconds`."""
    if (now := time.monotonic()) < times[purpose]:
        return False
    times[purpose] = now + seconds
    return True


def _error_of(report: Sequence[str]) -> errors.ShardwiseError:
    kind, text = report
    error: errors.ShardwiseError = getattr(errors, kind)(text)
    return error
