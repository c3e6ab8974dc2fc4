"""A tape: the operators that one run of a step's Python has called, with the geometry of their results."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch import autograd, tracing
from shardwise._torch.operators import Operator, Parameter, mutates, parameters, takes_sizes
from shardwise._torch.subclass import WithoutValues
from shardwise._torch.tree import leaves
from shardwise.errors import UsageError
from shardwise.graph.trace import rng
from shardwise.graph.trace.diagnosis import READS_A_VALUE, Untraceable
from shardwise.graph.trace.result import Kind, Phase

aten = torch.ops.aten


class Geometry(NamedTuple):
    """All that a step can tell of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise Untraceable(
                "it has a sparse or nested tensor", "Make it dense, and leave out `sparse=True`"
            )
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


# --- Calls ---


class _Literal(NamedTuple):
    """A number as text, so that 1, 1.0 and True differ, and NaN equals itself."""

    text: str
    kind: type

    @property
    def value(self) -> Any:
        return self.text == "True" if self.kind is bool else self.kind(self.text)


def freeze(values: Sequence[Any], tensors: list[Tensor], geometry_of: Callable[[Tensor], Geometry]) -> Any:
    """Arguments as a key, with the geometry of each tensor. Those are added to `tensors`."""
    frozen = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            frozen.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            frozen.append(geometry_of(value))
        elif kind is list or kind is tuple:
            frozen.append(freeze(value, tensors, geometry_of))
        else:
            frozen.append(_Literal(repr(value), kind) if kind in (float, bool, complex) else value)
    return tuple(frozen)


class _Hole(enum.Enum):
    TENSOR = enum.auto()
    SIZE = enum.auto()
    NUMBER = enum.auto()


class Operand(int):
    """In place of a result: which of its operands a call has returned."""


@dataclass(frozen=True, eq=False)
class Form:
    """What calls have in common that differ only in sizes and numbers. Forms are compared by identity."""

    op: Operator
    arguments: tuple[Any, ...]
    """With a hole for each tensor, size and number."""
    keywords: tuple[str, ...]
    """The names of the last of those."""
    numbers: tuple[str, ...]
    """The parameter that each number is for."""
    results: tuple[Any, ...]
    """Each one's dtype, device and number of dimensions."""

    def bind(
        self, tensors: Sequence[Any], sizes: Sequence[Any], numbers: Sequence[Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        supply = {_Hole.TENSOR: iter(tensors), _Hole.SIZE: iter(sizes), _Hole.NUMBER: iter(numbers)}
        values = _filled(self.arguments, supply)
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))


def _filled(arguments: tuple[Any, ...], supply: dict[_Hole, Iterator[Any]]) -> list[Any]:
    def fill(each: Any) -> Any:
        if type(each) is tuple:
            return _filled(each, supply)
        return next(supply[each]) if type(each) is _Hole else each.value if type(each) is _Literal else each

    return list(map(fill, arguments))


class Handling(enum.Enum):
    """What recording must do for a call, besides noting it."""

    PLAIN = enum.auto()
    WRITE = enum.auto()
    DRAW = enum.auto()


@dataclass(frozen=True, eq=False, slots=True)
class TapeCall:
    """Equal calls are one object, for as long as `CallTable` remembers them."""

    form: Form
    operands: tuple[Geometry, ...]
    sizes: tuple[int, ...]
    numbers: tuple[Any, ...]
    output: Any
    """What it returns, with a `Geometry` or an `Operand` for each tensor."""
    handling: Handling
    results: tuple[Geometry, ...]
    """The new tensors."""


def results_in(output: Any) -> Sequence[Any]:
    """An operator returns a value, or a flat sequence of them."""
    return output if type(output) in (list, tuple) else (output,)


def map_results(change: Callable[[Any], Any], output: Any) -> Any:
    return type(output)(map(change, output)) if type(output) in (list, tuple) else change(output)


Inference = tuple[Operator, tuple[Any, ...], tuple[type, ...], tuple[Geometry, ...], tuple[int, ...]]
"""What decides a call's output: the operator, its arguments with holes, the types of its numbers, its
operands and its sizes."""

_MOST_CALLS = 1 << 16
_NUMBERS = ("number", "Optional[number]", "float", "Optional[float]", "Tensor")
"""The types of the parameters that take numbers. Torch passes one for a tensor in `x * 2`."""


class CallTable:
    """Knows each call's output. Fake tensors work it out once, unless it has been predicted."""

    def __init__(self) -> None:
        self.calls: dict[Any, TapeCall] = {}
        self.outputs: dict[Inference, Any] = {}
        self._forms: dict[Any, Form] = {}
        self._fakes = tracing.Fakes(symbolic=False)

    @property
    def is_full(self) -> bool:
        return max(len(self.calls), len(self.outputs)) > _MOST_CALLS

    def clear(self) -> None:
        self.calls.clear()
        self.outputs.clear()

    def add(self, key: Any, op: Operator, frozen: tuple[Any, ...], keywords: tuple[str, ...]) -> TapeCall:
        operands, sizes, numbers, names = list[Geometry](), list[int](), list[Any](), list[str]()

        def punch(value: Any, name: str, hole: _Hole | None) -> Any:
            kind = type(value)
            if kind is Geometry:
                operands.append(value)
                return _Hole.TENSOR
            if kind is tuple:
                return tuple([punch(each, name, hole if hole is _Hole.SIZE else None) for each in value])
            if hole is _Hole.SIZE and kind is int:
                sizes.append(value)
                return hole
            if hole is _Hole.NUMBER and (kind is int or (kind is _Literal and value.kind is float)):
                numbers.append(value if kind is int else value.value)
                names.append(name)
                return hole
            return value

        holes = _holes_of(op)
        given = (*list(holes)[: len(frozen) - len(keywords)], *keywords)
        arguments = tuple(
            [punch(value, name, holes[name]) for name, value in zip(given, frozen, strict=True)]
        )
        inference = op, (arguments, keywords), tuple(map(type, numbers)), tuple(operands), tuple(sizes)
        if (output := self.outputs.get(inference)) is None:
            bare = Form(op, arguments, keywords, (), ())
            output = self.outputs[inference] = self._infer(bare, operands, sizes, numbers)
        kinds = [(*g[2:], len(g.shape)) if type(g) is Geometry else g for g in results_in(output)]
        fields = op, arguments, keywords, tuple(names), tuple(kinds)
        form = self._forms.get(fields) or self._forms.setdefault(fields, Form(*fields))
        handling = Handling.WRITE if mutates(op) else Handling.PLAIN
        if _may_draw(op) and rng.is_random(op, *form.bind(operands, sizes, numbers)):
            handling = Handling.DRAW
        results = tuple([each for each in results_in(output) if type(each) is Geometry])
        call = TapeCall(form, tuple(operands), tuple(sizes), tuple(numbers), output, handling, results)
        return self.calls.setdefault(key, call)

    def _infer(self, form: Form, operands: list[Geometry], sizes: list[int], numbers: list[Any]) -> Any:
        with (
            autograd.no_function_modes(),
            tracing.untraced(),
            self._fakes.mode,
            torch.no_grad(),
            tracing.python_kernels(),
        ):
            fakes = [
                torch.empty_strided(*each[:2], dtype=each.dtype, device=each.device) for each in operands
            ]
            args, kwargs = form.bind(fakes, sizes, numbers)
            output = form.op(*args, **kwargs)
        places = {id(each): Operand(at) for at, each in enumerate(fakes)}
        for fake, before in zip(fakes, operands, strict=True):
            if fake.shape != before.shape:
                raise Untraceable(f"{form.op} resizes a tensor", "Use the operator that returns a new one")

        def describe(result: Any) -> Any:
            if not isinstance(result, Tensor):
                return result
            return places[id(result)] if id(result) in places else Geometry.of(result)

        return map_results(describe, tuple(output) if isinstance(output, tuple) else output)


@functools.cache
def _holes_of(op: Operator) -> dict[str, _Hole | None]:
    """For each parameter, what a number in it is. A number has no bearing on the shape of the result."""
    name = op.overloadpacket.__name__

    def hole(parameter: Parameter) -> _Hole | None:
        if takes_sizes(op, parameter.name) or (name == "arange" and parameter.type == "number"):
            return _Hole.SIZE
        # Equal bounds have a meaning of their own for `histc`.
        return _Hole.NUMBER if parameter.type in _NUMBERS and name not in ("range", "histc") else None

    return {each.name: hole(each) for each in parameters(op)}


@functools.cache
def _may_draw(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


# --- Tapes ---


class Source(NamedTuple):
    """An input. Operands refer to the first as value -1, to the second as -2, and so on."""

    kind: Kind
    name: str
    requires_grad: bool
    is_leaf: bool


Link = tuple[tuple[int, ...], str, Phase, int, bool]
"""A call's operands, as numbers of values, and its provenance: the module, the phase, the call that it
differentiates or -1, and whether it is recomputed. Results are numbered from 0, as they are made."""


class Wiring(NamedTuple):
    """What tapes share that differ only in their calls."""

    sources: tuple[Source, ...]
    links: tuple[Link, ...]
    outputs: tuple[tuple[str, int], ...]
    """The loss first."""
    gradients: tuple[tuple[str, int | None], ...]


class Tape(NamedTuple):
    wiring: Wiring
    inputs: tuple[Geometry, ...]
    calls: tuple[TapeCall, ...]


def new_tensors(call: TapeCall, output: Any) -> list[Tensor]:
    """Those of a real or fake call's output that a tape gives numbers to."""
    found = leaves(output) if isinstance(output, list | tuple) else [output]
    return [each for each, like in zip(found, results_in(call.output), strict=True) if type(like) is Geometry]


class StandIn(WithoutValues):
    """What a step's Python gets for a tensor. If it keeps one, that is given its values after the step."""

    value: int
    """Its number on the tape."""
    geometry: Geometry
    run: object
    """The recording that made it."""
    gradient: Tensor | None = None
    """What is to be its `.grad`."""
    keeps_grad = False
    view_of_output: Callable[[Tensor], Tensor] | None = None
    """For one that is to be a view of the output that it waits for."""

    def receive(self, values: Tensor) -> None:
        """Becomes an alias of `values`. It still requires a gradient if it did, but has lost its graph."""
        alias = values.detach().requires_grad_(self.requires_grad)
        with torch.enable_grad():
            self.become(alias if self.is_leaf else _GraphIsGone.apply(alias))  # type: ignore[no-untyped-call]

    def tolist(self) -> Any:
        raise Untraceable(*READS_A_VALUE)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(size={tuple(self.shape)}, dtype={self.dtype}, with no values until the step has run)"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise stale_error()


class _GraphIsGone(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        raise UsageError(
            "A tensor that was kept from a step of a graph strategy cannot pass a gradient back. Add its "
            "term to what loss_fn returns, or detach it."
        )


def stale_error() -> Untraceable:
    return Untraceable(
        "A tensor has no values, since the step that made it has failed, or is running in another thread",
        "Drop what that step has stored",
    )
