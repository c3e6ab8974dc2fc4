"""What each variable may do: the user's pins, and the meaning of the axes `dp`, `fsdp` and `tp`."""

import enum
import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardwise.errors import UsageError
from shardwise.graph.ir import SUMMED, Op, Role, StepIR
from shardwise.graph.ir.batch_dim import RowSplit
from shardwise.layout import Mesh, Partial, Placement, Replicate, Shard
from shardwise.layout.placement import parse_placement
from shardwise.planner.folding import Folding, Variable, weights_behind
from shardwise.planner.space import Allowed

# --- Tensor parallelism ---

PlacementPredicate = Callable[[Sequence[Placement]], bool]
"""Whether a strategy's placements will do."""


class TensorAxis:
    """Tensor parallelism as constraints on a solve, so that it needs no table for each model.

    No matrix product is replicated or split by rows, and its weight is split with it. Norms are split by
    sequence, and the embedding and the loss by vocabulary (Korthikanti et al., 2022). Moving the least data
    then pairs column-parallel with row-parallel layers, and splits attention by heads.
    """

    def __init__(self, ir: StepIR) -> None:
        self._ir, self._behind = ir, weights_behind(ir)
        shapes = {name: spec.shape for name, spec in ir.parameters.items()}
        products = {index: op for index, op in enumerate(ir.ops) if op.signature.is_heavy}
        read = {self._behind.get(value) for op in products.values() for value in op.operands}
        self._matrices = {name for name in read if name and len(shapes[name]) > 1}
        looked_up = {self._behind.get(op.operands[0]) for op in ir.ops if op.signature.name == "embedding"}
        sizes = {name: math.prod(shapes[name]) for name in looked_up if name}
        self._vocabularies = {name for name, size in sizes.items() if size == max(sizes.values())}
        self._words = {shapes[name][:1] for name in self._vocabularies}
        self._loss = range(
            max((index for index, op in products.items() if not op.backward), default=0),
            min((index for index, op in products.items() if op.backward), default=len(ir.ops)),
        )

    def allowed(self, variable: Variable, by_rows: int | None) -> Allowed:
        """`by_rows` is the strategy that data parallelism would take."""
        options = {i: each.placements for i, each in enumerate(variable.signature.strategies) if i != by_rows}
        test = self._of_parameter(variable.names[0]) if variable.param else self._of_op(variable.ops[0])
        wanted = [index for index, placements in options.items() if test and test(placements)]
        return Allowed(tuple(wanted or options), (0,))

    def _of_parameter(self, name: str) -> PlacementPredicate | None:
        if name in self._vocabularies:
            return lambda placements: placements[1] == Shard(0)
        return has_shard if name in self._matrices else None

    def _of_op(self, index: int) -> PlacementPredicate | None:
        op = self._ir.ops[index]
        if op.role is not Role.COMPUTE:
            return None
        if op.signature.is_heavy or op.signature.name.startswith("embedding"):
            names = map(self._behind.get, op.operands)
            held = [
                at for at, name in enumerate(names) if name in self._matrices or name in self._vocabularies
            ]
            if held:
                return lambda placements: has_shard(placements[at] for at in held)
            return has_shard if op.signature.is_heavy else None
        if index in self._loss:
            for at, spec in enumerate(op.signature.tensors):
                if spec.ndim > 1 and spec.shape[-1:] in self._words:
                    return _splitting(at, spec.ndim - 1)
        return _splitting(op.signature.arity, 1) if self._is_norm(op) else None

    def _is_norm(self, op: Op) -> bool:
        """Whether it scales tokens by a weight, or finds the factor by which a norm scales them."""
        signature = op.signature
        if (
            op.backward
            or signature.arity == len(signature.tensors)
            or signature.tensors[signature.arity].ndim != 3
        ):
            return False
        pairs = zip(op.operands, signature.tensors, strict=False)
        has_gain = any(value in self._behind and spec.ndim == 1 for value, spec in pairs)
        return (
            signature.name == "rsqrt"
            or "norm" in signature.name
            or (signature.name == "mul.Tensor" and has_gain)
        )


def has_shard(placements: Iterable[Placement]) -> bool:
    return any(isinstance(each, Shard) for each in placements)


def _splitting(place: int, dim: int) -> PlacementPredicate:
    return lambda placements: isinstance(own := placements[place], Shard) and own.dim == dim


# --- Pins and presets ---

Pin = tuple[Placement | None, ...]
"""A layout in which None leaves an axis to the solver."""

_COMMA = re.compile(r",(?![^\[]*\])")


class Parallelism(enum.Enum):
    """What a preset does with an axis. The first four split the rows, at each stage of ZeRO."""

    DDP, ZERO1, ZERO2, ZERO3 = range(4)
    TENSOR = "tensor"


@dataclass(frozen=True)
class Constraints:
    uses: tuple[Parallelism, ...] = ()
    parameters: Mapping[str, Pin] = field(default_factory=dict)
    inputs: Pin | None = None

    def limits(self, folding: Folding, rows: RowSplit, mesh: Mesh) -> list[tuple[Allowed, ...]]:
        tensor = TensorAxis(folding.ir) if Parallelism.TENSOR in self.uses else None
        limits = []
        for variable in folding.variables:
            allowed = [Allowed(tuple(range(len(variable.signature.strategies))))] * len(mesh.shape)
            by_rows = rows.strategies.get(variable.ops[0]) if variable.ops else None
            for axis, use in enumerate(self.uses):
                if tensor and use is Parallelism.TENSOR:
                    allowed[axis] = tensor.allowed(variable, by_rows)
                else:
                    allowed[axis] = _by_rows(variable, by_rows, use, bool(rows.strategies))
            pin = self.parameters.get(variable.names[0]) if variable.names else None
            if variable.signature.role is Role.BATCH and variable.signature.tensors[0].shape:
                pin = self.inputs
            for axis, placement in enumerate(pin or ()):
                if placement is not None:
                    name = (variable.names or [folding.ir.ops[variable.ops[0]].name])[0]
                    allowed[axis] = _pinned(variable, name, allowed[axis], placement)
            for axis, size in enumerate(mesh.shape):
                if size == 1 and not (pin and pin[axis]):  # All strategies are the same there.
                    allowed[axis] = Allowed((0,))
            limits.append(tuple(allowed))
        return limits


def parse_pin(text: str | Sequence[str], mesh: Mesh, what: str) -> Pin:
    """From "S0,R", "(S0, *)" or a list of such placements."""
    parts = _COMMA.split(text.strip().removeprefix("(").removesuffix(")")) if isinstance(text, str) else text
    pin = tuple(None if str(part).strip() == "*" else parse_placement(str(part).upper()) for part in parts)
    if len(pin) != len(mesh.shape) or any(isinstance(each, Partial) for each in pin):
        raise UsageError(
            f"The pin of {what}, {text!r}, needs one of R, S0, S1... or * for each axis of the mesh {mesh}."
        )
    return pin


def match_pins(
    pins: Mapping[str, str | Sequence[str]], aliases: Mapping[str, Iterable[str]], mesh: Mesh
) -> dict[str, Pin]:
    """The pin of each parameter that a glob matches. `aliases` has all the names of each."""
    found: dict[str, tuple[str, Pin]] = {}
    for glob, text in pins.items():
        pin = parse_pin(text, mesh, repr(glob))
        names = [
            name for name, own in aliases.items() if any(fnmatch.fnmatchcase(each, glob) for each in own)
        ]
        if not names:
            some = ", ".join(list(aliases)[:3])
            raise UsageError(f"The pin {glob!r} matches no parameter. Their names are like {some}.")
        for name in names:
            other, earlier = found.get(name, (glob, pin))
            if any(a and b and a != b for a, b in zip(earlier, pin, strict=True)):
                raise UsageError(f"The pins {other!r} and {glob!r} give {name} different layouts. Drop one.")
            found[name] = (glob, tuple(a or b for a, b in zip(earlier, pin, strict=True)))
    return {name: pin for name, (_, pin) in found.items()}


def _pinned(variable: Variable, name: str, allowed: Allowed, pin: Placement) -> Allowed:
    """A parameter has the layout S0 in two ways: computed with in those shards, or unsharded as in ZeRO-3."""

    def matches(index: int) -> bool:
        own = variable.signature.strategies[index].outputs[0]
        if variable.param and index == SUMMED and pin == Shard(0) and variable.param.spec.shape:
            return 3 in allowed.stages
        return own == pin or (isinstance(own, Shard) and pin == Shard(own.dim))

    if not (strategies := tuple(filter(matches, allowed.strategies))):
        spec = variable.signature.tensors[-1]
        possible = ", ".join(
            dict.fromkeys(str(variable.signature.strategies[i].outputs[0]) for i in allowed.strategies)
        )
        raise UsageError(
            f"{name}, of shape {list(spec.shape)}, cannot be pinned as {pin}. It can be {possible}."
        )
    return Allowed(strategies, tuple(s for s in allowed.stages if (s == 3) != isinstance(pin, Replicate)))


def _by_rows(variable: Variable, by_rows: int | None, use: Parallelism, has_rows: bool) -> Allowed:
    if variable.param:
        frozen = not variable.param.trained and use is not Parallelism.ZERO3
        return Allowed((SUMMED,), (0 if frozen else int(use.value),))
    if by_rows is not None:
        return Allowed((by_rows,))
    strategies = enumerate(variable.signature.strategies)
    # A batch of one row has nothing to split by rows, and may use the axis in any way.
    return Allowed(tuple(i for i, s in strategies if not has_rows or not has_shard(s.placements)))
