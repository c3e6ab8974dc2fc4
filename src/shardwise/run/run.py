"""The user's handle on a distributed model."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._torch.autograd import storage_identity_if_any
from shardwise.comm.communicator import Communicator, compare
from shardwise.comm.termination import Listener
from shardwise.data.batches import Batches, DatasetBatches
from shardwise.data.loader import LoaderBatches, LocalLoaderBatches, check_loader_options, is_loader
from shardwise.eager.engine import EagerEngine
from shardwise.eager.steps import EagerSteps
from shardwise.engine.batch_assembly import BatchAssembler
from shardwise.engine.batch_group import Crossing, report_crossing
from shardwise.engine.batch_tensor import BatchTensor
from shardwise.engine.gather import join_rows
from shardwise.engine.gathered import gathered, unsharded_model
from shardwise.engine.loss import LossFn, StepLoss, check_function
from shardwise.engine.rng import Randomness
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.plan import Plan
from shardwise.run import callbacks
from shardwise.run.checkpointing.saver import Saver
from shardwise.run.curves import Curves
from shardwise.run.generation import generate
from shardwise.run.loss_scale import LossScale
from shardwise.run.optimizer_hooks import OptimizerHooks
from shardwise.run.summary import Meter, Summary
from shardwise.state.replica_sync import ReplicaSync

if TYPE_CHECKING:  # It brings the planner, of which a data-parallel script has no need.
    from shardwise.graph.execute.steps import GraphSteps


class Stopper:
    """Lets all ranks stop at the same step.

    SIGTERM is left alone until the first `should_stop`: a script that never asks must still die of it.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._listener: Listener | None = None
        self._wished = self._agreed = False

    def should_stop(self, wish: bool, *, exchange: bool = True) -> bool:
        """Without `exchange`, the wish is only noted, and nothing waits for the other ranks.

        Once true it stays so, which lets the script leave one loop after another.
        """
        self._listener = self._listener or Listener()
        self._wished |= bool(wish) or self._listener.heard
        if exchange and not self._agreed:
            self._agreed = any(compare(self._comm, self._wished, "should_stop()"))
        return self._agreed

    def close(self) -> None:
        """Gives SIGTERM back to its former handler."""
        if self._listener:
            self._listener.close()
            self._listener = None


class PatientStopper(Stopper):
    """Keeps a wish until a sync policy lets the ranks exchange it, which may not be at every step."""

    def __init__(self, replica_sync: ReplicaSync) -> None:
        super().__init__(replica_sync.axes.everyone)
        self._replica_sync = replica_sync

    def should_stop(self, wish: bool, *, exchange: bool = True) -> bool:
        super().should_stop(wish, exchange=False)
        return super().should_stop(False, exchange=exchange and self._replica_sync.may_exchange(self._wished))


class Run:
    """Made by `distribute`. Every rank must make the same calls, except to `print`, `log` and `close`."""

    def __init__(
        self, steps: "EagerSteps | GraphSteps", optimizers: Sequence[Optimizer], randomness: Randomness
    ) -> None:
        engine, state = steps.engine, steps.engine.state
        self.comm = state.axes.everyone
        self.rank, self.world_size = self.comm.rank, self.comm.world_size
        self.device = state.device
        self.sync = state.replica_sync.analysis if state.replica_sync else None
        """The sync policy, the measured link and the groups chosen for it. Print it for a summary."""
        self._metrics: Callable[[], dict[str, float]] = dict
        self._steps, self._engine, self._state, self._model = steps, engine, state, state.model
        loss_scale = LossScale() if steps.compute_dtype == torch.float16 else None
        self._optimizer_hooks = OptimizerHooks(engine, loss_scale)
        planned = None if isinstance(steps, EagerSteps) else steps
        self._meter = Meter(state, optimizers, steps.measure if isinstance(steps, EagerSteps) else None)
        self._curves = Curves(steps, self._meter)
        self._saver = Saver(engine, optimizers, self._optimizer_hooks, randomness, planned, self._curves)
        self._stopper = PatientStopper(state.replica_sync) if state.replica_sync else Stopper(self.comm)
        self._optimizer_hooks.after_step_listeners.append(self._meter.stepped)
        self._splitter = steps.splitter
        if isinstance(steps, EagerSteps):
            self._optimizer_hooks.before_step_listeners.append(lambda _: steps.end_row_check())
        if loss_scale and isinstance(engine, EagerEngine):
            engine.after_backward_listeners.append(self._optimizer_hooks.check_overflow)
        self._warned = False
        engine.owner = self  # The model's hooks keep its run alive, even if the script drops it.

    @property
    def plan(self) -> Plan | None:
        """The plan in force. A graph strategy has none until the first `backward` or `evaluate`."""
        return self._steps.plan

    @property
    def is_gathered(self) -> bool:
        """Whether the script is inside `gathered()`."""
        return self._engine.is_gathered

    @property
    def metrics(self) -> dict[str, float]:
        """The global means of the metrics from the last `backward` or `evaluate`."""
        return self._metrics()

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by under fp16. The gradients that the script sees are unscaled."""
        return self._optimizer_hooks.loss_scale.value if self._optimizer_hooks.loss_scale else 1.0

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps were skipped because fp16 gradients overflowed."""
        return self._optimizer_hooks.loss_scale.skipped if self._optimizer_hooks.loss_scale else 0

    def batches(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        sharded: bool = False,
        on_error: str = "raise",
        workers: int | None = None,
    ) -> Batches:
        """Global batches of `batch_size` samples, or a DataLoader's. Each rank loads only its own samples."""
        steps, assembler = self._steps, BatchAssembler(self._splitter, self.device)
        options: dict[str, Any] = {"batch_size": batch_size, "shuffle": shuffle, "seed": seed}
        options |= {
            "drop_last": drop_last,
            "collate_fn": collate_fn,
            "on_error": on_error,
            "workers": workers,
        }
        on_rows = steps.note_own_rows if isinstance(steps, EagerSteps) else self._splitter.note_samples
        on_split, fetching = functools.partial(setattr, self._engine, "last_split"), self._meter.fetching
        if not sharded and is_loader(dataset, batch_size):
            check_loader_options(dataset, options)
            if steps.is_global:
                return LoaderBatches(dataset, self.comm, assembler, fetching)
            return LocalLoaderBatches(dataset, self.comm, assembler, fetching, self.device, on_split, on_rows)
        return DatasetBatches(
            dataset,
            **options,
            sharded=sharded,
            assembler=assembler if steps.is_global else None,
            on_rows=on_rows,
            comm=self.comm,
            device=self.device,
            on_split=on_split,
            fetching=fetching,
        )

    def split(self, batch: Any) -> Any:
        """A batch that every rank holds whole, as a global batch on this rank's device.

        From here on, every rank draws the first one's random numbers from torch, NumPy and `random`.
        """
        return self._splitter.split(batch)

    def join(self, batch: Any) -> Any:
        """The ranks' own rows, whatever their counts, as one global batch on this rank's device."""
        if (joined := self._splitter.join(batch)) is None:
            raise UsageError("No rank had a row for run.join. Pass a batch that is not empty.")
        return joined

    def local(self, value: Any) -> Any:
        """This rank's rows of a global batch or tensor, as plain tensors."""
        return self._splitter.local(value)

    def backward(self, loss_fn: LossFn, batch: Any) -> Tensor:
        """Adds the gradient of the global batch's loss to the parameters', and returns that loss."""
        backward: callbacks.Backward = self._backward
        for callback in callbacks.registered:
            backward = functools.partial(callback.around_backward, self, backward)
        return backward(loss_fn, batch)

    def _backward(self, loss_fn: LossFn, batch: Any) -> Tensor:
        check_function("run.backward", loss_fn)
        if self._engine.is_gathered:
            raise UsageError("run.backward cannot train inside run.gathered(). Call it outside.")
        with self._meter.backward(loss_fn, lambda: self._steps.last_size):
            step_loss = self._steps.backward(loss_fn, batch, self.loss_scale)
        if self._state.in_local_sgd_phase and not step_loss.weight:  # The batch is with the other replicas.
            self._metrics, result = dict, torch.zeros((), device=self.device)
        else:
            result = self._conclude(step_loss, stacklevel=4)
        self._optimizer_hooks.check_overflow()
        return result

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Leaves gradients unreduced, and whole on every rank, until a later backward or a step."""
        return self._engine.no_sync()

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> Tensor:
        """The loss of all `batches` taken as one, in eval mode and without gradients."""
        check_function("run.evaluate", loss_fn)
        if isinstance(batches, Tensor | Mapping) or not (
            isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        ):
            raise UsageError(
                f"run.evaluate takes batches, not a {type(batches).__name__}. "
                "Pass run.batches(dataset, ...), or for a single one, [batch]."
            )
        with self._meter.aside("evaluate()"):
            source = batches.whole_epoch() if isinstance(batches, Batches) else batches
            return self._conclude(self._steps.evaluate(loss_fn, source))

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        """`fn(model, batch)` for the global batch, without gradients. Every rank gets all the rows."""
        check_function("run.predict", fn)
        with self._meter.aside("predict()"):
            return self._steps.predict(fn, batch)

    def generate(self, *args: Any, **inputs: Any) -> Any:
        """A Hugging Face model's `generate` for a global batch. Every rank gets all the rows."""
        with self._meter.aside("generate()"):
            return generate(self._steps, args, inputs)

    def gather(self, tensor: Tensor) -> Tensor:
        """All of a global tensor, differentiably, or every rank's rows of a plain one."""
        report_crossing(Crossing.SUM)
        if isinstance(tensor, BatchTensor):
            return tensor.full_tensor()
        if not isinstance(tensor, Tensor):
            raise UsageError(
                f"run.gather takes a tensor, not a {type(tensor).__name__}. Try run.comm.exchange."
            )
        return self._engine.double_counts.gathered(
            tensor, self._engine.wait_for_all, lambda: join_rows(self.comm, tensor, self.device)
        )

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scales the gradients so that their global 2-norm is at most `max_norm`. Returns it as it was."""
        if not isinstance(max_norm, Real | Tensor):
            raise UsageError(
                f"run.clip_grad_norm takes the largest norm alone, not a {type(max_norm).__name__}: "
                "write run.clip_grad_norm(1.0). It clips all of the model's gradients."
            )
        self._optimizer_hooks.finish_gradients()
        norm = self._state.gradients.norm()
        self._state.gradients.scale((max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """A context in which the model is whole on every rank. Writes to its parameters are kept."""
        with self._meter.aside("gathered()"), gathered(self._engine):
            yield

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's `state_dict()`, as plain whole tensors."""
        copied = [] if self._engine.is_gathered else [param for param in self._state.params if param.sharding]
        with self._meter.aside("full_state_dict()"), unsharded_model(self._engine, "full_state_dict()"):
            state_dict = self._model.state_dict()
            # Gathered parameters are copies already. All else is the model's own memory.
            fresh = {storage_identity_if_any(getattr(*param.owners[0])) for param in copied}
            live = {
                k: v
                for k, v in state_dict.items()
                if not (isinstance(v, Tensor) and storage_identity_if_any(v) in fresh)
            }
            state_dict.update(copy.deepcopy(live))
        return state_dict

    def save(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Any] | None = None,
        *,
        background: bool = False,
        keep: int = 3,
        frozen: bool = True,
    ) -> None:
        """Adds a checkpoint to the folder or URL `path`, and removes all but this run's newest `keep`.

        `state` maps names to objects with a `state_dict`, or to plain values. With `frozen=False`, it leaves
        out the parameters that have been frozen and unchanged since `distribute`, and `load` checks them.
        """
        with self._meter.aside("save()"):
            self._saver.save(path, state or {}, background=background, keep=keep, frozen=frozen)

    def load(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Any] | None = None,
        *,
        missing_ok: bool = False,
    ) -> dict[str, Any] | None:
        """Restores the newest checkpoint in `path`, whatever world size and strategy wrote it.

        Objects in `state` are restored in place. Returns the plain values, or None if there is no checkpoint.
        """
        with self._meter.aside("load()"):
            return self._saver.load(path, state or {}, missing_ok=missing_ok)

    def export(
        self, path: str | os.PathLike[str], overwrite: bool = False, *, dtype: torch.dtype | None = None
    ) -> None:
        """Writes the model's weights into the folder or URL `path`, as ordinary safetensors.

        An earlier export there is replaced. If the folder holds another model, or the weights that this run
        started from, it writes beside the folder and then raises, unless `overwrite` is true. With a
        `dtype`, floating-point parameters and buffers are converted to it.
        """
        with self._meter.aside("export()"):
            self._saver.export(path, overwrite=overwrite, dtype=dtype)

    def should_stop(self, wish: bool = False) -> bool:
        """True on all ranks at the same step, once any wishes it or a SIGTERM has come."""
        if isinstance(wish, Tensor) and wish.numel() != 1:
            raise UsageError(f"run.should_stop takes True or False, not {wish.numel()} values. Use .any().")
        return self._stopper.should_stop(wish)

    def summary(self) -> Summary:
        """Where the steps' time has gone, and each rank's traffic and memory. Every rank gets the same."""
        return self._meter.summary()

    def log(
        self,
        values: Mapping[str, Any] | None = None,
        step: int | None = None,
        *,
        to: Any = None,
        peak_flops: float | str | None = None,
    ) -> dict[str, float]:
        """Writes `values` once, with the throughput since the last call, memory and MFU. Returns it all.

        On global batches, rank 0 may call it alone. On their own rows all ranks must, and it averages.

        Args:
            values: Numbers, or tensors of one element, by name.
            step: By default the optimizer steps taken, with those of a checkpoint that was loaded.
            to: A folder for TensorBoard, a SummaryWriter, an object with `log(values, step=)`, a function of
                `(values, step)`, or a list of them. Only rank 0's is used. Later calls remember it.
            peak_flops: One device's, as in "312 TFLOP/s" or "a100". Later calls remember it.
        """
        return self._curves.log(values, step, to, peak_flops)

    def print(self, *values: object, **options: Any) -> None:
        """Prints once, not once for each rank."""
        if self.rank == 0:
            print(*values, **{"flush": True, **options})

    def close(self) -> None:
        """Releases the run's communicators and hooks. Also done at exit."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with contextlib.ExitStack() as closing:  # Each is closed even if an earlier one raises.
            closing.callback(self.comm.__exit__, error_type)
            if isinstance(self._steps, EagerSteps):
                closing.callback(self._steps.end_row_check)
            for part in (
                self._curves,
                self._meter,
                self._optimizer_hooks,
                self._engine,
                self._stopper,
                self._saver,
            ):
                closing.callback(part.close)
            if self._state.replica_sync:
                self._state.replica_sync.close(error_type is None)

    def __repr__(self) -> str:
        plan = self.plan or "not yet planned"
        return f"Run(rank {self.rank} of {self.world_size}, {plan}, on {self.comm.backend})"

    def _conclude(self, step_loss: StepLoss, stacklevel: int = 3) -> Tensor:
        if step_loss.is_inexact() and not self._warned:
            self._warned = True
            warnings.warn(
                "The loss holds a cross-entropy, but is not simply its mean, so the parts of the batch "
                "may be weighted differently than on a single device. "
                "Return sw.Loss(mean, weight=number_of_targets) to say how.",
                ShardwiseWarning,
                stacklevel=stacklevel,
            )
        self._metrics = functools.cache(step_loss.metrics)  # Reading them may wait for a GPU.
        return step_loss.loss(self.device)
