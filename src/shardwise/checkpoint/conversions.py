"""A function that splits, joins or transposes tensors, recorded as JSON and replayed one tensor at a time.

transformers says in code how a model's tensors become those of its files. A checkpoint must hold that as
data, since it is exported without the model and may run no code. Only the operations listed here exist.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise.checkpoint.held import Form

Steps = Mapping[str, list[Any]]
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


def record(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
    keys: Mapping[str, str],
    forms: Mapping[str, Form],
) -> tuple[dict[str, str], Steps]:
    """Runs `convert` on a state dict of meta tensors. `keys` names each one's tensor, and `forms` is by key.
    Returns the result's keys, with the steps that make its new tensors."""
    state = {key: _hollow(forms[key]) for key in keys}
    recorder = _Recorder({id(state[key]): name for key, name in keys.items()})
    with recorder:
        converted = convert(dict(state))
    return {key: recorder.name_of(tensor) for key, tensor in converted.items()}, recorder.steps


def replay(steps: Steps, names: Iterable[str], fetch: Callable[[str], Tensor]) -> Iterator[Tensor]:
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


def forms_after(steps: Steps, names: Iterable[str], forms: Mapping[str, Form]) -> dict[str, Form]:
    """Those of the tensors that `steps` make."""
    made = [name for name in names if name in steps]
    tensors = replay(steps, made, lambda name: _hollow(forms[name]))
    return {name: Form(each.dtype, tuple(each.shape)) for name, each in zip(made, tensors, strict=True)}


class _Recorder(TorchFunctionMode):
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


def _ancestors(steps: Steps, name: str) -> set[str]:
    """With `name` itself."""
    found, waiting = {name}, [name]
    while waiting:
        _, arguments, keywords = steps.get(waiting.pop(), (None, [], {}))
        inputs: list[str] = []
        _decode([arguments, *keywords.values()], inputs.append)
        waiting += set(inputs) - found
        found.update(inputs)
    return found


def _hollow(form: Form) -> Tensor:
    return torch.empty(form.shape, dtype=form.dtype, device="meta")
