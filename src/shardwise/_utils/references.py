"""Finds the objects that a function or another object of the script's refers to."""

import functools
import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from shardwise._utils.wording import is_library

_NO_STATE = (bool, int, float, str, type(None), Tensor, nn.Module, type, types.ModuleType)
_SHORT = 64
_STEPS = 4
_MOST_HOLDERS = 256


def reachable(roots: Iterable[Any]) -> list[Any]:
    """These, and the objects that they refer to within a few steps. Modules are left out."""
    found: dict[int, Any] = {}
    for _ in range(_STEPS):
        new = {id(each): each for each in roots if not (isinstance(each, _NO_STATE) or id(each) in found)}
        found |= new
        roots = [referent for each in new.values() for referent in referents(each)]
    return list(found.values())


def referents(value: Any) -> list[Any]:
    if isinstance(value, types.MethodType | types.BuiltinMethodType) or hasattr(type(value), "__self__"):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        names = filter(value.__globals__.__contains__, value.__code__.co_names)
        cells = (cell for cell in value.__closure__ or () if not repr(cell).endswith("empty>"))
        return [*map(value.__globals__.get, names), *(cell.cell_contents for cell in cells)]
    if isinstance(value, list | tuple | set | dict):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _SHORT else []
    is_data = type(value).__module__.partition(".")[0] not in ("shardwise", "torch", "logging", "threading")
    return list(getattr(value, "__dict__", {}).values()) if is_data else []


def is_scripts_own(value: Any) -> bool:
    """Whether it is a function, a class or a module of the script's, or an object of one of its classes."""
    if isinstance(value, types.ModuleType):
        return _is_scripts_module(value.__name__)
    return _is_scripts_module(
        (value if isinstance(value, types.FunctionType | type) else type(value)).__module__
    )


@functools.lru_cache(maxsize=1024)
def _is_scripts_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or bool(file and not is_library(file))


def reachable_from_dataset(dataset: Any) -> list[Any]:
    """As `reachable`, but also through torch's datasets, their methods, and transforms that are modules."""
    found, holders = list[Any](), {id(dataset): dataset}
    pending = [dataset]
    for holder in pending:
        tables = [vars(kind) for kind in type(holder).__mro__ if not kind.__module__.startswith("torch")]
        methods = [each for table in tables for name, each in table.items() if name != "__init__"]
        roots = [*getattr(holder, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]
        found += (near := reachable(roots))
        for each in (*roots, *(referent for value in near for referent in referents(value))):
            if (
                isinstance(each, Dataset | nn.Module)
                and id(each) not in holders
                and len(holders) < _MOST_HOLDERS
            ):
                pending.append(holders.setdefault(id(each), each))
    return list({id(each): each for each in found}.values())
