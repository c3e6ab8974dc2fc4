"""Torch's own DTensor rules, as claims to check."""

from collections.abc import Callable, Iterable
from typing import Any, get_args

from torch.distributed import tensor as theirs

from shardwise._torch import dtensor_rules
from shardwise.layout import Mesh, Partial, Placement, Replicate, Shard
from shardwise.layout.placement import PartialOp, fits
from shardwise.rules.call import Call
from shardwise.rules.strategy import Strategy
from shardwise.validate.claims import plain_calls
from shardwise.validate.search import combinations, is_safe


class DTensorClaims:
    """DTensor is offered every combination. Whatever it then runs the operator on is a claim."""

    def __init__(self, call: Call) -> None:
        self._call = call
        claimed = self._ask(combinations(call), ranks=2)
        self._strategies = {2: claimed, 3: self._ask((s.inputs for s in claimed), ranks=3)}
        self.claim_key = str(sorted(map(str, claimed)))
        self.partial_key = str(
            sorted(str(s) for s in claimed if not any(isinstance(p, Shard) for p in s.inputs))
        )

    @classmethod
    def of(cls, call: Call) -> "DTensorClaims | None":
        return cls(call) if call.operands and dtensor_rules.has_rule(call.op) else None

    def strategies(self, ranks: int) -> list[Strategy]:
        return self._strategies[ranks]

    def calls(self, strategy: Strategy, mesh: Mesh) -> list[Callable[..., Any]]:
        return plain_calls(self._call, strategy.outputs, mesh)

    def _ask(self, offers: Iterable[tuple[Placement, ...]], ranks: int) -> list[Strategy]:
        call, mesh, found = self._call, Mesh.of(ranks=ranks), []
        for offer in offers:
            operands = [
                dtensor_rules.operand(spec.shape, spec.dtype, _to_dtensor(placement), ranks)
                for spec, placement in zip(call.operands, offer, strict=True)
            ]
            try:
                answer = dtensor_rules.propagate(call.op, *call.bind(operands))
            except Exception:  # a refusal claims nothing
                continue
            inputs, outputs = (tuple(filter(None, map(_from_dtensor, side))) for side in answer)
            if (len(inputs), len(outputs)) != (len(call.operands), len(call.results)):
                continue
            can_shard = all(
                fits(spec.shape, (p,), mesh) for spec, p in zip(call.operands, inputs, strict=True)
            )
            if can_shard and is_safe(call, inputs, mesh):
                found.append(Strategy(inputs, outputs))
        return list(dict.fromkeys(found))


def _to_dtensor(placement: Placement) -> theirs.Placement:
    if isinstance(placement, Shard):
        return theirs.Shard(placement.dim)
    return theirs.Partial(placement.op) if isinstance(placement, Partial) else theirs.Replicate()


def _from_dtensor(placement: Any) -> Placement | None:
    """None for what we cannot simulate: strided shards, and partial products, norms and masks."""
    if type(placement) is theirs.Shard:
        return Shard(placement.dim)
    if type(placement) is theirs.Partial and placement.reduce_op in get_args(PartialOp):
        return Partial(placement.reduce_op)  # type: ignore[arg-type]
    return Replicate() if type(placement) is theirs.Replicate else None
