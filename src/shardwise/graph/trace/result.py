"""The result of a capture: its graph, and the guards on the batches that it accepts."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np
import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx, nn

from shardwise._torch.tree import leaves_by_path, map_with_path
from shardwise._utils.overlap import check_overlaps
from shardwise.errors import UsageError
from shardwise.graph.trace.experts import name_experts
from shardwise.graph.trace.target import is_absent

# --- Guards on the batch ---


@dataclass(frozen=True)
class TensorGuard:
    """A tensor of the batch. Each size is a number, or the symbol of one that may vary."""

    shape: tuple[int | sympy.Expr, ...]
    dtype: torch.dtype
    requires_grad: bool


@dataclass(frozen=True)
class BatchGuards:
    """What tracing saw of the batch, and the conditions on its symbolic sizes that it relied on."""

    leaves: Mapping[str, Any]
    conditions: tuple[sympy.Basic, ...]
    # Evaluating the conditions takes milliseconds, and a run meets the same sizes again and again.
    _verdicts: dict[tuple[int, ...], str | None] = field(default_factory=dict, repr=False, compare=False)

    def objection(self, batch: Any) -> str | None:
        """Why the graph is not right for `batch`, or None if it is."""
        given = leaves_by_path(batch, "batch")
        if list(given) != list(self.leaves):  # in order, since the step may loop over them
            return f"it holds {', '.join(given)}, not {', '.join(self.leaves)}"
        sizes: dict[sympy.Expr, int] = {}
        for path, expected in self.leaves.items():
            value = given[path]
            if not isinstance(expected, TensorGuard):
                if not _matches_guard(value, expected):
                    return f"{path} is {value!r}, not {expected!r}"
            elif not isinstance(value, Tensor):
                return f"{path} is a {type(value).__name__}, not a tensor"
            elif value.dtype != expected.dtype:
                return f"{path} is {value.dtype}, not {expected.dtype}"
            elif value.requires_grad != expected.requires_grad:
                return f"{path} has requires_grad={value.requires_grad}"
            elif not _bind(value.shape, expected.shape, sizes):
                shape = ", ".join(str(size) if isinstance(size, int) else "any" for size in expected.shape)
                return f"{path} has shape {list(value.shape)}, not [{shape}]"
        key = tuple(sizes.values())
        if key not in self._verdicts:
            self._verdicts[key] = self._broken_condition(sizes)
        return self._verdicts[key]

    def _broken_condition(self, sizes: dict[sympy.Expr, int]) -> str | None:
        values = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        for condition in self.conditions:
            if condition.xreplace(values) != sympy.true:
                found = ", ".join(str(sizes[symbol]) for symbol in sorted(condition.free_symbols, key=str))
                return f"the graph needs {self._with_paths(condition)}, but has {found}"
        return None

    def _with_paths(self, condition: sympy.Basic) -> str:
        names = {
            size: sympy.Symbol(f"{path}.shape[{dim}]")
            for path, guard in self.leaves.items()
            if isinstance(guard, TensorGuard)
            for dim, size in enumerate(guard.shape)
            if not isinstance(size, int)
        }
        with sympy.evaluate(False):
            return str(condition.xreplace(names))


def guard_value(value: Any) -> Any:
    """The guard of a leaf that is not a tensor. A mutable one is copied, since the caller may refill it."""
    return value.copy() if isinstance(value, np.ndarray | set | bytearray) else value


def _bind(shape: torch.Size, pattern: tuple[int | sympy.Expr, ...], sizes: dict[sympy.Expr, int]) -> bool:
    return len(shape) == len(pattern) and all(
        size == (expected if isinstance(expected, int) else sizes.setdefault(expected, size))
        for size, expected in zip(shape, pattern, strict=True)
    )


def _matches_guard(value: Any, expected: Any) -> bool:
    if type(value) is not type(expected):
        return False
    if isinstance(value, np.ndarray):
        return value.dtype == expected.dtype and np.array_equal(value, expected)
    return value is expected or bool(value == expected)


# --- The captured step, and its replay on one device ---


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
    call: int = -1  # its place on a tape, if it came from one


def provenance(node: fx.Node) -> Provenance:
    """The provenance of any node of a captured graph."""
    found: Provenance = node.meta["provenance"]
    return found


def relink_provenance(graph: fx.Graph, successors: Mapping[fx.Node, fx.Node]) -> None:
    """After a rewrite, points each node at what its forward node became, or at None if that is gone."""
    alive = set(graph.nodes)
    for node in alive:
        if node.op != "output" and (forward := provenance(node).forward):
            forward = successors.get(forward, forward)
            node.meta["provenance"] = replace(provenance(node), forward=forward if forward in alive else None)


def outputs_of(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def replace_nodes(tree: Any, values: Mapping[fx.Node, Any]) -> Any:
    """A copy of `tree` with its value in place of each node."""
    return map_with_path(lambda _, leaf: values[leaf] if isinstance(leaf, fx.Node) else leaf, tree, "")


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
    guards: BatchGuards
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
                value = each.tensor if each.kind is Kind.OUTSIDE else _read_tensor(model, each.name)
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
        given = leaves_by_path(batch, "batch")
        name_experts(dict(model.named_modules()))

        def fetch(each: Input) -> Any:
            if each.kind is Kind.SEED:
                drawn = torch.randint(2**62, ()) if seed is None else torch.tensor(seed)
                return drawn.to(each.node.meta["val"].device)
            if each.kind is Kind.BATCH:
                return given[each.name]
            return _read_tensor(model, each.name) if each.kind in MODEL_STATE else each.tensor

        arguments = [fetch(each) for each in self.inputs]
        check_overlaps(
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
            values = dict(zip(outputs_of(self.graph), owned, strict=True))
            for each, tensor in zip(self.inputs, arguments, strict=True):
                if each.name in self.updates:
                    tensor.copy_(values[self.updates[each.name]])
        gradients = replace_nodes(self.gradients, values)
        return Replay(values[self.loss], gradients, replace_nodes(self.result, values))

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


def _read_tensor(model: nn.Module, name: str) -> Tensor | None:
    try:
        value = attrgetter(name)(model)
    except AttributeError:
        return None
    return value if isinstance(value, Tensor) else None
