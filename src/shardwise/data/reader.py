"""What our readers have in common, and what they tell the loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from shardwise.errors import UsageError

Collate = Callable[[list[Any]], Any]


class Shortcut(NamedTuple):
    """A faster way to the batch that the default `collate_fn` would make."""

    read: Callable[[int], Any]
    """Gives a half-made sample."""
    finish: Collate
    read_batch: Callable[[list[int]], Any] | None = None
    """Does both at once. If it gives None or fails, the other two find out why."""


class Reader(Dataset[Any], ABC):
    """A map-style dataset that threads may share, and that pickles."""

    decodes_in_parallel = False
    """Whether reading leaves the interpreter's lock free, so that more threads are faster."""
    transform: Callable[[Any], Any] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _read(self, index: int) -> Any: ...

    def __getitem__(self, index: Any) -> Any:
        if not hasattr(index, "__index__"):
            raise UsageError(
                f"{type(self).__name__} takes one integer as an index, not a {type(index).__name__}. "
                "For a part of it, use torch.utils.data.Subset."
            )
        return self._read(range(len(self))[index])

    def shortcut(self) -> Shortcut | None:
        return None
