"""`Run.backward`, `evaluate` and `predict` under a data-parallel strategy."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tree import map_with_path
from shardwise.data.rows import count_rows, take_rows, to_device
from shardwise.eager.batch_norm import NormWatcher, warn_of_stray_norm
from shardwise.eager.engine import EagerEngine
from shardwise.engine.base import Engine, TrainingState
from shardwise.engine.batch_tensor import BatchTensor, global_tensors
from shardwise.engine.gather import join_results
from shardwise.engine.loss import LocalLoss, LossAccumulator, LossFn, as_loss, local_loss_of, measure_loss
from shardwise.engine.rng import Randomness
from shardwise.errors import UsageError
from shardwise.layout import ShardSpec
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
    last are divided by an estimate of the total weight, and corrected once it is known: see
    [Note: late scaling].
    """
    accumulator, total = LossAccumulator(), 0.0
    if len(micro_batches) > 1:
        engine.state.gradients.stash_grads()
    for index, micro_batch in enumerate(micro_batches, 1):
        loss, local_loss = micro_batch() if micro_batch else (None, None)
        for rank, theirs in enumerate(engine.exchange(local_loss)):
            accumulator.add(rank, [theirs] if theirs else [])
        is_last = index == len(micro_batches)
        for each in engine.engines if is_last else ():
            each.state.gradients.unstash_grads(total / accumulator.weight if total else 1.0)
        total = accumulator.weight if is_last else total or accumulator.weight * len(micro_batches)
        fraction = local_loss.weight / (total or 1) if local_loss else 0.0
        engine.backward(loss, fraction, loss_scale, is_last=is_last)
    return accumulator


# --- Steps ---


class EagerSteps:
    """Each rank runs `loss_fn` on its own rows of the batch, or all run it together on global tensors."""

    def __init__(
        self, engine: EagerEngine, plan: Plan, micro_batches: int, randomness: Randomness, watches_norms: bool
    ) -> None:
        self.engine, self.plan, self.compute_dtype = engine, plan, engine.compute_dtype
        self._state = engine.state
        self._micro_batches, self._randomness = micro_batches, randomness
        self._watches_norms, self._warned = watches_norms, False

    def backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> LossAccumulator:
        is_global = bool(global_tensors(batch))
        if self._micro_batches > 1 and is_global:
            raise UsageError(
                "The rows of a global batch may interact, so it cannot be split into micro-batches. Drop "
                "micro_batches= and save memory with recompute=True, or pass run.local(batch)."
            )
        if self._micro_batches > 1 and not self._randomness.calls["backward"]:
            rows = self._state.dp_group.exchange(count_rows(batch), "backward()")
            check_divisible(self.engine, self._micro_batches, max(rows), sum(rows))
        with (
            self.engine.running("backward()", TrainingState.FORWARD_BACKWARD),
            self._randomness.stream("backward", alike=is_global),
        ):
            forwards = (
                [self._global(loss_fn, batch, counts=False)] if is_global else self._split(loss_fn, batch)
            )
            accumulator = accumulate(self.engine, forwards, loss_scale)
            engines = self.engine.engines
        for engine in engines:
            engine.gather_buffers()
            state = engine.state
            has_same_ranks = state.in_local_sgd_phase == self._state.in_local_sgd_phase
            state.broadcast_buffers(root=accumulator.first_rank if has_same_ranks else 0)
            if state.replica_sync:
                state.replica_sync.count_work(accumulator.weight)
        return accumulator

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> LossAccumulator:
        with evaluating(self._state.model), self._inference("evaluate()"):
            local_losses = []
            for batch in batches:
                if global_tensors(batch):
                    with self._randomness.stream("evaluate()", alike=True):
                        _, local_loss = self._global(loss_fn, batch, counts=True)()
                    local_losses += [] if self._state.axes.everyone.rank else [local_loss]
                else:
                    local_losses += [forward()[1] for forward in self._split(loss_fn, batch) if forward]
            everyones = self.engine.exchange(local_losses)
        accumulator = LossAccumulator()
        for rank, theirs in enumerate(everyones):
            accumulator.add(rank, theirs)
        return accumulator

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        if global_tensors(batch):
            with self._inference("predict()", alike=True), self.engine.forward():
                result = fn(self._state.model, batch)
                return map_with_path(
                    lambda _, x: x.full_tensor() if isinstance(x, BatchTensor) else x, result, ""
                )
        rows, device = count_rows(batch), self._state.device
        with self._inference("predict()"), self.engine.forward():
            result = fn(self._state.model, to_device(batch, device)) if rows else None
        return join_results(self._state.axes.everyone, result, rows, device)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self.engine.no_sync()

    def _global(self, loss_fn: LossFn, batch: Any, *, counts: bool) -> MicroBatchForward:
        """The forward pass of a global batch, whose loss every rank gets. Only to weight one batch against
        another must it count the targets."""
        model, rows = self._state.model, max(global_tensors(batch)[0].shape[:1], default=1)

        def forward() -> tuple[Tensor, LocalLoss]:
            with self.engine.forward():
                if counts:
                    return measure_loss(loss_fn, model, batch, rows)
                result = loss_fn(model, batch)
            return as_loss(result).value, local_loss_of(result, rows, None, [])

        return forward

    def _split(self, loss_fn: LossFn, batch: Any) -> list[MicroBatchForward | None]:
        """The forward pass of each micro-batch, or None for one that has no rows on this rank."""
        batch = to_device(batch, self._state.device)
        total = count_rows(batch)

        def forward(rows: range) -> tuple[Tensor, LocalLoss]:
            with self.engine.forward():
                own = batch if len(rows) == total else take_rows(batch, rows)
                watches = self._watches_norms and not self.engine.is_gathered
                watcher = NormWatcher(self._state.model) if watches else None
                measured = measure_loss(loss_fn, self._state.model, own, len(rows), watcher)
            if watcher and watcher.saw_one and not self._warned:
                self._warned = True  # The watch goes on, since another mode would compile blocks anew.
                warn_of_stray_norm()
            return measured

        row_ranges = ShardSpec.balanced(total, self._micro_batches).ranges
        return [functools.partial(forward, rows) if rows else None for rows in row_ranges]

    @contextlib.contextmanager
    def _inference(self, label: str, *, alike: bool = False) -> Iterator[None]:
        with (
            self.engine.running(label, TrainingState.FORWARD),
            self._randomness.stream(label, alike=alike),
            torch.no_grad(),
        ):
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
