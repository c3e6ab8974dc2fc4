"""What a model's export consists of, so that `from_pretrained` gives the trained model back."""

import copy
import json
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.checkpoint.export import Listing
from shardwise.errors import ShardwiseWarning

_PEFT_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)")
"""Where, in a key, a layer of PEFT's leads on to the layer that it has replaced."""
_DORA = re.compile(r"\.lora_magnitude_vector$")
"""PEFT reads such a key with `.weight` or without, and transformers only with."""
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""LoRA's others, such as PiSSA, take the adapter's first values out of the base's weights."""


class _Obstacle(Exception):
    """Why a PEFT model cannot be exported as an adapter."""


def list_export(
    model: nn.Module, entries: Mapping[str, Any], keys: dict[str, str], trained: Set[str], source: str | None
) -> Listing:
    """`keys` names the tensors of the `state_dict()`'s `entries`. Those in `trained` may have moved.

    `source` is that of the model's `Origin`.
    """
    inner = dict(model.named_children()).get("_orig_mod", model)
    left_out = [key for key in entries if key not in keys]
    if "peft" not in sys.modules or not getattr(inner, "peft_config", None):
        return Listing(keys, left_out, _configs(inner))
    try:
        return _adapter_listing(inner, {key: entries[key] for key in keys}, keys, trained, left_out, source)
    except Exception as error:  # No reason to lose the weights.
        reason = str(error) if isinstance(error, _Obstacle) else f"PEFT raised {error!r}"
        base = {"base_model_name_or_path": getattr(inner, "name_or_path", None)}
        return Listing(keys, left_out, adapter_config=base, obstacle=reason)


def _adapter_listing(
    model: Any,
    entries: Mapping[str, Tensor],
    keys: dict[str, str],
    trained: Set[str],
    left_out: list[str],
    source: str | None,
) -> Listing:
    """For a `PeftModel`, or a model that has had an adapter put into it."""
    peft = sys.modules["peft"]
    name = _active_adapter(model)
    is_wrapped = isinstance(model, peft.PeftModel)
    base, config = model.get_base_model() if is_wrapped else model, model.peft_config[name]

    # PEFT picks and renames the adapter's entries. It gets stand-ins, since it would gather the real ones.
    stand_ins = {key: torch.empty(entry.shape, device="meta") for key, entry in entries.items()}
    names = {id(stand_in): keys[key] for key, stand_in in stand_ins.items()}
    chosen = peft.get_peft_model_state_dict(model, stand_ins, name, save_embedding_layers=False)
    if not all(id(tensor) in names for tensor in chosen.values()):
        raise _Obstacle("PEFT computes this kind of adapter's file from the weights")
    prefix = "" if is_wrapped else _PEFT_PREFIX
    adapter = {prefix + _DORA.sub(r"\g<0>.weight", key): names[id(each)] for key, each in chosen.items()}

    base_keys = dict(_base_keys(keys, _PEFT_PREFIX if is_wrapped else ""))
    also_trained = trained - set(adapter.values())
    if lost := also_trained - set(base_keys.values()):
        raise _Obstacle(f"{min(lost)} is trained, but is in neither the active adapter nor the base model")

    settings = json.loads(json.dumps(config.to_dict(), default=sorted))
    settings |= {"inference_mode": True, "base_model_name_or_path": getattr(base, "name_or_path", None)}
    if config.task_type is None:
        library, kind = type(base).__module__, type(base).__name__
        settings["auto_mapping"] = {"base_model_class": kind, "parent_library": library}
    if settings.get("init_lora_weights", True) not in _PLAIN_INITS:
        settings["init_lora_weights"] = True
    elif not also_trained and _is_stock(base, source):
        return Listing({}, left_out, {}, adapter, settings)
    return Listing(base_keys, left_out, _configs(base), adapter, settings)


def _active_adapter(model: nn.Module) -> str:
    kind = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer
    layers: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    if not layers:
        raise _Obstacle("its adapter is not made of layers, as LoRA is")
    if any(layer.merged for layer in layers):
        raise _Obstacle("its adapter is merged into the base model")
    if len(names := {name for layer in layers for name in layer.active_adapters}) != 1:
        raise _Obstacle(f"it has {len(names)} active adapters")
    return str(names.pop())


def _base_keys(keys: Mapping[str, str], prefix: str) -> Iterator[tuple[str, str]]:
    """Those that the model had before PEFT changed it, as it spelled them."""
    wrappers = {key[: match.start()] for key in keys for match in _WRAPPED.finditer(key)}
    for key, name in keys.items():
        exits = (at for at, letter in enumerate(key) if letter == "." and key[:at] in wrappers)
        if key.startswith(prefix) and all(_WRAPPED.match(key, at) for at in exits):
            yield _WRAPPED.sub("", key).removeprefix(prefix), name


def _is_stock(base: Any, source: str | None) -> bool:
    """Whether `from_pretrained` can get these frozen weights from where the script got them."""
    if not getattr(base, "name_or_path", None):
        return False
    if source is not None and not (source and Path(source).resolve() == Path(base.name_or_path).resolve()):
        return False  # Only its configuration came from there.
    if any(getattr(module, "track_running_stats", False) for module in base.modules()):
        return False  # Those move even if nothing is trained.
    try:
        original = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    sizes = [getattr(each.get_text_config(), "vocab_size", None) for each in (original, base.config)]
    return bool(sizes[0] == sizes[1])


def _configs(model: Any) -> dict[str, str]:
    """For a Hugging Face model, what `save_pretrained` writes beside the weights."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    configs = {"config.json": config, "generation_config.json": getattr(model, "generation_config", None)}
    try:
        return {name: each.to_json_string() for name, each in configs.items() if each is not None}
    except (TypeError, ValueError) as error:  # No reason to lose the weights.
        warnings.warn(f"Exports will lack config.json: {error}", ShardwiseWarning, stacklevel=1)
        return {}
