"""Refuses a dataset whose samples depend on those that were read before them.

Each rank reads only its own samples, so a cursor would give all ranks the same ones, and a vocabulary that
grows would number the tokens differently on each. A cache or a count of reads changes a dataset too, and is
harmless. The check leaves the dataset as it was, and reads no other rank's samples.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwise._torch.tree import leaves
from shardwise._utils.references import is_scripts_own, reachable, reachable_from_dataset, referents
from shardwise.data import reader
from shardwise.data.workers import user_code_lock
from shardwise.errors import UsageError

_CHECKED_BATCHES = 64
_MOST_RESERVED = 8
"""A vocabulary may leave out so many numbers at its start, for padding and the like."""
_LONG_RUN = 8


class OrderCheck:
    """Is made before the first read."""

    def __init__(self, dataset: Any, are_same: Callable[[Any, Any], bool], *, is_alone: bool = True) -> None:
        """`is_alone` says that no other thread reads the dataset without `user_code_lock`."""
        self._name, self._are_same = type(dataset).__name__, are_same
        found = [dataset, *reachable_from_dataset(dataset)] if reader.runs_users_code(dataset) else []
        self._owners = [each for each in found if is_scripts_own(each)]
        of_classes = (value for each in self._owners for value in vars(type(each)).values())
        held = reachable([*found, *(each for each in of_classes if isinstance(each, dict | list))])
        self._tables = [(each, len(each)) for each in held if isinstance(each, dict)]
        self._lists = [(each, len(each)) for each in held if is_alone and type(each) is list]
        self._counts, self._lengths = self._counters(), self._list_lengths()
        self._batches, self._indices = 0, list[Any]()

    def after_reading(self, indices: Sequence[Any], samples: Any, read_first: Callable[[], Any]) -> None:
        """`read_first` reads the first of `samples` once more, with the same random numbers."""
        if self._batches >= _CHECKED_BATCHES or not (self._owners and isinstance(samples, list) and samples):
            return
        self._batches += 1
        self._indices += indices
        if any(self._numbers_keys(table, before) for table, before in self._tables) or self._numbers_entries(
            samples[0], read_first
        ):
            raise self._refusal("it numbers keys as it meets them")
        if self._batches == 1 and self._may_have_cursor() and not self._are_same(samples[0], read_first()):
            raise self._refusal("the same index gives another sample the next time")

    def _numbers_keys(self, table: dict[Any, Any], before: int) -> bool:
        """A cache of labels may count up too, but has an entry for each sample."""
        if len(table) <= max(before, 1):
            return False
        keys, values = zip(*list(dict.items(table))[max(before - 1, 0) :], strict=True)
        if not all(type(each) is int for each in values) or keys[-1] in self._indices:
            return False
        counts_up = values == tuple(range(values[0], values[0] + len(values)))
        is_by_length = 0 <= values[-1] - (len(table) - 1) <= _MOST_RESERVED
        is_cache = len(table) - before == len(self._indices) < _LONG_RUN
        return counts_up and is_by_length and not is_cache

    def _numbers_entries(self, first: Any, read_first: Callable[[], Any]) -> bool:
        """Whether a sample's integers rise by one once the entries that reading has added to a list lie
        one place further on.

        A log of reads does not change it, and a cache that goes by position does not search the list.
        """
        grown = [(each, before) for each, before in self._lists if len(each) > before]
        if not any(_are_distinct_keys(each[before:], self._indices) for each, before in grown):
            return False
        gap, moved = _Gap(), [each for each, _ in grown]
        self._lists = [pair for pair in self._lists if not any(pair[0] is each for each in moved)]
        with user_code_lock:
            for each in moved:
                each.insert(0, gap)
            try:
                is_shifted = set(np.unique(_integers(read_first()) - _integers(first))) - {0} == {1}
            except Exception:  # It has taken the gap for an entry.
                is_shifted = False
            finally:
                for each in moved:
                    each[:] = [entry for entry in each if entry is not gap]
        return gap.was_compared and is_shifted

    def _may_have_cursor(self) -> bool:
        streams = (each for each in self._held() if isinstance(each, Iterator))
        return (
            any(isinstance(each, io.TextIOBase) or not isinstance(each, io.IOBase) for each in streams)
            or self._counters() != self._counts
            or any(map(int.__lt__, self._list_lengths(), self._lengths))
        )

    def _held(self) -> list[Any]:
        return [referent for each in self._owners for referent in referents(each)]

    def _counters(self) -> list[int]:
        return [each for each in self._held() if type(each) is int]

    def _list_lengths(self) -> list[int]:
        return [len(each) for each in self._held() if isinstance(each, list)]

    def _refusal(self, sign: str) -> UsageError:
        return UsageError(
            f"A sample of the {self._name} depends on which were read before it, since {sign}, and each rank "
            "reads only its own. Go by the index alone and fill any vocabulary beforehand, or make it an "
            "IterableDataset, of which every rank reads all."
        )


class _Gap:
    """An entry that no search of a list finds."""

    was_compared = False
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        self.was_compared = True
        return False


def _integers(sample: Any) -> Any:
    arrays = (np.asarray(each).ravel() for each in leaves(sample))
    return np.concatenate([each.astype(np.int64) for each in arrays if each.dtype.kind in "iu"])


def _are_distinct_keys(entries: list[Any], indices: list[Any]) -> bool:
    """And no log of the indices that were read."""
    are_keys = all(type(each) in (str, bytes, int) for each in entries)
    return are_keys and len(set(entries)) == len(entries) and not all(each in indices for each in entries)
