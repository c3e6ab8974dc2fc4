"""Prepares a captured graph for sharding: afterwards each operator has a rule, or is known to lack one."""

import collections
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, fx

from shardwise._torch.decompositions import Table, example, torch_decompositions, trace
from shardwise.graph import Capture, provenance
from shardwise.graph.tree import map_leaves
from shardwise.rules.call import Call, Spec, name_of
from shardwise.rules.expansions import expansion
from shardwise.rules.idioms import skip_counting_index, unfold_batched_product
from shardwise.rules.registry import registered, rule_for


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
    expansions = {node: expansion(node, call, split_classes) for node, call in calls.items()}
    successors: dict[fx.Node, fx.Node] = {}
    for node, call in calls.items():
        if unfold_batched_product(node) or skip_counting_index(node):
            continue
        rule = rule_for(call)
        function = expansions[node] or (None if rule else table.get(call.op))
        if function and call.results and (inner := _traced(node, function, table)):
            successors[node] = _splice(node, inner)
            decomposed[name_of(call.op)] += 1
        elif not rule:
            replicated[name_of(call.op)] += 1
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or node.meta.get("val") is None)
    _relink_provenance(graph, {old: successors.get(new, new) for old, new in copies.items()})
    return _on(graph, capture, copies), Coverage(dict(decomposed), dict(replicated))


def _traced(node: fx.Node, function: Callable[..., Any], table: Table) -> fx.Graph | None:
    """`function` as a graph over the node's inputs, if that graph is one that the rules cover."""
    sources = node.all_input_nodes

    def run(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(sources, values, strict=True)).get)
        output, before = function(*args, **kwargs), node.meta["val"]
        if isinstance(before, Tensor):
            return _like(output, before)
        return [None if old is None else _like(new, old) for new, old in zip(output, before, strict=True)]

    try:
        inner = trace(run, [source.meta["val"] for source in sources], table)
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
    sizes, wanted, got = ([example(n) for n in each] for each in (old.shape, old.stride(), new.stride()))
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


def _relink_provenance(graph: fx.Graph, successors: Mapping[fx.Node, fx.Node]) -> None:
    alive = set(graph.nodes)
    for node in alive:
        if node.op != "output" and (forward := provenance(node).forward):
            successor = successors.get(forward)
            node.meta["provenance"] = replace(
                provenance(node), forward=successor if successor in alive else None
            )


def _on(graph: fx.Graph, capture: Capture, copies: Mapping[fx.Node, fx.Node]) -> Capture:
    """`capture` with `graph`, which has the same inputs and outputs in the same order."""
    before, after = (each.output_node().args[0] for each in (capture.graph, graph))
    outputs = dict(zip(before, after, strict=True))  # type: ignore[arg-type]

    def moved(tree: Any) -> Any:
        return map_leaves(lambda _, leaf: outputs[leaf] if isinstance(leaf, fx.Node) else leaf, tree, "")

    return replace(
        capture,
        graph=graph,
        inputs=tuple(replace(each, node=copies[each.node]) for each in capture.inputs),
        loss=moved(capture.loss),
        extras=MappingProxyType(moved(capture.extras)),
        gradients=MappingProxyType(moved(capture.gradients)),
        updates=MappingProxyType(moved(capture.updates)),
        result=moved(capture.result),
    )
