"""Captures `loss_fn(model, batch)` and its backward pass."""

import copy
import functools
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge

from shardwise._torch import tracing
from shardwise._torch.autograd import gradient_hooks
from shardwise._torch.tracing import Fakes, Tape, tensor_tables
from shardwise._utils.tree import leaves_by_path, map_with_path
from shardwise.errors import ShardwiseWarning
from shardwise.graph.trace.composites import composites_for
from shardwise.graph.trace.diagnosis import Untraceable, explain
from shardwise.graph.trace.functionalize import functionalize_graph
from shardwise.graph.trace.guards import refusing_global_draws
from shardwise.graph.trace.record import (
    MODEL_STATE,
    Capture,
    Guards,
    Input,
    Kind,
    Labels,
    Phase,
    TensorGuard,
    Unread,
    guard_value,
    redirecting_cuda,
    target_of,
    traced_on,
)
from shardwise.graph.trace.recorder import NoBypass, Recorder, TracedInput
from shardwise.graph.trace.rng import counting_sites

# --- Preparing the model for the tracer, and restoring it ---


@dataclass(frozen=True, eq=False)
class TensorSlot:
    """One place where a module keeps a tensor."""

    kind: Kind
    name: str
    table: dict[str, Any]
    key: str


def tensor_slots(model: nn.Module) -> list[list[TensorSlot]]:
    """For each distinct tensor of the model, the places that hold it. Parameters come first."""
    modules = list(model.named_modules(remove_duplicate=False))
    found: dict[int, list[TensorSlot]] = {}
    for index, kind in enumerate(MODEL_STATE):
        for path, module in modules:
            table = tensor_tables(module)[index]
            for key, value in table.items():
                if isinstance(value, Tensor):
                    found.setdefault(id(value), []).append(TensorSlot(kind, _join(path, key), table, key))
    return list(found.values())


@contextmanager
def tracking_modules(model: nn.Module, running: list[str]) -> Iterator[None]:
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
            vars(module)["forward"] = _tracking_forward(module.forward, path, running)
        yield
        for path, module in modules.items():
            _warn_of_python_state(path, held[path], _module_state(module))
    finally:
        for path, module in modules.items():
            _refill(vars(module), attributes[path])
        for container, contents in containers:
            _refill(container, contents)


def _tracking_forward(forward: Callable[..., Any], path: str, running: list[str]) -> Callable[..., Any]:
    # Hooks would miss both `module.forward(x)` and the exception that ends a recomputation early.
    @functools.wraps(forward)
    def tracked(*args: Any, **kwargs: Any) -> Any:
        running.append(path)
        try:
            return forward(*args, **kwargs)
        finally:
            running.pop()

    return tracked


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


# --- The backward pass ---


def differentiate(loss: Tensor, recorder: Recorder) -> dict[str, Tensor | None]:
    """The gradient of each input that requires one, or None where the loss does not depend on it.

    This calls `backward`, and takes each gradient just before it would be added to `.grad`.
    `autograd.grad` would skip a reentrant checkpoint, whose weights autograd cannot see.
    """
    if loss.numel() != 1 or not loss.is_floating_point():
        raise Untraceable(
            f"the loss is {loss.dtype} of shape {list(loss.shape)}, not one real number", "Return a mean loss"
        )
    if not loss.requires_grad:
        raise Untraceable(
            "the loss depends on no trainable parameter", "Unfreeze one, or keep the loss out of `no_grad`"
        )
    for leaf in _autograd_leaves(loss):
        recorder.faked(leaf)  # a custom function may return a gradient for a tensor that it never read
    gradients: dict[str, Tensor | None] = {
        source.input.name: None for source in recorder.sources if source.input.requires_grad
    }

    def collect(source: TracedInput, leaf: Tensor, arrived: tuple[Tensor | None, ...]) -> tuple[None, ...]:
        name = source.input.name
        for gradient in arrived:
            if gradient is not None:
                _check_gradient(source, leaf, gradient)
                earlier = gradients[name]
                gradients[name] = gradient if earlier is None else earlier + gradient
        return (None,) * len(arrived)

    # Autograd sits above the recorder, so it knows the real tensors that the step reached directly.
    leaves = [(source, source.fake) for source in recorder.sources]
    leaves += [(source, source.real) for source in recorder.reached.values() if source.real is not None]
    with ExitStack() as hooks:
        with tracing.untraced():
            nodes = [
                (get_gradient_edge(leaf).node, source, leaf) for source, leaf in leaves if leaf.requires_grad
            ]
        for node, source, leaf in nodes:
            hooks.enter_context(node.register_prehook(partial(collect, source, leaf)))
        recorder.phase = Phase.BACKWARD
        tracing.run_backward(loss)
    return gradients


def _autograd_leaves(loss: Tensor) -> Iterator[Tensor]:
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if not node.next_functions and hasattr(node, "variable"):
                yield node.variable


def _check_gradient(source: TracedInput, leaf: Tensor, gradient: Tensor) -> None:
    name = source.input.name
    if gradient.is_sparse:
        raise Untraceable(f"the gradient of {name} is sparse", "Leave out `sparse=True`")
    if source.real is not None and not source.real.is_leaf and source.input.kind is not Kind.BATCH:
        raise Untraceable(
            f"a gradient flows into {name}, of shape {list(leaf.shape)}, which was computed before the step",
            "Compute it inside `loss_fn`, or detach it",
        )
    if leaf is source.real and source.input.kind is not Kind.OUTSIDE and gradient_hooks(leaf):
        raise Untraceable(
            f"{name} has a gradient hook and is read other than through the model",
            "Read it from the model that `loss_fn` is given",
        )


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
    target, labels = target_of(model, device), Labels()
    while True:
        step = _TracedStep(loss_fn, model, batch, gradients, symbolic, target, labels)
        try:
            with tracing.TURN, torch.inference_mode(False), torch.set_grad_enabled(gradients):
                with counting_sites(), refusing_global_draws(), composites_for(target):
                    traced = tracing.trace(step.run, step.fakes)
                if not labels.must_trace_again(failed=False):
                    return step.record(*functionalize_graph(traced, step.inputs, step.fakes))
        except Warning:  # one that the user's filters made an error
            raise
        except Exception as error:
            if not labels.must_trace_again(failed=True):
                raise explain(error) from error


class _TracedStep:
    """The function that is traced, and what it learns about its inputs and outputs."""

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Any],
        model: nn.Module,
        batch: Any,
        gradients: bool,
        symbolic: bool,
        target: torch.device,
        labels: Labels,
    ) -> None:
        self.target = target
        self.fakes = Fakes(symbolic)
        self.inputs: list[Input] = []
        self._loss_fn = loss_fn
        self._model = model
        self._batch = batch
        self._labels = labels
        self._with_gradients = gradients
        self._symbolic = symbolic
        self._device = traced_on(target)
        self._guards: dict[str, Any] = {}
        self._result: Any = None
        self._outputs: dict[tuple[str, str], Any] = {}  # by role and name

    def run(self, tape: Tape) -> Sequence[Any]:
        recorder = Recorder(tape, self.fakes, self._device)
        with tracking_modules(self._model, recorder.running):
            state = {self._fake_state(recorder, places): places for places in tensor_slots(self._model)}
            batch = map_with_path(
                lambda path, leaf: self._fake_batch_leaf(recorder, path, leaf), self._batch, "batch"
            )
            watch = NoBypass(recorder)
            with recorder, watch, redirecting_cuda(self.target):
                self._result = self._loss_fn(self._model, batch)
                returned = leaves_by_path(self._result, "result")
                loss = next(iter(returned.values()), None)
                if not isinstance(loss, Tensor):
                    raise Untraceable(
                        f"`loss_fn` returned {type(loss).__name__} for the loss", "Return a tensor first"
                    )
                gradients = differentiate(loss, recorder) if self._with_gradients else {}
            watch.raise_if_refused()
            traced = {path: leaf for path, leaf in returned.items() if isinstance(leaf, _TRACED)}
            updates = _updates(recorder, state)
        for role, values in (("result", traced), ("gradient", gradients), ("update", updates)):
            self._outputs |= {(role, name): recorder.faked(value) for name, value in values.items()}
        self.inputs = [source.input for source in recorder.sources]
        return [value for value in self._outputs.values() if value is not None]

    def _fake_state(self, recorder: Recorder, places: list[TensorSlot]) -> TracedInput:
        """Puts one fake tensor in all the places that hold one real tensor."""
        real = places[0].table[places[0].key]
        # `model.to(device)` moves no plain attribute.
        stays = places[0].kind is Kind.ATTRIBUTE and not real.is_meta
        fake = self._stand_in(real, real.shape, real.device if stays else self._device)
        for place in places:
            place.table[place.key] = fake
        return recorder.add(places[0].kind, [place.name for place in places], fake, real)

    def _fake_batch_leaf(self, recorder: Recorder, path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            given = self._labels.stand_in(path, leaf)
            self._guards[path] = guard_value(leaf) if given is leaf else Unread(type(leaf))
            return given
        # Broadcasting and contiguity treat 0 and 1 specially, so torch never lets them vary.
        sizes = [
            self.fakes.size(f"batch_{len(self._guards)}_{dim}", size)
            if self._symbolic and size > 1
            else (size, size)
            for dim, size in enumerate(leaf.shape)
        ]
        self._guards[path] = TensorGuard(tuple(symbol for _, symbol in sizes), leaf.dtype, leaf.requires_grad)
        fake = self._stand_in(leaf, [size for size, _ in sizes], self._device)
        return recorder.add(Kind.BATCH, [path], fake, leaf).fake

    def _stand_in(self, real: Tensor, shape: Sequence[Any], device: torch.device) -> Tensor:
        if real.layout != torch.strided or real.is_nested:
            raise Untraceable("the model or the batch holds a sparse or nested tensor", "Make it dense")
        fake = self.fakes.tensor(shape, real.dtype, device)
        tracing.imitate(real, fake)
        return fake

    def record(self, graph: fx.Graph, inputs: list[Input]) -> Capture:
        returned = iter(graph.output_node().args[0])  # type: ignore[arg-type]
        nodes: dict[str, dict[str, Any]] = {"result": {}, "gradient": {}, "update": {}}
        for (role, name), value in self._outputs.items():
            nodes[role][name] = None if value is None else next(returned)
        result = map_with_path(nodes["result"].get, self._result, "result")
        inputs = _drop_unread(graph, inputs, nodes)
        (_, loss), *extras = nodes["result"].items()
        return Capture(
            graph=graph,
            inputs=tuple(inputs),
            loss=loss,
            extras=MappingProxyType({path: node for path, node in extras if isinstance(node, fx.Node)}),
            gradients=MappingProxyType(nodes["gradient"]),
            updates=MappingProxyType(nodes["update"]),
            result=result,
            guards=Guards(
                MappingProxyType(self._guards), tuple(self.fakes.assumptions()), bool(self._labels.read)
            ),
            training=MappingProxyType({name: each.training for name, each in self._model.named_modules()}),
            device=self.target,
        )


def _updates(recorder: Recorder, state: dict[TracedInput, list[TensorSlot]]) -> dict[str, Tensor]:
    """The final value of each input that was written in place, or replaced on its module."""
    updates = {}
    for source in recorder.sources:
        name, val = source.input.name, source.input.node.meta["val"]
        held = [place.table.get(place.key) for place in state.get(source, ())] or [source.fake]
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


def _drop_unread(graph: fx.Graph, inputs: list[Input], nodes: dict[str, dict[str, Any]]) -> list[Input]:
    """Parameters, buffers and the batch are always inputs. The rest are only if the graph uses them."""
    kept = []
    for each in inputs:
        used = each.node.users or each.name in nodes["update"] or nodes["gradient"].get(each.name)
        if used or each.kind in (Kind.PARAMETER, Kind.BUFFER, Kind.BATCH):
            kept.append(each)
        else:
            graph.erase_node(each.node)
            nodes["gradient"].pop(each.name, None)
    return kept
