"""State that rests in host memory while a GPU computes (Ren et al., 2021).

Copies in either direction go through pinned buffers from torch's pool, so the host does not wait for the
GPU. The state itself is not pinned: the pool rounds sizes up to powers of two.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from shardwise.state.param import ShardedParam


def prepare_offload(model: nn.Module, shares: Iterable[ShardedParam], device: torch.device) -> None:
    move_buffers(model, device)
    for share in shares:
        if share.resting is None:  # Its gradients will be contiguous, and fused optimizers need both alike.
            share.parameter.data = share.parameter.data.contiguous()
        share.stand_in = torch.empty((), dtype=share.dtype, device=device).expand(share.shape).detach()
        share.stand_in.requires_grad_(share.dtype.is_floating_point or share.dtype.is_complex)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype, *, copy: bool = False) -> Tensor:
    """As `tensor.to(device, dtype)`."""
    if tensor.device == device:
        return tensor.to(dtype, copy=copy)
    pinned = torch.empty(tensor.shape, dtype=dtype, pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


class Departures:
    """Gradients on their way to the host."""

    def __init__(self) -> None:
        self._copies: dict[ShardedParam, tuple[Tensor, torch.cuda.Event]] = {}

    def __contains__(self, share: ShardedParam) -> bool:
        return share in self._copies

    def send(self, share: ShardedParam, gradient: Tensor) -> None:
        pinned = torch.empty(gradient.shape, dtype=gradient.dtype, pin_memory=True)
        pinned.copy_(gradient, non_blocking=True)
        self._copies[share] = pinned, torch.cuda.current_stream(gradient.device).record_event()

    def arrived(self) -> Iterator[tuple[ShardedParam, Tensor]]:
        """Waits for each in turn."""
        while self._copies:
            share = next(iter(self._copies))
            pinned, copied = self._copies.pop(share)
            copied.synchronize()
            yield share, pinned
