"""Refuses draws from Python's and NumPy's generators, which a graph would hold as constants."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardwise.graph.diagnosis import Untraceable, explain
from shardwise.graph.frozen import GENERATORS, Route, spelt

_REMEDY = "Draw with `torch.rand` and choose with `torch.where`"


@contextmanager
def refusing_global_draws() -> Iterator[None]:
    """Only this thread's, since a data loader may be drawing in another."""
    thread: int | None = threading.get_ident()

    def watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                raise _refusal(name)
            return function(*args, **kwargs)

        return draw

    functions = [
        (module, name, function)
        for module in (random, np.random)
        for name, function in vars(module).items()
        if isinstance(getattr(function, "__self__", None), GENERATORS) and not name.endswith("state")
    ]
    for module, name, function in functions:
        setattr(module, name, watched(f"{module.__name__}.{name}", function))
    try:
        yield
    finally:
        thread = None  # A module that was imported meanwhile may keep one of the stand-ins.
        for module, name, function in functions:
            setattr(module, name, function)


@contextmanager
def refusing_draws_from(generators: Mapping[Route, Any]) -> Iterator[None]:
    """For the generators that the step's own code names."""
    before = {route: pickle.dumps(generator) for route, generator in generators.items()}
    yield
    for route, generator in generators.items():
        if pickle.dumps(generator) != before[route]:
            raise explain(_refusal(spelt(route)))


def _refusal(name: str) -> Untraceable:
    return Untraceable(
        f"it draws from a generator that is not torch's, {name}, and every step would repeat that draw",
        _REMEDY,
    )
