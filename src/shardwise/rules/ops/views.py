"""Operators that move elements and compute nothing: views, slices, joins and padding."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise.rules.call import Call, Size, product, quotient
from shardwise.rules.local import Share
from shardwise.rules.ops.pointwise import filling
from shardwise.rules.registry import define, family
from shardwise.rules.rule import (
    Rule,
    along,
    axes,
    elementwise,
    letters,
    line,
    names,
    parse,
    replaced,
    without,
)

# --- Rearranging dimensions ---

define("expand expand_copy", "... -> ...; moves self; size=shape")
define("unsqueeze unsqueeze_copy", lambda call: along(call, call["dim"], "moves self"))
define("view_as_real", "... -> ... _; linear self")
define("view_as_complex", "... _ -> ...; linear self; dense")


@family("view view_copy _unsafe_view squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim")
def _reshape(call: Call) -> Rule:
    before, after, sizes = _common_factors(call["self"].shape, call.results[0].shape)
    return parse(call, line([before], [after], "moves self"), _to_local_shape, **sizes)


def _to_local_shape(share: Share, piece: Tensor, *_: Any) -> Tensor:
    # A piece may have other strides than the traced tensor, which `view` would refuse, and a shard of
    # length 1, which `squeeze` would drop.
    return piece.reshape(share.result_shapes[0])


def _common_factors(old: Sequence[Size], new: Sequence[Size]) -> tuple[list[str], list[str], dict[str, Size]]:
    """Both shapes as groups of one sequence of factors: (6, 4) and (2, 12) are `(a b) c` and `a (b c)`."""
    if 0 in old:
        return ["_"] * len(old), ["_"] * len(new), {}
    left = [list(old), list(new)]  # what is not yet accounted for, of each dimension
    groups: list[list[list[str]]] = [[[] for _ in shape] for shape in left]
    sizes: dict[str, Size] = {}
    for name in letters():
        at = [next((i for i, size in enumerate(shape) if size != 1), -1) for shape in left]
        if -1 in at:
            break
        if size := _common_divisor(left[0][at[0]], left[1][at[1]]):
            sizes[name] = size
            for side, i in enumerate(at):
                groups[side][i].append(name)
                left[side][i] = quotient(left[side][i], size) or 1
            continue
        # The boundaries cross, as in (2, 3) to (3, 2). Nothing can be split until they meet again.
        for side, (start, stop) in enumerate(zip(at, _common_boundary(left, at), strict=True)):
            for i in range(start, stop):
                groups[side][i].append("_")
                left[side][i] = 1
    before, after = ([f"({' '.join(group or '_')})" for group in side] for side in groups)
    return before, after, sizes


def _common_divisor(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return divisor if (divisor := math.gcd(a, b)) > 1 else None
    return a if quotient(b, a) else b if quotient(a, b) else None


def _common_boundary(shapes: list[list[Size]], at: list[int]) -> tuple[int, int]:
    """The shortest prefixes, past `at`, in which both shapes hold equally many elements."""
    old, new = shapes
    ends = ((i, j) for i in range(at[0] + 1, len(old)) for j in range(at[1] + 1, len(new) + 1))
    return next(((i, j) for i, j in ends if product(old[:i]) == product(new[:j])), (len(old), len(new)))


@family("permute permute_copy transpose.int transpose_copy.int t t_copy")
def _permute(call: Call) -> str:
    term = names(ndim := call["self"].ndim)
    if "dims" in call.named:
        return line([term], [[term[dim] for dim in call["dims"]]], "moves self")
    swapped = list(term)
    if ndim > 1:
        i, j = call.named.get("dim0", 0), call.named.get("dim1", 1)
        swapped[i], swapped[j] = term[j], term[i]
    return line([term], [swapped], "moves self")


@family("repeat")
def _repeat(call: Call) -> str:
    term = names(len(call["repeats"]))
    added = len(term) - call["self"].ndim
    copies = ["_" if i < added else f"(_ {name})" for i, name in enumerate(term)]
    return line([term[added:]], [copies], "moves self")


@family("diagonal diagonal_copy")
def _diagonal(call: Call) -> str:
    square, flat = _diagonal_terms(call, call["self"].ndim)
    return line([square], [flat], "moves self")


@family("diagonal_backward diag_embed")
def _from_diagonal(call: Call) -> str:
    square, flat = _diagonal_terms(call, call.results[0].ndim)
    resize = "input_sizes=shape" if "input_sizes" in call.named else None
    return line([flat], [square], f"moves {call.operand_names[0]}", resize)


def _diagonal_terms(call: Call, ndim: int) -> tuple[list[str], list[str]]:
    pair = axes([call["dim1"], call["dim2"]], ndim)
    return names(ndim, pair), [*without(names(ndim), pair), "_"]


@family("unfold unfold_copy")
def _unfold(call: Call) -> str:
    term = names(call["self"].ndim, axes(call["dimension"], call["self"].ndim))
    return line([term], [[*term, "_"]], "moves self")


@family("unfold_backward")
def _unfold_backward(call: Call) -> str:
    term = names(call.results[0].ndim, axes(call["dim"], call.results[0].ndim))
    windows = [*term, "_"][: call["grad_in"].ndim]
    return line([windows], [term], "linear grad_in", "input_sizes=shape")


@family("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(call: Call) -> Rule:
    deep, wide = "... (c _r _s) h w", "... c (h _r) (w _s)"
    text = f"{deep} -> {wide}" if "upscale_factor" in call.named else f"{wide} -> {deep}"
    return parse(call, f"{text}; moves self", _r=call.arguments[1], _s=call.arguments[1])


# --- Cutting tensors apart, joining them, padding them and shifting their elements ---

define("select.int unbind.int unbind_copy.int", lambda call: along(call, call["dim"], "moves self"))
define("stack", lambda call: along(call, call["dim"], "moves tensors"))
define("select_scatter", lambda call: along(call, call["dim"], "moves self src"))
define("select_backward", lambda call: along(call, call["dim"], "moves grad_output", "input_sizes=shape"))
define("roll", lambda call: along(call, call["dims"], "moves self"))
define("tril triu", "... _ _ -> ... _ _; moves self")


@family("flip")
def _flip(call: Call) -> str:
    return along(call, call["dims"], "moves self") if call["dims"] else elementwise(call, "moves self")


@family("slice.Tensor slice_backward slice_scatter")
def _slice(call: Call) -> str:
    resize = "input_sizes=shape" if "input_sizes" in call.named else None
    # Autograd is full of slices that keep everything. Their bounds also keep all of a shard.
    if len({spec.shape for spec in call.tensors}) == 1 and call["step"] == 1:
        overwritten = "ignores self" if "src" in call.named else None
        return elementwise(call, f"moves {call.operand_names[-1]}", overwritten, resize)
    return along(call, call["dim"], f"moves {' '.join(call.operand_names)}", resize)


def _parts(ndim: int, dim: int, lengths: list[Size]) -> tuple[list[str], list[str]]:
    """A tensor and each of its parts. Equal parts, such as a fused Q, K and V, can all be split alike."""
    dim %= ndim
    if len(set(lengths)) > 1:
        return names(ndim, [dim]), names(ndim, [dim])
    part = replaced(names(ndim), dim, "part")
    return replaced(part, dim, f"({len(lengths)} part)"), part


@family("split.Tensor unsafe_split.Tensor split_with_sizes split_with_sizes_copy")
def _split(call: Call) -> Rule:
    whole, part = _parts(call["self"].ndim, call["dim"], [spec.shape[call["dim"]] for spec in call.results])
    return parse(call, line([whole], [part] * len(call.results), "moves self"), _split_evenly)


def _split_evenly(share: Share, piece: Tensor, sizes: Any, dim: int) -> Any:
    if "part" in share.splits:
        return piece.split(share.size("part"), dim)
    return share.op(piece, sizes, dim)


@family("cat")
def _cat(call: Call) -> str:
    ndim = call.results[0].ndim
    # For old code's sake `cat` skips empty vectors, whatever the rank of the other operands.
    lengths = [spec.shape[call["dim"]] for spec in call.operands if spec.ndim == ndim]
    whole, part = _parts(ndim, call["dim"], lengths)
    return line([part if spec.ndim == ndim else ["_"] for spec in call.operands], [whole], "moves tensors")


@family("glu glu_backward")
def _glu(call: Call) -> str:
    whole, half = _parts(call["self"].ndim, call["dim"], [1, 1])
    if call.name == "glu":
        return line([whole], [half])
    return line([half, whole], [whole], "linear grad_output")


@family("constant_pad_nd")
def _constant_pad(call: Call) -> str:
    ndim = call["self"].ndim
    term = names(ndim, [ndim - 1 - i // 2 for i, amount in enumerate(call["pad"]) if amount != 0])
    return line([term], [term], filling(call["value"]))


for _rank in (1, 2, 3):
    _image = "... " + "_ " * _rank
    define(f"reflection_pad{_rank}d replication_pad{_rank}d", f"{_image} -> {_image}; moves self")
    define(
        f"reflection_pad{_rank}d_backward replication_pad{_rank}d_backward",
        f"{_image}, {_image} -> {_image}; linear grad_output; ignores self",
    )
