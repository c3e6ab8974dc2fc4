"""Finds the syntax tree of code that is loaded."""

import ast
import functools
import linecache
import types

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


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


def _parse(file: str) -> tuple[ast.Module, dict[tuple[str, int], list[Definition]]]:
    return _parse_text("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _parse_text(text: str) -> tuple[ast.Module, dict[tuple[str, int], list[Definition]]]:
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
