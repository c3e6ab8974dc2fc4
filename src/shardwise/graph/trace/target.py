"""Traces for a target device, which this machine may lack.

The CPU then stands in for it. Torch picks an attention kernel while tracing, by the tensors' device. So we
pick as a recent NVIDIA GPU would, and a plan prices fused attention and not T×T matrices.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from shardwise._torch.tracing import attention_operators, overriding
from shardwise.errors import ShardwiseWarning, UsageError

# --- The target device, and its stand-in on a machine that lacks it ---

_CPU = torch.device("cpu")


def target_of(model: nn.Module, device: torch.device | str | None) -> torch.device:
    if device is None:
        placed = (each.device for each in (*model.parameters(), *model.buffers()) if not each.is_meta)
        return next(placed, _CPU)
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise UsageError(f'Capture needs the device that will run the step, "cpu" or "cuda", not {device!r}.')
    return torch.device(device)


def is_absent(target: torch.device) -> bool:
    return target.type == "cuda" and not torch.cuda.is_available()


def traced_on(target: torch.device) -> torch.device:
    """Without CUDA, backward on fake CUDA tensors aborts the process, so fake CPU tensors stand in."""
    return _CPU if is_absent(target) else target


def redirecting_cuda(target: torch.device) -> AbstractContextManager[Any]:
    return _CudaAsCpu() if is_absent(target) else nullcontext()


class _CudaAsCpu(TorchFunctionMode):
    """Keeps code that names the GPU, such as `x.cuda()`, on the stand-in."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to:
            args = [_cuda_to_cpu(each) for each in args]
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": _cuda_to_cpu(kwargs["device"])}
        return func(*args, **(kwargs or {}))


def _cuda_to_cpu(value: Any) -> Any:
    return _CPU if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


# --- What composite operators become, where torch's own choice would not do ---

_FLASH, _EFFICIENT, _MATRICES = attention_operators()
_HALF = (torch.float16, torch.bfloat16)


@contextmanager
def composites_for(target: torch.device) -> Iterator[None]:
    attention = torch.ops.aten.scaled_dot_product_attention.default
    with (
        overriding(torch.ops.aten.lstm.input, _unrolled),
        overriding(attention, _attend) if target.type == "cuda" else nullcontext(),
    ):
        yield


def _unrolled(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """oneDNN's LSTM is not pure: it returns what backward needs only while autograd is recording."""
    enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        return original(*args, **kwargs)
    finally:
        torch.backends.mkldnn.enabled = enabled


def _attend(
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if query.is_cuda and not dropout_p:
        return original(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)

    if dropout_p:
        warnings.warn(
            "Attention with dropout is captured as whole matrices, because a fused kernel draws a mask "
            "that would depend on the mesh. Set the attention dropout to 0 to keep the fused kernel.",
            ShardwiseWarning,
            stacklevel=1,
        )
    elif _fusable(query, key, value, enable_gqa):
        if attn_mask is None and _flash_applies(query, key, value, is_causal):
            return _flash(query, key, value, is_causal, scale)
        if all(tensor.shape[-1] * tensor.element_size() % 16 == 0 for tensor in (query, value)):
            return _efficient(query, key, value, attn_mask, is_causal, scale)
    outputs = _MATRICES(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return outputs[0]  # type: ignore[no-any-return]


def _fusable(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    return (
        query.dtype in (*_HALF, torch.float32)
        and query.dim() == key.dim() == value.dim() == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
        and key.shape[1] == value.shape[1]
        and (grouped or query.shape[1] == key.shape[1])
    )


def _flash_applies(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    # Flash aligns an oblong causal mask to the other corner.
    square = not causal or query.shape[2] == key.shape[2]
    return query.dtype in _HALF and query.shape[-1] == value.shape[-1] <= 256 and square


def _flash(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None) -> Tensor:
    width = query.shape[-1]
    scale = width**-0.5 if scale is None else scale
    if extra := -width % 8:
        query, key, value = (pad(tensor, (0, extra)) for tensor in (query, key, value))
    output: Tensor = _FLASH(query, key, value, 0.0, causal, scale=scale)[0]
    return output[..., :width] if extra else output


def _efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = (tensor.repeat_interleave(copies, dim=1) for tensor in (key, value))
    if bias is not None:
        bias = bias.expand(*query.shape[:3], key.shape[2])
    tensors = (query, key, value, bias)
    for_backward = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return _EFFICIENT(*tensors, for_backward, 0.0, causal, scale=scale)[0]  # type: ignore[no-any-return]
