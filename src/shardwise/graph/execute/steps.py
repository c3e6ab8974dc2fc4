"""`Run`'s steps under a graph strategy, which computes `loss_fn` of the global batch itself.

`GraphSteps` takes a global batch or joins the ranks' rows, finds the plan and chooses the number of
micro-batches. An `Execution` then runs that one call: it delivers each micro-batch's inputs, runs the
programs and collects the results.
"""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._torch.autograd import accumulation_hooks, gradient_hooks, leaves_behind, version
from shardwise.eager.steps import evaluating, single_row_error
from shardwise.engine.base import TrainingState
from shardwise.engine.batch_split import BatchSplitter
from shardwise.engine.gathered import unsharded_model
from shardwise.engine.global_batch import GlobalBatch, checksum
from shardwise.engine.loss import LocalLoss, LossAccumulator, LossFn, local_loss_of, measure_loss
from shardwise.engine.rng import Randomness
from shardwise.errors import CaptureError, PlanError, ShardwiseWarning, UsageError
from shardwise.graph.execute import plan_cache
from shardwise.graph.execute.engine import GraphEngine
from shardwise.graph.execute.executor import MicroBatch, Scale
from shardwise.graph.execute.graph_cache import CachedCall, CachedGraph, Cut, GraphCache, splits_classes
from shardwise.graph.execute.micro_batches import Trial, checked_cut, proved_cut
from shardwise.graph.execute.plan_cache import CachedPlan
from shardwise.graph.execute.step_batch import StepBatch, check_dense
from shardwise.graph.ir import GRADIENT, TARGETS, UPDATE, StepIR, Weighting
from shardwise.graph.trace.result import Kind
from shardwise.layout import Replicate, ShardSpec
from shardwise.plan import Plan, stage_mesh
from shardwise.plan.presets import StrategySpec
from shardwise.planner.request import Request
from shardwise.planner.workload import Workload, aliases_of
from shardwise.state import model_checks
from shardwise.state.sharded_tensor import is_sharded

# --- Steps ---

_log = logging.getLogger(__name__)

_NOT_SPLIT = (
    "The rows of a batch may interact in this step, or its loss may not be their mean, "
    "or a parameter's hook may need the whole gradient, so it is not split into micro-batches. "
    "Pass micro_batches= to have that checked by values."
)
_NOT_SPLIT_AS_ASKED = (
    "Micro-batches cannot be shown to give one device's result for this step, so it runs as one, which takes "
    "more memory. Write the loss as sums and means over rows, or return sw.Loss(mean, weight=count), and "
    "remove any gradient hooks."
)
_FEWEST_TRIAL_ROWS = 4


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
        self.is_global, self.splitter = True, BatchSplitter(engine, has_micro_batches=False)
        self._graph_cache = GraphCache(
            self._model, self._state.device, compute_dtype, may_rescale=(request.micro_batches or 1) > 1
        )
        self._checksums = Checksums()
        self._cached_plan: CachedPlan | None = None
        """The plan in force, or until there is one, that of the checkpoint that was loaded."""

    @property
    def plan(self) -> Plan | None:
        return self.engine.plan

    def backward(self, loss_fn: LossFn, batch: Any, loss_scale: float) -> LossAccumulator:
        with self.engine.running("backward()", TrainingState.FORWARD_BACKWARD):
            global_batch = self._join(batch, "backward()")
            _check_trainable(self._model, global_batch)
            count, is_first = self._request.micro_batches or 1, not self._randomness.calls["backward"]
            if is_first and count > 1 and global_batch.rows == 1 and self.splitter.samples_in(batch) != 1:
                raise single_row_error(count)
            if (drift := self._state.drift).is_due(self._comm):
                drift.check(
                    self._comm, self._comm.exchange(drift.report(self._comm, is_due=True), "backward()")
                )
            execution = self._prepare(loss_fn, global_batch, gradients=True)
            key = self._randomness.key("backward")
            accumulator = execution.backward(key, loss_scale)
            if (
                execution.is_clamped and not accumulator.weight
            ):  # No gradient was added, not even a penalty's.
                call = self._graph_cache.find(loss_fn, gradients=True)
                return self._execution(call, global_batch, [range(global_batch.rows)]).backward(
                    key, loss_scale
                )
            return accumulator

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> LossAccumulator:
        """A rank that has run out of batches goes on with no rows."""
        accumulator, source = LossAccumulator(), iter(batches)
        with self.engine.running("evaluate()", TrainingState.FORWARD):
            while True:
                global_batch, exists = self._step_batch(next(source, None), "evaluate()")
                if not exists:
                    return accumulator
                accumulator.add(0, self._evaluate(loss_fn, global_batch) if global_batch else [])

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        global_batch = self._join(batch, "predict()")
        if self.plan is None or self.engine.is_gathered:
            _log.info("predict runs on the unsharded model")
            with unsharded_model(self.engine, "predict()"), self._eagerly("predict()"):
                return fn(self._model, global_batch.joined())
        with self.engine.running("predict()", TrainingState.FORWARD):
            call = self._graph_cache.find(fn, gradients=False)
            execution = self._execution(call, global_batch, [range(global_batch.rows)])
            return execution.predict(self._randomness.key("predict()"))

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A program reduces its gradients as it goes. The result is the same."""
        return contextlib.nullcontext()

    def state_dict(self) -> dict[str, Any] | None:
        return asdict(self._cached_plan) if self._cached_plan else None

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        if self.plan is None:
            self._cached_plan = CachedPlan(**saved) if saved else None

    def _evaluate(self, loss_fn: LossFn, global_batch: StepBatch) -> list[Any]:
        if self.engine.is_gathered:
            with evaluating(self._model), self._eagerly("evaluate()"):
                return [measure_loss(loss_fn, self._model, global_batch.joined(), global_batch.samples)[1]]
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

    def _prepare(self, loss_fn: LossFn, global_batch: StepBatch, *, gradients: bool) -> "Execution":
        call = self._graph_cache.find(loss_fn, gradients)
        plan = self._planned(call, global_batch)
        if self._cached_plan and gradients:
            self._cached_plan.elements = max(self._cached_plan.elements, global_batch.elements)
        count = min(self._request.micro_batches or plan.micro_batches, global_batch.rows)
        is_wanted = count > 1 or (plan.cuts and global_batch.rows > 1 and not self._request.micro_batches)
        cut = self._cut(plan, call, global_batch, count) if is_wanted else Cut.NONE
        ranges = ShardSpec.balanced(global_batch.rows, 1 if cut is Cut.NONE else count).ranges
        return self._execution(call, global_batch, ranges, cut)

    def _execution(
        self, call: CachedCall, global_batch: StepBatch, ranges: Sequence[range], cut: Cut = Cut.NONE
    ) -> "Execution":
        assert self.plan is not None
        return Execution(self.engine, self.plan, call, global_batch, ranges, cut, self._checksums)

    def _planned(self, call: CachedCall, global_batch: StepBatch) -> Plan:
        if self.plan:
            return self.plan
        strategy = self._strategy
        plan = strategy if isinstance(strategy, Plan) else self._find_plan(strategy, call, global_batch)
        with torch.inference_mode(False):  # A first call in that mode must leave a model that can train.
            self.engine.apply_plan(plan)
        return plan

    def _find_plan(self, strategy: StrategySpec, call: CachedCall, global_batch: StepBatch) -> Plan:
        # Every rank captures, so that all raise if the step cannot be captured.
        call.graph(global_batch.meta_batch(range(global_batch.rows)))
        common = list(call.entry.graphs)
        workload = functools.partial(self._workload, call, global_batch)
        self._cached_plan = plan_cache.find_plan(
            self._comm,
            self._state.device,
            strategy,
            self._request,
            workload,
            global_batch.elements,
            self._cached_plan,
        )
        call.entry.graphs[:] = common  # The solving rank's own would make its later choices differ.
        return self._cached_plan.read()

    def _workload(self, call: CachedCall, global_batch: StepBatch, split_classes: bool) -> Workload:
        def ir_at(rows: int) -> StepIR:
            meta_batch = global_batch.meta_batch(range(rows))
            try:
                return call.ir(meta_batch, split_classes, steady=global_batch.rows % rows == 0)
            except CaptureError:
                if rows == global_batch.rows:
                    raise
                return ir_at(global_batch.rows)  # The batch cannot be cut, so this is what will run.

        states = plan_cache.states_kept(self._optimizers)
        return Workload(ir_at, global_batch.rows, aliases_of(self._model), states)

    def _cut(self, plan: Plan, call: CachedCall, global_batch: StepBatch, count: int) -> Cut:
        """The planner's number was exact for the function that it saw. It must be shown to be for each."""
        entry = call.entry
        if (signature := global_batch.signature(entry.reads_lists)) not in entry.cuts:
            cut = self._judge(call, global_batch, count, splits_classes(plan))
            signature = global_batch.signature(entry.reads_lists)  # It may now have its first graph.
            entry.cuts[signature] = cut
            if entry.gradients and cut is Cut.NONE:
                message = _NOT_SPLIT_AS_ASKED if self._request.micro_batches else _NOT_SPLIT
                warnings.warn(message, ShardwiseWarning, stacklevel=1)
        return entry.cuts[signature]

    def _judge(self, call: CachedCall, global_batch: StepBatch, count: int, split_classes: bool) -> Cut:
        # A hook would see each micro-batch's gradient, and need not be linear.
        if call.entry.gradients and any(map(gradient_hooks, self._model.parameters())):
            return Cut.NONE
        cut = proved_cut(call, global_batch, count, split_classes)
        if cut is not Cut.NONE or not self._request.micro_batches:
            return cut
        trial = functools.partial(self._trial, call, global_batch, count)
        try:
            return checked_cut(call, global_batch, count, split_classes, trial)
        except UsageError:
            if call.entry.gradients:
                raise
            return Cut.NONE  # An evaluation keeps no activations, so it needs no micro-batches.

    def _trial(self, call: CachedCall, global_batch: StepBatch, count: int) -> Trial | None:
        """Runs forward on about as many rows as a micro-batch has. Dropout is turned off for it."""
        rows = min(global_batch.rows, max(_FEWEST_TRIAL_ROWS, global_batch.rows // count))
        is_random = call.graph(global_batch.meta_batch(range(global_batch.rows))).step.inputs_of(Kind.SEED)
        with evaluating(self._model) if is_random else contextlib.nullcontext():
            forward = self._graph_cache.find(call.function, gradients=False)
            step = forward.graph(global_batch.meta_batch(range(rows)), steady=True).step
            if step.inputs_of(Kind.SEED) or step.updates:
                return None
            (whole,) = self._execution(forward, global_batch, [range(rows)]).evaluate(0)
            halves, mean, total = ShardSpec.balanced(rows, 2).ranges, LossAccumulator(), LossAccumulator()
            mean.add(0, parts := self._execution(forward, global_batch, halves, Cut.MEAN).evaluate(0))
            total.add(0, self._execution(forward, global_batch, halves, Cut.SUM).evaluate(0))
        losses = [LocalLoss(*each) for each in (whole, *parts)]
        magnitude = max((abs(each.value) for each in losses if each.weight), default=0.0)
        return Trial(losses[0].value, mean, total, magnitude)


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


# --- One call, in micro-batches ---

_ALWAYS_READ_BYTES = 1 << 18
_COUNTED = (Weighting.COUNTED, Weighting.CLAMPED)


@dataclass(eq=False, kw_only=True)
class _PreparedBatch(MicroBatch):
    """A micro-batch, with its rows of the global batch and the graph that its program came from."""

    rows: range
    meta_batch: Any
    graph: CachedGraph


class Checksums:
    """Of the tensors that every rank must hold alike. A large one, or one on a GPU, is read again only
    once torch has seen it change, which it does not after a write through `.data` or NumPy."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Tensor, int, str]] = {}

    def of(self, name: str, tensor: Tensor) -> str:
        if tensor.is_cpu and tensor.nbytes <= _ALWAYS_READ_BYTES:
            return checksum(tensor)
        known = self._known.get(name)
        if not known or known[0] is not tensor or known[1] != version(tensor):
            known = self._known[name] = (tensor, version(tensor), checksum(tensor))
        return known[2]


class Execution:
    def __init__(
        self,
        engine: GraphEngine,
        plan: Plan,
        call: CachedCall,
        global_batch: StepBatch,
        row_ranges: Sequence[range],
        cut: Cut,
        checksums: Checksums,
    ) -> None:
        self._engine, self._comm, self._plan, self._global_batch = engine, engine.comm, plan, global_batch
        self._cut, steady = cut, len(set(map(len, row_ranges))) == 1
        meta_batches = [global_batch.meta_batch(rows) for rows in row_ranges]
        graphs = [call.graph(meta_batch, steady=steady) for meta_batch in meta_batches]
        self._inputs = {graph: graph.inputs(engine.state.model, call.now) for graph in dict.fromkeys(graphs)}
        self._given = {name: tensor for own in self._inputs.values() for name, tensor in own.items()}
        rank, early = self._comm.rank, self._comm.overlaps
        try:
            self._batches = [
                _PreparedBatch(
                    graph.program(meta, plan, rank, early), rows=rows, meta_batch=meta, graph=graph
                )
                for rows, meta, graph in zip(row_ranges, meta_batches, graphs, strict=True)
            ]
        except PlanError:
            self._check_alike(checksums)  # The plan may fit the other ranks' graphs, and they are waiting.
            raise
        self._check_alike(checksums)
        self._rows = range(row_ranges[-1].stop)
        self._give_factors(call)

    @property
    def is_clamped(self) -> bool:
        """Whether each of several micro-batches divides by a clamped count of its own."""
        return len(self._batches) > 1 and self._batches[0].program.weighting is Weighting.CLAMPED

    def backward(self, seed: int, loss_scale: float) -> LossAccumulator:
        """A micro-batch goes backward before the later ones' weights are known. So each is divided by a
        guess at their total, which is corrected at the end if it was wrong."""
        local_losses: list[LocalLoss] = []
        guess, accumulator, gradients = 0.0, LossAccumulator(), self._engine.state.gradients

        def scale(index: int) -> float:
            nonlocal guess
            local_losses.append(local_loss := self._local_loss(self._batches[index]))
            if len(self._batches) == 1 and self._batches[0].program.weighting in _COUNTED:
                local_losses[0] = local_loss = local_loss._replace(weight=1.0)  # Even if nothing counts.
            guess = guess or local_loss.weight * self._global_batch.rows / len(self._batches[index].rows)
            return local_loss.weight and local_loss.weight / guess * loss_scale * self._gain(
                self._batches[index]
            )

        gradients.load_grads()
        gradients.stash_grads()
        try:
            self._run(seed, scale)
            # Only the last stage has the losses.
            last_losses, last_guess = self._comm.exchange([local_losses, guess], "the end of backward()")[-1]
            accumulator.add(0, last_losses)
            factor = (last_guess / accumulator.weight if accumulator.weight else 1.0) / loss_scale
            gradients.unstash_grads(factor)
        finally:
            gradients.store_grads(deferred=False)
        self._check_counts(last_losses)
        self._pass_on_gradients(factor)
        return accumulator

    def evaluate(self, seed: int) -> list[Any]:
        self._run(seed)
        local_losses = [self._local_loss(each) for each in self._batches if "loss" in each.outputs]
        last: list[Any] = self._comm.exchange(local_losses, "the end of evaluate()")[-1]
        self._check_counts(last)
        return last

    def predict(self, seed: int) -> Any:
        self._run(seed)
        (only,) = self._batches
        names = [name for name in only.program.outputs if not name.startswith(UPDATE)]
        outputs = {name: self._broadcast(only, name, only.outputs.get(name)) for name in names}
        self._comm.exchange(None, "the end of predict()")
        return only.graph.result(outputs, only.meta_batch)

    def _run(self, seed: int, scale: Scale | None = None) -> None:
        wanted = [(each.rows, each.program.inputs) for each in self._batches]
        pieces = self._global_batch.deliver(wanted, stage_mesh(self._plan.mesh))
        # A step that writes to an input has one micro-batch.
        written = [name for name in self._given if name in self._batches[0].graph.step.updates]
        mutable_inputs = {name: self._given[name].detach() for name in written}
        fixed = {
            graph: {name: _unsharded(tensor) for name, tensor in own.items() if name not in mutable_inputs}
            for graph, own in self._inputs.items()
        }
        for index, (each, batch) in enumerate(zip(self._batches, pieces, strict=True)):
            key = torch.tensor((seed + index) % 2**63, device=self._engine.state.device)
            each.inputs.update(fixed[each.graph] | batch, seed=key)
        self._engine.run(self._batches, mutable_inputs, scale)
        # One's new value may be another's old memory.
        values = {
            n: self._broadcast(self._batches[0], UPDATE + n, mutable_inputs[n]).clone() for n in written
        }
        for name, value in values.items():
            self._given[name].data.copy_(value)

    def _check_alike(self, checksums: Checksums) -> None:
        facts = {f"the step's graph{' again' * at}": graph.digest for at, graph in enumerate(self._inputs)}
        for graph, tensors in self._inputs.items():
            buffers = graph.step.inputs_of(Kind.BUFFER)
            for name, tensor in tensors.items():
                if name not in buffers and not is_sharded(tensor):
                    what = f"{graph.label(name)}, of shape {list(tensor.shape)}"
                    facts[what] = f"checksum {checksums.of(name, tensor)}"
        remedy = (
            "Under this strategy every rank computes the loss of the whole batch, so all that loss_fn reads "
            "must be the same on all of them. Put what differs into the batch, or seed it alike."
        )
        model_checks.check_alike(self._comm, facts, remedy, "the step's graph")

    def _broadcast(self, batch: _PreparedBatch, name: str, tensor: Tensor | None) -> Tensor:
        """An output of one stage, on every rank of the pipeline."""
        stage, spec = batch.program.outputs[name]
        if across := self._engine.across:
            if tensor is None or across.rank != stage % across.world_size:
                tensor = torch.empty(spec.shape, dtype=spec.dtype, device=self._engine.state.device)
            across.broadcast(tensor := tensor.contiguous(), stage % across.world_size)
        assert tensor is not None
        return tensor

    def _pass_on_gradients(self, factor: float) -> None:
        """Gives tensors outside the model their gradients, and this rank's rows of the batch theirs."""
        tensors, totals = [], []
        for output in self._batches[0].program.outputs:
            if not output.startswith(GRADIENT):
                continue
            terms = [self._broadcast(each, output, each.outputs.get(output)) for each in self._batches]
            name = output.removeprefix(GRADIENT)
            tensor = self._given[name] if name in self._given else self._global_batch.tensors[name]
            if tensor.requires_grad:
                is_given = name in self._given
                total = torch.stack(terms).sum(0) if is_given else self._global_batch.gradient(name, terms)
                total = total * factor
                tensors.append(tensor)
                totals.append(torch.empty_like(tensor).copy_(total) if is_sharded(tensor) else total)
        if tensors:  # In one pass, since they may come from one computation.
            torch.autograd.backward(tensors, totals)

    def _check_counts(self, local_losses: Sequence[Any]) -> None:
        if self.is_clamped and any(0 < LocalLoss(*each).weight < 1 for each in local_losses):
            raise UsageError(
                "The loss divides by a clamped count, which is between 0 and 1 in a micro-batch. "
                "Return sw.Loss(total / count, weight=count), or drop micro_batches=."
            )

    def _give_factors(self, call: CachedCall) -> None:
        """The inputs that `rescale` added to the graphs."""
        split_classes, counts = splits_classes(self._plan), None
        if not any(each.graph.rescalings[split_classes] for each in self._batches):
            return
        if len(self._batches) > 1:
            counts = self._whole_counts(call, split_classes)
        for each in self._batches:
            rescaling, share = each.graph.rescalings[split_classes], len(each.rows) / len(self._rows)
            if not rescaling or (counts is not None and len(counts) != len(rescaling.divisors)):
                raise UsageError("The loss has other terms for a part of the batch. Drop micro_batches=.")
            gain = 1 / share if self._cut is Cut.SUM else 1.0
            shares = None if counts is None else [count * share for count in counts]
            each.inputs.update(rescaling.inputs(gain, shares, self._engine.state.device))

    def _whole_counts(self, call: CachedCall, split_classes: bool) -> list[float]:
        """What the loss of all the micro-batches' rows divides by."""
        graph = call.graph(self._global_batch.meta_batch(self._rows), steady=True)
        graph.ir(split_classes)
        if not (rescaling := graph.rescalings[split_classes]):
            return []
        mesh = stage_mesh(self._plan.mesh)
        whole = (Replicate(),) * len(mesh.shape)
        layouts = {each.name: whole for each in rescaling.counted_from if each.kind is Kind.BATCH}
        (tensors,) = self._global_batch.deliver([(self._rows, layouts)], mesh)
        given = graph.inputs(self._engine.state.model, call.now)
        tensors |= {
            each.name: _unsharded(given[each.name]) for each in rescaling.counted_from if each.name in given
        }
        with torch.no_grad(), torch.autocast(self._engine.state.device.type, enabled=False):
            return rescaling.counts(tensors)

    def _gain(self, batch: _PreparedBatch) -> float:
        """What makes a sum the mean of its micro-batches' losses, weighted by their rows."""
        is_sum = self._cut is Cut.SUM and batch.program.weighting is not Weighting.RESCALED
        return len(self._rows) / len(batch.rows) if is_sum else 1.0

    def _local_loss(self, batch: _PreparedBatch) -> LocalLoss:
        local_loss = self._weighted(batch)
        return local_loss._replace(value=local_loss.value * self._gain(batch))

    def _weighted(self, batch: _PreparedBatch) -> LocalLoss:
        outputs = batch.outputs
        rows = len(batch.rows) * self._global_batch.samples / self._global_batch.rows
        result = batch.graph.result(outputs, batch.meta_batch)
        elements, counts = batch.graph.counts(batch.meta_batch)
        match batch.program.weighting:
            case Weighting.TARGETS | Weighting.COUNTED | Weighting.CLAMPED:
                return local_loss_of(result, rows, outputs[TARGETS].item(), [], counts)
            case Weighting.MIXED:
                per_row = [outputs[TARGETS].item() / rows] if TARGETS in outputs else None
                return local_loss_of(result, rows, None, per_row, counts)
        return local_loss_of(result, rows, None if batch.graph.step.gradients else elements, [], counts)


def _unsharded(tensor: Any) -> Tensor:
    """Another distributed model, such as a teacher or a critic, is gathered for the step."""
    plain: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach().contiguous()
    return plain
