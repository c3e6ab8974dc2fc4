"""Gives each sample random numbers of its own, whichever rank and thread reads it.

The generators of torch, NumPy and `random` belong to the whole process. On the script's thread they can be
seeded for each sample, and then restored. A background thread cannot do that while the script draws
from them too. There, torch's random functions are handed a private generator, which gives the same numbers.
"""

import os
import random
import re
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from shardwise._utils import rng

_FUNCTIONS = (
    "bernoulli multinomial normal poisson rand rand_like randint randint_like randn randn_like randperm"
)
_METHODS = (
    "bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_ uniform_"
)
_TAKE_A_GENERATOR = {getattr(torch, name) for name in _FUNCTIONS.split()} | {
    getattr(torch.Tensor, name) for name in _METHODS.split()
}
# These draw too, but from the global generator: dropout, torch.nn.init, and those behind torch.distributions.
_UNSEEDED = re.compile(r"dropout|rrelu|gumbel_softmax|standard_gamma|dirichlet|binomial|(uniform|normal)_$")

_global_rng_lock = threading.RLock()  # Ranks may be threads of one process.


class UnseededDraw(BaseException):
    """Stops a thread before it draws from the script's generator. `except Exception` does not catch it."""


class GlobalStates:
    """NumPy's and Python's global generators as they are now, and the seed of torch's."""

    def __init__(self) -> None:
        with _global_rng_lock:
            self._others = rng.RngSnapshot(rng.PYTHON_AND_NUMPY)
            self._torch_seed = rng.cpu_generator().initial_seed()

    def have_moved(self) -> bool:
        with _global_rng_lock:
            return bool(self._others.moved()) or self.was_torch_seeded()

    def was_torch_seeded(self) -> bool:
        with _global_rng_lock:
            return rng.cpu_generator().initial_seed() != self._torch_seed

    def restore(self) -> None:
        """Not torch's, from which the script draws all the time."""
        with _global_rng_lock:
            self._others.restore()


class Seeding(TorchFunctionMode):
    """A context for a background thread, in which `call` seeds torch's random functions."""

    def __init__(self, key: object) -> None:
        super().__init__()
        self.drew = False
        """Whether any call has drawn a random number."""
        self._key, self._process = key, os.getpid()
        self._generator = torch.Generator()

    def call(self, sample: object, function: Callable[..., Any], *args: Any) -> Any:
        self._generator.manual_seed(self._seed(sample))
        return function(*args)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A DataLoader's forked workers inherit the mode, and must keep the seeds that it gives them.
        is_seeded = func in _TAKE_A_GENERATOR
        if (
            (is_seeded or _is_unseeded(func, args, kwargs))
            and _uses_cpu_generator(args, kwargs)
            and os.getpid() == self._process
        ):
            if is_seeded:
                self.drew = True
                return self._draw(func, args, kwargs)
            self._before_unseeded_draw()
        return func(*args, **kwargs)

    def _before_unseeded_draw(self) -> None:
        raise UnseededDraw

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs | {"generator": self._generator})

    def _seed(self, sample: object) -> int:
        return rng.seed_from(f"{self._key} {sample}")


class GlobalSeeding(Seeding):
    """A context for the script's thread, in which `call` seeds all the global generators."""

    def __init__(self, key: object) -> None:
        super().__init__(key)
        self.needed = False
        """Whether any call used them in a way that would not work on a background thread."""
        self._generator = rng.cpu_generator()

    def __enter__(self) -> Self:
        _global_rng_lock.acquire()
        self._saved = rng.RngSnapshot([self._generator, *rng.PYTHON_AND_NUMPY])
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._saved.restore()
        _global_rng_lock.release()

    def call(self, sample: object, function: Callable[..., Any], *args: Any) -> Any:
        seed = self._seed(sample)
        self._generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed >> 32)  # torch takes the low half, and has the same algorithm.
        if self.needed:
            return function(*args)
        others = rng.RngSnapshot(rng.PYTHON_AND_NUMPY)
        self._expected = rng.RngSnapshot([self._generator])
        try:
            return function(*args)
        finally:
            if others.moved() or self._expected.moved():
                self.needed = self.drew = True

    def _before_unseeded_draw(self) -> None:
        self.needed = self.drew = True

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.needed = self.needed or bool(self._expected.moved())  # As after `torch.manual_seed`.
        result = func(*args, **kwargs)
        self._expected = rng.RngSnapshot([self._generator])
        return result


def _is_unseeded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not _UNSEEDED.search(getattr(func, "__name__", "")):
        return False
    is_off = kwargs.get("training", kwargs.get("train")) is False or any(each is False for each in args[2:3])
    return not is_off and kwargs.get("p") != 0


def _uses_cpu_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device") or next(
        (arg.device for arg in args if isinstance(arg, torch.Tensor)), "cpu"
    )
    return kwargs.get("generator") is None and torch.device(device).type == "cpu"
