"""`Run`'s steps under a graph strategy, which computes `loss_fn` of the global batch itself.

A step takes a global batch or joins the ranks' rows, runs `loss_fn` to record its tape, and finds the graph
for that, the plan and the number of micro-batches. An `Execution` then computes the values.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from shardwise._torch.autograd import accumulation_hooks, leaves_behind
from shardwise.comm.communicator import compare, start_compare
from shardwise.engine.base import TrainingState, evaluating, single_row_error, while_tracing
from shardwise.engine.batch_size import BatchSize
from shardwise.engine.batch_split import BatchSplitter
from shardwise.engine.gathered import unsharded_model
from shardwise.engine.global_batch import GlobalBatch
from shardwise.engine.loss import (
    GlobalLoss,
    Loss,
    LossAccumulator,
    LossFn,
    as_loss,
    local_loss_of,
    measure_loss,
)
from shardwise.engine.rng import Randomness
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.fused_loss.heads import HeadSizes
from shardwise.graph.execute import plan_cache
from shardwise.graph.execute.engine import GraphEngine
from shardwise.graph.execute.execution import Checksums, Execution
from shardwise.graph.execute.graph_cache import GraphCache, GraphCall
from shardwise.graph.execute.plan_cache import CachedPlan
from shardwise.graph.execute.step_batch import StepBatch, check_dense
from shardwise.graph.ir import TARGETS, Weighting
from shardwise.graph.ir.micro_batches import Obstacle, RowCut
from shardwise.graph.ir.weighting import averaged
from shardwise.graph.trace.recording import Recording, StepRecorder
from shardwise.plan import Plan
from shardwise.plan.presets import StrategySpec
from shardwise.planner.request import Request
from shardwise.planner.workload import Workload, aliases_of
from shardwise.rules.call import describe_value, evaluate

_log = logging.getLogger(__name__)


class GraphSteps:
    def __init__(
        self,
        engine: GraphEngine,
        strategy: StrategySpec | Plan,
        request: Request,
        optimizers: Sequence[Optimizer],
        compute_dtype: torch.dtype | None,
        randomness: Randomness,
        heads: HeadSizes | None,
    ) -> None:
        self.engine, self.compute_dtype = engine, compute_dtype
        self._state, self._comm, self._model = engine.state, engine.comm, engine.state.model
        self._strategy, self._request, self._optimizers = strategy, request, list(optimizers)
        self._randomness = randomness
        self.is_global, self.splitter = True, BatchSplitter(engine, has_micro_batches=False)
        self.last_size = BatchSize()
        self.last_call: GraphCall | None = None
        """The batch's size and the graph of the last `backward`."""
        self._recorder = StepRecorder(self._model, self._state.device, heads)
        self._graph_cache = GraphCache(self._recorder.table, self._state.device)
        self._checksums = Checksums()
        self._cached_plan: CachedPlan | None = None
        """The plan for training, or until there is one, that of the checkpoint that was loaded."""
        self._is_provisional = False
        """Whether the plan in force was solved for an evaluation, and gives way to one for training."""
        self._warned_of: set[Obstacle] = set()

    @property
    def plan(self) -> Plan | None:
        return self.engine.plan

    def backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> GlobalLoss:
        with self.engine.running("backward()", TrainingState.FORWARD_BACKWARD):
            global_batch = self._join(batch, "backward()")
            _check_trainable(self._model, global_batch)
            count, is_first = self._request.micro_batches or 1, not self._randomness.calls["backward"]
            if is_first and count > 1 and global_batch.rows == 1 and self.splitter.samples_in(batch) != 1:
                raise single_row_error(count)
            self._check_drift()
            recording = self._record(loss_fn, global_batch, gradients=True)
            with recording.undoing_failure:
                loss, execution = (
                    as_loss(recording.result),
                    self._execution(recording, global_batch, cuts=True),
                )
                execution.backward(self._randomness.key("backward"), loss_scale)
            self.last_size, self.last_call = global_batch.size, execution.call
            return GlobalLoss(self._with_same_bits(loss), global_batch.samples)

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> LossAccumulator:
        """A rank that has run out of batches goes on with no rows."""
        accumulator, source = LossAccumulator(), iter(batches)
        with self.engine.running("evaluate()", TrainingState.FORWARD), evaluating(self._model):
            while True:
                global_batch, exists = self._step_batch(next(source, None), "evaluate()")
                if not exists:
                    return accumulator
                accumulator.add(0, [self._evaluate(loss_fn, global_batch)] if global_batch else [])

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        global_batch = self._join(batch, "predict()")
        if self.plan is None or self.engine.is_gathered:
            _log.info("predict runs on the unsharded model")
            with unsharded_model(self.engine, "predict()"), self.eagerly("predict()"):
                return fn(self._model, global_batch.joined())
        with self.engine.running("predict()", TrainingState.FORWARD):
            recording = self._record(fn, global_batch, gradients=False)
            with recording.undoing_failure:
                self._execution(recording, global_batch, cuts=False).forward(
                    self._randomness.key("predict()")
                )
            compare(self._comm, None, "the end of predict()")
            return recording.result

    def state_dict(self) -> dict[str, Any] | None:
        return asdict(self._cached_plan) if self._cached_plan else None

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        if self.plan is None or self._is_provisional:
            self._cached_plan = CachedPlan(**saved) if saved else None

    def _check_drift(self) -> None:
        drift, comm = self._state.drift, self._comm
        report = drift.is_due(comm) and drift.report(comm, is_due=True)
        drift.check(comm, start_compare(comm, report, "backward()") if report else None)

    def _evaluate(self, loss_fn: LossFn, global_batch: StepBatch) -> Sequence[Any]:
        if self.engine.is_gathered:
            with self.eagerly("evaluate()"):
                return measure_loss(loss_fn, self._model, global_batch.joined(), global_batch.samples)[
                    1
                ].read()
        recording = self._record(loss_fn, global_batch, gradients=False)
        with recording.undoing_failure:
            loss, execution = as_loss(recording.result), self._execution(recording, global_batch, cuts=True)
            names = {name: recording.output_of(value) for name, value in (loss.metrics or {}).items()}
            outputs = execution.forward(self._randomness.key("evaluate()"))
        call, samples = execution.call, global_batch.samples
        nodes = {"loss": call.graph.step.loss, **call.graph.step.extras}
        counts = {name: _elements_behind(nodes.get(output or ""), call) for name, output in names.items()}
        targets, check = _elements_behind(nodes["loss"], call), list[float]()
        if execution.ir.weighting is Weighting.COUNTED:
            targets = outputs[TARGETS].item()
        elif execution.ir.weighting is Weighting.MIXED:
            targets, check = None, [outputs[TARGETS].item() / samples]
        own = local_loss_of(loss, samples, targets, check, counts).read()
        last: Sequence[Any] = compare(self._comm, own, "the end of evaluate()")[-1]  # The same bits on all.
        return last

    def _with_same_bits(self, loss: Loss) -> Loss:
        """The last rank's loss and metrics. No rank has them before all have read the parameters."""
        metrics = dict(loss.metrics or {})
        names = [name for name, each in metrics.items() if isinstance(each, Tensor) and each.numel() == 1]
        scalars = cast(list[Tensor], [loss.value, *(metrics[name] for name in names)])
        own = torch.stack(
            [each.detach().to(self._state.device, torch.float64).reshape(()) for each in scalars]
        )
        if self._comm.rank < self._comm.world_size - 1:
            own.zero_()
        self._comm.all_reduce(own)
        value, *values = own.unbind()
        return Loss(value.to(loss.value.dtype), loss.weight, metrics | dict(zip(names, values, strict=True)))

    @contextlib.contextmanager
    def eagerly(self, kind: str) -> Iterator[None]:
        """For a model that is unsharded. Every rank then computes the same."""
        dtype = self.compute_dtype
        lowered = torch.autocast(self._state.device.type, dtype) if dtype else contextlib.nullcontext()
        with torch.no_grad(), lowered, self._randomness.stream(kind, alike=True):
            yield

    def _step_batch(self, batch: Any, label: str) -> tuple[StepBatch | None, bool]:
        """None if it has no rows, and whether any rank gave a batch."""
        comm, device = self._comm, self._state.device
        if batch is not None and (self.splitter.is_global(batch) or comm.world_size == 1):
            given = StepBatch(comm, batch, device, self.splitter.samples_in(batch))
            return given if given.rows else None, True
        check_dense(batch)
        joined = GlobalBatch(comm, batch, device, label)
        if not joined.rows:
            return None, joined.exists
        batch, own_rows = joined.with_own_rows()
        return StepBatch(comm, batch, device, joined.rows, own_rows), True

    def _join(self, batch: Any, label: str) -> StepBatch:
        if not (global_batch := self._step_batch(batch, label)[0]):
            raise UsageError(f"No rank had a row for {label}. Pass a batch that is not empty.")
        return global_batch

    def _record(self, function: Callable[..., Any], batch: StepBatch, *, gradients: bool) -> Recording:
        if self.compute_dtype:
            function = torch.autocast(self._state.device.type, self.compute_dtype)(function)
        meta_batch = batch.meta_batch()
        self._graph_cache.expect(batch.shapes)
        with while_tracing(lambda tensor: self._recorder.preview(tensor, batch.own_repeated)):
            return self._recorder.record(function, meta_batch, gradients=gradients)

    def _execution(self, recording: Recording, batch: StepBatch, *, cuts: bool) -> Execution:
        """With `cuts`, it may have several micro-batches."""
        call = self._graph_cache.find(recording.tape, self.engine.splits_classes)
        is_training = bool(call.graph.step.gradients)
        plan = self._planned(call, batch, is_training)
        if self._cached_plan and is_training:
            self._cached_plan.elements = max(self._cached_plan.elements, batch.elements)
        count = min(self._request.micro_batches or plan.micro_batches, batch.rows) if cuts else 1
        is_wanted = count > 1 or (
            is_training and plan.cuts and batch.rows > 1 and not self._request.micro_batches
        )
        cut = call.graph.cut(self.engine.splits_classes, batch.dims) if is_wanted else None
        if isinstance(cut, Obstacle) and is_training:  # An evaluation keeps no activations anyway.
            self._report(cut)
        micro_batches = (cut, count) if isinstance(cut, RowCut) and count > 1 else None
        return Execution(self.engine, call, recording, batch, micro_batches, self._checksums)

    def _report(self, obstacle: Obstacle) -> None:
        if obstacle.is_interaction and self._request.micro_batches:
            raise UsageError(
                f"{obstacle.reason}. Micro-batches would give another result than one device. Drop "
                "micro_batches= and save memory with recompute=True or a smaller batch."
            )
        if obstacle not in self._warned_of:
            self._warned_of.add(obstacle)
            warnings.warn(
                f"{obstacle.reason}, so the step is not split into micro-batches. It runs as one, which "
                "takes more memory, and leaves a pipeline's stages idle.",
                ShardwiseWarning,
                stacklevel=1,
            )

    def _planned(self, call: GraphCall, batch: StepBatch, is_training: bool) -> Plan:
        if self.plan and not (self._is_provisional and is_training):
            return self.plan
        if isinstance(plan := self._strategy, StrategySpec):
            found = self._find_plan(plan, call, batch, self._cached_plan if is_training else None)
            plan, self._is_provisional = found.read(), not is_training
            self._cached_plan = found if is_training else self._cached_plan
        self._graph_cache.forget_programs()
        with torch.inference_mode(False):  # A first call in that mode must leave a model that can train.
            self.engine.apply_plan(plan)
        return plan

    def _find_plan(
        self, strategy: StrategySpec, call: GraphCall, batch: StepBatch, earlier: CachedPlan | None
    ) -> CachedPlan:
        def workload(split_classes: bool) -> Workload:
            ir, states = (
                call.graph.ir(split_classes).at(call.symbols),
                plan_cache.states_kept(self._optimizers),
            )
            return Workload(lambda: ir, batch.rows, aliases_of(self._model), states, batch.dims)

        device = self._state.device
        return plan_cache.find_plan(
            self._comm, device, strategy, self._request, workload, batch.elements, earlier
        )


def _elements_behind(node: fx.Node | None, call: GraphCall) -> float | None:
    """Of how many elements a result is the mean, if it is one."""
    if (source := averaged(node)) is None:
        return None
    return int(evaluate(describe_value(source.meta["val"].numel()), call.sizes))


def _check_trainable(model: nn.Module, global_batch: StepBatch) -> None:
    for name, parameter in model.named_parameters():
        if accumulation_hooks(parameter):
            raise UsageError(
                f"{name} has a post-accumulate-grad hook, which a graph would never call. "
                "Remove it, and do its work after run.backward."
            )
    for path, tensor in global_batch.own_tensors().items():
        if any(isinstance(leaf, nn.Parameter) for leaf in leaves_behind(tensor)):
            raise UsageError(
                f"{path} was computed from parameters, which would get only this rank's part of their "
                "gradient. Put them in the model and compute it inside loss_fn, or detach it."
            )
