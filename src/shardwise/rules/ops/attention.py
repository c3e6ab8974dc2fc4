"""Fused attention, on the CPU and on CUDA.

`b` is the batch, `h` the key and value heads, and `g` the query heads that share each of those.
"""

from typing import Any

from torch import Tensor

from shardwise.rules.call import Call, Spec
from shardwise.rules.local import Share
from shardwise.rules.notation import parse
from shardwise.rules.ops.terms import line
from shardwise.rules.registry import family, replicated
from shardwise.rules.rule import Rule

_QUERY_LIKE = ("query", "grad_out", "grad_out_", "out", "logsumexp")


@family(
    """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    """
)
def _attention(call: Call) -> Rule:
    # A fused kernel numbers its dropout draws by local position, so they would depend on the split.
    if call["dropout_p"] or call.named.get("return_debug_mask") or call["query"].ndim != 4:
        return replicated(call)
    # A causal mask counts queries from 0, and CUDA kernels pad `logsumexp` along them.
    rows = "q" if "for_cpu" in str(call.op) and not call["is_causal"] else "_"
    queries = ["b", "(h g)", rows, "_"]

    def term(name: str, spec: Spec) -> list[str]:
        if name in ("attn_mask", "attn_bias"):  # broadcast from the right
            return queries[4 - spec.ndim :]
        if name in ("key", "value"):
            return ["b", "h", "_", "_"]
        return queries[: spec.ndim] if name in _QUERY_LIKE else ["*"]

    # Each gradient lies as its operand does. What else the kernels return is bookkeeping.
    backward = "out" in call.named
    returned = dict(enumerate(("query", "key", "value", "attn_bias") if backward else ("out", "logsumexp")))
    operands = map(term, call.operand_names, call.operands)
    results = map(term, (returned.get(position, "") for position in call.result_positions), call.results)
    propagation = f"linear {call.operand_names[0]}" if backward else "linear value -> 0"
    return parse(call, line(operands, results, propagation), _attend)


def _attend(share: Share, *args: Any, **kwargs: Any) -> Any:
    """The kernels follow every stride but the last, so a piece is copied only if that one is not 1."""

    def packed(value: Any) -> Any:
        return value.contiguous() if isinstance(value, Tensor) and value.stride()[-1:] != (1,) else value

    return share.op(*map(packed, args), **{name: packed(value) for name, value in kwargs.items()})
