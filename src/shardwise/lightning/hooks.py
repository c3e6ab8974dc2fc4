"""Lightning's private names, and replacing a method for the length of a call."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardwise.run.frameworks import check_hooks

TESTED = "2.6.6"


def require(owner: object, *names: str) -> None:
    check_hooks(owner, names, "lightning", TESTED)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    require(owner, name)
    was_own, before = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
