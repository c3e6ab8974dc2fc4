"""Operators as the dispatcher knows them: their names, schemas and symbolic arguments."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from shardwise._torch.tree import leaves

Operator: TypeAlias = OpOverload


def name_set(text: str) -> frozenset[str]:
    """For a table of operators or methods, whose names are parted by spaces."""
    return frozenset(text.split())


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as the schema spells it: "Tensor", "Optional[Tensor]", "List[int]", "number"
    keyword_only: bool
    required: bool
    default: Any


@functools.cache
def parameters(op: Operator) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(a.name, str(a.type), a.kwarg_only, not a.has_default_value(), a.default_value)
        for a in op._schema.arguments
    )


def takes_sizes(op: Operator, name: str) -> bool:
    """Whether a parameter's integers may be symbolic."""
    return bool(re.search(rf"SymInt\S* {name}\b", str(op._schema)))


def named_arguments(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, in the schema's order, defaults included."""
    return {
        each.name: args[at] if at < len(args) else kwargs.get(each.name, each.default)
        for at, each in enumerate(parameters(op))
    }


def bind(op: Operator, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The `args` and `kwargs` of a call that gives one value to each parameter."""
    pairs = list(zip(parameters(op), values, strict=True))
    args = [value for each, value in pairs if not each.keyword_only]
    return args, {each.name: value for each, value in pairs if each.keyword_only}


@functools.cache
def functional_variant(op: Operator) -> Operator | None:
    """`add` for `add_`: the operator that takes the same arguments, and returns what `op` would write."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or name.startswith("_foreach"):
        return None
    candidates = overloads(getattr(torch.ops.aten, name[:-1], None))
    types = [each.type for each in parameters(op)]
    alike = (each for each in candidates if [p.type for p in parameters(each)] == types and not mutates(each))
    return (
        next(alike, None) if [at for at, _ in _written_places(op)] == [0] and types[0] == "Tensor" else None
    )


def fake_arguments(node: fx.Node) -> Any:
    """The `args` and `kwargs` of a traced node, with the fake value in place of each node that it reads."""
    return fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])


def is_custom(function: object) -> bool:
    """Whether it is an operator that a library other than ATen has registered."""
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    return isinstance(packet, OpOverloadPacket) and not packet._qualified_op_name.startswith("aten::")


def mutates(op: object) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def written_arguments(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors, and the lists of them, that this call writes to."""
    given = (args[at] if at < len(args) else kwargs.get(name) for at, name in _written_places(op))
    return [each for each in given if each is not None]


def written_tensors(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [each for each in leaves(written_arguments(op, args, kwargs)) if isinstance(each, Tensor)]


@functools.cache
def _written_places(op: Operator) -> list[tuple[int, str]]:
    formal = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in formal if each.alias_info and each.alias_info.is_write]


def overloads(target: object) -> list[Operator]:
    """The overloads that `target` stands for: an overload, a packet of them or a `custom_op`."""
    if isinstance(target, OpOverload):
        return [target]
    if isinstance(target, CustomOpDef):
        return [target._opoverload]
    if isinstance(target, OpOverloadPacket):
        every = (getattr(target, name) for name in target.overloads())
        # The rest are TorchScript's built-ins, such as `aten.add.int`, which no graph holds.
        return [op for op in every if torch._C._dispatch_has_kernel(op.name())]
    return []


def all_names() -> list[str]:
    """Every operator's name without its overload, such as `aten.add`."""
    return sorted(
        {name.partition(".")[0].replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}
    )


@functools.cache
def create_overloads() -> None:
    """For before several threads run operators.

    Torch makes each overload's object on first use, and C++ keeps a bare pointer to it. If two threads make
    one at once, the first is freed, and a later call of a tensor subclass crashes.
    """
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and not packet.startswith("__"):
            getattr(getattr(torch.ops.aten, packet), overload or "default")


def expression(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """The SymPy expression behind a symbolic number. Unlike the number, it compares without a guard."""
    return value.node.expr


flatten_tensors: Callable[[list[Tensor]], Tensor] = torch._C._nn.flatten_dense_tensors
"""Their elements end to end. For one tensor it may be a view."""
unflatten_tensors: Callable[[Tensor, list[Tensor]], list[Tensor]] = torch._C._nn.unflatten_dense_tensors
"""The views of a flat tensor that have the shapes of these."""
multiply_each: Callable[[list[Tensor], Any], None] = torch._foreach_mul_
"""In place, and on a GPU with one kernel."""
