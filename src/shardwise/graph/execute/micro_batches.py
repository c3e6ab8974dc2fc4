"""Decides whether a step may be cut into micro-batches.

The graph may prove that they give the whole batch's result. Where it does not and the script has asked for
them, the loss of a few rows is compared with that of their two halves. Rows that are shown to interact are
refused. Any other step runs as one micro-batch, which is always exact.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from shardwise.engine.loss import LossAccumulator
from shardwise.errors import CaptureError, UsageError
from shardwise.graph.execute.graph_cache import CachedCall, Cut
from shardwise.graph.execute.step_batch import StepBatch
from shardwise.graph.ir import UPDATE, StepIR, Weighting
from shardwise.graph.ir.batch_dim import (
    adds_up,
    divides_by_rows,
    find_row_split,
    only_routes,
    totals_are_over_rows,
    totals_mix_rows,
    updates_from_batch,
)
from shardwise.layout import ShardSpec

_MEANS = (Weighting.TARGETS, Weighting.ROWS, Weighting.GIVEN)
_SURELY_DIFFERENT = 1e-3  # beyond the rounding of TF32


class Trial(NamedTuple):
    """The loss of some rows, and those of their halves, taken as a mean and as a sum."""

    whole: float
    mean: LossAccumulator
    total: LossAccumulator
    magnitude: float
    """Of the largest of those losses. The halves may cancel."""


def proved_cut(call: CachedCall, batch: StepBatch, count: int, split_classes: bool) -> Cut:
    whole = call.ir(batch.meta_batch(range(batch.rows)), split_classes, steady=True)
    split = find_row_split(whole, batch.rows)
    if not (split.independent and batch.is_batch_first):
        return Cut.NONE
    try:
        part = _first_part(call, batch, count, split_classes)
    except CaptureError:
        return Cut.NONE
    if whole.weighting not in _MEANS and not totals_are_over_rows(whole, part):
        return Cut.NONE
    if adds_up(whole, split, part):
        return Cut.SUM if whole.weighting in (Weighting.SUMS, Weighting.RESCALED) else Cut.MEAN
    share = ShardSpec.balanced(batch.rows, count).sizes[0] / batch.rows
    return Cut.MEAN if divides_by_rows(whole, split, part, share) else Cut.NONE


def checked_cut(
    call: CachedCall, batch: StepBatch, count: int, split_classes: bool, run_trial: Callable[[], Trial | None]
) -> Cut:
    """For a step with no proof. Raises if the rows interact. `run_trial` gives None for a random loss."""
    whole = call.ir(batch.meta_batch(range(batch.rows)), split_classes, steady=True)
    if names := updates_from_batch(whole):
        raise _refusal(f"The step computes {names[0]} from all the rows, as BatchNorm does")
    if whole.weighting is Weighting.NONLINEAR:
        raise _refusal("The loss does more with a sum or a mean over the rows than scale it")
    try:
        part = _first_part(call, batch, count, split_classes)
    except CaptureError as error:
        raise _refusal("The step fails on a part of the batch's rows") from error
    split = find_row_split(whole, batch.rows)
    if any(op.name.startswith(UPDATE) for op in whole.ops) or whole.weighting is Weighting.UNEQUAL:
        return Cut.NONE
    is_independent = split.independent and batch.is_batch_first
    if is_independent and whole.weighting is Weighting.GIVEN:
        return Cut.MEAN
    if (is_independent and whole.weighting is Weighting.MIXED) or not (trial := run_trial()):
        return Cut.NONE
    cut = _matching_cut(trial, whole, may_refuse=not is_independent)
    # These may agree on a few rows, and not on the next batch.
    is_suspect = (
        whole.weighting is Weighting.MIXED
        or not (batch.is_batch_first and only_routes(whole, split))
        or totals_mix_rows(whole, split.strategies)
        or not totals_are_over_rows(whole, part)
    )
    return Cut.NONE if is_suspect else cut


def _matching_cut(trial: Trial, whole: StepIR, *, may_refuse: bool) -> Cut:
    if not (trial.magnitude and math.isfinite(trial.whole)) or trial.mean.is_inexact():
        return Cut.NONE
    floats = {s.dtype for each in whole.signatures for s in each.tensors if s.dtype.is_floating_point}
    tolerance = max(min(100 * torch.finfo(dtype).eps, 1e-2) for dtype in floats)
    as_mean, as_sum = (
        abs(each.loss(torch.device("cpu")).item() - trial.whole) / trial.magnitude
        for each in (trial.mean, trial.total)
    )
    if as_mean <= tolerance:
        # A sum may be too small here to show whether it is divided by the number of rows.
        return Cut.MEAN if as_sum > tolerance or as_sum == as_mean else Cut.NONE
    if as_sum <= tolerance:
        # A term without the batch would be added once for each micro-batch, however small it is now.
        has_no_other = whole.weighting in (Weighting.SUMS, Weighting.ROWS, Weighting.RESCALED)
        return Cut.SUM if has_no_other else Cut.NONE
    if may_refuse and min(as_mean, as_sum) > _SURELY_DIFFERENT:
        raise _refusal(
            f"Some rows have a loss of {trial.whole:.7g} together, which those of their halves do not make "
            "up, so they interact or lie along another dimension"
        )
    return Cut.NONE


def _first_part(call: CachedCall, batch: StepBatch, count: int, split_classes: bool) -> StepIR:
    first = batch.meta_batch(ShardSpec.balanced(batch.rows, count).ranges[0])
    return call.ir(first, split_classes, steady=batch.rows % count == 0)


def _refusal(cause: str) -> UsageError:
    return UsageError(
        f"{cause}. Micro-batches would give another result than one device. Drop micro_batches= and save "
        "memory with recompute=True or a smaller batch."
    )
