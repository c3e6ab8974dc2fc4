"""One `Run.backward`: the gradient of a weighted mean whose total weight is known only at the end."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise.drivers.driver import Driver
from shardwise.drivers.hooks import HookDriver
from shardwise.errors import UsageError
from shardwise.run.loss import Report, Tally

Part = Callable[[], tuple[Tensor, Report]]
"""The forward pass of one micro-batch."""


def check_divisible(driver: Driver, micro_batches: int, to_split: int, in_all: int) -> None:
    """For a run's first batch, with the most rows that a rank splits. A later one may just be short.

    One sample to a row, as with many ranks and a small batch, is as far as any batch can be split.
    """
    if to_split != 1:
        return
    samples = driver.store.team.exchange(driver.last_deal.samples, "backward()")
    if None in samples or sum(samples) > in_all:
        raise UsageError(
            f"micro_batches={micro_batches} splits a batch by its rows, and this one has a single row, as a "
            "packed batch does. Pack the samples into several rows, or drop micro_batches= and save memory "
            "with recompute=True or a smaller batch."
        )


def accumulate(driver: HookDriver, parts: Sequence[Part | None], loss_scale: float) -> Tally:
    """Runs each part forward and backward. Every rank has as many; one without rows is None.

    All but the last are divided by a guess at the total weight, and corrected once it is known.
    """
    passes, tally, total = driver.passes, Tally(), 0.0
    if len(parts) > 1:
        passes.store.gradients.set_aside()
    for index, part in enumerate(parts, 1):
        loss, report = part() if part else (None, None)
        for rank, theirs in enumerate(passes.turns.meet(report)):
            tally.add(rank, [theirs] if theirs else [])
        last = index == len(parts)
        if last:
            for each in (passes, *passes.guests):
                each.store.gradients.restore(total / tally.weight if total else 1.0)
        total = tally.weight if last else total or tally.weight * len(parts)

        # Whole gradients that stay whole anyway are reduced once, after the last part.
        for each in (passes, *passes.guests):
            each.eager = not each.deferring and (last or each.store.reduces_each_part)
        if loss is not None and report is not None:
            _backward(driver, loss, report, report.weight / (total or 1), loss_scale)
        if passes.eager:
            passes.reduce_the_rest()
    return tally


def _backward(driver: HookDriver, loss: Tensor, report: Report, share: float, loss_scale: float) -> None:
    passes = driver.passes
    # Rows that count for nothing themselves still move the other ranks' losses, through BatchNorm.
    sums = [each for model in (passes, *passes.guests) for each in model.norms.take_sums()]
    passes.factor = 1 / loss_scale if share or sums else 0.0
    if sums and not share and not (loss.requires_grad and math.isfinite(report.value)):
        torch.autograd.backward(sums, [torch.zeros_like(each) for each in sums])
    elif loss.requires_grad:
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * (share * loss_scale)
        if driver.unreduced is not None:
            driver.unreduced.watch(scaled)
        try:
            scaled.backward()
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            raise UsageError(
                "Part of the loss has been through backward already. Leave loss.backward() out of loss_fn, "
                "since run.backward calls it, and detach what an earlier step computed."
            ) from None
    elif share:
        raise UsageError(
            "The loss depends on no trainable parameter. Unfreeze one, call run.backward outside "
            "torch.no_grad(), and return the loss without .detach() or .item()."
        )
    for model in (passes, *passes.guests):
        model.norms.take_sums()  # Those of blocks that were recomputed.
