"""A side channel on which any rank can put a question to another, whatever its main thread is doing."""

import contextlib
import enum
import functools
import hmac
import json
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

_SOCKET_TIMEOUT = 3.0 if sys.platform == "win32" else 1.0  # Windows takes 2 s to refuse a connection.
_LONGEST_MESSAGE = 1 << 24
_AT_ONCE = 32


class Absent(enum.Enum):
    GONE = enum.auto()
    SILENT = enum.auto()


class StatusChannel:
    """Each rank answers on a port of its own, from a thread. A question takes one short-lived connection.

    A refused connection means that the rank is gone; silence, that it is stopped or cut off.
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
        return self.ask_at(self.endpoints[rank], question)

    def ask_at(self, endpoint: Sequence[Any], question: Message) -> Message | Absent:
        address, port, secret = endpoint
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
        run_concurrently(functools.partial(ask_each, subset) for subset in subsets)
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


def run_concurrently(tasks: Iterable[Callable[[], object]]) -> None:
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
