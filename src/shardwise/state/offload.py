"""Keeps the sharded state in host memory while a GPU computes (Ren et al., 2021).

Copies in either direction go through pinned buffers from torch's pool, so the host does not wait for the
GPU. The state itself is not pinned: the pool rounds sizes up to powers of two.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from shardwise.state.param import ShardedParam


def prepare_offload(model: nn.Module, params: Iterable[ShardedParam], device: torch.device) -> None:
    move_buffers(model, device)
    for param in params:
        if param.sharding is None:  # Its gradients will be contiguous, and fused optimizers need both alike.
            param.parameter.data = param.parameter.data.contiguous()
        param.grad_leaf = torch.empty((), dtype=param.dtype, device=device).expand(param.shape).detach()
        param.grad_leaf.requires_grad_(param.dtype.is_floating_point or param.dtype.is_complex)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype, *, copy: bool = False) -> Tensor:
    """As `tensor.to(device, dtype)`."""
    if tensor.device == device:
        return tensor.to(dtype, copy=copy) if copy or tensor.dtype != dtype else tensor
    pinned = torch.empty(tensor.shape, dtype=dtype, pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def start_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns what waits for the copy, and for no work that the GPU is given meanwhile."""
    if not tensor.is_cuda:
        return tensor.cpu
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return pinned

    return wait
