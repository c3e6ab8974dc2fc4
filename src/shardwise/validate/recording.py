"""The ATen calls that examples make, ours and torch's. Only the examples that an operator needs are run."""

import collections
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from shardwise._torch import opinfo
from shardwise._torch.operators import Operator, mutates
from shardwise.rules.call import mapped, name_of
from shardwise.rules.local import tensors_in
from shardwise.validate import corpus
from shardwise.validate.stand_ins import standing_in

Arguments: TypeAlias = tuple[Sequence[Any], dict[str, Any]]
Recording: TypeAlias = dict[Operator, list[Arguments]]

LARGEST = 2000  # elements in an operand
_NEAREST = 24  # OpInfo entries that are run for an operator
_PER_ENTRY = 48  # examples


@functools.cache
def from_corpus() -> Recording:
    recording: Recording = collections.defaultdict(list)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), standing_in():
        torch.manual_seed(0)
        for function, *args in corpus.examples():
            _record(recording, function, args, {})
            if isinstance(function, Operator):  # torch takes some, such as matmul, apart before we see them
                recording[function].append((args, {}))
    return dict(recording)


def from_opinfo(op: Operator) -> list[Arguments]:
    """The calls of `op` by the entries named most like it. They depend on nothing but `op`.

    Running all the entries takes several times as long as the rest of a check. So the search goes
    further only for an operator that would have no sample at all.
    """
    wanted = _trigrams(name_of(op).partition(".")[0])

    def likeness(entry: opinfo.Entry) -> float:
        return max(len(wanted & each) / len(wanted | each) for each in map(_trigrams, entry.names))

    calls: list[Arguments] = []
    for tried, entry in enumerate(sorted(_entries(), key=likeness, reverse=True)):
        if tried >= _NEAREST and (calls or op in from_corpus()):
            break
        calls += _recorded(entry).get(op, [])
    return calls


def parts_of(function: str) -> set[Operator]:
    """The operators that OpInfo's examples of a function call, forwards and backwards."""
    return {op for entry in _entries() if function in entry.names for op in _recorded(entry)}


def kept(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value


@functools.cache
def _entries() -> list[opinfo.Entry]:
    with warnings.catch_warnings(action="ignore"):
        return opinfo.entries()


@functools.cache
def _trigrams(name: str) -> frozenset[str]:
    stem = re.sub(r"^_?(native_|special_|linalg_)?|_(backward|forward).*", "", name)
    return frozenset(f"_{stem}_"[i : i + 3] for i in range(len(stem)))


@functools.cache
def _recorded(entry: opinfo.Entry) -> Recording:
    recording: Recording = collections.defaultdict(list)
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        for example in entry.examples(_PER_ENTRY):
            try:
                _record(recording, *example)
            except Exception:  # some have no derivative or no CPU kernel; their calls so far still serve
                continue
    return dict(recording)


def _record(
    recording: Recording, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Adds the calls of one example and of its backward pass."""

    def note(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in([args, list(kwargs.values())])
        if not mutates(op) and all(t.layout == torch.strided and t.numel() <= LARGEST for t in tensors):
            recording[op].append((mapped(kept, args), {k: kept(v) for k, v in kwargs.items()}))
        return op(*args, **kwargs)

    with torch.enable_grad(), opinfo.Intercepting(note):
        outputs = [t for t in tensors_in(function(*args, **kwargs)) if t.requires_grad]
        inputs = [t for t in tensors_in([args, list(kwargs.values())]) if t.requires_grad]
        if outputs and inputs:
            torch.autograd.grad(outputs, inputs, outputs, allow_unused=True)
