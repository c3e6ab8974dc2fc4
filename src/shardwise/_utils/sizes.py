"""Evaluates the SymPy expressions of symbolic sizes. SymPy's own `subs` takes a hundred times as long."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Symbols = Mapping[str, Any]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


def value_at(expression: Any, symbols: Symbols) -> Any:
    """Raises `KeyError` for a symbol that has no value."""
    return expression if type(expression) is int else _evaluator(expression)(symbols)


@functools.lru_cache(maxsize=8192)
def _evaluator(expression: Any) -> Callable[[Symbols], Any]:
    if expression.is_Symbol:
        return operator.itemgetter(expression.name)
    if not expression.free_symbols:
        constant = _plain(expression)
        return lambda _: constant
    is_whole = not any(each.is_Rational and not each.is_Integer for each in expression.args)
    if is_whole and (function := _FUNCTIONS.get(type(expression).__name__)):
        parts = list(map(_evaluator, expression.args))
        return lambda symbols: function(*[part(symbols) for part in parts])
    free = list(expression.free_symbols)
    substituted = functools.lru_cache(maxsize=1024)(
        lambda *numbers: _plain(expression.subs(dict(zip(free, numbers, strict=True))))
    )
    return lambda symbols: substituted(*[symbols[each.name] for each in free])


def _plain(constant: Any) -> Any:
    if constant.is_Boolean:
        return bool(constant)
    return int(constant) if constant.is_Integer else float(constant)
