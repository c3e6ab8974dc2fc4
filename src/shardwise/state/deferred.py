"""The gradients that `no_sync()` leaves unreduced under a graph strategy.

No DTensor can express their layouts. So `.grad` is an ordinary `ShardedTensor` whose contents carry this
rank's term, and the first use of any such gradient's values reduces them all.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from shardwise.errors import UsageError
from shardwise.state.grads import Gradients
from shardwise.state.param import ParamGroup, ShardedParam
from shardwise.state.sharded_tensor import Contents, ShardedTensor, contents_of, local_part


class _Unreduced(Contents):
    term: Tensor | None = None
    before_use: Callable[[], None] | None = None

    @property
    def local(self) -> Tensor:
        if self.before_use:
            self.before_use()
        return self.reduced

    @local.setter
    def local(self, reduced: Tensor) -> None:
        self.reduced = reduced

    @property
    def held(self) -> list[Tensor]:
        return [self.reduced] if self.term is None else [self.reduced, self.term]


class DeferredGradients:
    def __init__(self, gradients: Gradients, groups: Sequence[ParamGroup]) -> None:
        self._gradients, self._groups = gradients, groups
        self._pending: dict[ShardedParam, _Unreduced] = {}

    def store(self) -> None:
        """In place of `store_grads`. Every rank must have terms for the same parameters."""
        terms, self._gradients.unreduced = self._gradients.unreduced, {}
        self._gradients.store_grads(deferred=False)
        for param, term in terms.items():
            assert param.sharding is not None
            earlier = param.parameter.grad
            reduced = param.local.new_zeros(param.local.shape) if earlier is None else local_part(earlier)
            contents = self._pending[param] = _Unreduced(reduced, param.sharding)
            contents.term, contents.before_use = term, self.reduce
            param.parameter.grad = ShardedTensor.holding(contents, reduced)

    def take(self) -> dict[ShardedParam, Tensor]:
        """For the next pass: the terms of those that are still in `.grad`, where the rest of each stays."""
        terms = {}
        for param, contents in self._pending.items():
            if contents.term is not None and contents_of(param.parameter.grad) is contents:
                terms[param], param.parameter.grad = contents.term, param.wrap(contents.reduced)
            contents.term, contents.before_use = None, _refuse
        self._pending = {}
        return terms

    def reduce(self) -> None:
        pending, self._pending = self._pending, {}
        for group in self._groups if pending else ():
            own = {param: pending[param] for param in group.params if param in pending}
            terms = {param: each.term for param, each in own.items() if each.term is not None}
            for param, total in self._gradients.sums_of(terms).items():
                own[param].reduced.add_(total)
                own[param].term = own[param].before_use = None


def _refuse() -> None:
    raise UsageError(
        "This gradient was kept from inside no_sync(), and a later backward pass has taken it over. Read "
        ".grad again, or keep a clone."
    )
