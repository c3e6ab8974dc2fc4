"""What is claimed for a call, and what each rank runs under a claim: by our rules, or by DTensor's."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from shardwise.layout import Mesh, Placement, Replicate, local_shape
from shardwise.rules.call import Call
from shardwise.rules.local import local_call
from shardwise.rules.registry import rule_for
from shardwise.rules.rule import Rule
from shardwise.rules.strategy import Split, Strategy, strategies

_SHAPE_ARGUMENTS = ("size", "input_size", "input_sizes")


class Claims(Protocol):
    claim_key: str  # equal for calls that are claimed alike
    partial_key: str  # equal for calls through which partials are claimed to propagate alike

    def strategies(self, ranks: int) -> list[Strategy]: ...

    def calls(self, strategy: Strategy, mesh: Mesh) -> list[Callable[..., Any]]: ...


class RuleClaims:
    def __init__(self, rule: Rule) -> None:
        self.claim_key, self.partial_key = str(rule), "; ".join(rule.clauses())
        self._rule = rule
        self._strategies = strategies(rule, _coarser_splits(rule))

    @classmethod
    def of(cls, call: Call) -> "RuleClaims | None":
        rule = rule_for(call)
        return cls(rule) if rule else None

    def strategies(self, ranks: int) -> list[Strategy]:
        return self._strategies

    def calls(self, strategy: Strategy, mesh: Mesh) -> list[Callable[..., Any]]:
        return [local_call(self._rule, [strategy], mesh, rank) for rank in range(mesh.size)]


def _coarser_splits(rule: Rule) -> Iterator[Split]:
    """One split in blocks and one in groups, of each factor that allows them."""
    for name, factor in rule.factors.items():
        if unit := next((n for n in range(2, math.isqrt(factor.size) + 1) if factor.size % n == 0), None):
            yield from (Split(name, block=unit), Split(name, groups=unit))


def shape_argument(call: Call) -> str | None:
    """The argument that spells out the result's shape, if one does."""
    spelled = (name for name in _SHAPE_ARGUMENTS if isinstance(call.named.get(name), tuple))
    return next((name for name in spelled if len(call[name]) == call.results[0].ndim), None)


def plain_calls(call: Call, outputs: Sequence[Placement], mesh: Mesh) -> list[Callable[..., Any]]:
    """Each rank's call of the bare operator, with no help but a local shape where it takes one."""

    def on(rank: int) -> Callable[..., Any]:
        local = call
        if outputs and outputs[0] != Replicate() and (name := shape_argument(call)):
            local = call.replacing(**{name: local_shape(call.results[0].shape, (outputs[0],), mesh, rank)})

        def run(*pieces: Tensor) -> Any:
            args, kwargs = local.bind(pieces)
            return call.op(*args, **kwargs)

        return run

    return [on(rank) for rank in range(mesh.size)]
