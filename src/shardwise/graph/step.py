"""Captures `loss_fn(model, batch)` and its backward pass."""

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardwise._torch import tracing
from shardwise._torch.tracing import Fakes, Tape
from shardwise.graph.backward import differentiate
from shardwise.graph.composites import composites_for
from shardwise.graph.diagnosis import Untraceable, explain
from shardwise.graph.draws import refusing_global_draws
from shardwise.graph.guards import Guards, TensorGuard, frozen
from shardwise.graph.keying import counting_sites
from shardwise.graph.labels import Labels, Unread
from shardwise.graph.purify import purify
from shardwise.graph.record import Capture, Input, Kind
from shardwise.graph.recorder import NoBypass, Recorder, Source
from shardwise.graph.state import Slot, borrowed, slots
from shardwise.graph.target import standing_in, target_of, traced_on
from shardwise.graph.tree import leaves, map_leaves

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
        step = _Step(loss_fn, model, batch, gradients, symbolic, target, labels)
        try:
            with tracing.TURN, torch.inference_mode(False), torch.set_grad_enabled(gradients):
                with counting_sites(), refusing_global_draws(), composites_for(target):
                    traced = tracing.trace(step.run, step.fakes)
                if not labels.must_trace_again(failed=False):
                    return step.record(*purify(traced, step.inputs, step.fakes))
        except Warning:  # one that the user's filters made an error
            raise
        except Exception as error:
            if not labels.must_trace_again(failed=True):
                raise explain(error) from error


class _Step:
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
        with borrowed(self._model, recorder.running):
            state = {self._lend(recorder, places): places for places in slots(self._model)}
            batch = map_leaves(lambda path, leaf: self._feed(recorder, path, leaf), self._batch, "batch")
            watch = NoBypass(recorder)
            with recorder, watch, standing_in(self.target):
                self._result = self._loss_fn(self._model, batch)
                returned = leaves(self._result, "result")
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

    def _lend(self, recorder: Recorder, places: list[Slot]) -> Source:
        """Puts one fake tensor in all the places that hold one real tensor."""
        real = places[0].table[places[0].key]
        # `model.to(device)` moves no plain attribute.
        stays = places[0].kind is Kind.ATTRIBUTE and not real.is_meta
        fake = self._stand_in(real, real.shape, real.device if stays else self._device)
        for place in places:
            place.table[place.key] = fake
        return recorder.add(places[0].kind, [place.name for place in places], fake, real)

    def _feed(self, recorder: Recorder, path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            given = self._labels.stand_in(path, leaf)
            self._guards[path] = frozen(leaf) if given is leaf else Unread(type(leaf))
            return given
        # Broadcasting and contiguity treat 0 and 1 apart, so torch never lets them vary.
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
        result = map_leaves(nodes["result"].get, self._result, "result")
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


def _updates(recorder: Recorder, state: dict[Source, list[Slot]]) -> dict[str, Tensor]:
    """The final value of each input that was written in place, or replaced on its module."""
    updates = {}
    for source in recorder.sources:
        name, val = source.input.name, source.input.node.meta["val"]
        held = [place.table.get(place.key) for place in state.get(source, ())] or [source.fake]
        final = held[0]
        if all(each is source.fake for each in held) and not recorder.wrote(source):
            continue
        if source.input.kind is Kind.ATTRIBUTE and not source.input.node.users:
            continue  # a note for someone else to read, or a weight that each call derives anew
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
