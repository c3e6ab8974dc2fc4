"""Reads the code that built a model, without running it, for what it writes to the model's meta tensors.

This is abstract interpretation over the finished model. An expression's value is the list of the objects
that it may be. Every branch is taken, and each loop's body is read once, for all its items.
"""

import ast
import builtins
import dataclasses
import functools
import inspect
import sys
import types
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import own_parameters, version
from shardwise._torch.subclass import own_buffers
from shardwise._utils import source_code
from shardwise._utils.references import is_scripts_own, referents
from shardwise.init.code_values import (
    UNKNOWN,
    Instance,
    Values,
    attribute_of,
    distinct,
    has,
    indexed,
    members,
    only,
    parts_of,
    super_of,
)
from shardwise.init.pretrained import is_pretrained

RESETS = ("reset_parameters", "_reset_parameters")
_PRETRAINED_RESETS = ("post_init", "init_weights", "initialize_weights", "_init_weights")
_NOT_READ = {"torch", "transformers", "peft", "shardwise", "numpy", *sys.stdlib_module_names} - {"__main__"}
"""The default init repeats what the constructors of the first three do."""
_KEEPING_VALUES = ("requires_grad_", "share_memory_", "detach_", "clip_grad_norm_", "clip_grad_value_")
_CASTS = ("float", "double", "half", "bfloat16", "type", "cpu", "cuda")
_LISTINGS = ("modules", "children", "parameters", "buffers")
_DEEPEST = 24

_NEW_PARAMETER = object()


class Write(NamedTuple):
    where: str
    operation: str
    """Its name and its other arguments."""
    targets: frozenset[Tensor]
    """All that it may write to."""
    is_creation: bool = False
    """Whether a constructor assigns its own module's tensor."""


class Reset(NamedTuple):
    """The module that is being built runs the reset that the default init runs."""

    is_inherited: bool
    """Whether a constructor of torch's or of transformers' does so."""


class MetaNamed(NamedTuple):
    """The code names the meta device."""


Event = Write | Reset | MetaNamed


@dataclasses.dataclass
class _Scope:
    file: str
    outer: Mapping[str, Any]
    """The real variables: globals, closures, and the locals of a running frame."""
    names: dict[str, Values]
    receivers: Values = dataclasses.field(default_factory=list)
    """The function's first argument."""
    result: Values = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Function:
    node: source_code.Definition
    scope: _Scope


def read_method(module: nn.Module, name: str, *, is_trusted: bool = True) -> list[Event]:
    """What the module's constructor or reset does, in order. Unless `is_trusted`, that includes the methods
    that it has from transformers or PEFT."""
    reader = _Reader(module, is_method=True, is_trusted=is_trusted)
    for method in reader.attribute([module], name):
        reader.enter(method, [], {}, has_defaults=name != "__init__")
    return reader.events


def read_script(model: nn.Module) -> list[Event]:
    """What the script's running functions have done so far, in order. Constructors are left out."""
    reader, frames, frame = _Reader(model, is_method=False), [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    for frame in reversed(frames):
        if is_scripts_own(sys.modules.get(frame.f_globals.get("__name__", ""), sys)):
            scope = _Scope(
                frame.f_code.co_filename, ChainMap(source_code.variables(frame), frame.f_globals), {}
            )
            reader.read_until(frame.f_lineno, source_code.statements(frame.f_code), scope)
    return reader.events


class _Reader:
    def __init__(self, root: nn.Module, *, is_method: bool, is_trusted: bool = True) -> None:
        self.events: list[Event] = []
        self._self = root if is_method else None
        self._is_trusted = is_trusted
        self._modules = list(root.modules())
        self._tensors = {t for t in (*root.parameters(), *root.buffers()) if t.is_meta}
        self._packages = {_package(base) for kind in set(map(type, self._modules)) for base in kind.__mro__}
        self._results: dict[Any, Values] = {}
        self._named: dict[str, Values] = {}
        self._depth = self._marks = 0

    # --- Statements ---

    def read_until(self, line: int, nodes: Iterable[ast.AST], scope: _Scope) -> None:
        """The statement at `line` is still running, so only the arguments of its calls have been read."""
        for node in nodes:
            if getattr(node, "lineno", 0) > line:
                return
            if getattr(node, "end_lineno", line) < line:
                self._read(node, scope)
            elif isinstance(node, ast.Call):
                for argument in (*node.args, *node.keywords):
                    self._read(argument, scope)
            else:
                self.read_until(line, ast.iter_child_nodes(node), scope)

    def _read(self, node: ast.AST, scope: _Scope) -> None:
        match node:
            case ast.FunctionDef():
                scope.names[node.name] = [_Function(node, scope)]
            case ast.ClassDef() | ast.AsyncFunctionDef():
                pass
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.Expr(ast.Call() as call):
                self._call(call, scope, is_statement=True)
            case ast.Assign(targets, value):
                values = self._value(value, scope)
                for target in targets:
                    self._assign(target, value, values, scope)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, value, self._value(value, scope), scope)
            case ast.AugAssign(target, _, value):
                self._value(value, scope)
                self._write(node, scope, type(node.op).__name__, [value], self._value(target, scope))
            case ast.For(target, items) | ast.comprehension(target, items):
                self._bind(target, members(self._value(items, scope)), scope)
                for each in (*node.body, *node.orelse) if isinstance(node, ast.For) else ():
                    self._read(each, scope)
            case ast.If():
                self._branch(node, scope)
            case ast.Return(ast.expr() as value):
                scope.result += self._value(value, scope)
            case ast.expr():
                self._value(node, scope)
            case _:
                for child in ast.iter_child_nodes(node):
                    self._read(child, scope)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: _Scope) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.Import):
                scope.names[name] = [sys.modules.get(alias.name if alias.asname else name, UNKNOWN)]
            elif not node.level:
                scope.names[name] = attribute_of(sys.modules.get(node.module or "", UNKNOWN), alias.name)
            elif package := scope.outer.get("__package__"):
                base = ".".join([package.rsplit(".", node.level - 1)[0], *filter(None, [node.module])])
                scope.names[name] = attribute_of(sys.modules.get(base, UNKNOWN), alias.name)

    def _branch(self, node: ast.If, scope: _Scope) -> None:
        self._value(node.test, scope)
        taken = dataclasses.replace(scope, names=dict(scope.names))
        match node.test:
            case ast.Call(ast.Name("isinstance"), [ast.Name(name) as subject, ast.expr() as second]):
                kinds = [k for each in getattr(second, "elts", [second]) for k in self._value(each, scope)]
                if kinds and all(isinstance(kind, type) for kind in kinds):
                    taken.names[name] = [
                        each
                        for each in self._value(subject, scope)
                        if not isinstance(each, nn.Module) or any(k in type(each).__mro__ for k in kinds)
                    ]
        for each in node.body:
            self._read(each, taken)
        for each in node.orelse:
            self._read(each, scope)
        for name, values in taken.names.items():
            if values is not scope.names.get(name):
                before = scope.names.get(name, [scope.outer.get(name)])
                scope.names[name] = distinct([*before, *values])

    def _assign(self, target: ast.expr, value: ast.expr, values: Values, scope: _Scope) -> None:
        match target:
            case ast.Attribute(holder, "data"):
                is_cast = isinstance(value, ast.Call) and ast.unparse(value).startswith(ast.unparse(holder))
                if not (is_cast and self._targets(values)):
                    self._write(target, scope, "=", [value], self._value(holder, scope))
            case ast.Attribute(holder, name):
                self._replace(self._value(holder, scope), name, value, values, scope)
            case ast.Subscript(holder, index):
                self._write(target, scope, "=", [index, value], self._value(holder, scope))
            case ast.Name(name) if not self._depth and name in scope.outer:  # The running frame has it.
                real = scope.outer[name]
                is_made = isinstance(value, ast.Call) and isinstance(real, nn.Module)
                is_other = is_made and not has(self._modules, real) and not self._targets(real.parameters())
                scope.names[name] = [real, *(each for each in values if not (is_other or each is UNKNOWN))]
            case _:
                self._bind(target, values, scope)

    def _bind(self, target: ast.expr, values: Values, scope: _Scope) -> None:
        if isinstance(target, ast.Name):
            scope.names[target.id] = values
        elif isinstance(target, ast.Tuple | ast.List):
            rows = [each for each in values if type(each) is tuple and len(each) == len(target.elts)]
            others = [] if len(rows) == len(values) else members(values)
            for at, part in enumerate(target.elts):
                self._bind(part, [row[at] for row in rows] + others, scope)

    def _replace(self, holders: Values, name: str, value: ast.expr, values: Values, scope: _Scope) -> None:
        """`holder.name = value`. One that is not seen to make a parameter ties two, or sets an option."""
        is_new = has(values, _NEW_PARAMETER)
        modules = self._modules if is_new and has(holders, UNKNOWN) else only(nn.Module, holders)
        tables = [own_buffers(each) | (own_parameters(each) if is_new else {}) for each in modules]
        if is_new or not self._targets(values):
            is_own = len(holders) == 1 and holders[0] is self._self
            self._write(value, scope, "=", [value], [table.get(name) for table in tables], is_creation=is_own)

    def _write(
        self,
        node: Any,
        scope: _Scope,
        name: str,
        arguments: Iterable[ast.expr | ast.keyword],
        values: Iterable[Any],
        is_creation: bool = False,
    ) -> None:
        if targets := self._targets(values):
            operation = f"{name}({', '.join(_text(each, scope) for each in arguments)})"
            self.events.append(Write(f"{scope.file}:{node.lineno}", operation, targets, is_creation))

    def _targets(self, values: Iterable[Any]) -> frozenset[Tensor]:
        return frozenset(self._tensors.intersection(only(Tensor, values)))

    def _mark(self, event: Reset | MetaNamed) -> None:
        self.events.append(event)
        self._marks += 1

    # --- Expressions ---

    def _value(self, node: ast.expr, scope: _Scope) -> Values:
        match node:
            case ast.Constant(value):
                if value == "meta" and self._self is None and not self._marks:
                    self._mark(MetaNamed())
                return [value]
            case ast.Name(name):
                return (
                    scope.names[name]
                    if name in scope.names
                    else [scope.outer.get(name, vars(builtins).get(name, UNKNOWN))]
                )
            case ast.Attribute(holder, name):
                return self.attribute(self._value(holder, scope), name)
            case ast.Subscript(holder, index):
                return indexed(self._value(holder, scope), self._value(index, scope))
            case ast.Slice():
                return [slice(None)]
            case ast.Call():
                return distinct(self._call(node, scope))
            case ast.Lambda():
                return [_Function(node, scope)]
            case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.Dict(_, items):
                return [[UNKNOWN, *(value for item in items for value in self._value(item, scope))]]
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops) | ast.DictComp(_, item, loops):
                inner = dataclasses.replace(scope, names=dict(scope.names))
                for loop in loops:
                    self._read(loop, inner)
                return [self._value(item, inner)]
            case ast.Starred(items):
                return members(self._value(items, scope))
        parts = [v for each in only(ast.expr, ast.iter_child_nodes(node)) for v in self._value(each, scope)]
        return parts if isinstance(node, ast.IfExp | ast.BoolOp) else only(list, parts)

    def attribute(self, holders: Values, name: str) -> Values:
        found = [value for holder in holders for value in attribute_of(holder, name)]
        if not found:  # The module may have been wrapped since.
            inner = (each for holder in only(nn.Module, holders) for each in holder.modules())
            found = [value for each in distinct(inner) for value in attribute_of(each, name)]
        if has(found, UNKNOWN) and not name.startswith("__"):
            if name not in self._named:
                self._named[name] = [value for each in self._modules for value in attribute_of(each, name)]
            found += self._named[name]
        return distinct(found)

    # --- Calls ---

    def _call(self, node: ast.Call, scope: _Scope, *, is_statement: bool = False) -> Values:
        name, receivers = getattr(node.func, "attr", getattr(node.func, "id", "")), []
        if isinstance(node.func, ast.Attribute):
            receivers = self._value(node.func.value, scope)
            functions = self.attribute(receivers, name)
        else:
            functions = self._value(node.func, scope)
        args = [self._value(each, scope) for each in node.args]
        kwargs = {each.arg or "": self._value(each.value, scope) for each in node.keywords}
        if self._note_write(node, scope, name, receivers, functions, args, kwargs):
            return receivers
        if (known := self._call_known(node, scope, name, receivers, args)) is not None:
            return known
        given = [value for each in args for value in each]
        if is_statement and has(functions, UNKNOWN) and (not receivers or "init" in name):
            self._give_to_unknown(node, scope, given)
        results: Values = []
        for function in functions:
            if (result := self.enter(function, args, kwargs)) is not None:
                results += result
            elif not _is_factory(function):
                results += [UNKNOWN, *only(nn.Module, [*receivers, *given])]
        return results

    def _give_to_unknown(self, node: ast.Call, scope: _Scope, given: Values) -> None:
        """A function that is called for its effect alone, such as a constructor's argument `init_method`."""
        inner = [parameter for each in only(nn.Module, given) for parameter in each.parameters()]
        self._write(node, scope, _text(node.func, scope), node.args[1:], [*given, *inner])

    def _note_write(
        self,
        node: ast.Call,
        scope: _Scope,
        name: str,
        receivers: Values,
        functions: Values,
        args: list[Values],
        kwargs: dict[str, Values],
    ) -> bool:
        """Returns whether the call is an in-place operator."""
        self._write(node, scope, name, node.args, kwargs.get("out", ()))
        kinds = [*only(type, functions), *(only(type, receivers) if name == "from_pretrained" else ())]
        is_table = any(issubclass(kind, nn.Embedding | nn.EmbeddingBag) for kind in kinds)
        if is_table and (name == "from_pretrained" or "_weight" in kwargs):
            self._write(node, scope, name, node.args, self._given_tables())
        plain = [each.func if isinstance(each, functools.partial) else each for each in functions]
        is_init = any(
            f.__module__ == "torch.nn.init"
            for f in only(types.FunctionType, plain)
            if not f.__name__.startswith(("_calculate", "calculate"))
        )
        if not (_is_in_place(name) or is_init):
            return False
        if receivers and not only(types.ModuleType, receivers) and hasattr(Tensor, name):
            written, rest = receivers, node.args
            is_parameter = ".data" in ast.unparse(node.func)
        elif is_init or all(_package(each) in _NOT_READ for each in functions):
            written, rest = next(iter([*args, *kwargs.values()]), []), node.args[1:]
            written, is_parameter = [*written, *members(only(list, written))], is_init
        else:
            return False
        is_any = is_parameter and has(written, UNKNOWN) and not only(Tensor, written)
        self._write(node, scope, name, [*rest, *node.keywords], self._tensors if is_any else written)
        return True

    def _given_tables(self) -> list[Tensor]:
        """The embeddings that may have been given their weight. Those that made their own wrote to it."""
        tables = [
            own_parameters(each).get("weight")
            for each in only((nn.Embedding, nn.EmbeddingBag), self._modules)
        ]
        weights = only(Tensor, tables)
        return [each for each in weights if not (each.is_meta and version(each))] or weights

    def _call_known(
        self, node: ast.Call, scope: _Scope, name: str, receivers: Values, args: list[Values]
    ) -> Values | None:
        """The functions of Python and torch that pass on a model's parts."""
        modules = self._modules if has(receivers, UNKNOWN) else only(nn.Module, receivers)
        first, second = (args[at] if at < len(args) else [] for at in range(2))
        if name.removeprefix("named_") in _LISTINGS and modules:
            return [list(getattr(nn.Module, name)(each)) for each in modules]
        if only(Tensor, receivers) and (name in _CASTS or _is_view(name)):
            return receivers
        match name:
            case "super":
                holders = second or scope.receivers
                return [
                    parent
                    for each in holders
                    for kind in first or [scope.outer.get("__class__")]
                    for parent in super_of(each, kind)
                ]
            case "Parameter":
                return [_NEW_PARAMETER]
            case "state_dict" if modules:
                return [[*each.parameters(), *each.buffers()] for each in modules]
            case "apply" | "map":
                inner = (
                    [m for each in modules for m in each.modules()] if name == "apply" else members(second)
                )
                if has(first, UNKNOWN) and self._self is not None:
                    self._give_to_unknown(node, scope, only(nn.Module, receivers))
                for function in first:
                    self.enter(function, [distinct(inner)], {})
                return receivers
            case "partial":
                return first
            case "getattr" if keys := only(str, second):
                return [value for key in keys for value in self.attribute(first, key)]
            case "getattr":
                return [
                    UNKNOWN,
                    *(part for each in only(nn.Module, first) for part in parts_of(each).values()),
                ]
            case "setattr" | "register_parameter" | "register_buffer" if len(args) > 1 + (name == "setattr"):
                holders, at = (first, 1) if name == "setattr" else (receivers, 0)
                for key in only(str, args[at]):
                    self._replace(holders, key, node.args[at + 1], args[at + 1], scope)
                return []
            case "list" | "tuple" | "sorted" | "reversed" | "iter" | "chain" | "filter" | "values":
                return [members([*receivers, *(value for each in args for value in each)])]
            case "next":
                return members(first)
            case "enumerate" | "items":
                return [[(UNKNOWN, each) for each in members(first or receivers)]]
            case "zip":
                blank = (None,) * len(args)
                return [
                    [(*blank[:at], v, *blank[at + 1 :]) for v in members(each)]
                    for at, each in enumerate(args)
                ]
        return None

    def enter(
        self, function: Any, args: list[Values], kwargs: dict[str, Values], *, has_defaults: bool = True
    ) -> Values | None:
        """Reads a call. Returns None if it cannot."""
        if function is None:
            return []
        if isinstance(function, functools.partial):
            return self.enter(function.func, [*([each] for each in function.args), *args], kwargs)
        if isinstance(function, type):
            return self._make(function, args, kwargs)
        if isinstance(function, types.MethodType):
            is_plain_call = not (args or kwargs) or getattr(function, "__name__", "") == "_init_weights"
            if is_plain_call and self._note_reset(function):
                return []
            function, args = function.__func__, [[function.__self__], *args]
        if isinstance(function, _Function):
            return self._read_function(function, args, kwargs, has_defaults)
        if isinstance(function, Instance) or _is_scripts_callable(function):
            calls = only(types.MethodType, attribute_of(function, "__call__"))
            return self.enter(calls[0], args, kwargs) if calls else None
        if not isinstance(function, types.FunctionType):
            return None
        function = inspect.unwrap(function)
        if not self._is_read(function, [*args, *kwargs.values()]):
            if self._self is not None and args and has(args[0], self._self) and _resets(function, self._self):
                self._mark(Reset(is_inherited=True))
            return None
        return self._read_loaded(function, args, kwargs, has_defaults)

    def _note_reset(self, method: Any) -> bool:
        """Whether it is a reset that the default init runs too, other than the one that is being read."""
        module, name = method.__self__, getattr(method, "__name__", "")
        if not isinstance(module, nn.Module) or (module is self._self and not self._depth):
            return False
        if is_pretrained(module):
            is_reset = name in _PRETRAINED_RESETS and (
                name == "_init_weights" or _package(method) in _NOT_READ
            )
        else:
            is_reset = name == reset_name(module) and method.__func__ is getattr(type(module), name)
        if is_reset and module is self._self:
            self._mark(Reset(is_inherited=False))
        return is_reset

    def _make(self, kind: type, args: list[Values], kwargs: dict[str, Values]) -> Values | None:
        if issubclass(kind, nn.Module):  # Its constructor is read by itself.
            return only(kind, self._modules)
        if not is_scripts_own(kind):
            return None
        made = [Instance(kind.__mro__)]
        for constructor in self.attribute(made, "__init__"):
            self.enter(constructor, args, kwargs)
        return made

    def _is_read(self, function: Any, arguments: list[Values]) -> bool:
        if not isinstance(function, types.FunctionType) or self._depth > _DEEPEST:
            return False
        if is_scripts_own(function):
            return _package(function) != "shardwise"
        if _package(function) in ("transformers", "peft"):
            return not self._is_trusted and any(has(each, self._self) for each in arguments[:1])
        is_given_parts = any(only((nn.Module, Tensor), each) for each in arguments)
        return _package(function) not in _NOT_READ and (
            is_given_parts or _package(function) in self._packages
        )

    def _read_loaded(
        self, function: Any, args: list[Values], kwargs: dict[str, Values], has_defaults: bool
    ) -> Values:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells if not repr(cell).endswith("empty>")}
        scope = _Scope(code.co_filename, ChainMap(closure, function.__globals__), {})
        if nodes := source_code.definitions(code):
            results = (self._read_function(_Function(n, scope), args, kwargs, has_defaults) for n in nodes)
            return [value for each in results for value in each]
        if (key := (code, self._marks)) not in self._results:
            self._results[key] = []
            self._read_names(function, args[0] if args else [], closure.get("__class__"))
        return [UNKNOWN]

    def _read_names(self, function: Any, holders: Values, own_class: type | None) -> None:
        """Without a function's source, only the names that it uses are known."""
        code = function.__code__
        for name in code.co_names:
            if _is_in_place(name) and (hasattr(Tensor, name) or hasattr(nn.init, name)) and self._tensors:
                where = f"{code.co_filename}:{code.co_firstlineno}"
                self.events.append(Write(where, name, frozenset(self._tensors)))
        holders = [*holders, *(parent for each in holders for parent in super_of(each, own_class))]
        methods = [each for name in code.co_names for each in self.attribute(holders, name)]
        self._depth += 1
        for each in only((types.FunctionType, types.MethodType), [*referents(function), *methods]):
            self.enter(each, [], {})
        self._depth -= 1

    def _read_function(
        self, function: _Function, args: list[Values], kwargs: dict[str, Values], has_defaults: bool
    ) -> Values:
        given = (frozenset(map(_identity, each)) for each in (*args, *kwargs.values()))
        key = function.node, self._marks, *kwargs, *given
        if key in self._results or self._depth > _DEEPEST:
            return self._results.get(key, [UNKNOWN])
        self._results[key] = [UNKNOWN]
        signature, outer = function.node.args, function.scope
        positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        names = {each.arg: [UNKNOWN] for each in only(ast.arg, ast.iter_child_nodes(signature))}
        if has_defaults and "" not in kwargs:
            defaults = zip(reversed(positional), reversed(signature.defaults), strict=False)
            names |= {name: [each.value] for name, each in defaults if isinstance(each, ast.Constant)}
        names |= dict(zip(positional, args, strict=False)) | kwargs
        names |= {name: values for name, values in outer.names.items() if name not in names}
        scope = _Scope(outer.file, outer.outer, names, args[0] if args else [])
        self._depth += 1
        for statement in source_code.body(function.node):
            self._read(statement, scope)
        self._depth -= 1
        self._results[key] = distinct(scope.result) or [UNKNOWN]
        return self._results[key]


def reset_name(module: nn.Module) -> str | None:
    """Looks at the class, since a wrapper may pass on its module's attributes."""
    return next((name for name in RESETS if hasattr(type(module), name)), None)


def _resets(function: Any, module: nn.Module) -> bool:
    """Whether it is a library's constructor that runs the reset that the default init runs."""
    if getattr(function, "__name__", "") != "__init__" or function is nn.Module.__init__:
        return False
    bases = (base for base in type(module).__mro__ if _package(base) == "torch")
    return is_pretrained(module) or any(hasattr(base, name) for base in bases for name in RESETS)


def _is_scripts_callable(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module | types.FunctionType) and is_scripts_own(value)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _KEEPING_VALUES


def _text(node: ast.expr | ast.keyword, scope: _Scope) -> str:
    """The same for an argument of a constructor and for the attribute that keeps it."""
    if isinstance(node, ast.keyword):
        return f"{node.arg}={_text(node.value, scope)}"
    values = scope.names.get(node.id, []) if isinstance(node, ast.Name) else []
    is_number = len(values) == 1 and isinstance(values[0], int | float)
    return repr(values[0]) if is_number else ast.unparse(node).replace("self.", "")


def _identity(value: Any) -> Any:
    """Tells apart the arguments for which a function is to be read again."""
    if isinstance(value, list):
        return frozenset(map(id, only((nn.Module, Tensor), members([value]))))
    if isinstance(value, nn.Module | Tensor | type | types.FunctionType) or value is UNKNOWN:
        return id(value)
    if isinstance(value, types.MethodType):
        return id(value.__func__)
    return value.node if isinstance(value, _Function) else None


def _package(value: Any) -> str:
    is_named = isinstance(value, type | types.FunctionType | types.MethodType | types.BuiltinFunctionType)
    return str(value.__module__ if is_named else "builtins").partition(".")[0]


def _is_factory(function: Any) -> bool:
    """Whether it returns new tensors, and no part of a model."""
    return isinstance(function, types.BuiltinFunctionType) and _package(function) == "torch"


@functools.lru_cache(maxsize=256)
def _is_view(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if hasattr(Tensor, name) else None
    return packet is not None and any(getattr(packet, each).is_view for each in packet.overloads())
