"""Shards a model's parameters, and all-gathers them again. Both engines use it, for every strategy.

[Note: sharded and unsharded] The strategies differ in two facts about a parameter: whether it has a
`sharding`, and whether an `unsharded` copy is retained behind its shard.

- DDP: the parameter is a plain tensor, and there is nothing to all-gather.
- ZeRO-1 and 2: the shard is a view of a retained copy. An optimizer steps only the shard, so the rest of the
  copy is stale until `begin_pass` has all-gathered it.
- ZeRO-3: no copy is retained, and `all_gather` makes one for each use.

Ranks with shared memory retain one copy between them, whatever the ZeRO stage. Each steps its own shard, and
an all-gather is no more than a barrier.

Under a graph strategy all this holds for the piece that a rank computes with, and each parameter has a stage
of its own. Until `apply_plan`, they are sharded as under ZeRO-3.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._torch.autograd import persistent_buffers
from shardwise._torch.subclass import own_buffers
from shardwise.comm.communicator import Communicator
from shardwise.errors import UsageError
from shardwise.init import WeightSource
from shardwise.init.move import ModelMove
from shardwise.layout import Mesh, Replicate
from shardwise.plan import ParamLayout, Plan
from shardwise.state import buckets
from shardwise.state.buckets import Finish, Split
from shardwise.state.drift import DriftCheck
from shardwise.state.dtensor import DTensorSharding
from shardwise.state.grads import Gradients
from shardwise.state.offload import move_buffers, prepare_offload, to_device
from shardwise.state.optim import tensor_state
from shardwise.state.param import (
    ParamGroup,
    ShardedParam,
    find_param_groups,
    find_params,
    replace_param,
    repoint_optimizer,
)
from shardwise.state.quantised import QuantisedWeights
from shardwise.state.replica_sync import ReplicaSync, join_groups
from shardwise.state.sharded_tensor import ShardedTensor
from shardwise.state.sharding import Axes, PlanCommunicators, Sharding
from shardwise.sync import Policy

_log = logging.getLogger(__name__)

_ALIGNMENT = 64

Requests = tuple[tuple[ShardedParam, torch.dtype], ...]
"""Parameters to all-gather together, each with the dtype to compute in."""
AllGatherWait = Callable[[], list[Tensor]]
"""Waits for an all-gather, and returns the piece for each request."""


class ShardedState:
    """One rank's parameters and gradients. See [Note: sharded and unsharded]."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        outside: Sequence[ShardedParam],
        weight_source: WeightSource,
        move: ModelMove,
        zero: int,
        axes: Axes,
        device: torch.device,
        sync: Policy | None = None,
        offload: bool = False,
    ) -> None:
        """Gives the parameters rank 0's values, sharded at stage `zero` of ZeRO."""
        self.model, self.zero, self.axes, self.device = model, zero, axes, device
        self.params = find_params(model)
        self.quantised = QuantisedWeights(model)
        self.quantised.keep_layout()
        self.groups = find_param_groups(model, self.params)
        self.outside = list(outside)
        """The optimizers' parameters that are not the model's. Every rank keeps them whole."""
        self.gradients = Gradients(self.params, self.outside, axes)
        self.drift = DriftCheck([*self.params, *outside], axes, lags=axes.everyone.overlaps and not sync)
        self.storage_device = torch.device("cpu") if offload else device
        """Where the shards are stored. The model computes on `device`."""
        self.offloads = self.storage_device != device
        self.weight_paths = weight_source.paths
        self._optimizers = optimizers
        self._stale: set[ShardedParam] = set()
        """Those whose retained copies need the other ranks' shards after a step."""
        self._post_step_gathers: dict[ShardedParam, Finish] = {}
        self._prefetch: tuple[Requests, AllGatherWait] | None = None

        for param in (*self.params, *outside):
            param.axes = axes
        self._shard(weight_source, move)
        if self.offloads:
            prepare_offload(model, self.params, device)
        buffers = [*model.buffers(), *self.quantised.biases().values()]
        buckets.broadcast(axes.everyone, [buffer.data for buffer in buffers], root=0)

        self.replica_sync = (
            ReplicaSync(sync, model, self.groups, optimizers, axes, self.gradients) if sync else None
        )
        if self.replica_sync:
            self.groups = join_groups(self.groups, self.params, self.replica_sync.analysis)
        if outside:
            self.groups.append(ParamGroup(len(self.groups), self.outside, []))
            self._broadcast_from_rank_0(self.groups[-1], weight_source)
        self.group_of = {param: group for group in self.groups for param in group.params}

    # --- Sharding ---

    def _shard(self, weight_source: WeightSource, move: ModelMove) -> None:
        """Works group by group, so that the memory of each is freed before the next is touched."""
        for param in self.params if self.zero else ():
            param.sharding = self._zero_sharding(param)
        shared = self._allocate_shared()
        for group in self.groups:
            for param in group.params:
                move.bring(param.parameter, with_values=not weight_source.provides(param.parameter))
            self._broadcast_from_rank_0(group, weight_source)
            for param in group.params:
                if param.sharding is None:
                    param.parameter.data = weight_source.take(param.parameter)
                elif param in shared or not _is_retained(param):
                    local = weight_source.take(param.parameter, param.sharding.index)
                    param.unsharded = shared.get(param)
                    replace_param(
                        param, param.shard_view(shared[param]).copy_(local) if param in shared else local
                    )
                else:
                    param.unsharded = weight_source.take(param.parameter).contiguous()
                    replace_param(param, param.shard_view(param.unsharded))
        for optimizer in self._optimizers:
            repoint_optimizer(optimizer)

    def _zero_sharding(self, param: ShardedParam) -> Sharding:
        # A scalar cannot be split. It is still wrapped, since optimizers cannot mix the two kinds of tensor.
        layout = ParamLayout(tuple(param.shape), (Replicate(),), (0,), (0,) if param.shape else (), self.zero)
        if self.axes.mesh is None:
            return Sharding(layout, Mesh.of(fsdp=self.axes.everyone.world_size), self.axes.everyone)
        return DTensorSharding(layout, self.axes, param.name)

    def _broadcast_from_rank_0(self, group: ParamGroup, weight_source: WeightSource) -> None:
        """Gives every rank the first one's parameters and optimizer state, and no gradients."""
        tensors = [param.local for param in group.params if not weight_source.provides(param.parameter)]
        for param, optimizer in itertools.product(group.params, self._optimizers):
            tensors += tensor_state(optimizer, param.parameter).values()
        buckets.broadcast(self.axes.everyone, tensors, root=0)
        for param in group.params:
            param.parameter.grad = None

    def _allocate_shared(self) -> dict[ShardedParam, Tensor]:
        """One copy of each piece for all the ranks that shard it, where they have memory in common."""
        by_shards = defaultdict(list)
        for param in self.params if self.storage_device.type == "cpu" else ():
            if param.spec and param.axes.shards:
                by_shards[param.axes.shards].append(param)
        shared = {}
        for shards, params in by_shards.items():
            sizes = [param.piece.numel() * param.dtype.itemsize for param in params]
            *starts, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
            if total and (memory := shards.share(total)) is not None:
                for param, start, size in zip(params, starts, sizes, strict=True):
                    shared[param] = memory[start : start + size].view(param.dtype).view(param.piece).data
        self.shares_memory = bool(shared)
        self._stale = {p for p in self.params if p.spec and _is_retained(p) and p not in shared}
        return shared

    def apply_plan(self, plan: Plan) -> None:
        """Moves parameters, gradients and optimizer state to a solved plan's layouts, one at a time."""
        communicators = PlanCommunicators(self.axes.everyone, plan.mesh)
        for param in self.params:
            param.sharding = Sharding(plan.parameters[param.name], plan.mesh, self.axes.everyone)
            param.axes = communicators.axes_of(param.sharding)
        shared = self._allocate_shared()
        for param in self.params:
            parameter = param.parameter
            assert isinstance(parameter, ShardedTensor)
            assert param.sharding
            shard = param.shard_of(parameter.full_tensor())
            if param in shared or _is_retained(param):
                param.unsharded = shared[param] if param in shared else shard.new_empty(param.piece)
                local = param.shard_view(param.unsharded)
            else:
                param.unsharded, local = None, shard.new_empty(shard.shape)
            parameter.move(local.copy_(shard), param.sharding)
            if parameter.grad is not None:
                parameter.grad = param.shard_tensor(parameter.grad)
        for optimizer in self._optimizers:
            self.relayout_optimizer_state(optimizer)

    def relayout_optimizer_state(self, optimizer: Optimizer) -> None:
        """Gives an optimizer's state the layouts of the parameters, which a plan may have changed."""
        for param in self.params if self.zero and self.axes.mesh is None else ():
            for key, value in tensor_state(optimizer, param.parameter).items():
                if value.shape == param.shape and key != "step":
                    optimizer.state[param.parameter][key] = param.shard_tensor(value)

    def follow_moved_params(self, name: str) -> None:
        """One whose module has left the model stays as it was, unless another has taken its name."""
        now = {id(each.parameter): each for each in find_params(self.model)}
        if self.replica_sync:
            raise moved_param_error(
                name, "a sync policy keeps its state by the parameters' names", "drop sync="
            )
        for param in self.params:
            if (moved := now.get(id(param.parameter))) is None and not param.is_installed:
                raise moved_param_error(param.name, "its module no longer has it", "freeze it instead")
        taken = {each.name for each in now.values()}
        for param in self.params:
            if moved := now.get(id(param.parameter)):
                param.name, param.owners = moved.name, moved.owners
                continue
            while param.name in taken:
                param.name = f"removed.{param.name}"
            taken.add(param.name)

    def unshard_buffers(self, modules: Sequence[nn.Module]) -> None:
        """A buffer that is made from a sharded parameter, as pruning's mask is, is sharded itself."""
        for table in filter(None, map(own_buffers, modules)) if self.zero else ():
            for name, buffer in table.items():
                if isinstance(buffer, ShardedTensor):
                    table[name] = buffer.full_tensor().detach().to(self.device)

    def drop_outside_param(self, param: ShardedParam) -> None:
        """Gives up a parameter outside the model, whose own model is now to be distributed."""
        self.outside.remove(param)
        self.drift.params.remove(param)

    def move_buffers_to_host(self) -> None:
        """Leaves all of an offloaded model in host memory, as the run ends."""
        if self.offloads:
            move_buffers(self.model, self.storage_device)

    # --- All-gathering ---

    def begin_pass(self, *, post_step_all_gather: bool) -> None:
        """With `post_step_all_gather`, starts to bring every stale copy up to date, a group at a time."""
        self._prefetch = None  # A pass that raised may have left one.
        for group in self.groups if post_step_all_gather and self._stale else ():
            stale = [param for param in group.params if param in self._stale]
            finish = _all_gather_into(
                [(p, p.unsharded.data, p.local) for p in stale if p.unsharded is not None]
            )
            self._post_step_gathers |= dict.fromkeys(stale, finish)

    def end_pass(self) -> None:
        while self._post_step_gathers:
            self._post_step_gathers.popitem()[1]()

    def finish_all_gathers(self) -> None:
        """So that the shards may be written to. All ranks must call it alike."""
        self.drop_prefetch()
        self.end_pass()

    def all_gather(self, requests: Requests, prefetch: Requests = ()) -> AllGatherWait:
        """As `start_all_gather`, but takes what the last call prefetched. All ranks must call it alike."""
        if self._prefetch and self._prefetch[0] == requests:
            wait, self._prefetch = self._prefetch[1], None
        else:
            self.drop_prefetch()
            wait = self.start_all_gather(requests)
        if prefetch:
            self._prefetch = prefetch, self.start_all_gather(prefetch)
        return wait

    def drop_prefetch(self) -> None:
        if self._prefetch:
            self._prefetch[1]()
            self._prefetch = None

    def start_all_gather(self, requests: Requests) -> AllGatherWait:
        """Starts to bring pieces onto `device`. Only where no copy is retained does that need other ranks."""
        if requests:
            _log.debug("unshard %d parameters, from %s", len(requests), requests[0][0].name)
        gathered: dict[int, Tensor] = {}
        gathers = []
        for place, (param, dtype) in enumerate(requests):
            if param.needs_all_gather:
                shard = to_device(param.local, self.device, dtype)
                gathered[place] = shard.new_empty(param.piece)
                gathers.append((param, gathered[place], shard))
        finish = _all_gather_into(gathers)

        def wait() -> list[Tensor]:
            finish()
            return [
                gathered[at] if at in gathered else self._retained(*each) for at, each in enumerate(requests)
            ]

        return wait

    def _retained(self, param: ShardedParam, dtype: torch.dtype) -> Tensor:
        if finish := self._post_step_gathers.pop(param, None):
            finish()
        return to_device(param.local if param.unsharded is None else param.unsharded, self.device, dtype)

    def private_copies(self) -> dict[ShardedParam, Tensor]:
        """Every sharded or offloaded parameter as a whole tensor that this rank may keep and change."""
        return {
            param: param.gather() if param.sharding else param.local.clone()
            for param in self.params
            if param.sharding or self.offloads
        }

    # --- Replicas ---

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
        return (self.zero >= 2 or self.offloads) and not compresses

    def synchronise(self) -> None:
        """Makes the replicas equal, where a sync policy lets them drift. Every rank must call it."""
        if self.replica_sync:
            self.replica_sync.synchronise()

    def broadcast_buffers(self, root: int) -> None:
        """Gives `dp_group` its root's persistent buffers, such as BatchNorm's statistics."""
        if self.dp_group.world_size > 1:
            buffers = [buffer.data for buffer in persistent_buffers(self.model).values()]
            buckets.broadcast(self.dp_group, buffers, root)


def moved_param_error(name: str, cause: str, remedy: str) -> UsageError:
    return UsageError(
        f"{name} was renamed, moved, tied or removed after sw.distribute, and {cause}. Change the model "
        f"before sw.distribute, or {remedy}."
    )


def _is_retained(param: ShardedParam) -> bool:
    """Whether a rank keeps the whole piece between steps, even without shared memory."""
    return param.spec is None or param.zero < 3


def _all_gather_into(gathers: Sequence[tuple[ShardedParam, Tensor, Tensor]]) -> Finish:
    """Starts to fill each parameter's piece, the first tensor, from the ranks' shards, the second."""
    splits = defaultdict(list)
    for param, piece, shard in gathers:
        if param.axes.shards and param.spec:
            splits[param.axes.shards].append(Split(piece, shard, param.spec))
    finishes = [buckets.all_gather(shards, own) for shards, own in splits.items()]

    def finish() -> None:
        while finishes:
            finishes.pop(0)()

    return finish
