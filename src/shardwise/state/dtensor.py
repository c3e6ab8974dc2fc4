"""The DTensor subclass of sharded parameters under the data-parallel strategies.

It has DTensor's type and layout, for other libraries' sake, and computes as a `ShardedTensor`. DTensor's own
rules refuse plain operands and many uneven shapes, and leave a norm as a partial result.
"""

from collections.abc import Callable
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from shardwise._torch import dtensor
from shardwise._torch.autograd import in_backward, own_parameters
from shardwise._torch.distributed import READ_BY_FULLY_SHARD, REDUCE_OPS
from shardwise._torch.operators import Operator
from shardwise._torch.subclass import allow_foreach
from shardwise.comm.staging import as_bytes
from shardwise.errors import UsageError
from shardwise.layout import Mesh
from shardwise.plan import ParamLayout
from shardwise.state.sharded_tensor import ShardedTensor, aten, dispatch, on_full_tensors
from shardwise.state.sharding import Axes, Sharding


class DTensorSharding(Sharding):
    """Shards over a device mesh's last axis. Its process groups outlive the run, as the tensors do."""

    def __init__(self, layout: ParamLayout, axes: Axes, name: str) -> None:
        assert axes.shards is not None
        assert axes.mesh is not None
        super().__init__(layout, Mesh.of(fsdp=axes.shards.world_size), axes.shards)
        self._device_mesh, self._axis = axes.mesh, axes.mesh.ndim - 1
        self.reduce_group = axes.mesh
        self._key = (self._key, id(axes.mesh))
        placements = [Replicate()] * self._axis + [Shard(self.spec.dim) if self.spec else Replicate()]
        self.wrapper = dtensor.Wrapper(axes.mesh, placements, self.shape)

        self._name = name
        self.meet: Callable[[str], None] = lambda purpose: None
        """Returns once all ranks have come to a collective. While the model runs, they may be waiting for
        one another to unshard a parameter."""
        self.in_local_sgd_phase: Callable[[], bool] = lambda: False
        """Whether the replicas are training separately, under a sync policy."""

    def wrap(self, local: Tensor) -> Tensor:
        return ShardedDTensor.of(local, self) if dtensor.SUBCLASSES_DISPATCH else self.wrapper(local)

    def gather(self, local: Tensor) -> Tensor:
        """A process group gathers only equal sizes, so the last shards are padded to the first one's."""
        if self.spec is None:
            return local.clone()
        dim, sizes = self.spec.dim, self.spec.sizes
        moved = local.movedim(dim, 0)
        own = moved.new_empty((sizes[0], *moved.shape[1:]), device=self._device_mesh.device_type)
        own[: len(moved)] = moved
        joined = own.new_empty((sizes[0] * len(sizes), *own.shape[1:]))
        dist.all_gather_single(as_bytes(joined), as_bytes(own), self._process_group(self._axis))
        return joined[: self.spec.length].movedim(0, dim).contiguous().to(local.device)

    def all_reduce(self, own: Tensor, op: Literal["sum", "max"]) -> None:
        staged = own.to(self._device_mesh.device_type)
        dist.all_reduce(staged, REDUCE_OPS[op], self._process_group(self._axis))
        own.copy_(staged)

    def broadcast(self, whole: Tensor) -> None:
        staged = whole.to(self._device_mesh.device_type)
        for axis in [self._axis] if self.in_local_sgd_phase() else range(self._device_mesh.ndim):
            dist.broadcast(as_bytes(staged), group=self._process_group(axis), group_src=0)
        whole.copy_(staged)

    def _process_group(self, axis: int) -> dist.ProcessGroup:
        self.meet(f"a use of all of {self._name}, or of a copy of it,")
        return self._device_mesh.get_group(axis)


class ShardedDTensor(ShardedTensor, dtensor.Subclass):
    to_local = DTensor.to_local

    def full_tensor(self) -> Tensor:  # type: ignore[override]
        return _Gather.apply(self)  # type: ignore[no-any-return, no-untyped-call]

    def unwrap(self) -> tuple[Tensor, dtensor.Wrapper]:
        sharding = self._contents.sharding
        assert isinstance(sharding, DTensorSharding)
        return self._contents.local, sharding.wrapper

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if PartialGrad in types:
            return PartialGrad.__torch_dispatch__(op, types, args, kwargs)
        if DTensor in types:  # A stock one may have any layout, so its own rules apply.
            return DTensor.__torch_dispatch__(op, types, args, kwargs)
        if in_backward() and torch.Tag.pointwise in op.tags:  # A penalty's gradient must join unsharded ones.
            return dispatch(on_full_tensors, op, args, kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs)


class PartialGrad(DTensor):
    """A gradient that is still to be summed. It computes by DTensor's rules, and explains their refusals."""

    @classmethod
    def mark(cls, partial: DTensor) -> DTensor:
        partial.__class__ = cls
        return partial

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise UsageError(
                "A gradient that no_sync() has left unreduced cannot be converted or resized. Give it data "
                "of its own shape, type and device."
            )
        self.detach().copy_(value.detach())  # torch's own would leave the local tensor as it was.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        refusal = UsageError(
            f"{op} cannot be applied to a gradient that no_sync() has left unreduced. Make the step's last "
            "backward pass outside no_sync(), and edit the gradients after that."
        )
        # DTensor would fill each term of the sum.
        if (op is aten.fill_.Scalar and args[1] != 0) or torch.Tag.nondeterministic_seeded in op.tags:
            raise refusal
        try:
            result = DTensor.__torch_dispatch__(op, types, args, kwargs)
        except (dist.DistError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise refusal from error
        return cls.mark(result) if op.is_view and type(result) is DTensor else result  # Such as `.data`.


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sharded: ShardedDTensor) -> Tensor:
        return sharded._whole().detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def shard_loaded(module: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: object) -> None:
    """Lets `load_state_dict` take whole tensors: each rank keeps its own shard."""
    for name, parameter in own_parameters(module).items():
        value: Any = state_dict.get(prefix + name)
        whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
        if whole and isinstance(parameter, DTensor) and value.shape == parameter.shape:
            state_dict[prefix + name] = distribute_tensor(
                value.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None
            )


def wrapper_refusal(wrapper: str) -> UsageError:
    return UsageError(
        f"torch's {wrapper} and sw.distribute cannot both have a model, since each takes its gradients. "
        f"Leave out {wrapper}: sw.distribute does its work. transformers' Trainer, Lightning's 'ddp' and "
        "accelerator.prepare add such a wrapper themselves. Use sw.hf.distributed or sw.lightning.Strategy "
        "in place of sw.distribute, or keep the model out of them."
    )


def _refuse_fully_shard(_: ShardedDTensor) -> NoReturn:
    """It would take our DTensors for those of tensor parallelism, and fail on their mesh."""
    raise wrapper_refusal("fully_shard")


setattr(ShardedDTensor, READ_BY_FULLY_SHARD, property(_refuse_fully_shard))
allow_foreach(ShardedDTensor)
allow_foreach(PartialGrad)
