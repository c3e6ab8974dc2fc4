"""The Accelerator that a distributed trainer has. It shards the models and loads global batches."""

import contextlib
import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from accelerate import Accelerator
from accelerate.utils import find_batch_size
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from shardwise._utils.wrap_forward import Forward, Override, hidden
from shardwise.data.batches import Batches
from shardwise.engine.base import Hook
from shardwise.engine.batch_assembly import NOTHING_TO_SPLIT
from shardwise.engine.batch_tensor import BatchTensor
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.hf.saving import save_pretrained
from shardwise.run.distribute import distribute
from shardwise.run.frameworks import runs, whole
from shardwise.run.optimizer_hooks import is_distributed
from shardwise.run.run import Run

_FOR_EVERY_MODEL = ("backend", "offload", "precision", "timeout")
"""Of `distribute`'s options. The others are for the model that is trained."""
_parameter_counts = weakref.WeakKeyDictionary[nn.Module, int]()


def run_of(model: nn.Module) -> Run | None:
    return runs.get(id(model))


def _check_unchanged(model: nn.Module) -> None:
    """A later trainer goes on with a model's run, which serves only the parameters that it began with."""
    if run_of(model) is None:
        is_changed = is_distributed(model.parameters())
    else:
        is_changed = _count_parameters(model) > _parameter_counts.get(model, math.inf)
    if is_changed:
        raise UsageError(
            "An earlier trainer has sharded this model, and it has been changed since, as when an adapter "
            "is added or merged. Call its save_pretrained before this trainer, and load it from those files."
        )


def _count_parameters(model: nn.Module) -> int:
    return sum(1 for _ in model.parameters())


class GlobalAccelerator(Accelerator):
    _trainer: Any
    is_global: bool
    _options: Mapping[str, Any]
    _distributed: list[nn.Module]
    _while_active: contextlib.ExitStack | None
    _losses: list[Tensor] | None
    """Those that `backward` has been given, while it leaves its work to `run.backward`."""
    after_capture: list[Callable[[], object]]
    """Called once the tensors of the step that is being captured have their values."""

    @classmethod
    def of(cls, trainer: Any, options: Mapping[str, Any], *, is_global: bool) -> Self:
        """Trainer takes no Accelerator, and keeps methods of the one that it builds."""
        accelerator: Self = trainer.accelerator
        accelerator.__class__ = cls
        accelerator._trainer, accelerator._options, accelerator.is_global = trainer, options, is_global
        accelerator._distributed, accelerator.after_capture = [], []
        accelerator._while_active = accelerator._losses = None
        return accelerator

    @property
    def run(self) -> Run:
        """That of the trainer's model, which is distributed now if it has not been."""
        model = self._trainer.model
        if run_of(model) is None:
            self.prepare_model(model)
        return runs[id(model)]

    @property
    def is_active(self) -> bool:
        return self._while_active is not None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """While the trainer works, all ranks run the same code, and so every plain tensor is whole."""
        try:
            with contextlib.ExitStack() as self._while_active:
                for model in self._distributed:
                    self._split_inputs_of(model)
                yield
        finally:
            self._while_active = None

    @property
    def process_index(self) -> int:
        """TRL picks this process's rows and seed by it. Who writes goes by `is_main_process`."""
        return 0 if self.is_active and self.is_global else self.state.process_index

    # --- Models ---

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Accelerate adds its autocast and compiles, as on one device, but neither moves nor wraps."""
        prepared: nn.Module = super().prepare_model(model, device_placement=False, evaluation_mode=True)
        _check_unchanged(model)
        if run_of(model) is None:
            run = runs[id(model)] = self._distribute(model)
            _parameter_counts[model] = _count_parameters(model)
            for module in model.modules():  # `merge_and_unload()` returns one of them.
                if hasattr(type(module), "save_pretrained"):
                    Override(module, functools.partial(save_pretrained, run, model), "save_pretrained")
        if model not in self._distributed:
            self._distributed.append(model)
            self._split_inputs_of(model)
        return prepared

    def _distribute(self, model: nn.Module) -> Run:
        options = dict(self._options)
        is_fp32 = all(each.dtype == torch.float32 for each in model.parameters() if each.is_floating_point())
        if self.native_amp and self.mixed_precision == "bf16" and is_fp32:
            options.setdefault("precision", "bf16")  # The weights then travel in that type.
        if model is self._trainer.model:
            return distribute(model, plain_optimizer(self._trainer.optimizer), **options)
        shared = {name: options[name] for name in _FOR_EVERY_MODEL if name in options}
        batch = "global" if self.is_global else "local"
        return distribute(model, None, options.get("strategy"), batch=batch, **shared)

    def _split_inputs_of(self, model: nn.Module) -> None:
        """A trainer may make tensors itself, as GRPO does from its prompts."""
        if self._while_active is None or not self.is_global:
            return
        run = runs[id(model)]
        hook = model.register_forward_pre_hook(Hook(_split_inputs, run), prepend=True, with_kwargs=True)
        self._while_active.callback(hook.remove)
        if hasattr(model, "generate"):

            def generate(_: nn.Module, __: Forward, /, *args: Any, **kwargs: Any) -> Any:
                with hidden([override]):
                    return run.generate(*args, **kwargs)

            override = Override(model, generate, "generate")
            self._while_active.callback(override.remove)

    # --- Batches ---

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        if not self.is_global or getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        config, is_stream = self.dataloader_config, isinstance(data_loader.dataset, IterableDataset)
        asked = config.dispatch_batches
        config.dispatch_batches = False  # That loader would read on rank 0 alone.
        try:
            prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        finally:
            config.dispatch_batches = asked
        return self.with_global_batches(prepared, counts_rows=is_stream and asked is not False)

    def with_global_batches(self, prepared: Any, *, counts_rows: bool = False) -> Any:
        """Accelerate's loader stays around ours, since it orders each epoch and marks its last batch."""
        if self.is_global and hasattr(prepared, "base_dataloader"):
            prepared.base_dataloader = _GlobalLoader(prepared, self, counts_rows=counts_rows)
        return prepared

    def gather(self, tensor: Any) -> Any:
        return super().gather(whole(tensor))

    # --- Steps ---

    @property
    def needs_loss_fn(self) -> bool:
        """Whether steps must go through `run.backward` and `run.predict`."""
        plan = self.run.plan
        return plan is None or plan.is_solved or (self._options.get("micro_batches") or 1) > 1

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Only where gradients are whole anyway, since deferring would keep them so."""
        plan = self.run.plan
        is_whole = plan is not None and not (plan.is_solved or plan.shards_gradients)
        return self.run.no_sync() if is_whole else contextlib.nullcontext()

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self._losses is None:
            super().backward(loss, **kwargs)
        else:
            self._losses.append(loss)

    def run_backward(self, step: Callable[[Any], object], inputs: Any) -> Tensor:
        """Runs a `step` that calls `backward` as the `loss_fn` of `run.backward`. Returns its loss."""
        scale = torch.ones((), device=self.device)
        scale = self.scaler.scale(scale) if self.scaler else scale

        def loss_fn(_: nn.Module, batch: Any) -> Tensor:
            losses = self._losses = []
            try:
                step(batch)
            finally:
                self._losses = None
            return functools.reduce(torch.add, losses) * scale

        with self._capturing():
            return self.run.backward(loss_fn, inputs) / scale

    def run_predict(self, step: Callable[[Any], Any], inputs: Any) -> Any:
        with self._capturing():
            return self.run.predict(lambda _, batch: step(batch), inputs)

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        self.after_capture.clear()
        yield
        while self.after_capture:
            self.after_capture.pop(0)()


def plain_optimizer(optimizer: Optimizer | None) -> Optimizer | None:
    """Without Accelerate's wrapper."""
    is_wrapped = getattr(optimizer, "_is_accelerate_prepared", False)
    return vars(optimizer)["optimizer"] if is_wrapped else optimizer


def _split_inputs(run: Run, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """The values stay the same. Without this, every rank would compute all the rows."""
    tensors = {key: each for key, each in (*enumerate(args), *kwargs.items()) if isinstance(each, Tensor)}
    if run.world_size == 1 or run.is_gathered or any(type(each) is BatchTensor for each in tensors.values()):
        return None
    split = run.split(tensors)
    return tuple(split.get(*each) for each in enumerate(args)), {
        k: split.get(k, v) for k, v in kwargs.items()
    }


class _GlobalLoader(DataLoader[Any]):
    """Outside the trainer's work it gives whole batches, as to a script that looks at one."""

    def __init__(self, prepared: Any, accelerator: GlobalAccelerator, *, counts_rows: bool) -> None:
        self._loader: DataLoader[Any] = prepared.base_dataloader
        seeding = self._loader.worker_init_fn
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
            self._loader.worker_init_fn = functools.partial(seeding, rank=0)
        vars(self).update(vars(self._loader))
        self._prepared: Any = weakref.proxy(prepared)
        self._accelerator, self._counts_rows = accelerator, counts_rows
        self._batches: Batches | None = None

    def __iter__(self) -> Any:
        if not self._accelerator.is_active:
            return iter(self._loader)
        if self._batches is None:
            self._batches = self._accelerator.run.batches(self._loader)
        batches = iter(self._batches)
        with warnings.catch_warnings():  # The model's inputs are split, whatever the batch is.
            warnings.filterwarnings("ignore", NOTHING_TO_SPLIT, ShardwiseWarning)
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        return map(self._count_rows, batches) if self._counts_rows else batches

    def _count_rows(self, batch: Any) -> Any:
        """As Accelerate's own loader of streams does, so that a short last batch weighs less."""
        self._prepared.remainder = find_batch_size(batch)
        return batch
