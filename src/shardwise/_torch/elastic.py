"""The private parts of `torch.distributed.elastic`: its agent and its rendezvous state."""

import dataclasses
import json
import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from subprocess import Popen
from typing import Any, Protocol

from torch.distributed import Store
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SubprocessContext
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousStateError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousBackend,
    Token,
    _NodeDesc,
    _RendezvousExitOp,
    _RendezvousState,
)

# --- The agent ---


class RoundMonitor(Protocol):
    """Is called in this order in each round, which runs from a rendezvous to the end of its ranks."""

    restarts: int
    status: int

    def prepare(self, store: Store, node: int, nodes: int, world_size: int) -> None: ...

    def take_signals(self) -> None: ...

    def watch(self, processes: dict[int, Popen[bytes]]) -> bool:
        """Given this host's processes by global rank, sees them end. Returns whether to start again."""


class MonitoredAgent(LocalElasticAgent):
    """Elastic's agent, with the monitoring of its ranks handed to the caller.

    The stock agent terminates all ranks the moment that one exits, often before the rank at fault has
    said why. When a host joins, it gives the ranks no say in when they stop.
    """

    def __init__(self, spec: WorkerSpec, monitor: RoundMonitor) -> None:
        super().__init__(spec, DefaultLogsSpecs(os.devnull))
        self._monitor = monitor

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        group: Any = worker_group  # Its fields are declared as None, which they are until the rendezvous.
        world_size = group.workers[0].world_size
        self._monitor.prepare(group.store, group.group_rank, group.group_world_size, world_size)
        self._remaining_restarts = group.spec.max_restarts - self._monitor.restarts  # The ranks are told.
        pids: dict[int, Any] = super()._start_workers(worker_group)
        self._monitor.take_signals()  # Elastic has just installed handlers that raise.
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        while self._monitor.watch(ranks := self._processes(worker_group)):
            self._restart_workers(worker_group)
        self._remaining_restarts = 0
        if self._monitor.status:
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))

    def _processes(self, worker_group: WorkerGroup) -> dict[int, Popen[bytes]]:
        assert isinstance(self._pcontext, SubprocessContext)
        handlers = self._pcontext.subprocess_handlers
        return {worker.global_rank: handlers[worker.local_rank].proc for worker in worker_group.workers}


def withdraw(handler: RendezvousHandler, seconds: float) -> None:
    """Leaves a rendezvous that goes on. The others would else wait until this host's heartbeat is missed."""
    if isinstance(handler, DynamicRendezvousHandler):
        handler._stop_heartbeats()
        handler._op_executor.run(_RendezvousExitOp(), time.monotonic() + seconds)


# --- The rendezvous state ---


class JsonBackend(RendezvousBackend):
    """Keeps the state of elastic's rendezvous in the store as JSON.

    Torch keeps it as a pickle, and so runs code for anyone who can write to the store. Here torch unpickles
    only what this process has pickled.
    """

    def __init__(self, inner: RendezvousBackend) -> None:
        self._inner = inner

    @property
    def name(self) -> str:
        return self._inner.name

    def get_state(self) -> tuple[bytes, Token] | None:
        with _refusing_foreign_state():
            found = self._inner.get_state()
            return found and (_to_pickle(found[0]), found[1])

    def set_state(self, state: bytes, token: Token | None = None) -> tuple[bytes, Token, bool] | None:
        text = json.dumps({name: _encode(value) for name, value in vars(pickle.loads(state)).items()})
        with _refusing_foreign_state():
            found = self._inner.set_state(text.encode(), token)
            return found and (_to_pickle(found[0]), found[1], found[2])


@contextmanager
def _refusing_foreign_state() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, RecursionError, RendezvousStateError):
        raise RendezvousStateError(
            "its store holds a state that this version of Shardwise did not write, which was not loaded. "
            "Use one version of `shardwise run` on all hosts, and a port that nothing else writes to"
        ) from None


def _to_pickle(text: bytes) -> bytes:
    state, fields = _RendezvousState(), json.loads(text)
    for name in vars(state):
        setattr(state, name, _decode(fields[name]))
    return pickle.dumps(state)


def _encode(value: Any) -> Any:
    match value:
        case _NodeDesc():
            return ["node", *dataclasses.astuple(value)]
        case datetime():
            return ["time", value.isoformat()]
        case set():
            return ["set", *map(_encode, sorted(value))]
        case dict():
            return ["dict", *([_encode(key), _encode(item)] for key, item in value.items())]
    return value


def _decode(value: Any) -> Any:
    match value:
        case ["node", *fields]:
            return _NodeDesc(*fields)
        case ["time", text]:
            return datetime.fromisoformat(text)
        case ["set", *items]:
            return set(map(_decode, items))
        case ["dict", *pairs]:
            return {_decode(key): _decode(item) for key, item in pairs}
        case None | int() | float() | str():
            return value
    raise ValueError("not a part of the state")
