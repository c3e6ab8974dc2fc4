"""Checks of arguments: numbers, choices and the functions that users hand over."""

import inspect
from collections.abc import Collection
from numbers import Integral
from typing import Any

from torch import nn

from shardwise.errors import UsageError


def integer(name: str, value: Any, least: int | None = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or (least is not None and value < least):
        wanted = {None: "an integer", 1: "a positive integer"}.get(least, f"an integer, {least} or more")
        raise UsageError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def check_callable(name: str, fn: object, *parameters: str, remedy: str = "") -> None:
    """Judges by the signature, so that a TypeError from inside the function stays the script's own."""
    if not callable(fn):
        found = f"a {type(fn).__name__}"
    else:
        try:  # A decorator may supply arguments of its own.
            signature = inspect.signature(
                fn.forward if isinstance(fn, nn.Module) else fn, follow_wrapped=False
            )
        except (TypeError, ValueError):  # Some builtins have none.
            return
        try:
            signature.bind(*parameters)
            return
        except TypeError:
            found = f"one of ({', '.join(signature.parameters)})"
    raise UsageError(
        f"{name} takes a function of ({', '.join(parameters)}), not {found}. "
        f"{remedy}Bind any other arguments with functools.partial."
    )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UsageError(f"Unknown {name} {value!r}. Use one of {', '.join(map(repr, choices))}.")
