"""Why a true strategy may go unclaimed. docs/rules.md explains each kind; any other is a gap in a rule."""

import torch
from torch import Generator

from shardwise.layout import Partial, Placement, Replicate, Shard
from shardwise.rules.call import name_of
from shardwise.rules.local import tensors_in
from shardwise.rules.strategy import Strategy
from shardwise.validate import data
from shardwise.validate.claims import Claims
from shardwise.validate.trial import Sample, holds_indices

KINDS = ("unread", "replica", "addend", "order", "integer", "narrowing", "incidental", "unsplit")

_R = Replicate()
_ATTENTION = "_scaled_dot_product_"
# Linear or affine in something that is never partial in a training step, such as a target.
_INCIDENTAL = (
    _ATTENTION,
    "_native_batch_norm_legit",
    "_prelu_kernel",
    "binary_cross_entropy",
    "convolution_backward",
    "heaviside",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "mse_loss_backward",
    "native_batch_norm_backward",
    "scatter_reduce",
)
# Splits that the rule leaves out on purpose.
_UNSPLIT = (_ATTENTION, "_native_batch_norm_legit_functional", "aminmax")


def kind_of(sample: Sample, strategy: Strategy, claims: Claims) -> str | None:
    """Which of `KINDS` explains that `strategy` is true of `sample` but not claimed."""
    call, inputs = sample.call, strategy.inputs
    claimed = claims.strategies(2)
    read = [not _is_unread(sample, i) for i in range(len(inputs))]
    placed = [i for i, placement in enumerate(inputs) if placement != _R and read[i]]

    def differences(other: Strategy) -> set[tuple[Placement, Placement]]:
        return {
            (a, b) for a, b, matters in zip(inputs, other.inputs, read, strict=True) if matters and a != b
        }

    alike = [other for other in claimed if other.outputs == strategy.outputs]
    if any(not differences(other) for other in claimed):
        return "unread"
    if any(differences(s) <= {(_R, Partial(op)) for op in ("avg", "max", "min")} for s in alike):
        return "replica"
    if any(s.split and differences(s) == {(Partial("sum"), _R)} for s in alike):
        return "addend"
    if any(isinstance(inputs[i], Shard) for i in placed):
        return "unsplit" if name_of(call.op).startswith(_UNSPLIT) else None
    if all(inputs[i] in (Partial("max"), Partial("min")) for i in placed):
        return "order"
    if not any(call.operands[i].dtype.is_floating_point or call.operands[i].dtype.is_complex for i in placed):
        return "integer"
    sizes = [spec.dtype.itemsize for spec in call.results if spec.dtype.is_floating_point]
    if sizes and any(call.operands[i].dtype.itemsize > min(sizes) for i in placed):
        return "narrowing"
    return "incidental" if name_of(call.op).startswith(_INCIDENTAL) else None


def _is_unread(sample: Sample, operand: int) -> bool:
    """Whether no other values in this operand change any result."""
    generator = Generator().manual_seed(0)

    def results(flavour: str) -> list[torch.Tensor]:
        operands = list(sample.operands)
        (operands[operand],) = data.values(
            flavour, [operands[operand]], holds_indices(sample.call), generator
        )
        args, kwargs = sample.call.bind(operands)
        return tensors_in(sample.call.op(*args, **kwargs))

    given = results("given")
    try:
        return all(
            torch.equal(a, b) for f in data.FLAVOURS * 2 for a, b in zip(given, results(f), strict=True)
        )
    except Exception:  # it refused the values, so it read them
        return False
