"""Ranks that stay up between tests, since starting a process takes longer than most tests do."""

import functools
import pickle
import tempfile
import threading
import traceback
from multiprocessing.connection import Client, Listener

import pytest

import shardwise as sw
from shardwise.engine.double_counting import DoubleCountCheck
from shardwise.launch.spawn import dumps
from tests import collector
from tests.gpu.ranks import spawn_on_nccl

TIMEOUT = 60


def on(backends, sizes):
    """Runs a test with a `crew` of each size on each backend."""
    settings = [(backend, size) for backend in backends for size in sizes]
    return pytest.mark.parametrize("crew", settings, indirect=True, ids=lambda pair: f"{pair[0]}{pair[1]}")


class Crew:
    def __init__(self, backend, size):
        self.backend, self.size = backend, size
        self._connections = []
        self._folder = tempfile.TemporaryDirectory()

    def run(self, fn, *args, **kwargs):
        """Calls `fn(comm, ...)` on every rank, and returns the results."""
        if self.backend == "threads":
            return sw.spawn(lambda comm: fn(comm, *args, **kwargs), self.size, "threads", timeout=TIMEOUT)
        try:
            connections = self._connections or self._start()
            for connection in connections:
                connection.send_bytes(dumps((fn, args, kwargs)))
            answers = [pickle.loads(connection.recv_bytes()) for connection in connections]
            failures = [f"rank {rank}: {text}" for rank, (text, _) in enumerate(answers) if text]
            assert not failures, "\n".join(failures)
        except BaseException:
            self.stop()
            raise
        return [result for _, result in answers]

    def stop(self):
        connections, self._connections = self._connections, []
        for connection in connections:
            connection.close()
        if connections:
            self._thread.join(TIMEOUT)

    def _start(self):
        address = f"{self._folder.name}/crew"
        with Listener(address, backlog=self.size) as listener:
            spawn = (
                spawn_on_nccl if self.backend == "nccl" else functools.partial(sw.spawn, backend=self.backend)
            )
            arguments = (lambda comm: _serve(comm, address), self.size)
            self._thread = threading.Thread(
                target=spawn, args=arguments, kwargs={"timeout": TIMEOUT}, daemon=True
            )
            self._thread.start()
            self._connections = sorted(
                (listener.accept() for _ in range(self.size)), key=lambda each: each.recv()
            )
        return self._connections


def _serve(comm, address):
    with Client(address) as connection:
        connection.send(comm.rank)
        while True:
            try:
                fn, args, kwargs = pickle.loads(connection.recv_bytes())
            except EOFError:
                return
            collector.freeze_imports()
            DoubleCountCheck(comm)  # It takes the place of that of any run which an earlier test left open.
            try:
                connection.send_bytes(dumps((None, fn(comm, *args, **kwargs))))
            except BaseException:
                connection.send_bytes(dumps((traceback.format_exc(), None)))
                return  # Leaving frees the ranks that wait for this one.
