"""A fused head and loss: by rows, or by classes, whose ranks then share each chunk's normalisers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from torch import Tensor

from shardwise.fused_loss.kernel import HeadLoss, chunk_rows, in_chunks
from shardwise.graph.trace.fused_loss import head_loss
from shardwise.layout import Move
from shardwise.rules.call import Call
from shardwise.rules.local import Share
from shardwise.rules.registry import register
from shardwise.rules.rule import Exchange, ExchangeKind, Rule, Traffic, parse


def _notation(call: Call, classes: str) -> str:
    differentiated = ["... _", f"{classes} _", classes]
    results = ", ".join(["...", *compress(differentiated, call["wanted"])])
    return f"{', '.join(differentiated)}, ..., _, ... -> {results}"


def _rule(call: Call) -> Rule:
    by_classes = parse(call, _notation(call, "v"), _by_classes)
    kind = ExchangeKind("loss parallel", "normalisers", Move.ALL_GATHER, "tp")
    return replace(parse(call, _notation(call, "_")), exchange=Exchange(by_classes, "v", "v", _traffic, kind))


def _traffic(call: Call, held: Sequence[float]) -> Traffic:
    """One number for each row goes to each other rank, a chunk at a time."""
    rows = held[call.operand_names.index("target")] / call["target"].dtype.itemsize
    weight = call["weight"]
    classes = held[call.operand_names.index("weight")] / weight.dtype.itemsize / int(weight.shape[1])
    ranks = int(weight.shape[0]) / max(classes, 1)
    return Traffic(4 * rows * ranks, -int(-rows // chunk_rows("cuda", int(classes))))


register(head_loss, _rule)


class _Classes:
    """A `ClassShare`."""

    def __init__(self, share: Share) -> None:
        assert share.group is not None
        self._share, self._group = share, share.group
        self.total, self.ranks = share.length("v"), share.group.world_size

    def own(self, values: Tensor) -> Tensor:
        return values[self._share.indices("v", values.device)]

    def locate(self, target: Tensor) -> tuple[Tensor, Tensor]:
        return self._share.locate("v", target)

    def logsumexp(self, own: Tensor) -> Tensor:
        if self.ranks == 1:
            return own
        self._group.all_gather(everyones := own.new_empty(self.ranks, len(own)), own[None])
        return everyones.logsumexp(0)


def _by_classes(share: Share, *arguments: Any) -> list[Tensor]:
    return in_chunks(HeadLoss(*arguments), _Classes(share))
