"""Operators that reduce along dimensions: reductions, scans, sorts, softmax, normalisations and losses."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.rules.call import Call
from shardwise.rules.local import Share
from shardwise.rules.registry import define, family
from shardwise.rules.rule import Rule, along, axes, elementwise, line, names, parse, without

# --- Reductions, scans and sorts ---


def _reduction(call: Call, *clauses: str | None) -> str:
    """Every dimension may be split. Splitting a reduced one leaves a partial result."""
    ndim = call["self"].ndim
    reduced = axes(call.named.get("dim"), ndim)
    kept = names(ndim, reduced) if call.named.get("keepdim") else without(names(ndim), reduced)
    return line([names(ndim)], [kept], *clauses)


define("sum sum.dim_IntList", lambda call: _reduction(call, "linear self"))
define("mean mean.dim", lambda call: _reduction(call, "reduce mean", "linear self"))
define("max amax", lambda call: _reduction(call, "reduce max", "max self"))
define("min amin", lambda call: _reduction(call, "reduce min", "min self"))
define("count_nonzero count_nonzero.dim_IntList", _reduction)


@family("nansum")
def _nansum(call: Call) -> str:
    """Not linear: a NaN in one piece must also erase what the other pieces hold at that place."""
    dtype = call["self"].dtype
    return _reduction(call, None if dtype.is_floating_point or dtype.is_complex else "linear self")


@family("any any.dim any.dims all all.dim all.dims")
def _any_or_all(call: Call) -> str:
    if call.named.get("dim") == ():  # unlike the other reductions, these take it to mean no dimension
        return "... -> ..."
    op = "max" if "any" in call.name else "min"
    return _reduction(
        call, f"reduce {op}", f"{op} self" if call["self"].dtype == call.results[0].dtype else None
    )


@family("linalg_vector_norm")
def _vector_norm(call: Call) -> str:
    reduction = {0: "sum", 1: "sum", math.inf: "max", -math.inf: "min"}.get(call["ord"])
    return _reduction(call, f"reduce {reduction}") if reduction else along(call, call["dim"])


# These need all of each reduced row. `decompose` turns a variance into means, which do not.
define(
    """
    argmax argmin aminmax max.dim min.dim median median.dim nanmedian nanmedian.dim mode kthvalue
    prod prod.dim_int logsumexp var.correction std.correction var_mean.correction std_mean.correction
    cumprod cummax cummin logcumsumexp sort sort.stable topk
    """,
    lambda call: along(call, call.named.get("dim")),
)
define("cumsum", lambda call: along(call, call["dim"], "linear self"))


@family("histc")
def _histc(call: Call) -> str:
    # With equal bounds the operator takes them from the data, which differ from rank to rank.
    return "* -> _" if call["min"] == call["max"] else "... -> _"


# --- Softmax and the normalisations. Each row's statistics need the whole row. ---

define("_softmax _log_softmax _safe_softmax", lambda call: along(call, call["dim"]))
define(
    "_softmax_backward_data _log_softmax_backward_data",
    lambda call: along(call, call["dim"], "linear grad_output"),
)


def _scale_and_shift(call: Call) -> str:
    return "linear weight bias -> 0" if call["weight"] else "affine bias -> 0"


def _rows(call: Call) -> tuple[str, str]:
    """A layer norm's input or statistics, and its weight."""
    row = " ".join("_" * len(call["normalized_shape"]))
    return f"... {row}", row


@family("native_layer_norm")
def _layer_norm(call: Call) -> str:
    x, w = _rows(call)
    return f"{x}, {w}, {w} -> {x}, {x}, {x}; {_scale_and_shift(call)}"


@family("native_layer_norm_backward")
def _layer_norm_backward(call: Call) -> str:
    x, w = _rows(call)
    clauses = "linear grad_out; linear weight -> 0; ignores bias; dense"
    return f"{x}, {x}, {x}, {x}, {w}, {w} -> {x}, {w}, {w}; {clauses}"


def _groups(call: Call) -> tuple[str, str]:
    return "n (g _c)" + " _" * (call["input"].ndim - 2), "(g _c)"


_GROUP_SIZES = "dense; N=n; C=(g _c); group=g"


@family("native_group_norm")
def _group_norm(call: Call) -> str:
    x, w = _groups(call)
    return f"{x}, {w}, {w} -> {x}, n g, n g; {_scale_and_shift(call)}; {_GROUP_SIZES}"


@family("native_group_norm_backward")
def _group_norm_backward(call: Call) -> str:
    x, w = _groups(call)
    return f"{x}, {x}, n g, n g, {w} -> {x}, {w}, {w}; linear grad_out; linear weight -> 0; {_GROUP_SIZES}"


@family(
    """
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _native_batch_norm_legit.no_stats
    native_batch_norm_backward
    """
)
def _batch_norm(call: Call) -> str:
    """In training the rows interact, so only channels split. `decompose` lifts that limit."""
    training = call.named.get("training") or call.named.get("train")
    updates = len(call.results) > 3
    x = "_ c" + " _" * (call["input"].ndim - 2) if training or updates else "n c ..."
    # Outside training, the saved statistics are empty.
    operands, results = (
        ", ".join(x if spec.ndim > 1 else "*" if spec.shape == (0,) else "c" for spec in side)
        for side in (call.operands, call.results)
    )
    if "grad_out" in call.named:
        return f"{operands} -> {results}; linear grad_out; linear weight -> 0"
    return f"{operands} -> {results}; {_scale_and_shift(call)}"


# --- Losses, and their gradients ---

NONE, MEAN, SUM = range(3)  # torch's codes for `reduction`
_IGNORED = -(2**62)


@family(
    """
    mse_loss huber_loss smooth_l1_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    """
)
def _elementwise_loss(call: Call) -> str:
    scale = "linear weight" if "weight" in call.named else None
    if call["reduction"] == NONE:
        return elementwise(call, scale)
    return line(
        [["..."]] * len(call.operands), [[]], "reduce mean" if call["reduction"] == MEAN else None, scale
    )


@family(
    """
    mse_loss_backward huber_loss_backward smooth_l1_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward
    """
)
def _elementwise_loss_backward(call: Call) -> Rule:
    text = elementwise(call, "linear grad_output", "linear weight" if "weight" in call.named else None)
    return parse(call, text, _of_whole_mean if call["reduction"] == MEAN else None)


def _of_whole_mean(share: Share, *args: Any) -> Any:
    """The operator divides by the number of elements that it sees, which is too few."""
    return share.op(*args).mul_(share.fraction(share.splits))


@family("multi_margin_loss multilabel_margin_loss_forward")
def _margin_loss(call: Call) -> str:
    scores, target, loss = _margin_terms(call)
    mean = "; reduce mean" if call["reduction"] == MEAN else ""
    if "weight" in call.named:
        return f"{scores}, {target}, _ -> {loss}; linear weight{mean}"
    return f"{scores}, {scores} -> {loss}, {scores}{mean}"


@family("multi_margin_loss_backward multilabel_margin_loss_backward")
def _margin_loss_backward(call: Call) -> Rule:
    scores, target, loss = _margin_terms(call)
    rest = (
        f"{target}, _ -> {scores}; linear weight"
        if "weight" in call.named
        else f"{scores}, {scores} -> {scores}"
    )
    text = f"{loss}, {scores}, {rest}; linear grad_output; dense"
    return parse(call, text, _of_whole_mean if call["reduction"] == MEAN else None)


def _margin_terms(call: Call) -> tuple[str, str, str]:
    """The scores, a class for each row, and the loss."""
    return ("n _", "n", "n" if call["reduction"] == NONE else "()") if call["self"].ndim == 2 else ("*",) * 3


def _class_terms(call: Call) -> tuple[str, str]:
    """Scores and targets: `n` rows, `v` classes, and for images `h` by `w` positions."""
    return {1: ("v", "*"), 2: ("n v", "n"), 4: ("n v h w", "n h w")}[call["self"].ndim]


@family("nll_loss_forward nll_loss2d_forward")
def _nll_loss(call: Call) -> Rule:
    scores, targets = _class_terms(call)
    loss = targets if call.results[0].ndim else "()"
    # A mean divides by the weight of all the targets, so each rank must see them all. `decompose`
    # avoids that by dividing afterwards.
    seen = "*" if call["reduction"] == MEAN else targets
    return parse(call, f"{scores}, {seen}, _ -> {loss}, (); linear self -> 0", _local_nll)


def _local_nll(
    share: Share, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore: int
) -> Any:
    if reduction != MEAN or not share.splits:
        *own, ignore = _own_classes(share, target, weight, ignore)
        return share.op(scores, *own, reduction, ignore)
    counted = target != ignore
    divisor = (counted if weight is None else weight[target * counted].where(counted, 0)).sum()
    for dim, factor in enumerate("nhw"):
        if factor in share.splits:
            target = target.index_select(dim, share.indices(factor, target.device))
    total, total_weight = _local_nll(share, scores, target, weight, SUM, ignore)
    return total / divisor, total_weight


@family("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(call: Call) -> Rule:
    scores, targets = _class_terms(call)
    grad = targets if call["reduction"] == NONE else "*"
    clauses = "linear grad_output; linear weight; ignores self; dense"
    return parse(call, f"{grad}, {scores}, {targets}, _, () -> {scores}; {clauses}", _local_nll_grad)


def _local_nll_grad(share: Share, grad: Tensor, scores: Tensor, target: Tensor, *rest: Any) -> Any:
    weight, reduction, ignore, total_weight = rest
    *own, ignore = _own_classes(share, target, weight, ignore)
    return share.op(grad, scores, *own, reduction, ignore, total_weight)


def _own_classes(
    share: Share, target: Tensor, weight: Tensor | None, ignore: int
) -> tuple[Tensor, Tensor | None, int]:
    """With the classes split, a rank ignores the targets that lie on other ranks."""
    if "v" not in share.splits:
        return target, weight, ignore
    positions, elsewhere = share.locate("v", target.long())
    if weight is not None:
        weight = weight[share.indices("v", weight.device)]
    return torch.where(elsewhere | (target == ignore), _IGNORED, positions), weight, _IGNORED
