"""Finds the syntax tree of code that is loaded, and the variables of code that is running."""

import ast
import functools
import inspect
import linecache
import threading
import types
from typing import Any

from shardwise._utils.host import no_collection

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_parsing = threading.Lock()


def statements(code: types.CodeType) -> list[ast.AST]:
    """Those of a function or a file. There are none if the source is gone, as after `python -c`."""
    if code.co_name == "<module>":
        return list(_parse(code.co_filename)[0].body)
    return [statement for each in definitions(code) for statement in body(each)]


def definitions(code: types.CodeType) -> list[Definition]:
    """Lambdas may share a line, and then there are several."""
    return _parse(code.co_filename)[1].get((code.co_name, code.co_firstlineno), [])


def body(definition: Definition) -> list[ast.AST]:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return list(definition.body)


def variables(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` is a copy that the frame keeps, so `del` would free nothing."""
    found, code = dict(kept := frame.f_locals), frame.f_code
    is_copy = type(kept) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and {"locals", "vars"}.isdisjoint(code.co_names):
        kept.clear()
    return found


def _parse(file: str) -> tuple[ast.Module, dict[tuple[str, int], list[Definition]]]:
    return _parse_text("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _parse_text(text: str) -> tuple[ast.Module, dict[tuple[str, int], list[Definition]]]:
    # Python 3.11's parser fails if a collection lets another thread parse meanwhile (gh-106905).
    with _parsing, no_collection():
        try:
            tree = ast.parse(text)
        except SyntaxError:  # It was edited after it was loaded.
            tree = ast.parse("")
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    return tree, found
