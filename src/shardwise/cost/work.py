"""The work in one operator call: its flops, its memory traffic and the family of its kernel."""

import functools
import math
from collections.abc import Sequence

import torch
from torch.utils.flop_counter import flop_registry

from shardwise._torch.operators import Operator, name_set
from shardwise.cost.cluster import Work
from shardwise.fused_loss.kernel import chunk_rows
from shardwise.rules.call import Call, Spec, mapped

# --- Flops ---

# The CPU's attention kernel skips masked keys only in whole blocks of this many. FlashAttention's blocks are
# smaller, but with each one's start and end, its rate falls off for short rows in just the same way.
_KEY_BLOCK = 512


_OTHER_PRODUCTS = ("matmul", "mv", "addmv", "dot", "vdot", "addbmm")
_EXPERTS = ("experts", "experts_backward")


@functools.cache
def has_flops(op: Operator) -> bool:
    """Whether `flops_of` has a formula for it."""
    name = op.overloadpacket.__name__
    return (
        op.overloadpacket in flop_registry
        or name in _OTHER_PRODUCTS
        or "grouped_mm" in name
        or name in (*_EXPERTS, "head_loss")
        or is_attention(name)
    )


def flops_of(name: str, call: Call) -> int:
    """The flops of products, convolutions and attention. Other operators are priced by their traffic.

    `name` is the operator's, without its namespace and overload.
    """
    match name:
        case "matmul" | "mv" | "addmv" | "dot" | "vdot":
            return 2 * _numel(call.results[0]) * int(call.operands[-2].shape[-1])
        case "addbmm":
            return 2 * _numel(call["batch1"]) * int(call["batch2"].shape[-1])
        case "_grouped_mm" | "grouped_mm_fallback":
            return _grouped_mm_flops(*call.operands[:2])
        case "grouped_mm_fallback_backward":
            return 2 * _grouped_mm_flops(*call.operands[:2])
        case "experts" | "experts_backward":  # Each pair of a token and an expert meets one of each stack.
            each = sum(math.prod(stack.shape[1:]) for stack in _matrices(call))
            return (2 if name == "experts" else 4) * _numel(call["chosen"]) * each
        case "head_loss":  # The logits are a product, and so is the gradient of each of its operands.
            return 2 * _numel(call["hidden"]) * int(call["weight"].shape[0]) * (1 + sum(call["wanted"][:2]))
        case "convolution_backward":  # torch's formula leaves the groups out of the weight's gradient
            image = call["input"] if call["transposed"] else call["grad_output"]
            return 2 * _numel(image) * int(math.prod(call["weight"].shape[1:]) * sum(call["output_mask"][:2]))
        case _ if is_attention(name):  # torch's formulas ignore causal masks, and lack the CPU's kernel
            return _attention_flops(call, block=1)
    return _torch_flops(call)


def wasted_flops(name: str, call: Call) -> int:
    if is_attention(name):
        return _attention_flops(call, _KEY_BLOCK) - _attention_flops(call, block=1)
    return 0


def is_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product_")


def _numel(spec: Spec) -> int:
    return int(math.prod(spec.shape))


def _grouped_mm_flops(left: Spec, right: Spec) -> int:
    """A 2-D operand is cut into the groups, so each of its elements meets only one of them."""
    rows = left.shape[-2:] if right.ndim == 2 else left.shape
    return 2 * int(math.prod(rows) * right.shape[-1])


def _matrices(experts: Call) -> list[Spec]:
    return [each for each in experts["tensors"] if each.ndim == 3]


def _attention_flops(call: Call, block: int) -> int:
    *batch, queries, width = call["query"].shape
    keys, value_width = call["key"].shape[-2], call["value"].shape[-1]
    pairs = queries * keys
    if call["is_causal"]:
        # The queries in the n-th block see n blocks of keys. Those after the last whole block see one more.
        blocks = min(queries, keys) // block
        rest = (queries - blocks * block) * min(keys, (blocks + 1) * block)
        pairs = block * block * blocks * (blocks + 1) // 2 + rest
    # Backward computes the scores again, and then two gradients for each of the two products.
    per_pair = 3 * width + 2 * value_width if "out" in call.named else width + value_width
    return 2 * int(math.prod(batch) * pairs * per_pair)


def _torch_flops(call: Call) -> int:
    """Torch's formula, or one that the operator's author gave to `register_flop_formula`."""
    if (formula := flop_registry.get(call.op.overloadpacket)) is None:
        return 0

    def tensor(value: object) -> object:
        return (
            torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Spec) else value
        )

    args, kwargs = call.bind(mapped(tensor, call.operands))
    return int(formula(*args, **kwargs, out_val=mapped(tensor, call.output)))


# --- Memory traffic and kernel families ---


_DTYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
# These alias their operand, though their schemas hide it from autograd.
_HIDDEN_VIEWS = name_set("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
_LOOKUPS = name_set(
    "embedding index _unsafe_index index_select gather take nll_loss_forward nll_loss2d_forward"
)
_SHAPE_FROM_SELF = name_set(
    """
    fill copy nll_loss_backward nll_loss2d_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
    """
)
# A backward operator is in the family of its forward one.
_FAMILIES = {
    "transcendental": name_set(
        "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan atan2 erf erfc erfinv"
    ),
    "fused": name_set(
        """
        gelu silu sigmoid elu mish softplus glu log_sigmoid_forward logsumexp _softmax _safe_softmax
        _log_softmax native_layer_norm native_group_norm _fused_rms_norm native_batch_norm native_dropout
        _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
        """
    ),
    "reduction": name_set(
        "sum nansum mean prod amax amin max min var std var_mean linalg_vector_norm cumsum"
    ),
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names}
_FAMILY_OF |= {"tanh_backward": "plain", "sigmoid_backward": "plain"}  # these only multiply

# `shardwise.graph.trace.rng` hashes in torch operators, over one int64 for each element.
_HASH_BYTES, _HASH_LAUNCHES = 250, 50
# A gated expert also keeps its activation, which is no operand of a product.
_EXPERTS_KEPT, _EXPERTS_PASSES, _EXPERTS_LAUNCHES = 1.25, {"experts": 4, "experts_backward": 6}, 30


def work_of(call: Call) -> Work:
    """`call` has plain numbers for its sizes, as from `Call.at`."""
    namespace, name, *_ = str(call.op).split(".")
    tensors = call.operands + call.results
    if call.op.is_view or name in _HIDDEN_VIEWS:
        return Work(0, True, (0.0,) * len(tensors))
    if namespace == "shardwise" and name in ("dropout_mask", "uniform"):
        passes = (*[0.0] * len(call.operands), _HASH_BYTES / call.results[0].dtype.itemsize)
        return Work(0, False, passes, kernel="random", launches=_HASH_LAUNCHES)
    flops = flops_of(name, call)
    if namespace == "shardwise" and name in _EXPERTS:
        return _experts_work(name, call, flops)
    if name == "head_loss":
        return _head_loss_work(call, flops)
    dtype = next((_DTYPES[each.dtype] for each in tensors if each.dtype in _DTYPES), "fp32")
    return Work(
        flops, False, _passes(name, call), dtype, _kernel(name, call, flops), wasted_flops(name, call)
    )


def _experts_work(name: str, call: Call, flops: int) -> Work:
    """Each product's operand and result are kept. Sorting, gating and adding pass over them a few times."""
    stacks, tokens = _matrices(call), call["tokens"]
    dtype = stacks[0].dtype if stacks else tokens.dtype
    between = _numel(call["chosen"]) * sum(sum(each.shape[1:]) for each in stacks) * dtype.itemsize
    passes = [1.0] * len(call.tensors)
    passes[call.operand_names.index("tokens")] += (
        _EXPERTS_PASSES[name] * between / (_numel(tokens) * tokens.dtype.itemsize or 1)
    )
    kept = round(_EXPERTS_KEPT * between) if call.named.get("keeps") else 0
    return Work(flops, False, tuple(passes), _DTYPES[dtype], "matmul", launches=_EXPERTS_LAUNCHES, kept=kept)


def _logit_bytes(call: Call) -> tuple[int, int]:
    """Of a logit in the softmax, and of its copy in a narrower type for the products, if it has one."""
    own = call["weight"].dtype.itemsize
    return max(own, 4), own * (own < 4)


def _head_loss_work(call: Call, flops: int) -> Work:
    """It is priced as though no row were ignored. `chunking_of` has what depends on a rank's share."""
    dtype, (wide, narrow) = call["weight"].dtype, _logit_bytes(call)
    # The products write and read the logits. Between them come two casts, and the softmax in place.
    of_logit = dtype.itemsize + narrow + wide * (6 + bool(narrow) + 12 * (call["cap"] is not None))
    of_logit += any(call["wanted"]) * (2 * dtype.itemsize + narrow + wide * (2 + bool(narrow)))
    between = _numel(call["target"]) * int(call["weight"].shape[0]) * of_logit
    return Work(flops, False, (1.0,) * len(call.tensors), _DTYPES[dtype], "matmul", between=between)


def chunking_of(call: Call, nbytes: Sequence[float], device: str) -> tuple[float, float] | None:
    """For a kernel that works in chunks, on a rank that has `nbytes` of each operand: the bytes that it
    passes over to sum the chunks' terms, and the memory that it takes besides its results."""
    if call.op.overloadpacket.__name__ != "head_loss":
        return None
    held = dict(zip(call.operand_names, nbytes, strict=False))
    rows, weights = (held[name] / call[name].dtype.itemsize for name in ("target", "weight"))
    classes, (wide, narrow) = weights / int(call["weight"].shape[1]), _logit_bytes(call)
    most = chunk_rows(device, int(classes))
    sums = call["wanted"][1] * max(0, math.ceil(rows / most) - 1)
    logits = min(rows, most) * classes * (narrow + wide * (1 + (call["cap"] is not None)))
    # A narrow term is made beside the sum, which is wide.
    return 2 * sums * weights * (narrow + wide), logits + bool(sums and narrow) * weights * wide


def _passes(name: str, call: Call) -> tuple[float, ...]:
    reads, writes = [1.0] * len(call.operands), [0.0 if "empty" in name else 1.0] * len(call.results)
    if name in _LOOKUPS:  # as much of the table is read as is written
        reads[0], writes[0] = 0.0, 2.0
    elif name in _SHAPE_FROM_SELF or name.endswith("_like") or name.startswith("new_"):
        reads = [float(each != "self") for each in call.operand_names]
    elif name == "convolution_backward":
        of_input, of_weight, _ = map(float, call["output_mask"])
        reads = [max(1.0, of_input + of_weight), of_weight, of_input]
    return (*reads, *writes)


def _kernel(name: str, call: Call, flops: int) -> str:
    if is_attention(name):
        return "attention"
    if name in ("convolution", "convolution_backward"):
        _, channels, *window = call["weight"].shape
        if call["groups"] > 1 and channels == 1:
            return "depthwise"
        return "matmul" if math.prod([*window, *call["stride"]]) == 1 else "convolution"
    if flops:
        return "matmul"
    if "pool" in name and not name.endswith("_backward"):
        return "pooling"
    if name == "pow" and call.named.get("exponent") not in (1, 2, 3, 0.5, -0.5, -1, -2):
        return "transcendental"
    return _FAMILY_OF.get(name) or _FAMILY_OF.get(name.partition("_backward")[0], "plain")
