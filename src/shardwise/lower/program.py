"""One rank's instructions for one micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from shardwise.layout import Layout, Step
from shardwise.rules.call import Spec

Loans: TypeAlias = tuple[tuple[str, torch.dtype], ...]
"""Parameters that travel together, each in the type to compute with."""


@dataclass(frozen=True)
class Compute:
    function: Callable[..., Sequence[Tensor]]
    name: str
    is_view: bool = False
    is_heavy: bool = False


@dataclass(frozen=True)
class Move:
    """Redistributes its operand. If it starts `early`, its result is for a `Wait`."""

    steps: tuple[Step, ...]
    shape: tuple[int, ...]
    compact: bool = False  # whether a slice must let go of the tensor that it was cut from
    early: bool = False


@dataclass(frozen=True)
class Wait:
    pass


@dataclass(frozen=True)
class Acquire:
    """Takes a unit from the Store, and sends for the next."""

    loans: Loans
    following: Loans


@dataclass(frozen=True)
class Deposit:
    name: str


@dataclass(frozen=True)
class Reduce:
    """Says that this pass has no more gradient for these parameters."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Read:
    name: str


@dataclass(frozen=True)
class Scale:
    """Gives the gradient of the loss."""

    spec: Spec


@dataclass(frozen=True)
class Emit:
    name: str


@dataclass(frozen=True)
class Send:
    pass


@dataclass(frozen=True)
class Receive:
    pieces: tuple[Spec, ...]


Action: TypeAlias = Compute | Move | Wait | Acquire | Deposit | Reduce | Read | Scale | Emit | Send | Receive


class Instruction(NamedTuple):
    action: Action
    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    frees: tuple[int, ...] = ()  # the operands that it is the last to read
    unread: tuple[int, ...] = ()  # the results that nothing reads


@dataclass(frozen=True, eq=False)
class Program:
    passes: dict[int, list[list[Instruction]]]
    """For each of this rank's stages: forward, backward, and the weights' gradients if they are put off."""
    inputs: dict[str, Layout]
    """How the batch's tensors are to lie."""
    outputs: dict[str, tuple[int, Spec]]
    """The stage that makes each output."""
    trained: tuple[str, ...]
    """The parameters that get a gradient, on whichever rank."""
    carried: tuple[str, ...]
    """The buffers that a stage would read for the next micro-batch before this one had finished with them."""
