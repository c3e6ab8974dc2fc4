"""Gives `nn.TransformerEncoder` the padded positions that it has on one device.

In eval mode it packs its rows into a nested tensor, and so returns zeros where they were padded. It cannot
under a tracer, or with a global or sharded tensor, and then computes those positions too. That goes for any
encoder that a step calls, such as a teacher, a copy or a subclass. So torch's own `forward` is wrapped, from
the first run on. A call in which Shardwise has no part passes straight through.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from shardwise._torch.autograd import all_function_modes, own_parameters


@functools.cache
def zero_padded_positions() -> None:
    stock = nn.TransformerEncoder.forward

    @functools.wraps(stock)
    def forward(
        self: Any,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if mask is not None or src_key_padding_mask is None or not _must_zero_padding(self, src):
            return stock(self, src, mask, src_key_padding_mask, is_causal)
        with BaseTorchFunctionMode():  # Any mode keeps torch from nesting.
            output = stock(self, src, mask, src_key_padding_mask, is_causal)
        return _zeroed(self, output, src_key_padding_mask != 0)

    nn.TransformerEncoder.forward = forward  # type: ignore[method-assign]


def _must_zero_padding(encoder: Any, src: Tensor) -> bool:
    """Whether one device would nest the rows, and Shardwise keeps this call from doing so."""
    first = encoder.layers[0]
    if (
        first.training
        or not getattr(encoder, "use_nested_tensor", False)
        or torch.compiler.is_dynamo_compiling()
    ):
        return False
    if (
        src.is_nested
        or src.dim() != 3
        or torch.is_autocast_enabled()
        or not torch.backends.mha.get_fastpath_enabled()
    ):
        return False
    modes = [_is_ours(each) for each in all_function_modes()]
    if not (
        all(modes) and (modes or _is_ours(src) or _is_ours(dict.get(own_parameters(first.linear1), "weight")))
    ):
        return False
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters())))


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("shardwise.")


def _zeroed(encoder: Any, output: Tensor, padded: Tensor) -> Tensor:
    if getattr(encoder, "mask_check", True):  # Torch nests only if every row is padded at its end.
        is_at_end = (padded[:, :-1] <= padded[:, 1:]).all()
        if torch.compiler.is_compiling():
            padded = padded & is_at_end
        elif not is_at_end:
            return output
    zeros = output.new_zeros(1, 1, output.shape[-1])
    return torch.where(padded[..., None], zeros if encoder.norm is None else encoder.norm(zeros), output)
