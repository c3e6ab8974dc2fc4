"""Puts a module back as it was before a run, and notices what cannot be put back.

A run that has changed anything outside the modules is not repeated. That is looked for in what a module's
attributes and its `forward` refer to. A change further away, such as a `print`, happens again.
"""

import copy
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise._torch.quantised import is_bitsandbytes_linear
from shardwise._torch.subclass import own_buffers
from shardwise._utils import rng
from shardwise._utils.references import reachable, referents
from shardwise.data.workers import user_code_lock

_SCALARS = (bool, int, float, str, type(None))
_CONTAINERS = (list, dict, set)
_ENGINES = ("_parameters", "sparse")
"""A pass sets these, and that of a nested model may have begun since a snapshot."""
_SMALL_BYTES = 1 << 20
_values_of = operator.methodcaller("values")


class Mutables(NamedTuple):
    """Where some modules keep state, besides their attributes. Finding that takes too long for each call."""

    containers: list[tuple[dict[str, Any], str]]
    """Each list, dict or set, as a module's attributes and its name among them."""
    objects: list[Any]
    """Whatever the attributes and `forward` refer to."""
    generators: list[rng.Generator]
    """Those among the objects, and Python's and NumPy's global ones."""

    @classmethod
    def of(cls, modules: Sequence[nn.Module]) -> "Mutables":
        modules = [each for each in modules if not is_bitsandbytes_linear(each)]  # Their state is a cache.
        tables = [(vars(each), autograd.own_attributes(each)) for each in modules]
        containers = [
            (own, name) for own, table in tables for name in table if type(own[name]) in _CONTAINERS
        ]
        values = (value for _, table in tables for value in table.values())
        objects = reachable([*values, *{type(each).forward for each in modules}])
        return cls(containers, objects, [*rng.PYTHON_AND_NUMPY, *filter(rng.is_generator, objects)])


class Snapshot:
    """What is put back before a module runs again: the modules' attributes, the generators, and what an
    activation checkpoint around the call has saved. It is quick enough for every call."""

    def __init__(self, modules: Sequence[nn.Module], mutables: Mutables, device: torch.device) -> None:
        self._tables = [*map(vars, modules), *map(own_buffers, modules)]
        self._copies = [table.copy() for table in self._tables]
        containers = (own.get(name) for own, name in mutables.containers)
        self._containers: list[tuple[Any, Any]] = [
            (each, copy.copy(each)) for each in containers if type(each) in _CONTAINERS
        ]
        self.generators = rng.RngSnapshot(rng.torch_generators(device))
        self._others = rng.RngSnapshot(())
        if user_code_lock.acquire(blocking=False):  # Or else a loader's thread may have borrowed some.
            self._others = rng.RngSnapshot(mutables.generators)
            user_code_lock.release()
        self._rewind = autograd.checkpoint_rewinder()

    def changes(self) -> list[Any]:
        """Which attributes have been set since, and which containers have grown or shrunk."""
        found: list[Any] = [at for at, pair in enumerate(self._containers) if len(pair[0]) != len(pair[1])]
        changed = (
            () if _are_same(self._tables, self._copies) else zip(self._tables, self._copies, strict=True)
        )
        for table, before in changed:
            if not _are_same([table], [before]):
                found += sorted(name for name, value in table.items() if _differs(before.get(name), value))
        return found

    def restore(self) -> None:
        for table, before in zip(self._tables, self._copies, strict=True):
            for name in table.keys() - before.keys():
                del table[name]
            table.update({name: value for name, value in before.items() if name not in _ENGINES})
        for container, before in self._containers:
            container.clear()
            (container.extend if type(container) is list else container.update)(before)
        self.generators.restore()
        with user_code_lock:
            for generator in self._others.moved():
                rng.set_state(generator, self._others.states[generator])
        self._rewind()


class BufferSnapshot(Snapshot):
    """Also puts back the values of small buffers, and of small tensors among the attributes."""

    def __init__(self, modules: Sequence[nn.Module], mutables: Mutables, device: torch.device) -> None:
        with user_code_lock:
            super().__init__(modules, mutables, device)
        values = (
            value
            for each in modules
            for table in (own_buffers(each), autograd.own_attributes(each))
            for value in table.values()
        )
        tensors = [each for each in values if type(each) is Tensor]
        # A write through `.data` leaves the version alone.
        self._values = [(each, each.detach().clone()) for each in tensors if _is_small(each)]
        self._versions = [(each, autograd.version(each)) for each in tensors if not _is_small(each)]

    @property
    def has_lost_values(self) -> bool:
        """Whether a tensor of which there is no copy has been written to."""
        return any(autograd.version(each) != version for each, version in self._versions)

    def restore(self) -> None:
        super().restore()
        for tensor, before in self._changed():
            tensor.detach().copy_(before)

    def _changed(self) -> list[tuple[Tensor, Tensor]]:
        return [pair for pair in self._values if not has_same_values(*pair)]


class FullSnapshot(BufferSnapshot):
    """Also notices every change for which a module must run once, and on global tensors."""

    def __init__(self, modules: Sequence[nn.Module], arguments: Sequence[Any], device: torch.device) -> None:
        self.mutables = Mutables.of(modules)
        generators = [*self.mutables.generators, *filter(rng.is_generator, arguments)]
        super().__init__(modules, self.mutables._replace(generators=generators), device)
        self._modules = modules
        restored = {id(each) for each, _ in self._containers}
        self._states = [(each, _state_of(each)) for each in self.mutables.objects if id(each) not in restored]
        self.has_iterator = any(isinstance(each, Iterator) for each in self.mutables.objects)
        # Reading the table as a dict leaves a sharded parameter sharded.
        parameters = (value for each in modules for value in dict.values(autograd.own_parameters(each)))
        tensors = [each for each in (*parameters, *arguments) if isinstance(each, Tensor)]
        self._versions += [
            (each, autograd.version(each)) for each in (*tensors, *(pair[0] for pair in self._values))
        ]

    @property
    def lasting_change(self) -> str:
        if self.has_lost_values or self._changed():
            return "it writes to an argument, a buffer or a parameter"
        for each, before in self._states:
            if _state_of(each) != before:
                return f"it changes a {type(each).__name__} outside the model"
        with user_code_lock:
            return "it draws random numbers" if self._others.moved() else ""

    def numbers(self) -> list[Any]:
        """The modules' plain attributes, which a count of rows may have gone into."""
        values = (value for each in self._modules for value in autograd.own_attributes(each).values())
        return [
            repr([each for each in value if isinstance(each, _SCALARS)] if type(value) is list else value)
            for value in values
            if type(value) is list or isinstance(value, _SCALARS)
        ]


def _are_same(tables: list[dict[str, Any]], others: list[dict[str, Any]]) -> bool:
    """Whether they hold the very same objects, in the same order."""
    values = (itertools.chain.from_iterable(map(_values_of, each)) for each in (tables, others))
    return list(map(len, tables)) == list(map(len, others)) and all(map(operator.is_, *values))


def _differs(value: Any, other: Any) -> bool:
    return (
        value != other if isinstance(value, _SCALARS) and isinstance(other, _SCALARS) else value is not other
    )


def modules_behind(function: Any) -> list[nn.Module]:
    """Those that a function refers to within a few steps, with all their descendants."""
    found = (referent for each in reachable([function]) for referent in referents(each))
    roots = (each for each in (function, *found) if isinstance(each, nn.Module))
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def _state_of(value: Any) -> Any:
    plain = [repr(each) for each in referents(value) if isinstance(each, _SCALARS)]
    return plain, len(value) if isinstance(value, list | set | dict) else None


def has_same_values(tensor: Tensor, other: Tensor) -> bool:
    return torch.equal(tensor, other) or torch.allclose(tensor, other, rtol=0, atol=0, equal_nan=True)


def is_comparable(tensor: Tensor) -> bool:
    """Whether it has values that torch can copy and compare."""
    is_float8 = tensor.itemsize == 1 and tensor.is_floating_point()
    return tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_meta or tensor.is_quantized or is_float8
    )


def _is_small(tensor: Tensor) -> bool:
    return is_comparable(tensor) and tensor.nbytes <= _SMALL_BYTES
