"""The sharded state under a graph strategy, where each parameter has a layout of its own."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.comm.communicator import Communicator
from shardwise.init import WeightSource
from shardwise.layout import Mesh, Replicate, chunk
from shardwise.plan import ParamLayout, Plan, stage_mesh
from shardwise.state import buckets, sharded_state
from shardwise.state.buckets import Finish, Split
from shardwise.state.mesh import Axes
from shardwise.state.param import ShardedParam, replace_param, repoint_optimizer
from shardwise.state.shard_spec import PlannedSpec
from shardwise.state.sharded_state import ShardedState, UnshardedParams
from shardwise.state.sharded_tensor import ShardedTensor

_log = logging.getLogger(__name__)

PieceRequest = tuple[ShardedParam, torch.dtype]


class PlannedState(ShardedState):
    """Shards and all-gathers the piece of each parameter that a rank computes with.

    `ShardedState` does the same with whole parameters. Until `move` is given a plan, everything is sharded by
    rows, as in ZeRO-3.
    """

    def _shard(self, optimizers: Sequence[Optimizer], weight_source: WeightSource) -> bool:
        comm = self.axes.everyone
        self._communicators: dict[tuple[Mesh, tuple[int, ...], tuple[int, ...]], Communicator | None] = {}
        self._stale: set[ShardedParam] = set()
        self._post_step_waits: dict[ShardedParam, Finish] = {}
        for group in self.groups:
            sharded_state.broadcast_from_rank_0(group, weight_source, comm, optimizers)
            for param in group.params:
                rows = (0,) if param.shape else ()
                layout = ParamLayout(tuple(param.shape), (Replicate(),), (0,), rows, 3 * len(rows))
                param.spec = PlannedSpec(layout, Mesh.of(fsdp=comm.world_size), comm)
                param.wrap_sharded = lambda local, param=param: ShardedTensor.of(local, param.spec)
                mine = (slice(param.spec.rows.start, param.spec.rows.stop),) if rows else None
                replace_param(param, param.wrap_sharded(weight_source.take(param.parameter, mine)))
        for optimizer in optimizers:
            repoint_optimizer(optimizer)
        return False

    def move(self, plan: Plan) -> None:
        """Brings parameters, gradients and optimizer state to a plan's layouts, one tensor at a time."""
        self.plan, comm = plan, self.axes.everyone
        specs = {param: PlannedSpec(plan.parameters[param.name], plan.mesh, comm) for param in self.params}
        for param, spec in specs.items():
            self._connect(param, spec)
        common = self._common_memory(specs)
        for param, spec in specs.items():
            parameter = param.parameter
            assert isinstance(parameter, ShardedTensor)
            local, param.spec, param.unsharded = spec.part_of(parameter.full_tensor()), spec, None
            if param.counts and (param in common or param.zero < 3):
                param.unsharded = common[param] if param in common else local.new_empty(spec.piece)
                parameter.move(param.window(param.unsharded).copy_(local), spec)
            else:
                parameter.move(_compact(local), spec)
            if parameter.grad is not None:
                parameter.grad = param.shard_tensor(parameter.grad)
        self._stale = {s for s in self.params if s.unsharded is not None and s not in common}
        for optimizer in self._optimizers:
            self.relayout_optimizer_state(optimizer)

    def relayout_optimizer_state(self, optimizer: Optimizer) -> None:
        for param in self.params:
            optimizer_state = optimizer.state.get(param.parameter, {})
            for key, value in optimizer_state.items():
                if isinstance(value, Tensor) and value.shape == param.shape and key != "step":
                    optimizer_state[key] = param.shard_tensor(value)

    def post_step_all_gather(self) -> None:
        for group in self.groups:
            stale = [param for param in group.params if param in self._stale]
            finish = _all_gather((s, s.unsharded.data, s.local) for s in stale if s.unsharded is not None)
            self._post_step_waits |= dict.fromkeys(stale, finish)

    def finish_post_step_all_gather(self) -> None:
        while self._post_step_waits:
            self._post_step_waits.popitem()[1]()

    def unshard_pieces(self, requests: Sequence[PieceRequest]) -> Callable[[], list[Tensor]]:
        """Starts to all-gather these pieces, in these dtypes. Returns a function that waits for them."""
        if requests:
            _log.debug("unshard %d parameters, from %s", len(requests), requests[0][0].name)
        pieces: dict[PieceRequest, Tensor] = {}
        splits = []
        for param, dtype in requests:
            if param.counts and param.unsharded is None:
                mine = param.local.to(dtype)
                pieces[param, dtype] = mine.new_empty(param.piece)
                splits.append((param, pieces[param, dtype], mine))
        finish = _all_gather(splits)

        def retained(param: ShardedParam, dtype: torch.dtype) -> Tensor:
            if param in self._post_step_waits:
                self._post_step_waits.pop(param)()
            return (param.local if param.unsharded is None else param.unsharded.data).to(dtype)

        def wait() -> list[Tensor]:
            finish()
            return [pieces.pop(request) if request in pieces else retained(*request) for request in requests]

        return wait

    def private_copies(self) -> UnshardedParams:
        return {param: param.spec.gather(param.local) for param in self.params if param.spec}

    def communicator(
        self, mesh: Mesh, axes: tuple[int, ...], stages: tuple[int, ...] = ()
    ) -> Communicator | None:
        """This rank's peers along some axes of its stage, and across `stages`. Every rank must ask alike."""
        comm, inner = self.axes.everyone, stage_mesh(mesh)
        axes, stages = (
            tuple(axis for axis in axes if inner.shape[axis] > 1),
            stages if len(stages) > 1 else (),
        )
        if (key := (mesh, axes, stages)) not in self._communicators:
            stage, place = divmod(comm.rank, inner.size)
            fixed = [index for axis, index in enumerate(inner.coordinates(place)) if axis not in axes]
            color = str([fixed, stages or stage]) if stage in (stages or [stage]) else None
            self._communicators[key] = comm.split(color) if axes or stages else None
        return self._communicators[key]

    def _connect(self, param: ShardedParam, spec: PlannedSpec) -> None:
        layout, mesh = spec.layout, self.plan.mesh
        shards = self.communicator(mesh, layout.sharded)
        replicas = self.communicator(
            mesh, tuple(a for a in layout.summed if a not in layout.sharded), spec.holders
        )
        if not spec.is_held:
            shards = replicas = None
        param.axes, param.zero = Axes(self.axes.everyone, replicas, shards, None), layout.zero
        param.rows = slice(spec.rows.start, spec.rows.stop)
        parts = range(shards.world_size if shards else 0)
        param.counts = tuple(len(chunk(spec.piece[0], len(parts), part)) for part in parts) or None

    def _common_memory(self, specs: dict[ShardedParam, PlannedSpec]) -> dict[ShardedParam, Tensor]:
        """One copy of each sharded piece, where the ranks that share it have memory in common."""
        found = {}
        for shards, params in _by_shards(
            s for s in self.params if s.counts and self.device.type == "cpu"
        ).items():
            sizes = [torch.Size(specs[param].piece).numel() * param.dtype.itemsize for param in params]
            starts = list(itertools.accumulate(map(sharded_state.aligned_bytes, sizes), initial=0))
            if starts[-1] and (memory := shards.share(starts[-1])) is not None:
                for param, start, size in zip(params, starts, sizes, strict=False):
                    found[param] = (
                        memory[start : start + size].view(param.dtype).view(specs[param].piece).data
                    )
        return found


def _by_shards(params: Iterable[ShardedParam]) -> dict[Communicator, list[ShardedParam]]:
    by_comm = defaultdict(list)
    for param in params:
        if param.axes and param.axes.shards:
            by_comm[param.axes.shards].append(param)
    return by_comm


def _all_gather(gathers: Iterable[tuple[ShardedParam, Tensor, Tensor]]) -> Finish:
    """Starts to fill each unsharded tensor from the ranks' rows."""
    splits = defaultdict(list)
    for param, whole, mine in gathers:
        if param.axes and param.axes.shards and param.counts:
            splits[param.axes.shards].append(Split(whole, mine, param.counts))
    finishes = [buckets.all_gather(shards, own) for shards, own in splits.items()]

    def finish() -> None:
        while finishes:
            finishes.pop(0)()

    return finish


def _compact(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
