"""A sharded parameter, the plain one that it replaced, and the groups in which they are all-gathered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import carry_hooks, own_parameters
from shardwise._torch.compiling import plain_name
from shardwise._torch.quantised import unsharded_parameters
from shardwise._torch.tree import map_only
from shardwise.layout import Box, ShardSpec
from shardwise.state.dtensor import DTensorSharding
from shardwise.state.sharded_tensor import ShardedTensor, local_part
from shardwise.state.sharding import Axes, Sharding

# --- Parameters ---


@dataclass(eq=False)
class ShardedParam:
    """One parameter, as one rank holds it, under any strategy. See [Note: pieces and shards]."""

    name: str
    parameter: nn.Parameter
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    """The modules that hold it, and under which attribute. A tied parameter has several, and one outside
    the model has none."""

    axes: Axes = field(init=False)
    """The ranks over which its gradient is reduced."""
    sharding: Sharding | None = None
    """None if it stays a plain tensor, as under DDP."""
    unsharded: Tensor | None = None
    """The whole piece, of which the shard is a view, if one is retained between steps."""
    writes: int = 0
    """How many times its shard has been written to while the model ran."""
    grad_leaf: Tensor | None = None
    """If the parameter is offloaded, the leaf that takes its gradients on the GPU.

    Autograd would hand them to a parameter in host memory on another thread, which would race with the GPU's
    thread for the collective scheduler.
    """

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.parameter.shape, self.parameter.dtype
        self.nbytes = self.shape.numel() * self.dtype.itemsize

    @property
    def plain_name(self) -> str:
        return plain_name(self.name)

    @property
    def spec(self) -> ShardSpec | None:
        """How its piece is split over `axes.shards`, if it is."""
        return self.sharding.spec if self.sharding else None

    @property
    def zero(self) -> int:
        """Its stage of ZeRO."""
        return self.sharding.layout.zero if self.sharding else 0

    @property
    def needs_all_gather(self) -> bool:
        """Whether each use of the piece takes the other ranks' shards."""
        return self.unsharded is None and self.spec is not None

    @property
    def piece(self) -> torch.Size:
        """The shape that this rank computes with."""
        return torch.Size(self.sharding.piece) if self.sharding else self.shape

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
        if self.sharding:
            return self.sharding.boxes
        corner = (0,) * len(self.shape)
        return [Box(corner, tuple(self.shape), corner)] if self.shape.numel() else []

    @property
    def is_installed(self) -> bool:
        return all(own_parameters(owner).get(name) is self.parameter for owner, name in self.owners)

    def install(self, parameter: nn.Parameter) -> None:
        for owner, name in self.owners:
            setattr(owner, name, parameter)

    def wrap(self, local: Tensor) -> Tensor:
        """The tensor of the parameter's shape and kind, of which this rank's shard is `local`."""
        if isinstance(self.sharding, DTensorSharding):
            return self.sharding.wrap(local)
        return ShardedTensor.of(local, self.sharding) if self.sharding else local

    def gather(self) -> Tensor:
        """All its values. They are a copy only if it is sharded, and then every rank must call this."""
        return self.sharding.gather(self.local) if self.sharding else self.local

    def shard_of(self, whole: Tensor) -> Tensor:
        """This rank's shard of a tensor of the parameter's shape."""
        return self.sharding.shard_of(whole) if self.sharding else whole

    def shard_tensor(self, tensor: Tensor) -> Tensor:
        """Shards a tensor of the parameter's shape as the parameter is. It may come in any layout."""
        if self.sharding is None or (isinstance(tensor, ShardedTensor) and tensor.sharding == self.sharding):
            return tensor
        whole = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor
        return self.wrap(self.shard_of(whole).clone(memory_format=torch.contiguous_format))

    def shard_view(self, piece: Tensor) -> Tensor:
        """This rank's shard of a contiguous tensor of the piece's shape, as a view.

        Its storage ends with it, since copying or saving an ordinary view would take all of `piece`.
        """
        view = piece[self.sharding.index] if self.sharding else piece
        if not view.numel():
            return view.new_empty(view.shape)
        span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        start, stop = ((int(view.storage_offset()) + at) * view.element_size() for at in (0, span))
        flat = view.new_empty(0).set_(view.untyped_storage()[start:stop])
        return (
            flat.view(view.shape) if span == view.numel() else flat.as_strided(view.shape, view.stride())
        ).data

    def zeros(self) -> Tensor:
        """A gradient of zeros for the piece."""
        if self.sharding is None:  # With the parameter's strides, which fused optimizers need.
            return torch.zeros_like(self.local, device=self.leaf.device)
        return self.local.new_zeros(self.piece, device=self.leaf.device)


def find_params(model: nn.Module) -> list[ShardedParam]:
    """All but those of [Note: quantised weights]."""
    unsharded = unsharded_parameters(model)
    params = {id(p): ShardedParam(name, p) for name, p in model.named_parameters() if name not in unsharded}
    for module in model.modules():
        for attribute, parameter in own_parameters(module).items():
            if id(parameter) in params:
                params[id(parameter)].owners.append((module, attribute))
    return list(params.values())


# --- Replacing the model's own ---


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


def replace_param(param: ShardedParam, local: Tensor) -> None:
    """Puts a sharded parameter in the plain one's place, with its attributes and hooks."""
    old: Any = param.parameter
    param.parameter = nn.Parameter(param.wrap(local), old.requires_grad)
    if isinstance(param.parameter, ShardedTensor) and param.sharding:
        param.parameter.move(local, param.sharding)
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


# --- Groups ---

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

# A group should be worth a collective, and a small part of the model.
_ENOUGH_BYTES = 4 << 20
_SMALL_PART = 1 / 16
_LARGE_PART = 1 / 3


@dataclass(eq=False)
class ParamGroup:
    """Parameters that are all-gathered, resharded and reduced as one."""

    index: int
    params: list[ShardedParam]
    modules: list[nn.Module]
    """While one of these runs, the group is in use."""

    @property
    def nbytes(self) -> int:
        return sum(param.nbytes for param in self.params)


def find_param_groups(model: nn.Module, params: Sequence[ShardedParam]) -> list[ParamGroup]:
    """A group for each block of the model, with small neighbours joined.

    Any grouping gives the right result, since a parameter is unsharded whenever it is read.
    """
    by_id = {id(param.parameter): param for param in params}
    total = sum(param.nbytes for param in params)
    enough = min(_ENOUGH_BYTES, total * _SMALL_PART)

    def size(module: nn.Module) -> int:
        return sum(by_id[id(each)].nbytes for each in module.parameters() if id(each) in by_id)

    def blocks(module: nn.Module, listed: bool) -> Iterator[tuple[nn.Module, bool]]:
        """Modules, each with whether its children's parameters go with it."""
        # An item of a list is a block, unless it is a whole stage with a list of blocks of its own.
        # So is any other module that holds no list and is not much of the model.
        has_list = any(isinstance(inner, CONTAINERS) for inner in module.modules())
        small = size(module) <= total * _LARGE_PART
        if (listed and (small or not has_list)) or (small and not has_list):
            yield module, True
            return
        yield module, False
        for child in module.children():
            yield from blocks(child, isinstance(module, CONTAINERS))

    groups: list[ParamGroup] = []
    unclaimed = dict(by_id)
    for module, recurse in blocks(model, listed=False):
        claimed = [unclaimed.pop(id(p)) for p in module.parameters(recurse) if id(p) in unclaimed]
        if not claimed:
            continue
        group = ParamGroup(len(groups), claimed, [module] if recurse else [])
        if groups and groups[-1].nbytes + group.nbytes <= enough:
            groups[-1].params += group.params
            groups[-1].modules += group.modules
        else:
            groups.append(group)
    return groups
