"""`distributed`, which puts one class in front of a trainer's own, and one behind it.

The one in front goes around all that the trainer does. The one behind takes the place of `Trainer`, so that a
subclass's `super()` reaches it.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar, cast

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from shardwise.comm.communicator import compare
from shardwise.engine.gather import all_gather_objects
from shardwise.errors import CollectiveMismatch, RankLost, RankTimeout, UsageError
from shardwise.hf.accelerator import GlobalAccelerator, plain_optimizer, run_of
from shardwise.hf.one_process import OneProcess
from shardwise.hf.saving import is_adapted
from shardwise.plan import Plan
from shardwise.run.frameworks import check_hooks, check_keywords, replaced, whole
from shardwise.run.run import Run

T = TypeVar("T")

_TESTED = {"transformers": "5.27.1", "accelerate": "1.16.0"}
_TRAINER_HOOKS = (
    *("_save", "_save_optimizer_and_scheduler", "_save_rng_state", "_maybe_log_save_evaluate"),
    *("_save_checkpoint", "_load_from_checkpoint", "_load_optimizer_and_scheduler", "get_resumed_dataloader"),
    "_move_model_to_device",
)
_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
_STATE = "shardwise"
"""The subfolder of a trainer's checkpoint that `run.save` writes."""


def distributed(
    trainer_class: type[T],
    strategy: str | os.PathLike[str] | Plan | None = None,
    *,
    global_batch_size: int | None = None,
    **options: Any,
) -> type[T]:
    """A subclass of `trainer_class` that trains on all ranks, with its result in one process.

    Args:
        trainer_class: `transformers.Trainer` or a subclass, such as one of TRL's.
        strategy: As for `sw.distribute`, and so are the other keywords.
        global_batch_size: The rows in a batch of all ranks together, before any accumulation. By default
            `per_device_train_batch_size` times the number of ranks.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise UsageError(
            f"sw.hf.distributed takes transformers.Trainer or a subclass, not {trainer_class!r:.80}. "
            "Write sw.hf.distributed(Trainer)(model=..., args=...)."
        )
    if issubclass(trainer_class, _InFront):
        raise UsageError(
            f"{trainer_class.__name__} is distributed already. Pass the class that it came from."
        )
    check_keywords("sw.hf.distributed", options, global_batch_size)
    check_hooks(Trainer, _TRAINER_HOOKS, "transformers", _TESTED["transformers"])
    check_hooks(DataLoaderShard([]), ("base_dataloader", "remainder"), "accelerate", _TESTED["accelerate"])
    own: tuple[type, ...] = () if trainer_class is Trainer else (trainer_class,)
    attributes: dict[str, Any] = {
        "_options": options | {"strategy": strategy},
        "_global_batch_size": global_batch_size,
    }
    if any(each.__module__.startswith("trl.") for each in trainer_class.__mro__):
        from shardwise.hf import trl

        own, attributes["_adapting"] = trl.bases_for(trainer_class), staticmethod(trl.with_our_head)
    return cast(type[T], type(trainer_class.__name__, (_InFront, *own, _Behind), attributes))


class _Behind(Trainer):
    _options: ClassVar[Mapping[str, Any]]
    _global_batch_size: ClassVar[int | None]
    _adapting = staticmethod(contextlib.nullcontext)
    """What else the trainer's library needs while it works."""
    _one_process: OneProcess
    _while_building: contextlib.ExitStack
    _weights_left_to_run: object = None
    """The checkpoint that is being resumed, until `run.load` has read it into the shards."""
    accelerator: GlobalAccelerator
    args: Any
    model: Any
    lr_scheduler: Any

    @property
    def run(self) -> Run:
        """The model's. Every rank must ask for it, unless the model is distributed already."""
        with self._working():
            return self.accelerator.run

    def create_accelerator_and_postprocess(self) -> None:
        self._one_process_for(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator = GlobalAccelerator.of(self, self._options, is_global=self._one_process.is_global)
        self._while_building.enter_context(self._working())

    def _one_process_for(self, args: Any) -> OneProcess:
        if not (hasattr(self, "_one_process") and self._one_process.is_for(args)):
            self._one_process = OneProcess(args, self._options, self._global_batch_size)
        return self._one_process

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Around whatever all ranks do together. It may be entered again."""
        if self.accelerator.is_active:
            yield
            return
        with self._one_process.shown(self.accelerator.state), self.accelerator.active(), self._adapting():
            yield

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`distribute` shards the model as it moves it, so it need not fit on one device."""

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.with_global_batches(super().get_resumed_dataloader(dataloader, num_batches))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        has_work = self._agree_on_control()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if has_work:
            self._agree_on_control()

    def _agree_on_control(self) -> bool:
        """A callback may go by the clock, a signal or the rank. What any rank asks for, all do."""
        own = [bool(getattr(self.control, name)) for name in _FLAGS]
        flags = list(map(any, zip(*compare(self.accelerator.run.comm, own, "Trainer's step"), strict=True)))
        vars(self.control).update(zip(_FLAGS, flags, strict=True))
        return any(flags)

    # --- Saving and resuming ---

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """An earlier run's checkpoint of this step is replaced, and must not seem whole meanwhile."""
        folder = Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        if self.args.should_save:
            for name in (TRAINER_STATE_NAME, OPTIMIZER_NAME):
                (folder / name).unlink(missing_ok=True)
            shutil.rmtree(folder / _STATE, ignore_errors=True)
        super()._save_checkpoint(model, trial)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`True` passes over a checkpoint whose save was cut off."""
        if resume_from_checkpoint is True:
            found = map(Path, sort_checkpoints(self.args.output_dir))
            complete = (str(each) for each in reversed(list(found)) if (each / TRAINER_STATE_NAME).exists())
            resume_from_checkpoint = next(complete, True)
        if isinstance(resume_from_checkpoint, str | os.PathLike) and _has_our_state(resume_from_checkpoint):
            self._one_process.resume(Path(resume_from_checkpoint))
            self._train_batch_size = self.args.train_batch_size
            if not is_peft_model(self.model):  # Its files may hold frozen embeddings, which ours leave out.
                self._weights_left_to_run = resume_from_checkpoint
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._weights_left_to_run = None

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        try:
            compare(self._one_process.comm, None, "trainer.save_model()")
        except (CollectiveMismatch, RankLost, RankTimeout) as error:
            error.add_note("Call trainer.save_model() on every rank, with no test of the rank around it.")
            raise
        is_own = type(self)._save is not _Behind._save
        with replaced(self, {"_save": functools.partial(self._save_whole, self._save)} if is_own else {}):
            super().save_model(*args, **kwargs)
        self._one_process.comm.barrier()

    def _save_whole(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A subclass's own `_save` may do anything with the weights, and one process calls it once."""
        run = run_of(self.model)
        with run.gathered() if run else contextlib.nullcontext():
            if self.args.should_save:
                with self._one_process.writing():
                    save(*args, **kwargs)
            elif not self._one_process.is_global:
                save(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        run, folder = run_of(self.model), Path(output_dir or self.args.output_dir)
        if run is None or run.is_gathered:
            if self.args.should_save:
                with self._one_process.writing():
                    super()._save(output_dir, state_dict)
            return
        if is_adapted(self.model):
            self.model.save_pretrained(str(folder))
        else:
            run.export(folder, overwrite=True)
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            with self._one_process.writing():
                torch.save(self.args, folder / "training_args.bin")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """The script builds an adapter's base again, as it does for the stock Trainer."""
        state = {"optimizer": plain_optimizer(self.optimizer), "scheduler": self.lr_scheduler.state_dict()}
        self.accelerator.run.save(Path(output_dir, _STATE), state, frozen=not is_peft_model(self.model))
        if self.args.should_save:
            self._one_process.save(Path(output_dir))

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save or not self._one_process.is_global:  # One process has one such file.
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if resume_from_checkpoint != self._weights_left_to_run:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _has_our_state(checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)
        optimizer = plain_optimizer(self.optimizer)
        saved = self.accelerator.run.load(Path(checkpoint, _STATE), {"optimizer": optimizer})
        assert saved is not None
        self._weights_left_to_run = None
        self.lr_scheduler.load_state_dict(saved["scheduler"])
        return None


def _has_our_state(checkpoint: str | os.PathLike[str]) -> bool:
    """The stock Trainer may have written over one of ours, and left the subfolder."""
    return Path(checkpoint, _STATE).is_dir() and not Path(checkpoint, OPTIMIZER_NAME).exists()


def _while_working(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(Trainer, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._working():
            return getattr(super(_InFront, self), name)(*args, **kwargs)

    return method


class _InFront(Trainer):
    accelerator: GlobalAccelerator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as self._while_building:  # The arguments are known only further in.
            super().__init__(*args, **kwargs)

    evaluate = _while_working("evaluate")
    predict = _while_working("predict")
    save_model = _while_working("save_model")
    get_train_dataloader = _while_working("get_train_dataloader")
    get_eval_dataloader = _while_working("get_eval_dataloader")
    get_test_dataloader = _while_working("get_test_dataloader")

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._working():
            output = super().train(*args, **kwargs)
            self._one_process.comm.barrier()  # The script may read the checkpoints next.
        return output

    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        """All take rank 0's metrics. Otherwise each might load its shard from another best checkpoint."""
        with self._working():
            output = super().evaluation_loop(*args, **kwargs)
            if output.metrics is not None and (comm := self._one_process.comm).world_size > 1:
                numbers = {
                    name: each for name, each in output.metrics.items() if isinstance(each, int | float)
                }
                first = all_gather_objects(
                    comm, None if comm.rank else numbers, "metrics", "evaluate()", comm.device
                )[0]
                output.metrics.update(first)
        return output

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step = super().training_step
        if not self.accelerator.needs_loss_fn:
            return step(model, inputs, num_items_in_batch)
        items = whole(num_items_in_batch)
        return self.accelerator.run_backward(lambda batch: step(model, batch, items), inputs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step = super().prediction_step
        if not self.accelerator.needs_loss_fn:
            return step(model, inputs, *args, **kwargs)
        return self.accelerator.run_predict(lambda batch: step(model, batch, *args, **kwargs), inputs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "hyperparameter_search does not work with sw.hf.distributed. Launch one job for each trial."
        )
