"""The private parts of torch.distributed."""

import datetime
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}

_mesh_serials = itertools.count(1)


def default_store() -> dist.Store:
    store: dist.Store = c10d._get_default_store()
    return store


def gloo_backend(store: dist.Store, rank: int, size: int, address: str, timeout: datetime.timedelta) -> Any:
    """Gloo on one address. Left to itself, it listens wherever the host's name points."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    options._threads = 1
    return gloo(store, rank, size, options)


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return nccl(store, rank, size, options)


class HostProcessGroup(dist.ProcessGroup):
    """A base for groups written in Python, which answers to the private names that torch calls them by."""

    def _allgather_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.reduce_scatter_single(*args, **kwargs)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]


class NativeCollectives:
    """A c10d backend's own collectives, all asynchronous."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Any:
        return self._backend.allreduce(
            [_real(tensor)], _options(dist.AllreduceOptions, reduceOp=REDUCE_OPS[op])
        )

    def reduce(self, tensor: torch.Tensor, root: int, op: str) -> Any:
        return self._backend.reduce(
            [_real(tensor)], _options(dist.ReduceOptions, reduceOp=REDUCE_OPS[op], rootRank=root)
        )

    def broadcast(self, tensor: torch.Tensor, root: int) -> Any:
        return self._backend.broadcast([tensor], _options(dist.BroadcastOptions, rootRank=root))

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: str) -> Any:
        options = _options(dist.ReduceScatterOptions, reduceOp=REDUCE_OPS[op])
        return self._backend._reduce_scatter_base(_real(output), _real(input), options)

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> Any:
        return self._backend._allgather_base(output, input, _options(c10d.AllgatherOptions))

    def all_to_all(
        self, output: torch.Tensor, input: torch.Tensor, received: list[int], sent: list[int]
    ) -> Any:
        return self._backend.alltoall_base(output, input, received, sent, _options(dist.AllToAllOptions))


def _real(flat: torch.Tensor) -> torch.Tensor:
    """NCCL has no complex types, and torch makes up for that in only some collectives."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _options(kind: Callable[[], Any], **fields: object) -> Any:
    options = kind()
    for name, value in {**fields, "asyncOp": True}.items():
        setattr(options, name, value)
    return options


def distinct_mesh(device_type: str, shape: Sequence[int], names: tuple[str, ...]) -> DeviceMesh:
    """A mesh over all ranks that equals no other.

    DTensor caches by the value of a mesh, and would hand back an equal one from another rank's thread,
    or one whose process groups are gone.
    """
    mesh = dist.init_device_mesh(device_type, tuple(shape), mesh_dim_names=names)
    vars(mesh).update(_thread_id=-next(_mesh_serials), _hash=None)
    return mesh
