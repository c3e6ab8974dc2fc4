"""What can be told about a dataset from its type."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
)

from shardwise.data.images.transform import ImageTransform
from shardwise.data.reader import Reader, Shortcut
from shardwise.data.sampler import ShardSampler
from shardwise.errors import UsageError

_IN_MEMORY = (list, tuple, range, Tensor, np.ndarray, TensorDataset)


def check_dataset(dataset: Any, *, sharded: bool) -> None:
    if isinstance(dataset, type):
        raise UsageError(f"run.batches needs a dataset, not its class. Pass {dataset.__name__}(...).")
    name = type(dataset).__name__
    has_names = isinstance(dataset, Mapping) and 0 not in dataset
    has_samples = is_indexed(dataset) or isinstance(dataset, Iterable)
    if has_names or isinstance(dataset, str | bytes | set) or not has_samples:
        hint = " Choose one of its entries, such as a split." if has_names else ""
        raise UsageError(
            f"run.batches needs a dataset with a length and an index, or a stream, not a {name}.{hint}"
        )
    if sharded:
        return
    if sharder := _sharder(dataset):
        raise UsageError(
            f"This {name} is already split between the ranks by {sharder}, and splitting it again would lose "
            "samples. Pass the whole dataset, or sharded=True."
        )
    if gives_batches(dataset):
        raise UsageError(
            "run.batches takes samples, and a DataLoader gives batches. Pass its .dataset, or sharded=True "
            "if each rank's loader has its own data."
        )


def is_indexed(dataset: Any) -> bool:
    has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_index and not isinstance(dataset, IterableDataset)


def gives_batches(dataset: Any) -> bool:
    return isinstance(dataset, DataLoader) and dataset.batch_sampler is not None


def is_in_memory(dataset: Any) -> bool:
    return all(type(leaf) in _IN_MEMORY for leaf in _leaves(dataset))


def is_thread_safe(dataset: Any) -> bool:
    return all(type(leaf) in _IN_MEMORY or _is_ours(leaf) for leaf in _leaves(dataset))


def may_draw(dataset: Any) -> bool:
    """Whether reading a sample may draw random numbers."""
    return not is_thread_safe(dataset) or any(getattr(leaf, "transform", None) for leaf in _leaves(dataset))


def runs_users_code(dataset: Any) -> bool:
    transforms = (getattr(leaf, "transform", None) for leaf in _leaves(dataset))
    return not is_thread_safe(dataset) or any(
        each and type(each) is not ImageTransform for each in transforms
    )


def decodes_in_parallel(dataset: Any) -> bool:
    return all(_is_ours(leaf) and leaf.decodes_in_parallel for leaf in _leaves(dataset))


def shortcut_of(dataset: Any) -> Shortcut | None:
    if type(dataset) is Subset and (inner := shortcut_of(dataset.dataset)):
        (read, finish, read_batch), whole = inner, range(len(cast(Sized, dataset.dataset)))

        def outer(index: int) -> int:
            return whole[dataset.indices[index]]

        read_outer = None if read_batch is None else lambda indices: read_batch(list(map(outer, indices)))
        return Shortcut(lambda index: read(outer(index)), finish, read_outer)
    return dataset.shortcut() if _is_ours(dataset) else None


def samplers_of(dataset: Any) -> list[Any]:
    batch_sampler = getattr(dataset, "batch_sampler", None)
    found = [batch_sampler, *(getattr(each, "sampler", None) for each in (dataset, batch_sampler))]
    return [each for each in found if each is not None]


def _is_ours(dataset: Any) -> bool:
    return isinstance(dataset, Reader) and type(dataset).__getitem__ is Reader.__getitem__


def _leaves(dataset: Any) -> Iterator[Any]:
    if type(dataset) is Subset:
        yield from _leaves(dataset.dataset)
    elif type(dataset) is ConcatDataset:
        for part in dataset.datasets:
            yield from _leaves(part)
    else:
        yield dataset


def _sharder(dataset: Any) -> str | None:
    for each in (dataset, *samplers_of(dataset)):
        if isinstance(each, DistributedSampler | ShardSampler):
            return f"a {type(each).__name__}"
    return "split_dataset_by_node" if getattr(dataset, "_distributed", None) else None
