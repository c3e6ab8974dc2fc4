"""Lightning's private names, and replacing a method for the length of a call."""

from contextlib import AbstractContextManager
from typing import Any

from shardwise.run import frameworks

TESTED = "2.6.6"


def require(owner: object, *names: str) -> None:
    frameworks.check_hooks(owner, names, "lightning", TESTED)


def replaced(owner: object, name: str, value: Any) -> AbstractContextManager[None]:
    require(owner, name)
    return frameworks.replaced(owner, {name: value})
