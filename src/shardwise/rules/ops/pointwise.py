"""Operators that treat each element alone: pointwise functions, and the factories that fill a tensor."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.graph.trace.rng import dropout_mask, uniform
from shardwise.rules.call import Call, Spec
from shardwise.rules.local import Share
from shardwise.rules.registry import define, family, register
from shardwise.rules.rule import Rule, elementwise, line, names, parse

# --- Pointwise functions, with broadcasting. They differ only in how partials propagate. ---


def _pointwise(names: str, clauses: str = "") -> None:
    define(names, lambda call: elementwise(call, clauses))


_pointwise(
    """
    abs acos acosh angle asin atanh cos cosh digamma erfinv frac frexp.Tensor i0 lgamma log log10 log1p log2
    logit mvlgamma nan_to_num polygamma reciprocal rsqrt sgn sign signbit sin sinc sqrt tan
    isinf isnan isneginf isposinf logical_not logical_and logical_or logical_xor bitwise_not
    bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor bitwise_and.Scalar bitwise_or.Scalar
    bitwise_xor.Scalar bitwise_left_shift.Tensor bitwise_right_shift.Tensor gcd lcm
    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor
    eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar
    atan2 copysign.Tensor copysign.Scalar floor_divide fmod.Tensor fmod.Scalar remainder.Tensor
    remainder.Scalar fmax fmin heaviside hypot igamma igammac nextafter
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
    gelu hardswish mish silu softplus threshold _prelu_kernel log_sigmoid_forward
    special_entr special_erfcx special_i0e special_i1 special_i1e special_ndtri special_zeta
    """
)
# A function that is NaN outside its domain, as log is, is not here: a piece may lie outside it.
_pointwise(
    """
    asinh atan ceil erf exp exp2 expm1 floor round round.decimals sigmoid sinh tanh trunc special_log_ndtr
    relu hardsigmoid hardtanh hardshrink softshrink clamp clamp_min clamp_max
    """,
    "increasing self",
)
_pointwise("erfc", "decreasing self")
_pointwise("neg", "linear self; decreasing self")
_pointwise("deg2rad rad2deg", "linear self; increasing self")
_pointwise("alias clone detach lift_fresh lift_fresh_copy _to_copy _conj _conj_physical", "moves self")
_pointwise("copy", "moves src; ignores self")
_pointwise("fill.Tensor", "moves value; ignores self")
_pointwise("maximum", "max self other; increasing self; increasing other")
_pointwise("minimum", "min self other; increasing self; increasing other")
_pointwise("clamp_min.Tensor", "max self min; increasing self; increasing min")
_pointwise("clamp_max.Tensor", "min self max; increasing self; increasing max")
_pointwise("clamp.Tensor", "increasing self; increasing min; increasing max")
_pointwise("where.self", "moves self other")
_pointwise("masked_fill.Tensor", "moves self value")
_pointwise("addcmul", "linear self tensor1; linear self tensor2; once self")
_pointwise("addcdiv", "linear self tensor1; once self")
_pointwise("lerp.Scalar", "linear self end")
_pointwise("lerp.Tensor", "linear self end; affine weight")
_pointwise("complex", "linear real imag")
_pointwise("polar", "linear abs")
_pointwise("logaddexp logaddexp2", "increasing self; increasing other")
_pointwise("ldexp.Tensor", "linear self")
_pointwise("xlogy.Tensor special_xlog1py")  # a piece of zero hides a NaN that the whole has
_pointwise(
    """
    elu_backward gelu_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu_backward log_sigmoid_backward mish_backward sigmoid_backward silu_backward
    softplus_backward softshrink_backward tanh_backward threshold_backward native_dropout_backward
    logit_backward _prelu_kernel_backward
    """,
    "linear grad_output",
)
_pointwise("hardshrink_backward", "linear grad_out")


def _direction(slope: object) -> str | None:
    """How a function with this constant slope orders its values. Zero would turn inf into NaN."""
    if isinstance(slope, int | float) and slope and math.isfinite(slope):
        return "increasing self" if slope > 0 else "decreasing self"
    return None


@family("add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar")
def _add(call: Call) -> str:
    if isinstance(call["other"], Spec):
        return elementwise(call, "linear self other")
    slope = -call["alpha"] if "rsub" in call.name else 1
    ordered = _direction(slope) if call["other"] == 0 or _direction(call["other"]) else None
    return elementwise(call, "linear self" if call["other"] == 0 else "affine self", ordered)


@family("mul.Tensor mul.Scalar")
def _mul(call: Call) -> str:
    scalar = not isinstance(call["other"], Spec)
    return elementwise(call, "linear self", _direction(call["other"]) if scalar else "linear other")


@family("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _div(call: Call) -> str:
    if call.named.get("rounding_mode"):
        return elementwise(call)
    return elementwise(call, "linear self", _direction(call["other"]))


@family("masked_fill.Scalar")
def _masked_fill(call: Call) -> str:
    return elementwise(call, filling(call["value"]))


def filling(value: object) -> str:
    """The partials that propagate when a constant is written into `self`. Only zero may be summed."""
    return "moves self" if value == 0 else "affine self; max self; min self"


@family("elu celu leaky_relu")
def _leaky(call: Call) -> str:
    rising = all(isinstance(value, int | float) and value > 0 for value in call.arguments[1:])
    return elementwise(call, "increasing self" if rising else None)


# --- Factories. A rank can make its own shard alone. ---

define("zeros ones full empty.memory_format", "-> ...; size=shape")
define("zeros_like ones_like full_like empty_like fill.Scalar", "... -> ...; ignores self")
define("scalar_tensor", "-> ()")
define("linspace", "-> _")
define("eye eye.m", "-> _ _")


@family("arange arange.start arange.start_step")
def _arange(call: Call) -> Rule:
    return parse(call, "-> a", _own_items)


def _own_items(share: Share, *args: Any, **kwargs: Any) -> Tensor:
    # Stepping from a shifted start would round differently, and the whole vector is cheap.
    whole: Tensor = share.op(*args, **kwargs)
    return whole[share.indices("a", whole.device)] if share.splits else whole


@family("new_zeros new_ones new_full new_empty")
def _new(call: Call) -> str:
    """Only the type of `self` is read, so it may lie any way. Where it can, it lies as the result does."""
    old, new = call["self"].shape, call.results[0].shape
    term = names(len(new))
    source = [term[i] if new[i : i + 1] == (size,) else f"old{i}" for i, size in enumerate(old)]
    return line([source], [term], "ignores self", "size=shape")


def _random_rule(call: Call) -> Rule | None:
    if call["indices"]:
        return None
    return parse(call, line([[]], [names(len(call["size"]))]), _own_draws)


def _own_draws(share: Share, seed: Tensor, site: int, how: Any, size: list[int], _: list[None]) -> Any:
    """A draw is a hash of the element's global position, so each rank asks for its own positions."""
    held = [share.indices(name, seed.device) if name in share.splits else None for name in names(len(size))]
    return share.op(seed, site, how, size, held)


register(
    dropout_mask, _random_rule, samples=[(torch.tensor(7), 1, 0.4, size, []) for size in ([5, 2, 6], [9])]
)
register(uniform, _random_rule, samples=[(torch.tensor(7), 2, torch.float32, [4, 7], [])])
