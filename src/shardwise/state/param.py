"""One sharded parameter, and the plain one that it replaced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Partial, Replicate, Shard

from shardwise._torch.autograd import carry_hooks, own_parameters
from shardwise._torch.compiling import plain_name
from shardwise._torch.dtensor import Wrapper
from shardwise._utils.tree import map_only
from shardwise.layout import Box, chunk
from shardwise.state.mesh import Axes
from shardwise.state.shard_spec import PlannedSpec
from shardwise.state.sharded_tensor import ShardedTensor, local_part


@dataclass(eq=False)
class ShardedParam:
    """One parameter, as one rank holds it."""

    name: str
    parameter: nn.Parameter
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    """The modules that hold it, and under which attribute. A tied parameter has several, and one outside
    the model has none."""

    counts: tuple[int, ...] | None = None
    """If it is split along dimension 0, each rank's number of rows."""
    rows: slice = field(default_factory=lambda: slice(None))
    unsharded: Tensor | None = None
    """The unsharded copy of which a DTensor parameter is a view, if one is retained."""
    wrap_sharded: Callable[[Tensor], Tensor] | None = None
    """Wraps this rank's shard as a DTensor or a `ShardedTensor`.

    None if the parameter stays a plain tensor.
    """
    partial: Wrapper | None = None
    """Wraps a gradient that is still to be summed over the ranks."""
    zero: int = 0
    """Its stage of ZeRO."""
    spec: PlannedSpec | None = None
    """Set under a graph strategy, where `counts`, `rows` and `unsharded` describe this rank's `piece`."""
    axes: Axes | None = None
    """Its own replicas and shards, under a graph strategy."""
    grad_leaf: Tensor | None = None
    """If the parameter is offloaded, the leaf that takes its gradients on the GPU.

    Autograd would hand them to a parameter in host memory on another thread, which would race with the GPU's
    thread for the collective scheduler.
    """

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.parameter.shape, self.parameter.dtype
        self.nbytes = self.shape.numel() * self.dtype.itemsize

    def init_sharding(self, axes: Axes) -> None:
        if axes.mesh is None:
            return
        self.partial = Wrapper(axes.mesh, [Partial()] * axes.mesh.ndim, self.shape, self.dtype)
        if axes.shards is None or not self.owners:
            return
        # A scalar cannot be split. It still becomes a DTensor, since optimizers cannot mix the two kinds.
        if self.shape:
            parts = [
                chunk(self.shape[0], axes.shards.world_size, rank) for rank in range(axes.shards.world_size)
            ]
            self.counts = tuple(map(len, parts))
            self.rows = slice(parts[axes.shards.rank].start, parts[axes.shards.rank].stop)
        placements = [Replicate()] * (axes.mesh.ndim - 1) + [Shard(0) if self.shape else Replicate()]
        self.wrap_sharded = Wrapper(axes.mesh, placements, self.shape, self.dtype)

    @property
    def plain_name(self) -> str:
        return plain_name(self.name)

    @property
    def local(self) -> Tensor:
        """This rank's shard of the parameter, detached from autograd."""
        return local_part(self.parameter).data

    @property
    def leaf(self) -> Tensor:
        """Where autograd leaves its gradient."""
        return self.parameter if self.grad_leaf is None else self.grad_leaf

    @property
    def boxes(self) -> list[Box]:
        """Where the parts of `local` lie in the whole parameter."""
        if self.spec:
            return self.spec.boxes
        corner, size = (0,) * len(self.shape), tuple(self.local.shape)
        start = corner if self.counts is None else (self.rows.start, *corner[1:])
        return [Box(start, size, corner)] if all(size) else []

    def install(self, parameter: nn.Parameter) -> None:
        for owner, name in self.owners:
            setattr(owner, name, parameter)

    @property
    def piece(self) -> Sequence[int]:
        """The shape that this rank computes with."""
        return self.spec.piece if self.spec else self.shape

    def part_of(self, whole: Tensor) -> Tensor:
        """This rank's shard of a tensor of the parameter's shape."""
        return self.spec.part_of(whole) if self.spec else self.mine(whole)

    def shard_tensor(self, tensor: Tensor) -> Tensor:
        """Shards a tensor of the parameter's shape as the parameter is.

        It may come whole or in any layout.
        """
        if self.wrap_sharded is None or (isinstance(tensor, ShardedTensor) and tensor.spec == self.spec):
            return tensor
        whole = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor
        return self.wrap_sharded(self.part_of(whole).clone(memory_format=torch.contiguous_format))

    def mine(self, whole: Tensor) -> Tensor:
        """This rank's rows of a piece."""
        return whole if self.counts is None else whole[self.rows]

    def window(self, whole: Tensor) -> Tensor:
        """As `mine`, but its storage ends with it. Copying or saving a view would take all of `whole`."""
        part = self.mine(whole)
        start = int(part.storage_offset()) * part.element_size()
        if not part.numel():
            return part.new_empty(part.shape)
        return (
            part.new_empty(0).set_(part.untyped_storage()[start : start + part.nbytes]).view(part.shape).data
        )

    def zeros(self) -> Tensor:
        if self.wrap_sharded is None:  # With the parameter's strides, which fused optimizers need.
            return torch.zeros_like(self.local, device=self.leaf.device)
        return self.local.new_zeros(self.piece, device=self.leaf.device)


def find_params(model: nn.Module) -> list[ShardedParam]:
    params = {id(parameter): ShardedParam(name, parameter) for name, parameter in model.named_parameters()}
    for module in model.modules():
        for attribute, parameter in own_parameters(module).items():
            if parameter is not None:
                params[id(parameter)].owners.append((module, attribute))
    return list(params.values())


class ReplacedParam(nn.Parameter):
    """A parameter that a sharded one has replaced. It forwards every operation to the model's current one.

    A script may have kept `list(model.parameters())`, or built an optimizer that it did not pass in. Those
    would otherwise silently clip or train tensors that the model no longer uses.
    """

    sharded_param: ShardedParam

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_only(
            ReplacedParam, lambda old: getattr(*old.sharded_param.owners[0]), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def replace_param(param: ShardedParam, sharded: Tensor) -> None:
    """Puts `sharded` in the parameter's place, with its attributes and hooks."""
    old: Any = param.parameter
    param.parameter = nn.Parameter(sharded, old.requires_grad)
    vars(param.parameter).update(vars(old))
    carry_hooks(old, param.parameter)
    param.install(param.parameter)
    forward_to_replacement(old, param)


def forward_to_replacement(old: Any, param: ShardedParam) -> None:
    old.data = old.new_empty(0)
    old.__class__, old.sharded_param = ReplacedParam, param


def repoint_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Points an optimizer at the parameters' replacements, and shards any state that it has for them."""
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if not isinstance(old, ReplacedParam):
                continue
            param = old.sharded_param
            group["params"][place] = param.parameter
            for key, value in optimizer.state.pop(old, {}).items():
                if type(value) is Tensor and value.shape == param.shape and key != "step":
                    value = param.shard_tensor(value)
                optimizer.state[param.parameter][key] = value
