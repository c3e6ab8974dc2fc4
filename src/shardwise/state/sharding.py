"""Which shard of a parameter each rank holds, and the communicators that join the shards.

[Note: pieces and shards] A rank computes with a *piece* of each parameter. That is all of it under a
data-parallel strategy. Under a graph strategy it may be some heads or columns, or nothing at all on another
stage of a pipeline. Between steps ZeRO splits the piece by a `ShardSpec`, and the rank keeps one *shard*.
"""

import datetime
import math
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._torch.distributed import distinct_mesh
from shardwise.comm import torch_backends
from shardwise.comm.communicator import Communicator, subgroup
from shardwise.comm.world import current_world
from shardwise.layout import Box, Mesh, Shard, ShardSpec, local_boxes, local_shape
from shardwise.plan import ParamLayout, stage_mesh

# --- Shards ---


class Sharding:
    """A `ParamLayout` on a mesh, as one rank sees it. Two are equal if every rank has the same shard.

    `comm` joins the ranks of the mesh, which between them hold every shard.
    """

    def __init__(self, layout: ParamLayout, mesh: Mesh, comm: Communicator) -> None:
        self.layout, self.mesh, self.comm = layout, mesh, comm
        self.shape = layout.shape
        self.reduce_group: object = comm
        """The same for all tensors that `all_reduce` over the same ranks."""
        self._stage_mesh = stage_mesh(mesh)
        # A scalar has no empty shard, so every stage keeps it.
        self.holders = layout.holders if layout.shape else tuple(range(mesh.size // self._stage_mesh.size))
        self._key: object = (layout.shape, layout.compute, layout.sharded, self.holders, mesh)
        self._split_axes = [
            axis
            for axis, each in enumerate(layout.compute)
            if isinstance(each, Shard) or axis in layout.sharded
        ]

        self.is_held = self._holds(comm.rank)
        self.piece = self._piece(comm.rank)
        self.spec = self._spec(comm.rank)
        """How the piece is split, if it is."""
        self.shard = self._shard(comm.rank)
        """Which shard of `spec` is this rank's."""
        self.index = self.spec.index(self.shard) if self.spec else ()
        """What to index the piece with, for that shard."""
        self.boxes = self._boxes(comm.rank)
        """Where the parts of the shard lie in the whole tensor."""

        self.is_first = self._is_first(comm.rank)
        """Whether this is the first of the mesh's ranks that hold the same shard."""
        place = self._coordinates(comm.rank)
        self.shard_name = str([self.holders, self.is_held, [place[axis] for axis in self._split_axes]])
        """Equal on the ranks that hold the same shard."""
        distinct = math.prod(self._stage_mesh.shape[axis] for axis in self._split_axes)
        self.has_replicas = distinct < len(self.holders) * self._stage_mesh.size

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Sharding) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def shard_of(self, whole: Tensor) -> Tensor:
        """This rank's shard of a tensor of the parameter's shape. It may share memory with it."""
        if len(self.boxes) == 1:
            return whole[_slices(self.boxes[0].start, self.boxes[0].size)]
        local = whole.new_empty(self._local_shape(self.comm.rank))
        for start, size, local_start in self.boxes:
            local[_slices(local_start, size)] = whole[_slices(start, size)]
        return local

    def gather(self, local: Tensor) -> Tensor:
        """A new whole tensor, from every rank's shard. Every rank must call it."""
        whole = local.new_empty(self.shape)
        if not self._split_axes and all(map(self._holds, range(self.mesh.size))):
            return whole.copy_(local)
        counts = [math.prod(shape) if boxes else 0 for shape, boxes in self._sources]
        joined = local.new_empty(sum(counts))
        self.comm.all_gather(joined, local.reshape(-1)[: counts[self.comm.rank]], counts=counts)
        for part, (shape, boxes) in zip(joined.split(counts), self._sources, strict=True):
            for start, size, local_start in boxes:
                whole[_slices(start, size)] = part.view(shape)[_slices(local_start, size)]
        return whole

    def all_reduce(self, own: Tensor, op: Literal["sum", "max"]) -> None:
        self.comm.all_reduce(own, op)

    def broadcast(self, whole: Tensor) -> None:
        """Gives the first rank's values to all that must have the same."""
        self.comm.broadcast(whole)

    @cached_property
    def _sources(self) -> list[tuple[tuple[int, ...], list[Box]]]:
        ranks = range(self.mesh.size)
        return [(self._local_shape(r), self._boxes(r) if self._is_first(r) else []) for r in ranks]

    def _holds(self, rank: int) -> bool:
        return rank // self._stage_mesh.size in self.holders

    def _coordinates(self, rank: int) -> tuple[int, ...]:
        return self._stage_mesh.coordinates(rank % self._stage_mesh.size)

    def _piece(self, rank: int) -> tuple[int, ...]:
        piece = local_shape(self.shape, self.layout.compute, self._stage_mesh, rank % self._stage_mesh.size)
        return piece if self._holds(rank) else (0, *piece[1:])

    def _spec(self, rank: int) -> ShardSpec | None:
        """The sharding axes split the piece together, as one axis."""
        parts = math.prod(self._stage_mesh.shape[axis] for axis in self.layout.sharded)
        if parts == 1 or not self._holds(rank):
            return None
        largest_piece = local_shape(self.shape, self.layout.compute, self._stage_mesh, 0)
        dim = ShardSpec.for_parameter(largest_piece, parts).dim
        return ShardSpec.chunked(self._piece(rank)[dim], parts, dim)

    def _shard(self, rank: int) -> int:
        coordinates, shard = self._coordinates(rank), 0
        for axis in self.layout.sharded:
            shard = shard * self._stage_mesh.shape[axis] + coordinates[axis]
        return shard

    def _local_shape(self, rank: int) -> tuple[int, ...]:
        piece, spec = self._piece(rank), self._spec(rank)
        return spec.shard_shape(piece, self._shard(rank)) if spec else piece

    def _boxes(self, rank: int) -> list[Box]:
        if not self._holds(rank):
            return []
        boxes = local_boxes(self.shape, self.layout.compute, self._stage_mesh, rank % self._stage_mesh.size)
        if (spec := self._spec(rank)) is None:
            return boxes
        clipped = (_clip(box, spec.dim, spec.ranges[self._shard(rank)]) for box in boxes)
        return [box for box in clipped if box.size[spec.dim] > 0]

    def _is_first(self, rank: int) -> bool:
        along = enumerate(self._coordinates(rank))
        is_first_stage = rank // self._stage_mesh.size == self.holders[0]
        return is_first_stage and all(at == 0 or axis in self._split_axes for axis, at in along)


def _clip(box: Box, dim: int, shard: range) -> Box:
    """The part of a piece's box that lies in a shard, with its local corner counted from the shard's."""
    start, size, local_start = map(list, box)
    first = max(local_start[dim], shard.start)
    size[dim] = min(local_start[dim] + size[dim], shard.stop) - first
    start[dim] += first - local_start[dim]
    local_start[dim] = first - shard.start
    return Box(tuple(start), tuple(size), tuple(local_start))


def _slices(start: tuple[int, ...], size: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(first, first + length) for first, length in zip(start, size, strict=True))


# --- Communicators ---

# Models on equal meshes share one, so that their DTensors can meet: in an EMA update, say.
_meshes: weakref.WeakKeyDictionary[object, dict[tuple[str, Mesh], DeviceMesh]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Axes:
    """A gradient is reduce-scattered over `shards`, and all-reduced over `replicas`.

    An axis of one rank has no communicator. There is a `mesh` for DTensors under a data-parallel strategy on
    more than one rank.
    """

    everyone: Communicator
    replicas: Communicator | None = None
    shards: Communicator | None = None
    mesh: DeviceMesh | None = None

    @classmethod
    def data_parallel(cls, comm: Communicator, mesh: Mesh, device: torch.device) -> "Axes":
        def along(axis: int) -> Communicator | None:
            peers = mesh.peers(comm.rank, axis)
            if len(peers) == 1:
                return None
            return comm if len(peers) == comm.world_size else subgroup(comm, peers)

        device_mesh = _device_mesh(mesh, device) if comm.world_size > 1 else None
        return cls(comm, along(0), along(1), device_mesh)


class PlanCommunicators:
    """Opens the communicators that a solved plan's parameters need. Every rank must ask alike."""

    def __init__(self, comm: Communicator, mesh: Mesh) -> None:
        self._comm, self._stage_mesh = comm, stage_mesh(mesh)
        self._open: dict[tuple[tuple[int, ...], tuple[int, ...]], Communicator | None] = {}

    def axes_of(self, sharding: Sharding) -> Axes:
        layout = sharding.layout
        shards = self._along(layout.sharded, ())
        replicas = self._along(tuple(a for a in layout.summed if a not in layout.sharded), sharding.holders)
        return Axes(self._comm, replicas, shards) if sharding.is_held else Axes(self._comm)

    def _along(self, axes: tuple[int, ...], stages: tuple[int, ...]) -> Communicator | None:
        """This rank's peers along some axes of its stage, and across `stages`."""
        mesh = self._stage_mesh
        axes = tuple(axis for axis in axes if mesh.shape[axis] > 1)
        stages = stages if len(stages) > 1 else ()
        if (axes, stages) not in self._open:
            stage, place = divmod(self._comm.rank, mesh.size)
            places = [place]
            for axis in axes:
                places = [peer for each in places for peer in mesh.peers(each, axis)]
            peers = sorted(each * mesh.size + place for each in stages or [stage] for place in places)
            is_member = (axes or stages) and self._comm.rank in peers
            self._open[axes, stages] = subgroup(self._comm, peers) if is_member else None
        return self._open[axes, stages]


def _device_mesh(mesh: Mesh, device: torch.device) -> DeviceMesh:
    known = _meshes.setdefault(dist.group.WORLD, {})
    if (device.type, mesh) not in known:
        names, shape = zip(
            *((name, size) for name, size in zip(mesh.names, mesh.shape, strict=True) if size > 1),
            strict=True,
        )
        known[device.type, mesh] = distinct_mesh(device.type, shape, names)
    return known[device.type, mesh]


def start_torch_distributed(comm: Communicator, device: torch.device, timeout: float) -> None:
    """Starts torch's default group, which outlives the run.

    DTensors need it, and under any strategy the script and its libraries may ask it for their rank.
    """
    if comm.world_size == 1 or dist.is_initialized():
        return
    name = "gloo" if comm.backend == "nccl" and device.type == "cpu" else comm.backend  # It is offloaded.
    if name != "nccl":
        torch_backends.add_backends([name])
        name = torch_backends.TORCH_NAMES[name]
    world = current_world(timeout)
    store = dist.PrefixStore(world.name_group(()), world.store)
    dist.init_process_group(
        name,
        store=store,
        rank=comm.rank,
        world_size=comm.world_size,
        timeout=datetime.timedelta(seconds=timeout),
    )

    def destroy(finish: bool) -> None:
        # It waits for the group's calls, which after a failure may never end.
        if finish and world.watchdog.failure is None and dist.is_initialized():
            dist.destroy_process_group()

    if name == "nccl":  # torch warns of one that is left, and may hang in its destructor.
        world.closers.append(destroy)
