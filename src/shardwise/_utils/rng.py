"""Saves, restores and seeds the random generators of torch, NumPy and Python.

The modules `random` and `numpy.random` stand for their own global generators.
"""

import contextlib
import hashlib
import pickle
import random
import threading
import zlib
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch

Generator: TypeAlias = (
    "torch.Generator | random.Random | np.random.RandomState | np.random.Generator | ModuleType"
)

PYTHON_AND_NUMPY: tuple[Generator, ...] = (random, np.random)
_CLASSES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

rank_thread = threading.local()
"""A rank that is a thread keeps its own CPU generator here, as `default_generator`."""


def cpu_generator() -> torch.Generator:
    """The generator that the calling rank draws from."""
    return getattr(rank_thread, "default_generator", torch.default_generator)


def host_generators() -> list[Any]:
    """The global ones from which a dataset or a `collate_fn` may draw."""
    return [cpu_generator(), *PYTHON_AND_NUMPY]


def torch_generators(device: torch.device) -> list[torch.Generator]:
    """The global generators that a model on `device` draws from: the CPU's, and then any GPU's."""
    if device.type != "cuda":
        return [cpu_generator()]
    torch.cuda.init()
    return [cpu_generator(), torch.cuda.default_generators[device.index]]


def is_generator(value: object) -> bool:
    """Subclasses do not count, since one such as `random.SystemRandom` has no state."""
    return type(value) in _CLASSES or value is random or value is np.random


def is_global(generator: object) -> bool:
    """Whether it is the object behind `torch.rand`, `random.random` or `np.random.rand`."""
    functions: Any = random.random, np.random.rand
    return generator is torch.default_generator or any(generator is each.__self__ for each in functions)


def digest(generator: Generator) -> int:
    state = get_state(generator)
    return zlib.crc32(pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state))


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def seed_from(text: str) -> int:
    """64 bits that depend only on `text`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def seed_all(generators: Iterable[Any], seed: int) -> None:
    for generator in generators:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            set_state(generator, type(generator.bit_generator)(seed).state)
        elif isinstance(generator, np.random.RandomState):
            generator.seed(seed >> 32)
        else:
            generator.seed(seed)


class RngSnapshot:
    """The states that some generators have now."""

    def __init__(self, generators: Iterable[Generator]) -> None:
        self.states = {generator: get_state(generator) for generator in generators}

    def restore(self) -> None:
        for generator, state in self.states.items():
            set_state(generator, state)

    def moved(self) -> list[Generator]:
        """The generators that have since been drawn from or seeded."""
        return [each for each, state in self.states.items() if not _is_same(get_state(each), state)]


def _is_same(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor):
        return bool(state.numpy().tobytes() == other.numpy().tobytes())
    # NumPy's states hold arrays, which `==` would compare element by element.
    return bool(state == other) if isinstance(state, tuple) else pickle.dumps(state) == pickle.dumps(other)


@contextlib.contextmanager
def fork(generators: Iterable[Generator], seed: int | None = None) -> Iterator[None]:
    """Restores the generators afterwards. With a `seed`, they start from it meanwhile."""
    before = RngSnapshot(generators)
    try:
        if seed is not None:
            seed_all(before.states, seed)
        yield
    finally:
        before.restore()
