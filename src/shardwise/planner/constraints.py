"""What each variable may do: the user's pins, and the meaning of a preset's axes."""

import enum
import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardwise.errors import UsageError
from shardwise.flow import Role
from shardwise.flow.flow import SUMMED
from shardwise.flow.rows import RowSplit
from shardwise.layout import Mesh, Partial, Placement, Replicate, Shard
from shardwise.layout.placement import parse_placement
from shardwise.planner.folding import Folding, Variable
from shardwise.planner.space import Allowed
from shardwise.planner.tensor_parallel import TensorAxis, splits

Pin = tuple[Placement | None, ...]
"""A layout in which None leaves an axis to the solver."""

_COMMA = re.compile(r",(?![^\[]*\])")


class Use(enum.Enum):
    """What a preset does with an axis. The first four split the rows, at each stage of ZeRO."""

    DDP, ZERO1, ZERO2, ZERO3 = range(4)
    TENSOR = "tensor"


@dataclass(frozen=True)
class Constraints:
    uses: tuple[Use, ...] = ()
    parameters: Mapping[str, Pin] = field(default_factory=dict)
    inputs: Pin | None = None

    def limits(self, folding: Folding, rows: RowSplit, mesh: Mesh) -> list[tuple[Allowed, ...]]:
        tensor = TensorAxis(folding.flow) if Use.TENSOR in self.uses else None
        limits = []
        for variable in folding.variables:
            allowed = [Allowed(tuple(range(len(variable.form.strategies))))] * len(mesh.shape)
            by_rows = rows.strategies.get(variable.ops[0]) if variable.ops else None
            for axis, use in enumerate(self.uses):
                if tensor and use is Use.TENSOR:
                    allowed[axis] = tensor.allowed(variable, by_rows)
                else:
                    allowed[axis] = _by_rows(variable, by_rows, use, bool(rows.strategies))
            pin = self.parameters.get(variable.names[0]) if variable.names else None
            if variable.form.role is Role.BATCH and variable.form.tensors[0].shape:
                pin = self.inputs
            for axis, placement in enumerate(pin or ()):
                if placement is not None:
                    name = (variable.names or [folding.flow.ops[variable.ops[0]].name])[0]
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
    """A parameter can rest as S0 either way: computed in those pieces, or gathered as ZeRO-3 does."""

    def matches(index: int) -> bool:
        own = variable.form.strategies[index].outputs[0]
        if variable.stored and index == SUMMED and pin == Shard(0) and variable.stored.spec.shape:
            return 3 in allowed.stages
        return own == pin or (isinstance(own, Shard) and pin == Shard(own.dim))

    if not (strategies := tuple(filter(matches, allowed.strategies))):
        spec = variable.form.tensors[-1]
        possible = ", ".join(
            dict.fromkeys(str(variable.form.strategies[i].outputs[0]) for i in allowed.strategies)
        )
        raise UsageError(
            f"{name}, of shape {list(spec.shape)}, cannot be pinned as {pin}. It can lie as {possible}."
        )
    return Allowed(strategies, tuple(s for s in allowed.stages if (s == 3) != isinstance(pin, Replicate)))


def _by_rows(variable: Variable, by_rows: int | None, use: Use, has_rows: bool) -> Allowed:
    if variable.stored:
        frozen = not variable.stored.trained and use is not Use.ZERO3
        return Allowed((SUMMED,), (0 if frozen else int(use.value),))
    if by_rows is not None:
        return Allowed((by_rows,))
    strategies = enumerate(variable.form.strategies)
    # A batch of one row has nothing to split by rows, and may use the axis in any way.
    return Allowed(tuple(i for i, s in strategies if not has_rows or not splits(s.placements)))
