"""Steps optimizers on sharded parameters, and keeps their state sharded."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from shardwise._torch.autograd import is_sole_user
from shardwise.state.sharded_tensor import ShardedTensor, local_part

# --- Sharding optimizer state ---


@torch.no_grad()
def shard_optimizer_state(optimizer: Optimizer) -> None:
    """Shards optimizer state that was created whole, by `torch.zeros(p.shape)` or an operator on whole
    tensors.

    A tensor that the optimizer also reaches in another way stays whole.
    """
    for parameter, state in optimizer.state.items():
        if not (isinstance(parameter, ShardedTensor) and parameter.ndim and isinstance(state, dict)):
            continue
        for key in [key for key, value in state.items() if _is_whole(value, parameter)]:
            whole = weakref.ref(state[key])
            state[key] = shard_like(parameter, state[key])
            if (kept := whole()) is not None:
                state[key] = kept


def tensor_state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = optimizer.state.get(parameter, {})
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def shard_like(parameter: ShardedTensor, whole: Tensor) -> ShardedTensor:
    return parameter.alike(parameter.shard_of(whole).clone(memory_format=torch.contiguous_format))


def _is_whole(value: object, parameter: Tensor) -> bool:
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return is_dense and value.shape == parameter.shape and is_sole_user(value)  # type: ignore[attr-defined, arg-type]


# --- Stepping on local shards ---

LOCAL_OPTIONS = ("foreach", "fused", "capturable", "param_names")
"""Options that suit a device or the order of a group, and are no part of the training's state."""

_FUSED = (optim.Adam, optim.AdamW)
_KNOWN = {
    *_FUSED,
    optim.SGD,
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
}
_COUNTERS = ("step", "mu_product", "eta", "mu")
"""Their state that is one number, whatever the parameter's shape."""
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)

OptimizerGroup = dict[str, Any]
OptimizerState = dict[str, Any]


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether it is exactly one of torch's elementwise optimizers. A subclass may do anything."""
    return (
        type(optimizer) in _KNOWN
        and not torch.compiler.is_compiling()
        and not any(
            options.get("differentiable") for options in (optimizer.defaults, *optimizer.param_groups)
        )
    )


def local_optimizer(optimizer: Optimizer, skip: Tensor | None = None) -> Optimizer:
    """A copy of an elementwise optimizer that steps plain local tensors.

    It uses fused Adam where the script chose no implementation. `step` runs on the copy, so the script's
    optimizer keeps its parameters and options, whatever happens. It changes nothing if `skip` is one, which
    fused Adam reads on the device.
    """
    other = object.__new__(type(optimizer))
    groups = _LocalParamGroups(optimizer, weakref.proxy(other), skip)
    vars(other).update(vars(optimizer), param_groups=groups, state=groups.state)
    return other


class _LocalParamGroups:
    """An optimizer's `param_groups`, with local shards for parameters.

    Each is made as the step reaches it, which is after any closure or hook has changed the gradients.
    """

    def __init__(self, optimizer: Optimizer, copy: Any, skip: Tensor | None) -> None:
        self._optimizer, self._copy, self._skip = optimizer, copy, skip
        self.state: defaultdict[Tensor, OptimizerState] = defaultdict(dict)

    def __iter__(self) -> Iterator[OptimizerGroup]:
        for group in self._optimizer.param_groups:
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            strided = [parameter for parameter in stepped if _is_strided_shard(parameter)]
            yield from self._step(group, [each for each in stepped if not _is_strided_shard(each)])
            for parameter in strided:  # One at a time, since each is stepped as a contiguous copy.
                yield from self._step(group, [parameter])
            torch.autograd.graph.increment_version(stepped)

    def _step(self, group: OptimizerGroup, parameters: list[Tensor]) -> Iterator[OptimizerGroup]:
        may_fuse = type(self._optimizer) in _FUSED and _leaves_the_choice(group)
        pairs = [(parameter, self._local(parameter)) for parameter in parameters]
        fused: list[Tensor] = []
        others: list[Tensor] = []
        for parameter, local in pairs:
            can_fuse = may_fuse and local is not parameter and _can_fuse(local, self.state[local])
            if can_fuse and (step := self.state[local].get("step")) is not None:
                self.state[local]["step"] = step.to(local.device, torch.float32)
            (fused if can_fuse else others).append(local)
        for part in (group | {"params": fused, "fused": True}, group | {"params": others}):
            if part["params"] and not self._is_skipped(part):
                yield part
        for parameter, local in pairs:
            self._keep_state(parameter, self.state.pop(local), is_local=local is not parameter)
            if local is not parameter and _is_strided_shard(parameter):
                local_part(parameter).detach().copy_(local)

    def _is_skipped(self, group: OptimizerGroup) -> bool:
        if self._skip is None:
            return False
        is_left_to_kernel = type(self._optimizer) in _FUSED and group["fused"]
        self._copy.found_inf = self._skip if is_left_to_kernel else None
        return not is_left_to_kernel and bool(self._skip)

    def _local(self, parameter: Tensor) -> Tensor:
        """This rank's shard of a parameter, with its gradient and state.

        An unusual kind is returned as it is.
        """
        gradient, state = parameter.grad, self._optimizer.state.get(parameter, {})
        assert gradient is not None
        is_usual = gradient.layout is torch.strided and gradient.dtype == parameter.dtype
        if is_usual and isinstance(parameter, ShardedTensor):
            for key, value in state.items():
                is_alike = isinstance(value, ShardedTensor) and value.sharding == parameter.sharding
                if not is_alike and isinstance(value, Tensor) and key not in _COUNTERS:
                    state[key] = shard_like(parameter, value)  # It was loaded whole.
            gradient = parameter.shard_of(gradient)
        elif not (is_usual and type(parameter) in (nn.Parameter, Tensor) and type(gradient) is Tensor):
            self.state[parameter] = state
            return parameter
        local = local_part(parameter).detach()
        local = local.contiguous() if _is_strided_shard(parameter) else local
        # Replicas must all choose the same kernel, whichever strides their gradients came with.
        is_laid_alike = gradient.stride() == local.stride()
        local.grad = gradient if is_laid_alike else torch.empty_like(local).copy_(gradient)
        self.state[local] = {key: local_part(value) for key, value in state.items()}
        return local

    def _keep_state(self, parameter: Tensor, state: OptimizerState, *, is_local: bool) -> None:
        """Stores the state that the step has created. All other state was changed in place."""
        for key, value in state.items():
            kept = self._optimizer.state[parameter]
            if key in _COUNTERS or not (is_local and isinstance(parameter, ShardedTensor)):
                kept[key] = value
            elif kept.get(key) is None:
                kept[key] = None if value is None else parameter.alike(value)


def _is_strided_shard(parameter: Tensor) -> bool:
    """Whether it is split along a later dimension of a retained copy. A fused kernel cannot step that."""
    return isinstance(parameter, ShardedTensor) and not local_part(parameter).is_contiguous()


def _leaves_the_choice(group: OptimizerGroup) -> bool:
    """Options that are tensors have rules of their own under each implementation."""
    is_chosen = group["foreach"] is not None or group["fused"] is not None or group["capturable"]
    return not is_chosen and not any(isinstance(each, Tensor) for each in (group["lr"], *group["betas"]))


def _can_fuse(local: Tensor, state: OptimizerState) -> bool:
    """The kernel walks all its tensors in the order of memory. In half precision it rounds differently."""
    return (
        local.dtype in (torch.float32, torch.float64)
        and (local.is_cpu or local.is_cuda)
        and any(local.is_contiguous(memory_format=each) for each in _FORMATS)
        and all(
            (value.stride(), value.shape, value.dtype) == (local.stride(), local.shape, local.dtype)
            for key, value in state.items()
            if key != "step" and isinstance(value, Tensor)
        )
    )
