"""One call of an operator, with its tensors reduced to shapes and dtypes: all that a rule may read.

A size is an integer or, in a symbolic graph, a SymPy expression. Expressions are hashable and compare by
structure, so a rule never adds a guard to a capture. Where `a == b` is false the two may still be equal at
run time: rules then split less, never wrongly.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from shardwise._torch.operators import Operator, expression, fake_arguments, named_arguments, parameters
from shardwise._torch.tree import leaves, map_leaves
from shardwise._utils.sizes import value_at
from shardwise.errors import UsageError

# --- Arithmetic on sizes ---

Size: TypeAlias = int  # or an expression, which supports the same arithmetic but no ordering


def is_symbolic(value: object) -> bool:
    return hasattr(value, "free_symbols")


def simplified(value: Any) -> Any:
    """One spelling for each expression, and a plain number for a constant."""
    if not is_symbolic(value):
        return value
    if value.is_Boolean:
        return value if value.free_symbols else bool(value)
    if value.free_symbols:
        return value.expand()
    return int(value) if value.is_Integer else float(value)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = simplified(math.prod(sizes))
    return total


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is a whole number whatever the symbols stand for, else None."""
    if divisor == 0:
        return None
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    return _symbolic_quotient(size, divisor)


@functools.lru_cache(maxsize=4096)
def _symbolic_quotient(size: Any, divisor: Any) -> Size | None:
    ratio = (size / divisor).cancel()
    return simplified(ratio) if ratio.is_integer else None


def evaluate(value: Any, symbols: Mapping[str, int]) -> Any:
    """`value` with each symbol replaced by the number given for its name."""
    if type(value) is int or not is_symbolic(value):
        return value
    try:
        return value_at(value, symbols)
    except KeyError:
        unknown = sorted({str(each) for each in value.free_symbols} - symbols.keys())
        raise UsageError(
            f"The size {value} needs a value for {', '.join(unknown)}. Give one for each symbol."
        ) from None


# --- Calls ---


@dataclass(frozen=True)
class Spec:
    """A tensor without its values."""

    shape: tuple[Size, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tuple(map(describe_value, tensor.shape)), tensor.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def at(self, symbols: Mapping[str, int]) -> "Spec":
        """This tensor with numbers for its symbolic sizes."""
        return Spec(tuple([evaluate(size, symbols) for size in self.shape]), self.dtype)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Call:
    """`call["dim"]` is an argument by its name in the schema, defaults included."""

    op: Operator
    arguments: tuple[Any, ...]  # one for each parameter; lists are tuples and tensors are Specs
    output: Any  # what the operator returns, likewise

    @classmethod
    def of(cls, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> "Call":
        """Describes a call on real, fake or meta tensors."""
        arguments = list(named_arguments(op, args, kwargs).values())
        return cls(op, mapped(describe_value, arguments), mapped(describe_value, output))

    @classmethod
    def of_node(cls, node: fx.Node) -> "Call | None":
        """The call at a graph's node. None for inputs, `getitem` and arithmetic on sizes."""
        if not isinstance(node.target, Operator) or name_of(node.target).startswith("sym_"):
            return None
        args, kwargs = fake_arguments(node)
        call = cls.of(node.target, args, kwargs, node.meta.get("val"))
        return call.replacing(**numbers) if (numbers := node.meta.get("numbers")) else call

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    @cached_property
    def name(self) -> str:
        return name_of(self.op)

    @cached_property
    def named(self) -> Mapping[str, Any]:
        return {p.name: value for p, value in zip(parameters(self.op), self.arguments, strict=True)}

    @cached_property
    def operands(self) -> tuple[Spec, ...]:
        """The tensor arguments in the schema's order, those inside lists included."""
        return tuple(leaf for leaf in leaves(self.arguments) if isinstance(leaf, Spec))

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        """The parameter that each operand belongs to."""
        return tuple(
            name for name, value in self.named.items() for leaf in leaves(value) if isinstance(leaf, Spec)
        )

    @cached_property
    def results(self) -> tuple[Spec, ...]:
        return tuple(leaf for leaf in leaves(self.output) if isinstance(leaf, Spec))

    @property
    def tensors(self) -> tuple[Spec, ...]:
        return self.operands + self.results

    @cached_property
    def result_positions(self) -> tuple[int, ...]:
        """Each result's index in the returned tuple, which may also hold None or numbers."""
        return tuple(i for i, leaf in enumerate(leaves(self.output)) if isinstance(leaf, Spec))

    def replacing(self, /, **values: Any) -> "Call":
        return replace(self, arguments=tuple({**self.named, **values}.values()))

    def bind(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The `args` and `kwargs` of this call on the given tensors."""
        supply = iter(operands)
        args, kwargs = [], {}
        for parameter, value in zip(parameters(self.op), self.arguments, strict=True):
            if isinstance(value, Spec):
                value = next(supply)
            elif isinstance(value, tuple):
                value = [next(supply) if isinstance(item, Spec) else item for item in value]
            if not parameter.keyword_only:
                args.append(value)
            elif parameter.required or isinstance(value, Tensor) or value != parameter.default:
                kwargs[parameter.name] = value
        return args, kwargs

    def run(self, *operands: Tensor) -> Any:
        """Makes this call on the given tensors."""
        args, kwargs = self.bind(operands)
        return self.op(*args, **kwargs)

    def at(self, symbols: Mapping[str, int]) -> "Call":
        """This call with numbers for its symbolic sizes."""

        def concrete(value: Any) -> Any:
            return value.at(symbols) if isinstance(value, Spec) else evaluate(value, symbols)

        return Call(self.op, mapped(concrete, self.arguments), mapped(concrete, self.output))

    def __str__(self) -> str:
        shown = []
        for parameter, value in zip(parameters(self.op), self.arguments, strict=True):
            value = list(value) if isinstance(value, tuple) else value
            if parameter.required:
                shown.append(repr(value))
            elif value != parameter.default:
                shown.append(f"{parameter.name}={value!r}")
        return f"{self.name}({', '.join(shown)})"


def name_of(op: Operator) -> str:
    """An operator's shortest full name: `nansum`, `sum.dim_IntList`, `mylib.gate`."""
    return str(op).removeprefix("aten.").removesuffix(".default")


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to its leaves, and tuples for its lists."""
    return map_leaves(function, value, None, _as_tuple)


def _as_tuple(_: Sequence[Any], items: list[Any]) -> tuple[Any, ...]:
    return tuple(items)


def describe_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Spec.of(value)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return simplified(expression(value))
    return value
