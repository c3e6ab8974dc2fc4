"""The private parts of torch.distributed, and of its data-parallel wrappers."""

import datetime
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}

_BATCH_TAG = 1
"""NCCL ignores it. On Gloo it keeps these messages apart from those of `Communicator.send`."""

_mesh_serials = itertools.count(1)


def default_store() -> dist.Store:
    store: dist.Store = c10d._get_default_store()
    return store


def gloo_backend(
    store: dist.Store, rank: int, size: int, address: str, timeout: datetime.timedelta, *, lazy: bool = False
) -> Any:
    """Gloo on one address. Left to itself, it listens wherever the host's name points.

    With `lazy`, it only leaves its address in `store`, and connects to a peer at the first message.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=lazy)]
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

    def send_and_receive(self, sends: Mapping[int, torch.Tensor], recvs: Mapping[int, torch.Tensor]) -> Any:
        """As `batch_isend_irecv`: NCCL makes them one call, on the communicator that the collectives use."""
        backend, is_one_call = self._backend, self._backend.supports_coalescing and bool(sends or recvs)
        if is_one_call:
            backend._start_coalescing()
        works = [backend.recv([tensor], peer, _BATCH_TAG) for peer, tensor in recvs.items()]
        works += [backend.send([tensor], peer, _BATCH_TAG) for peer, tensor in sends.items()]
        return backend._end_coalescing() if is_one_call else _Works(works)


class _Works(list[dist.Work]):
    def wait(self) -> None:
        for work in self:
            work.wait()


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


# --- Recognising torch's own data-parallel wrappers ---

READ_BY_FULLY_SHARD = "_fsdp_orig_uid"
"""An attribute that `fully_shard` looks up on each parameter before it changes any."""

_WRAPPERS = {
    ("torch.nn.parallel", "DistributedDataParallel"): "DistributedDataParallel",
    ("torch.nn.parallel", "DataParallel"): "DataParallel",
    ("torch.distributed.fsdp", "FullyShardedDataParallel"): "FullyShardedDataParallel",
    ("torch.distributed.fsdp", "FSDPModule"): "fully_shard",
    ("torch.distributed._composable.replicate", "DDP"): "replicate",
}


def wrapper_name(module: nn.Module) -> str | None:
    """Imports nothing: a package that nobody has imported has made no wrapper."""
    for (package, kind), name in _WRAPPERS.items():
        if isinstance(module, getattr(sys.modules.get(package), kind, ())):
            return name
    return None


def running_ddp() -> nn.Module | None:
    """The `DistributedDataParallel` whose forward pass is running."""
    running: nn.Module | None = DistributedDataParallel._get_active_ddp_module()
    return running


def is_data_parallel_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)
