"""Gives each rank a GPU of its own, from what all of them see."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise._utils.wording import name_ranks
from shardwise.comm.launchers import launched


class View(NamedTuple):
    """What one rank knows. A scheduler or a container may show it only some of its host's GPUs."""

    gpus: Sequence[str]
    """Their UUIDs, by CUDA's index."""
    local_rank: int | None = None
    """The launcher's."""
    has_nccl: bool = True


class Assignment(NamedTuple):
    indices: list[int] | None
    """Each rank's CUDA device, or None if NCCL cannot serve these ranks."""
    obstacle: str = ""
    """Why not, and what to do about it. Empty if no rank sees a GPU."""


def own_view() -> View:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    return View(gpus, launched().local_rank if gpus else None, dist.is_nccl_available())


def assign(views: Sequence[View]) -> Assignment:
    """Goes by the launcher's local ranks, as a script's own `cuda:{LOCAL_RANK}` does.

    Where those are missing or clash, as with two launchers on a host, ranks that see the same GPUs take
    them in order. Hosts play no part: a container for each rank would make each a host.
    """
    if not any(view.gpus for view in views):
        return Assignment(None)
    if blind := [rank for rank, view in enumerate(views) if not view.gpus]:
        return Assignment(
            None, f"No GPU is visible to {name_ranks(blind)}. Check CUDA_VISIBLE_DEVICES and the driver there"
        )
    if not all(view.has_nccl for view in views):
        return Assignment(None, "This build of torch has no NCCL. Install one that has")

    seen: Counter[tuple[str, ...]] = Counter()
    in_order = []
    for view in views:
        in_order.append(seen[tuple(view.gpus)])
        seen[tuple(view.gpus)] += 1
    local_ranks = [view.local_rank for view in views if view.local_rank is not None]
    for places in (local_ranks, in_order) if len(local_ranks) == len(views) else (in_order,):
        indices = [place % len(view.gpus) for place, view in zip(places, views, strict=True)]
        users = defaultdict(list)
        for rank, view in enumerate(views):
            users[view.gpus[indices[rank]]].append(rank)
        if len(users) == len(views):
            return Assignment(indices)
    sharing = max(users.values(), key=len)
    total = len({gpu for view in views for gpu in view.gpus})
    return Assignment(
        None,
        f"NCCL needs a GPU for each rank, but {name_ranks(sharing)} would share one: the {len(views)} ranks "
        f"see {total} in all. Start no more ranks on a host than it has GPUs, and check CUDA_VISIBLE_DEVICES",
    )
