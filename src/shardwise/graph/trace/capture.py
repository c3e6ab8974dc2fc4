"""Captures `loss_fn(model, batch)` and its backward pass.

The model's tensors are swapped for fake ones, the step is traced, and the trace is functionalized.
"""

import copy
import functools
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardwise._torch import tracing
from shardwise._torch.operators import Operator, fake_arguments, mutates, written_tensors
from shardwise._torch.tracing import Fakes, Tracer, tensor_tables
from shardwise._torch.tree import leaves_by_path, map_with_path
from shardwise._utils.wrap_forward import Forward, Override
from shardwise.errors import ShardwiseWarning
from shardwise.graph.trace.diagnosis import Untraceable, explain
from shardwise.graph.trace.guards import refusing_global_draws
from shardwise.graph.trace.recorder import NoBypass, Recorder, TracedInput, differentiate
from shardwise.graph.trace.result import (
    MODEL_STATE,
    BatchGuards,
    Capture,
    Input,
    Kind,
    LazyLists,
    Provenance,
    TensorGuard,
    Unread,
    guard_value,
    outputs_of,
    provenance,
    relink_provenance,
)
from shardwise.graph.trace.rng import counting_sites
from shardwise.graph.trace.target import composites_for, redirecting_cuda, target_of, traced_on

# --- Preparing the model for the tracer, and restoring it ---


@dataclass(frozen=True, eq=False)
class _TensorSlot:
    """One place where a module keeps a tensor."""

    kind: Kind
    name: str
    table: dict[str, Any]
    key: str


def _tensor_slots(model: nn.Module) -> list[list[_TensorSlot]]:
    """For each distinct tensor of the model, the slots that hold it. Parameters come first."""
    modules = list(model.named_modules(remove_duplicate=False))
    found: dict[int, list[_TensorSlot]] = {}
    for index, kind in enumerate(MODEL_STATE):
        for path, module in modules:
            table = tensor_tables(module)[index]
            for key, value in table.items():
                if isinstance(value, Tensor):
                    found.setdefault(id(value), []).append(_TensorSlot(kind, _join(path, key), table, key))
    return list(found.values())


@contextmanager
def _tracking_modules(model: nn.Module, running: list[str]) -> Iterator[None]:
    """Keeps the paths of the modules being run in `running`. Undoes every change to the modules.

    Without that, the fake tensors that a forward pass caches would stay in the real model.
    """
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise Untraceable(f"{path or 'the model'} is TorchScript", "Use the module that it was made from")
    attributes = {path: dict(vars(module)) for path, module in modules.items()}
    held = {path: _module_state(module) for path, module in modules.items()}
    containers = [
        (value, copy.copy(value))
        for before in attributes.values()
        for value in before.values()
        if type(value) in (dict, OrderedDict, defaultdict, list, deque, set)
    ]
    try:
        for path, module in modules.items():
            Override(module, functools.partial(_tracked, path, running))
        yield
        for path, module in modules.items():
            _warn_of_python_state(path, held[path], _module_state(module))
    finally:
        for path, module in modules.items():
            _refill(vars(module), attributes[path])
        for container, contents in containers:
            _refill(container, contents)


def _tracked(
    path: str, running: list[str], _: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Hooks would miss both `module.forward(x)` and the exception that ends a recomputation early."""
    running.append(path)
    try:
        return forward(*args, **kwargs)
    finally:
        running.pop()


def _warn_of_python_state(path: str, before: dict[str, Any], after: dict[str, Any]) -> None:
    """A step counter or a tensor made on first use would stay as it is now, for every later step."""
    for key, new in after.items():
        old = before.get(key)
        counted = isinstance(old, int | float) and new is not old and (type(new), new) != (type(old), old)
        if counted or (old is None and isinstance(new, Tensor)):
            warnings.warn(
                f"The step sets the attribute {_join(path, key)}, which a captured graph will not do. "
                f'If later steps read it, make it a buffer from the start, or use strategy="zero3".',
                ShardwiseWarning,
                stacklevel=1,
            )


def _module_state(module: nn.Module) -> dict[str, Any]:
    return {key: value for table in tensor_tables(module) for key, value in table.items()}


def _refill(container: Any, contents: Any) -> None:
    if container or contents:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


# --- Capture ---

_TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def capture(
    loss_fn: Callable[[Any, Any], Any],
    model: nn.Module,
    batch: Any,
    *,
    gradients: bool = True,
    symbolic: bool = False,
    device: torch.device | str | None = None,
) -> Capture:
    """One graph of `loss_fn(model, batch)` and its backward pass.

    Only shapes and types are read, so the model and the batch may be on `meta`. Neither changes.

    Args:
        loss_fn: Returns the loss, or containers whose first leaf is the loss.
        gradients: False captures only the forward pass, as under `torch.no_grad()`.
        symbolic: Lets the sizes of the batch's tensors vary, as far as `Capture.accepts` allows.
        device: The target. By default the model's device, or the CPU for a model on `meta`.
    """
    target = target_of(model, device)
    lists = LazyLists()
    while True:
        step = _TracedStep(loss_fn, model, batch, gradients, Fakes(symbolic), target, lists)
        try:
            with tracing.TRACE_LOCK, torch.inference_mode(False), torch.set_grad_enabled(gradients):
                with counting_sites(), refusing_global_draws(), composites_for(target):
                    traced = tracing.trace(step.run, step.fakes)
                if not lists.must_trace_again(failed=False):
                    return step.finish(*_pure_graph(traced, step.inputs, step.fakes))
        except Warning:  # one that the user's filters made an error
            raise
        except Exception as error:
            if not lists.must_trace_again(failed=True):
                raise explain(error) from error


@dataclass(eq=False)
class _TracedStep:
    """The function that is traced, and what it learns about its inputs and outputs."""

    loss_fn: Callable[[Any, Any], Any]
    model: nn.Module
    batch: Any
    with_gradients: bool
    fakes: Fakes
    target: torch.device
    lists: LazyLists
    inputs: list[Input] = field(default_factory=list)
    guards: dict[str, Any] = field(default_factory=dict)  # of each of the batch's leaves
    result: Any = None
    outputs: list[dict[str, Any]] = field(default_factory=list)  # the result's tensors, gradients and updates

    def run(self, tracer: Tracer) -> Sequence[Any]:
        recorder = Recorder(tracer, self.fakes, traced_on(self.target))
        with _tracking_modules(self.model, recorder.running):
            state = {self._fake_state(recorder, slots): slots for slots in _tensor_slots(self.model)}
            batch = map_with_path(functools.partial(self._fake_batch_leaf, recorder), self.batch, "batch")
            no_bypass = NoBypass(recorder)
            with recorder, no_bypass, redirecting_cuda(self.target):
                self.result = self.loss_fn(self.model, batch)
                returned = leaves_by_path(self.result, "result")
                loss = next(iter(returned.values()), None)
                if not isinstance(loss, Tensor):
                    raise Untraceable(
                        f"`loss_fn` returned {type(loss).__name__} for the loss", "Return a tensor first"
                    )
                gradients = differentiate(loss, recorder) if self.with_gradients else {}
            no_bypass.raise_if_refused()
            traced = {path: leaf for path, leaf in returned.items() if isinstance(leaf, _TRACED)}
            updates = _updates(recorder, state)
        for values in (traced, gradients, updates):
            self.outputs.append({name: recorder.faked(value) for name, value in values.items()})
        self.inputs = [source.input for source in recorder.sources]
        return [value for values in self.outputs for value in values.values() if value is not None]

    def _fake_state(self, recorder: Recorder, slots: list[_TensorSlot]) -> TracedInput:
        """Puts one fake tensor in all the slots that hold one real tensor."""
        real = slots[0].table[slots[0].key]
        # `model.to(device)` moves no plain attribute.
        stays = slots[0].kind is Kind.ATTRIBUTE and not real.is_meta
        fake = self._stand_in(real, real.shape, real.device if stays else traced_on(self.target))
        for slot in slots:
            slot.table[slot.key] = fake
        return recorder.add(slots[0].kind, [slot.name for slot in slots], fake, real)

    def _fake_batch_leaf(self, recorder: Recorder, path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            given = self.lists.stand_in(path, leaf)
            self.guards[path] = guard_value(leaf) if given is leaf else Unread(type(leaf))
            return given
        # Broadcasting and contiguity treat 0 and 1 specially, so torch never lets them vary.
        sizes = [
            self.fakes.size(f"batch_{len(self.guards)}_{dim}", size)
            if self.fakes.symbolic and size > 1
            else (size, size)
            for dim, size in enumerate(leaf.shape)
        ]
        self.guards[path] = TensorGuard(tuple(symbol for _, symbol in sizes), leaf.dtype, leaf.requires_grad)
        fake = self._stand_in(leaf, [size for size, _ in sizes], traced_on(self.target))
        return recorder.add(Kind.BATCH, [path], fake, leaf).fake

    def _stand_in(self, real: Tensor, shape: Sequence[Any], device: torch.device) -> Tensor:
        if real.layout != torch.strided or real.is_nested:
            raise Untraceable("the model or the batch holds a sparse or nested tensor", "Make it dense")
        fake = self.fakes.tensor(shape, real.dtype, device)
        tracing.copy_metadata(real, fake)
        return fake

    def finish(self, graph: fx.Graph, inputs: list[Input]) -> Capture:
        nodes = iter(outputs_of(graph))
        traced: list[dict[str, Any]] = [
            {name: None if value is None else next(nodes) for name, value in values.items()}
            for values in self.outputs
        ]
        returned, gradients, updates = traced
        (_, loss), *extras = returned.items()
        guards = BatchGuards(MappingProxyType(self.guards), self.fakes.assumptions(), bool(self.lists.read))
        return Capture(
            graph=graph,
            inputs=_drop_unread(graph, inputs, gradients, updates),
            loss=loss,
            extras=MappingProxyType({path: node for path, node in extras if isinstance(node, fx.Node)}),
            gradients=MappingProxyType(gradients),
            updates=MappingProxyType(updates),
            result=map_with_path(returned.get, self.result, "result"),
            guards=guards,
            training=MappingProxyType({name: each.training for name, each in self.model.named_modules()}),
            device=self.target,
        )


def _updates(recorder: Recorder, state: dict[TracedInput, list[_TensorSlot]]) -> dict[str, Tensor]:
    """The final value of each input that was written in place, or replaced on its module."""
    updates = {}
    for source in recorder.sources:
        name, val = source.input.name, source.input.node.meta["val"]
        held = [slot.table.get(slot.key) for slot in state.get(source, ())] or [source.fake]
        final = held[0]
        if all(each is source.fake for each in held) and not recorder.wrote(source):
            continue
        if source.input.kind is Kind.ATTRIBUTE and not source.input.node.users:
            continue  # a value stored for outside code to read, or a weight that each call derives again
        alike = isinstance(final, Tensor) and (final.shape, final.dtype) == (val.shape, val.dtype)
        if not alike or any(each is not final for each in held):
            raise Untraceable(
                f"the step changes the shape, type or ties of {name}", "Write to it only with `copy_`"
            )
        updates[name] = final
    return updates  # type: ignore[return-value]


def _drop_unread(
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


# --- Functionalization: from a raw trace to a graph of pure operators, with no dead code ---

aten = torch.ops.aten

# Without autograd and without mutation, these do nothing.
_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh_copy.default)


def _pure_graph(
    traced: fx.GraphModule, inputs: Sequence[Input], fakes: Fakes
) -> tuple[fx.Graph, list[Input]]:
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
