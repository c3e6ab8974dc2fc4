"""The quantised weights of torchao and bitsandbytes, which are recognised without importing either."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise._torch.autograd import own_parameters

_LIBRARIES = ("torchao", "bitsandbytes")


def is_quantised(tensor: Tensor | None) -> bool:
    return _library_of(type(tensor)) is not None


def has_quantised_weight(module: nn.Module) -> bool:
    """Of its own. Reading the table as a dict leaves a sharded parameter sharded."""
    table = own_parameters(module)  # That of a scripted module is no dict.
    return isinstance(table, dict) and any(map(is_quantised, dict.values(table)))


def is_bitsandbytes_linear(module: nn.Module) -> bool:
    """Whether it is one of that library's own quantised linear layers, and not a subclass of the script's."""
    is_theirs = type(module).__module__ == "bitsandbytes.nn.modules"
    return is_theirs and isinstance(module, nn.Linear) and has_quantised_weight(module)


def picks_outliers(module: Any) -> bool:
    """Whether it runs LLM.int8() with a threshold, which picks the columns to keep exact from all the rows.
    To train on a CPU, bitsandbytes dequantises the weight instead."""
    if not (is_bitsandbytes_linear(module) and hasattr(module, "state")):
        return False
    return module.state.threshold > 0 and not (module.training and module.weight.is_cpu)


def unsharded_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The quantised weights, and the frozen biases of bitsandbytes' layers, which convert those in place."""
    biases = {
        id(own_parameters(module).get("bias"))
        for module in model.modules()
        if _library_of(type(module)) == "bitsandbytes" and has_quantised_weight(module)
    }
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if is_quantised(parameter) or (id(parameter) in biases and not parameter.requires_grad)
    }


def scales_of(layer: nn.Module) -> dict[str, Tensor]:
    """The entries that a quantised layer adds to a `state_dict()`, beside its parameters and buffers."""
    entries: dict[str, Any] = {}
    layer._save_to_state_dict(entries, "", True)
    own = {*layer._parameters, *layer._buffers, "_extra_state"}
    return {key: value for key, value in entries.items() if key not in own}


def plain_tensors(tensor: Any) -> list[Tensor]:
    """Those that hold its values, the quantised integers first."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor.data]
    return [each for name in tensor.__tensor_flatten__()[0] for each in plain_tensors(getattr(tensor, name))]


def _find_library(kind: type) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


_library_of: Callable[[type], str | None] = functools.cache(_find_library)
