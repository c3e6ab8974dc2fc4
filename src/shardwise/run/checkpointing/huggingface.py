"""Lists what a model's export consists of, so that `from_pretrained` gives the trained model back."""

import copy
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwise._torch.quantised import is_quantised
from shardwise._utils.stores import real_name
from shardwise.checkpoint import export_folder
from shardwise.checkpoint.export import Listing, record_conversions
from shardwise.checkpoint.safetensors import StoredTensor
from shardwise.checkpoint.tensors import TensorMeta
from shardwise.init.pretrained import WeightFiles, is_diffusers, is_pretrained, translate

_T = TypeVar("_T")

Keys = dict[str, str]
"""For each key of a `state_dict()`, its tensor's name in a checkpoint. Tied keys share one."""
Metas = Mapping[str, TensorMeta]
"""By the names in a checkpoint."""


class ExportLister:
    """Makes the listing of a plain model, or one of transformers, diffusers or PEFT, at each save."""

    def __init__(self, model: nn.Module, sources: Iterable[str]) -> None:
        self._model, self._sources = model, list(sources)
        self._last: dict[object, tuple[object, Any]] = {}

    def add_sources(self, sources: Iterable[str]) -> None:
        self._sources = list(dict.fromkeys([*self._sources, *sources]))

    def list(self, entries: Mapping[str, Any], keys: Keys, trained: Set[str]) -> Listing:
        """`keys` names the tensors of the `state_dict()`'s `entries`. Those in `trained` may have changed."""
        model: Any = dict(self._model.named_children()).get("_orig_mod", self._model)
        metas = {name: TensorMeta.of(entries[key]) for key, name in keys.items()}
        if not has_adapter(model):
            base, prefix = _unwrapped(model)
            listing = self._list_model(base, _base_keys(keys, prefix) if prefix else keys, metas)
        else:
            try:
                listing = self._list_adapter(model, keys, metas, trained)
            except Exception as error:  # No reason to lose the weights.
                reason = str(error) if isinstance(error, _Obstacle) else f"PEFT raised {error!r}"
                named = {"base_model_name_or_path": getattr(model, "name_or_path", None)}
                listing = Listing(keys, adapter_config=named, obstacle=reason)
        left_out = [key for key in entries if key not in keys]
        return replace(listing, left_out=left_out, sources=self._sources, is_quantised=_is_quantised(model))

    def _list_model(self, model: Any, keys: Keys, metas: Metas) -> Listing:
        listing = self._cached(_list_tensors, model, keys, metas)
        try:
            return replace(listing, configs=_configs(model))
        except Exception as error:  # No reason to lose the weights.
            fault = f"It lacks config.json, since writing the configuration raised {error!r}"
            return replace(listing, faults=[*listing.faults, fault])

    def _cached(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Every save needs a listing, and converting the keys of many experts takes seconds."""
        if function not in self._last or self._last[function][0] != arguments:
            self._last[function] = arguments, function(*arguments)
        result: _T = self._last[function][1]
        return result

    def _list_adapter(self, model: Any, keys: Keys, metas: Metas, trained: Set[str]) -> Listing:
        """For a `PeftModel`, or a model that has had an adapter put into it."""
        peft = sys.modules["peft"]
        name = _active_adapter(model)
        is_wrapped = isinstance(model, peft.PeftModel)
        base, config = model.get_base_model() if is_wrapped else model, model.peft_config[name]

        # PEFT picks and renames the adapter's entries. It gets stand-ins, or it would gather the real ones.
        stand_ins = _meta_state_dict(keys, metas)
        names = {id(stand_in): keys[key] for key, stand_in in stand_ins.items()}
        chosen = peft.get_peft_model_state_dict(model, stand_ins, name, save_embedding_layers=False)
        if not all(id(tensor) in names for tensor in chosen.values()):
            raise _Obstacle("PEFT computes this kind of adapter's file from the weights")
        prefix = "" if is_wrapped else _PEFT_PREFIX
        adapter = {prefix + _DORA.sub(r"\g<0>.weight", key): names[id(each)] for key, each in chosen.items()}

        base_keys = _base_keys(keys, _PEFT_PREFIX if is_wrapped else "")
        if lost := trained - set(adapter.values()) - set(base_keys.values()):
            raise _Obstacle(
                f"{min(lost)} is trained, but is in neither the active adapter nor the base model"
            )

        settings = json.loads(json.dumps(config.to_dict(), default=sorted))
        settings |= {"inference_mode": True, "base_model_name_or_path": getattr(base, "name_or_path", None)}
        if config.task_type is None:
            library, kind = type(base).__module__, type(base).__name__
            settings["auto_mapping"] = {"base_model_class": kind, "parent_library": library}
        # A quantised base is not written, so PEFT must change it again on loading.
        if settings.get("init_lora_weights", True) not in _PLAIN_INITS and not _is_quantised(base):
            settings["init_lora_weights"] = True

        listing = self._list_model(base, base_keys, metas)
        # The adapter brings its own values for some, as for a new head or for trained biases.
        needed = {name for key, name in base_keys.items() if _PEFT_PREFIX + key not in adapter}
        unused = set(base_keys.values()) - needed | set(adapter.values())
        pretrained = self._cached(_find_pretrained, base, base_keys, metas, listing, unused)
        listing = replace(listing, adapter=adapter, adapter_config=settings, pretrained=pretrained)
        if not _is_quantised(base):
            return listing
        first_keys = {name: key for key, name in reversed(keys.items())}
        unquantised = {prefix + first_keys[name]: name for name in base_keys.values() if name not in unused}
        return replace(listing, unquantised=unquantised)


def _is_quantised(model: nn.Module) -> bool:
    return any(map(is_quantised, model.parameters()))


def _meta_state_dict(keys: Keys, metas: Metas) -> dict[str, Tensor]:
    return {key: torch.empty(metas[name].shape, device="meta") for key, name in keys.items()}


# --- What `save_pretrained` would write ---

_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
"""The settings of a configuration that do not change what the model computes."""


def _list_tensors(model: Any, keys: Keys, metas: Metas) -> Listing:
    """For a model of transformers or diffusers, found without its values."""
    if not is_pretrained(model):
        return Listing(keys, stem=export_folder.DIFFUSERS if is_diffusers(model) else export_folder.MODEL)
    from transformers.core_model_loading import revert_weight_conversion

    try:
        revert = functools.partial(revert_weight_conversion, model)
        reverted, steps = record_conversions(revert, _keys_to_save(model, keys), metas)
    except Exception as error:  # No reason to lose the weights.
        fault = f"It has the keys of the state_dict(), since transformers' conversion failed ({error!r})"
        return Listing(keys, faults=[fault])
    return Listing(reverted, conversions=steps)


def _find_pretrained(
    model: Any, keys: Keys, metas: Metas, listing: Listing, unused: set[str]
) -> dict[str, tuple[str, str]]:
    """For each tensor of `listing` but the `unused`, the file and key that `from_pretrained` would read under
    the model's name. Empty if the files are not on this host, lack a tensor, or are of another model."""
    if not is_pretrained(model):
        return {}
    try:
        folder = _folder_of(model.name_or_path)
        if _settings(model, type(model.config).from_pretrained(folder)) != _settings(model, model.config):
            return {}
        stored = WeightFiles(folder).tensors
        candidates = translate(model, stored, _meta_state_dict(keys, metas))
    except Exception:  # Whatever the reason, writing the base is right.
        return {}
    # The files may have older names, or lack the base model's prefix. A converted tensor has its saved key.
    converted = listing.conversions or {}
    places = {name: key for key, name in listing.keys.items() if name in converted and key in stored}
    for key, name in keys.items():
        if (candidate := candidates.get(key)) and isinstance(candidate.source, StoredTensor):
            places[name] = candidate.keys[0]
    needed = [name for name in listing.keys.values() if name not in unused]
    if not all(name in places for name in needed):
        return {}
    return {name: (real_name(stored[places[name]].path), places[name]) for name in needed}


def _keys_to_save(model: Any, keys: Keys) -> Keys:
    """A tied key is left out only if `from_pretrained` will tie it again, as the configuration says."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    kept = {key: name for key, name in keys.items() if key not in (model._keys_to_ignore_on_save or ())}
    stand_ins: dict[str, Tensor] = {name: torch.empty(1, device="cpu") for name in kept.values()}
    try:
        once = remove_tied_weights_from_state_dict(
            {key: stand_ins[name] for key, name in kept.items()}, model
        )
        ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    except (RuntimeError, ValueError):  # The model's ties are not those that its class declares.
        return kept
    tied = {*ties, *ties.values()}
    return {key: name for key, name in kept.items() if key in once or key not in tied}


def _configs(model: Any) -> dict[str, str]:
    if is_diffusers(model):
        return {export_folder.CONFIG: model.to_json_string()} if hasattr(model, "to_json_string") else {}
    if not is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    vars(config).pop("transformers_weights", None)  # It names the file that the model was read from.
    texts = {export_folder.CONFIG: config.to_json_string()}
    if (generation := getattr(model, "generation_config", None)) is not None:
        texts[export_folder.GENERATION_CONFIG] = generation.to_json_string(keys_to_pop=["compile_config"])
    return texts


def _folder_of(name: str) -> Path:
    """A model's own folder, or its copy in the Hub's cache. Downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(name):
        return Path(name).absolute()
    if not isinstance(config := try_to_load_from_cache(name, export_folder.CONFIG), str):
        raise FileNotFoundError(name)
    return Path(config).parent


def _settings(model: Any, config: Any) -> object:
    # A classifier finds its last token by the padding's id, but a decoder's logits do not depend on it.
    is_decoder = model.can_generate() and not config.is_encoder_decoder
    ignored = _INCIDENTAL | ({"pad_token_id", "bos_token_id", "eos_token_id"} if is_decoder else set())
    if _is_quantised(model):
        ignored |= {"quantization_config"}
    return json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda table: {key: value for key, value in table.items() if key not in ignored},
    )


# --- PEFT's wrappers and adapters ---

_PEFT_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)")
"""Where, in a key, a layer of PEFT's leads on to the layer that it has replaced."""
_DORA = re.compile(r"\.lora_magnitude_vector$")
"""PEFT reads such a key with `.weight` or without, and transformers only with."""
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""LoRA's others, such as PiSSA, take the adapter's first values out of the base's weights."""


class _Obstacle(Exception):
    """Why a PEFT model cannot be exported as an adapter."""


def has_trained_copy(name: str) -> bool:
    """Whether PEFT's `modules_to_save` has frozen a parameter. It is often a new head, drawn at random."""
    return ".original_module." in name


def has_adapter(model: Any) -> bool:
    """`merge_and_unload()` takes out the adapter's layers, but leaves the `PeftModel` around the base."""
    if "peft" not in sys.modules or not (configs := getattr(model, "peft_config", None)):
        return False
    has_no_layers = any(each.is_prompt_learning or each.is_adaption_prompt for each in configs.values())
    return has_no_layers or bool(_adapter_layers(model))


def _unwrapped(model: Any) -> tuple[Any, str]:
    """The model inside any wrappers of PEFT's, and the prefix that they give its keys."""
    prefix = ""
    if peft := sys.modules.get("peft"):
        if isinstance(model, peft.PeftModel | peft.PeftMixedModel):
            model, prefix = model.base_model, "base_model."
        if isinstance(model, peft.tuners.tuners_utils.BaseTuner):
            model, prefix = model.model, f"{prefix}model."
    return model, prefix


def _adapter_layers(model: nn.Module) -> list[Any]:
    kind = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer
    return [module for module in model.modules() if isinstance(module, kind)]


def _active_adapter(model: nn.Module) -> str:
    if not (layers := _adapter_layers(model)):
        raise _Obstacle("its adapter is not made of layers, as LoRA is")
    if any(layer.merged for layer in layers):
        raise _Obstacle("its adapter is merged into the base model")
    if len(names := {name for layer in layers for name in layer.active_adapters}) != 1:
        raise _Obstacle(f"it has {len(names)} active adapters")
    return str(names.pop())


def _base_keys(keys: Keys, prefix: str) -> Keys:
    """Those that the model had before PEFT changed it, as it spelled them."""
    wrappers = {key[: match.start()] for key in keys for match in _WRAPPED.finditer(key)}
    found = {}
    for key, name in keys.items():
        exits = (at for at, letter in enumerate(key) if letter == "." and key[:at] in wrappers)
        if key.startswith(prefix) and all(_WRAPPED.match(key, at) for at in exits):
            found[_WRAPPED.sub("", key).removeprefix(prefix)] = name
    return found
