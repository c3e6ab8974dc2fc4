"""Exchanges values between ranks through a store, before they have a transport."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist


def post_and_collect(
    store: dist.Store,
    topic: str,
    rank: int,
    ranks: Sequence[int],
    value: object,
    pause: Callable[[Callable[[], list[int]]], None],
) -> list[Any]:
    """Every rank's `value`. `pause` is called, with a way to list the missing ranks, until all are in."""
    keys = [f"{topic}/{member}" for member in ranks]
    store.set(f"{topic}/{rank}", json.dumps(value))
    started = time.monotonic()
    while not store.check(keys):
        pause(lambda: [member for member, key in zip(ranks, keys, strict=True) if not store.check([key])])
        time.sleep(min(0.05, 2e-4 + (time.monotonic() - started) / 10))
    return [json.loads(raw) for raw in store.multi_get(keys)]
