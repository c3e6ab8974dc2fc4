"""The base class of our readers, and what the loader can tell about any dataset from its type."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
)

from shardwise._utils import rng
from shardwise._utils.references import reachable_from_dataset
from shardwise.data.collate import Collate
from shardwise.data.image_transform import ImageTransform
from shardwise.errors import UsageError


class FastPath(NamedTuple):
    """A faster way to the batch that the default `collate_fn` would make."""

    read: Callable[[int], Any]
    """Gives a sample in the state that `finish` takes."""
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

    def fast_path(self) -> FastPath | None:
        return None


# --- Kinds of dataset ---


_IN_MEMORY = (list, tuple, range, Tensor, np.ndarray, TensorDataset)


def is_indexed(dataset: Any) -> bool:
    has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_index and not isinstance(dataset, IterableDataset)


def gives_batches(dataset: Any) -> bool:
    return isinstance(dataset, DataLoader) and dataset.batch_sampler is not None


def is_in_memory(dataset: Any) -> bool:
    return all(type(part) in _IN_MEMORY for part in _parts(dataset))


def is_thread_safe(dataset: Any) -> bool:
    return all(type(part) in _IN_MEMORY or _is_ours(part) for part in _parts(dataset))


def may_draw(dataset: Any) -> bool:
    """Whether reading a sample may draw random numbers."""
    return not is_thread_safe(dataset) or bool(_transforms(dataset))


def runs_users_code(dataset: Any) -> bool:
    return not is_thread_safe(dataset) or any(type(t) is not ImageTransform for t in _transforms(dataset))


def decodes_in_parallel(dataset: Any) -> bool:
    return all(_is_ours(part) and part.decodes_in_parallel for part in _parts(dataset))


def fast_path_of(dataset: Any) -> FastPath | None:
    if type(dataset) is Subset and (inner := fast_path_of(dataset.dataset)):
        (read, finish, read_batch), whole = inner, range(len(cast(Sized, dataset.dataset)))

        def outer(index: int) -> int:
            return whole[dataset.indices[index]]

        read_outer = None if read_batch is None else lambda indices: read_batch(list(map(outer, indices)))
        return FastPath(lambda index: read(outer(index)), finish, read_outer)
    return dataset.fast_path() if _is_ours(dataset) else None


def own_generators(dataset: Any) -> dict[rng.Generator, int]:
    """The random generators that a dataset holds, each with a digest of its state.

    Every rank has a copy in the same state, so the ranks would draw the same numbers for different samples.
    """
    objects = reachable_from_dataset(dataset) if is_indexed(dataset) and runs_users_code(dataset) else ()
    return {each: rng.digest(each) for each in objects if rng.is_generator(each) and not rng.is_global(each)}


def samplers_of(dataset: Any) -> list[Any]:
    batch_sampler = getattr(dataset, "batch_sampler", None)
    found = [batch_sampler, *(getattr(each, "sampler", None) for each in (dataset, batch_sampler))]
    return [each for each in found if each is not None]


def _transforms(dataset: Any) -> list[Any]:
    return [part.transform for part in _parts(dataset) if getattr(part, "transform", None)]


def _is_ours(dataset: Any) -> bool:
    return isinstance(dataset, Reader) and type(dataset).__getitem__ is Reader.__getitem__


def _parts(dataset: Any) -> Iterator[Any]:
    """The datasets inside any subsets and concatenations."""
    if type(dataset) is Subset:
        yield from _parts(dataset.dataset)
    elif type(dataset) is ConcatDataset:
        for part in dataset.datasets:
            yield from _parts(part)
    else:
        yield dataset
