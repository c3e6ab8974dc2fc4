"""The Store under a graph strategy, where each parameter lies in a way of its own."""

import itertools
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
from shardwise.state.sharded_state import ShardedState, Wholes
from shardwise.state.sharded_tensor import ShardedTensor

Loan = tuple[ShardedParam, torch.dtype]


class PlannedState(ShardedState):
    """What the data-parallel Store does with a whole parameter, this does with the piece that a rank
    computes with. Until it is given a plan, it holds rows of everything, as ZeRO-3 does."""

    def _settle(self, optimizers: Sequence[Optimizer], origin: WeightSource) -> bool:
        comm = self.axes.everyone
        self._groups: dict[tuple[Mesh, tuple[int, ...], tuple[int, ...]], Communicator | None] = {}
        self._stale: set[ShardedParam] = set()
        self._arriving: dict[ShardedParam, Finish] = {}
        for unit in self.units:
            sharded_state.broadcast_from_rank_0(unit, origin, comm, optimizers)
            for share in unit.shares:
                rows = (0,) if share.shape else ()
                rest = ParamLayout(tuple(share.shape), (Replicate(),), (0,), rows, 3 * len(rows))
                share.holding = PlannedSpec(rest, Mesh.of(fsdp=comm.world_size), comm)
                share.resting = lambda local, share=share: ShardedTensor.of(local, share.holding)
                mine = slice(share.holding.rows.start, share.holding.rows.stop) if rows else None
                replace_param(share, share.resting(origin.take(share.parameter, mine)))
        for optimizer in optimizers:
            repoint_optimizer(optimizer)
        return False

    def move(self, plan: Plan) -> None:
        """Brings parameters, gradients and optimizer state to a plan's layouts, one tensor at a time."""
        self.plan, comm = plan, self.axes.everyone
        holdings = {share: PlannedSpec(plan.parameters[share.name], plan.mesh, comm) for share in self.shares}
        for share, holding in holdings.items():
            self._connect(share, holding)
        common = self._common_memory(holdings)
        for share, holding in holdings.items():
            parameter = share.parameter
            assert isinstance(parameter, ShardedTensor)
            local, share.holding, share.whole = holding.part_of(parameter.full_tensor()), holding, None
            if share.counts and (share in common or share.zero < 3):
                share.whole = common[share] if share in common else local.new_empty(holding.piece)
                parameter.move(share.window(share.whole).copy_(local), holding)
            else:
                parameter.move(_compact(local), holding)
            if parameter.grad is not None:
                parameter.grad = share.laid_alike(parameter.grad)
        self._stale = {s for s in self.shares if s.whole is not None and s not in common}
        for optimizer in self._optimizers:
            self.adopt(optimizer)

    def adopt(self, optimizer: Optimizer) -> None:
        for share in self.shares:
            state = optimizer.state.get(share.parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == share.shape and key != "step":
                    state[key] = share.laid_alike(value)

    def refresh(self) -> None:
        for unit in self.units:
            stale = [share for share in unit.shares if share in self._stale]
            finish = _all_gather((s, s.whole.data, s.local) for s in stale if s.whole is not None)
            self._arriving |= dict.fromkeys(stale, finish)

    def finish_refresh(self) -> None:
        while self._arriving:
            self._arriving.popitem()[1]()

    def lend(self, loans: Sequence[Loan]) -> Callable[[], list[Tensor]]:
        """Starts to make these pieces whole, in these types. The function that is returned waits for them."""
        pieces: dict[Loan, Tensor] = {}
        splits = []
        for share, dtype in loans:
            if share.counts and share.whole is None:
                mine = share.local.to(dtype)
                pieces[share, dtype] = mine.new_empty(share.piece)
                splits.append((share, pieces[share, dtype], mine))
        finish = _all_gather(splits)

        def lent(share: ShardedParam, dtype: torch.dtype) -> Tensor:
            if share in self._arriving:
                self._arriving.pop(share)()
            return (share.local if share.whole is None else share.whole.data).to(dtype)

        def wait() -> list[Tensor]:
            finish()
            return [pieces.pop(loan) if loan in pieces else lent(*loan) for loan in loans]

        return wait

    def private_copies(self) -> Wholes:
        return {share: share.holding.gather(share.local) for share in self.shares if share.holding}

    def group(self, mesh: Mesh, axes: tuple[int, ...], stages: tuple[int, ...] = ()) -> Communicator | None:
        """This rank's peers along some axes of its stage, and across `stages`. Every rank must ask alike."""
        comm, inner = self.axes.everyone, stage_mesh(mesh)
        axes, stages = (
            tuple(axis for axis in axes if inner.shape[axis] > 1),
            stages if len(stages) > 1 else (),
        )
        if (key := (mesh, axes, stages)) not in self._groups:
            stage, place = divmod(comm.rank, inner.size)
            fixed = [index for axis, index in enumerate(inner.coordinates(place)) if axis not in axes]
            color = str([fixed, stages or stage]) if stage in (stages or [stage]) else None
            self._groups[key] = comm.split(color) if axes or stages else None
        return self._groups[key]

    def _connect(self, share: ShardedParam, holding: PlannedSpec) -> None:
        rest, mesh = holding.rest, self.plan.mesh
        shards = self.group(mesh, rest.sharded)
        replicas = self.group(mesh, tuple(a for a in rest.summed if a not in rest.sharded), holding.holders)
        if not holding.is_held:
            shards = replicas = None
        share.axes, share.zero = Axes(self.axes.everyone, replicas, shards, None), rest.zero
        share.rows = slice(holding.rows.start, holding.rows.stop)
        parts = range(shards.world_size if shards else 0)
        share.counts = tuple(len(chunk(holding.piece[0], len(parts), part)) for part in parts) or None

    def _common_memory(self, holdings: dict[ShardedParam, PlannedSpec]) -> dict[ShardedParam, Tensor]:
        """One copy of each sharded piece, where the ranks that share it have memory in common."""
        found = {}
        for shards, shares in _by_shards(
            s for s in self.shares if s.counts and self.device.type == "cpu"
        ).items():
            sizes = [torch.Size(holdings[share].piece).numel() * share.dtype.itemsize for share in shares]
            starts = list(itertools.accumulate(map(sharded_state.aligned_bytes, sizes), initial=0))
            if starts[-1] and (memory := shards.share(starts[-1])) is not None:
                for share, start, size in zip(shares, starts, sizes, strict=False):
                    found[share] = (
                        memory[start : start + size].view(share.dtype).view(holdings[share].piece).data
                    )
        return found


def _by_shards(shares: Iterable[ShardedParam]) -> dict[Communicator, list[ShardedParam]]:
    groups = defaultdict(list)
    for share in shares:
        if share.axes and share.axes.shards:
            groups[share.axes.shards].append(share)
    return groups


def _all_gather(gathers: Iterable[tuple[ShardedParam, Tensor, Tensor]]) -> Finish:
    """Starts to fill each whole tensor from the ranks' rows."""
    splits = defaultdict(list)
    for share, whole, mine in gathers:
        if share.axes and share.axes.shards and share.counts:
            splits[share.axes.shards].append(Split(whole, mine, share.counts))
    finishes = [buckets.all_gather(shards, own) for shards, own in splits.items()]

    def finish() -> None:
        while finishes:
            finishes.pop(0)()

    return finish


def _compact(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
