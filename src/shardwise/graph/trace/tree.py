"""Walks the containers that batches and results come in.

Torch's pytrees stop at dataclasses, at a tokenizer's `BatchEncoding` and at plain objects. A tensor
hidden in one of those would become a constant of the graph.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, fx

_TENSORS = (Tensor, fx.Node)  # in a captured result, nodes stand for the tensors


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str) -> Any:
    """A copy of `tree` with `function(path, leaf)` for each leaf. Paths read like `batch['labels']`."""
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapping[key] = map_leaves(function, value, f"{path}[{key!r}]")
        return mapping
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item, f"{path}[{index}]") for index, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if names := _fields(tree):
        record = copy.copy(tree)
        for name in names:
            # `object`'s own method also works on a frozen dataclass.
            object.__setattr__(record, name, map_leaves(function, getattr(tree, name), f"{path}.{name}"))
        return record
    return function(path, tree)


def leaves(tree: Any, path: str) -> dict[str, Any]:
    """The leaves of `tree` by their paths, in order."""
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, tree, path)
    return found


def _fields(value: Any) -> list[str]:
    """The attributes to walk, if `value` is a record: other objects are leaves unless they hold a tensor."""
    if isinstance(value, _TENSORS) or callable(value):
        return []
    if dataclasses.is_dataclass(value):
        return list(getattr(value, "__dict__", [field.name for field in dataclasses.fields(value)]))
    return list(vars(value)) if isinstance(value, SimpleNamespace) or _holds_tensor(value, depth=4) else []


def _holds_tensor(value: Any, depth: int) -> bool:
    if isinstance(value, _TENSORS):
        return True
    if depth == 0 or callable(value):
        return False
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return any(_holds_tensor(each, depth - 1) for each in value)
