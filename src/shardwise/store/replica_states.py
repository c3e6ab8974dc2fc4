"""The optimizers of replicas that train apart. Their state differs, so a checkpoint keeps each one's."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.store.placed import local_part
from shardwise.store.share import Share

States = dict[Share, dict[str, Tensor]]


def states(optimizers: Iterable[Optimizer], shares: Iterable[Share]) -> States:
    return {
        share: {str(key): value for key, value in table.items() if isinstance(value, Tensor)}
        for optimizer, share in itertools.product(optimizers, shares)
        if (table := optimizer.state.get(share.parameter))
    }


@torch.no_grad()
def restore(optimizers: Iterable[Optimizer], parts: States) -> None:
    """Puts this rank's parts in place of the common state that the optimizers have been loaded with."""
    for optimizer, share in itertools.product(optimizers, parts):
        table = optimizer.state.get(share.parameter, {})
        for key, value in parts[share].items():
            if isinstance(table.get(key), Tensor):
                local_part(table[key]).copy_(value)


def forget(optimizers: Iterable[Optimizer], shares: Iterable[Share]) -> None:
    """For parameters that only other replicas had stepped, whose state the load has put here too."""
    for optimizer, share in itertools.product(optimizers, shares):
        optimizer.state.pop(share.parameter, None)
