"""Matrix products, and convolution, which is built on them."""

from typing import Any

import torch

from shardwise.rules.call import Call
from shardwise.rules.local import Share
from shardwise.rules.registry import define, family
from shardwise.rules.rule import Rule, parse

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
