"""`save_pretrained` for a sharded model, with the files that it writes on one device."""

from typing import Any

import torch
import transformers
from accelerate.utils import is_peft_model
from torch import Tensor, nn

from shardwise._utils.wrap_forward import Forward
from shardwise.comm.communicator import compare
from shardwise.run.checkpointing.huggingface import has_adapter
from shardwise.run.run import Run


def is_adapted(model: nn.Module) -> bool:
    return is_peft_model(model) and has_adapter(model)


def save_pretrained(
    run: Run, model: Any, module: nn.Module, save: Forward, /, *args: Any, **kwargs: Any
) -> None:
    """For a `module` of the run's `model`. A script calls it on every rank, and may load the files next."""
    if run.is_gathered:
        save(*args, **kwargs)
        return
    is_plain_call = len(args) == 1 and not kwargs
    if is_plain_call and _is_exported(module, model):
        run.export(args[0], overwrite=True)
    elif is_plain_call and is_adapted(module) and (entries := _adapter_entries(run, module)):
        if run.rank == 0:
            save(*args, state_dict=entries)
        run.comm.barrier()
    else:
        with run.gathered():
            if run.rank == 0:
                save(*args, **kwargs)


def _is_exported(module: nn.Module, model: Any) -> bool:
    """Whether `run.export` of `model` writes the files that the `save_pretrained` of this part of it does."""
    if is_peft_model(model):
        return not has_adapter(model) and module is model.get_base_model()
    return module is model and isinstance(model, transformers.PreTrainedModel)


def _adapter_entries(run: Run, model: Any) -> dict[str, Any] | None:
    """A `state_dict()` in which only what PEFT writes has values. None if PEFT needs more than that.

    Unlike an export, PEFT writes every adapter, and embeddings that were resized, but never the base.
    """
    import peft

    if run.sync or any(each.is_prompt_learning for each in model.peft_config.values()):
        return None
    entries: dict[str, Any] = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
    stand_ins = {key: torch.empty(each.shape, device="meta") for key, each in entries.items()}
    places = {id(each): place for place, each in enumerate(stand_ins.values())}
    try:
        files = [peft.get_peft_model_state_dict(model, stand_ins, name) for name in model.peft_config]
        own = [places[id(each)] for file in files for each in file.values()]
    except (KeyError, RuntimeError):  # It computes the file from the weights' values.
        own = None
    everyones = compare(run.comm, own, "save_pretrained()")  # PEFT may ask the Hub, which may not answer.
    if None in everyones:
        return None
    keys = list(entries)
    for key in (keys[place] for place in sorted(set().union(*everyones))):
        stand_ins[key] = entries[key].full_tensor() if hasattr(entries[key], "full_tensor") else entries[key]
    return stand_ins
