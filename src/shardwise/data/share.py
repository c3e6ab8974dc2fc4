"""What a rank has read of a global batch, and the interface of the code that makes the batch from that."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from shardwise.errors import UsageError


class Share(NamedTuple):
    """What this rank has read of one batch."""

    size: int | None
    """The samples that it has read, if that is known."""
    whole: Any = None
    """The collated batch, if it has read all of them. Then the rest are unused."""
    rows: Any = None
    """Its own samples, if they are collated already."""
    samples: list[Any] | None = None
    """Its own samples, if they may have to be sent."""
    read_all: "Callable[[], Share] | None" = None
    """Reads and collates all the samples, unless the data is sharded."""
    read_first: Callable[[], Any] | None = None
    """Reads the first of `samples` again, if this process has read them."""
    start: int = 0
    """The batch's place in the epoch, by which the `collate_fn` is seeded."""
    total: int | None = None
    """The samples of the whole batch, if every rank knows that they are shared evenly and none is lost."""


class Collation(NamedTuple):
    """How the shares become a batch. It is the same on every rank."""

    collate: Callable[[list[Any]], Any] | None
    """None if the ranks have only rows."""
    is_default: bool
    """Whether the ranks' rows, one after another, are the batch."""
    unsendable: threading.Event
    """Is set on all ranks at the same step, once their samples could not be sent, or copies would not do."""


class _Thread(threading.local):
    reads_samples = False


_thread = _Thread()


@contextlib.contextmanager
def reading_samples() -> Iterator[None]:
    """Around code that each rank runs for samples of its own, in which a collective would mix them up."""
    before, _thread.reads_samples = _thread.reads_samples, True
    try:
        yield
    finally:
        _thread.reads_samples = before


def check_not_reading_samples() -> None:
    if _thread.reads_samples:
        raise UsageError(
            "The dataset holds tensors of a global batch, of which each rank has only some rows. Build it "
            "from run.gather(tensor)."
        )


class Assembler(Protocol):
    def agree_on_generators(self) -> Callable[[], None]:
        """Returns a function that gives a rank its own generators back."""

    def assemble(self, share: Share, collation: Collation) -> Any:
        """The global batch, or None if no rank has a sample. Every rank must call it."""
