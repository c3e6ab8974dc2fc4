"""Matrix products, and the operators that are built on them: fused attention and convolution."""

from typing import Any

import torch
from torch import Tensor

from shardwise.rules.call import Call, Spec
from shardwise.rules.local import Share
from shardwise.rules.registry import define, family, replicated
from shardwise.rules.rule import Rule, line, parse

# --- Matrix products ---

define("mm", "m k, k n -> m n; linear self; linear mat2")
define("bmm", "b m k, b k n -> b m n; linear self; linear mat2")
define("mv", "m k, k -> m; linear self; linear vec")
define("dot", "k, k -> (); linear self; linear tensor")
define("vdot", "k, k -> (); linear self; linear other")
define("trace", "_ _ -> (); linear self")
define("_euclidean_dist", "... m _k, ... n _k -> ... m n")
define("_cdist_backward", "... m n, ... m k, ... n k, ... m n -> ... m k; linear grad; dense")


@family("_cdist_forward")
def _cdist(call: Call) -> str:
    """Only these two norms are sums over the features."""
    return "... m k, ... n k -> ... m n" if call["p"] in (0, 1) else "... m _k, ... n _k -> ... m n"


@family("matmul")
def _matmul(call: Call) -> str | None:
    if min(spec.ndim for spec in call.operands) < 2:
        return None
    return "... m k, ... k n -> ... m n; linear self; linear other"


def _plus_bias(name: str, operands: str, result: str) -> None:
    """A product added to `self`, which is broadcast and must enter a partial sum only once."""

    def rule(call: Call) -> str:
        dims = result.split()
        bias = " ".join(dims[len(dims) - call["self"].ndim :]) or "()"
        _, left, right = call.operand_names
        return f"{bias}, {operands} -> {result}; linear self {left}; linear self {right}; once self"

    define(name, rule)


_plus_bias("addmm", "m k, k n", "m n")
_plus_bias("addmv", "m k, k", "m")
_plus_bias("addr", "m, n", "m n")
_plus_bias("baddbmm", "b m k, b k n", "b m n")
_plus_bias("addbmm", "b m k, b k n", "m n")


# --- Fused attention, on the CPU and on CUDA ---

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
    """`b` is the batch, `h` the key and value heads, and `g` the query heads that share each of those."""
    # A fused kernel numbers its dropout draws by local position, so they would depend on the split.
    if call["dropout_p"] or call.named.get("return_debug_mask") or call["query"].ndim != 4:
        return replicated(call)
    # A causal mask counts queries from 0, and CUDA kernels pad `logsumexp` along them.
    rows = "q" if "for_cpu" in call.name and not call["is_causal"] else "_"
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


# --- Convolution, pooling and resampling. Dimensions along which windows overlap stay whole. ---


def _terms(call: Call) -> tuple[str, str, str]:
    """Input, weight and output: `n` rows, `g` groups, and in each `c` input and `o` output channels."""
    image, window, output = zip(*(_spatial(call, i) for i in range(call["weight"].ndim - 2)), strict=True)
    channels = "(g c) o" if call["transposed"] else "(g o) c"
    return " ".join(["n (g c)", *image]), " ".join([channels, *window]), " ".join(["n (g o)", *output])


def _spatial(call: Call, i: int) -> tuple[str, str, str]:
    """One spatial dimension of input, weight and output. It splits only if no two windows overlap."""
    stride, padding, extra = (
        values[i % len(values)]
        for values in (call["stride"], call["padding"], call["output_padding"] or (0,))
    )
    window = call["weight"].shape[2 + i]
    if (window, stride, padding, extra) == (1, 1, 0, 0):
        return "xyz"[i], "_", "xyz"[i]
    if (window, padding, call["transposed"]) == (call["input"].shape[2 + i], 0, False):
        return "uvw"[i], "uvw"[i], "_"  # one window covers it all, and is summed over like a channel
    return "_", "_", "_"


@family("convolution")
def _convolution(call: Call) -> str:
    image, weight, output = _terms(call)
    propagation = "linear input bias; linear weight bias; once bias"
    return f"{image}, {weight}, (g o) -> {output}; {propagation}; groups=g"


@family("convolution_backward")
def _convolution_backward(call: Call) -> Rule:
    image, weight, output = _terms(call)
    propagation = "linear grad_output; linear input -> 1; linear weight -> 0"
    text = f"{output}, {image}, {weight} -> {image}, {weight}, (g o); {propagation}; groups=g"
    return parse(call, text, _gradients)


def _gradients(share: Share, grad: torch.Tensor, *args: Any) -> tuple[Any, ...]:
    image, weight, _, *rest = args
    *others, bias = share.op(grad, image, weight, [grad.shape[1]], *rest)
    # The bias's gradient does not depend on what the forward pass sums over, so one rank's counts.
    counts = bias is None or all(map(share.is_first, "cuvw"))
    return *others, bias if counts else torch.zeros_like(bias)


_SMOOTH = {1: "upsample_linear1d", 2: "upsample_bilinear2d upsample_bicubic2d", 3: "upsample_trilinear3d"}

for _rank in (1, 2, 3):
    _image = "... " + "_ " * _rank
    _one, _two = f"{_image} -> {_image}", f"{_image}, {_image} -> {_image}"
    _nearest = f"upsample_nearest{_rank}d _upsample_nearest_exact{_rank}d"
    _smooth = _SMOOTH[_rank]
    define(_nearest, f"{_one}; moves self")
    define(_smooth, f"{_one}; linear self")
    for _name in f"{_nearest} {_smooth}".split():
        define(f"{_name}_backward", f"{_one}; linear grad_output; input_size=shape")
    if _rank > 1:
        for _name in (f"avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d"):
            define(_name, f"{_one}; linear self")
            define(f"{_name}_backward", f"{_two}; linear grad_output; ignores self")
        for _name in (f"max_pool{_rank}d_with_indices", f"adaptive_max_pool{_rank}d"):
            define(_name, f"{_one}, {_image}")
            define(f"{_name}_backward", f"{_image}, {_two}; linear grad_output; ignores self; dense")

define("im2col", "... c _ _ -> ... (c _) _; moves self")
define("col2im", "... (c _) _ -> ... c _ _; linear self")
define("grid_sampler_2d", "n c _ _, n h w _ -> n c h w; linear input")
