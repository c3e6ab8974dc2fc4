"""Lets a `loss_fn` that runs once for each micro-batch change its batch and the script's state only once.

`SideEffects` finds the variables and attributes that the script's own functions name, starting from
`loss_fn`, and puts them back before each later micro-batch. Going by names keeps it away from what the
script's other threads own, such as a prefetcher's queue. Modules' own attributes are left to `snapshot`.
"""

import argparse
import collections
import contextlib
import functools
import gc
import inspect
import io
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise._torch.tree import leaves_by_path, map_tensors
from shardwise._utils.references import is_scripts_own
from shardwise.engine.batch_aliases import check_separate
from shardwise.engine.batch_group import MicroBatchGroup
from shardwise.engine.batch_tensor import from_local, local_of, shard_spec, term_of_sum
from shardwise.errors import UsageError

_CONTAINERS = (list, dict, set, collections.deque)
_CALLED_UNNAMED = ("__call__", "__next__", "__enter__", "__exit__", "forward")
_SHORT, _MOST_COPIED, _MOST_COPIED_BYTES = 64, 1 << 16, 1 << 20
_UNSET = object()


class BatchCopies:
    """All micro-batches but the last are given a copy of the batch.

    Autograd could not add up their gradients of a field, nor of another tensor that is not the engine's: each
    has only some of the rows, or is a term of a mean.
    """

    def __init__(self, batch: Any, others: Iterable[Tensor], is_parameter: Callable[[Tensor], bool]) -> None:
        self._batch = batch
        self._fields = {k: v for k, v in leaves_by_path(batch, "batch").items() if isinstance(v, Tensor)}
        found = (*self._fields.values(), *others)
        self._leaves = {id(each): each for each in found if each.is_leaf and not is_parameter(each)}
        self._terms = collections.defaultdict[int, list[Tensor]](list)

    @contextlib.contextmanager
    def for_micro_batch(self, *, is_last: bool) -> Iterator[Any]:
        given = self._batch if is_last else map_tensors(self._copy, self._batch, "batch")
        found = leaves_by_path(given, "batch")
        versions = {path: autograd.version(found[path]) for path in self._fields}
        copies = {id(field): found[path] for path, field in self._fields.items()}
        leaves = [(key, copies.get(key, leaf)) for key, leaf in self._leaves.items()]
        earlier = [leaf.grad for _, leaf in leaves]
        for _, leaf in leaves:
            leaf.grad = None
        try:
            yield given
        finally:
            for (key, leaf), gradient in zip(leaves, earlier, strict=True):
                if leaf.is_leaf and leaf.grad is not None:
                    self._terms[key].append(leaf.grad)
                if leaf.is_leaf:
                    leaf.grad = gradient
        written = [path for path, before in versions.items() if autograd.version(found[path]) != before]
        if written and not is_last:
            check_separate(self._fields, written)

    def join_gradients(self, group: MicroBatchGroup) -> None:
        for key, terms in self._terms.items():
            if (spec := shard_spec(terms[0])) and len(spec.sizes) == group.parts:
                own = torch.cat(list(map(local_of, terms)), spec.dim)
                total = from_local(own, group.over_ranks(spec), group.whole)
            else:
                total = functools.reduce(torch.add, (term_of_sum(each, group) for each in terms))
            leaf = self._leaves[key]
            leaf.grad = total if leaf.grad is None else leaf.grad + total

    def _copy(self, _: str, field: Tensor) -> Tensor:
        if id(field) in self._leaves:
            return field.detach().clone().requires_grad_(field.requires_grad)
        return field.clone()


class _Place(NamedTuple):
    """Something that `loss_fn` may change."""

    name: str
    read: Callable[[], Any]
    are_same: Callable[[Any, Any], bool]
    write: Callable[[Any], object] | None
    """None if it cannot be put back."""


class SideEffects:
    """Is made before the first micro-batch."""

    def __init__(self, loss_fn: Callable[..., Any], modules: Iterable[nn.Module]) -> None:
        places, found = _places([loss_fn, *filter(is_scripts_own, modules)])
        self._saved = [(place, place.read()) for place in places]
        self.trainable = [each for each in found if isinstance(each, Tensor) and each.requires_grad]
        self._undone: dict[int, Any] = {}

    def undo(self) -> None:
        for at, (place, before) in enumerate(self._saved):
            if place.are_same(now := place.read(), before):
                continue
            if place.write is None:
                raise UsageError(
                    f"With micro_batches=, loss_fn runs once for each, and its change to {place.name} cannot "
                    "be undone in between. Make that change before run.backward, or drop micro_batches=."
                )
            self._undone[at] = now
            place.write(before)

    def finish(self) -> None:
        """A change that the last micro-batch has not made again was another's, such as a signal handler's."""
        for at, value in self._undone.items():
            place, before = self._saved[at]
            if place.write and place.are_same(place.read(), before):
                place.write(value)


# --- Finding the places ---


def _places(roots: list[Any]) -> tuple[list[_Place], list[Any]]:
    """And all the objects on the way to them."""
    names, places = set(_CALLED_UNNAMED), dict[Any, _Place]()
    seen: dict[int, Any] = {}
    holders: list[tuple[Any, set[str]]] = []
    """Each of the script's objects, with the names that have been looked up on it."""
    pending = [("loss_fn", each) for each in roots]

    def add(key: Any, place: _Place) -> None:
        pending.append((place.name, places.setdefault(key, place).read()))

    while pending:
        for name, value in pending:
            if isinstance(value, int | float | str | None) or id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, types.FunctionType):
                own = _names_in(value.__code__) if is_scripts_own(value) else frozenset[str]()
                names |= own
                for each, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                    add(id(cell), _cell(each, cell))
                for each in sorted(own & value.__globals__.keys()):
                    add((id(value.__globals__), each), _entry(each, value.__globals__))
            elif _has_scripts_attributes(value):
                holders.append((value, set()))
            elif place := _contents(name, value):
                places[id(value), None] = place
            pending += [(name, each) for each in _parts(value)]
        pending.clear()
        for holder, done in holders:
            for each in sorted(names.intersection(getattr(holder, "__dict__", ())) - done):
                done.add(each)
                if isinstance(holder, nn.Module):
                    pending.append((each, vars(holder)[each]))
                else:
                    add((id(holder), each), _attribute(each, holder))
    return list(places.values()), list(seen.values())


def _has_scripts_attributes(value: Any) -> bool:
    """Whether it is an object, a class or a module of the script's, or a namespace."""
    return isinstance(value, types.SimpleNamespace | argparse.Namespace) or (
        is_scripts_own(value) and not isinstance(value, (Tensor, *_CONTAINERS))
    )


def _parts(value: Any) -> Iterable[Any]:
    """What else code may come to by way of `value`, whatever its names are."""
    if isinstance(value, types.FunctionType):
        return value.__defaults__ or ()
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return (value.__self__,)
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, (tuple, *_CONTAINERS)):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _SHORT else ()
    return value.__bases__ if isinstance(value, type) else (type(value),) * is_scripts_own(value)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


# --- The kinds of place ---


def _cell(name: str, cell: types.CellType) -> _Place:
    def read() -> Any:
        with contextlib.suppress(ValueError):
            return cell.cell_contents
        return _UNSET

    def write(value: Any) -> None:
        delattr(cell, "cell_contents") if value is _UNSET else setattr(cell, "cell_contents", value)

    return _Place(name, read, operator.is_, write)


def _entry(name: str, table: dict[str, Any]) -> _Place:
    def write(value: Any) -> None:
        table.pop(name) if value is _UNSET else table.update({name: value})

    return _Place(name, lambda: table.get(name, _UNSET), operator.is_, write)


def _attribute(name: str, holder: Any) -> _Place:
    if not isinstance(holder, type):
        return _entry(name, vars(holder))
    return _Place(
        name, lambda: vars(holder).get(name), operator.is_, functools.partial(setattr, holder, name)
    )


def _contents(name: str, value: Any) -> _Place | None:
    """For what changes in place."""
    if isinstance(value, _CONTAINERS):
        return _container(name, value)
    if type(value) is Tensor:
        return _tensor(name, value)
    if type(value) is np.ndarray and value.nbytes <= _MOST_COPIED_BYTES and value.dtype.kind != "O":
        return _Place(
            name, value.copy, lambda a, b: a.tobytes() == b.tobytes(), functools.partial(np.copyto, value)
        )
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return _Place(f"the iterator {name}", lambda: _position(value), _are_at_one_position, None)
    return None


def _container(name: str, container: Any) -> _Place:
    """Of a long list, only what is appended is followed."""
    start = len(container) if len(container) > _MOST_COPIED else 0
    if start and not isinstance(container, list):
        return _Place(f"the large {name}", container.__len__, operator.eq, None)

    def read() -> list[Any]:
        if isinstance(container, dict):
            return list(itertools.chain.from_iterable(container.items()))
        return container[start:] if start else list(container)

    def write(entries: list[Any]) -> None:
        if isinstance(container, list):
            container[start:] = entries
            return
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(entries[::2], entries[1::2], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(entries)

    return _Place(name, read, lambda a, b: len(a) == len(b) and all(map(operator.is_, a, b)), write)


def _tensor(name: str, tensor: Tensor) -> _Place:
    """It goes by the version, since comparing values would wait for the device."""
    if tensor.is_sparse or tensor.is_nested or tensor.numel() * tensor.itemsize > _MOST_COPIED_BYTES:
        return _Place(f"the large tensor {name}", lambda: autograd.version(tensor), operator.eq, None)
    writes = [0]

    def read() -> tuple[int, Tensor]:
        return autograd.version(tensor) - writes[0], tensor.detach().clone()

    def write(saved: tuple[int, Tensor]) -> None:
        tensor.detach().copy_(saved[1])
        writes[0] = autograd.version(tensor) - saved[0]

    return _Place(name, read, lambda a, b: a[0] == b[0], write)


def _position(iterator: Iterator[Any]) -> list[Any]:
    """What it and the iterators inside it hold, such as a generator's variables."""
    found: list[Any] = []
    pending = [iterator]
    for each in pending:
        if len(pending) > _SHORT:
            break
        found.append(repr(each) if isinstance(each, itertools.count) else operator.length_hint(each))
        parts = list(vars(each).values()) if hasattr(each, "__dict__") else gc.get_referents(each)
        pending += [part for part in parts if isinstance(part, Iterator) and not isinstance(part, io.IOBase)]
        found += [len(part) if type(part) is list else part for part in parts]
    return found


def _are_at_one_position(one: list[Any], other: list[Any]) -> bool:
    pairs = itertools.zip_longest(one, other)
    return all(a is b or (type(a) is type(b) and isinstance(a, int | str) and a == b) for a, b in pairs)
