"""The noise that an optimizer draws, which must be the same on ranks whose generators differ."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.communicator import Communicator
from shardwise.run.randomness import Generator, script_generators


class CommonNoise:
    """Lends the first rank's generators to the others, until `end`."""

    def __init__(self, team: Communicator, device: torch.device) -> None:
        generators = [each for name, each in script_generators(device).items() if name in ("torch", "cuda")]
        states = [generator.state_dict() for generator in generators]
        digests = team.exchange([zlib.crc32(state.numpy()) for state in states], "optimizer.step()")
        self._set_aside: list[tuple[Generator, Tensor]] = []
        for generator, state, everyones in zip(generators, states, zip(*digests, strict=True), strict=True):
            if len(set(everyones)) > 1:
                team.broadcast(state := state.to(device))
                if everyones[team.rank] != everyones[0]:
                    self._set_aside.append((generator, state.cpu()))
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
        self._set_aside = []

    def _swap(self) -> None:
        for place, (generator, state) in enumerate(self._set_aside):
            self._set_aside[place] = generator, generator.state_dict()
            generator.load_state_dict(state)
