"""Pairs a model's tensors with those in pretrained files, as `from_pretrained` does."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import persistent_buffers
from shardwise._torch.compiling import plain_name
from shardwise.checkpoint.tensor_file import has_same_bits
from shardwise.checkpoint.tensor_reader import Entry
from shardwise.comm.calls import describe
from shardwise.errors import CheckpointError
from shardwise.init import defaults
from shardwise.init.extra_state import owners_of_extras
from shardwise.init.files import TensorSource, WeightFiles, some

# --- transformers' renamings and conversions ---

Convert = Callable[[Callable[[Entry], Tensor]], dict[str, Tensor]]


class Offer(NamedTuple):
    source: TensorSource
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


# --- Matching names ---

_PEFT = re.compile(r"^base_model\.model\.|\b(base_layer|original_module|modules_to_save\.[^.]+)\.")


def match(model: nn.Module, files: WeightFiles, may_lack: bool) -> tuple[dict[int, TensorSource], str | None]:
    """The source of each tensor that has one, by its `id`, and any warning that the user should get.

    The names in the files may be older than the model's, or know nothing of its wrappers.
    """
    state = _state(model)
    path, inner = _only_pretrained(model)
    bare = {name: _PEFT.sub("", name.removeprefix(path)) for name in state if name.startswith(path)}
    entries = {plain_name(key): entry for key, entry in files.entries.items()}
    offers = {key: Offer(entry, [key]) for key, entry in entries.items()}
    extras = owners_of_extras(model).keys()
    if inner is not None and not (files.has_own_keys and entries.keys() <= {*state, *bare.values(), *extras}):
        offers = translate(inner, entries, {short: state[name] for name, short in bare.items()})

    sources: dict[int, TensorSource] = {}
    first_names: dict[int, str] = {}
    used = set(extras)
    for name, tensor in state.items():
        first_names.setdefault(id(tensor), name)
        if offer := offers.get(name) or offers.get(bare.get(name, name)):
            _check_suits(files, name, tensor, offer.source)
            if _differ(sources.setdefault(id(tensor), offer.source), offer.source):
                raise CheckpointError(
                    f"{files.name} has different values for {first_names[id(tensor)]} and {name}, which this "
                    "model ties. Build it untied (tie_word_embeddings=False)."
                )
            used.update(offer.keys)

    # Files of other versions hold buffers that are now computed, and lack BatchNorm's counter.
    computed = {name.rpartition(".")[2] for name, _ in model.named_buffers() if plain_name(name) not in state}
    unused = [key for key in entries if key not in used and key.rpartition(".")[2] not in computed]
    unused = _without(unused, getattr(inner, "_keys_to_ignore_on_load_unexpected", None) or ())
    missing = [name for key, name in first_names.items() if key not in sources]
    optional = getattr(inner, "_keys_to_ignore_on_load_missing", None) or ()
    missing = _without(missing, [r"\bnum_batches_tracked$", *optional])
    if not sources or (missing and not may_lack):
        instead = f" It has {some(unused, 3)}, which the model lacks." if unused else ""
        remedy = ", or pass init= to initialise what is new" if sources else ""
        raise CheckpointError(
            f"{files.name} lacks {some(missing)}.{instead} Build the model that was saved{remedy}."
        )
    anew = f" It lacks {some(missing)}, which will be initialised." if missing else ""
    return (
        sources,
        f"{files.name} has {some(unused)}, which the model does not use.{anew}" if unused else None,
    )


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, under each name that they have."""
    persistent = set(map(id, persistent_buffers(model).values()))
    buffers = [(name, b) for name, b in model.named_buffers(remove_duplicate=False) if id(b) in persistent]
    return {plain_name(name): t for name, t in (*model.named_parameters(remove_duplicate=False), *buffers)}


def _only_pretrained(model: nn.Module) -> tuple[str, Any]:
    """The Hugging Face model that this is or wraps, if there is just one, and the prefix of its names."""

    def outermost(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        if defaults.is_pretrained(module):
            yield plain_name(path), module
        else:
            for name, child in module.named_children():
                yield from outermost(child, f"{path}{name}.")

    found = list(outermost(model, ""))
    return found[0] if len(found) == 1 else ("", None)


def _check_suits(files: WeightFiles, name: str, tensor: Tensor, source: TensorSource) -> None:
    is_real = source.dtype.is_floating_point
    is_same_kind = (is_real, source.dtype.is_complex) == (tensor.is_floating_point(), tensor.is_complex())
    is_quantised = is_real and source.dtype.itemsize == 1  # It means nothing without its scales.
    if source.shape != tensor.shape:
        remedy = "Build the model that was saved."
    elif source.dtype != tensor.dtype and (is_quantised or not is_same_kind):
        remedy = "Give weights that are not quantised, or build the model that was saved."
    else:
        return
    raise CheckpointError(
        f"{name} is {describe(source.dtype, source.shape)} in {files.name}, and "
        f"{describe(tensor.dtype, tensor.shape)} in the model. {remedy}"
    )


def _differ(one: TensorSource, other: TensorSource) -> bool:
    """Every value counts: a training may have changed only the rows of a few tokens."""
    if one == other or not (isinstance(one, Entry) and isinstance(other, Entry)) or one.dtype != other.dtype:
        return False
    return not all(map(has_same_bits, one.blocks(), other.blocks()))


def _without(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]
