"""A model's default init, by the conventions of torch, transformers and PEFT."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

Reset = Callable[[], object]

_UNREAD = ("_init_weights", "init_weights", "_initialize_weights", "initialize_weights")


def resets(model: nn.Module, is_blank: Callable[[nn.Module], bool]) -> Iterator[tuple[nn.Module, Reset]]:
    """Each module with a function that resets it, children first. `is_blank` is asked as they are run."""
    seen: set[nn.Module] = set()

    def visit(module: Any, owner: Any, adapters: dict[str, Any]) -> Iterator[tuple[nn.Module, Reset]]:
        seen.add(module)
        owner = module if is_pretrained(module) else owner
        adapters = vars(module).get("peft_config", adapters)
        # An adapter's Linear must not be reset as one: LoRA's second matrix, for one, starts at zero.
        adapter_layers = getattr(type(module), "adapter_layer_names", ())
        for name, child in module.named_children():
            if child not in seen and name not in adapter_layers:
                yield from visit(child, owner, adapters)
        if adapter_layers:
            yield from ((module, reset) for reset in _lora_resets(module, adapters))
            return
        if owner is not None:
            yield module, functools.partial(owner._init_weights, module)
        if (owner is None or is_blank(module)) and (reset := _torch_reset(module)):
            yield module, reset
            if owner is not None:  # It has the last word on the tensors that it does set.
                yield module, functools.partial(owner._init_weights, module)

    return visit(model, None, {})


def unread_method(modules: Iterable[nn.Module]) -> str | None:
    """A method that a constructor is likely to have called, with arguments that only it knows."""
    for module in modules:
        if not is_pretrained(module) and not _torch_reset(module):
            for name in filter(functools.partial(hasattr, type(module)), _UNREAD):
                return f"{type(module).__name__}.{name}"
    return None


def stock_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Those that torch's constructors reset once, in torch's way: its own, and subclasses that leave that
    to it. Not those in the models and adapters of other libraries."""
    if is_pretrained(module) or hasattr(type(module), "adapter_layer_names"):
        return
    makers = (type(module), _torch_reset(module))
    if any(str(getattr(maker, "__module__", "")).startswith("torch.nn.") for maker in makers):
        yield module
    for child in module.children():
        yield from stock_modules(child)


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_diffusers(module: nn.Module) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(module, library.ModelMixin)


def loaded_from(model: nn.Module) -> list[str]:
    """The folders from which `from_pretrained` gave the model, or parts of it, their weights."""
    module: Any
    names = set()
    for module in model.modules():
        # A model that took only its configuration from a folder has that name too, but no such record.
        if is_pretrained(module) and hasattr(module, "_weight_conversions"):
            names.add(module.name_or_path)
        elif is_diffusers(module) and not any(each.is_meta for each in module.parameters()):
            names.add(getattr(module, "config", {}).get("_name_or_path"))
    return sorted(os.fspath(name) for name in names if name and os.path.isdir(name))


def _torch_reset(module: nn.Module) -> Reset | None:
    """Looks at the class, since a wrapper may pass on its module's attributes."""
    names = (name for name in ("reset_parameters", "_reset_parameters") if hasattr(type(module), name))
    return next((getattr(module, name) for name in names), None)


def _lora_resets(layer: Any, adapters: dict[str, Any]) -> Iterator[Reset]:
    """The other ways to start LoRA change the base weights too, and are left to `init`."""
    for name, config in adapters.items():
        way = getattr(config, "init_lora_weights", None)
        if way in (True, "gaussian") and hasattr(layer, "reset_lora_parameters"):
            yield functools.partial(layer.reset_lora_parameters, name, way)
