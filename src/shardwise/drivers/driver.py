"""What the two drivers have in common."""

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardwise._torch.compiling import never_entered, outside_the_graph
from shardwise.data.rows import Deal
from shardwise.drivers.guard import Guard
from shardwise.drivers.unreduced import UnreducedLeaves
from shardwise.errors import UsageError
from shardwise.store.share import Share
from shardwise.store.store import Store


class Driver(abc.ABC):
    """Decides when the Store acquires, releases and reduces."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.guard = Guard(store)
        self.suspended = False
        """Whether the model is whole, and needs no driving."""
        self.last_deal = Deal()
        self.unreduced: UnreducedLeaves | None = None
        """Set if the gradient that autograd leaves on a tensor outside the Store would be wrong."""
        self.owner: object = None

    @property
    @abc.abstractmethod
    def active(self) -> bool:
        """Whether the model is running."""

    @abc.abstractmethod
    def meet(self, label: str, note: Any = None) -> list[Any]:
        """Every rank's `note`, once all have finished writing to their parameters."""

    @abc.abstractmethod
    def part(self) -> None:
        """Returns once all ranks have finished reading the parameters."""

    def check_model(self) -> None:
        self.guard.check()

    def disown(self, share: Share) -> None:
        self.store.disown(share)

    def flush(self) -> None:
        """Reduces the gradients that were deferred."""

    @property
    def has_deferred(self) -> bool:
        return False

    @property
    def handouts(self) -> int:
        """Rises, alike on all ranks, when the script is given gradients that were not summed over them."""
        return 0

    def close(self) -> None:
        self.guard.closed = True


def check_idle(is_running: bool, label: str) -> None:
    if is_running:
        raise UsageError(f"{label} was called while the model was running. Call it outside loss_fn.")


class _Tracing(threading.local):
    active = False


tracing = _Tracing()
"""Whether this rank is capturing a step, during which no model is really running."""


@contextlib.contextmanager
def while_tracing() -> Iterator[None]:
    before, tracing.active = tracing.active, True
    try:
        yield
    finally:
        tracing.active = before


class Hook:
    """A module hook that does nothing in a copy of the model, such as one kept for an EMA."""

    def __init__(self, method: Callable[..., Any] | None = None, *first: Any) -> None:
        self._method, self._first = method, first

    @never_entered
    def __call__(self, *arguments: Any) -> Any:
        if self._method and torch.compiler.is_dynamo_compiling():
            return outside_the_graph(self, *arguments)
        return self._method(*self._first, *arguments) if self._method and not tracing.active else None

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()
