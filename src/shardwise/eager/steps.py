"""`Run.backward`, `evaluate` and `predict` under a data-parallel strategy."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise._torch.tree import leaves_by_path, map_with_path
from shardwise.data.rows import count_rows, has_rows, take_rows, to_device
from shardwise.eager.engine import EagerEngine
from shardwise.eager.micro_batches import MicroBatches
from shardwise.eager.repeat_check import RepeatCheck
from shardwise.engine.base import Engine, TrainingState, evaluating, single_row_error
from shardwise.engine.batch_group import BatchGroup
from shardwise.engine.batch_size import BatchSize, named_tensors
from shardwise.engine.batch_split import BatchSplitter
from shardwise.engine.batch_tensor import (
    BatchTensor,
    global_tensors,
    group_of,
    shard_spec,
    term_of_sum,
)
from shardwise.engine.gather import join_results
from shardwise.engine.loss import (
    DeviceLossAccumulator,
    GlobalLoss,
    LocalLoss,
    Loss,
    LossAccumulator,
    LossFn,
    MeanCounter,
    Number,
    StepLoss,
    as_loss,
    local_loss_of,
    measure_loss,
    unless_zero,
)
from shardwise.engine.rng import Randomness, agree_on_generators
from shardwise.errors import UsageError
from shardwise.layout import ShardSpec
from shardwise.plan import Plan

if TYPE_CHECKING:
    from shardwise.eager.row_check import RowCheck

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
        raise single_row_error(micro_batches)


def _check_one_row_is_one_sample(micro_batches: int, rows: ShardSpec, samples: int) -> None:
    if max(rows.sizes) <= 1 and (rows.length < samples or rows.length == 1):
        raise single_row_error(micro_batches)


def accumulate(
    engine: EagerEngine, micro_batches: Sequence[MicroBatchForward | None], loss_scale: float
) -> LossAccumulator:
    """Accumulates the gradient of a weighted mean whose total weight is known only at the end.

    Runs each micro-batch forward and backward. Every rank has as many, and an empty one is None. All but the
    last are divided by an estimate of the total weight, and corrected once it is known: see
    [Note: late scaling].
    """
    accumulator = DeviceLossAccumulator(engine.state.dp_group, engine.state.device)
    total: Number = 0.0
    if len(micro_batches) > 1:
        engine.state.gradients.stash_grads()
    for index, micro_batch in enumerate(micro_batches, 1):
        stored = engine.state.gradients.stored_versions()
        loss, local_loss = micro_batch() if micro_batch else (None, None)
        has_edited = engine.state.gradients.stored_versions() != stored
        everyones = engine.exchange([local_loss and local_loss.without_tensors(), has_edited])
        if len({theirs for _, theirs in everyones}) > 1:
            raise UsageError(
                "loss_fn clears or changes gradients on only some ranks, as happens when one has no rows and "
                "skips it. Call zero_grad() before run.backward."
            )
        accumulator.add_micro_batch(local_loss, [theirs for theirs, _ in everyones])
        is_last, weight = index == len(micro_batches), accumulator.total_weight
        if is_last:
            correction = unless_zero(total / unless_zero(weight, 1.0), 1.0) if index > 1 else 1.0
            for each in engine.engines:
                each.state.gradients.unstash_grads(correction)
        total = weight if is_last else unless_zero(total, weight * len(micro_batches))
        fraction = _fraction(local_loss, total, parts=len(everyones) * len(micro_batches))
        engine.backward(loss, fraction, loss_scale, is_last=is_last)
    return accumulator


def _fraction(local_loss: LocalLoss | None, total: Number, *, parts: int) -> Number:
    """The host knows it if it is nothing, or everything."""
    if local_loss is None or not (isinstance(local_loss.weight, Tensor) or local_loss.weight):
        return 0.0
    return 1.0 if parts == 1 else local_loss.weight / unless_zero(total, 1.0)


# --- Steps ---


class EagerSteps:
    """All ranks run `loss_fn` together on a global batch, or with `batch="local"` each on its own rows."""

    def __init__(
        self, engine: EagerEngine, plan: Plan, micro_batches: int, randomness: Randomness, *, is_global: bool
    ) -> None:
        self.engine, self.plan, self.compute_dtype = engine, plan, engine.compute_dtype
        self.is_global = is_global
        self.splitter = BatchSplitter(engine, has_micro_batches=is_global and micro_batches > 1)
        self.last_size = BatchSize()
        """That of the last `backward`'s batch."""
        self._state, self._comm = engine.state, engine.state.axes.everyone
        self._micro_batches, self._randomness = micro_batches, randomness
        self._row_check: RowCheck | None = None
        self._has_checked_rows = False
        self._repeat_check = RepeatCheck(engine.is_in_a_model)

    def check_rows_once(self, *, allows_norms: bool) -> None:
        """In the first training step that has several rows."""
        from shardwise.eager.row_check import RowCheck  # The rules take a while to import.

        self._row_check = RowCheck(allows_norms=allows_norms)

    def note_own_rows(self, batch: Any, samples: int | None) -> None:
        """For a batch of this rank's rows that `run.batches` is about to yield."""
        self.splitter.note_samples(batch, samples)
        if self._row_check and samples and self._state.model.training:
            self._begin_row_check(batch, samples)

    def end_row_check(self) -> None:
        if self._row_check:
            self._has_checked_rows |= self._row_check.is_on
            self._row_check.end()

    def measure(self, batch: Any, samples: int | None = None, *, is_own: bool | None = None) -> BatchSize:
        """By default plain tensors are this rank's own rows, unless all the script's batches are global."""
        named = named_tensors(batch)
        tensors = [each for _, each in named if isinstance(each, BatchTensor)]
        rows = next(filter(None, map(shard_spec, tensors)), None)
        if is_own is None:
            is_own = not tensors and (
                self.engine.double_counts.has_own_rows or not self.engine.has_global_batches
            )
        samples = samples or self.splitter.samples_of(tensors or [each for _, each in named])
        size = BatchSize.of(
            [(name, each.dtype, each.shape) for name, each in named],
            samples or (rows.length if rows else len(named[0][1]) if named else 0),
            rows.sizes[self._comm.rank] / rows.length if rows and rows.length else 1.0,
        )
        return size.on_each_of(self._comm.world_size) if is_own else size

    def backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> StepLoss:
        if self.is_global or global_tensors(batch):
            with self._as_global(batch, "run.backward") as batch:
                return self._global_backward(loss_fn, batch, loss_scale)
        if self._micro_batches > 1 and not self._randomness.calls["backward"]:
            rows = self._state.dp_group.exchange(count_rows(batch), "backward()")
            check_divisible(self.engine, self._micro_batches, max(rows), sum(rows))
        forwards, self.last_size = self._local_forwards(loss_fn, batch), self.measure(batch, is_own=True)
        if self.engine.overrides.needs_rows_on_all_ranks and not all(
            self._state.dp_group.exchange(all(forwards), "backward()")
        ):
            raise UsageError(
                "BatchNorm with global statistics needs every rank to call it, and a rank without rows skips "
                "loss_fn. Drop batch='local', or pass batch_norm='local'."
            )
        with (
            self.engine.running("backward()", TrainingState.FORWARD_BACKWARD),
            self._randomness.stream("backward"),
        ):
            accumulator, engines = accumulate(self.engine, forwards, loss_scale), self.engine.engines
        return self._after_backward(accumulator, engines)

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> LossAccumulator:
        """Without `batch="local"`, a rank that has run out of batches goes on with no rows."""
        accumulator = LossAccumulator()
        with evaluating(self._state.model), self.inference("evaluate()", is_global=self.is_global):
            if self.is_global:
                for batch in self._until_all_end(batches):
                    with self._as_global(batch, "run.evaluate") as batch:
                        accumulator.add(0, [] if batch is None else [self._global_loss(loss_fn, batch)])
                return accumulator
            local_losses = []
            for batch in batches:
                if global_tensors(batch):
                    accumulator.add(0, [self._global_loss(loss_fn, batch)])
                else:
                    local_losses += [
                        each()[1].read() for each in self._local_forwards(loss_fn, batch) if each
                    ]
            for rank, theirs in enumerate(self.engine.exchange(local_losses)):
                accumulator.add(rank, theirs)
        return accumulator

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        if self.is_global or global_tensors(batch):
            with (
                self._as_global(batch, "run.predict") as batch,
                self.inference("predict()", is_global=True),
                self.engine.forward(),
            ):
                if batch is None:
                    raise UsageError("No rank had a row to predict for. Pass a batch that is not empty.")
                return map_with_path(_whole, fn(self._state.model, batch), "")
        rows, device = count_rows(batch), self._state.device
        with self.inference("predict()", is_global=False), self.engine.forward():
            result = fn(self._state.model, to_device(batch, device)) if rows else None
        return join_results(self._comm, result, rows, device)

    def _after_backward(self, loss: StepLoss, engines: list[EagerEngine]) -> StepLoss:
        for engine in engines:
            engine.gather_buffers()
            state = engine.state
            has_same_ranks = state.in_local_sgd_phase == self._state.in_local_sgd_phase
            engine.broadcast_buffers(root=loss.first_rank if has_same_ranks else 0)
            if state.replica_sync:
                state.replica_sync.count_work(loss.weight)
        return loss

    @contextlib.contextmanager
    def inference(self, label: str, *, is_global: bool) -> Iterator[None]:
        stream = self._randomness.shared_stream if is_global else self._randomness.stream
        with self.engine.running(label, TrainingState.FORWARD), stream(label), torch.no_grad():
            yield

    # --- Global batches ---

    @contextlib.contextmanager
    def _as_global(self, batch: Any, caller: str) -> Iterator[Any]:
        """Joins the ranks' own rows, to None if there are none.

        The generators may be what makes those rows differ, so the ranks share the first one's only meanwhile.
        """
        if self.splitter.is_global(batch):
            yield batch if global_tensors(batch) else to_device(batch, self._state.device)
            return
        batch = self.splitter.join(batch, caller)
        take_back = agree_on_generators(self._comm, self._state.device, caller)
        try:
            yield batch
        finally:
            take_back()

    def _until_all_end(self, batches: Iterable[Any]) -> Iterator[Any]:
        source = iter(batches)
        while True:
            self.engine.wait_for_all()  # Fetching a global batch takes collectives of its own.
            batch = next(source, None)
            if all(self.engine.exchange(batch is None)):
                return
            yield batch

    def _global_backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> StepLoss:
        if batch is None:
            self.last_size = BatchSize()
            return LossAccumulator()
        samples = self._samples_in(batch)
        self.last_size = self.measure(batch, samples, is_own=False)
        model, engine, results = self._state.model, self.engine, []
        with (
            engine.running("backward()", TrainingState.FORWARD_BACKWARD),
            self._randomness.shared_stream("backward"),
        ):
            micro_batches = self._micro_batches_of(batch, is_training=True)
            for group, copied, is_last in micro_batches.calls(loss_fn, batch, is_training=True):
                engine.note_global_call()
                if group.parts > 1:
                    engine.scale_after_reducing(1 / (loss_scale * group.parts))
                with engine.forward():
                    loss = as_loss(loss_fn(model, copied))
                results.append(_terms_of(loss, group))
                with micro_batches.collecting_gradients(loss.value):
                    engine.backward(loss.value, 1.0, loss_scale, is_last=is_last, terms=group.parts)
            engines = engine.engines
        return self._after_backward(GlobalLoss(_sum_of(results), samples), engines)

    def _global_loss(self, loss_fn: LossFn, batch: Any) -> LocalLoss:
        """Only to weight one batch against another must it count what the loss is the mean of."""
        results, samples = [], self._samples_in(batch)
        micro_batches = self._micro_batches_of(batch, is_training=False)
        for group, copied, _ in micro_batches.calls(loss_fn, batch, is_training=False):
            with self.engine.forward(), MeanCounter() as counter:
                loss = as_loss(loss_fn(self._state.model, copied))
            results.append(_terms_of(loss, group))
        counts = {name: counter.count_of(value) for name, value in (loss.metrics or {}).items()}
        targets, weighting_check = counter.weighting_of(loss.value, samples)
        return local_loss_of(_sum_of(results), samples, targets, weighting_check, counts).read()

    def _samples_in(self, batch: Any) -> int:
        if (samples := self.splitter.samples_in(batch)) is not None:
            return samples
        specs = filter(None, map(shard_spec, global_tensors(batch)))
        sized = (len(each) for each in leaves_by_path(batch, "").values() if has_rows(each))
        return next((spec.length for spec in specs), 0) or next(sized, 1)

    def _micro_batches_of(self, batch: Any, *, is_training: bool) -> MicroBatches:
        tensors = global_tensors(batch)
        whole = group_of(tensors[0]) if tensors else self.splitter.group
        rows = next(filter(None, map(shard_spec, tensors)), ShardSpec((0,)))
        if is_training and self._micro_batches > 1 and not self._randomness.calls["backward"] > 1:
            _check_one_row_is_one_sample(self._micro_batches, rows, self._samples_in(batch))
        count = min(self._micro_batches, max(rows.sizes))
        return MicroBatches(self.engine, self._repeat_check, whole, rows, count)

    # --- Each rank's own rows ---

    def _local_forwards(self, loss_fn: LossFn, batch: Any) -> list[MicroBatchForward | None]:
        """The forward pass of each micro-batch, or None for one that has no rows on this rank."""
        samples, batch = self.splitter.samples_in(batch), to_device(batch, self._state.device)
        total = count_rows(batch)
        if self._row_check:  # It begins again with each micro-batch.
            self._row_check.end()

        def forward(rows: range) -> tuple[Tensor, LocalLoss]:
            own = batch if len(rows) == total else take_rows(batch, rows)
            if samples in (None, total):
                self._begin_row_check(own, len(rows))
            try:
                with self.engine.forward():
                    return measure_loss(
                        loss_fn, self._state.model, own, len(rows) * (samples or total) / total
                    )
            finally:
                self.end_row_check()

        row_ranges = ShardSpec.balanced(total, self._micro_batches).ranges
        return [functools.partial(forward, rows) if rows else None for rows in row_ranges]

    def _begin_row_check(self, batch: Any, rows: int) -> None:
        if self._row_check and not self._has_checked_rows and rows > 1 and torch.is_grad_enabled():
            self._row_check.begin(batch, rows)


def _whole(_: str, value: Any) -> Any:
    return value.full_tensor() if isinstance(value, BatchTensor) else value


def _terms_of(loss: Loss, group: BatchGroup) -> Loss:
    """What one micro-batch adds to the loss, to its weight and to each metric."""

    def term(value: Any) -> Any:
        if isinstance(value, Tensor):
            return term_of_sum(value, group)
        return value * group.whole.parts / group.parts if isinstance(value, int | float) else value

    return Loss(term(loss.value), term(loss.weight), {k: term(v) for k, v in (loss.metrics or {}).items()})


def _sum_of(terms: Sequence[Loss]) -> Loss:
    def total(values: Iterable[Any]) -> Any:
        return functools.reduce(lambda a, b: None if a is None else a + b, values)

    metrics = {name: total((each.metrics or {})[name] for each in terms) for name in terms[0].metrics or {}}
    return Loss(total(each.value for each in terms), total(each.weight for each in terms), metrics)
