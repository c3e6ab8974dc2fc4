"""Computes one recorded step: delivers each micro-batch's inputs, runs the programs and joins the results."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise._torch.autograd import version
from shardwise._utils.overlap import check_overlaps
from shardwise.engine.batch_aliases import check_separate
from shardwise.engine.batch_tensor import BatchTensor
from shardwise.engine.global_batch import checksum
from shardwise.errors import CaptureError, PlanError, UsageError
from shardwise.graph.execute.engine import GraphEngine
from shardwise.graph.execute.executor import MicroBatch
from shardwise.graph.execute.graph_cache import GraphCall
from shardwise.graph.execute.step_batch import StepBatch
from shardwise.graph.ir import GRADIENT, UPDATE
from shardwise.graph.ir.micro_batches import RowCut
from shardwise.graph.lower import Rows
from shardwise.graph.trace.recording import Recording
from shardwise.graph.trace.result import Kind
from shardwise.layout import Placement, Replicate, Shard, ShardSpec
from shardwise.layout.local import join
from shardwise.plan import stage_mesh
from shardwise.rules.call import evaluate
from shardwise.state.model_checks import difference_error
from shardwise.state.sharded_tensor import is_sharded, local_part

_ALWAYS_READ_BYTES, _READ_EVERY = 1 << 18, 16
_ALIKE = (
    "Under this strategy every rank computes the loss of the whole batch, so all that loss_fn reads and "
    "keeps must be the same on all of them. Put what differs into the batch, or seed it alike."
)


class Checksums:
    """Of the tensors that every rank must hold alike. A large one, or one on a GPU, is read again once torch
    has seen it change, and every few steps, since torch does not see a write through `.data` or NumPy."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Tensor, int, str]] = {}
        self._steps = 0

    def of(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        self._steps += 1
        if self._steps % _READ_EVERY == 0:
            self._known.clear()
        return {name: self._of(name, tensor) for name, tensor in tensors.items()}

    def _of(self, name: str, tensor: Tensor) -> str:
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
        call: GraphCall,
        recording: Recording,
        batch: StepBatch,
        micro_batches: tuple[RowCut, int] | None,
        checksums: Checksums,
    ) -> None:
        assert engine.plan is not None
        self._engine, self._comm, self._plan = engine, engine.comm, engine.plan
        self.call, self._recording, self._batch = call, recording, batch
        self.ir = call.graph.ir(engine.splits_classes)
        self._cut = micro_batches[0] if micro_batches else None
        self._ranges = ShardSpec.balanced(batch.rows, micro_batches[1] if micro_batches else 1).ranges
        read = (each.name for each in call.graph.step.inputs)
        self._given = {name: recording.tensors[name] for name in read if name in recording.tensors}
        for name, tensor in self._given.items():
            if isinstance(tensor, DTensor) and call.graph.step.gradients.get(name) is not None:
                raise UsageError(
                    "loss_fn sends gradients into a model that ZeRO has sharded, which a graph cannot train "
                    "too. Freeze that model, or give both the same strategy."
                )
        self._check_overlaps()
        self._batches, digest = list[MicroBatch](), ""
        try:
            for own in self._ranges:
                ir, rows = (self._cut.part, Rows(own, batch.rows)) if self._cut else (self.ir, None)
                program, digest = call.graph.program(
                    ir,
                    call,
                    rows,
                    self._plan,
                    self._comm,
                    engine.comms.groups,
                    compiles=bool(engine.compiler),
                )
                self._batches.append(MicroBatch(program))
        except PlanError:  # The plan may fit the other ranks' graphs, and they are waiting.
            self._check_alike(digest, checksums, must_wait=True)
            raise
        # Ranks that share memory must all have stepped their shards.
        self._check_alike(digest, checksums, must_wait=engine.state.shares_memory)

    def forward(self, seed: int) -> dict[str, Tensor]:
        """Gives the recording's tensors their values. Returns all the outputs."""
        self._deliver(seed)
        self._engine.run(self._batches, None)
        return self._finish(1.0)

    def backward(self, seed: int, loss_scale: float) -> None:
        self._deliver(seed)
        self._engine.backward(self._batches, loss_scale)
        self._pass_on_gradients(self._finish(loss_scale), 1 / loss_scale)
        for path, field in self._recording.made_trainable.items():
            if field.grad is not None:
                self._batch.tensors[path].requires_grad_().backward(self._batch.own_part(path, field.grad))

    def _label(self, name: str) -> str:
        line = self._recording.lines.get(name)
        return f"a tensor that is read at {line} ({name})" if line else name

    def _check_overlaps(self) -> None:
        """A sharded tensor can share memory only with another, such as a parameter."""
        updates = self.call.graph.step.updates.keys()
        if fields := updates & self._batch.tensors.keys():
            check_separate(self._batch.tensors, fields)
        if not (written := updates - fields):
            return
        self._check_no_gradient([self._given[name] for name in written])
        tensors = {name: each for name, each in self._given.items() if not is_sharded(each)}
        if any(is_sharded(self._given[name]) for name in written):
            tensors = self._given | {each.name: each.parameter for each in self._engine.state.params}
        own = {self._label(k): local_part(v) for k, v in tensors.items() if not isinstance(v, BatchTensor)}
        check_overlaps(own, own.keys() & map(self._label, written))

    def _check_no_gradient(self, written: list[Tensor]) -> None:
        """Those would be written after the step's own gradients have been added."""
        memory = {local_part(each).untyped_storage() for each in written if not isinstance(each, BatchTensor)}
        for param in self._engine.state.params:
            if (grad := param.parameter.grad) is not None and local_part(grad).untyped_storage() in memory:
                raise CaptureError(
                    f"The step cannot be captured as one graph: it writes to the gradient of {param.name}, "
                    "as zero_grad(set_to_none=False) does. Do that between steps."
                )

    def _check_alike(self, digest: str, checksums: Checksums, *, must_wait: bool) -> None:
        facts = {
            "the step's graph": digest,
            "the step's graph's numbers": str(list(self.call.symbols.values())),
        }
        buffers = self.call.graph.step.inputs_of(Kind.BUFFER)
        outside = {
            name: tensor
            for name, tensor in self._given.items()
            if name not in buffers and not (is_sharded(tensor) or isinstance(tensor, BatchTensor))
        }
        for name, own in checksums.of(outside).items():
            facts[self._label(name)] = f"shape {list(outside[name].shape)}, checksum {own}"
        self._engine.same_graph.check(facts, functools.partial(difference_error, _ALIKE), must_wait=must_wait)

    def _deliver(self, seed: int) -> None:
        inputs = {name: _unsharded(tensor) for name, tensor in self._given.items()}
        inputs["seed"] = torch.full((), seed % 2**63, device=self._engine.state.device)
        by_rows = {path: self._sized(each) for path, each in self._cut.fields.items()} if self._cut else {}
        if self._cut:
            inputs |= self._compute(self._cut.totals, {}, inputs)
        wanted = [(rows, each.program.inputs) for rows, each in zip(self._ranges, self._batches, strict=True)]
        pieces = self._batch.deliver(wanted, stage_mesh(self._plan.mesh), by_rows)
        for each, own in zip(self._batches, pieces, strict=True):
            each.inputs.update(inputs | own)

    def _compute(
        self, wanted: Mapping[str, int], known: dict[int, Tensor], inputs: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """What the micro-batches cannot, on every rank."""

        def read(name: str) -> Tensor:
            return inputs[name] if name in inputs else self._batch.whole(name).contiguous()

        assert self._cut is not None
        with torch.no_grad(), torch.autocast(self._engine.state.device.type, enabled=False):
            return self._cut.compute(wanted, known, read, self.call.symbols)

    def _finish(self, loss_scale: float) -> dict[str, Tensor]:
        if self._cut:
            known = {value: self._joined(name, value, how) for name, (value, how) in self._cut.pieces.items()}
            outputs = self._compute(self.ir.outputs, known, {})
        else:
            outputs = {
                name: self._joined(name, value, Replicate()) for name, value in self.ir.outputs.items()
            }
        # An output may be the memory of a parameter, or of an input that is about to be written.
        outputs = {name: tensor.clone() for name, tensor in outputs.items()}
        for name, tensor in self._given.items():
            if UPDATE + name in outputs:
                tensor.data.copy_(outputs[UPDATE + name])
        for path in self._batch.tensors:
            if UPDATE + path in outputs:
                self._batch.write(path, outputs[UPDATE + path])
        for name, path in self._recording.kept_fields.items():
            outputs[name] = self._batch.alias(path, outputs[name])
        self._recording.fill(outputs, loss_scale)
        return outputs

    def _joined(self, name: str, value: int, placement: Placement) -> Tensor:
        """An output of one stage, for the whole batch and on every rank of the pipeline."""
        across, stage = self._engine.across, self._batches[0].program.outputs[name]
        if across is None or across.rank == stage % across.world_size:
            tensor = join([each.outputs[name] for each in self._batches], self._sized(placement))
        else:
            spec = self.ir.spec(value).at(self.call.sizes)
            tensor = torch.empty(spec.shape, dtype=spec.dtype, device=self._engine.state.device)
        if across:
            across.broadcast(tensor := tensor.contiguous(), stage % across.world_size)
        return tensor

    def _sized(self, placement: Any) -> Any:
        if not isinstance(placement, Shard):
            return placement
        return Shard(
            placement.dim, *(evaluate(each, self.call.sizes) for each in (placement.groups, placement.block))
        )

    def _pass_on_gradients(self, outputs: Mapping[str, Tensor], factor: float) -> None:
        """Gives tensors outside the model their gradients, and this rank's rows of the batch theirs."""
        tensors, totals = [], []
        for name, tensor in (self._batch.tensors | self._given).items():
            if GRADIENT + name in outputs and tensor.requires_grad:
                total = outputs[GRADIENT + name] * factor
                total = total if name in self._given else self._batch.own_part(name, total)
                tensors.append(tensor)
                totals.append(torch.empty_like(tensor).copy_(total) if is_sharded(tensor) else total)
        if tensors:  # In one pass, since they may come from one computation.
            torch.autograd.backward(tensors, totals)


def _unsharded(tensor: Any) -> Tensor:
    """Another distributed model, such as a teacher or a critic, is gathered for the step."""
    is_split = is_sharded(tensor) or isinstance(tensor, BatchTensor)
    plain: Tensor = tensor.detach().full_tensor() if is_split else tensor.detach()
    return plain.contiguous()
