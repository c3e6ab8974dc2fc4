"""A rank's gradients, from autograd's hands to the parameters' `.grad`.

During a backward pass the gradients are kept here, as plain tensors. Between passes they are in `.grad`
and nowhere else, so whatever the user does to them counts. One that has yet to be summed over the ranks
rests there as a partial DTensor, which says just that.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise._torch.autograd import is_sole_user
from shardwise.comm.communicator import Communicator
from shardwise.errors import UsageError
from shardwise.state import buckets
from shardwise.state.buckets import Split
from shardwise.state.dtensor import PartialGrad
from shardwise.state.mesh import Axes
from shardwise.state.offload import Departures
from shardwise.state.param import ShardedParam
from shardwise.state.sharded_tensor import ShardedTensor, is_sharded, local_part


class Gradients:
    def __init__(self, shares: Sequence[ShardedParam], outside: Sequence[ShardedParam], axes: Axes) -> None:
        self.unreduced: dict[ShardedParam, Tensor] = {}
        """This rank's terms of the sum, in the parameters' shapes."""
        self._reduced: dict[ShardedParam, Tensor] = {}
        """This rank's parts of the sum."""
        self._set_aside: tuple[dict[ShardedParam, Tensor], dict[ShardedParam, Tensor]] = ({}, {})
        self._in_flight: deque[Iterator[None]] = deque()
        self._departures = Departures()
        self._shares, self._outside = shares, outside
        self.passes = 0
        """How many backward passes have ended."""
        self.axes = axes
        """A sync policy takes the replicas out while they train apart."""
        self.crossing: Callable[[dict[ShardedParam, Tensor]], Iterator[None]] | None = None
        """A sync policy's own sum, in place, over the replicas or else the shards. It pauses as it goes."""

    def take_over(self) -> None:
        for share in (*self._shares, *self._outside):
            if (gradient := share.parameter.grad) is None:
                continue
            if _is_partial(share, gradient):
                self.unreduced[share] = local_part(gradient).detach().to(share.leaf.device)
            else:
                self._reduced[share] = own_part(share, gradient).detach()
            share.parameter.grad = None

    def hand_back(self, *, deferred: bool) -> None:
        self.restore(1.0)
        self.passes += 1
        for share in (*self._shares, *self._outside):
            unreduced, reduced = self.unreduced.pop(share, None), self._reduced.pop(share, None)
            if deferred and share.partial and (unreduced is not None or reduced is not None):
                unreduced = (share.zeros() if unreduced is None else unreduced).to(share.parameter.device)
                if reduced is not None and self._counts_once(share):
                    share.mine(unreduced).add_(reduced)
                share.parameter.grad = PartialGrad.mark(share.partial(unreduced))
            elif reduced is not None:
                share.parameter.grad = share.resting(reduced) if share.resting else reduced

    def deposit(self, share: ShardedParam, gradient: Tensor, factor: float) -> None:
        """Adds `factor` times `gradient`, which becomes ours, to this rank's term."""
        gradient = gradient.detach().to_dense().to(share.leaf.device)
        if factor == 0:
            gradient.zero_()  # It may be NaN, as the gradient of a mean of nothing.
        elif factor != 1:
            gradient.mul_(factor)
        _accumulate(self.unreduced, share, gradient)

    def add(self, share: ShardedParam, gradient: Tensor) -> None:
        """As `deposit`, for a tensor that others may still be using."""
        if share in self.unreduced:
            self.unreduced[share].add_(gradient)
            return
        is_alone = is_sole_user(gradient) and gradient.untyped_storage().nbytes() == gradient.nbytes
        ours = is_alone and gradient.is_contiguous()
        self.unreduced[share] = gradient if ours else gradient.clone(memory_format=torch.contiguous_format)

    def reduce(self, shares: Sequence[ShardedParam], *, contribute: bool) -> None:
        """Starts to sum these gradients over the ranks, all of which must call it alike."""
        groups: dict[Axes, dict[ShardedParam, Tensor]] = defaultdict(dict)
        for share in shares:
            has_term = contribute and share in self.unreduced
            groups[share.axes or self.axes][share] = self.unreduced.pop(share) if has_term else share.zeros()
        reductions = list(itertools.starmap(self._reduction, groups.items()))
        for reduction in reductions:
            next(reduction)
        if not self.axes.everyone.overlaps:
            deque(itertools.chain(*reductions), maxlen=0)
            return
        # Whole gradients that are to be freed wait for no more than one unit.
        if self.crossing or any(share.zero >= 2 or share.stand_in is not None for share in shares):
            self._advance()
        self._in_flight.extend(reductions)

    def drain(self) -> None:
        while self._in_flight:
            self._advance()
        self._land()

    def set_aside(self) -> None:
        """Keeps the gradients so far apart from those to come, whose scale is not yet known."""
        self._set_aside, self.unreduced, self._reduced = (self.unreduced, self._reduced), {}, {}

    def restore(self, factor: float) -> None:
        """Scales the gradients that came since `set_aside`, and adds the earlier ones back."""
        self.drain()
        for later, earlier in zip((self.unreduced, self._reduced), self._set_aside, strict=True):
            if factor != 1:
                for gradient in later.values():
                    gradient.mul_(factor)
            while earlier:
                _accumulate(later, *earlier.popitem())

    def norm(self) -> Tensor:
        """The 2-norm of the model's gradients, between passes. Every rank gets the same bits."""
        parts = [
            (share, own_part(share, share.parameter.grad))
            for share in self._shares
            if share.parameter.grad is not None
        ]
        dtype = (
            torch.float64 if any(share.dtype == torch.float64 for share in self._shares) else torch.float32
        )
        shards = self.axes.everyone if self._shares[0].holding else self.axes.shards
        # What is not split counts on one rank of the axis only.
        is_first = shards is None or shards.rank == 0
        counted = [part for s, part in parts if (s.holding.is_first if s.holding else s.counts or is_first)]
        norms = [
            torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, dtype)) for part in counted
        ]
        squares = torch.stack([*norms, self._shares[0].local.new_zeros((), dtype=dtype)]).square().sum()
        if shards:
            shards.all_reduce(squares)
        return squares.sqrt()

    def are_finite(self) -> bool:
        """Every rank gets the same answer."""
        others = [share.parameter.grad for share in self._outside]
        return all(each.isfinite().all() for each in (self.norm(), *others) if each is not None)

    def check_alike(self, team: Communicator, parameters: Sequence[Tensor]) -> None:
        """Raises on every rank if a whole gradient differs between them by more than rounding."""
        wanted = set(map(id, parameters))
        shares = [share for share in (*self._shares, *self._outside) if id(share.parameter) in wanted]
        everyones = team.exchange([_sums(share.parameter.grad) for share in shares], "optimizer.step()")
        for share, sums in zip(shares, zip(*everyones, strict=True), strict=True):
            sizes, totals = zip(*sums, strict=True)
            if any(max(each) - min(each) > 1e-5 * max(sizes) for each in (sizes, totals)):
                raise UsageError(
                    f"The gradient of {share.name} differs between the ranks, since torch.autograd.grad "
                    "gives that of each rank's own rows. Use run.backward(loss_fn, batch), or average each "
                    "with run.comm.all_reduce(gradient, 'avg') before assigning it."
                )

    def scale(self, factor: Tensor) -> None:
        for share in self._shares:
            if share.parameter.grad is not None:
                local_part(share.parameter.grad).detach().mul_(factor)

    def _reduction(self, axes: Axes, terms: dict[ShardedParam, Tensor]) -> Iterator[None]:
        """Pauses after starting each stage."""
        shards, replicas = axes.shards, axes.replicas
        sums, finishes = dict(terms), []
        if shards and self.crossing and not replicas:
            yield from self.crossing(terms)
            sums = {share: share.mine(total).contiguous().clone() for share, total in terms.items()}
        elif shards:
            splits = {share: self._split(share, term) for share, term in terms.items() if share.counts}
            sums.update({share: split.mine for share, split in splits.items()})
            scalars = [term for share, term in terms.items() if not share.counts]
            finishes = [
                buckets.reduce_scatter(shards, list(splits.values())),
                buckets.all_reduce(shards, scalars),
            ]
            del splits, scalars
        terms.clear()
        if shards and replicas:
            yield
            for finish in finishes:
                finish()
        if self.crossing and (replicas or not shards):
            yield from self.crossing(sums)
        else:
            if replicas:
                finishes = [buckets.all_reduce(replicas, list(sums.values()))]
            yield
            for finish in finishes:
                finish()
        for share, total in sums.items():
            if share.stand_in is None:
                _accumulate(self._reduced, share, total)
                continue
            if share in self._departures:
                self._land()
            self._departures.send(share, total)

    def _land(self) -> None:
        for share, total in self._departures.arrived():
            _accumulate(self._reduced, share, total)

    def _split(self, share: ShardedParam, term: Tensor) -> Split:
        assert share.counts is not None
        term = term.contiguous()
        mine = torch.empty_like(share.mine(term)) if share.zero >= 2 else share.window(term)
        return Split(term, mine, share.counts)

    def _advance(self) -> None:
        reductions, self._in_flight = self._in_flight, deque()
        self._in_flight.extend(reduction for reduction in reductions if next(reduction, "ended") is None)

    def _counts_once(self, share: ShardedParam) -> bool:
        """Whether this is the one rank, of those that hold the same part of a sum, to put it in a new one."""
        replicas, shards = self.axes.replicas, self.axes.shards
        return not (replicas and replicas.rank) and not (shards and shards.rank and not share.counts)


def _accumulate(totals: dict[ShardedParam, Tensor], share: ShardedParam, term: Tensor) -> None:
    if share in totals:
        totals[share].add_(term)
    else:
        totals[share] = term


def _sums(gradient: Tensor | None) -> tuple[float, float]:
    """Of the magnitudes and of the values. A sharded gradient has no copy on another shard to differ from."""
    if gradient is None or is_sharded(gradient):
        return 0.0, 0.0
    values = gradient.detach().to_dense()
    return values.abs().sum(dtype=torch.float64).item(), values.real.sum(dtype=torch.float64).item()


def _is_partial(share: ShardedParam, gradient: Tensor) -> bool:
    return (
        isinstance(gradient, DTensor)
        and share.partial is not None
        and gradient.placements == share.partial.placements
    )


def own_part(share: ShardedParam, gradient: Tensor) -> Tensor:
    if share.resting is None and not isinstance(gradient, DTensor):
        return gradient
    if isinstance(gradient, ShardedTensor) and gradient.holding == share.holding:
        return local_part(gradient)
    parameter = share.parameter
    if (
        isinstance(gradient, DTensor)
        and isinstance(parameter, DTensor)
        and gradient.placements == parameter.placements
    ):
        return local_part(gradient)
    raise UsageError(
        f"The gradient of {share.name} was replaced by one that is laid out differently from the parameter. "
        "Change gradients in place, or start from torch.zeros_like(parameter)."
    )
