"""Refuses a `loss_fn` that gives another result because it runs once for each micro-batch.

Modules' state and the generators are put back between the calls, but the script's own variables cannot be:
another thread may own them, and a flag may guard what must happen once. So they are only watched.

At every step, the micro-batches must run the same operators with the same numbers. That would miss a count
that matters only later. So a function's steps 1, 2, 4, 8 and so on also look at what its code names, for a
counter, a tensor or an iterator that changes in both of the first two calls. A library's code is not read,
so all that its objects hold counts as named.
"""

import argparse
import dis
import functools
import gc
import inspect
import io
import itertools
import math
import operator
import sys
import types
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardwise._torch import autograd
from shardwise._utils.references import is_scripts_own
from shardwise.engine.batch_group import MicroBatchGroup
from shardwise.errors import UsageError
from shardwise.state.sharded_tensor import local_part

_CALLED_UNNAMED = ("__call__", "__next__", "forward")
_COUNTED_BY_TORCH = ("last_epoch",)
_NOT_OPENED = {"shardwise", "torch", "numpy", *sys.stdlib_module_names}
"""The packages whose objects are put back, or are seen in other ways."""
_REPORTING = {"tqdm", "rich", "wandb"}
_SHORT, _MOST_LIBRARY_OBJECTS, _MOST_COMPARED = 64, 64, 1 << 18


class _Place(NamedTuple):
    name: str
    read: Callable[[], Any]
    moves_on: Callable[[Any, Any, Any], bool]
    """Given what it held before the first call, and after each of two."""


class RepeatCheck:
    """For one run."""

    def __init__(self, is_undone: Callable[[Tensor], bool]) -> None:
        """`is_undone` says of a parameter whether writes to it are undone between the calls."""
        self._is_undone = is_undone
        self._steps, self._calls = Counter[Any](), set[tuple[str, str]]()
        self._places: list[tuple[_Place, list[Any]]] = []

    def begin(self, loss_fn: Callable[..., Any], modules: Iterable[nn.Module]) -> None:
        self._steps[code := _code_of(loss_fn)] += 1
        found = _places([loss_fn, *modules], self._is_undone) if self._steps[code].bit_count() == 1 else []
        self._places, self._calls = [(place, [place.read()]) for place in found], set()

    def after_call(self, group: MicroBatchGroup, *, is_first: bool) -> None:
        self._calls |= group.calls_in_verifying | (group.calls if is_first else set())
        if new := group.calls - self._calls:
            raise _refusal(f"an operator or a number at {min(new)[0]} differs between them")
        for place, states in self._places:
            states.append(place.read())
        if not is_first:
            places, self._places = self._places, []
            if moved := [place.name for place, states in places if place.moves_on(*states)]:
                raise _refusal(f"each would move {moved[0]} on")


def _refusal(cause: str) -> UsageError:
    return UsageError(
        f"With micro_batches=, loss_fn is called once for each, and {cause}. Do that outside loss_fn, keep "
        "the state in a module's buffers or a distributed model, or drop micro_batches=."
    )


def _code_of(function: Any) -> Any:
    """It stays the same where the script makes a new function or object for each step."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


# --- Finding what the code names ---


class _Names(NamedTuple):
    used: frozenset[Any]
    counting: frozenset[Any]
    """Those that it assigns to or takes the length of, and the constants that may be keys that it sets."""


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    inner = list(map(_names_in, filter(inspect.iscode, code.co_consts)))
    keys = {each for each in code.co_consts if type(each) in (int, str)}
    counting, is_in_len = set[Any](), False
    for each in dis.get_instructions(code):
        if each.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL") or (
            is_in_len and type(each.argval) is str
        ):
            counting.add(each.argval)
        elif each.opname == "STORE_SUBSCR":
            counting |= keys
        is_in_len = (is_in_len and "CALL" not in each.opname) or each.argval == "len"
    return _Names(
        frozenset((*code.co_names, *code.co_freevars, *keys)).union(*(each.used for each in inner)),
        frozenset(counting).union(*(each.counting for each in inner)),
    )


_Entry = tuple[Any, Callable[[], Any]]
"""A variable, an attribute or an item, and a function that reads it."""


def _places(roots: list[Any], is_undone: Callable[[Tensor], bool]) -> list[_Place]:
    used, counting = set[Any](_CALLED_UNNAMED), set[Any](_COUNTED_BY_TORCH)
    seen: dict[int, Any] = {}
    opened = 0
    unused: list[_Entry] = []
    found, pending = list[_Entry](), roots
    while pending:
        new: list[_Entry] = []
        for value in pending:
            if not isinstance(value, int | float | str | None) and id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, types.FunctionType) and is_scripts_own(value):
                    used |= (names := _names_in(value.__code__)).used
                    counting |= names.counting
                if opened < _MOST_LIBRARY_OBJECTS and (held := _held_by_library(value)):
                    opened, new = opened + 1, new + held
                    counting.update(name for name, read in held if type(read()) in (int, float))
                new += _items(value, is_undone)
                unused += _attributes(value)
                pending += _parts(value)
        new += [each for each in unused if each[0] in used]
        unused = [each for each in unused if each[0] not in used]
        found, pending = found + new, [read() for _, read in new]
    return list(
        filter(None, (_place(name, read, is_undone, may_count=name in counting) for name, read in found))
    )


def _items(value: Any, is_undone: Callable[[Tensor], bool]) -> list[_Entry]:
    """What code may go through without naming it."""
    if isinstance(value, nn.Module):
        own = dict.items(autograd.own_parameters(value))
        return [
            (f"the parameter {k}", local_part(v).detach) for k, v in own if v is not None and not is_undone(v)
        ]
    if isinstance(value, Optimizer | LRScheduler):
        return [
            (name, functools.partial(getattr, value, name, None)) for name in ("param_groups", "last_epoch")
        ]
    if isinstance(value, list | tuple):
        return [(at, functools.partial(_item, value, at)) for at in range(min(len(value), _SHORT))]
    keys = list(itertools.islice(value, _SHORT)) if isinstance(value, dict) else ()
    return [(key, functools.partial(dict.get, value, key)) for key in keys if key != "params"]


def _attributes(value: Any) -> list[_Entry]:
    found: list[_Entry] = []
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        found = [(name, functools.partial(_contents, cell)) for name, cell in cells]
        names = _names_in(value.__code__).used if is_scripts_own(value) else ()
        found += [(name, functools.partial(value.__globals__.get, name)) for name in names]
    if is_scripts_own(value) or isinstance(value, types.SimpleNamespace | argparse.Namespace):
        table, slots = getattr(value, "__dict__", {}), getattr(type(value), "__slots__", ())
        found += [(name, functools.partial(table.get, name)) for name in list(table)]
        found += [(name, functools.partial(getattr, value, name, None)) for name in slots]
    if isinstance(value, nn.Module):  # Its own numbers, tensors and containers are put back.
        return [each for each in found if not isinstance(each[1](), int | float | Tensor | list | dict)]
    return found


def _held_by_library(value: Any) -> list[_Entry]:
    """Such as the count and the weights of its moving average, or of its schedule."""
    packages = [each.__module__.partition(".")[0] for each in type(value).__mro__]
    if is_scripts_own(value) or isinstance(value, nn.Module | type | Iterator):
        return []
    if packages[0] in _NOT_OPENED or not _REPORTING.isdisjoint(packages):
        return []
    table = getattr(value, "__dict__", {})
    return [(name, functools.partial(table.get, name)) for name in list(table)[:_SHORT]]


def _item(items: Sequence[Any], at: int) -> Any:
    return next(iter(items[at : at + 1]), None)


def _contents(cell: types.CellType) -> Any:
    return next(iter(gc.get_referents(cell)), None)


def _parts(value: Any) -> Iterable[Any]:
    """What else code may come to by way of `value`, whatever its names are."""
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, nn.Module):
        return type(value), *autograd.forward_hooks(value)
    if isinstance(value, property):
        return value.fget, value.fset
    if not is_scripts_own(value):
        return ()
    return value.__bases__ if isinstance(value, type) else (type(value),)


# --- Telling whether it moves on ---


def _place(
    name: Any, read: Callable[[], Any], is_undone: Callable[[Tensor], bool], *, may_count: bool
) -> _Place | None:
    value, label = read(), name if isinstance(name, str) else f"an item [{name}]"
    if type(value) in (int, float):
        return _Place(label, read, _counts) if may_count else None
    if type(value) in (Tensor, np.ndarray) or (type(value) is nn.Parameter and not is_undone(value)):
        return _Place(label, lambda: _values(read()), _changes_twice(operator.eq))
    if isinstance(value, list | deque):
        return _Place(label, value.__len__, _counts if may_count else _shrinks)
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return _Place(f"the iterator {label}", lambda: _position(value), _changes_twice(_are_at_one_position))
    return None


def _counts(*states: Any) -> bool:
    """By equal steps or factors. A clock does not, and harms nothing."""
    if not all(type(each) in (int, float) for each in states):
        return False
    before, first, second = states
    if first in (before, second) or (type(first) is float and math.isclose(before, first, rel_tol=1e-6)):
        return False
    has_equal_factors = math.isclose(first * first, before * second, rel_tol=1e-14)
    return has_equal_factors or math.isclose(first - before, second - first)


def _shrinks(before: int, first: int, second: int) -> bool:
    return before > first > second


def _changes_twice(are_same: Callable[[Any, Any], bool]) -> Callable[[Any, Any, Any], bool]:
    return lambda before, first, second: not (are_same(before, first) or are_same(first, second))


def _values(array: Any) -> int | None:
    """A checksum of its first entries. A micro-batch's result has none, and cannot be read anyway."""
    is_plain = type(array) in (Tensor, nn.Parameter) and array.layout is torch.strided
    if is_plain and not (array.is_nested or array.is_meta or array.is_quantized):
        entries = array.detach().reshape(-1)[:_MOST_COMPARED]
        dense = torch.empty(len(entries), dtype=entries.dtype, device="cpu").copy_(entries)
        array = dense.view(torch.uint8).numpy()
    return zlib.crc32(array.flat[:_MOST_COMPARED].tobytes()) if type(array) is np.ndarray else None


def _position(iterator: Iterator[Any]) -> list[Any]:
    """What it and the iterators inside it hold, such as a generator's variables."""
    found: list[Any] = []
    pending = [iterator]
    for each in itertools.islice(pending, _SHORT):
        found.append(repr(each) if isinstance(each, itertools.count) else operator.length_hint(each))
        parts = list(vars(each).values()) if hasattr(each, "__dict__") else gc.get_referents(each)
        pending += [part for part in parts if isinstance(part, Iterator) and not isinstance(part, io.IOBase)]
        found += [len(part) if type(part) is list else part for part in parts]
    return found


def _are_at_one_position(one: list[Any], other: list[Any]) -> bool:
    pairs = itertools.zip_longest(one, other)
    return all(a is b or (type(a) is type(b) and isinstance(a, int | str) and a == b) for a, b in pairs)
