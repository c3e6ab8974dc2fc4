"""`Run`'s steps under a data-parallel strategy, where each rank runs `loss_fn` on its own rows."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.data.rows import count_rows, deal, take_rows, to_device
from shardwise.drivers.hooks import HookDriver
from shardwise.plan import Plan
from shardwise.run.accumulation import Part, accumulate, check_divisible
from shardwise.run.joining import join_results
from shardwise.run.loss import LossFn, Report, Tally, measure
from shardwise.run.randomness import Randomness
from shardwise.run.stray_norms import NormWatcher, warn_of_stray_norm


class EagerSteps:
    def __init__(
        self, driver: HookDriver, micro_batches: int, randomness: Randomness, watches_norms: bool
    ) -> None:
        self.driver, self.compute_dtype = driver, driver.passes.compute_dtype
        self._passes, self._store = driver.passes, driver.store
        self._micro_batches, self._randomness = micro_batches, randomness
        self._watches_norms, self._warned = watches_norms, False

    @property
    def plan(self) -> Plan:
        return self._store.plan

    def backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> Tally:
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

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> Tally:
        with evaluating(self._store.model), self._inference("evaluate()"):
            reports = [part()[1] for batch in batches for part in self._split(loss_fn, batch) if part]
            everyones = self._passes.turns.meet(reports)
        tally = Tally()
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

        def forward(rows: range) -> tuple[Tensor, Report]:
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
