"""What `save_pretrained` would write for a model of transformers or diffusers, found without its values."""

import copy
import functools
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint import conversions
from shardwise.checkpoint import export_names as names
from shardwise.checkpoint.export_listing import Listing
from shardwise.checkpoint.held import Form
from shardwise.checkpoint.tensor_reader import Entry
from shardwise.store.origin import customs, pretrained
from shardwise.store.origin.files import Weights

_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
"""The settings of a configuration that do not change what the model computes."""


def list_tensors(model: Any, keys: dict[str, str], forms: Mapping[str, Form]) -> Listing:
    """`keys` names the tensors of the model's `state_dict()`, and `forms` is by key."""
    if not customs.is_pretrained(model):
        return Listing(keys, stem=names.DIFFUSERS if customs.is_diffusers(model) else names.MODEL)
    from transformers.core_model_loading import revert_weight_conversion

    try:
        revert = functools.partial(revert_weight_conversion, model)
        reverted, steps = conversions.record(revert, _keys_to_save(model, keys), forms)
    except Exception as error:  # No reason to lose the weights.
        fault = f"It has the keys of the state_dict(), since transformers' conversion failed ({error!r})"
        return Listing(keys, faults=[fault])
    return Listing(reverted, conversions=steps)


def with_configs(listing: Listing, model: Any) -> Listing:
    try:
        return replace(listing, configs=_configs(model))
    except Exception as error:  # No reason to lose the weights.
        fault = f"It lacks config.json, since writing the configuration raised {error!r}"
        return replace(listing, faults=[*listing.faults, fault])


def find_pretrained(
    model: Any, keys: Mapping[str, str], forms: Mapping[str, Form], listing: Listing, unused: set[str]
) -> dict[str, tuple[str, str]]:
    """For each tensor of `listing` but the `unused`, the file and key that `from_pretrained` would read under
    the model's name. Empty if the files are not on this host, lack a tensor, or are of another model."""
    if not customs.is_pretrained(model):
        return {}
    try:
        folder = _folder_of(model.name_or_path)
        if _settings(model, type(model.config).from_pretrained(folder)) != _settings(model, model.config):
            return {}
        entries = Weights(folder).entries
        state = {key: torch.empty(form.shape, device="meta") for key, form in forms.items()}
        offers = pretrained.translate(model, entries, state)
    except Exception:  # Whatever the reason, writing the base is right.
        return {}
    # The files may have older names, or lack the base model's prefix. A converted tensor has its saved key.
    converted = listing.conversions or {}
    places = {name: key for key, name in listing.keys.items() if name in converted and key in entries}
    for key, name in keys.items():
        if (offer := offers.get(key)) and isinstance(offer.source, Entry):
            places[name] = offer.keys[0]
    needed = [name for name in listing.keys.values() if name not in unused]
    if not all(name in places for name in needed):
        return {}
    return {name: (os.path.realpath(entries[places[name]].path), places[name]) for name in needed}


def _keys_to_save(model: Any, keys: Mapping[str, str]) -> dict[str, str]:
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
    if customs.is_diffusers(model):
        return {names.CONFIG: model.to_json_string()} if hasattr(model, "to_json_string") else {}
    if not customs.is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    vars(config).pop("transformers_weights", None)  # It names the file that the model was read from.
    texts = {names.CONFIG: config.to_json_string()}
    if (generation := getattr(model, "generation_config", None)) is not None:
        texts[names.GENERATION_CONFIG] = generation.to_json_string(keys_to_pop=["compile_config"])
    return texts


def _folder_of(name: str) -> Path:
    """A model's own folder, or its copy in the Hub's cache. Downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(name):
        return Path(name).absolute()
    if not isinstance(config := try_to_load_from_cache(name, names.CONFIG), str):
        raise FileNotFoundError(name)
    return Path(config).parent


def _settings(model: Any, config: Any) -> object:
    # A classifier finds its last token by the padding's id, but a decoder's logits do not depend on it.
    is_decoder = model.can_generate() and not config.is_encoder_decoder
    ignored = _INCIDENTAL | ({"pad_token_id", "bos_token_id", "eos_token_id"} if is_decoder else set())
    return json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda table: {key: value for key, value in table.items() if key not in ignored},
    )
