"""Keeps the state of elastic's rendezvous in the store as JSON.

Torch keeps it as a pickle, and so runs code for anyone who can write to the store. Here torch unpickles
only what this process has pickled.
"""

import dataclasses
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousStateError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    RendezvousBackend,
    Token,
    _NodeDesc,
    _RendezvousState,
)


class JsonBackend(RendezvousBackend):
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
