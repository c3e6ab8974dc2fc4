"""Reads files as `from_pretrained` does, with transformers' own renamings and conversions."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.checkpoint.tensor_reader import Entry
from shardwise.store.origin.files import Source

Convert = Callable[[Callable[[Entry], Tensor]], dict[str, Tensor]]


class Offer(NamedTuple):
    source: Source
    keys: list[str]
    """The tensors in the files that it is made of."""


@dataclass(frozen=True)
class _Converted:
    """A tensor that is joined, split or transposed from those in the files, as a layer's experts are.
    Each rank computes all of it."""

    convert: Convert
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, dtype: torch.dtype, device: torch.device, rows: slice | None = None) -> Tensor:
        whole = self.convert(lambda entry: entry.read(entry.dtype, torch.device("cpu")))[self.name]
        part = whole if rows is None else whole[rows]
        return part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def translate(model: Any, entries: Mapping[str, Entry], state: dict[str, Tensor]) -> dict[str, Offer]:
    """What the files offer, under the names of `state` where those are meant."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    offers = {}
    ingredients = defaultdict(list)
    for key in sorted(entries, key=loading.dot_natural_key):  # Expert 10 comes after expert 9.
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            name, pattern = loading.rename_source_key(key, [], [], model.base_model_prefix, state)
        if pattern is None:
            offers[name] = Offer(entries[key], [key])
        else:
            ingredients[name].append((key, pattern, entries[key]))

    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name, parts in ingredients.items():
        convert = functools.partial(_convert, model, by_pattern[parts[0][1]], name, parts)
        forms = convert(lambda entry: torch.empty(entry.shape, dtype=entry.dtype, device="meta"))
        for made, form in forms.items():
            source = _Converted(convert, made, tuple(form.shape), form.dtype)
            offers[made] = Offer(source, [key for key, _, _ in parts])
    return offers


def _convert(
    model: Any,
    converter: Any,
    name: str,
    parts: list[tuple[str, str, Entry]],
    read: Callable[[Entry], Tensor],
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern, entry in parts:
        converter.add_tensor(name, key, pattern, functools.partial(read, entry))
    made = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
