"""Watches this rank's waits, so that none of them lasts for ever or ends unexplained.

The first rank to find a fault tells all the others before it raises. They then raise the same error,
instead of blaming the rank that found it for leaving.
"""

import contextlib
import enum
import functools
import graphlib
import hmac
import json
import os
import socket
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol, TypeAlias

from shardwise import errors
from shardwise._utils.host import no_collection
from shardwise._utils.wording import contrast, name_ranks, user_line
from shardwise.comm.spans import ActivityTracker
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


# --- The status channel ---

Message: TypeAlias = dict[str, Any]

_SOCKET_TIMEOUT = 3.0 if sys.platform == "win32" else 1.0  # Windows takes 2 s to refuse a connection.
_LONGEST_MESSAGE = 1 << 24
_AT_ONCE = 32


class Absent(enum.Enum):
    GONE = enum.auto()
    SILENT = enum.auto()


class StatusChannel:
    """A side channel on which any rank can ask another how far it has come.

    Each rank answers on a port of its own, from a thread. Nothing is sent while a job runs well. A refused
    connection means that the rank is gone; silence, that it is stopped or cut off.
    """

    def __init__(self, address: str, answer: Callable[[Message], Message]) -> None:
        self._answer = answer
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=1024)
        self._secret = os.urandom(16).hex()
        self.endpoint = [address, self._listener.getsockname()[1], self._secret]
        """The address, port and secret that another rank needs to reach this one."""
        self.endpoints: Sequence[list[Any]] = ()
        _listeners.add(self._listener)
        self._thread = threading.Thread(target=self._serve, name="shardwise-status", daemon=True)
        self._thread.start()

    def ask(self, rank: int, question: Message) -> Message | Absent:
        address, port, secret = self.endpoints[rank]
        try:
            with socket.create_connection((address, port), _SOCKET_TIMEOUT) as connection:
                _write(connection, question, secret)
                return _read(connection)
        except ConnectionRefusedError:
            return Absent.GONE
        except (OSError, ValueError):
            return Absent.SILENT

    def survey(self, ranks: Iterable[int], question: Message) -> dict[int, Message | Absent]:
        answers: dict[int, Message | Absent] = dict.fromkeys(ranks, Absent.SILENT)
        order = list(answers)

        def ask_each(subset: list[int]) -> None:
            for rank in subset:
                answers[rank] = self.ask(rank, question)

        subsets = [order[start::_AT_ONCE] for start in range(min(len(order), _AT_ONCE))]
        _run_concurrently(functools.partial(ask_each, subset) for subset in subsets)
        return answers

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake `accept`.
        self._listener.close()

    def _serve(self) -> None:
        while self._listener.fileno() >= 0:
            with contextlib.suppress(OSError, ValueError), self._listener.accept()[0] as connection:
                connection.settimeout(_SOCKET_TIMEOUT)
                _write(connection, self._answer(_read(connection, self._secret)))


def _run_concurrently(tasks: Iterable[Callable[[], object]]) -> None:
    """Runs blocking calls side by side, even while Python exits and executors refuse work."""
    threads = []
    for task in tasks:
        thread = threading.Thread(target=task, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread while it exits.
            task()
        else:
            threads.append(thread)
    for thread in threads:
        thread.join()


def _write(connection: socket.socket, message: Message, secret: str = "") -> None:
    connection.sendall(f"{secret}{json.dumps(message)}\n".encode())


def _read(connection: socket.socket, secret: str = "") -> Message:
    """Parses nothing from a sender that does not start with `secret`."""
    with connection.makefile("rb") as stream:
        if not hmac.compare_digest(stream.read(len(secret)), secret.encode()):
            raise ValueError("not from this job")
        message = json.loads(stream.readline(_LONGEST_MESSAGE))
    if not isinstance(message, dict):
        raise ValueError("not a status message")
    return message


# A forked child, such as a DataLoader worker, would keep a dead rank's port open.
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_listeners() -> None:
    for listener in _listeners:
        listener.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_listeners)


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


def timeout_error(rank: int, sequenced: SequencedCall, survey: Survey) -> RankTimeout:
    late = []
    for peer, status in survey.items():
        if isinstance(status, Absent):
            late.append((peer, "did not answer (stopped, frozen or cut off)"))
        elif not has_reached(status, sequenced.series, sequenced.number):
            late.append((peer, f"did not arrive (now at {status['line']})"))
    cause = contrast(late) if late else "every rank made the call, but no data moved"
    return RankTimeout(
        f"rank {rank} waited {sequenced.timeout:g} s in {sequenced}: {cause}. "
        "If a wait this long is expected, raise timeout=."
    )


def find_deadlock(survey: Survey) -> dict[int, Message]:
    """The calls of ranks that wait for each other in a circle, each for a call that the next has not made."""
    statuses = {rank: status for rank, status in survey.items() if not isinstance(status, Absent)}
    blocked = {rank: status["blocked"] for rank, status in statuses.items() if status["blocked"]}
    awaited = {
        rank: [
            peer
            for peer in call["ranks"]
            if peer in blocked and not has_reached(statuses[peer], call["series"], call["number"])
        ]
        for rank, call in blocked.items()
    }
    try:
        graphlib.TopologicalSorter(awaited).prepare()
    except graphlib.CycleError as cycle:
        return {rank: blocked[rank] for rank in cycle.args[1]}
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
        self.audit_handlers: dict[str, Callable[[Message], Message]] = {}
        """For each group that keeps a call log, what answers another rank's audit."""
        self.activity = ActivityTracker()
        self.channel = StatusChannel(address, self._answer)
        self._others = [peer for peer in range(size) if peer != rank]
        self._owner = threading.get_ident()
        self._failing = threading.Lock()
        self._rounds = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._monitor, name="shardwise-watchdog", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def waiting(self, sequenced: SequencedCall, ranks: Sequence[int]) -> Iterator[None]:
        """Marks a wait for `ranks`. A backend's own error inside it is replaced by the cause."""
        self.check()
        sequenced.line = sequenced.line or user_line()
        wait = Wait(sequenced, ranks)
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

    def fail(self, error: errors.ShardwiseError, *, tell: bool = True) -> None:
        """Ends every wait of this rank, present and future, with `error`."""
        if not self._failing.acquire(blocking=False):
            return
        if tell:
            self.channel.survey(self._others, {"failure": [type(error).__name__, str(error)]})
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
        if "failure" in question:
            kind, text = question["failure"]
            self.fail(getattr(errors, kind)(text), tell=False)
            return {}
        if "audit" in question:
            handler = self.audit_handlers.get(question["audit"])
            return handler(question) if handler else {}
        waits = list(self.waits)
        own = [wait for wait in waits if wait.thread == self._owner]
        # Python 3.11 may collect in this call, with its list of threads locked, and deadlock (gh-106883).
        with no_collection():
            frame = sys._current_frames().get(self._owner)
        return {
            "issued": dict(self.issued),
            "closed": list(self.closed),
            "line": user_line(frame) if frame else "its end",
            "blocked": own and {**asdict(own[0].sequenced), "since": own[0].since},
            "waits": [(wait.sequenced.series, wait.sequenced.number) for wait in waits],
        }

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
        if self.audit_handlers:
            # The script may be stuck behind the GPU, or read a spoilt result before its next call raises.
            print(f"shardwise: {self.failure}", file=sys.stderr, flush=True)
        # Aborting one NCCL communicator waits for the kernels of the others, which end only in their turn.
        _run_concurrently(watched.abort for watched in list(self.watched))

    def _examine(self, wait: Wait) -> None:
        sequenced = wait.sequenced
        if time.monotonic() - max(wait.since, sequenced.needed_since) > sequenced.timeout:
            survey = self.channel.survey((rank for rank in sequenced.ranks if rank != self.rank), {})
            gone = {rank for rank, status in survey.items() if has_left(status, sequenced)}
            if wait in self.waits:
                late = timeout_error(self.rank, sequenced, survey)
                self.fail(rank_lost_error(self.rank, sequenced, gone) if gone else late)
            return

        # Besides the ranks that hold this one up, look at the next few: they will hold it up later.
        following = sorted(sequenced.ranks, key=lambda rank: (rank <= self.rank, rank))[:_SUSPECTS]
        survey = self.channel.survey({*wait.ranks[:_SUSPECTS], *following} - {self.rank}, {})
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
        if any(isinstance(status, dict) and status["blocked"] for status in absentees):
            self._look_for_deadlock()

    def _look_for_deadlock(self) -> None:
        calls = find_deadlock(self.channel.survey([self.rank, *self._others], {}))
        # The answers were not taken at one instant, so the circle counts only if it is still there later.
        stands = calls and not self._stopped.wait(2 * _TICK)
        if stands and find_deadlock(self.channel.survey(calls, {})) == calls:
            self.fail(deadlock_error(calls))
