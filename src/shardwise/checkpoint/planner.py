"""Makes a save's plan on rank 0, from the boxes that the ranks hold, and reuses it while those stay.

[Note: groups] Tensors of one shape, of which every rank holds the same boxes, are a *group*. A model has
about as many groups as shapes, however many layers it has. Boxes are sent, checked and assigned once for each
group, so no rank's work or traffic grows as ranks times tensors.
"""

import heapq
import itertools
import json
import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, TypedDict

from shardwise.checkpoint.plan import Layout, PlannedTensor, Region, SavePlan, to_runs
from shardwise.checkpoint.rank_tree import decide_on_rank_0
from shardwise.checkpoint.tensors import LocalShards, Shape, TensorMeta
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError

LocalBoxes = dict[str, tuple[str, Shape, tuple[Region, ...]]]
"""What one rank holds: for each name a type, the whole tensor's shape, and boxes."""

_WORTH_SPREADING = 1024
"""Bytes. Smaller tensors, such as step counts, stay together, so that a load finds them in one file."""


def local_boxes(tensors: Mapping[str, LocalShards]) -> LocalBoxes:
    return {
        name: (shards.meta.dtype_name, shards.shape, tuple(box[:2] for box in shards.boxes))
        for name, shards in tensors.items()
    }


class SavePlanner:
    """Remembers its last plan."""

    def __init__(self) -> None:
        self._last: tuple[LocalBoxes, bool, SavePlan] | None = None

    def last_plan(self, boxes: LocalBoxes, *, spread: bool) -> SavePlan | None:
        """If this rank's boxes are unchanged. The plan holds only if every rank's are."""
        return self._last[2] if self._last and self._last[:2] == (boxes, spread) else None

    def plan(self, comm: Communicator, label: str, boxes: LocalBoxes, *, spread: bool) -> SavePlan:
        """A collective. Of the ranks that hold a box, the first writes it, unless the work is `spread`."""
        self._last = None
        fields = decide_on_rank_0(
            comm,
            label,
            lambda: holdings_of(comm.rank, boxes),
            merge_holdings,
            lambda holdings: make_plan(holdings, spread=spread).as_json(),
        )
        self._last = boxes, spread, SavePlan.from_json(fields)
        return self._last[2]


# --- What a range of ranks holds ---


class Group(TypedDict):
    rank: int
    """The first that has these tensors."""
    shape: list[int]
    holders: dict[str, list[int]]
    """By each box's corner and size, as JSON."""


class Holdings(TypedDict):
    tensors: dict[str, list[Any]]
    """For each name, its type and the index of its group."""
    groups: list[Group]


def holdings_of(rank: int, boxes: LocalBoxes) -> Holdings:
    indices: dict[tuple[Shape, tuple[Region, ...]], int] = {}
    tensors = {
        name: [dtype, indices.setdefault((shape, regions), len(indices))]
        for name, (dtype, shape, regions) in boxes.items()
    }
    groups = [
        Group(rank=rank, shape=list(shape), holders={json.dumps(region): [rank] for region in regions})
        for shape, regions in indices
    ]
    return Holdings(tensors=tensors, groups=groups)


def merge_holdings(earlier: Holdings, later: Holdings) -> Holdings:
    """Two tensors stay in one group if they are in one on both sides."""
    indices: dict[tuple[int | None, int | None], int] = {}
    tensors = {}
    for name in earlier["tensors"] | later["tensors"]:
        dtype, ours = earlier["tensors"].get(name, (None, None))
        other_dtype, theirs = later["tensors"].get(name, (None, None))
        if ours is not None and theirs is not None:
            one, other = earlier["groups"][ours], later["groups"][theirs]
            if dtype != other_dtype or one["shape"] != other["shape"]:
                raise CheckpointError(
                    f"{name} is {other_dtype}{other['shape']} on rank {other['rank']}, but "
                    f"{dtype}{one['shape']} on an earlier rank. Keep the ranks alike."
                )
        tensors[name] = [dtype or other_dtype, indices.setdefault((ours, theirs), len(indices))]
    groups = []
    for pair in indices:
        sides = [
            side["groups"][at] for side, at in zip((earlier, later), pair, strict=True) if at is not None
        ]
        holders: dict[str, list[int]] = {}
        for side in sides:
            for region, ranks in side["holders"].items():
                holders.setdefault(region, []).extend(ranks)
        groups.append(Group(rank=sides[0]["rank"], shape=sides[0]["shape"], holders=holders))
    return Holdings(tensors=tensors, groups=groups)


# --- Choosing the writers ---


def make_plan(holdings: Holdings, *, spread: bool) -> SavePlan:
    """The largest tensors come first, and each goes to the replica that has been given the fewest bytes."""
    groups = holdings["groups"]
    metas = {
        name: TensorMeta.parse(dtype, groups[group]["shape"])
        for name, (dtype, group) in holdings["tensors"].items()
    }
    layouts: dict[Layout, int] = {}
    loads: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    """For each set of replicas, a heap of the bytes that each writes, with its shift."""
    choices: dict[int, tuple[int, int, list[tuple[int, int]]]] = {}
    tensors = {}
    for name in sorted(metas, key=lambda name: -metas[name].nbytes):
        meta, (dtype, group) = metas[name], holdings["tensors"][name]
        if group not in choices:
            layout, shifts = _layout_of(name, meta, groups[group])
            heap = loads.setdefault(shifts, [(0, shift) for shift in shifts])
            choices[group] = layouts.setdefault(layout, len(layouts)), shifts[0], heap
        index, shift, heap = choices[group]
        if spread and meta.nbytes >= _WORTH_SPREADING:
            load, shift = heap[0]
            heapq.heapreplace(heap, (load + meta.nbytes, shift))
        tensors[name] = PlannedTensor(dtype, meta.shape, index, shift)
    return SavePlan(list(layouts), {name: tensors[name] for name in metas})


def _layout_of(name: str, meta: TensorMeta, group: Group) -> tuple[Layout, tuple[int, ...]]:
    """The layout of each box's first holder, counted from rank 0, and the shifts that give a replica."""
    regions = json.loads(f"[{','.join(group['holders'])}]")
    holders: dict[Region, list[int]] = {
        (tuple(start), tuple(size)): ranks
        for (start, size), ranks in zip(regions, group["holders"].values(), strict=True)
        if all(size)
    }
    if (count := sum(math.prod(size) for _, size in holders)) != math.prod(meta.shape):
        raise CheckpointError(
            f"The ranks hold {count} elements of {name}, which is {meta}. Did every rank take each step?"
        )
    if not holders:  # Nobody writes a tensor that has no elements.
        return (), (0,)
    if not _is_tiling(holders, meta.shape):
        raise CheckpointError(f"The ranks' shards of {name} overlap. Shard it alike on every rank.")
    base = min(ranks[0] for ranks in holders.values())
    distances = {tuple(rank - ranks[0] for rank in ranks) for ranks in holders.values()}
    shifts = tuple(base + distance for distance in sorted(set.intersection(*map(set, distances))))
    return to_runs({region: ranks[0] - base for region, ranks in holders.items()}), shifts


def _is_tiling(regions: Collection[Region], shape: Shape) -> bool:
    """Whether the boxes cover every element once, without comparing them in pairs.

    Give a box's corners alternating signs. The boxes tile the tensor exactly if, summed, those cancel to the
    tensor's own corners. A dimension that no box splits can be left out.
    """
    whole = (0,) * len(shape), shape
    dims = [d for d in range(len(shape)) if any(start[d] or size[d] != shape[d] for start, size in regions)]
    positive: Counter[Shape] = Counter()
    negative: Counter[Shape] = Counter()
    for ends in itertools.product((0, 1), repeat=len(dims)):
        for boxes, sign in ((regions, sum(ends) % 2), ([whole], 1 - sum(ends) % 2)):
            sides = [
                [start[d] + end * size[d] for start, size in boxes] for d, end in zip(dims, ends, strict=True)
            ]
            (negative if sign else positive).update(zip(*sides, strict=True))
    return positive == negative
