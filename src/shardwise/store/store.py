"""The Store: acquire a unit, release it, deposit its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import persistent_buffers, version
from shardwise.comm.communicator import Communicator
from shardwise.errors import UsageError
from shardwise.plan import Plan
from shardwise.store import buckets, grouping, intake, offloading, policy_state
from shardwise.store.axes import Axes
from shardwise.store.buckets import Finish, Split
from shardwise.store.drift import DriftCheck
from shardwise.store.gradients import Gradients
from shardwise.store.origin import Origin
from shardwise.store.policy_state import PolicyState
from shardwise.store.share import Share, find_shares
from shardwise.store.syncing import Syncing
from shardwise.store.units import Unit, find_units
from shardwise.sync import Policy

Wholes = dict[Share, Tensor]
Fetch = Callable[[], Wholes]
"""Waits for a unit that is on its way."""


@dataclass
class _Loan:
    wholes: Wholes
    versions: list[int]


class Store:
    """The strategies differ in two facts about a parameter: whether it rests as a DTensor, and whether a
    whole copy stands behind that. Ranks with memory in common keep one such copy between them, whatever
    the strategy: each steps its own rows, and gathering is no more than a barrier."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        outside: Sequence[Share],
        origin: Origin,
        plan: Plan,
        axes: Axes,
        device: torch.device,
        compute_dtype: torch.dtype | None,
        sync: Policy | None = None,
        offload: bool = False,
    ) -> None:
        self.model, self.plan, self.axes, self.device = model, plan, axes, device
        self.shares = find_shares(model)
        self.units = find_units(model, self.shares)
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
            offloading.prepare(model, self.shares, device)
        buckets.broadcast(axes.everyone, [buffer.data for buffer in model.buffers()], root=0)()

        self.syncing = Syncing(sync, model, self.units, optimizers, axes, self.gradients) if sync else None
        if self.syncing:
            self.units = grouping.join(self.units, self.shares, self.syncing.analysis)
        if outside:
            self.units.append(Unit(len(self.units), self.outside, []))
            intake.take_from_first(self.units[-1], origin, axes.everyone, optimizers)
            for share in outside:
                share.lay_out(axes)
        self.unit_of = {share: unit for unit in self.units for share in unit.shares}

        self.gathers = plan.shards_parameters and not in_common
        """Whether acquiring a unit needs the other ranks."""
        self.copies = self.gathers or self.offloads or self._compute_dtype is not None
        """Whether acquiring a unit takes memory."""
        self.goes_stale = plan.shards_optimizer and not plan.shards_parameters and not in_common
        """Whether the retained copies need the other ranks' rows after a step."""
        self._loans: dict[Unit, _Loan] = {}
        self._refreshing: dict[Unit, Finish] = {}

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

    def fetch(self, unit: Unit) -> Fetch:
        """Starts to make a unit's parameters whole, in the types to compute with."""
        return self._assemble(unit, self.device, self._lent_dtype, private=False)

    def acquire(self, unit: Unit, fetch: Fetch) -> None:
        wholes = fetch()
        self._loans[unit] = _Loan(wholes, [version(whole) for whole in wholes.values()])

    def lent(self, unit: Unit) -> Wholes | None:
        return self._loans[unit].wholes if unit in self._loans else None

    @property
    def acquired(self) -> list[Unit]:
        return list(self._loans)

    def release(self, unit: Unit) -> None:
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

    def disown(self, share: Share) -> None:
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
        return policy_state.collect(self.syncing) if self.syncing else PolicyState()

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
            policy_state.restore(self.syncing, optimizers, state, inherited)
        else:
            shares = {share.name: share for share in self.shares}
            policy_state.restore_without_policy(self.axes.everyone, shares, optimizers, state, inherited)

    def level_buffers(self, root: int) -> None:
        """Gives the team its root's persistent buffers, such as BatchNorm's statistics."""
        if self.team.world_size > 1:
            buckets.broadcast(self.team, [b.data for b in persistent_buffers(self.model).values()], root)()

    def rejoin(self) -> None:
        """Leaves an offloaded model in one place, as the run ends."""
        if self.offloads:
            offloading.move_buffers(self.model, self.home)

    def _settle(self, optimizers: Sequence[torch.optim.Optimizer], origin: Origin) -> bool:
        """Brings the state to rest. Returns whether the ranks keep one copy of it between them."""
        common, shards = None, self.axes.shards
        if shards and self.home.type == "cpu":
            common = shards.share(intake.bytes_to_share(self.shares))
        intake.settle(self.units, origin, self.axes, self.plan, optimizers, common)
        return common is not None

    def _assemble(
        self, unit: Unit, device: torch.device, dtype_of: Callable[[Share], torch.dtype], private: bool
    ) -> Fetch:
        if refreshed := self._refreshing.pop(unit, None):
            refreshed()
        wholes: Wholes = {}
        splits = []
        for share in unit.shares:
            whole = share.local if self.offloads and share.resting is None else share.whole
            if whole is not None and not (private and self.goes_stale and share.counts):
                wholes[share] = offloading.brought(whole, device, dtype_of(share), copy=private)
            elif share.counts:
                mine = offloading.brought(share.local, device, dtype_of(share))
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

    def _lent_dtype(self, share: Share) -> torch.dtype:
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
