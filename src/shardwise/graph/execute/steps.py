"""`Run`'s steps under a graph strategy, which computes `loss_fn` of the global batch itself."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._torch.autograd import accumulation_hooks, gradient_hooks, leaves_behind
from shardwise.data.rows import split_rows
from shardwise.eager.steps import check_divisible, evaluating
from shardwise.engine.gathered import unsharded_model
from shardwise.engine.loss import LossAccumulator, LossFn, measure_loss
from shardwise.engine.rng import Randomness
from shardwise.errors import CaptureError, ShardwiseWarning, UsageError
from shardwise.graph.execute import plan_cache
from shardwise.graph.execute.engine import GraphEngine
from shardwise.graph.execute.global_batch import GlobalBatch
from shardwise.graph.execute.graph_cache import CachedCall, GraphCache, splits_classes
from shardwise.graph.execute.micro_batches import Checksums, Execution
from shardwise.graph.execute.plan_cache import CachedPlan
from shardwise.graph.ir import StepIR
from shardwise.graph.ir.batch_dim import adds_up
from shardwise.plan import Plan
from shardwise.plan.presets import StrategySpec
from shardwise.planner.request import Request
from shardwise.planner.workload import Workload, aliases_of

_log = logging.getLogger(__name__)

_DOUBT = (
    "The rows of a batch may interact in this step, or its loss may not be their mean, "
    "or a parameter's hook may need the whole gradient, so it is not split into micro-batches. "
    "Pass micro_batches= to split it all the same."
)


class GraphSteps:
    def __init__(
        self,
        engine: GraphEngine,
        strategy: StrategySpec | Plan,
        request: Request,
        optimizers: Sequence[Optimizer],
        compute_dtype: torch.dtype | None,
        randomness: Randomness,
    ) -> None:
        self.engine, self.compute_dtype = engine, compute_dtype
        self._state, self._comm, self._model = engine.state, engine.comm, engine.state.model
        self._strategy, self._request, self._optimizers = strategy, request, list(optimizers)
        self._randomness = randomness
        self._graph_cache = GraphCache(self._model, self._state.device, compute_dtype)
        self._checksums = Checksums()
        self._cached_plan: CachedPlan | None = None
        """The plan in force, or until there is one, that of the checkpoint that was loaded."""

    @property
    def plan(self) -> Plan | None:
        return self.engine.plan

    def backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> LossAccumulator:
        with self.engine.running("backward()"):
            global_batch = self._join(batch, "backward()")
            _check_trainable(self._model, global_batch)
            if (count := self._request.micro_batches or 1) > 1 and not self._randomness.calls["backward"]:
                check_divisible(self.engine, count, global_batch.rows, global_batch.rows)
            if (drift := self._state.drift).is_due(self._comm):
                drift.check(
                    self._comm, self._comm.exchange(drift.report(self._comm, is_due=True), "backward()")
                )
            execution = self._prepare(loss_fn, global_batch, gradients=True)
            return execution.backward(self._randomness.key("backward"), loss_scale)

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> LossAccumulator:
        """A rank that has run out of batches goes on with no rows."""
        accumulator, source = LossAccumulator(), iter(batches)
        with self.engine.running("evaluate()"):
            while True:
                global_batch = GlobalBatch(self._comm, next(source, None), self._state.device, "evaluate()")
                if not global_batch.exists:
                    return accumulator
                accumulator.add(0, self._evaluate(loss_fn, global_batch) if global_batch.rows else [])

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        global_batch = self._join(batch, "predict()")
        if self.plan is None or self.engine.suspended:
            _log.info("predict runs on the unsharded model")
            with unsharded_model(self.engine, "predict()"), self._eagerly("predict()"):
                return fn(self._model, global_batch.joined())
        with self.engine.running("predict()"):
            call = self._graph_cache.find(fn, gradients=False)
            execution = Execution(self.engine, self.plan, call, global_batch, 1, self._checksums)
            return execution.predict(self._randomness.key("predict()"))

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A program reduces its gradients as it goes. The result is the same."""
        return contextlib.nullcontext()

    def state_dict(self) -> dict[str, Any] | None:
        return asdict(self._cached_plan) if self._cached_plan else None

    def load_state_dict(self, mutable_inputs: dict[str, Any] | None) -> None:
        if self.plan is None:
            self._cached_plan = CachedPlan(**mutable_inputs) if mutable_inputs else None

    def _evaluate(self, loss_fn: LossFn, global_batch: GlobalBatch) -> list[Any]:
        if self.engine.suspended:
            with evaluating(self._model), self._eagerly("evaluate()"):
                return [measure_loss(loss_fn, self._model, global_batch.joined(), global_batch.rows)[1]]
        if self.plan is None:
            # The plan is to serve for training too, if this function can be differentiated.
            with contextlib.suppress(CaptureError), torch.enable_grad():
                self._planned(self._graph_cache.find(loss_fn, gradients=True), global_batch)
        with evaluating(self._model):
            execution = self._prepare(loss_fn, global_batch, gradients=False)
            return execution.evaluate(self._randomness.key("evaluate()"))

    @contextlib.contextmanager
    def _eagerly(self, kind: str) -> Iterator[None]:
        """For a model that is unsharded. Every rank then computes the same."""
        dtype = self.compute_dtype
        lowered = torch.autocast(self._state.device.type, dtype) if dtype else contextlib.nullcontext()
        with torch.no_grad(), lowered, self._randomness.stream(kind, alike=True):
            yield

    def _join(self, batch: Any, label: str) -> GlobalBatch:
        global_batch = GlobalBatch(self._comm, batch, self._state.device, label)
        if not global_batch.rows:
            raise UsageError(f"No rank had a row for {label}. Pass a batch that is not empty.")
        return global_batch

    def _prepare(self, loss_fn: LossFn, global_batch: GlobalBatch, *, gradients: bool) -> Execution:
        call = self._graph_cache.find(loss_fn, gradients)
        plan = self._planned(call, global_batch)
        if self._cached_plan and gradients:
            self._cached_plan.elements = max(self._cached_plan.elements, global_batch.elements)
        count = min(
            self._request.micro_batches or self._exact_micro_batches(plan, call, global_batch),
            global_batch.rows,
        )
        return Execution(self.engine, plan, call, global_batch, count, self._checksums)

    def _planned(self, call: CachedCall, global_batch: GlobalBatch) -> Plan:
        if self.plan:
            return self.plan
        plan = self._strategy
        if isinstance(plan, StrategySpec):
            call.graph(
                global_batch.meta_batch(range(global_batch.rows))
            )  # On every rank, so that all raise if it cannot be.
            common, workload = list(call.entry.graphs), functools.partial(self._workload, call, global_batch)
            self._cached_plan = plan_cache.find_plan(
                self._comm,
                self._state.device,
                plan,
                self._request,
                workload,
                global_batch.elements,
                self._cached_plan,
            )
            plan = self._cached_plan.read()
            call.entry.graphs[:] = common  # The solving rank's own would make its later choices differ.
        with torch.inference_mode(False):  # A first call in that mode must leave a model that can train.
            self.engine.apply_plan(plan)
        return plan

    def _workload(self, call: CachedCall, global_batch: GlobalBatch, split_classes: bool) -> Workload:
        def ir_at(rows: int) -> StepIR:
            return call.ir(
                global_batch.meta_batch(range(rows)), split_classes, steady=global_batch.rows % rows == 0
            )

        return Workload(
            ir_at, global_batch.rows, aliases_of(self._model), plan_cache.states_kept(self._optimizers)
        )

    def _exact_micro_batches(self, plan: Plan, call: CachedCall, global_batch: GlobalBatch) -> int:
        """The planner's number was exact for the function that it saw. It must be shown to be for each."""
        if (plan.micro_batches == 1 and not plan.cuts) or global_batch.rows == 1:
            return 1
        entry = call.entry
        if (form := global_batch.form(entry.reads_labels)) not in (known := entry.micro_batches):
            is_exact = self._is_divisible(plan, call, global_batch)
            form = global_batch.form(entry.reads_labels)  # Judging may have captured the first graph.
            known[form] = plan.micro_batches if is_exact else 1
            if entry.gradients and not is_exact:
                warnings.warn(_DOUBT, ShardwiseWarning, stacklevel=1)
        return known[form]

    def _is_divisible(self, plan: Plan, call: CachedCall, global_batch: GlobalBatch) -> bool:
        workload = self._workload(call, global_batch, splits_classes(plan))
        # A hook would see each micro-batch's gradient, and need not be linear.
        has_hooks = call.entry.gradients and any(map(gradient_hooks, self._model.parameters()))
        if has_hooks or not workload.divisible:
            return False
        count = min(plan.micro_batches, global_batch.rows)
        first = global_batch.meta_batch(split_rows(global_batch.rows, count, 0))
        return adds_up(
            *workload.at(1), call.ir(first, splits_classes(plan), steady=global_batch.rows % count == 0)
        )


def _check_trainable(model: nn.Module, global_batch: GlobalBatch) -> None:
    for name, parameter in model.named_parameters():
        if accumulation_hooks(parameter):
            raise UsageError(
                f"{name} has a post-accumulate-grad hook, which a graph would never call. "
                "Remove it, and do its work after run.backward."
            )
    for path, (tensor, has_rows) in global_batch.tensors().items():
        if has_rows and any(isinstance(leaf, nn.Parameter) for leaf in leaves_behind(tensor)):
            raise UsageError(
                f"{path} was computed from parameters, which would get only this rank's part of their "
                "gradient. Put them in the model and compute it inside loss_fn, or detach it."
            )
