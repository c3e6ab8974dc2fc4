"""What each rank of a check runs: the user's script, unchanged.

Its passes and optimizer steps are watched, and it is stopped when enough have gone by.

[Note: draws] On a global batch under `dropout="global"`, N ranks draw the numbers that one rank does, so the
script runs as it is. They cannot under a graph strategy or `batch="local"`, or when each rank brings its own
rows, whose order may not be one rank's. From the first such call on, dropout is off, and other draws count as
noise. One rank has plain tensors either way, so it takes the number of that call from the run on N ranks.
"""

import contextlib
import functools
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from shardwise._torch.autograd import in_backward, persistent_buffers
from shardwise._torch.quantised import is_quantised
from shardwise._utils.rng import fork, torch_generators
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import connect
from shardwise.engine.base import Hook
from shardwise.engine.batch_tensor import global_tensors
from shardwise.launch.job import Script
from shardwise.run import callbacks
from shardwise.run.callbacks import Backward, Callback, StepArguments
from shardwise.run.config import Options
from shardwise.run.run import Run
from shardwise.tools.check import compare, guard, patches
from shardwise.tools.check.compare import NamedTensor, Progress, Trial
from shardwise.tools.check.verdict import MOST_PASSES, ComparisonPoint, Kind, RunLog, coarsest


class Models:
    """The script's distributed models, with names that mean the same in every run."""

    def __init__(self) -> None:
        self.module_names: dict[int, str] = {}
        """By `id`, since a copy of a model is not distributed and a module need not be hashable."""
        self._models: list[tuple[nn.Module, str]] = []

    def add(self, model: nn.Module) -> list[NamedTensor]:
        """Returns the new model's state."""
        suffix = f" (model {len(self._models) + 1})" if self._models else ""
        self._models.append((model, suffix))
        for name, module in model.named_modules():
            self.module_names[id(module)] = (f"Module {name}" if name else "The model") + suffix
        return self.weights(first=-1) + self.buffers(first=-1)

    def modules(self) -> list[nn.Module]:
        return [module for model, _ in self._models for module in model.modules()]

    def weights(self, first: int = 0) -> list[NamedTensor]:
        """Of the models from `first` on. They are looked up afresh, since a strategy may replace them."""
        return [
            NamedTensor("weight", name + suffix, parameter)
            for model, suffix in self._models[first:]
            for name, parameter in model.named_parameters()
            if not is_quantised(parameter)
        ]

    def buffers(self, first: int = 0) -> list[NamedTensor]:
        return [
            NamedTensor("buffer", name + suffix, buffer)
            for model, suffix in self._models[first:]
            for name, buffer in persistent_buffers(model).items()
        ]

    def trained_by(self, optimizer: Optimizer, label: str, kind: Kind) -> list[NamedTensor]:
        """In the models' order. Any parameter that is in none of them comes last."""
        held = {
            id(parameter): NamedTensor(kind, f"{label}.param_groups[{number}]['params'][{place}]", parameter)
            for number, group in enumerate(optimizer.param_groups)
            for place, parameter in enumerate(group["params"])
            if parameter.requires_grad or parameter.grad is not None
        }
        named = [entry._replace(kind=kind) for entry in self.weights() if held.pop(id(entry.tensor), None)]
        return [*named, *held.values()]


_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class PassWatcher:
    """Watches the forward and backward passes between two optimizer steps, in either kind of loop."""

    def __init__(self, trial: Trial, models: Models, give_up: Callable[[], None]) -> None:
        self._trial, self._models, self._give_up = trial, models, give_up
        self._losses: list[float] = []
        self._batches: list[tuple[list[int], bool]] = []
        """The digests of each one's rows, and whether it was global."""
        self._in_call = False
        """Of `Run.backward` or `Tensor.backward`."""
        self._forward: tuple[nn.Module, contextlib.ExitStack] | None = None
        """The outermost module that a plain loop is running."""
        self._input_module: nn.Module | None = None
        """The first such module since the last step. Its inputs are the data."""
        self._with_micro_batches: list[Run] = []

    def install(self) -> None:
        """Watches plain loops too."""
        tensor_backward, log = Tensor.backward, self._trial.log

        @functools.wraps(tensor_backward)
        def plain_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            is_scripts = not self._in_call and self._models.module_names
            self._call(tensor_backward, loss, *args, **kwargs)
            if is_scripts:
                if not all(is_global for _, is_global in self._batches):
                    log.has_plain_loop = log.has_local_loss = True
                self._add(loss.item() if loss.numel() == 1 and not loss.is_complex() else 0.0)

        Tensor.backward = plain_backward  # type: ignore[method-assign, assignment]
        self._hook_all_modules()

    def watch(self, run: Run, model: nn.Module, options: Options) -> None:
        is_data_parallel = bool(run.plan and not run.plan.is_solved)
        if is_data_parallel and options.batch == "global" and (options.micro_batches or 1) > 1:
            self._with_micro_batches.append(run)
        for module in model.modules():  # Torch's hooks on all modules are not given keyword arguments.
            module.register_forward_pre_hook(Hook(self._before), prepend=True, with_kwargs=True)
        self._count_call(draws_alike=is_data_parallel and options.dropout == "global")

    def run_backward(self, run: Run, backward: Backward, loss_fn: Any, batch: Any) -> Tensor:
        self._trial.begin_pass(self._models.weights())
        self._count_call(draws_alike=self._count_rows(batch))
        if self._trial.seed and self._trial.log.draws_differ_from:
            loss_fn = self._forked_rng(run.device)(loss_fn)
        with self._with_local_blocks() if run in self._with_micro_batches else contextlib.nullcontext():
            loss: Tensor = self._call(backward, loss_fn, batch)
        self._add(loss.item())
        return loss

    def conclude(self, point: ComparisonPoint, comm: Communicator) -> None:
        """Puts what all ranks saw since the last step into `point`."""
        own = [row for rows, is_global in self._batches if comm.rank == 0 or not is_global for row in rows]
        gathered = comm.exchange([self._losses, len(own), sum(own)], "shardwise check")
        losses, rows, digests = zip(*gathered, strict=True)
        point.rows, point.digest, point.order = list(rows), sum(digests), zlib.crc32(repr(own).encode())
        # The ranks' losses are equal, except in a plain loop on their own rows, which trains on their mean.
        if len({len(each) for each in losses}) == 1:
            point.losses = [sum(each) / len(each) for each in zip(*losses, strict=True)]
        self._losses, self._batches, self._input_module = [], [], None

    def _hook_all_modules(self) -> None:
        """Unlike a `Hook`, it also runs while a step is captured or compiled."""
        self._handle = nn.modules.module.register_module_forward_hook(self._after, always_call=True)

    @contextlib.contextmanager
    def _with_local_blocks(self) -> Iterator[None]:
        """That hook keeps a module with children on global tensors, where micro-batches refuse routing."""
        self._handle.remove()
        with contextlib.ExitStack() as stack:
            stack.callback(self._hook_all_modules)
            for module in self._models.modules():
                stack.enter_context(module.register_forward_hook(Hook(self._after)))
            yield

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self._in_call = self._in_call, True
        try:
            return function(*args, **kwargs)
        finally:
            self._in_call = before

    def _add(self, loss: float) -> None:
        self._losses.append(loss)
        if len(self._losses) > MOST_PASSES:
            self._give_up()

    def _count_rows(self, batch: Any) -> bool:
        """Returns whether the batch is global."""
        self._batches.append((compare.digest_rows(batch), is_global := bool(global_tensors(batch))))
        return is_global

    def _count_call(self, *, draws_alike: bool) -> None:
        self._trial.count_call(draws_alike=draws_alike)
        if self._trial.log.draws_differ_from:
            patches.turn_off_recurrent_dropout(self._models.modules(), self._trial.log)

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._in_call or self._forward or in_backward() or not self._is_training(module):
            return
        self._trial.begin_pass(self._models.weights())
        is_first = self._input_module is None
        if is_first or self._input_module is module:
            self._input_module = module
            self._count_rows([args, kwargs])
        self._count_call(draws_alike=not is_first or bool(global_tensors([args, kwargs])))
        self._forward = module, contextlib.ExitStack()
        if self._trial.log.draws_differ_from:
            device = next((each.device for each in module.parameters()), torch.device("cpu"))
            self._forward[1].enter_context(self._forked_rng(device))

    def _forked_rng(self, device: torch.device) -> Any:
        """Keeps a forward pass from moving the script's generators by an amount that depends on its rows.

        The result is a context, or a decorator.
        """
        return fork(torch_generators(device), self._trial.seed + self._trial.calls)

    def _after(self, module: nn.Module, _: object, output: object) -> None:
        if self._is_training(module):
            self._note(module, output)
        if self._forward and module is self._forward[0]:
            self._forward[1].close()
            self._forward = None

    def _is_training(self, module: nn.Module) -> bool:
        return id(module) in self._models.module_names and (self._in_call or torch.is_grad_enabled())

    def _note(self, module: nn.Module, output: object) -> None:
        log = self._trial.log
        if isinstance(module, _BATCH_NORMS) and module.training and not log.batch_norm:
            log.batch_norm = self._models.module_names[id(module)]
        dtypes = [
            torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)
        ]
        dtypes += [output.dtype] if isinstance(output, Tensor) else []
        log.precision = _coarsest(log.precision, *dtypes)


def _coarsest(precision: str, *dtypes: torch.dtype) -> str:
    return coarsest(precision, *map(compare.dtype_name, dtypes))


class _StepPrecision(TorchFunctionMode):
    """Logs the types that an optimizer computes in. Muon's is bfloat16, whatever the weights' is."""

    def __init__(self, log: RunLog) -> None:
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.ndim:  # A step counter is fp32 beside any weights.
            self._log.step_precision = _coarsest(self._log.step_precision, result.dtype)
        return result


class Watcher(Callback):
    """Finds the points at which the runs are compared, and stops the script when enough have passed."""

    _comm: Communicator
    """The check's own, since the script may close a run and go on with another."""

    def __init__(self, trial: Trial, checked_ranks: int) -> None:
        self._trial, self._log, self._checked_ranks = trial, trial.log, checked_ranks
        self._models = Models()
        self._passes = PassWatcher(trial, self._models, self._stop)
        self._runs: list[Run] = []
        self._progress: dict[Optimizer, Progress] = {}
        self._depth = 0
        """Of optimizer steps, since one optimizer may wrap another."""
        self._during_step = contextlib.ExitStack()
        self._skipped, self._overflowed = 0, False
        self._has_gradient = False
        """Whether the step that is under way has had one that counts."""

    def install(self) -> None:
        callbacks.registered.append(self)
        self._passes.install()

    def around_backward(self, run: Run, backward: Backward, loss_fn: Any, batch: Any) -> Tensor:
        return self._passes.run_backward(run, backward, loss_fn, batch)

    def adjust_options(self, options: Options) -> None:
        if options.batch == "global":
            options.dropout = "global"

    def devices_in_batch(self, ranks: int) -> int:
        """One rank must take the batch that all of them took."""
        return self._checked_ranks

    def after_distribute(
        self, run: Run, model: nn.Module, optimizers: Sequence[Optimizer], options: Options
    ) -> None:
        log = self._log
        log.has_sync_policy |= options.sync is not None
        log.has_local_loss |= options.batch == "local"
        log.has_local_statistics |= (options.batch_norm or options.batch) == "local"
        if not self._runs:
            self._comm = connect(run.comm.backend)
            log.backend, log.is_seeded = run.comm.backend, patches.script_has_seeded()
        self._runs.append(run)
        for optimizer in optimizers:
            self._progress_of(optimizer)
        patches.redirect_pretrained(model, self._trial.outputs)
        dtypes = [each.dtype for each in model.parameters()]
        log.precision = _coarsest(log.precision, *dtypes, options.compute_dtype or torch.float64)
        state = self._models.add(model)
        self._passes.watch(run, model, options)
        self._visit(ComparisonPoint("start"), state)

    def before_step(self, optimizer: Optimizer, arguments: StepArguments) -> StepArguments:
        args, kwargs = arguments
        if self._log.was_stopped:
            self._stop()
        self._depth += 1
        if self._depth > 1:
            return arguments
        if not any(map(callable, (*args[1:], kwargs.get("closure")))):
            self._visit_gradients(optimizer)
            if self._comm.world_size == 1:
                self._during_step.enter_context(_StepPrecision(self._log))
            return arguments

        def watched(closure: Callable[[], Any]) -> Any:
            loss = closure()
            self._visit_gradients(optimizer)
            return loss

        def watch(value: Any) -> Any:
            return functools.partial(watched, value) if callable(value) else value

        return (args[0], *map(watch, args[1:])), {name: watch(value) for name, value in kwargs.items()}

    def _visit_gradients(self, optimizer: Optimizer) -> None:
        skipped = sum(run.skipped_steps for run in self._runs)
        self._skipped, self._overflowed = skipped, skipped > self._skipped
        point = self._point("gradients", optimizer)
        self._passes.conclude(point, self._comm)
        progress = self._progress_of(optimizer)
        self._visit(point, self._models.trained_by(optimizer, progress.label, "gradient"), progress)

    def after_step(self, optimizer: Optimizer) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._during_step.close()
        point, progress = self._point("weights", optimizer), self._progress_of(optimizer)
        weights = self._models.trained_by(optimizer, progress.label, "weight")
        self._visit(point, [*weights, *self._models.buffers()], progress)

    def _point(self, kind: Literal["gradients", "weights"], optimizer: Optimizer) -> ComparisonPoint:
        progress = self._progress_of(optimizer)
        step = f"step {progress.steps + 1} of {progress.label}"
        rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        return ComparisonPoint(kind, step, progress.label, rates=rates, overflowed=self._overflowed)

    def _progress_of(self, optimizer: Optimizer) -> Progress:
        if optimizer not in self._progress:
            same_class = sum(type(other) is type(optimizer) for other in self._progress)
            self._progress[optimizer] = Progress(
                type(optimizer).__name__ + f"#{same_class + 1}" * bool(same_class)
            )
        return self._progress[optimizer]

    def _visit(
        self, point: ComparisonPoint, entries: Sequence[NamedTensor], progress: Progress | None = None
    ) -> None:
        self._trial.visit(point, entries, self._comm)
        if progress:
            self._count(point, progress)
        self._log.points.append(point)
        self._log.idle_optimizers = [each.label for each in self._progress.values() if not each.steps]
        self._write_log()
        if self._trial.is_done(list(self._progress.values())):
            self._stop()

    def _count(self, point: ComparisonPoint, progress: Progress) -> None:
        if point.kind == "gradients":
            self._has_gradient |= not (point.is_blank or point.overflowed)
            return
        progress.steps += 1
        progress.overflowed += point.overflowed
        progress.with_gradient += self._has_gradient
        progress.has_moved |= self._has_gradient and not point.is_blank
        self._has_gradient = False

    def _write_log(self) -> None:
        if self._comm.rank == 0:
            self._log.write(self._trial.folder)

    def _stop(self) -> NoReturn:
        if self._log.was_stopped:  # The script caught the exit, and went on.
            sys.stdout.flush()
            os._exit(0)
        self._log.was_stopped = True
        self._write_log()
        self._comm.barrier()
        raise SystemExit(0)


def main(folder: Path, role: str, steps: int, checked_ranks: int, words: list[str]) -> None:
    if sys.path[0] == str(Path(__file__).resolve().parent):
        del sys.path[0]  # Or the files here would stand in for the script's own modules.
    os.dup2(2, 1)  # Standard output is the report's.

    trial = compare.start_trial(folder, role, steps)
    patches.seed_everything()
    patches.patch_dropout(trial.log)
    patches.redirect_files(trial.outputs)
    guard.protect(trial.folder, (folder / "began").stat().st_mtime_ns)
    Watcher(trial, checked_ranks).install()

    script = Script.decode(words)
    script.enter()
    module, code = script.load()
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    exec(code, vars(module))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
