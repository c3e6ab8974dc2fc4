"""Shards a model's parameters, and all-gathers them again, one group at a time.

[Note: sharded and unsharded] The strategies differ in two facts about a parameter: whether it is a sharded
DTensor (`wrap_sharded`), and whether an unsharded copy is retained behind that shard (`unsharded`).

- DDP: the parameter is a plain tensor, and there is nothing to all-gather.
- ZeRO-1 and 2: the shard is a view of a retained copy. An optimizer steps only the shard, so
  `post_step_all_gather` must bring the rest of the copy up to date.
- ZeRO-3: no copy is retained. `all_gather` starts to make one, `unshard` waits for it, and `reshard` drops
  it.

Ranks with shared memory retain one copy between them, whatever the ZeRO stage. Each steps its own rows, and
an all-gather is no more than a barrier.

[Note: resharding frees nothing by force] Unlike FSDP2, `reshard` does not resize any storage. It only drops
references, so whoever still holds an unsharded tensor keeps a valid one. Nothing is copied back to the shard
either, so `reshard` raises if the tensor was changed in place.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise._torch.autograd import persistent_buffers, version
from shardwise._torch.subclass import hold_place
from shardwise._utils.wording import contrast
from shardwise.comm.calls import describe
from shardwise.comm.communicator import Communicator
from shardwise.errors import UsageError
from shardwise.init import WeightSource
from shardwise.plan import Plan
from shardwise.state import buckets, sync_checkpoint, wrappers
from shardwise.state.buckets import Finish, Split
from shardwise.state.drift import DriftCheck
from shardwise.state.grads import Gradients
from shardwise.state.mesh import Axes
from shardwise.state.offload import move_buffers, prepare_offload, to_device
from shardwise.state.param import ShardedParam, find_params, replace_param, repoint_optimizer
from shardwise.state.param_group import ParamGroup, find_param_groups
from shardwise.state.replica_sync import ReplicaSync, join_groups
from shardwise.state.sharded_tensor import ShardedTensor
from shardwise.state.sync_checkpoint import PolicyState
from shardwise.sync import Policy

_log = logging.getLogger(__name__)

# --- Checking and sharding a model ---

_ALIGNMENT = 64


def check_model(model: nn.Module) -> None:
    wrappers.check_unwrapped(model.modules())
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if isinstance(tensor, DTensor | ShardedTensor):
            raise UsageError(f"{name} is already sharded. Distribute a model once, or build it again.")
        if nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"{name} has no shape yet. Run one batch through the model before distributing it."
            )
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
            raise UsageError(
                f"{name or 'The model'} is TorchScript, in which no hook runs. "
                "Use the module that it was made from, with torch.compile for speed."
            )
    for name, buffer in model.named_buffers():
        if buffer.layout is not torch.strided:
            raise UsageError(
                f"The buffer {name} is sparse, so it can be neither sent nor saved. Make it a plain "
                "attribute that is the same on every rank, or make it dense."
            )
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.layout is not torch.strided:
            raise UsageError(
                f"{name} is a {type(parameter).__name__} with layout {parameter.layout}, which cannot be "
                "sharded. Use a dense nn.Parameter."
            )


def check_alike(comm: Communicator, facts: dict[str, str], remedy: str, label: str = "distribute()") -> None:
    """Raises on every rank, naming the first of `facts` on which the ranks differ."""
    digest = hashlib.blake2b(json.dumps(facts).encode(), digest_size=16).hexdigest()
    if len(set(comm.exchange(digest, label))) == 1:
        return
    everyones = comm.exchange(facts, label)
    for name in itertools.chain(*everyones):
        values = [theirs.get(name, "nothing") for theirs in everyones]
        if len(set(values)) > 1:
            deeds = ((rank, f"with {value}") for rank, value in enumerate(values))
            raise UsageError(f"The ranks differ in {name}: {contrast(deeds)}. {remedy}")
    raise UsageError(f"The ranks have the same parameters, but in different orders. {remedy}")


def describe_model(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], outside: Sequence[ShardedParam]
) -> dict[str, str]:
    """What the ranks must agree on. Raises for optimizer state that has no values to agree on."""
    others = [(param.name, param.parameter) for param in outside]
    first_names = {id(parameter): name for name, parameter in (*model.named_parameters(), *others)}
    facts = {}
    for name, parameter in (*model.named_parameters(remove_duplicate=False), *others):
        tie = "" if first_names[id(parameter)] == name else f" tied to {first_names[id(parameter)]}"
        frozen = "" if parameter.requires_grad else ", frozen"
        optimizer_state = [
            item for optimizer in optimizers for item in _tensor_state(optimizer, parameter).items()
        ]
        if any(value.is_meta for _, value in optimizer_state):
            raise UsageError(
                f"The optimizer has made its state for {name} on the meta device, where it has no values. "
                "Build the optimizer after sw.distribute."
            )
        stepped = f", optimizer state {[key for key, _ in optimizer_state]}" if optimizer_state else ""
        facts[f"parameter {name}"] = _form(parameter) + tie + frozen + stepped
    return facts | {f"buffer {name}": _form(buffer) for name, buffer in model.named_buffers()}


def move_model(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], device: torch.device, precision: str | None
) -> None:
    """A parameter on meta arrives with its shape and type, but takes no memory until it is sharded."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to(device, torch.float32 if precision and is_half else None)

    for parameter in model.parameters():
        if parameter.is_meta:
            hold_place(parameter, convert)
    model.to(device)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = convert(tensor.data)
    for optimizer_state in (
        optimizer_state for optimizer in optimizers for optimizer_state in optimizer.state.values()
    ):
        optimizer_state.update(
            {
                key: convert(v)
                for key, v in optimizer_state.items()
                if isinstance(v, torch.Tensor) and key != "step"
            }
        )


def shard_params(
    groups: Iterable[ParamGroup],
    weight_source: WeightSource,
    axes: Axes,
    plan: Plan,
    optimizers: Sequence[torch.optim.Optimizer],
    common: Tensor | None,
) -> None:
    """Gives the parameters rank 0's values, in the plan's layout.

    Works group by group, so that the memory of each is freed before the next is touched.
    """
    offset = 0
    for group in groups:
        broadcast_from_rank_0(group, weight_source, axes.everyone, optimizers)
        for param in group.params:
            param.zero = plan.shards_optimizer + plan.shards_gradients + plan.shards_parameters
            param.init_sharding(axes)
            if param.wrap_sharded is None:
                param.parameter.data = weight_source.take(param.parameter)
                continue
            if param.counts is None or (common is None and not plan.shards_parameters):
                param.unsharded = weight_source.take(param.parameter).contiguous()
            elif common is not None:
                param.unsharded = (
                    common[offset : offset + param.nbytes].view(param.dtype).view(param.shape).data
                )
                param.mine(param.unsharded).copy_(weight_source.take(param.parameter, (param.rows,)))
            offset += aligned_bytes(param.nbytes)
            local = (
                weight_source.take(param.parameter, (param.rows,))
                if param.unsharded is None
                else param.window(param.unsharded)
            )
            replace_param(param, param.wrap_sharded(local))
    for optimizer in optimizers:
        repoint_optimizer(optimizer)


def broadcast_from_rank_0(
    group: ParamGroup,
    weight_source: WeightSource,
    comm: Communicator,
    optimizers: Sequence[torch.optim.Optimizer],
) -> None:
    """Gives every rank the first one's parameters and optimizer state, and no gradients."""
    built = [param.local for param in group.params if not weight_source.provides(param.parameter)]
    values = [v for s in group.params for o in optimizers for v in _tensor_state(o, s.parameter).values()]
    buckets.broadcast(comm, built + values, root=0)()
    for param in group.params:
        param.parameter.grad = None


def shared_memory_bytes(params: Iterable[ShardedParam]) -> int:
    return sum(aligned_bytes(param.nbytes) for param in params)


def aligned_bytes(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _form(tensor: Tensor) -> str:
    return describe(tensor.dtype, tensor.shape) + (" on meta" if tensor.is_meta else "")


def _tensor_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    return {
        key: value for key, value in optimizer.state.get(parameter, {}).items() if isinstance(value, Tensor)
    }


# --- Unsharding and resharding ---

UnshardedParams = dict[ShardedParam, Tensor]
AllGatherWait = Callable[[], UnshardedParams]
"""Waits for a group's all-gather, and returns its unsharded parameters."""


@dataclass
class _UnshardedGroup:
    unsharded_params: UnshardedParams
    versions: list[int]


class ShardedState:
    """One rank's parameters and gradients, in the plan's layout. See [Note: sharded and unsharded]."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        outside: Sequence[ShardedParam],
        weight_source: WeightSource,
        plan: Plan,
        axes: Axes,
        device: torch.device,
        compute_dtype: torch.dtype | None,
        sync: Policy | None = None,
        offload: bool = False,
    ) -> None:
        self.model, self.plan, self.axes, self.device = model, plan, axes, device
        self.params = find_params(model)
        self.groups = find_param_groups(model, self.params)
        self.outside = list(outside)
        """The optimizers' parameters that are not the model's. Every rank keeps them whole."""
        self.gradients = Gradients(self.params, self.outside, axes)
        self.drift = DriftCheck([*self.params, *outside], axes)
        self._optimizers = optimizers
        self.storage_device = torch.device("cpu") if offload else device
        """Where the shards are stored. The model computes on `device`."""
        self.offloads = self.storage_device != device
        self._compute_dtype = compute_dtype if plan.shards_parameters or self.offloads else None

        self.weight_paths = weight_source.paths
        in_common = self._shard(optimizers, weight_source)
        if self.offloads:
            prepare_offload(model, self.params, device)
        buckets.broadcast(axes.everyone, [buffer.data for buffer in model.buffers()], root=0)()

        self.replica_sync = (
            ReplicaSync(sync, model, self.groups, optimizers, axes, self.gradients) if sync else None
        )
        if self.replica_sync:
            self.groups = join_groups(self.groups, self.params, self.replica_sync.analysis)
        if outside:
            self.groups.append(ParamGroup(len(self.groups), self.outside, []))
            broadcast_from_rank_0(self.groups[-1], weight_source, axes.everyone, optimizers)
            for param in outside:
                param.init_sharding(axes)
        self.group_of = {param: group for group in self.groups for param in group.params}

        self.needs_all_gather = plan.shards_parameters and not in_common
        """Whether unsharding a group needs the other ranks."""
        self.unshard_copies = self.needs_all_gather or self.offloads or self._compute_dtype is not None
        """Whether unsharding a group allocates memory."""
        self.goes_stale = plan.shards_optimizer and not plan.shards_parameters and not in_common
        """Whether the retained copies need the other ranks' rows after a step."""
        self._unsharded: dict[ParamGroup, _UnshardedGroup] = {}
        self._post_step_gathers: dict[ParamGroup, Finish] = {}

    @property
    def dp_group(self) -> Communicator:
        """The ranks that compute a gradient together: all, or this rank's replica in a local-SGD phase."""
        return self.replica_sync.dp_group if self.replica_sync else self.axes.everyone

    @property
    def in_local_sgd_phase(self) -> bool:
        return self.dp_group is not self.axes.everyone

    @property
    def reduces_each_micro_batch(self) -> bool:
        """Whether gradients are reduced after every micro-batch, so that they do not stay unsharded.

        Compressed ones are not: a residual could not be corrected once the micro-batches' weights are known.
        """
        compresses = self.replica_sync and self.gradients.comm_hook and self.replica_sync.reducer.codec
        return (self.plan.shards_gradients or self.offloads) and not compresses

    def all_gather(self, group: ParamGroup) -> AllGatherWait:
        """Starts to all-gather a group's parameters, in the dtypes to compute with."""
        _log.debug("unshard group %d, from %s", group.index, group.params[0].name)
        return self._start_all_gather(group, self.device, self._unshard_dtype, private=False)

    def unshard(self, group: ParamGroup, wait: AllGatherWait) -> None:
        unsharded_params = wait()
        self._unsharded[group] = _UnshardedGroup(
            unsharded_params, [version(unsharded) for unsharded in unsharded_params.values()]
        )

    def get_unsharded(self, group: ParamGroup) -> UnshardedParams | None:
        return self._unsharded[group].unsharded_params if group in self._unsharded else None

    @property
    def unsharded_groups(self) -> list[ParamGroup]:
        return list(self._unsharded)

    def reshard(self, group: ParamGroup) -> None:
        """Drops a group's unsharded parameters. See [Note: resharding frees nothing by force]."""
        _log.debug("reshard group %d", group.index)
        record = self._unsharded.pop(group)
        for (param, unsharded), before in zip(record.unsharded_params.items(), record.versions, strict=True):
            if version(unsharded) != before:
                raise UsageError(
                    f"{param.name} was changed in place while the model ran, which a sharded parameter "
                    "cannot keep. Change it between steps, make it a buffer, or use strategy='ddp'."
                )

    def post_step_all_gather(self) -> None:
        """Starts to bring the other ranks' rows of every retained copy up to date."""
        assert self.axes.shards is not None
        for group in self.groups:
            splits = [
                Split(s.unsharded.data, s.local, s.counts)
                for s in group.params
                if s.counts and s.unsharded is not None
            ]
            self._post_step_gathers[group] = buckets.all_gather(self.axes.shards, splits)

    def finish_post_step_all_gather(self) -> None:
        while self._post_step_gathers:
            self._post_step_gathers.popitem()[1]()

    def private_copies(self) -> UnshardedParams:
        """Every sharded or offloaded parameter as a whole tensor that this rank may keep and change."""
        unsharded_params: UnshardedParams = {}
        for group in self.groups:
            unsharded_params |= self._start_all_gather(
                group, self.storage_device, lambda param: param.dtype, private=True
            )()
        return unsharded_params

    def drop_outside_param(self, param: ShardedParam) -> None:
        """Gives up a parameter outside the model, whose own model is now to be distributed."""
        self.outside.remove(param)
        self.drift.params.remove(param)

    def relayout_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Gives an optimizer's state the layouts of the parameters, if a plan has changed those."""

    def synchronise(self) -> None:
        """Makes the replicas equal, where a sync policy lets them drift. Every rank must call it."""
        if self.replica_sync:
            self.replica_sync.synchronise()

    def policy_state(self) -> PolicyState:
        """What the sync policy must keep across a restart. Call `synchronise` first."""
        return sync_checkpoint.collect_policy_state(self.replica_sync) if self.replica_sync else PolicyState()

    def load_policy_state(
        self,
        policy_state: PolicyState,
        inherited: Sequence[dict[str, Tensor]],
        *,
        optimizers: Sequence[torch.optim.Optimizer],
    ) -> None:
        """Restores a saved state, once the parameters and `optimizers` are loaded. Every rank must call it.

        `policy_state.own` is empty. `inherited` has that of each saved rank r with r % world_size == rank.
        """
        if self.replica_sync:
            sync_checkpoint.restore_policy_state(self.replica_sync, optimizers, policy_state, inherited)
        else:
            params = {param.name: param for param in self.params}
            sync_checkpoint.restore_without_policy(
                self.axes.everyone, params, optimizers, policy_state, inherited
            )

    def broadcast_buffers(self, root: int) -> None:
        """Gives `dp_group` its root's persistent buffers, such as BatchNorm's statistics."""
        if self.dp_group.world_size > 1:
            buckets.broadcast(
                self.dp_group, [b.data for b in persistent_buffers(self.model).values()], root
            )()

    def move_buffers_to_host(self) -> None:
        """Leaves all of an offloaded model in host memory, as the run ends."""
        if self.offloads:
            move_buffers(self.model, self.storage_device)

    def _shard(self, optimizers: Sequence[torch.optim.Optimizer], weight_source: WeightSource) -> bool:
        """Shards the parameters. Returns whether the ranks keep one copy of them in shared memory."""
        common, shards = None, self.axes.shards
        if shards and self.storage_device.type == "cpu":
            common = shards.share(shared_memory_bytes(self.params))
        shard_params(self.groups, weight_source, self.axes, self.plan, optimizers, common)
        return common is not None

    def _start_all_gather(
        self,
        group: ParamGroup,
        device: torch.device,
        dtype_of: Callable[[ShardedParam], torch.dtype],
        private: bool,
    ) -> AllGatherWait:
        if finish_post_step := self._post_step_gathers.pop(group, None):
            finish_post_step()
        unsharded_params: UnshardedParams = {}
        splits = []
        for param in group.params:
            unsharded = param.local if self.offloads and param.wrap_sharded is None else param.unsharded
            if unsharded is not None and not (private and self.goes_stale and param.counts):
                unsharded_params[param] = to_device(unsharded, device, dtype_of(param), copy=private)
            elif param.counts:
                mine = to_device(param.local, device, dtype_of(param))
                unsharded_params[param] = mine.new_empty(param.shape)
                splits.append(Split(unsharded_params[param], mine, param.counts))
        finish = None
        if splits:
            assert self.axes.shards is not None
            finish = buckets.all_gather(self.axes.shards, splits)

        def wait_for_group() -> UnshardedParams:
            if finish:
                finish()
            return unsharded_params

        return wait_for_group

    def _unshard_dtype(self, param: ShardedParam) -> torch.dtype:
        """A weight that autocast would cast down is cast before its all-gather.

        That halves the traffic, and leaves autograd no second copy to keep. Embeddings and norms stay exact,
        as under autocast.
        """
        lowered = self._compute_dtype and param.dtype == torch.float32 and len(param.shape) > 1
        if lowered and all(
            name.endswith("weight") and not isinstance(owner, _EXACT) for owner, name in param.owners
        ):
            assert self._compute_dtype is not None
            return self._compute_dtype
        return param.dtype


_EXACT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
