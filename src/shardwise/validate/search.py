"""Looks for strategies that are true but not claimed, and says why each may go unclaimed."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias, get_args

import torch
from torch import Generator

from shardwise.layout import Mesh, Partial, Placement, Replicate, Shard, chunk
from shardwise.layout.placement import PartialOp
from shardwise.rules.call import Call, Spec, name_of
from shardwise.rules.local import tensors_in
from shardwise.rules.strategy import Strategy, admits
from shardwise.validate.claims import Claims, plain_calls, shape_argument
from shardwise.validate.trial import FLAVOURS, Sample, Trial, holds_indices, make_values, trials

# --- Trying the bare operator on every placement ---

Inputs: TypeAlias = tuple[Placement, ...]

_R = Replicate()
_EXHAUSTIVE = 3  # operands; with more, shards and partials are tried separately
_MOST = 300  # combinations of one kind in a call with more operands than that
_MESHES = [Mesh.of(ranks=count) for count in (2, 3, 5)]  # few lengths divide evenly by all three


def placements(spec: Spec) -> list[Placement]:
    """Every placement of a tensor. A dimension of one item cannot be sharded, so it is left out."""
    partials = [Partial(op) for op in get_args(PartialOp) if admits(spec.dtype, Partial(op))]
    return [_R, *(Shard(dim) for dim, length in enumerate(spec.shape) if length > 1), *partials]


def combinations(call: Call) -> Iterator[Inputs]:
    """The placements of the operands that are worth trying, and safe to try."""
    options = [placements(spec) for spec in call.operands]
    if holds_indices(call):  # the pieces of an index are no indices
        options = [
            [p for p in each if spec.dtype.is_floating_point or not isinstance(p, Partial)]
            for each, spec in zip(options, call.operands, strict=True)
        ]
    groups = [options]
    if len(options) > _EXHAUSTIVE:
        groups = [
            [[p for p in each if p in (_R, Partial(op))] for each in options] for op in get_args(PartialOp)
        ]
        for length in {length for spec in call.operands for length in spec.shape}:
            groups.append(
                [
                    [p for p in each if p == _R or (isinstance(p, Shard) and spec.shape[p.dim] == length)]
                    for each, spec in zip(options, call.operands, strict=True)
                ]
            )
        groups = [group for group in groups if math.prod(map(len, group)) <= _MOST]
    every = dict.fromkeys(inputs for group in groups for inputs in itertools.product(*group))
    return (inputs for inputs in every if set(inputs) - {_R} and _is_coherent(call, inputs))


def is_safe(call: Call, inputs: Inputs, mesh: Mesh) -> bool:
    """Whether the bare operator can be given these pieces without the risk of killing the process."""
    if not _trusts_its_arguments(call):
        return True
    return _is_coherent(call, inputs) and _without_empty_shards(call, inputs, mesh) == mesh


def _is_coherent(call: Call, inputs: Inputs) -> bool:
    """Whether the split dimensions are equally long. If not, the pieces cannot line up."""
    lengths = {
        spec.shape[p.dim] for spec, p in zip(call.operands, inputs, strict=True) if isinstance(p, Shard)
    }
    if not lengths or not _trusts_its_arguments(call):
        return len(lengths) <= 1
    if len(lengths) > 1 or ("indices" in call.operand_names and "pool" in name_of(call.op)):
        return False
    # Only a length that is split wherever it occurs is sure to leave the shapes consistent. If an
    # index lacks it, it may be the length that the index points into.
    (length,) = lengths
    return all(
        spec.shape.count(length) == 1
        if isinstance(p, Shard)
        else length not in spec.shape and not (spec.ndim and spec.dtype == torch.int64)
        for spec, p in zip(call.operands, inputs, strict=True)
    )


def _trusts_its_arguments(call: Call) -> bool:
    """Kernels that only autograd calls skip their checks, and mismatched pieces would overrun memory."""
    name = name_of(call.op)
    internal = name.startswith(("_native_", "native_", "_scaled_")) or "_backward" in name
    return internal and call.op.namespace == "aten" and torch.Tag.pointwise not in call.op.tags


class UnclaimedSearch:
    """Tries each combination on all samples that are claimed alike, so that no accident of one counts."""

    def __init__(self, cases: Sequence[tuple[Sample, Claims]], generator: Generator) -> None:
        self._cases = cases
        self._generator = generator
        self._trials: dict[tuple[Sample, int], list[Trial]] = {}

    def unclaimed(self) -> Iterator[tuple[Sample, Claims, Strategy]]:
        by_key: dict[object, list[Sample]] = collections.defaultdict(list)
        for sample, claims in self._cases:
            for key in _claim_keys(sample.call, claims):
                by_key[key].append(sample)
        seen = set()
        for sample, claims in self._cases:
            if self._is_degenerate(sample):
                continue
            claimed = {strategy.inputs for ranks in (2, 3) for strategy in claims.strategies(ranks)}
            with_shards, without = _claim_keys(sample.call, claims)
            for inputs in combinations(sample.call):
                claim_key = with_shards if any(isinstance(p, Shard) for p in inputs) else without
                if inputs not in claimed and (claim_key, inputs) not in seen:
                    seen.add((claim_key, inputs))
                    if outputs := self._outputs(sample, by_key[claim_key], inputs):
                        yield sample, claims, Strategy(inputs, outputs)

    def _outputs(self, witness: Sample, alike: list[Sample], inputs: Inputs) -> Inputs | None:
        """How the results lie whenever the operands lie as `inputs`, if there is such a way."""
        options = [placements(spec) for spec in witness.call.results]
        if Partial("avg") not in inputs:  # local means average to the mean only if the shards are even
            options = [[p for p in each if p != Partial("avg")] for each in options]
        # Where an argument gives the result's shape, the call depends on the guess.
        guesses = [[p] for p in options[0]] if shape_argument(witness.call) else [options[0]]
        others = [s for s in alike if s is not witness and _fits(s.call, inputs)]
        # A few elements meet few of the values that matter, so they take more rounds.
        more = 16 if min(operand.numel() for operand in witness.operands) < 8 else 4
        rounds = [(witness, 0), *((s, 0) for s in others), *((witness, 1 + n) for n in range(more))]
        for guess in guesses:
            left = [guess, *options[1:]]
            if all(self._narrow(left, sample, number, inputs) for sample, number in rounds):
                return tuple(each[0] for each in left)
        return None

    def _narrow(self, left: list[list[Placement]], sample: Sample, number: int, inputs: Inputs) -> bool:
        """Strikes from `left` what one round of trials refutes. Whether every result keeps an option."""
        if not _is_coherent(sample.call, inputs):
            return False
        layouts = [(p,) for p in inputs]
        for trial, mesh in zip(self._round(sample, number), itertools.cycle(_MESHES[number % 3 :] + _MESHES)):
            mesh = _without_empty_shards(sample.call, inputs, mesh)
            try:
                results = trial.run(plain_calls(sample.call, left[0], mesh), layouts, mesh)
            except Exception:
                return False
            if len(results) != len(left):
                return False
            for i, pieces in enumerate(results):
                fitting = [p for p in left[i] if not isinstance(p, Shard) or p.dim < trial.expected[i].ndim]
                left[i] = [p for p in fitting if not trial.mismatch(i, pieces, layouts, (p,), mesh)]
                if not left[i]:
                    return False
        return True

    def _round(self, sample: Sample, number: int) -> list[Trial]:
        if (sample, number) not in self._trials:
            self._trials[sample, number] = list(trials(sample, self._generator))
        return self._trials[sample, number]

    def _is_degenerate(self, sample: Sample) -> bool:
        """Whether almost anything would hold: there are too few elements, or the results never change."""
        counts = [operand.numel() for operand in sample.operands]
        if not counts or min(counts) == 0 or max(counts) < 4:
            return True
        first, *others = self._round(sample, 0)
        return not any(
            ((a != b) & a.isfinite() & b.isfinite()).any()
            for trial in others
            for a, b in zip(first.expected, trial.expected, strict=True)
            if a.shape == b.shape
        )


def _claim_keys(call: Call, claims: Claims) -> tuple[object, object]:
    """What samples must share to test the same combination: one with shards, and one without."""
    types = call.operand_names, call.result_positions, tuple(s.dtype for s in (*call.operands, *call.results))
    return (claims.claim_key, types, tuple(s.ndim for s in call.operands)), (claims.partial_key, types)


def _fits(call: Call, inputs: Inputs) -> bool:
    return all(p in placements(spec) for spec, p in zip(call.operands, inputs, strict=True))


def _without_empty_shards(call: Call, inputs: Inputs, mesh: Mesh) -> Mesh:
    """A mesh that gives each rank an item. Empty shards, which `local_call` handles, crash some kernels."""
    for spec, placement in zip(call.operands, inputs, strict=True):
        if isinstance(placement, Shard) and not chunk(spec.shape[placement.dim], mesh.size, mesh.size - 1):
            return Mesh.of(ranks=spec.shape[placement.dim])
    return mesh


# --- Why a true strategy may go unclaimed ---

# docs/rules.md explains each kind. A strategy of no kind is a gap in a rule.
KINDS = ("unread", "replica", "addend", "order", "integer", "narrowing", "incidental", "unsplit")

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
    placed = [i for i, placement in enumerate(inputs) if placement != Replicate() and read[i]]

    def differences(other: Strategy) -> set[tuple[Placement, Placement]]:
        return {
            (a, b) for a, b, matters in zip(inputs, other.inputs, read, strict=True) if matters and a != b
        }

    alike = [other for other in claimed if other.outputs == strategy.outputs]
    if any(not differences(other) for other in claimed):
        return "unread"
    if any(differences(s) <= {(Replicate(), Partial(op)) for op in ("avg", "max", "min")} for s in alike):
        return "replica"
    if any(s.split and differences(s) == {(Partial("sum"), Replicate())} for s in alike):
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
        (operands[operand],) = make_values(
            flavour, [operands[operand]], holds_indices(sample.call), generator
        )
        args, kwargs = sample.call.bind(operands)
        return tensors_in(sample.call.op(*args, **kwargs))

    given = results("given")
    try:
        return all(torch.equal(a, b) for f in FLAVOURS * 2 for a, b in zip(given, results(f), strict=True))
    except Exception:  # it refused the values, so it read them
        return False
