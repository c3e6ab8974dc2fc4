"""Shards a model's parameters, and all-gathers them again, one group at a time."""

import hashlib
import itertools
import json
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

# SECTION Checks a model, and brings its state to rest: rank 0's values, in the plan's layout.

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
    others = [(share.name, share.parameter) for share in outside]
    first_names = {id(parameter): name for name, parameter in (*model.named_parameters(), *others)}
    facts = {}
    for name, parameter in (*model.named_parameters(remove_duplicate=False), *others):
        tie = "" if first_names[id(parameter)] == name else f" tied to {first_names[id(parameter)]}"
        frozen = "" if parameter.requires_grad else ", frozen"
        state = [item for optimizer in optimizers for item in _tensor_state(optimizer, parameter).items()]
        if any(value.is_meta for _, value in state):
            raise UsageError(
                f"The optimizer has made its state for {name} on the meta device, where it has no values. "
                "Build the optimizer after sw.distribute."
            )
        stepped = f", optimizer state {[key for key, _ in state]}" if state else ""
        facts[f"parameter {name}"] = _form(parameter) + tie + frozen + stepped
    return facts | {f"buffer {name}": _form(buffer) for name, buffer in model.named_buffers()}


def move_model(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], device: torch.device, precision: str | None
) -> None:
    """A parameter on meta arrives with its shape and type, but takes no memory until it is settled."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to(device, torch.float32 if precision and is_half else None)

    for parameter in model.parameters():
        if parameter.is_meta:
            hold_place(parameter, convert)
    model.to(device)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = convert(tensor.data)
    for state in (state for optimizer in optimizers for state in optimizer.state.values()):
        state.update(
            {key: convert(v) for key, v in state.items() if isinstance(v, torch.Tensor) and key != "step"}
        )


def shard_params(
    units: Iterable[ParamGroup],
    origin: WeightSource,
    axes: Axes,
    plan: Plan,
    optimizers: Sequence[torch.optim.Optimizer],
    common: Tensor | None,
) -> None:
    """Works unit by unit, so that the memory of each is given back before the next is touched."""
    offset = 0
    for unit in units:
        broadcast_from_rank_0(unit, origin, axes.everyone, optimizers)
        for share in unit.shares:
            share.zero = plan.shards_optimizer + plan.shards_gradients + plan.shards_parameters
            share.lay_out(axes)
            if share.resting is None:
                share.parameter.data = origin.take(share.parameter)
                continue
            if share.counts is None or (common is None and not plan.shards_parameters):
                share.whole = origin.take(share.parameter).contiguous()
            elif common is not None:
                share.whole = common[offset : offset + share.nbytes].view(share.dtype).view(share.shape).data
                share.mine(share.whole).copy_(origin.take(share.parameter, share.rows))
            offset += aligned_bytes(share.nbytes)
            local = (
                origin.take(share.parameter, share.rows) if share.whole is None else share.window(share.whole)
            )
            replace_param(share, share.resting(local))
    for optimizer in optimizers:
        repoint_optimizer(optimizer)


def broadcast_from_rank_0(
    unit: ParamGroup, origin: WeightSource, comm: Communicator, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    """Gives every rank the first one's parameters and optimizer state, and no gradients."""
    built = [share.local for share in unit.shares if not origin.provides(share.parameter)]
    values = [v for s in unit.shares for o in optimizers for v in _tensor_state(o, s.parameter).values()]
    buckets.broadcast(comm, built + values, root=0)()
    for share in unit.shares:
        share.parameter.grad = None


def bytes_to_share(shares: Iterable[ShardedParam]) -> int:
    return sum(aligned_bytes(share.nbytes) for share in shares)


def aligned_bytes(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _form(tensor: Tensor) -> str:
    return describe(tensor.dtype, tensor.shape) + (" on meta" if tensor.is_meta else "")


def _tensor_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    return {
        key: value for key, value in optimizer.state.get(parameter, {}).items() if isinstance(value, Tensor)
    }


# SECTION The Store: acquire a unit, release it, deposit its gradients.

Wholes = dict[ShardedParam, Tensor]
Fetch = Callable[[], Wholes]
"""Waits for a unit that is on its way."""


@dataclass
class _Loan:
    wholes: Wholes
    versions: list[int]


class ShardedState:
    """The strategies differ in two facts about a parameter: whether it rests as a DTensor, and whether a
    whole copy stands behind that. Ranks with memory in common keep one such copy between them, whatever
    the strategy: each steps its own rows, and gathering is no more than a barrier."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        outside: Sequence[ShardedParam],
        origin: WeightSource,
        plan: Plan,
        axes: Axes,
        device: torch.device,
        compute_dtype: torch.dtype | None,
        sync: Policy | None = None,
        offload: bool = False,
    ) -> None:
        self.model, self.plan, self.axes, self.device = model, plan, axes, device
        self.shares = find_params(model)
        self.units = find_param_groups(model, self.shares)
        self.outside = list(outside)
        """The optimizers' parameters that are not the model's. Every rank keeps them whole."""
        self.gradients = Gradients(self.shares, self.outside, axes)
        self.drift = DriftCheck([*self.shares, *outside], axes)
        self._optimizers = optimizers
        self.home = torch.device("cpu") if offload else device
        """Where the state rests. The model computes on `device`."""
        self.offloads = self.home != device
        self._compute_dtype = compute_dtype if plan.shards_parameters or self.offloads else None

        self.origin_paths = origin.paths
        in_common = self._settle(optimizers, origin)
        if self.offloads:
            prepare_offload(model, self.shares, device)
        buckets.broadcast(axes.everyone, [buffer.data for buffer in model.buffers()], root=0)()

        self.syncing = (
            ReplicaSync(sync, model, self.units, optimizers, axes, self.gradients) if sync else None
        )
        if self.syncing:
            self.units = join_groups(self.units, self.shares, self.syncing.analysis)
        if outside:
            self.units.append(ParamGroup(len(self.units), self.outside, []))
            broadcast_from_rank_0(self.units[-1], origin, axes.everyone, optimizers)
            for share in outside:
                share.lay_out(axes)
        self.unit_of = {share: unit for unit in self.units for share in unit.shares}

        self.gathers = plan.shards_parameters and not in_common
        """Whether acquiring a unit needs the other ranks."""
        self.copies = self.gathers or self.offloads or self._compute_dtype is not None
        """Whether acquiring a unit takes memory."""
        self.goes_stale = plan.shards_optimizer and not plan.shards_parameters and not in_common
        """Whether the retained copies need the other ranks' rows after a step."""
        self._loans: dict[ParamGroup, _Loan] = {}
        self._refreshing: dict[ParamGroup, Finish] = {}

    @property
    def team(self) -> Communicator:
        """The ranks that compute a gradient together: all, unless a sync policy has parted the replicas."""
        return self.syncing.team if self.syncing else self.axes.everyone

    @property
    def is_apart(self) -> bool:
        return self.team is not self.axes.everyone

    @property
    def reduces_each_part(self) -> bool:
        """Whether gradients are reduced after every micro-batch, so as not to stay whole. A residual
        could not be corrected once the micro-batches' weights are known."""
        compresses = self.syncing and self.gradients.crossing and self.syncing.reducer.codec
        return (self.plan.shards_gradients or self.offloads) and not compresses

    def fetch(self, unit: ParamGroup) -> Fetch:
        """Starts to make a unit's parameters whole, in the types to compute with."""
        return self._assemble(unit, self.device, self._lent_dtype, private=False)

    def acquire(self, unit: ParamGroup, fetch: Fetch) -> None:
        wholes = fetch()
        self._loans[unit] = _Loan(wholes, [version(whole) for whole in wholes.values()])

    def lent(self, unit: ParamGroup) -> Wholes | None:
        return self._loans[unit].wholes if unit in self._loans else None

    @property
    def acquired(self) -> list[ParamGroup]:
        return list(self._loans)

    def release(self, unit: ParamGroup) -> None:
        """Only drops our references. Whoever still holds one of the tensors keeps a valid tensor."""
        loan = self._loans.pop(unit)
        for (share, whole), before in zip(loan.wholes.items(), loan.versions, strict=True):
            if version(whole) != before:
                raise UsageError(
                    f"{share.name} was changed in place while the model ran, which a sharded parameter "
                    "cannot keep. Change it between steps, make it a buffer, or use strategy='ddp'."
                )

    def refresh(self) -> None:
        """Starts to bring the other ranks' rows of every retained copy up to date."""
        assert self.axes.shards is not None
        for unit in self.units:
            splits = [
                Split(s.whole.data, s.local, s.counts)
                for s in unit.shares
                if s.counts and s.whole is not None
            ]
            self._refreshing[unit] = buckets.all_gather(self.axes.shards, splits)

    def finish_refresh(self) -> None:
        while self._refreshing:
            self._refreshing.popitem()[1]()

    def private_copies(self) -> Wholes:
        """Every sharded or offloaded parameter as a whole tensor that this rank may keep and change."""
        wholes: Wholes = {}
        for unit in self.units:
            wholes |= self._assemble(unit, self.home, lambda share: share.dtype, private=True)()
        return wholes

    def disown(self, share: ShardedParam) -> None:
        """Gives up a parameter outside the model, whose own model is now to be distributed."""
        self.outside.remove(share)
        self.drift.shares.remove(share)

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Lays an optimizer's state as the parameters lie, where they may have moved."""

    def synchronise(self) -> None:
        """Makes the replicas equal, where a sync policy lets them drift. Every rank must call it."""
        if self.syncing:
            self.syncing.synchronise()

    def policy_state(self) -> PolicyState:
        """What the sync policy must keep across a restart. Call `synchronise` first."""
        return sync_checkpoint.collect_policy_state(self.syncing) if self.syncing else PolicyState()

    def load_policy_state(
        self,
        state: PolicyState,
        inherited: Sequence[dict[str, Tensor]],
        *,
        optimizers: Sequence[torch.optim.Optimizer],
    ) -> None:
        """Takes up a saved state, once the parameters and `optimizers` are loaded. Every rank must call it.

        `state.own` is empty. `inherited` has that of each saved rank r with r % world_size == rank.
        """
        if self.syncing:
            sync_checkpoint.restore_policy_state(self.syncing, optimizers, state, inherited)
        else:
            shares = {share.name: share for share in self.shares}
            sync_checkpoint.restore_without_policy(self.axes.everyone, shares, optimizers, state, inherited)

    def level_buffers(self, root: int) -> None:
        """Gives the team its root's persistent buffers, such as BatchNorm's statistics."""
        if self.team.world_size > 1:
            buckets.broadcast(self.team, [b.data for b in persistent_buffers(self.model).values()], root)()

    def rejoin(self) -> None:
        """Leaves an offloaded model in one place, as the run ends."""
        if self.offloads:
            move_buffers(self.model, self.home)

    def _settle(self, optimizers: Sequence[torch.optim.Optimizer], origin: WeightSource) -> bool:
        """Brings the state to rest. Returns whether the ranks keep one copy of it between them."""
        common, shards = None, self.axes.shards
        if shards and self.home.type == "cpu":
            common = shards.share(bytes_to_share(self.shares))
        shard_params(self.units, origin, self.axes, self.plan, optimizers, common)
        return common is not None

    def _assemble(
        self,
        unit: ParamGroup,
        device: torch.device,
        dtype_of: Callable[[ShardedParam], torch.dtype],
        private: bool,
    ) -> Fetch:
        if refreshed := self._refreshing.pop(unit, None):
            refreshed()
        wholes: Wholes = {}
        splits = []
        for share in unit.shares:
            whole = share.local if self.offloads and share.resting is None else share.whole
            if whole is not None and not (private and self.goes_stale and share.counts):
                wholes[share] = to_device(whole, device, dtype_of(share), copy=private)
            elif share.counts:
                mine = to_device(share.local, device, dtype_of(share))
                wholes[share] = mine.new_empty(share.shape)
                splits.append(Split(wholes[share], mine, share.counts))
        finish = None
        if splits:
            assert self.axes.shards is not None
            finish = buckets.all_gather(self.axes.shards, splits)

        def fetch() -> Wholes:
            if finish:
                finish()
            return wholes

        return fetch

    def _lent_dtype(self, share: ShardedParam) -> torch.dtype:
        """A weight that autocast would lower is lowered before it travels. That halves the traffic, and
        leaves autograd no second copy to keep. Embeddings and norms stay exact, as under autocast."""
        lowered = self._compute_dtype and share.dtype == torch.float32 and len(share.shape) > 1
        if lowered and all(
            name.endswith("weight") and not isinstance(home, _EXACT) for home, name in share.homes
        ):
            assert self._compute_dtype is not None
            return self._compute_dtype
        return share.dtype


_EXACT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
