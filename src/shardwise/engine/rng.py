"""Random streams for the model and the optimizer, separate from the script's own."""

import contextlib
import pickle
import random
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._torch.quantised import is_quantised
from shardwise._utils import rng
from shardwise.comm.communicator import Communicator, compare
from shardwise.data.workers import user_code_lock
from shardwise.engine.gather import all_gather_objects

# --- The model's streams ---


def default_seed(model: nn.Module) -> int:
    """Repeats whenever the script's own seed does, but differs between a script's models."""
    parameters = dict(model.named_parameters())
    shapes = [(name, parameter.shape) for name, parameter in parameters.items()]
    # Models of one shape, all built before the first was distributed, differ only in their values.
    matrices = [each for each in parameters.values() if each.ndim > 1 and each.numel() and not each.is_meta]
    matrices = [each for each in matrices if not is_quantised(each)]
    first_values = [matrix[(0,) * matrix.ndim].item() for matrix in matrices[:2] + matrices[-2:]]
    seed = zlib.crc32(torch.get_rng_state().numpy().tobytes() + repr((shapes, first_values)).encode())
    if any(parameter.is_meta for parameter in parameters.values()):
        # Building it for real would have drawn, so a second one like it must start elsewhere.
        torch.rand((), generator=rng.cpu_generator(), device="cpu")
    return seed


class Randomness:
    """Each call gets a stream that depends only on the seed, its kind and number, and the rank."""

    def __init__(self, seed: int, rank: int, device: torch.device, *, is_seeded: bool = False) -> None:
        self.seed, self._rank, self._device, self._is_seeded = seed, rank, device, is_seeded
        self.calls: Counter[str] = Counter()

    def key(self, kind: str) -> int:
        """Counts a call, as `stream` does. Returns 63 bits that are the same on every rank."""
        return rng.seed_from(self._count(kind)) >> 1

    def stream(self, kind: str, *, alike: bool = False) -> contextlib.AbstractContextManager[None]:
        """Counts a call, during which torch draws from its stream. With `alike`, all ranks share it."""
        key = self.key(kind) if alike else rng.seed_from(f"{self._count(kind)} {self._rank}")
        return rng.fork(rng.torch_generators(self._device), key)

    def shared_stream(self, kind: str) -> contextlib.AbstractContextManager[None]:
        """For a global batch, which draws as one device does unless the script has given a seed."""
        stream = self.stream(kind, alike=True)
        return stream if self._is_seeded else contextlib.nullcontext()

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "calls": dict(self.calls)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.calls = state["seed"], Counter(state["calls"])

    def _count(self, kind: str) -> str:
        self.calls[kind] += 1
        return f"{self.seed} {kind} {self.calls[kind]}"


class GlobalGenerator(NamedTuple):
    """A global generator, as an object for a checkpoint."""

    generator: rng.Generator

    def state_dict(self) -> Any:
        state = rng.get_state(self.generator)
        if self.generator is not random:
            return state
        version, words, spare = state
        return [version, np.array(words, np.uint32), spare]

    def load_state_dict(self, state: Any) -> None:
        if self.generator is random:
            version, words, spare = state
            state = version, tuple(words.tolist()), spare
        rng.set_state(self.generator, state)


def script_generators(device: torch.device) -> dict[str, GlobalGenerator]:
    """The generators that the script draws from outside `backward`, by their names in a checkpoint."""
    cpu, *gpu = rng.torch_generators(device)
    generators = zip(("torch", "python", "numpy", "cuda"), (cpu, *rng.PYTHON_AND_NUMPY, *gpu), strict=False)
    return {name: GlobalGenerator(generator) for name, generator in generators}


# --- The optimizer's stream ---


def agree_on_generators(comm: Communicator, device: torch.device, label: str) -> Callable[[], None]:
    """Gives every rank the first one's global generators, so that the script draws the same on all.

    Returns a function that gives a rank its own back, if those were others.
    """
    if comm.world_size == 1:
        return lambda: None
    generators = script_generators(device)
    with user_code_lock:  # A loader's threads borrow them.
        states = {name: generator.state_dict() for name, generator in generators.items()}
        raw = {name: each.numpy() if isinstance(each, Tensor) else each for name, each in states.items()}

    def load(given: dict[str, Any]) -> None:
        with user_code_lock:
            for name, state in given.items():
                generators[name].load_state_dict(state)

    own = {name: zlib.crc32(pickle.dumps(each)) for name, each in raw.items()}
    digests = compare(comm, own, label)
    others = [name for name in states if own[name] != digests[0][name]]
    if unequal := {name: states[name] for name in states if len({each[name] for each in digests}) > 1}:
        first = all_gather_objects(comm, None if comm.rank else unequal, "generators", label, device)[0]
        load({name: first[name] for name in others})
    return lambda: load({name: states[name] for name in others})


class SyncedRng:
    """Gives every rank the first rank's generator states, until `end`.

    The noise that an optimizer draws must be the same on ranks whose generators differ.
    """

    def __init__(self, dp_group: Communicator, device: torch.device) -> None:
        generators = rng.torch_generators(device)
        states = [generator.get_state() for generator in generators]
        digests = dp_group.exchange([zlib.crc32(state.numpy().data) for state in states], "optimizer.step()")
        self._stash: list[tuple[torch.Generator, Tensor]] = []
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
            self._stash[place] = generator, generator.get_state()
            generator.set_state(state)
