"""One call of a function on a global batch: its micro-batches, their inputs, and what comes out."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import version
from shardwise.data.rows import split_rows
from shardwise.engine.loss import LocalLoss, LossAccumulator, local_loss_of
from shardwise.errors import PlanError, ShardwiseWarning
from shardwise.graph.execute.engine import GraphEngine
from shardwise.graph.execute.executor import MicroBatch, Scale
from shardwise.graph.execute.global_batch import GlobalBatch, checksum
from shardwise.graph.execute.graph_cache import CachedCall, Graph, splits_classes
from shardwise.graph.ir import Weighting
from shardwise.graph.ir.ops import GRADIENT, TARGETS, UPDATE
from shardwise.graph.trace.record import Kind
from shardwise.plan import Plan, stage_mesh
from shardwise.state import sharded_state
from shardwise.state.sharded_tensor import is_sharded

_ALWAYS_READ_BYTES = 1 << 18


@dataclass(frozen=True)
class _PreparedBatch:
    rows: range
    meta_batch: Any
    graph: Graph
    micro_batch: MicroBatch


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
        global_batch: GlobalBatch,
        count: int,
        checksums: Checksums,
    ) -> None:
        self._engine, self._comm, self._plan, self._global_batch = engine, engine.comm, plan, global_batch
        row_ranges = [split_rows(global_batch.rows, count, index) for index in range(count)]
        meta_batches = [global_batch.meta_batch(rows) for rows in row_ranges]
        graphs = [
            call.graph(meta_batch, steady=global_batch.rows % count == 0) for meta_batch in meta_batches
        ]
        self._inputs = {graph: graph.inputs(engine.state.model, call.now) for graph in dict.fromkeys(graphs)}
        self._given = {name: tensor for own in self._inputs.values() for name, tensor in own.items()}
        rank, early = self._comm.rank, self._comm.overlaps
        try:
            self._batches = [
                _PreparedBatch(
                    rows, meta_batch, graph, MicroBatch(graph.program(meta_batch, plan, rank, early))
                )
                for rows, meta_batch, graph in zip(row_ranges, meta_batches, graphs, strict=True)
            ]
        except PlanError:
            self._check_alike(checksums)  # The plan may fit the other ranks' graphs, and they are waiting.
            raise
        self._check_alike(checksums)

    def backward(self, seed: int, loss_scale: float) -> LossAccumulator:
        """A micro-batch goes backward before the later ones' weights are known. So each is divided by a
        guess at their total, which is corrected at the end if it was wrong."""
        local_losses: list[LocalLoss] = []
        guess, accumulator, gradients = 0.0, LossAccumulator(), self._engine.state.gradients

        def scale(index: int) -> float:
            nonlocal guess
            local_losses.append(local_loss := self._local_loss(self._batches[index]))
            guess = guess or local_loss.weight * self._global_batch.rows / len(self._batches[index].rows)
            return local_loss.weight and local_loss.weight / guess * loss_scale

        gradients.load_grads()
        gradients.stash_grads()
        try:
            self._run(seed, scale)
            # Only the last stage has the losses.
            *_, (last_losses, last_guess) = self._comm.exchange(
                [local_losses, guess], "the end of backward()"
            )
            accumulator.add(0, last_losses)
            gradients.unstash_grads(
                factor := (last_guess / accumulator.weight if accumulator.weight else 1.0) / loss_scale
            )
        finally:
            gradients.store_grads(deferred=False)
        self._pass_on_gradients(factor)
        return accumulator

    def evaluate(self, seed: int) -> list[Any]:
        self._run(seed)
        local_losses = [
            self._local_loss(each) for each in self._batches if "loss" in each.micro_batch.outputs
        ]
        last: list[Any] = self._comm.exchange(local_losses, "the end of evaluate()")[-1]
        return last

    def predict(self, seed: int) -> Any:
        self._run(seed)
        (only,) = self._batches
        names = [name for name in only.micro_batch.program.outputs if not name.startswith(UPDATE)]
        outputs = {name: self._everywhere(only, name, only.micro_batch.outputs.get(name)) for name in names}
        self._comm.exchange(None, "the end of predict()")
        return only.graph.result(outputs, only.meta_batch)

    def _run(self, seed: int, scale: Scale | None = None) -> None:
        wanted = [(each.rows, each.micro_batch.program.inputs) for each in self._batches]
        pieces = self._global_batch.deliver(wanted, stage_mesh(self._plan.mesh))
        # What the step writes to is carried from one micro-batch to the next.
        written = [name for name in self._given if name in self._batches[0].graph.step.updates]
        mutable_inputs = {name: self._given[name].detach() for name in written}
        fixed = {
            graph: {name: _plain(tensor) for name, tensor in own.items() if name not in mutable_inputs}
            for graph, own in self._inputs.items()
        }
        for index, (each, batch) in enumerate(zip(self._batches, pieces, strict=True)):
            key = torch.tensor((seed + index) % 2**63, device=self._engine.state.device)
            each.micro_batch.inputs.update(fixed[each.graph] | batch, seed=key)
        for wave in self._waves():
            micro_batches = [self._batches[index].micro_batch for index in wave]
            self._engine.run(
                micro_batches, mutable_inputs, scale and functools.partial(_counting_from, wave.start, scale)
            )
            # One's new value may be another's old memory.
            mutable_inputs = {
                n: self._everywhere(self._batches[0], UPDATE + n, mutable_inputs[n]).clone() for n in written
            }
        for name, value in mutable_inputs.items():
            self._given[name].data.copy_(value)

    def _waves(self) -> list[range]:
        """The micro-batches that may be in the pipeline together."""
        count, carried = len(self._batches), self._batches[0].micro_batch.program.carried
        if count == 1 or not carried:
            return [range(count)]
        warnings.warn(
            f"Each micro-batch needs {carried[0]} as the one before left it in another stage or in backward, "
            "so they pass through the pipeline one at a time. Use and change it in one stage's forward pass.",
            ShardwiseWarning,
            stacklevel=1,
        )
        return [range(index, index + 1) for index in range(count)]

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
        sharded_state.check_alike(self._comm, facts, remedy, "the step's graph")

    def _everywhere(self, batch: _PreparedBatch, name: str, tensor: Tensor | None) -> Tensor:
        """An output of one stage, on every rank of the pipeline."""
        stage, spec = batch.micro_batch.program.outputs[name]
        if across := self._engine.across:
            if tensor is None or across.rank != stage % across.world_size:
                tensor = torch.empty(spec.shape, dtype=spec.dtype, device=self._engine.state.device)
            across.broadcast(tensor := tensor.contiguous(), stage % across.world_size)
        assert tensor is not None
        return tensor

    def _pass_on_gradients(self, factor: float) -> None:
        """Gives tensors outside the model their gradients, and this rank's rows of the batch theirs."""
        tensors, totals = [], []
        for output in self._batches[0].micro_batch.program.outputs:
            if output.startswith(GRADIENT):
                terms = [
                    self._everywhere(b, output, b.micro_batch.outputs.get(output)) for b in self._batches
                ]
                name, rows = output.removeprefix(GRADIENT), self._global_batch.own_rows
                tensor, has_rows = (
                    (self._given[name], False) if name in self._given else self._global_batch.tensors()[name]
                )
                total = torch.cat(terms)[rows.start : rows.stop] if has_rows else torch.stack(terms).sum(0)
                if tensor.requires_grad:
                    tensors.append(tensor)
                    total = total * factor
                    totals.append(torch.empty_like(tensor).copy_(total) if is_sharded(tensor) else total)
        if tensors:  # In one pass, since they may come from one computation.
            torch.autograd.backward(tensors, totals)

    def _local_loss(self, batch: _PreparedBatch) -> LocalLoss:
        outputs, rows = batch.micro_batch.outputs, len(batch.rows)
        result = batch.graph.result(outputs, batch.meta_batch)
        match batch.graph.ir(splits_classes(self._plan)).weighting:
            case Weighting.TARGETS:
                return local_loss_of(result, rows, outputs[TARGETS].item(), [])
            case Weighting.MIXED:
                return local_loss_of(
                    result, rows, None, [outputs[TARGETS].item() / rows] if TARGETS in outputs else None
                )
        return local_loss_of(result, rows, None, [])


def _counting_from(first: int, scale: Scale, index: int) -> float:
    return scale(first + index)


def _plain(tensor: Any) -> Tensor:
    """Another distributed model, such as a teacher or a critic, is gathered for the step."""
    plain: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach().contiguous()
    return plain
