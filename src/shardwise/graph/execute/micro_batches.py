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
from shardwise.graph.ir.batch_dim import adds_up, find_row_split, totals_mix_rows, updates_from_batch
from shardwise.layout import ShardSpec


class Trial(NamedTuple):
    """The loss of some rows, and those of their halves, taken as a mean and as a sum."""

    whole: float
    mean: LossAccumulator
    total: float


def proved_cut(call: CachedCall, batch: StepBatch, count: int, split_classes: bool) -> Cut:
    whole = call.ir(batch.meta_batch(range(batch.rows)), split_classes, steady=True)
    split = find_row_split(whole, batch.rows)
    if not (split.independent and batch.is_batch_first):
        return Cut.NONE
    try:
        part = _first_part(call, batch, count, split_classes)
    except CaptureError:
        return Cut.NONE
    if not adds_up(whole, split, part):
        return Cut.NONE
    return Cut.SUM if whole.weighting is Weighting.SUMS else Cut.MEAN


def refuse_interaction(call: CachedCall, batch: StepBatch, count: int, split_classes: bool) -> None:
    """Raises if the graph shows that the batch cannot be cut."""
    whole = call.ir(batch.meta_batch(range(batch.rows)), split_classes, steady=True)
    if names := updates_from_batch(whole):
        raise _refusal(f"The step computes {names[0]} from all the rows, as BatchNorm does")
    if whole.weighting is Weighting.NONLINEAR:
        raise _refusal("The loss does more with a sum or a mean over the rows than scale it")
    try:
        _first_part(call, batch, count, split_classes)
    except CaptureError as error:
        raise _refusal("The step fails on a part of the batch's rows") from error


def tried_cut(whole: StepIR, batch: StepBatch, run_trial: Callable[[], Trial | None]) -> Cut:
    """For a step with no proof. `run_trial` gives None if the loss is random."""
    split = find_row_split(whole, batch.rows)
    if any(op.name.startswith(UPDATE) for op in whole.ops) or whole.weighting is Weighting.UNEQUAL:
        return Cut.NONE
    is_independent = split.independent and batch.is_batch_first
    if is_independent and whole.weighting is Weighting.GIVEN:
        return Cut.MEAN
    if (is_independent and whole.weighting is Weighting.MIXED) or not (trial := run_trial()):
        return Cut.NONE
    floats = {s.dtype for each in whole.signatures for s in each.tensors if s.dtype.is_floating_point}
    tolerance = max(min(100 * torch.finfo(dtype).eps, 1e-2) for dtype in floats)
    mean = trial.mean.loss(torch.device("cpu")).item()
    if not (trial.whole and math.isfinite(trial.whole)) or trial.mean.is_inexact():
        return Cut.NONE
    if math.isclose(mean, trial.whole, rel_tol=tolerance):
        cut = Cut.MEAN
    elif math.isclose(trial.total, trial.whole, rel_tol=tolerance):
        # A term without the batch would be added once for each micro-batch, however small it is now.
        cut = Cut.SUM if whole.weighting in (Weighting.SUMS, Weighting.ROWS) else Cut.NONE
    elif is_independent:
        return Cut.NONE
    elif whole.weighting is Weighting.ASSUMED and min(mean, trial.total) < trial.whole < max(
        mean, trial.total
    ):
        return Cut.NONE  # It may be a sum beside a mean or a penalty.
    else:
        raise _refusal(
            f"Some rows have a loss of {trial.whole:.7g} together, which those of their halves do not make "
            "up, so they interact or lie along another dimension"
        )
    # These may agree on a few rows, and not on the next batch.
    is_suspect = whole.weighting is Weighting.MIXED or totals_mix_rows(whole, split.strategies)
    return Cut.NONE if is_suspect else cut


def _first_part(call: CachedCall, batch: StepBatch, count: int, split_classes: bool) -> StepIR:
    first = batch.meta_batch(ShardSpec.balanced(batch.rows, count).ranges[0])
    return call.ir(first, split_classes, steady=batch.rows % count == 0)


def _refusal(cause: str) -> UsageError:
    return UsageError(
        f"{cause}. Micro-batches would give another result than one device. Drop micro_batches= and save "
        "memory with recompute=True or a smaller batch."
    )
