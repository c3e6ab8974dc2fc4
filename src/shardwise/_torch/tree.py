"""Walks nested containers: an operator's arguments, a batch, a step's result.

Torch's pytrees stop at dataclasses, at a tokenizer's `BatchEncoding` and at plain objects, in which batches
often come.

By default the containers are lists, tuples and dicts. With `is_leaf`, they are whatever it rejects, which may
also be any mapping, a dataclass, or a type that is registered with torch's pytrees. The functions with paths
find every tensor, even in a plain object. So do `Contents` and `Skeleton`, which copy no container.
"""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import SUPPORTED_NODES

IsLeaf = Callable[[Any], bool]

_SEQUENCES = (list, tuple)
_CONTAINERS = (list, tuple, dict)
_TENSORS = (Tensor, fx.Node)  # In a captured result, nodes stand for the tensors.


def is_opaque(value: Any) -> bool:
    """An `is_leaf` for a model's arguments and results. It opens all but plain objects, such as a cache."""
    if isinstance(value, (*_SEQUENCES, Mapping)) or type(value) in SUPPORTED_NODES:
        return False
    return isinstance(value, type) or not dataclasses.is_dataclass(value)


def leaves(tree: Any, is_leaf: IsLeaf | None = None) -> list[Any]:
    """The leaves of `tree`, in order."""
    found: list[Any] = []
    _collect([tree], is_leaf, found)
    return found


def _collect(values: Iterable[Any], is_leaf: IsLeaf | None, found: list[Any]) -> None:
    for value in values:
        if is_leaf(value) if is_leaf else not isinstance(value, _CONTAINERS):
            found.append(value)
        else:
            _collect(value if isinstance(value, _SEQUENCES) else _entries(value).values(), is_leaf, found)


def same_type(sequence: Sequence[Any], items: list[Any]) -> Any:
    """`items` in a list, tuple or named tuple of the type of `sequence`."""
    kind: Any = type(sequence)
    return kind(*items) if hasattr(sequence, "_fields") else kind(items)


def map_leaves(
    function: Callable[[Any], Any],
    tree: Any,
    is_leaf: IsLeaf | None = None,
    rebuild: Callable[[Sequence[Any], list[Any]], Any] = same_type,
) -> Any:
    """A copy of `tree` with `function(leaf)` for each leaf.

    `rebuild(sequence, new_items)` makes what stands for each list or tuple, the innermost first.
    """
    if is_leaf(tree) if is_leaf else not isinstance(tree, _CONTAINERS):
        return function(tree)
    if isinstance(tree, _SEQUENCES):
        return rebuild(tree, [map_leaves(function, item, is_leaf, rebuild) for item in tree])
    entries = _entries(tree).items()
    return _with_entries(tree, {key: map_leaves(function, value, is_leaf, rebuild) for key, value in entries})


def map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` in which the leaves of type `kind` are changed."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def map_with_path(function: Callable[[str, Any], Any], tree: Any, path: str) -> Any:
    """A copy of `tree` with `function(path, leaf)` for each leaf. Paths read like `batch['labels']`.

    An object that holds a tensor is walked too, or the tensor would become a constant of a captured graph.
    """
    if isinstance(tree, _SEQUENCES):
        return same_type(
            tree, [map_with_path(function, item, f"{path}[{at}]") for at, item in enumerate(tree)]
        )
    if isinstance(tree, Mapping) or _is_registered(tree):
        items = _entries(tree).items()
        entries = {key: map_with_path(function, value, f"{path}[{key!r}]") for key, value in items}
    elif names := _attributes_to_walk(tree):
        entries = {name: map_with_path(function, getattr(tree, name), f"{path}.{name}") for name in names}
    else:
        return function(path, tree)
    return _with_entries(tree, entries)


def map_tensors(function: Callable[[str, Tensor], Any], tree: Any, path: str) -> Any:
    """The same for tensors alone. One that is in several places is mapped once, and so stays one."""
    mapped: dict[int, Any] = {}

    def once(path: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) not in mapped:
            mapped[id(leaf)] = leaf, function(path, leaf)
        return mapped[id(leaf)][1] if isinstance(leaf, Tensor) else leaf

    return map_with_path(once, tree, path)


def leaves_by_path(tree: Any, path: str) -> dict[str, Any]:
    """The leaves that `map_with_path` visits, in order."""
    found: dict[str, Any] = {}
    map_with_path(found.setdefault, tree, path)
    return found


def copy_containers(tree: Any, depth: int, change: Callable[[Tensor], Tensor] = lambda same: same) -> Any:
    """A copy, `depth` levels deep, of whatever can be added to, such as a cache, around the same tensors."""
    if isinstance(tree, Tensor):
        return change(tree)
    if not depth or callable(tree):
        return tree
    if type(tree) in _SEQUENCES:
        return same_type(tree, [copy_containers(item, depth - 1, change) for item in tree])
    if type(tree) is dict:
        return {key: copy_containers(value, depth - 1, change) for key, value in tree.items()}
    if not hasattr(tree, "__dict__"):
        return tree
    try:
        copied = copy.copy(tree)
    except (TypeError, copy.Error):  # A Python module, a file or the like.
        return tree
    if copied is not tree:
        vars(copied).update(copy_containers(vars(tree), depth, change))
    return copied


def _is_registered(value: Any) -> bool:
    """Whether only torch knows how to take it apart."""
    return type(value) in SUPPORTED_NODES and not (
        isinstance(value, Mapping) or dataclasses.is_dataclass(value)
    )


def _entries(record: Any) -> Mapping[Any, Any]:
    """The items of a mapping, the children of a registered type, or the fields of a dataclass."""
    if isinstance(record, Mapping):
        return record
    if _is_registered(record):
        return dict(enumerate(SUPPORTED_NODES[type(record)].flatten_fn(record)[0]))
    names = (field.name for field in dataclasses.fields(record))
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _with_entries(record: Any, entries: dict[Any, Any]) -> Any:
    """A copy of a mapping with other values, or of an object with other attributes."""
    if type(record) is dict or (isinstance(record, Mapping) and not isinstance(record, MutableMapping)):
        return entries
    if _is_registered(record):
        node = SUPPORTED_NODES[type(record)]
        return node.unflatten_fn(entries.values(), node.flatten_fn(record)[1])
    copied = copy.copy(record)
    for key, value in entries.items():
        if isinstance(record, Mapping):
            copied[key] = value
        else:
            object.__setattr__(copied, key, value)  # This also works on a frozen dataclass.
    return copied


def _attributes_to_walk(value: Any) -> list[str]:
    """Those of a dataclass or a namespace. Any other object is a leaf unless it holds a tensor."""
    if isinstance(value, _TENSORS) or callable(value):
        return []
    if dataclasses.is_dataclass(value):
        return list(vars(value) if hasattr(value, "__dict__") else _entries(value))
    return list(vars(value)) if isinstance(value, SimpleNamespace) or _holds_tensor(value, depth=4) else []


def _holds_tensor(value: Any, depth: int) -> bool:
    if isinstance(value, _TENSORS):
        return True
    if depth == 0 or callable(value):
        return False
    if not isinstance(value, _SEQUENCES):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return any(_holds_tensor(each, depth - 1) for each in value)


# --- Changing tensors in place ---

Path = tuple[Any, ...]

_SCALARS = (bool, int, float, str, type(None))
_DEPTH = 10
_NOT_DATA = ("shardwise", "torch", "logging", "threading", "builtins", "enum")
"""The packages whose objects are not looked into."""


class _Walk:
    """Visits every tensor, even in a plain object. A container that can be changed keeps its identity, so
    that a cache or a dict that a module fills is still the caller's."""

    def __init__(self, kind: type, change: Callable[[Path, Any], Any]) -> None:
        self._kind, self._change = kind, change
        self.scalars: list[Any] = []
        self.sequences: list[Sequence[Any]] = []
        self.containers: dict[int, tuple[Any, dict[Any, Any]]] = {}
        """Each one that can be changed, with the entries that it had."""

    def __call__(self, value: Any, path: Path = ()) -> Any:
        if isinstance(value, self._kind):
            return self._change(path, value)
        if isinstance(value, _SEQUENCES):
            self.sequences.append(value)
        if isinstance(value, _SCALARS):
            self.scalars.append(value)
        elif isinstance(value, tuple):
            items = [self(item, (*path, at)) for at, item in enumerate(value)]
            if any(map(operator.is_not, items, value)):  # A named tuple's constructor may check its fields.
                return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
        elif (
            len(path) < _DEPTH
            and id(value) not in self.containers
            and (entries := _own_entries(value)) is not None
        ):
            self.containers[id(value)] = value, entries
            for key, item in entries.items():
                if (changed := self(item, (*path, key))) is not item:
                    _set_entry(value, key, changed)
        return value


def _own_entries(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list):
        return dict(enumerate(value))
    if type(value) is dict or isinstance(value, MutableMapping):
        return dict(value.items())
    if callable(value) or type(value).__module__.partition(".")[0] in _NOT_DATA:
        return None
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return dict(_entries(value)) if dataclasses.is_dataclass(value) else None


def _set_entry(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, list | MutableMapping):
        container[key] = value
    else:
        object.__setattr__(container, key, value)


class Contents:
    """The distinct tensors in some values, the lists and tuples, and what their containers hold now."""

    def __init__(self, tree: Any) -> None:
        found: dict[int, tuple[Path, Tensor]] = {}
        walk = _Walk(Tensor, lambda path, tensor: found.setdefault(id(tensor), (path, tensor))[1])
        walk(tree)
        self.paths, self.tensors = [path for path, _ in found.values()], [each for _, each in found.values()]
        self.sequences, self._containers = walk.sequences, walk.containers.values()

    def restore(self) -> None:
        for container, entries in self._containers:
            if isinstance(container, list):
                container[:] = entries.values()
                continue
            now = _own_entries(container) or {}
            for key in now.keys() - entries.keys():
                del (container if isinstance(container, MutableMapping) else vars(container))[key]
            for key, value in entries.items():
                if key not in now or now[key] is not value:
                    _set_entry(container, key, value)


class _Slot(int):
    """Stands for a tensor that has been taken out."""


class Skeleton:
    """Takes the distinct tensors out of some values, until `fill` puts them or others back."""

    def __init__(self, tree: Any) -> None:
        self.paths: list[Path] = []
        self.tensors: list[Tensor] = []
        slots: dict[int, _Slot] = {}

        def take(path: Path, tensor: Tensor) -> _Slot:
            if id(tensor) not in slots:
                slots[id(tensor)] = _Slot(len(self.tensors))
                self.paths.append(path)
                self.tensors.append(tensor)
            return slots[id(tensor)]

        walk = _Walk(Tensor, take)
        self._tree, self.scalars = walk(tree), walk.scalars

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        tree, self._tree = self._tree, None
        return _Walk(_Slot, lambda _, slot: tensors[slot])(tree)
