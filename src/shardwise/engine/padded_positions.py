"""Gives `nn.TransformerEncoder` the padded positions that it has on one device.

In eval mode it packs its rows into a nested tensor, and so returns zeros where they were padded. It does not
under a tracer, or with a sharded parameter, and then computes those positions too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise._utils.wrap_forward import Forward, Override


def override_encoders(model: nn.Module) -> list[Override]:
    encoders = (each for each in model.modules() if type(each).forward is nn.TransformerEncoder.forward)
    return [Override(each, _as_if_nested) for each in encoders if getattr(each, "use_nested_tensor", False)]


def _as_if_nested(
    encoder: Any,
    forward: Forward,
    /,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    output = forward(src, mask, src_key_padding_mask, is_causal)
    if mask is not None or src_key_padding_mask is None or not _would_nest(encoder, src):
        return output
    padded = src_key_padding_mask != 0
    if getattr(encoder, "mask_check", True):  # Torch nests only if every row is padded at its end.
        is_at_end = (padded[:, :-1] <= padded[:, 1:]).all()
        if torch.compiler.is_compiling():
            padded = padded & is_at_end
        elif not is_at_end:
            return output
    zeros = output.new_zeros(1, 1, output.shape[-1])
    return torch.where(padded[..., None], zeros if encoder.norm is None else encoder.norm(zeros), output)


def _would_nest(encoder: Any, src: Tensor) -> bool:
    first = encoder.layers[0]
    if first.training or src.is_nested or src.dim() != 3 or torch.is_autocast_enabled():
        return False
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters()))
    return torch.backends.mha.get_fastpath_enabled() and encoder.use_nested_tensor and not is_trained
