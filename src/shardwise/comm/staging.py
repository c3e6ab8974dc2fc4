"""Stages any tensor as a flat, contiguous one, which is all that transports move."""

import contextlib

import torch
from torch import Tensor, strided

from shardwise.errors import UsageError

NOTHING = torch.empty(0)


def are_flat(output: Tensor, input: Tensor) -> bool:
    """Whether a host transport can take the two, which have one dtype, as they are."""
    for tensor in (input,) if output is input else (input, output):
        if (
            not (
                type(tensor) is Tensor
                and tensor.is_cpu
                and tensor.layout is strided
                and tensor.stride() == (1,)
            )
            or tensor.requires_grad
        ):
            return False
    return not input.dtype.is_complex


def check_plain(tensor: Tensor) -> Tensor:
    plain = tensor.detach()
    if type(plain) is not Tensor or plain.layout is not strided or plain.is_meta:
        raise UsageError(
            f"Collectives take plain dense tensors, not a {type(plain).__name__} with layout "
            f"{plain.layout} on {plain.device}. Convert it first, with to_local(), run.local() or "
            "to_dense(). A global batch has every rank's rows already: for code that gathers or sums them "
            "by itself, pass sw.distribute batch='local'."
        )
    return plain


class Staged:
    """`flat` holds a tensor's elements in order: a view where possible, else a copy."""

    def __init__(self, tensor: Tensor, *, read: bool, on_host: bool) -> None:
        plain = check_plain(tensor)
        self._original: Tensor | None = None
        moves = on_host and not plain.is_cpu
        if plain.is_contiguous() and not (moves or plain.is_conj() or plain.is_neg()):
            self.flat = plain.as_strided((plain.numel(),), (1,))
            return
        self._original = plain
        self._stream = torch.cuda.current_stream(plain.device) if moves and plain.is_cuda else None
        # torch keeps pinned blocks in a pool of its own, so this allocates only the first time.
        device = "cpu" if on_host else plain.device
        self.flat = torch.empty(plain.numel(), dtype=plain.dtype, device=device, pin_memory=moves)
        if read:
            self.read()

    def read(self) -> None:
        if self._original is not None:
            self.flat.view(self._original.shape).copy_(self._original)

    def write_back(self) -> None:
        if self._original is None:
            return
        # A worker thread has another stream than the caller, whose kernels may still be using the tensor.
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self._original.copy_(self.flat.view(self._original.shape))


def copy_if_overlapping(output: Tensor, input: Tensor, own_offset: int | None) -> Tensor:
    """`input`, copied if it overlaps `output` in any way but as a rank's own piece and its whole."""
    gap = input.data_ptr() - output.data_ptr()
    overlaps = -input.nbytes < gap < output.nbytes
    return input.clone() if overlaps and gap != own_offset else input


def to_tensor(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.view(-1).view(torch.uint8)
