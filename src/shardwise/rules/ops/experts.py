"""Mixtures of experts: by tokens, by experts, by their inner width, or with tokens sent to their experts.

[Note: kept activations] How many tokens an expert gets depends on the data, so its activations are no
values of the graph. The forward kernel hangs autograd's own graph on its second result, and the backward
kernel differentiates that. If the two were given different strategies, it runs the experts again.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.subclass import with_autograd
from shardwise.graph.trace.experts import ExpertsCall, experts, experts_backward
from shardwise.layout import Layout, Move
from shardwise.layout.execute import Group
from shardwise.rules.call import Call
from shardwise.rules.local import Share
from shardwise.rules.registry import family, register
from shardwise.rules.rule import Exchange, ExchangeKind, Rule, Traffic, parse

# --- Rules ---

_TOKENS = "t _"


def _rule(call: Call) -> Rule:
    operands = ", ".join([*[_TOKENS] * 3, "()", *call["terms"]])
    if "grad" in call.named:
        terms = zip([_TOKENS, _TOKENS, *call["terms"]], call["wanted"], strict=True)
        results = ", ".join(term for term, is_wanted in terms if is_wanted)
        rule = parse(call, f"{_TOKENS}, (), {operands} -> {results}; linear grad", _backward)
    else:
        rule = parse(call, f"{operands} -> {_TOKENS}, *", _forward)
    kind = ExchangeKind("expert parallel", "tokens", Move.ALL_TO_ALL, "ep")
    return replace(rule, exchange=Exchange(rule, "t", "e", _traffic, kind))


def _traffic(call: Call, held: Sequence[float]) -> Traffic:
    """Each token goes to each of its experts and comes back. Forward, the counts go first."""
    tokens = held[call.operand_names.index("tokens")]
    return Traffic(2 * tokens * call["chosen"].shape[1], 2 if "grad" in call.named else 3)


register(experts, _rule)
register(experts_backward, _rule)


@family("_grouped_mm")
def _grouped_product(call: Call) -> Rule | None:
    """For experts that are traced. The groups cut a dimension by offsets, so that one stays whole."""
    left, right = call["self"], call["mat2"]
    terms = {
        (2, 3): "_ k, _ k n, _ -> _ n",
        (3, 2): "_ m k, k _, _ -> m _",
        (2, 2): "m _, _ n, _ -> _ m n",
        (3, 3): "g m k, g k n -> g m n",
    }
    if call["bias"] is not None:
        return None
    return parse(call, f"{terms[left.ndim, right.ndim]}; linear self; linear mat2", _aligned_product)


def _aligned_product(share: Share, left: Tensor, right: Tensor, *others: Any) -> Any:
    """The kernel needs each row of a matrix to begin at a multiple of 16 bytes, which a piece's may not."""

    def aligned(matrix: Tensor) -> Tensor:
        if matrix.stride(-1) != 1 and matrix.stride(-2) == 1:
            return aligned(matrix.mT).mT
        steps = [matrix.data_ptr(), *(each * matrix.itemsize for each in matrix.stride()[:-1])]
        if matrix.stride(-1) == 1 and not any(each % 16 for each in steps):
            return matrix
        width = matrix.shape[-1]
        padded = matrix.new_zeros(*matrix.shape[:-1], width + -width % (16 // matrix.itemsize))
        return padded[..., :width].copy_(matrix)

    return share.op(aligned(left), aligned(right), *others)


# --- Sending tokens to their experts ---


class _AllToAll(torch.autograd.Function):
    """Of rows, so many to and from each rank. Its gradient travels the other way."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, group: Group, sent: list[int], received: list[int], most: int
    ) -> Tensor:
        ctx.reverse = group, received, sent, most
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        group.all_to_all(arrived, rows.contiguous(), counts=sent, output_counts=received, at_most=most)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(grad, *ctx.reverse), None, None, None, None


def _all_to_all(rows: Tensor, group: Group | None, sent: list[int], received: list[int], most: int) -> Tensor:
    return _AllToAll.apply(rows, group, sent, received, most) if group else rows  # type: ignore[no-untyped-call]


def _mixture(share: Share, call: ExpertsCall) -> Tensor:
    """This rank's tokens' sums, over the experts that it or the ranks of its exchange hold."""
    if not share.is_first("n"):  # The last layer's bias is added once.
        termed = zip(call.tensors, call.terms, strict=True)
        call = call._replace(
            tensors=[each if "n" in term else torch.zeros_like(each) for each, term in termed]
        )
    if "e" not in share.splits:
        return call.run()
    group, spans, total = share.group, share.spans("e"), share.length("e")
    own, (count, top_k) = spans[group.rank if group else 0], call.chosen.shape

    chosen = call.chosen.reshape(-1).long()
    counts = chosen.new_zeros(total).index_add_(0, chosen, torch.ones_like(chosen))[None]
    if group:
        group.all_gather(everyones := counts.new_empty(group.world_size, total), counts)
        counts = everyones
    ends = torch.nn.functional.pad(counts.cpu().cumsum(1), (1, 0))  # The one wait for the device.
    table = ends[:, [span.stop for span in spans]] - ends[:, [span.start for span in spans]]
    place = group.rank if group else 0
    sent, received, most = table[place].tolist(), table[:, place].tolist(), int(table.max())

    # The pairs of a token and an expert, in the order of the experts and so of the ranks that hold them.
    order, starts = chosen.argsort(stable=True), ends[place].tolist()
    if sum(sent) < len(order):  # Another axis has split the experts too.
        order = torch.cat([order[starts[span.start] : starts[span.stop]] for span in spans])
    rows = _all_to_all(call.tokens.index_select(0, order // top_k), group, sent, received, most)

    if len(rows) and share.fraction(share.splits.keys() & {"n"}):
        numbers = torch.arange(len(own), device=rows.device).repeat(len(counts))
        numbers = numbers.repeat_interleave(counts[:, own.start : own.stop].flatten(), output_size=len(rows))
        ones = call.weights.new_ones(len(rows), 1)
        rows = call._replace(tokens=rows, chosen=numbers[:, None].to(call.chosen.dtype), weights=ones).run()
    else:  # Its gradients must still travel.
        rows = torch.where(rows.new_zeros((), dtype=torch.bool), rows, 0)
    rows = _all_to_all(rows, group, received, sent, most)

    rows = rows * call.weights.reshape(-1, 1).index_select(0, order)
    pairs = rows.new_zeros(count * top_k, rows.shape[1]).index_copy(0, order, rows)
    return pairs.view(count, top_k, rows.shape[1]).sum(1).to(call.tokens.dtype)


# --- The kernels. See [Note: kept activations]. ---


class _Attach(torch.autograd.Function):
    """Gives `values`, whose gradient goes to a leaf that takes no memory. So the graph need not hold them."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _View(NamedTuple):
    """What autograd keeps in place of a view of a weight, which may be resharded until backward."""

    tensor: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Graph:
    """Autograd's record of one call."""

    def __init__(self, share: Share, call: ExpertsCall) -> None:
        self.layouts = _layouts_of(share)
        # The hooks share this list, and not the object, which the graph would then keep alive in a cycle.
        tensors = self._tensors = [each.contiguous() for each in call.tensors]
        inputs = [call.tokens, call.weights, *tensors]
        hooks = functools.partial(_pack, tensors), functools.partial(_unpack, tensors)
        with with_autograd(), torch.autograd.graph.saved_tensors_hooks(*hooks):
            self._leaves = [
                each.new_zeros(()).expand(each.shape).requires_grad_(each.is_floating_point())
                for each in inputs
            ]
            attached = list(map(_Attach.apply, self._leaves, inputs))
            output = _mixture(share, call.with_inputs(attached))
            self._edge = torch.autograd.graph.get_gradient_edge(output)
        self.outputs = [output.detach()]
        tensors.clear()

    def gradients(self, grad: Tensor, call: ExpertsCall, wanted: Sequence[bool]) -> list[Tensor]:
        """The tokens' is always computed, or a rank without experts would leave out an all-to-all."""
        self._tensors += [each.contiguous() for each in call.tensors]
        leaves = [each for each, is_wanted in zip(self._leaves, wanted, strict=True) if is_wanted]
        with with_autograd():
            _, *found = torch.autograd.grad(
                [self._edge], [self._leaves[0], *leaves], [grad], allow_unused=True
            )
        self._tensors.clear()
        return [
            leaf.new_zeros(leaf.shape) if each is None else each
            for each, leaf in zip(found, leaves, strict=True)
        ]


def _layouts_of(share: Share) -> list[Layout]:
    """Of the operands that both operators have."""
    return share.operand_layouts[share.call.operand_names.index("tokens") :]


def _pack(tensors: Sequence[Tensor], saved: Tensor) -> Tensor | _View:
    for place, each in enumerate(tensors):
        if saved.dtype == each.dtype and 0 <= (offset := saved.data_ptr() - each.data_ptr()) < each.nbytes:
            return _View(place, saved.shape, saved.stride(), offset // each.itemsize)
    return saved.detach()


def _unpack(tensors: Sequence[Tensor], saved: Tensor | _View) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    tensor = tensors[saved.tensor]
    return tensor.as_strided(saved.size, saved.stride, tensor.storage_offset() + saved.offset)


def _forward(share: Share, *arguments: Any) -> tuple[Tensor, Tensor]:
    call, keeps = ExpertsCall(*arguments[:-1]), arguments[-1]
    kept = call.tokens.new_zeros((), dtype=torch.bool)
    if not keeps:
        with with_autograd(), torch.no_grad():  # A write to a tensor then shows in its version.
            return _mixture(share, call), kept
    graph = vars(kept)["graph"] = _Graph(share, call)
    return graph.outputs.pop(), kept


def _backward(share: Share, grad: Tensor, kept: Tensor, *arguments: Any) -> list[Tensor]:
    call = ExpertsCall(*arguments[:-1])
    graph: _Graph | None = vars(kept).pop("graph", None)
    if graph is None or graph.layouts != _layouts_of(share):
        graph = _Graph(share, call)
    return graph.gradients(grad, call, arguments[-1])
