"""Tells whether a `collate_fn` lets writes reach what a dataset keeps.

The ranks trade copies of their samples. That is right unless the dataset hands out objects that it keeps, and
the `collate_fn` changes those or puts their memory into the batch. Then every rank must read all the samples.
"""

import dataclasses
import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._torch.autograd import version
from shardwise._torch.tree import Path, leaves_by_path


class SampleWatch:
    """Is made before the samples are collated."""

    def __init__(self, samples: list[Any], harmless: set[Path]) -> None:
        parts = (pair for each in samples for pair in _mutable_parts(each) if pair[0] not in harmless)
        self._parts = [(path, part, _state(part)) for path, part in parts]

    def exposed(self, batch: Any) -> set[Path]:
        """The places in a sample that have been changed, or that a write to `batch` would change."""
        in_batch = [span for each in leaves_by_path(batch, "").values() if (span := _span(each))]
        found: set[Path] = set()
        for path, part, before in self._parts:
            span = _span(part)
            shares = (span.start < each.stop and each.start < span.stop for each in in_batch if span)
            if path in found or not _is_same(_state(part), before) or any(shares):
                found.add(path)
        return found


def is_kept(sample: Any, again: Any, paths: set[Path]) -> bool:
    """Whether two reads of one sample share what is at any of `paths`."""
    others = dict(_mutable_parts(again))
    return any(
        part is others.get(path) or bool(_span(part) and _span(part) == _span(others.get(path)))
        for path, part in _mutable_parts(sample)
        if path in paths
    )


def _mutable_parts(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        value = vars(value)
    if isinstance(value, Tensor | np.ndarray | list | dict):
        yield path, value
    if isinstance(value, list | tuple | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(each, int | float | str):
                yield from _mutable_parts(each, (*path, key))


def _state(part: Any) -> Any:
    if isinstance(part, Tensor):
        return version(part)
    if isinstance(part, np.ndarray):
        return part.tobytes()
    return [*part, *part.values()] if isinstance(part, dict) else list(part)


def _is_same(state: Any, other: Any) -> bool:
    if isinstance(state, list):
        return len(state) == len(other) and all(map(operator.is_, state, other))
    return bool(state == other)


def _span(value: Any) -> range:
    """The addresses that its elements would have if they were dense."""
    if isinstance(value, np.ndarray):
        return range(start := value.__array_interface__["data"][0], start + value.nbytes)
    if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        return range(value.data_ptr(), value.data_ptr() + value.nbytes)
    return range(0)
