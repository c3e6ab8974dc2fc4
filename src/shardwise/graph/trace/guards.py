"""Guards on the Python values that a capture turns into constants.

[Note: What a snapshot guards]
A snapshot holds the Python values that a step can reach, other than through its batch. Two calls with equal
snapshots trace to the same graph, as far as can be told without running them. Library code is assumed not to
change. Of other objects, only named attributes are read. A name in the script's own code counts everywhere.
A name in a library's function counts only for what that function belongs to or closes over. Code that
computes names, as with `vars`, may read any setting of the script's own objects.
"""

import argparse
import dis
import enum
import functools
import hashlib
import numbers
import pickle
import random
import re
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._torch.autograd import MODULE_INTERNALS, gradient_hooks, module_hooks
from shardwise.graph.trace.diagnosis import Untraceable, explain

# --- Bytecode: the names that a function, and the functions inside it, may read ---

_REFLECTING = {"vars", "__dict__", "asdict", "astuple", "attrgetter"}
# The arguments of `getattr(some.thing, "name", default)`. In any other form, the name counts as computed.
_OBJECT = r"(LOAD|BUILD)_\w+ (LOAD_ATTR |LOAD_(CONST|SMALL_INT) BINARY_(SUBSCR|OP) )*"
_LITERAL = re.compile(rf"{_OBJECT}LOAD_CONST ({_OBJECT})?(PRE)?CALL")


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """Strings count too, for `getattr`."""
    found = (each for part in _code_objects(code) for each in (*part.co_names, *part.co_consts))
    return frozenset(each for each in found if isinstance(each, str))


@functools.lru_cache(maxsize=2048)
def operands_of(code: CodeType, opname: str) -> dict[str, None]:
    """Each once, in order."""
    instructions = (each for part in _code_objects(code) for each in dis.get_instructions(part))
    return dict.fromkeys(each.argval for each in instructions if each.opname == opname)


@functools.lru_cache(maxsize=1024)
def uses_reflection(code: CodeType) -> bool:
    """Whether it may read an attribute that it does not spell out."""
    for part in _code_objects(code):
        if _REFLECTING.intersection(part.co_names):
            return True
        instructions = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        for at, each in enumerate(instructions):
            if (each.opname, each.argval) == ("LOAD_GLOBAL", "getattr") and not _LITERAL.match(
                " ".join(later.opname for later in instructions[at + 1 :])
            ):
                return True
    return False


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _code_objects(inner)


# --- Snapshots ---

Route = tuple[Hashable, ...]
"""How a value was reached."""

_PLAIN = (
    numbers.Number,
    str,
    bytes,
    type(None),
    range,
    slice,
    enum.Enum,
    np.generic,
    torch.dtype,
    torch.device,
)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_MOST_ITEMS, _DEEPEST = 1000, 12
_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    str(Path(torch.__file__).parents[1]),
    str(Path(__file__).parents[2]),
)
# Methods that run without being named.
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_IMPLICIT = (
    *("__call__", "__getitem__", "__getattr__", "__contains__", "__iter__", "__torch_function__"),
    *("__float__", "__int__", "__index__", "__bool__", "__neg__", "__lt__", "__le__", "__gt__", "__ge__"),
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
)
_DATA = (*_PLAIN, Tensor, np.ndarray, tuple, list, dict)
_OF_AUTOGRAD = ("forward", "setup_context", "backward")


@dataclass
class Snapshot:
    """The guarded values of one call. See [Note: What a snapshot guards]."""

    values: dict[Route, Any] = field(default_factory=dict)
    tensors: dict[Route, Tensor] = field(default_factory=dict)
    """These are inputs of the graph, so another of the same shape may take the place of each."""
    generators: dict[Route, Any] = field(default_factory=dict)
    """Python's and NumPy's, from which the step must not draw."""
    scalers: list[torch.amp.GradScaler] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """Those that the script's own code spells out."""

    def difference(self, other: "Snapshot") -> str:
        """The first value in which two snapshots differ, as the step's code would name it."""
        return format_route(
            next(r for r in (*self.values, *other.values) if self.values.get(r) != other.values.get(r))
        )

    def flags_flipped(self, after: "Snapshot") -> list[str]:
        """Other than a module's mode, which a step sets before it calls the module."""
        flags = dict.fromkeys([*self._flags(), *(r for r in after._flags() if r[-1] in after.names)])
        return [
            format_route(r)
            for r in flags
            if r[-1] != "training" and after.values.get(r) != self.values.get(r)
        ]

    def follow(self, before: "Snapshot", after: "Snapshot") -> None:
        """Takes on what another capture changed by its side effects, such as a count of its calls."""
        for route in before.values.keys() | after.values.keys():
            if self.values.get(route) == before.values.get(route) != after.values.get(route):
                self.values.pop(route, None)
                self.values.update({route: after.values[route]} if route in after.values else {})

    def _flags(self) -> list[Route]:
        return [r for r, value in self.values.items() if isinstance(value, tuple) and value[:1] == (bool,)]


def format_route(route: Route) -> str:
    return ".".join(str(part) for part in route[1:] if part != "") or str(route[0])


def snapshot(function: Callable[..., Any], model: nn.Module, device: torch.device) -> Snapshot:
    walk = _SnapshotWalker()
    walk.modules(model, ("model",), with_tensors=False)
    parameters = list(model.named_parameters())
    walk.seen |= {id(tensor): ("model", name) for name, tensor in (*parameters, *model.named_buffers())}
    for name, parameter in parameters:
        if hooks := gradient_hooks(parameter):
            walk.visit(hooks, ("model", name, "hooks"))
    walk.visit(function, ("loss_fn",))
    walk.attributes()
    casts = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    walk.found.values["autocast",] = (casts, torch.get_default_dtype())
    return walk.found


class _SnapshotWalker:
    def __init__(self) -> None:
        self.found = Snapshot()
        self.seen: dict[int, Route] = {}
        self._names = set(_IMPLICIT)
        self._names_below: dict[Route, set[str]] = {}
        self._reflecting: set[Hashable] = set()
        """The roots of the routes at which there is code that computes the names that it reads."""
        self._objects: list[tuple[Any, Route, set[str]]] = []

    def visit(self, value: Any, route: Route) -> None:
        values = self.found.values
        if isinstance(value, _PLAIN):
            values[route] = (type(value), value if value == value else "nan")
            return
        # Equal tuples may or may not be one object, and which does not matter.
        if (
            not isinstance(value, tuple | types.MethodType)
            and (first := self.seen.setdefault(id(value), route)) != route
        ):
            values[route] = first
            return
        values[route] = type(value)
        if len(route) > _DEEPEST:
            return
        if isinstance(value, Tensor):
            values[route] = (value.shape, value.dtype, value.device, value.requires_grad, value.is_leaf)
            self.found.tensors[route] = value
        elif isinstance(value, np.ndarray):
            values[route] = (value.shape, value.dtype, hashlib.sha1(value.flat[: 1 << 20].tobytes()).digest())
        elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            self.found.generators[route] = value
        elif isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, GENERATORS):
            self.visit(value.__self__, (*route, ""))
        elif isinstance(value, nn.Module):
            self.modules(value, route, with_tensors=True)
        elif isinstance(value, types.FunctionType):
            self._function(value, route)
        elif isinstance(value, types.MethodType):
            self._name_below(route, value.__func__)
            self._each({"": value.__func__, "self": value.__self__}.items(), route)
        elif isinstance(value, functools.partial):
            self._each([("", value.func), *enumerate(value.args), *value.keywords.items()], route)
        elif isinstance(value, Mapping | list | tuple | deque | set | frozenset):
            self._container(value, route)
        elif isinstance(value, types.ModuleType | types.BuiltinFunctionType | type) and _is_library(value):
            values[route] = value
        elif callable(value) and not hasattr(value, "__dict__"):  # such as `Tensor.sum`
            values[route] = repr(value)
        else:
            if isinstance(value, torch.amp.GradScaler):
                self.found.scalers.append(value)
            if isinstance(value, type) and issubclass(value, torch.autograd.Function):
                self._names_below[route] = set(_OF_AUTOGRAD)
            self._objects.append((value, route, set()))

    def modules(self, root: nn.Module, route: Route, *, with_tensors: bool) -> None:
        """A module's settings count whether or not they are named, since library code reads them."""
        self.seen[id(root)] = route
        for path, module in root.named_modules():
            own, here = vars(module), (*route, path)
            self.seen.setdefault(id(module), here)
            self.found.values[here] = type(module)
            for kind, hooks in module_hooks(module).items():
                self._each(enumerate(h for h in hooks if not _is_ours(type(h))), (*here, kind))
            for name, value in own.items():
                if name not in MODULE_INTERNALS and (with_tensors or not isinstance(value, Tensor)):
                    if name == "config" and id(value) not in self.seen:
                        self._names |= set(getattr(value, "__dict__", ()))
                    self.visit(value, (*here, name))
            if with_tensors:
                self._each(
                    [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)], here
                )
            if id(type(module)) not in self.seen and not _is_library(type(module)):
                self._names.add("forward")
                self.visit(type(module), (*here, "class"))

    def attributes(self) -> None:
        """Reads the named attributes of every object found, which may lead to more code and more names."""
        is_growing = True
        while is_growing:
            is_growing = False
            for value, route, done in self._objects:
                scopes = (self._names_below.get(route[:end], ()) for end in range(len(route) + 1))
                settings = _settings_of(value) if self._reflecting & {"loss_fn", route[0]} else ()
                if names := self._names.union(*scopes, settings) - done:
                    done |= names
                    is_growing = True
                    self._read(value, route, names)

    def _read(self, value: Any, route: Route, names: set[str]) -> None:
        is_class = isinstance(value, type)
        tables = [] if is_class else [getattr(value, "__dict__", {})]
        for kind in (value if is_class else type(value)).__mro__:
            if not _is_library(kind):
                tables.append(vars(kind))
            elif not (is_class or _is_ours(kind)):
                for name in names.intersection(vars(kind)):
                    self._name_below(route, _unwrapped(vars(kind)[name], None, name))
        for name in sorted(set[str]().union(*map(names.intersection, tables))):
            for depth, table in enumerate(table for table in tables if name in table):
                self.visit(_unwrapped(table[name], value, name), (*route, "super()." * depth + name))

    def _name_below(self, route: Route, function: Any) -> None:
        if isinstance(function, types.FunctionType):
            self._names_below.setdefault(route, set()).update(names_in(function.__code__))

    def _function(self, function: types.FunctionType, route: Route) -> None:
        code = self.found.values[route] = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._each(((name, cell.cell_contents) for name, cell in cells if _is_set(cell)), route)
        self._each([*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()], route)
        if code.co_filename.startswith(_LIBRARIES):
            self._name_below(route, function)
        else:
            self._names |= names_in(code)
            self.found.names.update(names_in(code), code.co_freevars)
            if uses_reflection(code):
                self._reflecting.add(route[0])
            modules = ((name, sys.modules.get(name)) for name in operands_of(code, "IMPORT_NAME"))
            self._each(((name, each) for name, each in modules if each and not _is_library(each)), route)
            if vars(function):
                self._objects.append((function, (*route, ""), set()))
            self._each(
                (
                    (name, function.__globals__[name])
                    for name in operands_of(code, "LOAD_GLOBAL")
                    if name in function.__globals__
                ),
                route,
            )

    def _container(self, items: Any, route: Route) -> None:
        self.found.values[route] = (type(items), len(items))
        if getattr(items, "__dict__", None) and not _is_library(type(items)):
            self._objects.append((items, (*route, ""), set()))
        if len(items) > _MOST_ITEMS:
            return
        if isinstance(items, set | frozenset):
            self.found.values[route] = frozenset(items)
        else:
            self._each(items.items() if isinstance(items, Mapping) else enumerate(items), route)

    def _each(self, items: Iterable[tuple[Hashable, Any]], route: Route) -> None:
        for key, value in items:
            self.visit(value, (*route, key))


def _unwrapped(found: Any, owner: Any, name: str) -> Any:
    if isinstance(found, types.MemberDescriptorType):  # one of `__slots__`
        return getattr(owner, name, None)
    if isinstance(found, property):
        return found.fget
    return found.__func__ if isinstance(found, staticmethod | classmethod) else found


def _settings_of(value: Any) -> set[str]:
    """The attributes of a record that hold data, or further records."""
    if not _is_record(value):
        return set()
    owners = (value, *(value if isinstance(value, type) else type(value)).__mro__)
    return {
        name
        for owner in owners
        for name, found in getattr(owner, "__dict__", {}).items()
        if not name.startswith("__") and _is_setting(_unwrapped(found, value, name))
    }


def _is_setting(value: Any) -> bool:
    is_code = callable(value) or isinstance(value, types.ModuleType)
    return isinstance(value, _DATA) or (not is_code and _is_record(value))


def _is_record(value: Any) -> bool:
    """A namespace, a dataclass, or anything of the script's own."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace) or is_dataclass(value):
        return not _is_ours(type(value))
    return not _is_library(value if isinstance(value, type | types.ModuleType) else type(value))


def _is_library(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    name = value.__name__ if is_module else getattr(value, "__module__", None)
    file = getattr(value if is_module else sys.modules.get(name or ""), "__file__", None)
    return name != "__main__" and (file is None or file.startswith(_LIBRARIES))


def _is_ours(kind: type) -> bool:
    """Whether a class is Shardwise's. A run's hooks and handles change with every step, but not its graph."""
    return kind.__module__.startswith("shardwise.")


def _is_set(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


# --- Draws from Python's and NumPy's generators ---

_DRAW_REMEDY = "Draw with `torch.rand` and choose with `torch.where`"


@contextmanager
def refusing_global_draws() -> Iterator[None]:
    """Refuses draws from Python's and NumPy's global generators, which a graph would hold as constants.

    Only this thread's draws are refused, since a data loader may be drawing in another.
    """
    thread: int | None = threading.get_ident()

    def watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                raise _draw_error(name)
            return function(*args, **kwargs)

        return draw

    functions = [
        (module, name, function)
        for module in (random, np.random)
        for name, function in vars(module).items()
        if isinstance(getattr(function, "__self__", None), GENERATORS) and not name.endswith("state")
    ]
    for module, name, function in functions:
        setattr(module, name, watched(f"{module.__name__}.{name}", function))
    try:
        yield
    finally:
        thread = None  # A module that was imported meanwhile may keep one of the stand-ins.
        for module, name, function in functions:
            setattr(module, name, function)


@contextmanager
def refusing_draws_from(generators: Mapping[Route, Any]) -> Iterator[None]:
    """Refuses draws from the generators that the step's own code names."""
    before = {route: pickle.dumps(generator) for route, generator in generators.items()}
    yield
    for route, generator in generators.items():
        if pickle.dumps(generator) != before[route]:
            raise explain(_draw_error(format_route(route)))


def _draw_error(name: str) -> Untraceable:
    return Untraceable(
        f"it draws from a generator that is not torch's, {name}, and every step would repeat that draw",
        _DRAW_REMEDY,
    )
