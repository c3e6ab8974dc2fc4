"""The DTensor subclass of sharded parameters under the data-parallel strategies.

It has DTensor's type and layout, for other libraries' sake, and computes as a `ShardedTensor`. DTensor's own
rules refuse plain operands and many uneven shapes, and leave a norm as a partial result.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise._torch import dtensor
from shardwise._torch.autograd import in_backward
from shardwise._torch.distributed import READ_BY_FULLY_SHARD, REDUCE_OPS
from shardwise._torch.operators import Operator
from shardwise._torch.subclass import allow_foreach
from shardwise.comm.staging import as_bytes
from shardwise.errors import UsageError
from shardwise.layout import Box, chunk
from shardwise.state import wrappers
from shardwise.state.sharded_tensor import ShardedTensor, aten, on_full_tensors


class RowSpec:
    """Shards dimension 0 over the mesh's last axis. Its process groups outlive the run, as the tensors do."""

    def __init__(self, wrapper: dtensor.Wrapper) -> None:
        self.wrapper, self.shape = wrapper, tuple(wrapper.shape)
        self._mesh, self._axis = wrapper.mesh, wrapper.mesh.ndim - 1
        self.reduce_group: object = self._mesh
        self._ranks, rank = self._mesh.size(self._axis), self._mesh.get_local_rank(self._axis)
        self.is_first = bool(self.shape) or rank == 0
        self._rows = chunk(self.shape[0], self._ranks, rank) if self.shape else range(1)
        corner = (0,) * len(self.shape)
        start, size = (self._rows.start, *corner[1:]), (len(self._rows), *self.shape[1:])
        box = Box(start, size, corner) if self.shape else Box((), (), ())
        self.boxes = [box] if all(box.size) else []

        self.name = "a parameter"
        self.is_running: Callable[[], bool] = lambda: False
        """Whether the model is running. The ranks are then not in step, and may wait for one another."""
        self.in_local_sgd_phase: Callable[[], bool] = lambda: False
        """Whether the replicas are training separately, under a sync policy."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowSpec) and self._mesh is other._mesh and self.shape == other.shape

    def __hash__(self) -> int:
        return hash(self.shape)

    def part_of(self, whole: Tensor) -> Tensor:
        return whole[self._rows.start : self._rows.stop] if self.shape else whole

    def gather(self, local: Tensor) -> Tensor:
        if not self.shape:
            return local.clone()
        most = len(chunk(self.shape[0], self._ranks, 0))
        own = local.new_empty((most, *self.shape[1:]), device=self._mesh.device_type)
        own[: len(local)] = local
        joined = own.new_empty((most * self._ranks, *self.shape[1:]))
        dist.all_gather_single(as_bytes(joined), as_bytes(own), self._process_group(self._axis))
        return joined[: self.shape[0]].to(local.device)

    def all_reduce(self, own: Tensor, op: Literal["sum", "max"]) -> None:
        staged = own.to(self._mesh.device_type)
        dist.all_reduce(staged, REDUCE_OPS[op], self._process_group(self._axis))
        own.copy_(staged)

    def broadcast(self, whole: Tensor) -> None:
        staged = whole.to(self._mesh.device_type)
        for axis in [self._axis] if self.in_local_sgd_phase() else range(self._mesh.ndim):
            dist.broadcast(as_bytes(staged), group=self._process_group(axis), group_src=0)
        whole.copy_(staged)

    def _process_group(self, axis: int) -> dist.ProcessGroup:
        if self.is_running():
            raise UsageError(
                f"The loss uses {self.name}, or a copy of it, through a reference that was taken outside the "
                "step. Read it from the model inside the loss_fn of run.backward."
            )
        return self._mesh.get_group(axis)


class ShardedDTensor(ShardedTensor, dtensor.Subclass):
    to_local = DTensor.to_local

    def full_tensor(self) -> Tensor:  # type: ignore[override]
        return _Gather.apply(self)  # type: ignore[no-any-return, no-untyped-call]

    def join(self, name: str, is_running: Callable[[], bool], in_local_sgd_phase: Callable[[], bool]) -> None:
        """Makes it a parameter of a run. Tensors that are made from it know that too."""
        spec = self._row_spec
        spec.name, spec.is_running, spec.in_local_sgd_phase = name, is_running, in_local_sgd_phase
        self._is_owned_by_state = True

    def unwrap(self) -> tuple[Tensor, dtensor.Wrapper]:
        return self._contents.local, self._row_spec.wrapper

    @property
    def _row_spec(self) -> RowSpec:
        assert isinstance(self._contents.spec, RowSpec)
        return self._contents.spec

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if PartialGrad in types:
            return PartialGrad.__torch_dispatch__(op, types, args, kwargs)
        if DTensor in types:  # A stock one may have any layout, so its own rules apply.
            return DTensor.__torch_dispatch__(op, types, args, kwargs)
        if in_backward() and torch.Tag.pointwise in op.tags:  # A penalty's gradient must join unsharded ones.
            return on_full_tensors(op, args, kwargs or {})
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
    def forward(context: Any, rows: ShardedDTensor) -> Tensor:
        return rows._whole().detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def _refuse_fully_shard(_: ShardedDTensor) -> NoReturn:
    """It would take our DTensors for those of tensor parallelism, and fail on their mesh."""
    raise wrappers.refusal("fully_shard")


setattr(ShardedDTensor, READ_BY_FULLY_SHARD, property(_refuse_fully_shard))
allow_foreach(ShardedDTensor)
allow_foreach(PartialGrad)
dtensor.Wrapper.subclass = lambda wrapper: functools.partial(ShardedDTensor.of, spec=RowSpec(wrapper))
