"""From a raw trace to a graph of pure operators, with no dead code."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardwise._torch import tracing
from shardwise._torch.operators import Operator, fake_arguments, mutates, written_tensors
from shardwise._torch.tracing import Fakes, Tracer
from shardwise.graph.trace.diagnosis import Untraceable
from shardwise.graph.trace.result import Input, Kind, Provenance, provenance, relink_provenance

aten = torch.ops.aten

# Without autograd and without mutation, these do nothing.
_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh_copy.default)


def pure_graph(traced: fx.GraphModule, inputs: Sequence[Input], fakes: Fakes) -> tuple[fx.Graph, list[Input]]:
    """The pure graph, with the same outputs in the same order, and its inputs, constants included."""
    graph = traced.graph
    _fill_missing_provenance(graph)
    inputs = [*inputs, *_lift_constants(traced, fakes)]
    _move_to_front([each.node for each in inputs], graph)
    # The second trace costs as much as the first, and most transformers mutate nothing.
    if any(mutates(node.target) for node in graph.nodes):
        graph, inputs = _functionalize(graph, inputs, fakes)
    for node in list(graph.nodes):
        if mutates(node.target):
            raise Untraceable(
                f"{node.target} writes in place and has no functional variant", "Return a new tensor"
            )
        if node.target in _IDENTITIES or (node.target is aten.clone.default and _keeps_strides(node)):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code(_has_effect)
    relink_provenance(graph, {})
    return graph, inputs


def drop_unread(
    graph: fx.Graph, inputs: list[Input], gradients: dict[str, Any], updates: dict[str, Any]
) -> tuple[Input, ...]:
    """Parameters, buffers and the batch are always inputs. The rest are only if the graph uses them."""
    kept = []
    for each in inputs:
        used = each.node.users or each.name in updates or gradients.get(each.name)
        if used or each.kind in (Kind.PARAMETER, Kind.BUFFER, Kind.BATCH):
            kept.append(each)
        else:
            graph.erase_node(each.node)
            gradients.pop(each.name, None)
    return tuple(kept)


def _fill_missing_provenance(graph: fx.Graph) -> None:
    """The tracer writes some nodes only when they are returned: sizes, and views of updated tensors."""
    for node in graph.nodes:
        node.meta.setdefault("provenance", Provenance(""))


def _keeps_strides(node: fx.Node) -> bool:
    # As text, because comparing symbolic sizes would add a guard.
    before, after = (each.meta["val"] for each in (node.all_input_nodes[0], node))
    return str((before.stride(), before.storage_offset())) == str((after.stride(), after.storage_offset()))


def _has_effect(node: fx.Node) -> bool:
    """Inputs and outputs stay, and so do assertions: operators that return nothing."""
    if node.op in ("placeholder", "output"):
        return True
    op = node.target
    return isinstance(op, Operator) and op.namespace != "profiler" and node.meta.get("val") is None


def _lift_constants(traced: fx.GraphModule, fakes: Fakes) -> list[Input]:
    constants = []
    for index, node in enumerate(traced.graph.find_nodes(op="get_attr")):
        tensor = attrgetter(node.target)(traced)
        if not isinstance(tensor, Tensor) or tracing.is_fake(tensor):
            raise Untraceable(
                f"module {provenance(node).module!r} uses a value that no operator produced",
                "Compute it with torch's operators",
            )
        with traced.graph.inserting_before(node):
            placeholder = traced.graph.placeholder(f"constant_{index}")
        placeholder.meta.update(
            provenance=provenance(node), val=fakes.tensor(tensor.shape, tensor.dtype, tensor.device)
        )
        node.replace_all_uses_with(placeholder)
        traced.graph.erase_node(node)
        # `torch.from_numpy` shares the array's memory, which its owner may refill.
        constants.append(Input(Kind.CONSTANT, (f"constant[{index}]",), placeholder, tensor=tensor.clone()))
    return constants


def _move_to_front(nodes: Sequence[fx.Node], graph: fx.Graph) -> None:
    for node in reversed(nodes):
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)


def _functionalize(graph: fx.Graph, inputs: list[Input], fakes: Fakes) -> tuple[fx.Graph, list[Input]]:
    """Traces the graph again, through torch's functionalization."""
    renewed: list[Input] = []

    def run(tracer: Tracer) -> Any:
        values = [each.node.meta["val"] for each in inputs]
        for each, value in zip(inputs, values, strict=True):
            node = tracer.add_input(each.node.name, value)
            node.meta["provenance"] = provenance(each.node)
            renewed.append(replace(each, node=node))
        return torch.func.functionalize(_Retrace(graph, tracer).run)(*values)

    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        pure = tracing.trace(run, fakes).graph
    _fill_missing_provenance(pure)
    return pure, renewed


class _Retrace(fx.Interpreter):
    """Runs a graph under the tracer, and hands each node's provenance to the nodes that it becomes."""

    def __init__(self, graph: fx.Graph, tracer: Tracer) -> None:
        super().__init__(nn.Module(), graph=graph)
        self._tracer = tracer
        self._became: dict[fx.Node | None, fx.Node] = {}
        self._written = {
            tensor.untyped_storage()
            for node in graph.nodes
            if mutates(node.target)
            for tensor in written_tensors(node.target, *fake_arguments(node))
        }

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n.op == "output":
            return result
        if n.op == "placeholder" and n.meta["val"].untyped_storage() in self._written:
            result = result.clone()  # the new value is an output, so the input itself stays as it was
        found = replace(provenance(n), forward=self._became.get(provenance(n).forward))
        for node in reversed(self._tracer.graph.nodes):
            if "provenance" in node.meta:
                break
            node.meta["provenance"] = found
            # A write to a view becomes views, the work itself, and then a scatter into the base.
            if isinstance(node.target, Operator) and not (n in self._became and node.target.is_view):
                self._became[n] = node
        return result
