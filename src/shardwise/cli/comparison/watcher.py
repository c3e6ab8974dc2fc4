"""Watches a script from outside, finds its moments, and stops it when enough have passed."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from shardwise.cli.comparison import chance, outputs, tensors
from shardwise.cli.comparison.models import Models
from shardwise.cli.comparison.notes import Moment, Notes
from shardwise.cli.comparison.passes import Passes
from shardwise.cli.comparison.sides import Entry, Progress, Side
from shardwise.cli.comparison.verdict import coarsest
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import connect
from shardwise.run.run import Run

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _StepPrecision(TorchFunctionMode):
    """Notes the types that an optimizer computes in. Muon's is bfloat16, whatever the weights' is."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.ndim:  # A step counter is fp32 beside any weights.
            self._notes.step_precision = coarsest(
                self._notes.step_precision, tensors.dtype_name(result.dtype)
            )
        return result


class Watcher:
    _comm: Communicator
    """The check's own, since the script may close a run and go on with another."""

    def __init__(self, side: Side) -> None:
        self._side, self._notes = side, side.notes
        self._models = Models()
        self._passes = Passes(side, self._models, self._stop)
        self._runs: list[Run] = []
        self._progress: dict[Optimizer, Progress] = {}
        self._depth = 0
        """Of optimizer steps, since one optimizer may wrap another."""
        self._during_step = contextlib.ExitStack()
        self._skipped, self._overflowed = 0, False
        self._has_gradient = False
        """Whether the step that is under way has had one that counts."""

    def install(self) -> None:
        home = importlib.import_module("shardwise.run.distribute")
        original = home.distribute

        @functools.wraps(original)
        def distribute(model: nn.Module, optimizer: Any = None, *args: Any, **options: Any) -> Run:
            run: Run = original(model, optimizer, *args, **options)
            self._notes.has_sync_policy |= options.get("sync") is not None
            if run.plan and not run.plan.is_solved and options.get("batch_norm") != "global":
                self._notes.has_local_statistics = True
            self._start(run, model, optimizer if isinstance(optimizer, list | tuple) else [optimizer])
            return run

        vars(home)["distribute"] = distribute
        self._passes.install()

    def _start(self, run: Run, model: nn.Module, optimizers: Sequence[Optimizer | None]) -> None:
        notes = self._notes
        if not self._runs:
            self._comm = connect(run.comm.backend)
            notes.backend, notes.is_seeded = run.comm.backend, chance.script_has_seeded()
            # Only now, to come after the run's own hook, which finishes the gradients.
            register_optimizer_step_pre_hook(self._before_step)
            register_optimizer_step_post_hook(self._after_step)
        self._runs.append(run)
        for optimizer in filter(None, optimizers):
            self._progress_of(optimizer)
        chance.turn_off_recurrent_dropout(model, notes)
        outputs.redirect_pretrained(model, self._side.outputs)
        notes.precision = coarsest(
            notes.precision, *(tensors.dtype_name(p.dtype) for p in model.parameters())
        )
        self._reach(Moment("start"), self._models.add(model))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
        if self._notes.was_stopped:
            self._stop()
        self._depth += 1
        if self._depth > 1:
            return None
        if not any(map(callable, (*args[1:], kwargs.get("closure")))):
            self._reach_gradients(optimizer)
            if self._comm.world_size == 1:
                self._during_step.enter_context(_StepPrecision(self._notes))
            return None

        def watched(closure: Callable[[], Any]) -> Any:
            loss = closure()
            self._reach_gradients(optimizer)
            return loss

        def watch(value: Any) -> Any:
            return functools.partial(watched, value) if callable(value) else value

        return (args[0], *map(watch, args[1:])), {name: watch(value) for name, value in kwargs.items()}

    def _reach_gradients(self, optimizer: Optimizer) -> None:
        skipped = sum(run.skipped_steps for run in self._runs)
        self._skipped, self._overflowed = skipped, skipped > self._skipped
        moment = self._moment(optimizer, Moment("gradients"))
        self._passes.conclude(moment, self._comm)
        progress = self._progress_of(optimizer)
        self._reach(moment, self._models.trained_by(optimizer, progress.label, "gradient"), progress)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._during_step.close()
        moment, progress = self._moment(optimizer, Moment("weights")), self._progress_of(optimizer)
        weights = self._models.trained_by(optimizer, progress.label, "weight")
        self._reach(moment, [*weights, *self._models.buffers()], progress)

    def _moment(self, optimizer: Optimizer, moment: Moment) -> Moment:
        progress = self._progress_of(optimizer)
        moment.step, moment.overflowed = f"step {progress.steps + 1} of {progress.label}", self._overflowed
        moment.optimizer = progress.label
        moment.rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        return moment

    def _progress_of(self, optimizer: Optimizer) -> Progress:
        if optimizer not in self._progress:
            alike = sum(type(other) is type(optimizer) for other in self._progress)
            self._progress[optimizer] = Progress(type(optimizer).__name__ + f"#{alike + 1}" * bool(alike))
        return self._progress[optimizer]

    def _reach(self, moment: Moment, entries: Sequence[Entry], progress: Progress | None = None) -> None:
        self._side.visit(moment, entries, self._comm)
        if progress:
            self._count(moment, progress)
        self._notes.moments.append(moment)
        self._notes.idle_optimizers = [each.label for each in self._progress.values() if not each.steps]
        self._write_notes()
        if self._side.is_done(list(self._progress.values())):
            self._stop()

    def _count(self, moment: Moment, progress: Progress) -> None:
        if moment.kind == "gradients":
            self._has_gradient |= not (moment.is_blank or moment.overflowed)
            return
        progress.steps += 1
        progress.overflowed += moment.overflowed
        progress.with_gradient += self._has_gradient
        progress.has_moved |= self._has_gradient and not moment.is_blank
        self._has_gradient = False

    def _write_notes(self) -> None:
        if self._comm.rank == 0:
            self._notes.write(self._side.folder)

    def _stop(self) -> NoReturn:
        if self._notes.was_stopped:  # The script caught the exit, and went on.
            sys.stdout.flush()
            os._exit(0)
        self._notes.was_stopped = True
        self._write_notes()
        self._comm.barrier()
        raise SystemExit(0)
