"""Refuses a dataset whose samples depend on those that were read before them.

Each rank reads only its own samples, so a cursor would give all ranks the same ones, and a vocabulary that
grows would number the tokens differently on each. A cache or a count of reads changes a dataset too, and is
harmless. So if the first reads change a dataset, a few samples are read in two orders, and it is put back.
"""

import contextlib
import copy
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardwise._utils.references import is_scripts_own, reachable_from_dataset, referents
from shardwise.data import reader
from shardwise.data.workers import GlobalSeeding
from shardwise.errors import UsageError

_SAMPLES = 8
_MOST_ITEMS = 1 << 16
"""A longer container is taken for the dataset's index, and is not copied."""


class _DatasetState:
    """The attributes of the script's own objects in a dataset, and their lists, dicts and sets."""

    def __init__(self, dataset: Any) -> None:
        owners = [each for each in (dataset, *reachable_from_dataset(dataset)) if is_scripts_own(each)]
        held = [referent for each in owners for referent in referents(each)]
        tables = (*(getattr(each, "__dict__", None) for each in owners), *held)
        self._copies: list[tuple[Any, Any]] = [
            (each, copy.copy(each))
            for each in {id(each): each for each in tables}.values()
            if isinstance(each, list | dict | set) and len(each) <= _MOST_ITEMS
        ]
        self.has_iterator = any(isinstance(e, Iterator) and not isinstance(e, io.IOBase) for e in held)

    def changed(self) -> list[tuple[Any, Any]]:
        return [(now, before) for now, before in self._copies if _identities(now) != _identities(before)]

    def restore(self) -> None:
        for container, before in self.changed():
            container.clear()
            if isinstance(container, dict):  # A Counter's `update` would add.
                for key, value in before.items():
                    container[key] = value
            else:
                (container.extend if isinstance(container, list) else container.update)(before)


def _identities(container: Any) -> Any:
    if isinstance(container, set):
        return len(container)
    return list(map(id, container.values() if isinstance(container, dict) else container))


@contextlib.contextmanager
def checking_order(
    dataset: Any, indices: Sequence[Any], are_same: Callable[[Any, Any], bool]
) -> Iterator[None]:
    """Around the first reads. `indices` are the first batch's."""
    if not (indices and reader.runs_users_code(dataset)):
        yield
        return
    before = _DatasetState(dataset)
    yield
    if not (before.changed() or before.has_iterator):
        return
    after, indices = _DatasetState(dataset), list(indices[:_SAMPLES])
    if type(indices[0]) is int:  # In a sorted dataset, neighbours have the same label.
        indices += range(0, len(dataset), len(dataset) // _SAMPLES + 1)
    generators = reader.own_generators(dataset)

    def read(step: int) -> list[Any]:
        before.restore()
        with GlobalSeeding("order", generators) as seeding:
            places = list(enumerate(indices))[::step]
            return [seeding.call(at, dataset.__getitem__, index) for at, index in places][::step]

    try:
        first = read(1)
        # A dataset that seeds a new generator for each sample differs in any order.
        depends = not are_same(first, read(-1)) and (before.has_iterator or are_same(first, read(1)))
    except Exception:  # A sample that cannot be read is reported when its turn comes.
        depends = before.has_iterator
    finally:
        after.restore()
    if depends:
        raise UsageError(
            f"A sample of the {type(dataset).__name__} depends on which were read before it, as with a "
            "cursor or a vocabulary that grows, and each rank reads only its own. Go by the index alone and "
            "fill any vocabulary beforehand, or make it an IterableDataset, of which every rank reads all."
        )
