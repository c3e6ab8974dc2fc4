"""`Run.backward`, `evaluate` and `predict` under a data-parallel strategy."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.data.rows import count_rows, deal, take_rows, to_device
from shardwise.eager.batch_norm import NormWatcher, warn_of_stray_norm
from shardwise.eager.engine import EagerEngine
from shardwise.engine.base import Engine
from shardwise.engine.gather import join_results
from shardwise.engine.loss import LocalLoss, LossAccumulator, LossFn, measure
from shardwise.engine.rng import Randomness
from shardwise.errors import UsageError
from shardwise.plan import Plan

# SECTION One `Run.backward`: the gradient of a weighted mean whose total weight is known only at the end.

Part = Callable[[], tuple[Tensor, LocalLoss]]
"""The forward pass of one micro-batch."""


def check_divisible(driver: Engine, micro_batches: int, to_split: int, in_all: int) -> None:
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


def accumulate(driver: EagerEngine, parts: Sequence[Part | None], loss_scale: float) -> LossAccumulator:
    """Runs each part forward and backward. Every rank has as many; one without rows is None.

    All but the last are divided by a guess at the total weight, and corrected once it is known.
    """
    passes, tally, total = driver.passes, LossAccumulator(), 0.0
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


def _backward(driver: EagerEngine, loss: Tensor, report: LocalLoss, share: float, loss_scale: float) -> None:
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


# SECTION `Run`'s steps under a data-parallel strategy, where each rank runs `loss_fn` on its own rows.


class EagerSteps:
    def __init__(
        self, driver: EagerEngine, micro_batches: int, randomness: Randomness, watches_norms: bool
    ) -> None:
        self.driver, self.compute_dtype = driver, driver.passes.compute_dtype
        self._passes, self._store = driver.passes, driver.store
        self._micro_batches, self._randomness = micro_batches, randomness
        self._watches_norms, self._warned = watches_norms, False

    @property
    def plan(self) -> Plan:
        return self._store.plan

    def backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> LossAccumulator:
        if self._micro_batches > 1 and not self._randomness.calls["backward"]:
            rows = self._store.team.exchange(count_rows(batch), "backward()")
            check_divisible(self.driver, self._micro_batches, max(rows), sum(rows))
        with self.driver.running("backward()", collect=True), self._randomness.stream("backward"):
            tally = accumulate(self.driver, self._split(loss_fn, batch), loss_scale)
        for store in (each.store for each in (self._passes, *self._passes.guests)):
            store.level_buffers(root=tally.first_rank if store.is_apart == self._store.is_apart else 0)
            if store.syncing:
                store.syncing.count_work(tally.weight)
        return tally

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> LossAccumulator:
        with evaluating(self._store.model), self._inference("evaluate()"):
            reports = [part()[1] for batch in batches for part in self._split(loss_fn, batch) if part]
            everyones = self._passes.turns.meet(reports)
        tally = LossAccumulator()
        for rank, theirs in enumerate(everyones):
            tally.add(rank, theirs)
        return tally

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        rows, device = count_rows(batch), self._store.device
        with self._inference("predict()"), self._passes.forward():
            result = fn(self._store.model, to_device(batch, device)) if rows else None
        return join_results(self._store.axes.everyone, result, rows, device)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._passes.deferring = self._passes.deferring, self._store.team.world_size > 1
        try:
            yield
        finally:
            self._passes.deferring = before

    def _split(self, loss_fn: LossFn, batch: Any) -> list[Part | None]:
        """The forward pass of each micro-batch, or None for one that has no rows on this rank."""
        batch = to_device(batch, self._store.device)
        total = count_rows(batch)

        def forward(rows: range) -> tuple[Tensor, LocalLoss]:
            with self._passes.forward():
                own = batch if len(rows) == total else take_rows(batch, rows)
                watches = self._watches_norms and not self.driver.suspended
                watcher = NormWatcher(self._store.model) if watches else None
                measured = measure(loss_fn, self._store.model, own, len(rows), watcher)
            if watcher and watcher.saw_one and not self._warned:
                self._warned = True  # The watch goes on, since another mode would compile blocks anew.
                warn_of_stray_norm()
            return measured

        parts = (deal(total, self._micro_batches, index) for index in range(self._micro_batches))
        return [functools.partial(forward, rows) if rows else None for rows in parts]

    @contextlib.contextmanager
    def _inference(self, label: str) -> Iterator[None]:
        with self.driver.running(label, collect=False), self._randomness.stream(label), torch.no_grad():
            yield


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode, after which each module is in the mode that it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:  # Parents come first, and may set their children right.
                module.train(training)
