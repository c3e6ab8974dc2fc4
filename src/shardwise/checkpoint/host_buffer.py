"""The host memory that holds a background save's tensors while training goes on."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

_Key = TypeVar("_Key")

_ALIGNMENT = 64


class HostBuffer:
    """It is reused from save to save, to spare page faults.

    Torch rounds each pinned allocation up to a power of two, which could double a single buffer. So this one
    consists of blocks that have such sizes already.
    """

    def __init__(self) -> None:
        self.blocks: list[Tensor] = []

    def copy(self, tensors: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]:
        """Copies, which last until the next call. Each goes into the first block with room, largest first."""
        sizes = {key: -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for key, tensor in tensors.items()}
        pinned = any(tensor.is_cuda for tensor in tensors.values())
        left, used, copies = sum(sizes.values()), [0] * len(self.blocks), {}
        for key in sorted(sizes, key=lambda key: -sizes[key]):
            tensor, size = tensors[key], max(sizes[key], _ALIGNMENT)
            at = next(
                (at for at, block in enumerate(self.blocks) if used[at] + size <= len(block)), len(used)
            )
            if at == len(used):
                exponent = max((size - 1).bit_length(), left.bit_length() - 1)
                self.blocks.append(
                    torch.empty(1 << exponent, dtype=torch.uint8, device="cpu", pin_memory=pinned)
                )
                used.append(0)
            place = self.blocks[at][used[at] : used[at] + tensor.nbytes]
            copies[key] = place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            used[at] += size
            left -= sizes[key]
        self.blocks = [block for block, size in zip(self.blocks, used, strict=True) if size]
        return copies
