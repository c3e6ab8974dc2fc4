"""Gives `nn.TransformerEncoder` the padded positions that it has on one device.

In eval mode its `forward` packs the rows into a nested tensor, and so has zeros where they were padded. It
does not under a tracer, or with a sharded parameter, and then computes those positions too. So they are
zeroed as they leave the last layer, if that `forward` has called it. A subclass may call it, or not.
"""

import functools
import sys
import traceback
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.compiling import outside_the_graph
from shardwise._utils.wrap_forward import Forward, Override


def override_encoders(model: nn.Module) -> list[Override]:
    encoders = (each for each in model.modules() if isinstance(each, nn.TransformerEncoder))
    return [Override(each, _as_if_nested) for each in encoders if getattr(each, "use_nested_tensor", False)]


def _as_if_nested(encoder: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    is_compiled = torch.compiler.is_dynamo_compiling()
    if encoder.layers[0].training or (is_compiled and getattr(encoder, "mask_check", True)):
        return forward(*args, **kwargs)  # One device does not nest either.
    if is_compiled:
        return outside_the_graph(_as_if_nested, encoder, functools.partial(forward, *args, **kwargs))
    with encoder.layers[-1].register_forward_hook(functools.partial(_zero_padding, encoder)):
        return forward(*args, **kwargs)


def _zero_padding(encoder: Any, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    stock = (frame.f_locals for frame in frames if frame.f_code is nn.TransformerEncoder.forward.__code__)
    given = next((each for each in stock if each["self"] is encoder), None)
    if given is None or output.is_nested or not _would_nest(encoder, given):
        return output
    padded = given["src_key_padding_mask"] != 0
    if getattr(encoder, "mask_check", True):  # Torch nests only if every row is padded at its end.
        is_at_end = (padded[:, :-1] <= padded[:, 1:]).all()
        if torch.compiler.is_compiling():
            padded = padded & is_at_end
        elif not is_at_end:
            return output
    return output.masked_fill(padded[..., None], 0)


def _would_nest(encoder: Any, given: dict[str, Any]) -> bool:
    src, first = given["src"], encoder.layers[0]
    if given["mask"] is not None or given["src_key_padding_mask"] is None:
        return False
    if src.dim() != 3 or torch.is_autocast_enabled():
        return False
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters()))
    return torch.backends.mha.get_fastpath_enabled() and encoder.use_nested_tensor and not is_trained
