"""Optimizer state that was made whole, by `torch.zeros(p.shape)` or by an operator on whole tensors."""

import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._torch.autograd import is_sole_user
from shardwise.store.placed import Placed


@torch.no_grad()
def shard(optimizer: Optimizer) -> None:
    """Keeps only this rank's part of it. A tensor that the optimizer also reaches in another way stays."""
    for parameter, state in optimizer.state.items():
        if not (isinstance(parameter, Placed) and parameter.ndim and isinstance(state, dict)):
            continue
        for key in [key for key, value in state.items() if _is_whole(value, parameter)]:
            whole = weakref.ref(state[key])
            state[key] = laid_like(parameter, state[key])
            if (kept := whole()) is not None:
                state[key] = kept


def laid_like(parameter: Placed, whole: Tensor) -> Placed:
    return parameter.alike(parameter.part_of(whole).clone(memory_format=torch.contiguous_format))


def _is_whole(value: object, parameter: Tensor) -> bool:
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return is_dense and value.shape == parameter.shape and is_sole_user(value)  # type: ignore[attr-defined, arg-type]
