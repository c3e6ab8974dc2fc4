"""Prepares a captured graph for sharding: afterwards each operator has a rule, or is known to have none."""

import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, fx

from shardwise._torch.tracing import Decompositions, size_hint, torch_decompositions, trace_function
from shardwise.graph.trace.result import Capture, outputs_of, relink_provenance, replace_nodes
from shardwise.rules.call import Call, Size, Spec, product
from shardwise.rules.ops.reductions import MEAN, SUM
from shardwise.rules.registry import registered, rule_for
from shardwise.rules.rule import axes

# --- Expansions ---


def expansion(call: Call) -> Callable[..., Any] | None:
    """What to run in place of a call, with the same arguments. None if it should stay.

    These operators are written out as simpler ones, so that a reduction inside them can cross ranks. Each
    has a rule, but that rule must keep whole the dimension that it reduces.
    """
    match call.name:
        case "nll_loss_forward" | "nll_loss2d_forward" if call["reduction"] == MEAN:
            return functools.partial(_mean_nll_loss, call.op)
        case "_native_batch_norm_legit_functional" if call["training"]:
            return _tracking_batch_norm
        case "_native_batch_norm_legit.no_stats" if call["training"]:
            return lambda x, weight, bias, training, momentum, eps: _batch_norm(x, weight, bias, eps)[:3]
        case "native_batch_norm_backward" if call["train"]:
            return _batch_norm_backward
        case "var.correction" | "std.correction" | "var_mean.correction" | "std_mean.correction":
            return functools.partial(_variance, call.name) if _spans_rows(call) else None
    return None


def _expansion(node: fx.Node, call: Call, split_classes: bool) -> Callable[..., Any] | None:
    """As `expansion`, and with `split_classes` for the softmax of a cross-entropy too."""
    match call.name:
        case "_log_softmax" if split_classes and any(_is_nll_loss(user) for user in node.users):
            return SPLIT_SOFTMAX[call.name]
        case "_log_softmax_backward_data" if split_classes and _is_nll_loss(node.all_input_nodes[0]):
            return SPLIT_SOFTMAX[call.name]
        case "new_empty_strided":  # From the backward pass of a write to a view. `_like` orders its memory.
            return lambda x, size, _, **options: x.new_empty(size, **options)
        case "index.Tensor" if _picks_in_each_row(node):
            return lambda x, indices: x.gather(1, _spread_index(x, indices[1])).squeeze(1)
        case "index_put" if _picks_in_each_row(node) and call["accumulate"]:
            if call["values"].shape == (call["self"].shape[0], *call["self"].shape[2:]):
                return lambda x, indices, values, _: x.scatter_add(
                    1, _spread_index(x, indices[1]), values[:, None]
                )
    return expansion(call)


def _picks_in_each_row(node: fx.Node) -> bool:
    """Whether the indices are `[arange(len(x)), index]`. As a `gather`, that can be split by rows."""
    indices = node.args[1]
    assert isinstance(indices, list | tuple)
    if len(indices) != 2 or not (_counts_from_zero(indices[0]) and isinstance(indices[1], fx.Node)):
        return False
    is_integer = indices[1].meta["val"].dtype in (torch.int32, torch.int64)
    return is_integer and _shape(indices[0]) == _shape(indices[1]) == _shape(node.args[0])[:1]


def _spread_index(x: Tensor, index: Tensor) -> Tensor:
    index = torch.where(index < 0, index + x.shape[1], index).long()
    return index.view(-1, *[1] * (x.ndim - 1)).expand(-1, 1, *x.shape[2:])


def _is_nll_loss(node: fx.Node) -> bool:
    return str(node.target).startswith("aten.nll_loss")


def _spans_rows(call: Call) -> bool:
    """Whether a variance is taken over the first dimension, and has a degree of freedom left."""
    spec = call["self"]
    dims = axes(call["dim"], spec.ndim)
    has_freedom = call["correction"] in (None, 0, 1) and product(spec.shape[d] for d in dims) not in (0, 1)
    return 0 in dims and has_freedom and not spec.dtype.is_complex


def _wide(tensor: Tensor) -> Tensor:
    """Fused kernels compute in float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _count(tensor: Tensor, dims: Sequence[int]) -> int:
    return functools.reduce(lambda total, dim: total * tensor.shape[dim], dims[1:], tensor.shape[dims[0]])


def _mean_nll_loss(op: Any, scores: Tensor, target: Tensor, weight: Any, _: int, ignore: int) -> Any:
    # The sum of many half-precision losses may overflow where their mean does not.
    if scores.dtype == torch.float16:
        scores, weight = scores.float(), weight if weight is None else weight.float()
    total, total_weight = op(scores, target, weight, SUM, ignore)
    return total / total_weight, total_weight


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def _batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    dims = [0, *range(2, x.ndim)]
    x = _wide(x)
    mean = x.mean(dims)
    centred = x - _per_channel(mean, x)
    variance = (centred * centred).mean(dims)
    rstd = (variance + eps).rsqrt()
    y = centred * _per_channel(rstd if weight is None else rstd * weight, x)
    return y if bias is None else y + _per_channel(bias, x), mean, rstd, variance


def _tracking_batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    running_mean, running_var, _, momentum, eps = rest
    y, mean, rstd, variance = _batch_norm(x, weight, bias, eps)
    count = _count(x, [0, *range(2, x.ndim)])
    unbiased = variance * count / (count - 1)
    kept = 1 - momentum
    return y, mean, rstd, kept * running_mean + momentum * mean, kept * running_var + momentum * unbiased


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    mean, rstd = rest[2:4]
    dims = [0, *range(2, x.ndim)]
    grad = _wide(grad)
    normal = (_wide(x) - _per_channel(mean, x)) * _per_channel(rstd, x)
    grad_weight, grad_bias = (grad * normal).sum(dims), grad.sum(dims)
    count = _count(x, dims)
    shared = _per_channel(grad_bias / count, x) + normal * _per_channel(grad_weight / count, x)
    grad_input = (grad - shared) * _per_channel(rstd if weight is None else rstd * weight, x)
    return grad_input, grad_weight, grad_bias


def _variance(name: str, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    dims = axes(dim, x.ndim)
    x = _wide(x)
    mean = x.mean(dims, keepdim=True)
    freedom = _count(x, dims) - (1 if correction is None else int(correction))
    variance = (x - mean).square().sum(dims, keepdim=keepdim) / freedom
    spread = variance.sqrt() if name.startswith("std") else variance
    return (spread, mean if keepdim else mean.squeeze(dims)) if "mean" in name else spread


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = _wide(x)
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _log_softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad = _wide(grad)
    return grad - _wide(output).exp() * grad.sum(dim, keepdim=True)


SPLIT_SOFTMAX: Mapping[str, Callable[..., Tensor]] = {
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
}
"""Expansions for classes that are split. They take more passes over the scores."""


# --- Two patterns of several operators that hide a split, rewritten so that the rules can see it ---

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)


def _unfold_batched_product(node: fx.Node) -> bool:
    """Restores the `matmul` that torch ran as view, `bmm`, view. Returns whether `node` was the last view.

    The views fold batch and heads into one dimension, which two mesh axes cannot split separately.
    """
    if node.target not in _VIEWS or (product := node.all_input_nodes[0]).target is not aten.bmm.default:
        return False
    shape = _shape(node)
    if len(shape) < 4 or shape[-2:] != _shape(product)[1:]:
        return False
    found = [_unfolded(operand, shape[:-2]) for operand in product.args]
    if None in found:
        return False
    operands = [
        _insert(node, aten.transpose.int, source, -2, -1) if transposed else source
        for source, transposed in filter(None, found)
    ]
    node.target, node.args = aten.matmul.default, tuple(operands)
    return True


def _unfolded(node: object, batch: tuple[Size, ...]) -> tuple[fx.Node, bool] | None:
    """The tensor whose `batch` dimensions were folded to make `node`, and whether it was then transposed."""
    assert isinstance(node, fx.Node)
    if node.target is aten.transpose.int and set(node.args[1:]) in ({1, 2}, {-1, -2}):
        found = _unfolded(node.args[0], batch)
        return found and (found[0], not found[1])
    if node.target in _VIEWS and _shape(source := node.all_input_nodes[0]) == (*batch, *_shape(node)[1:]):
        return source, False
    return None


def _skip_counting_index(node: fx.Node) -> bool:
    """Turns `x[arange(b)[:, None, None], arange(t)]` into `x[:, None]`. Returns whether `node` was that.

    Hugging Face builds its attention masks so. An index could point anywhere, so it needs all of `x`.
    """
    if node.target is not aten.index.Tensor:
        return False
    source, indices = node.all_input_nodes[0], node.args[1]
    assert isinstance(indices, list | tuple)
    lengths, ndim = _shape(source), len(_shape(node))
    if len(indices) != len(lengths) or 1 in lengths or not all(map(_counts_from_zero, indices)):
        return False
    dims = [
        next((dim - len(_shape(i)) + ndim for dim, n in enumerate(_shape(i)) if n != 1), -1) for i in indices
    ]
    if dims != sorted(set(dims) - {-1}) or tuple(_shape(node)[dim] for dim in dims) != lengths:
        return False
    for dim in sorted(set(range(ndim)) - set(dims)):
        source = _insert(node, aten.unsqueeze.default, source, dim)
    node.target, node.args = aten.clone.default, (source,)
    node.kwargs = {"memory_format": torch.contiguous_format}
    return True


def _counts_from_zero(node: object) -> bool:
    if not isinstance(node, fx.Node):
        return False
    adds_zero = node.target is aten.add.Tensor and node.args[1] == 0 and not node.meta.get("numbers")
    if adds_zero or node.target is aten.unsqueeze.default:
        return _counts_from_zero(node.args[0])
    return node.target is aten.arange.default


def _shape(node: object) -> tuple[Size, ...]:
    assert isinstance(node, fx.Node)
    return Spec.of(node.meta["val"]).shape


def _insert(before: fx.Node, op: object, source: fx.Node, *args: int) -> fx.Node:
    assert callable(op)
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, (source, *args))
    node.meta.update(before.meta, val=op(source.meta["val"], *args))
    return node


# --- Decomposing a graph ---


@dataclass(frozen=True)
class Coverage:
    """How many calls of each operator were decomposed, and how many must run whole on every rank."""

    decomposed: Mapping[str, int]
    replicated: Mapping[str, int]

    def __str__(self) -> str:
        if not self.replicated:
            return "Every operator has a rule."
        listed = ", ".join(f"{name} (×{count})" for name, count in self.replicated.items())
        return f"No rule, so run whole on every rank: {listed}. `shardwise.rules.register` adds a rule."


def decompose(capture: Capture, *, split_classes: bool = False) -> tuple[Capture, Coverage]:
    """An equivalent capture that the rules can split further, and what they cannot split at all.

    `split_classes` also writes out the softmax of a cross-entropy, so that its classes can stay split.
    That costs several passes over the logits, so ask for it only where the vocabulary may be split.
    """
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(capture.graph, copies))
    ruled = registered()
    table = {op: function for op, function in torch_decompositions().items() if op not in ruled}
    decomposed: collections.Counter[str] = collections.Counter()
    replicated: collections.Counter[str] = collections.Counter()

    # Chosen first, because some depend on neighbours that will themselves be replaced.
    calls = {node: call for node in graph.nodes if (call := Call.of_node(node))}
    expansions = {node: _expansion(node, call, split_classes) for node, call in calls.items()}
    successors: dict[fx.Node, fx.Node] = {}
    for node, call in calls.items():
        if _unfold_batched_product(node) or _skip_counting_index(node):
            continue
        rule = rule_for(call)
        function = expansions[node] or (None if rule else table.get(call.op))
        if node.meta.get("numbers"):  # A decomposition would hold the values that they have now.
            function = None
        if function and call.results and (inner := _trace_decomposition(node, function, table)):
            successors[node] = _splice(node, inner)
            decomposed[call.name] += 1
        elif not rule:
            replicated[call.name] += 1
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or node.meta.get("val") is None)
    relink_provenance(graph, {old: successors.get(new, new) for old, new in copies.items()})
    return _with_graph(graph, capture, copies), Coverage(dict(decomposed), dict(replicated))


def _trace_decomposition(
    node: fx.Node, function: Callable[..., Any], table: Decompositions
) -> fx.Graph | None:
    """`function` as a graph over the node's inputs, if that graph is one that the rules cover."""
    sources = node.all_input_nodes

    def run(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(sources, values, strict=True)).get)
        output, before = function(*args, **kwargs), node.meta["val"]
        if isinstance(before, Tensor):
            return _like(output, before)
        return [None if old is None else _like(new, old) for new, old in zip(output, before, strict=True)]

    try:
        inner = trace_function(run, [source.meta["val"] for source in sources], table)
    except Exception:  # it reads values or needs a new guard; the coverage reports what stays unsplit
        return None
    inner.eliminate_dead_code()
    calls = filter(None, map(Call.of_node, inner.nodes))
    return inner if not inner.find_nodes(op="get_attr") and all(map(rule_for, calls)) else None


def _like(new: Tensor, old: Tensor) -> Tensor:
    """`new` with the type and the memory order of `old`, on which later views rely."""
    if Spec.of(new).shape != Spec.of(old).shape:
        raise ValueError(f"the decomposition gives {Spec.of(new)} for {Spec.of(old)}")
    new = new.to(old.dtype)
    sizes, wanted, got = ([size_hint(n) for n in each] for each in (old.shape, old.stride(), new.stride()))
    if all(size <= 1 or a == b for size, a, b in zip(sizes, wanted, got, strict=True)):
        return new
    order = sorted(range(old.ndim), key=lambda dim: -wanted[dim])
    packed = new.permute(order).clone(memory_format=torch.contiguous_format)
    return packed.permute([order.index(dim) for dim in range(old.ndim)])


def _splice(node: fx.Node, inner: fx.Graph) -> fx.Node:
    """Puts `inner` in the place of `node`, which is left unused. Returns its first result."""
    copies = dict(zip(inner.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with node.graph.inserting_before(node):
        output = node.graph.graph_copy(inner, copies)
    for old, new in copies.items():
        if old.op != "placeholder":
            new.meta = {**node.meta, "val": old.meta.get("val")}
    if isinstance(output, fx.Node):
        node.replace_all_uses_with(output)
        return output
    assert isinstance(output, list | tuple)
    for user in list(node.users):
        assert user.target is operator.getitem
        if user.users:
            user.replace_all_uses_with(output[user.args[1]])  # type: ignore[index]
        node.graph.erase_node(user)
    return next(result for result in output if isinstance(result, fx.Node))


def _with_graph(graph: fx.Graph, capture: Capture, copies: Mapping[fx.Node, fx.Node]) -> Capture:
    """`capture` with `graph`, which has the same inputs and outputs in the same order."""
    outputs = dict(zip(outputs_of(capture.graph), outputs_of(graph), strict=True))
    return replace(
        capture,
        graph=graph,
        inputs=tuple(replace(each, node=copies[each.node]) for each in capture.inputs),
        loss=outputs[capture.loss],
        extras=MappingProxyType(replace_nodes(capture.extras, outputs)),
        gradients=MappingProxyType(replace_nodes(capture.gradients, outputs)),
        updates=MappingProxyType(replace_nodes(capture.updates, outputs)),
        result=replace_nodes(capture.result, outputs),
    )
