"""The communicators and the DTensor mesh of a plan."""

import datetime
import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise._torch.distributed import distinct_mesh
from shardwise.comm import torch_backends
from shardwise.comm.communicator import Communicator
from shardwise.comm.world import current_world
from shardwise.layout import Mesh

# Models on equal meshes share one, so that their DTensors can meet: in an EMA update, say.
_meshes: weakref.WeakKeyDictionary[object, dict[tuple[str, Mesh], DeviceMesh]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Axes:
    """An axis of one rank has no communicator, and a world of one rank has no mesh."""

    everyone: Communicator
    replicas: Communicator | None
    shards: Communicator | None
    mesh: DeviceMesh | None

    @classmethod
    def open(cls, comm: Communicator, mesh: Mesh, device: torch.device) -> "Axes":
        def along(axis: int) -> Communicator | None:
            peers = mesh.peers(comm.rank, axis)
            if len(peers) == 1:
                return None
            return comm if len(peers) == comm.world_size else comm.split(peers[0])

        device_mesh = _device_mesh(mesh, device) if comm.world_size > 1 else None
        return cls(comm, along(0), along(1), device_mesh)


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
