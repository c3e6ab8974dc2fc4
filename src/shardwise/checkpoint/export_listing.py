"""Describes a model's export: file names, keys, and the conversions that make its tensors.

[Note: recorded conversions] transformers says in code how a model's tensors become those of its files. A
checkpoint must hold that as data, since it is exported without the model and may run no code. So a function
that splits, joins or transposes tensors is recorded as JSON, and replayed one tensor at a time. Only the
operations in `_OPERATIONS` exist.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise.checkpoint.tensors import TensorMeta

# --- File names, which are those that Hugging Face's libraries look for ---

MODEL, DIFFUSERS = STEMS = ("model", "diffusion_pytorch_model")
"""How the names of a model's weights begin."""
CONFIG, GENERATION_CONFIG = CONFIGS = ("config.json", "generation_config.json")
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
BASE = "base"
"""The subfolder for an adapter's base model. Beside the adapter, it would pass for the trained model."""
VALUES, TENSORS_IN_VALUES = "extra_state.json", "extra_state.safetensors"

_LOADED = "|".join([*STEMS, "pytorch_model", "adapter_model", "consolidated"])
WEIGHTS = re.compile(
    rf"({_LOADED})(\.safetensors)?(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)|extra_state\.safetensors"
)
"""The weights that loaders take from a folder unless they are asked for others."""
ENTRY_POINTS = re.compile(
    rf"({_LOADED})\.(safetensors|bin)\.index\.json|adapter_config\.json|extra_state\.json"
)
"""The files by which loaders find weights."""


# --- Conversions ---

ConversionSteps = Mapping[str, list[Any]]
"""By the name of its result, each `[operation, arguments, keywords]`. A tensor is `{"$tensor": name}`."""

_FUNCTIONS = ("cat", "stack")
_METHODS = (
    *("chunk", "split", "unbind", "narrow", "select", "__getitem__"),
    *("squeeze", "unsqueeze", "transpose", "permute", "t", "reshape", "view", "flatten", "unflatten"),
    *("contiguous", "clone", "new_zeros"),
)
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _FUNCTIONS},
    **{name: getattr(Tensor, name) for name in _METHODS},
    "item": lambda results, index: results[index],
}


def record_conversions(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
    keys: Mapping[str, str],
    metas: Mapping[str, TensorMeta],
) -> tuple[dict[str, str], ConversionSteps]:
    """Runs `convert` on a state dict of meta tensors. `keys` names each one's tensor, and `metas` is by key.
    Returns the result's keys, with the steps that make its new tensors."""
    state = {key: _meta_tensor(metas[key]) for key in keys}
    recorder = _ConversionRecorder({id(state[key]): name for key, name in keys.items()})
    with recorder:
        converted = convert(dict(state))
    return {key: recorder.name_of(tensor) for key, tensor in converted.items()}, recorder.steps


def replay_conversion(
    steps: ConversionSteps, names: Iterable[str], fetch: Callable[[str], Tensor]
) -> Iterator[Tensor]:
    """The tensor of each name. Holds only what the last was made from, which the next often needs too."""
    held: dict[str, Any] = {}

    def value_of(name: str) -> Any:
        if name not in held and name in steps:
            operation, arguments, keywords = steps[name]
            options = {key: _decode(value, value_of) for key, value in keywords.items()}
            held[name] = _OPERATIONS[operation](*_decode(arguments, value_of), **options)
        elif name not in held:
            held[name] = fetch(name)
        return held[name]

    try:
        for name in names:
            for stale in held.keys() - _ancestors(steps, name):
                del held[stale]
            yield value_of(name)
    finally:
        held.clear()  # `value_of` refers to itself, so only the garbage collector would free them.


def metas_after(
    steps: ConversionSteps, names: Iterable[str], metas: Mapping[str, TensorMeta]
) -> dict[str, TensorMeta]:
    """Those of the tensors that `steps` make."""
    made = [name for name in names if name in steps]
    tensors = replay_conversion(steps, made, lambda name: _meta_tensor(metas[name]))
    return {name: TensorMeta(each.dtype, tuple(each.shape)) for name, each in zip(made, tensors, strict=True)}


class _ConversionRecorder(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.steps: dict[str, list[Any]] = {}
        self._names = names
        self._results: list[Tensor] = []
        """Kept, so that no other tensor gets the `id` of one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operation = func(*args, **(kwargs or {})), func.__name__
        parts = result if isinstance(result, tuple | list) else [result]
        if not any(isinstance(part, Tensor) for part in parts):
            if operation == "__setitem__":
                raise NotImplementedError("it writes into a tensor")
            return result
        if operation not in (*_FUNCTIONS, *_METHODS):
            raise NotImplementedError(f"it calls {operation}")
        if id(result) in self._names:  # As from `contiguous`, if there was nothing to do.
            return result
        options = {key: self._encode(value) for key, value in (kwargs or {}).items()}
        name = self._add(operation, self._encode(args), options)
        for index, part in enumerate(parts):
            self._names[id(part)] = (
                name if part is result else self._add("item", [{"$tensor": name}, index], {})
            )
            self._results.append(part)
        return result

    def name_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            raise NotImplementedError("it uses a tensor that is not in the state dict")
        return self._names[id(tensor)]

    def _add(self, *step: Any) -> str:
        name = f"converted/{len(self.steps)}"
        self.steps[name] = list(step)
        return name

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"$tensor": self.name_of(value)}
        if isinstance(value, list):
            return [self._encode(item) for item in value]
        if isinstance(value, tuple):
            return {"$tuple": self._encode(list(value))}
        if isinstance(value, slice):
            return {"$slice": self._encode([value.start, value.stop, value.step])}
        if value is Ellipsis:
            return {"$ellipsis": None}
        if value is None or isinstance(value, int):
            return value
        raise NotImplementedError(f"it passes a {type(value).__name__}")


def _decode(value: Any, value_of: Callable[[str], Any]) -> Any:
    match value:
        case None | int():
            return value
        case list():
            return [_decode(item, value_of) for item in value]
        case {"$tensor": name}:
            return value_of(name)
        case {"$tuple": items}:
            return tuple(_decode(items, value_of))
        case {"$slice": bounds}:
            return slice(*_decode(bounds, value_of))
        case {"$ellipsis": None}:
            return Ellipsis
    raise ValueError(f"{value!r:.40} is no argument of a conversion")


def _ancestors(steps: ConversionSteps, name: str) -> set[str]:
    """With `name` itself."""
    found, waiting = {name}, [name]
    while waiting:
        _, arguments, keywords = steps.get(waiting.pop(), (None, [], {}))
        inputs: list[str] = []
        _decode([arguments, *keywords.values()], inputs.append)
        waiting += set(inputs) - found
        found.update(inputs)
    return found


def _meta_tensor(meta: TensorMeta) -> Tensor:
    return torch.empty(meta.shape, dtype=meta.dtype, device="meta")


# --- The listing ---

_REQUIRED = ("keys", "left_out", "configs")


@dataclass
class Listing:
    """What a model's export consists of. A checkpoint holds it, so that it exports without the model."""

    keys: dict[str, str] = field(default_factory=dict)
    """For each key in the model's files, a tensor's name. Tied keys share one, and each gets a copy."""
    left_out: list[str] = field(default_factory=list)
    """The keys of its `state_dict()` whose values are not tensors."""
    configs: dict[str, str] = field(default_factory=dict)
    """The text of the files that `from_pretrained` needs."""
    stem: str = MODEL
    conversions: ConversionSteps | None = None
    """If the keys are those of transformers' `save_pretrained`, the steps that make some of their tensors."""
    adapter: dict[str, str] = field(default_factory=dict)
    """As `keys`, for a PEFT adapter. `keys` and `configs` are then its base's."""
    adapter_config: dict[str, Any] = field(default_factory=dict)
    """With an obstacle, only the name of the base."""
    pretrained: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each tensor that an adapter needs of its base, the file and key from which `from_pretrained` would
    take it. If they are all equal, the base need not be written."""
    obstacle: str = ""
    """What keeps a PEFT model from being exported as an adapter."""
    faults: list[str] = field(default_factory=list)
    """What will be wrong with the export, and why."""
    sources: list[str] = field(default_factory=list)
    """The files and folders whose weights the run started from."""

    def as_json(self) -> dict[str, Any]:
        defaults = vars(Listing())
        return {key: value for key, value in vars(self).items() if key in _REQUIRED or value != defaults[key]}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """No file's name is taken from `saved`, which may come from anywhere."""
        listing = cls(**{each.name: saved[each.name] for each in fields(cls) if each.name in saved})
        listing.configs = {name: listing.configs[name] for name in CONFIGS if name in listing.configs}
        if listing.stem not in STEMS:
            raise ValueError(f"{listing.stem!r:.40} is no name for weights")
        return listing
