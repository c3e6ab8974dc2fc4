"""Chooses how a dataset is read."""

from typing import Any

import torch

from shardwise.data.job import decoding_threads
from shardwise.data.loader import kinds
from shardwise.data.loader.assembly import Assembly
from shardwise.data.loader.indexed import Indexed
from shardwise.data.loader.source import Source
from shardwise.data.loader.stream import Stream
from shardwise.data.loader.workers import Workers
from shardwise.errors import UsageError


def open_source(
    dataset: Any,
    assembly: Assembly,
    threads: int | None,
    key: object,
    shuffle_seed: int | None,
    *,
    skips: bool,
    shares_process: bool,
) -> Source:
    asked_for, has_collate_fn = threads is not None, assembly.collate_fn is not None
    is_indexed, watches = kinds.is_indexed(dataset), has_collate_fn or kinds.runs_users_code(dataset)
    if threads is None:
        # Ranks that are threads share the global generators, so none could tell who has drawn.
        threads = (
            0 if watches and shares_process else _default_threads(dataset, has_collate_fn, assembly.device)
        )
    workers = Workers(
        threads if is_indexed else min(threads, 1),
        assembly.device,
        asked_for=asked_for,
        watches=watches,
        can_repeat=is_indexed,
    )
    if is_indexed:
        return Indexed(dataset, assembly, workers, key=key, shuffle_seed=shuffle_seed, skips=skips)
    if shuffle_seed is not None:
        raise UsageError(
            f"shuffle=True needs a length and an index, and a {type(dataset).__name__} is a stream. Let it "
            "shuffle itself, as with dataset.shuffle(seed=0) from Hugging Face, and leave shuffle out."
        )
    return Stream(dataset, assembly, workers, key=key, skips=skips)


def _default_threads(dataset: Any, has_collate_fn: bool, device: torch.device) -> int:
    if kinds.gives_batches(dataset):
        return 0  # A DataLoader has its own workers, and should fork them from the script's thread.
    if kinds.is_in_memory(dataset) and not has_collate_fn and device.type == "cpu":
        return 0  # Handing a batch over would take longer than making it.
    return decoding_threads() if kinds.decodes_in_parallel(dataset) else 1
