"""What a model's export consists of, so that `from_pretrained` gives the trained model back."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwise.checkpoint.export_listing import Listing
from shardwise.checkpoint.held import Form
from shardwise.run.state import hugging_face

_T = TypeVar("_T")

_PEFT_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)")
"""Where, in a key, a layer of PEFT's leads on to the layer that it has replaced."""
_DORA = re.compile(r"\.lora_magnitude_vector$")
"""PEFT reads such a key with `.weight` or without, and transformers only with."""
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""LoRA's others, such as PiSSA, take the adapter's first values out of the base's weights."""


class _Obstacle(Exception):
    """Why a PEFT model cannot be exported as an adapter."""


class Lister:
    def __init__(self, model: nn.Module, sources: Iterable[str]) -> None:
        self._model, self._sources = model, list(sources)
        self._last: dict[object, tuple[object, Any]] = {}

    def add_sources(self, sources: Iterable[str]) -> None:
        self._sources = list(dict.fromkeys([*self._sources, *sources]))

    def list(self, entries: Mapping[str, Any], keys: dict[str, str], trained: Set[str]) -> Listing:
        """`keys` names the tensors of the `state_dict()`'s `entries`. Those in `trained` may have moved."""
        model: Any = dict(self._model.named_children()).get("_orig_mod", self._model)
        forms = {key: Form(entries[key].dtype, tuple(entries[key].shape)) for key in keys}
        if not _has_adapter(model):
            base, prefix = _unwrapped(model)
            listing = self._whole(base, *(_of_base(keys, forms, prefix) if prefix else (keys, forms)))
        else:
            try:
                listing = self._adapter(model, keys, forms, trained)
            except Exception as error:  # No reason to lose the weights.
                reason = str(error) if isinstance(error, _Obstacle) else f"PEFT raised {error!r}"
                named = {"base_model_name_or_path": getattr(model, "name_or_path", None)}
                listing = Listing(keys, adapter_config=named, obstacle=reason)
        return replace(listing, left_out=[key for key in entries if key not in keys], sources=self._sources)

    def _whole(self, model: Any, keys: dict[str, str], forms: Mapping[str, Form]) -> Listing:
        return hugging_face.with_configs(self._cached(hugging_face.list_tensors, model, keys, forms), model)

    def _cached(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Every save needs a listing, and converting the keys of many experts takes seconds."""
        if function not in self._last or self._last[function][0] != arguments:
            self._last[function] = arguments, function(*arguments)
        result: _T = self._last[function][1]
        return result

    def _adapter(
        self, model: Any, keys: dict[str, str], forms: Mapping[str, Form], trained: Set[str]
    ) -> Listing:
        """For a `PeftModel`, or a model that has had an adapter put into it."""
        peft = sys.modules["peft"]
        name = _active_adapter(model)
        is_wrapped = isinstance(model, peft.PeftModel)
        base, config = model.get_base_model() if is_wrapped else model, model.peft_config[name]

        # PEFT picks and renames the adapter's entries. It gets stand-ins, or it would gather the real ones.
        stand_ins: dict[str, Tensor] = {
            key: torch.empty(form.shape, device="meta") for key, form in forms.items()
        }
        names = {id(stand_in): keys[key] for key, stand_in in stand_ins.items()}
        chosen = peft.get_peft_model_state_dict(model, stand_ins, name, save_embedding_layers=False)
        if not all(id(tensor) in names for tensor in chosen.values()):
            raise _Obstacle("PEFT computes this kind of adapter's file from the weights")
        prefix = "" if is_wrapped else _PEFT_PREFIX
        adapter = {prefix + _DORA.sub(r"\g<0>.weight", key): names[id(each)] for key, each in chosen.items()}

        base_keys, base_forms = _of_base(keys, forms, _PEFT_PREFIX if is_wrapped else "")
        if lost := trained - set(adapter.values()) - set(base_keys.values()):
            raise _Obstacle(
                f"{min(lost)} is trained, but is in neither the active adapter nor the base model"
            )

        settings = json.loads(json.dumps(config.to_dict(), default=sorted))
        settings |= {"inference_mode": True, "base_model_name_or_path": getattr(base, "name_or_path", None)}
        if config.task_type is None:
            library, kind = type(base).__module__, type(base).__name__
            settings["auto_mapping"] = {"base_model_class": kind, "parent_library": library}
        if settings.get("init_lora_weights", True) not in _PLAIN_INITS:
            settings["init_lora_weights"] = True

        listing = self._whole(base, base_keys, base_forms)
        # The adapter brings its own values for some, as for a new head or for trained biases.
        needed = {name for key, name in base_keys.items() if _PEFT_PREFIX + key not in adapter}
        unused = set(base_keys.values()) - needed | set(adapter.values())
        pretrained = self._cached(hugging_face.find_pretrained, base, base_keys, base_forms, listing, unused)
        return replace(listing, adapter=adapter, adapter_config=settings, pretrained=pretrained)


def _has_adapter(model: Any) -> bool:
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


def _of_base(
    keys: Mapping[str, str], forms: Mapping[str, Form], prefix: str
) -> tuple[dict[str, str], dict[str, Form]]:
    own = dict(_base_keys(keys, prefix))
    return {key: keys[wrapped] for key, wrapped in own.items()}, {k: forms[w] for k, w in own.items()}


def _active_adapter(model: nn.Module) -> str:
    if not (layers := _adapter_layers(model)):
        raise _Obstacle("its adapter is not made of layers, as LoRA is")
    if any(layer.merged for layer in layers):
        raise _Obstacle("its adapter is merged into the base model")
    if len(names := {name for layer in layers for name in layer.active_adapters}) != 1:
        raise _Obstacle(f"it has {len(names)} active adapters")
    return str(names.pop())


def _base_keys(keys: Mapping[str, str], prefix: str) -> Iterator[tuple[str, str]]:
    """Those that the model had before PEFT changed it, as it spelled them, each with its key now."""
    wrappers = {key[: match.start()] for key in keys for match in _WRAPPED.finditer(key)}
    for key in keys:
        exits = (at for at, letter in enumerate(key) if letter == "." and key[:at] in wrappers)
        if key.startswith(prefix) and all(_WRAPPED.match(key, at) for at in exits):
            yield _WRAPPED.sub("", key).removeprefix(prefix), key
