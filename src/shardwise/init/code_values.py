"""The values that the code reader computes with: for an expression, a list of the objects that it may be.

They are real objects, which are looked into without running any of their code.
"""

import dataclasses
import inspect
import types
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from shardwise._torch.autograd import own_modules, own_parameters
from shardwise._torch.subclass import own_buffers

Values = list[Any]

UNKNOWN = object()

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MOST_ITEMS = 1 << 16
"""A longer container holds data, and no parts of a model."""


@dataclasses.dataclass
class Instance:
    """An object that the code makes, or, with `of`, what `super()` returns."""

    classes: tuple[type, ...]
    of: Any = None


def attribute_of(holder: Any, name: str) -> Values:
    if holder is UNKNOWN:
        return [UNKNOWN]
    if isinstance(holder, Tensor):
        return [holder] if name in ("data", "T", "mT") else []
    if isinstance(holder, Instance):
        value = next((vars(kind)[name] for kind in holder.classes if name in vars(kind)), UNKNOWN)
        return _bound(value, holder if holder.of is None else holder.of)
    if isinstance(holder, nn.Module) and name in (parts := parts_of(holder)):
        return [parts[name]]
    value = inspect.getattr_static(holder, name, UNKNOWN)
    if value is UNKNOWN:
        return [] if holder is None or isinstance(holder, nn.Module) else [UNKNOWN]
    is_of_class = inspect.getattr_static(type(holder), name, None) is value
    return _bound(value, holder) if is_of_class or isinstance(value, staticmethod | classmethod) else [value]


def super_of(holder: Any, own_class: Any) -> Values:
    classes = holder.classes if isinstance(holder, Instance) else type(holder).__mro__
    return (
        [Instance(classes[classes.index(own_class) + 1 :], holder)] if has(list(classes), own_class) else []
    )


def _bound(value: Any, holder: Any) -> Values:
    if isinstance(value, staticmethod):
        return [value.__func__]
    if isinstance(value, classmethod):
        return [types.MethodType(value.__func__, holder if isinstance(holder, type) else type(holder))]
    if isinstance(value, types.FunctionType):
        return [types.MethodType(value, holder)]
    return [UNKNOWN if hasattr(type(value), "__get__") else value]


def parts_of(module: nn.Module) -> Mapping[str, Any]:
    return ChainMap(own_parameters(module), own_buffers(module), own_modules(module))


def members(values: Values) -> Values:
    def items(value: Any) -> Iterable[Any]:
        if isinstance(value, _CONTAINERS):
            return parts_of(value).values()
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
            return dict.values(value) if isinstance(value, dict) else value
        return [value if value is None or isinstance(value, Tensor) else UNKNOWN]

    return distinct(each for value in values for each in items(value))


def indexed(holders: Values, keys: Values) -> Values:
    if only(slice, keys):
        return holders

    def items(holder: Any) -> Iterator[Any]:
        parts = parts_of(holder) if isinstance(holder, _CONTAINERS) else {}
        is_known = len(keys) == 1 and isinstance(keys[0], int | str) and str(keys[0]) in parts
        yield from [parts[str(keys[0])]] if is_known else members([holder])

    return distinct(each for holder in holders for each in items(holder))


def only(kind: Any, values: Iterable[Any]) -> Values:
    return [each for each in values if issubclass(type(each), kind)]


def has(values: Values, wanted: object) -> bool:
    return any(each is wanted for each in values)


def distinct(values: Iterable[Any]) -> Values:
    return list({id(each): each for each in values}.values())
