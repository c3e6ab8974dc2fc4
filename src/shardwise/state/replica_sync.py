"""Applies a sync policy to the sharded state: when replicas synchronise, and how gradients are reduced."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._torch.autograd import persistent_buffers
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.communicator import Communicator
from shardwise.comm.world import current_world
from shardwise.errors import UsageError
from shardwise.state import buckets
from shardwise.state.grads import Gradients
from shardwise.state.param import ParamGroup, ShardedParam
from shardwise.state.sharding import Axes
from shardwise.sync import analysis
from shardwise.sync.analysis import Analysis, MeasuredLink, ParamCost, measure_link
from shardwise.sync.compression import Reducer, Route, Stages
from shardwise.sync.local_sgd import DelayedRounds, LocalRounds, Rounds, StepCounter
from shardwise.sync.policies import AsyncSGD, Compress, LocalSGD, Policy


def analyse_groups(
    policy: Policy, link: MeasuredLink | None, groups: Sequence[ParamGroup], axes: Axes, reducer: Reducer
) -> Analysis:
    def cost_of(param: ShardedParam) -> ParamCost:
        shape = param.shape
        if axes.replicas and param.spec:  # The first shard stands for all, so that all agree.
            shape = torch.Size(param.spec.shard_shape(shape, 0))
        costs = reducer.cost(shape, param.dtype), reducer.exact_cost(shape, param.dtype)
        return ParamCost(
            param.name,
            param.shape.numel(),
            param.nbytes,
            *(costs if param.parameter.requires_grad else (0, 0)),
        )

    blocks = [[cost_of(param) for param in group.params] for group in groups]
    return analysis.analyse(policy, link, blocks, gathers=reducer.route.scatters)


def join_groups(
    groups: Sequence[ParamGroup], params: Sequence[ShardedParam], chosen: Analysis
) -> list[ParamGroup]:
    """Merges parameter groups into the sync groups that the policy has chosen for the link."""
    analysis.check_cover(chosen.groups, {param.name: param.shape.numel() for param in params})
    joined = [ParamGroup(index, [], []) for index in range(len(chosen.groups))]
    places = {name: index for index, sync_group in enumerate(chosen.groups) for name in sync_group.names}
    for group in groups:
        merged = joined[places[group.params[0].name]]
        merged.params += group.params
        merged.modules += group.modules
    return joined


_CHEAP_COPY = 1 << 20
_UNSEEN_STEPS = 3


class ReplicaSync:
    """Runs a sync policy over the slow axis: that of the replicas, or without any, that of the shards."""

    def __init__(
        self,
        policy: Policy,
        model: torch.nn.Module,
        groups: Sequence[ParamGroup],
        optimizers: Sequence[Optimizer],
        axes: Axes,
        gradients: Gradients,
    ) -> None:
        self.policy, self.axes = policy, axes
        self.params = {param.name: param for group in groups for param in group.params}
        self.optimizers = weakref.WeakKeyDictionary(dict.fromkeys(optimizers))
        """Those that were given, loaded or seen to step."""
        self._model, self._gradients = model, gradients
        self._names = {id(param.parameter): name for name, param in self.params.items()}

        slow = axes.replicas or axes.shards or axes.everyone
        replica = axes.everyone
        if policy.has_local_sgd_phase and axes.replicas:
            # Neither a replica's own messages nor the script's may queue behind what is in flight.
            slow, replica = _split(slow, 0), _split(axes.everyone, slow.rank)
        self._replica = replica
        device = groups[0].params[0].local.device
        measured = measure_link(slow, axes.everyone, device) if slow.world_size > 1 else None
        route = Route(
            slow,
            scatters=bool(axes.shards and not axes.replicas),
            background=slow.overlaps or (policy.has_local_sgd_phase and isinstance(policy, AsyncSGD)),
        )
        compress = policy if isinstance(policy, Compress) else getattr(policy, "compress", None)
        self.reducer = Reducer(route, compress, max(analysis.worthwhile_bytes(measured), _CHEAP_COPY))
        self.analysis = analyse_groups(policy, measured, groups, axes, self.reducer)
        if compress and compress.ratio != 1:
            analysis.check_saving(self.analysis)
        self.rounds = _rounds(policy, self.reducer, [each.names for each in self.analysis.groups])

        trained = set().union(*map(self.trained_by, optimizers))
        trainable = {name for name, param in self.params.items() if param.parameter.requires_grad}
        self.step_counter = StepCounter(trained or trainable, self._end_step)
        self.dp_group: Communicator = axes.everyone
        """The ranks that compute a gradient together: all, or this rank's replica in a local-SGD phase."""
        self._warmup: int = getattr(policy, "warmup", 0)
        self._work: float | None = None
        self._being_stepped: set[str] | None = None
        self._replicas_equal = True
        self._marks: set[float] = set()
        self.choose_route()
        self._world = current_world(DEFAULT_TIMEOUT)
        if self.rounds:
            self._world.closers.append(self.close)

    def trained_by(self, optimizer: Optimizer) -> set[str]:
        parameters = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
        return {self._names[id(p)] for p in parameters if id(p) in self._names}

    def count_work(self, weight: float) -> None:
        """Notes the rows or targets of a backward pass."""
        self._work = (self._work or 0.0) + weight
        if self.policy.has_local_sgd_phase and not self.step_counter.has_started:
            self._look_for_unseen_steps()

    def before_step(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer] = None
        self._being_stepped = self.trained_by(optimizer)
        self.step_counter.before(self._being_stepped)
        if rounds := self._rounds_in_force():
            rounds.track({name: self.params[name].local for name in self._being_stepped})
            self._replicas_equal = False

    def after_step(self) -> None:
        stepped, self._being_stepped = self._being_stepped, None
        if stepped:
            frozen = {name for name, param in self.params.items() if not param.parameter.requires_grad}
            self.step_counter.after(stepped, frozen)

    def may_exchange(self, wish: bool) -> bool:
        """Whether the ranks can compare their wishes to stop now. All get the same answer."""
        if self.rounds is None or self.dp_group is self.axes.everyone:
            return True
        if self.dp_group.world_size > 1:  # A wish travels only between the ranks that hold the same shard.
            wish = any(self.dp_group.exchange(wish, "should_stop()"))
        answer, self.rounds.may_exchange, self.rounds.wish = self.rounds.may_exchange, False, wish
        return answer or self._replicas_equal

    def synchronise(self) -> None:
        number = self.step_counter.steps - self._warmup
        if self.rounds and not self._replicas_equal:
            with torch.inference_mode(False):  # An evaluation may be what asks, and the state outlives it.
                self.rounds.synchronise(_Weights(self.params), number)
            self._broadcast_buffers()
        elif self.dp_group is not self.axes.everyone:
            label = f"a check that the replicas are equal after {number} local steps"
            if any(self.reducer.route.comm.exchange(self._work is not None, label)):
                self._broadcast_buffers()  # They move in a forward pass, without a step.

    def restart(self, steps: int) -> None:
        """Goes on from a checkpoint's weights, which are equal on all replicas."""
        if self.rounds:
            self.rounds.reset()
        self.step_counter.steps, self._work, self._replicas_equal = steps, None, True
        self.choose_route()

    def close(self, finish: bool) -> None:
        """Leaves the replicas equal, unless the job is failing."""
        with contextlib.suppress(ValueError):
            self._world.closers.remove(self.close)
        try:
            if finish and not self._replicas_equal and self._world.watchdog.failure is None:
                self.synchronise()
        finally:
            self._replicas_equal = True

    def choose_route(self) -> None:
        local_sgd, route = self._rounds_in_force() is not None, self.reducer.route
        self.dp_group = self._replica if local_sgd else self.axes.everyone
        self._gradients.sums_replicas = not local_sgd
        # Between shards, the ordinary reduce-scatter is the better way to be exact.
        uses_hook = (
            not local_sgd
            and self.step_counter.steps >= self._warmup
            and (self.reducer.codec or not route.scatters)
        )
        self._gradients.comm_hook = self._comm_hook if uses_hook else None

    def _comm_hook(self, terms: Mapping[ShardedParam, Tensor]) -> Stages:
        return self.reducer.sum({param.name: term for param, term in terms.items()})

    def _rounds_in_force(self) -> Rounds | None:
        return self.rounds if self.step_counter.steps >= self._warmup else None

    def _end_step(self) -> None:
        work, self._work = 1.0 if self._work is None else self._work, None  # A plain loop gives no weight.
        number = self.step_counter.steps - self._warmup
        if number == 0:
            self.choose_route()
        elif number > 0 and self.rounds and self.rounds.step(_Weights(self.params), number, work):
            self._broadcast_buffers()

    def _broadcast_buffers(self) -> None:
        buffers = [buffer.data for buffer in persistent_buffers(self._model).values()]
        buckets.broadcast(self.reducer.route.comm, buffers, root=0)
        self._replicas_equal = True

    def _look_for_unseen_steps(self) -> None:
        """Raises if the parameters are updated by hand, since the replicas would then never synchronise."""
        trained = [param for param in self.params.values() if param.parameter.requires_grad]
        self._marks.add(hash(tuple(repr(param.local.sum().item()) for param in trained[-2:])))
        if len(self._marks) > _UNSEEN_STEPS:
            raise UsageError(
                f"{self.policy} counts the steps of torch optimizers, but the parameters keep changing "
                "without one. Update them in a torch.optim.Optimizer, or use sw.sync.Compress(...)."
            )


class _Weights(Mapping[str, Tensor]):
    """Looks each one up only when it is needed, which most steps never do."""

    def __init__(self, params: Mapping[str, ShardedParam]) -> None:
        self._params = params

    def __getitem__(self, name: str) -> Tensor:
        return self._params[name].local

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)


def _split(comm: Communicator, color: int) -> Communicator:
    part = comm.split(color)
    assert part is not None
    return part


def _rounds(policy: Policy, reducer: Reducer, groups: Sequence[Sequence[str]]) -> Rounds | None:
    if isinstance(policy, LocalSGD):
        return LocalRounds(reducer, groups, policy)
    if isinstance(policy, AsyncSGD) and policy.max_staleness and reducer.route.ranks > 1:
        return DelayedRounds(reducer, groups, policy.max_staleness)
    return None
