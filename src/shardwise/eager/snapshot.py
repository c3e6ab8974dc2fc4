"""Puts a module back as it was before a run, and notices what cannot be put back.

A run that has changed anything outside the modules is not repeated. That is looked for in what a module's
attributes and its `forward` refer to. A change further away, such as a `print`, happens again.
"""

import copy
import functools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise._torch.subclass import own_buffers
from shardwise._utils import rng
from shardwise.data.workers import user_code_lock

_SCALARS = (bool, int, float, str, type(None))
_NO_STATE = (*_SCALARS, Tensor, nn.Module, type, types.ModuleType)
_SMALL_BYTES = 1 << 20
_SHORT = 64
_STEPS = 4


class Snapshot:
    """What is put back before a module runs again: the attributes of the modules, torch's generators, and
    what an activation checkpoint around the call has saved."""

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self._tables = [
            (table, table.copy()) for each in modules for table in (vars(each), own_buffers(each))
        ]
        self.generators = rng.RngSnapshot(rng.torch_generators(device))
        self._rewind = autograd.checkpoint_rewinder()

    def restore(self) -> None:
        for table, before in self._tables:
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)
        self.generators.restore()
        self._rewind()


class FullSnapshot(Snapshot):
    """Also puts back the modules' lists, dicts and small tensors, and notices other changes."""

    def __init__(self, modules: Sequence[nn.Module], arguments: Iterable[Any], device: torch.device) -> None:
        super().__init__(modules, device)
        self._modules, arguments = modules, list(arguments)
        values = [value for each in modules for value in _attributes(each)]
        self._outside = _reachable([*values, *{type(each).forward for each in modules}])
        self._states = list(map(_state_of, self._outside))
        self.has_iterator = any(isinstance(each, Iterator) for each in self._outside)
        self._containers = [(each, copy.copy(each)) for each in values if type(each) in (list, dict, set)]
        tables = (table for each in modules for table in (own_buffers(each), autograd.own_parameters(each)))
        # Reading the table as a dict leaves a sharded parameter sharded.
        tensors = [*values, *arguments, *(value for table in tables for value in dict.values(table))]
        self._versions = [(each, autograd.version(each)) for each in tensors if isinstance(each, Tensor)]
        # A write through `.data` leaves the version alone.
        small = (each for each, _ in self._versions if type(each) is Tensor and _is_small(each))
        self._values = [(each, each.detach().clone()) for each in small]
        with user_code_lock:  # A loader's threads borrow the global generators.
            self._others = rng.RngSnapshot(
                filter(rng.is_generator, (*rng.PYTHON_AND_NUMPY, *self._outside, *arguments))
            )

    @property
    def lasting_change(self) -> str:
        if any(autograd.version(each) != version for each, version in self._versions) or self._changed():
            return "it writes to an argument, a buffer or a parameter"
        restored = {id(each) for each, _ in self._containers}
        for each, before in zip(self._outside, self._states, strict=True):
            if id(each) not in restored and _state_of(each) != before:
                return f"it changes a {type(each).__name__} outside the model"
        with user_code_lock:
            return "it draws random numbers" if self._others.moved() else ""

    def numbers(self) -> list[Any]:
        """The modules' plain attributes, which a count of rows may have gone into."""
        values = (value for each in self._modules for value in _attributes(each))
        return [
            repr([each for each in value if isinstance(each, _SCALARS)] if type(value) is list else value)
            for value in values
            if type(value) is list or isinstance(value, _SCALARS)
        ]

    def restore(self) -> None:
        super().restore()
        for tensor, before in self._changed():
            tensor.detach().copy_(before)
        for container, before in self._containers:
            container.clear()
            (container.extend if type(container) is list else container.update)(before)

    def _changed(self) -> list[tuple[Tensor, Tensor]]:
        return [pair for pair in self._values if not torch.allclose(*pair, rtol=0, atol=0, equal_nan=True)]


def _attributes(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in autograd.MODULE_INTERNALS]


def _reachable(roots: Iterable[Any]) -> list[Any]:
    """These, and the objects that they refer to within a few steps."""
    found: dict[int, Any] = {}
    for _ in range(_STEPS):
        new = {id(each): each for each in roots if not (isinstance(each, _NO_STATE) or id(each) in found)}
        found |= new
        roots = [referent for each in new.values() for referent in _referents(each)]
    return list(found.values())


def _referents(value: Any) -> list[Any]:
    if isinstance(value, types.MethodType | types.BuiltinMethodType) or hasattr(type(value), "__self__"):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        names = filter(value.__globals__.__contains__, value.__code__.co_names)
        cells = (cell for cell in value.__closure__ or () if not repr(cell).endswith("empty>"))
        return [*map(value.__globals__.get, names), *(cell.cell_contents for cell in cells)]
    if isinstance(value, list | tuple | set | dict):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _SHORT else []
    is_data = type(value).__module__.partition(".")[0] not in ("shardwise", "torch", "logging", "threading")
    return list(getattr(value, "__dict__", {}).values()) if is_data else []


def _state_of(value: Any) -> Any:
    plain = [repr(each) for each in _referents(value) if isinstance(each, _SCALARS)]
    return plain, len(value) if isinstance(value, list | set | dict) else None


def _is_small(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (
        tensor.is_nested
        or tensor.is_meta
        or (tensor.itemsize == 1 and tensor.is_floating_point())
        or tensor.is_quantized
    )
    return is_dense and tensor.nbytes <= _SMALL_BYTES
