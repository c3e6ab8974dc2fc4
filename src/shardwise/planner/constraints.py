"""What each variable may do: the user's pins, and the meaning of the named axes."""

import enum
import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardwise.errors import PlanError, UsageError
from shardwise.graph.ir import ATTENTION, EXPERTS, SUMMED, Op, Role, StepIR
from shardwise.graph.ir.batch_dim import RowSplit
from shardwise.layout import Mesh, Partial, Placement, Replicate, Shard
from shardwise.layout.placement import parse_placement
from shardwise.planner.folding import Folding, Variable, weights_behind
from shardwise.planner.space import Allowed
from shardwise.rules.strategy import Strategy, nests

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
        signature = variable.signature
        options = {
            i: each.placements
            for i, each in enumerate(signature.strategies)
            if i != by_rows and (not each.exchanges or signature.exchange.kind.axis == "tp")
        }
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


# --- Expert parallelism ---


class ExpertAxis:
    """Splits the rows as ZeRO-3 does, except that experts stay on their own ranks, and tokens go to them."""

    def __init__(self, ir: StepIR) -> None:
        behind, calls = weights_behind(ir), [op for op in ir.ops if op.signature.name.startswith(EXPERTS)]
        if not calls:
            raise PlanError(
                "ep= splits experts, and the step calls none that it knows. Stack your own in a subclass of "
                "sw.Experts, or use fsdp= for that axis."
            )
        self._stacks = {
            behind[value]
            for op in calls
            for strategy in op.signature.strategies
            for value, placement in zip(op.operands, strategy.inputs, strict=True)
            if strategy.exchanges and value in behind and placement == Shard(0)
        }

    def allowed(self, variable: Variable, by_rows: int | None) -> Allowed:
        strategies = dict(enumerate(variable.signature.strategies))
        if variable.param:
            if variable.names[0] not in self._stacks:
                return Allowed((SUMMED,), (3,))
            return Allowed(tuple(i for i, each in strategies.items() if each.outputs == (Shard(0),)))
        if by_rows is not None:
            tokens = strategies[by_rows].placements[0]
            alike = {i: each for i, each in strategies.items() if each.exchanges and each.inputs[0] == tokens}
            strategies = {by_rows: strategies[by_rows]} | alike
        is_experts = variable.signature.name.startswith(EXPERTS)
        wanted = [i for i, each in strategies.items() if each.exchanges == is_experts]
        return Allowed(tuple(wanted or strategies))


# --- Context parallelism ---


class ContextAxis:
    """Splits each row, and no weight. The state is sharded as along the rows' axis, or else as by ZeRO-3.

    Every product must be split, and with its weight whole that leaves only the sequence. Moving the least
    data then keeps the other operators split too. Attention has all of the sequence for some heads, after an
    all-to-all (Jacobs et al., 2023), or else passes the keys round a ring.
    """

    def __init__(self, ir: StepIR, ranks: int, zero: int) -> None:
        """`ranks` is how many are to share the heads, with those of tensor parallelism."""
        self._ir, self._behind, self._ranks, self._zero = ir, weights_behind(ir), ranks, zero

    def allowed(self, variable: Variable, by_rows: int | None) -> Allowed:
        if variable.param:
            return Allowed((SUMMED,), (self._zero,))
        op, signature = self._ir.ops[variable.ops[0]], variable.signature
        rows = signature.strategies[by_rows or 0].placements
        weights = [at for at, value in enumerate(op.operands) if value in self._behind]
        options = {
            i: each
            for i, each in enumerate(signature.strategies)
            if all(map(nests, signature.tensors, rows, each.placements))
            and not has_shard(each.inputs[at] for at in weights)
            and (by_rows is None or i != by_rows)
        }
        wanted = [i for i, each in options.items() if signature.is_heavy and has_shard(each.placements)]
        if signature.name.startswith(ATTENTION):
            wanted = self._of_attention(op, options) or wanted
        return Allowed(tuple(wanted or options))

    def _of_attention(self, op: Op, options: Mapping[int, Strategy]) -> list[int]:
        """Split by heads, each rank would need all of a mask that has a row for each query."""
        assert op.signature.rule is not None
        call = op.signature.rule.call
        mask = call.named.get("attn_mask") or call.named.get("attn_bias")
        has_rows = mask is not None and mask.shape[-2:-1] not in ((), (1,))
        heads = [i for i, each in options.items() if each.split and each.split.factor == "h"]
        ring = [i for i, each in options.items() if each.exchanges]
        do_heads_suffice = call["key"].shape[1] % self._ranks == 0 and not has_rows
        return (heads or ring) if do_heads_suffice else (ring or heads)


# --- Pins and presets ---

Pin = tuple[Placement | None, ...]
"""A layout in which None leaves an axis to the solver."""

_COMMA = re.compile(r",(?![^\[]*\])")


class Parallelism(enum.Enum):
    """What a preset does with an axis. The first four split only the rows, at each stage of ZeRO.

    `DP` and `FSDP` are a graph strategy's axes at stages 0 and 3. Given one row, they may split anything.
    """

    DDP, ZERO1, ZERO2, ZERO3 = range(4)
    DP, FSDP, TENSOR, EXPERT, CONTEXT = "dp", "fsdp", "tensor", "expert", "context"


@dataclass(frozen=True)
class Constraints:
    uses: tuple[Parallelism, ...] = ()
    parameters: Mapping[str, Pin] = field(default_factory=dict)
    inputs: Pin | None = None

    def limits(self, folding: Folding, rows: RowSplit, mesh: Mesh) -> list[tuple[Allowed, ...]]:
        solved, limits = self._solved_axes(folding.ir, mesh), []
        for variable in folding.variables:
            allowed = [Allowed(tuple(range(len(variable.signature.strategies))))] * len(mesh.shape)
            by_rows = rows.strategies.get(variable.ops[0]) if variable.ops else None
            for axis, use in enumerate(self.uses):
                if use in solved:
                    allowed[axis] = solved[use].allowed(variable, by_rows)
                else:
                    allowed[axis] = _by_rows(variable, by_rows, use, has_rows=bool(rows.strategies))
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

    def _solved_axes(
        self, ir: StepIR, mesh: Mesh
    ) -> dict[Parallelism, TensorAxis | ExpertAxis | ContextAxis]:
        sizes = dict(zip(self.uses, mesh.shape, strict=False))
        zero = next((stage for stage in (1, 2) if Parallelism(stage) in sizes), 3)
        makers: dict[Parallelism, Callable[[], TensorAxis | ExpertAxis | ContextAxis]] = {
            Parallelism.TENSOR: lambda: TensorAxis(ir),
            Parallelism.EXPERT: lambda: ExpertAxis(ir),
            Parallelism.CONTEXT: lambda: ContextAxis(
                ir, sizes[Parallelism.CONTEXT] * sizes.get(Parallelism.TENSOR, 1), zero
            ),
        }
        return {use: make() for use, make in makers.items() if use in sizes}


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


_GRAPH_STAGES = {Parallelism.DP: 0, Parallelism.FSDP: 3}


def _by_rows(variable: Variable, by_rows: int | None, use: Parallelism, *, has_rows: bool) -> Allowed:
    if variable.param:
        stage = _GRAPH_STAGES[use] if use in _GRAPH_STAGES else int(use.value)
        return Allowed((SUMMED,), (stage if variable.param.trained or stage == 3 else 0,))
    if by_rows is not None:
        return Allowed((by_rows,))
    strategies, is_free = enumerate(variable.signature.strategies), use in _GRAPH_STAGES and not has_rows
    return Allowed(tuple(i for i, each in strategies if is_free or not has_shard(each.placements)))
