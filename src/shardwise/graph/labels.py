"""Finds out whether a step reads a batch's lists of plain values, such as file names.

A graph is right only for the values that it read. Most steps read none of these, which change with every
batch. So the first trace gets stand-ins that note any use, and a list that was used is traced as it is.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_PLAIN = (str, bytes, int, float)
_ITEM = re.compile(r"(.*)\[\d+\]")
_OF_THE_STAND_IN = ("__class__", "__getattribute__", "__init__", "__init_subclass__", "__new__")


@dataclass(frozen=True)
class Unread:
    """The guard of a value that the step never looked at. Any other of its type will do."""

    kind: type


class Labels:
    def __init__(self) -> None:
        self.read: set[str] = set()
        """The paths of the lists that the step is known to use."""
        self.hidden: set[str] = set()
        """Those of the lists that this trace has stand-ins for."""

    def stand_in(self, path: str, value: Any) -> Any:
        """`value` itself, unless it is a plain item of a list that the step may not need."""
        item = _ITEM.fullmatch(path)
        if not item or type(value) not in _PLAIN or item[1] in self.read:
            return value
        self.hidden.add(item[1])

        def use() -> Any:
            self.read.add(item[1])
            return value

        kind: type = type(value)
        return _class_for(kind)(use)

    def must_trace_again(self, *, failed: bool) -> bool:
        """Native code refuses a stand-in without asking it anything, so a failure may be any list's."""
        hidden, self.hidden = self.hidden, set()
        if failed and not hidden & self.read:
            self.read |= hidden
        return bool(hidden & self.read)


@functools.cache
def _class_for(kind: type) -> type:
    def value_of(stand_in: object) -> Any:
        return object.__getattribute__(stand_in, "use")()

    def forwarding(name: str) -> Callable[..., Any]:
        return lambda self, *arguments: getattr(value_of(self), name)(*arguments)

    special = (name for name in dir(kind) if name.startswith("__") and callable(getattr(kind, name)))
    members: dict[str, Any] = {name: forwarding(name) for name in special if name not in _OF_THE_STAND_IN}
    members["__init__"] = lambda self, use: object.__setattr__(self, "use", use)
    # `isinstance` asks only for the class, and that is guarded.
    members["__getattribute__"] = lambda self, n: kind if n == "__class__" else getattr(value_of(self), n)
    return type(kind.__name__, (), members)
