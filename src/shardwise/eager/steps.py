"""`Run.backward`, `evaluate` and `predict` under a data-parallel strategy."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.data.rows import count_rows, split_rows, take_rows, to_device
from shardwise.eager.batch_norm import NormWatcher, warn_of_stray_norm
from shardwise.eager.engine import EagerEngine
from shardwise.engine.base import Engine
from shardwise.engine.gather import join_results
from shardwise.engine.loss import LocalLoss, LossAccumulator, LossFn, measure_loss
from shardwise.engine.rng import Randomness
from shardwise.errors import UsageError
from shardwise.plan import Plan

# --- Gradient accumulation ---

MicroBatchForward = Callable[[], tuple[Tensor, LocalLoss]]
"""The forward pass of one micro-batch."""


def check_divisible(engine: Engine, micro_batches: int, to_split: int, in_all: int) -> None:
    """For a run's first batch, with the most rows that a rank splits. A later one may just be short.

    One sample to a row, as with many ranks and a small batch, is as far as any batch can be split.
    """
    if to_split != 1:
        return
    samples = engine.state.dp_group.exchange(engine.last_split.samples, "backward()")
    if None in samples or sum(samples) > in_all:
        raise UsageError(
            f"micro_batches={micro_batches} splits a batch by its rows, and this one has a single row, as a "
            "packed batch does. Pack the samples into several rows, or drop micro_batches= and save memory "
            "with recompute=True or a smaller batch."
        )


def accumulate(
    engine: EagerEngine, micro_batches: Sequence[MicroBatchForward | None], loss_scale: float
) -> LossAccumulator:
    """Accumulates the gradient of a weighted mean whose total weight is known only at the end.

    Runs each micro-batch forward and backward. Every rank has as many, and an empty one is None. All but the
    last are divided by an estimate of the total weight, and corrected once it is known.
    """
    context, accumulator, total = engine.context, LossAccumulator(), 0.0
    if len(micro_batches) > 1:
        context.state.gradients.stash_grads()
    for index, micro_batch in enumerate(micro_batches, 1):
        loss, local_loss = micro_batch() if micro_batch else (None, None)
        for rank, theirs in enumerate(context.scheduler.barrier(local_loss)):
            accumulator.add(rank, [theirs] if theirs else [])
        last = index == len(micro_batches)
        if last:
            for each in (context, *context.nested_models):
                each.state.gradients.unstash_grads(total / accumulator.weight if total else 1.0)
        total = accumulator.weight if last else total or accumulator.weight * len(micro_batches)

        # Gradients that stay unsharded anyway are reduced once, after the last micro-batch.
        for each in (context, *context.nested_models):
            each.reduce_early = not each.deferring and (last or each.state.reduces_each_micro_batch)
        if loss is not None and local_loss is not None:
            _backward(engine, loss, local_loss, local_loss.weight / (total or 1), loss_scale)
        if context.reduce_early:
            context.reduce_the_rest()
    return accumulator


def _backward(
    engine: EagerEngine, loss: Tensor, local_loss: LocalLoss, fraction: float, loss_scale: float
) -> None:
    context = engine.context
    # Rows that count for nothing themselves still move the other ranks' losses, through BatchNorm.
    sums = [each for model in (context, *context.nested_models) for each in model.norms.take_sums()]
    context.grad_scale = 1 / loss_scale if fraction or sums else 0.0
    if sums and not fraction and not (loss.requires_grad and math.isfinite(local_loss.value)):
        torch.autograd.backward(sums, [torch.zeros_like(each) for each in sums])
    elif loss.requires_grad:
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * (fraction * loss_scale)
        if engine.unreduced is not None:
            engine.unreduced.watch(scaled)
        try:
            scaled.backward()
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            raise UsageError(
                "Part of the loss has been through backward already. Leave loss.backward() out of loss_fn, "
                "since run.backward calls it, and detach what an earlier step computed."
            ) from None
    elif fraction:
        raise UsageError(
            "The loss depends on no trainable parameter. Unfreeze one, call run.backward outside "
            "torch.no_grad(), and return the loss without .detach() or .item()."
        )
    for model in (context, *context.nested_models):
        model.norms.take_sums()  # Those of blocks that were recomputed.


# --- Steps ---


class EagerSteps:
    """Each rank runs `loss_fn` on its own rows of the batch."""

    def __init__(
        self, engine: EagerEngine, micro_batches: int, randomness: Randomness, watches_norms: bool
    ) -> None:
        self.engine, self.compute_dtype = engine, engine.context.compute_dtype
        self._context, self._state = engine.context, engine.state
        self._micro_batches, self._randomness = micro_batches, randomness
        self._watches_norms, self._warned = watches_norms, False

    @property
    def plan(self) -> Plan:
        return self._state.plan

    def backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> LossAccumulator:
        if self._micro_batches > 1 and not self._randomness.calls["backward"]:
            rows = self._state.dp_group.exchange(count_rows(batch), "backward()")
            check_divisible(self.engine, self._micro_batches, max(rows), sum(rows))
        with self.engine.running("backward()", collect=True), self._randomness.stream("backward"):
            accumulator = accumulate(self.engine, self._split(loss_fn, batch), loss_scale)
        for state in (each.state for each in (self._context, *self._context.nested_models)):
            state.broadcast_buffers(
                root=accumulator.first_rank
                if state.in_local_sgd_phase == self._state.in_local_sgd_phase
                else 0
            )
            if state.replica_sync:
                state.replica_sync.count_work(accumulator.weight)
        return accumulator

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> LossAccumulator:
        with evaluating(self._state.model), self._inference("evaluate()"):
            local_losses = [
                micro_batch()[1]
                for batch in batches
                for micro_batch in self._split(loss_fn, batch)
                if micro_batch
            ]
            everyones = self._context.scheduler.barrier(local_losses)
        accumulator = LossAccumulator()
        for rank, theirs in enumerate(everyones):
            accumulator.add(rank, theirs)
        return accumulator

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        rows, device = count_rows(batch), self._state.device
        with self._inference("predict()"), self._context.forward():
            result = fn(self._state.model, to_device(batch, device)) if rows else None
        return join_results(self._state.axes.everyone, result, rows, device)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._context.deferring = self._context.deferring, self._state.dp_group.world_size > 1
        try:
            yield
        finally:
            self._context.deferring = before

    def _split(self, loss_fn: LossFn, batch: Any) -> list[MicroBatchForward | None]:
        """The forward pass of each micro-batch, or None for one that has no rows on this rank."""
        batch = to_device(batch, self._state.device)
        total = count_rows(batch)

        def forward(rows: range) -> tuple[Tensor, LocalLoss]:
            with self._context.forward():
                own = batch if len(rows) == total else take_rows(batch, rows)
                watches = self._watches_norms and not self.engine.suspended
                watcher = NormWatcher(self._state.model) if watches else None
                measured = measure_loss(loss_fn, self._state.model, own, len(rows), watcher)
            if watcher and watcher.saw_one and not self._warned:
                self._warned = True  # The watch goes on, since another mode would compile blocks anew.
                warn_of_stray_norm()
            return measured

        row_ranges = (split_rows(total, self._micro_batches, index) for index in range(self._micro_batches))
        return [functools.partial(forward, rows) if rows else None for rows in row_ranges]

    @contextlib.contextmanager
    def _inference(self, label: str) -> Iterator[None]:
        with self.engine.running(label, collect=False), self._randomness.stream(label), torch.no_grad():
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
