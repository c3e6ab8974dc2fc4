"""CPU stand-ins for the attention operators that need a GPU.

Shapes and types come from torch's meta kernels, and values from the definition of attention. That
checks a rule against what the operator means, but says nothing of the CUDA kernel itself.
"""

import functools
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.operators import Operator, named_arguments
from shardwise._torch.opinfo import cpu_kernels
from shardwise.rules.call import mapped

NEEDS_GPU = frozenset(
    getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention{direction}").default
    for kind in ("flash", "efficient", "cudnn")
    for direction in ("", "_backward")
)


def standing_in() -> AbstractContextManager[None]:
    """A context in which the operators of `NEEDS_GPU` run on the CPU."""
    return cpu_kernels({op: functools.partial(_attend, op) for op in NEEDS_GPU})


def _attend(op: Operator, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    named = named_arguments(op, args, kwargs)
    described = op(*mapped(lambda x: x.to("meta") if isinstance(x, Tensor) else x, args), **kwargs)
    output = mapped(lambda x: torch.zeros(x.shape, dtype=x.dtype) if isinstance(x, Tensor) else x, described)
    values = _backward(args[0], named) if "out" in named else _forward(named)
    for tensor, value in zip(output, values, strict=False):
        if tensor is not None and tensor.numel():
            value = value.unsqueeze(-1) if value.ndim < tensor.ndim else value
            tensor[tuple(map(slice, value.shape))] = value  # `logsumexp` may be padded
    return tuple(output)


def _scores(named: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor, float]:
    """The scores, the keys and values as each query head sees them, and the scale."""
    query = named["query"]
    key, value = (
        named[n].repeat_interleave(query.shape[1] // named[n].shape[1], 1) for n in ("key", "value")
    )
    scale = named.get("scale") or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale
    if named.get("attn_bias") is not None:
        scores = scores + named["attn_bias"]
    if named.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores, key, value, scale


def _forward(named: Mapping[str, Any]) -> list[Tensor]:
    scores, _, value, _ = _scores(named)
    return [scores.softmax(-1) @ value, scores.logsumexp(-1)]


def _backward(grad: Tensor, named: Mapping[str, Any]) -> list[Tensor]:
    scores, key, value, scale = _scores(named)
    logsumexp = named["logsumexp"].flatten(2)[..., : scores.shape[2], None]
    weights = (scores - logsumexp).clamp(max=0).exp()  # a made-up `logsumexp` must not overflow it
    slopes = weights * (grad @ value.mT - (grad * named["out"]).sum(-1, keepdim=True))
    shared = [slopes.mT @ named["query"] * scale, weights.mT @ grad]
    grads = [slopes @ key * scale, *(g.unflatten(1, (named["key"].shape[1], -1)).sum(2) for g in shared)]
    bias = named.get("attn_bias")
    return grads if bias is None else [*grads, slopes.sum_to_size(bias.shape)]
