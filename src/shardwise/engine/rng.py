"""Random streams for the model and the optimizer, separate from the script's own."""

import contextlib
import hashlib
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._torch.threads import cpu_generator
from shardwise.comm.communicator import Communicator

# --- The model's streams ---


def default_seed(model: nn.Module) -> int:
    """Repeats whenever the script's own seed does, but differs between a script's models."""
    parameters = dict(model.named_parameters())
    forms = [(name, parameter.shape) for name, parameter in parameters.items()]
    # Like models that were all built before the first was distributed differ only in their values.
    matrices = [each for each in parameters.values() if each.ndim > 1 and each.numel() and not each.is_meta]
    glimpses = [matrix[(0,) * matrix.ndim].item() for matrix in matrices[:2] + matrices[-2:]]
    seed = zlib.crc32(torch.get_rng_state().numpy().tobytes() + repr((forms, glimpses)).encode())
    if any(parameter.is_meta for parameter in parameters.values()):
        # Building it for real would have drawn, so a second one like it must start elsewhere.
        torch.rand((), generator=cpu_generator(), device="cpu")
    return seed


class Randomness:
    """Each call gets a stream that depends only on the seed, its kind and number, and the rank."""

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self.seed, self._rank, self._device = seed, rank, device
        self.calls: Counter[str] = Counter()

    def key(self, kind: str) -> int:
        """Counts a call, as `stream` does. Returns 63 bits that are the same on every rank."""
        return _hash(self._count(kind)) >> 1

    @contextlib.contextmanager
    def stream(self, kind: str, *, alike: bool = False) -> Iterator[None]:
        key = self.key(kind) if alike else _hash(f"{self._count(kind)} {self._rank}")
        generators = [cpu_generator()]
        if self._device.type == "cuda":
            generators.append(torch.cuda.default_generators[self._device.index])
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(key)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "calls": dict(self.calls)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.calls = state["seed"], Counter(state["calls"])

    def _count(self, kind: str) -> str:
        self.calls[kind] += 1
        return f"{self.seed} {kind} {self.calls[kind]}"


class GlobalGenerator(NamedTuple):
    """A global generator, as an object to save."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def script_generators(device: torch.device) -> dict[str, GlobalGenerator]:
    """Those that the script draws from outside `backward`."""
    generators = {
        "torch": GlobalGenerator(cpu_generator().get_state, cpu_generator().set_state),
        "python": GlobalGenerator(_python_state, _set_python_state),
        "numpy": GlobalGenerator(lambda: np.random.get_state(legacy=False), np.random.set_state),
    }
    if device.type == "cuda":
        own = torch.cuda.default_generators[device.index]
        generators["cuda"] = GlobalGenerator(own.get_state, own.set_state)
    return generators


def _python_state() -> list[Any]:
    version, words, spare = random.getstate()
    return [version, np.array(words, np.uint32), spare]


def _set_python_state(state: list[Any]) -> None:
    version, words, spare = state
    random.setstate((version, tuple(words.tolist()), spare))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


# --- The optimizer's stream ---


class SyncedRng:
    """Gives every rank the first rank's generator states, until `end`.

    The noise that an optimizer draws must be the same on ranks whose generators differ.
    """

    def __init__(self, dp_group: Communicator, device: torch.device) -> None:
        generators = [each for name, each in script_generators(device).items() if name in ("torch", "cuda")]
        states = [generator.state_dict() for generator in generators]
        digests = dp_group.exchange([zlib.crc32(state.numpy()) for state in states], "optimizer.step()")
        self._stash: list[tuple[GlobalGenerator, Tensor]] = []
        for generator, state, everyones in zip(generators, states, zip(*digests, strict=True), strict=True):
            if len(set(everyones)) > 1:
                dp_group.broadcast(state := state.to(device))
                if everyones[dp_group.rank] != everyones[0]:
                    self._stash.append((generator, state.cpu()))
        self._swap()

    def outside(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure is the script's code, and draws from the script's generators."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._swap()
            try:
                return closure(*args, **kwargs)
            finally:
                self._swap()

        return call

    def end(self) -> None:
        self._swap()
        self._stash = []

    def _swap(self) -> None:
        for place, (generator, state) in enumerate(self._stash):
            self._stash[place] = generator, generator.state_dict()
            generator.load_state_dict(state)
