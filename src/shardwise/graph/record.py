"""What capture yields, and how to run it on one device."""

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardwise.errors import UsageError
from shardwise.graph.guards import Guards
from shardwise.graph.target import is_absent
from shardwise.graph.tree import leaves, map_leaves


class Kind(enum.StrEnum):
    """Where an input of the graph comes from."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"  # a tensor on a module that is neither of those
    BATCH = "batch"
    OUTSIDE = "outside"  # any other tensor that the step reads, such as one that `loss_fn` closes over
    CONSTANT = "constant"  # made by `torch.tensor(...)` during the step
    SEED = "seed"  # of every random site


MODEL_STATE = (Kind.PARAMETER, Kind.BUFFER, Kind.ATTRIBUTE)


class Phase(enum.StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"


@dataclass(frozen=True)
class Provenance:
    """Where a node came from."""

    module: str  # as in `named_modules()`; empty for the model itself and for `loss_fn`
    phase: Phase = Phase.FORWARD
    forward: fx.Node | None = None  # the node that this one differentiates
    recomputed: bool = False  # forward work that the model's own checkpointing repeats in backward


def provenance(node: fx.Node) -> Provenance:
    """The provenance of any node of a captured graph."""
    found: Provenance = node.meta["provenance"]
    return found


@dataclass(frozen=True, eq=False)
class Input:
    """One placeholder. Tied weights are one input with several names."""

    kind: Kind
    names: tuple[str, ...]
    node: fx.Node
    requires_grad: bool = False
    tensor: Tensor | None = field(default=None, repr=False)  # of an outside tensor or a constant

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass(frozen=True)
class Replay:
    """The values of one step. `result` is what `loss_fn` returned, in its own containers."""

    loss: Tensor
    gradients: Mapping[str, Tensor | None]
    result: Any


@dataclass(frozen=True, eq=False)
class Capture:
    """One step as a graph of pure operators. Passes that rewrite it work on a copy of the graph."""

    graph: fx.Graph = field(repr=False)
    inputs: tuple[Input, ...]  # in the order of the placeholders
    loss: fx.Node
    extras: Mapping[str, fx.Node]  # the other tensors and sizes that `loss_fn` returns, by path
    gradients: Mapping[str, fx.Node | None]  # of each input that requires one; None if the loss ignores it
    updates: Mapping[str, fx.Node]  # the new value of each input that the step writes to
    result: Any  # what `loss_fn` returns, with nodes for its tensors
    guards: Guards
    training: Mapping[str, bool] = field(repr=False)  # each module's flag
    device: torch.device  # the target, which this machine need not have

    def inputs_of(self, kind: Kind) -> dict[str, Input]:
        return {each.name: each for each in self.inputs if each.kind is kind}

    def accepts(self, batch: Any) -> bool:
        """Whether the graph is right for `batch`. `guards.objection(batch)` says why not."""
        return self.guards.objection(batch) is None

    def outdated_by(self, model: nn.Module) -> str | None:
        """How `model` differs from the one captured, other than in values, or None if it does not."""
        training = {name: module.training for name, module in model.named_modules()}
        for name in sorted(training.keys() | self.training.keys()):
            if name not in training or name not in self.training:
                return f"module {name!r} was added or removed"
            if training[name] != self.training[name]:
                return f"{name or 'the model'} has training={training[name]}"
        parameters = self.inputs_of(Kind.PARAMETER)
        if changed := dict(model.named_parameters()).keys() ^ parameters.keys():
            return f"parameter {min(changed)} was added, removed, tied or untied"
        for each in self.inputs:
            if each.kind in (*MODEL_STATE, Kind.OUTSIDE):
                value = each.tensor if each.kind is Kind.OUTSIDE else _read(model, each.name)
                before = each.node.meta["val"]
                if value is None or (value.shape, value.dtype) != (before.shape, before.dtype):
                    return f"{each.name} is no longer {before.dtype} of shape {list(before.shape)}"
                if self.gradients and value.requires_grad != each.requires_grad:
                    return f"{each.name} has requires_grad={value.requires_grad}"
        return None

    def arguments(self, model: nn.Module, batch: Any, seed: int | None = None) -> list[Tensor]:
        """The tensor for each of `inputs`. With no `seed`, a random step draws one from torch."""
        if reason := self.guards.objection(batch):
            raise UsageError(f"The graph was captured for another batch: {reason}. Capture it again.")
        if reason := self.outdated_by(model):
            raise UsageError(f"The model has changed since it was captured: {reason}. Capture it again.")
        given = leaves(batch, "batch")

        def fetch(each: Input) -> Any:
            if each.kind is Kind.SEED:
                drawn = torch.randint(2**62, ()) if seed is None else torch.tensor(seed)
                return drawn.to(each.node.meta["val"].device)
            if each.kind is Kind.BATCH:
                return given[each.name]
            return _read(model, each.name) if each.kind in MODEL_STATE else each.tensor

        arguments = [fetch(each) for each in self.inputs]
        _check_overlaps(
            {each.name: tensor for each, tensor in zip(self.inputs, arguments, strict=True)}, self.updates
        )
        return arguments

    def replay(self, model: nn.Module, batch: Any, seed: int | None = None) -> Replay:
        """Runs the step. Like eager code it writes to buffers, but it leaves `.grad` alone."""
        arguments = self.arguments(model, batch, seed)
        self._check_devices(arguments)
        # The graph already holds any casts that autocast made.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            interpreter = fx.Interpreter(nn.Module(), graph=self.graph)
            interpreter.extra_traceback = False
            returned = interpreter.run(*map(_as_traced, arguments))
            # Outputs may share memory with each other and with inputs that are about to be written.
            owned = [value.clone() if isinstance(value, Tensor) else value for value in returned]
            values = dict(zip(self.graph.output_node().args[0], owned, strict=True))  # type: ignore[arg-type]
            for each, tensor in zip(self.inputs, arguments, strict=True):
                if each.name in self.updates:
                    tensor.copy_(values[self.updates[each.name]])

        def fill(_: str, leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, fx.Node) else leaf

        gradients = map_leaves(fill, self.gradients, "")
        return Replay(values[self.loss], gradients, map_leaves(fill, self.result, ""))

    def _check_devices(self, arguments: list[Tensor]) -> None:
        if is_absent(self.device):
            raise UsageError(
                "This graph was captured for cuda on a machine without it, so it serves only for "
                "planning. Capture it again on the machine that runs it."
            )
        for each, tensor in zip(self.inputs, arguments, strict=True):
            if tensor.device != (expected := each.node.meta["val"].device):
                raise UsageError(
                    f"{each.name} is on {tensor.device}, but the graph was captured for {expected}. "
                    f"Move it there before replaying."
                )


def _as_traced(tensor: Tensor) -> Tensor:
    """The graph's views assume that each input is contiguous, and starts where its storage does."""
    tensor = tensor.detach().contiguous()
    return tensor.clone() if tensor.storage_offset() else tensor


def _check_overlaps(tensors: Mapping[str, Tensor], written: Collection[str]) -> None:
    """In the graph inputs are apart, so a write to one would not show in another."""
    sharing = defaultdict(list)
    for name, tensor in tensors.items():
        sharing[tensor.untyped_storage()].append(name)
    for name in written:
        mine = _extent(tensors[name])
        for other in sharing[tensors[name].untyped_storage()]:
            theirs = _extent(tensors[other])
            if other != name and max(mine.start, theirs.start) < min(mine.stop, theirs.stop):
                raise UsageError(
                    f"The step writes to {name}, which shares memory with {other}. Clone one of them."
                )


def _extent(tensor: Tensor) -> range:
    """The bytes of its storage that a tensor spans."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + (last + 1) * tensor.element_size() if tensor.numel() else start)


def _read(model: nn.Module, name: str) -> Tensor | None:
    try:
        value = attrgetter(name)(model)
    except AttributeError:
        return None
    return value if isinstance(value, Tensor) else None
