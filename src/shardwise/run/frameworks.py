"""What the integrations with Trainer and Lightning share.

[Note: one process] A framework is shown a single process whose batches are global. So it computes its losses,
counts and metrics as it does on one device, and gathers, pads and rescales nothing. Only its question of who
may write files and logs gets a different answer on each rank.
"""

import contextlib
import importlib.metadata
import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardwise._torch.tree import map_with_path
from shardwise.engine.batch_tensor import BatchTensor
from shardwise.errors import UsageError
from shardwise.run import callbacks
from shardwise.run.distribute import distribute
from shardwise.run.run import Run

runs = weakref.WeakValueDictionary[int, Run]()
"""By the id of the model, which keeps its run alive. A later trainer goes on with it."""


def check_keywords(caller: str, options: Mapping[str, Any], global_batch_size: object) -> None:
    """At once, since `distribute` is called only when training begins."""
    known = list(inspect.signature(distribute).parameters)[2:]
    if unknown := sorted(options.keys() - known):
        raise UsageError(f"{caller} has no argument {unknown[0]}. It takes {', '.join(known)}.")
    if global_batch_size is not None and (type(global_batch_size) is not int or global_batch_size < 1):
        raise UsageError(f"global_batch_size must be a positive integer, not {global_batch_size!r}.")


def check_hooks(owner: object, names: Iterable[str], package: str, tested: str) -> None:
    """For private names of a framework. An override of one that has gone would silently never be called."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise UsageError(
            f"Shardwise needs {getattr(owner, '__name__', type(owner).__name__)}.{missing[0]}, which "
            f"{package} {importlib.metadata.version(package)} does not have. "
            f"Run: pip install '{package}=={tested}'"
        )


def devices_in_batch(ranks: int) -> int:
    """How many of the framework's batches for one device make the global batch."""
    for callback in callbacks.registered:
        ranks = callback.devices_in_batch(ranks)
    return ranks


@contextlib.contextmanager
def replaced(owner: object, values: Mapping[str, Any]) -> Iterator[None]:
    """Sets some attributes of an object, a class or a module, and then puts them back."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(owner, name, before[name])
            elif name in vars(owner):
                delattr(owner, name)


def whole(value: Any) -> Any:
    """With a plain copy in place of each global tensor. Every rank must call it."""
    return map_with_path(
        lambda _, each: each.full_tensor() if isinstance(each, BatchTensor) else each, value, ""
    )
