"""Finds the files that `weights=` names, and pairs their tensors with a model's as `from_pretrained` does."""

import copy
import functools
import hashlib
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from shardwise._torch.autograd import persistent_buffers
from shardwise._torch.compiling import plain_name
from shardwise._utils import stores
from shardwise._utils.files import UnreadableText, read_text, shortened
from shardwise._utils.stores import AnyPath
from shardwise.checkpoint import export_folder
from shardwise.checkpoint.errors import explain_os_errors, first_few
from shardwise.checkpoint.export_folder import STEMS, TENSORS_IN_VALUES, VALUES
from shardwise.checkpoint.safetensors import AGAIN, Index, StoredTensor, empty_box, read_header, refuse_pickle
from shardwise.checkpoint.tensors import TensorMeta, has_same_bits
from shardwise.checkpoint.values import decode
from shardwise.comm.calls import describe
from shardwise.errors import CheckpointError
from shardwise.init.box_readers import BoxReader, BoxReaders

# --- Models ---

EXTRA_STATE = "_extra_state"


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


def extra_state_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that define `get_extra_state`, by its key in the `state_dict()`."""
    return {
        plain_name(f"{path}.{EXTRA_STATE}".lstrip(".")): module
        for path, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


# --- Finding and opening the files ---

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_USUAL = [f"{stem}.safetensors{ending}" for stem in STEMS for ending in ("", ".index.json")]
_LARGEST_INDEX = 256 << 20  # A line for each tensor: a million take 100 MB.
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class WeightFiles:
    """The checked headers of a file, or of an index's parts."""

    def __init__(self, weights: str | os.PathLike[str]) -> None:
        self.name = os.fspath(weights)
        self.tensors: dict[str, StoredTensor] = {}
        self.has_own_keys = False
        """Whether we wrote it under the names that a model has in memory."""
        with explain_os_errors(f"read {self.name}", "Check the path and its permissions."):
            self.path = _locate(weights)
            first = _choose(self.path) if self.path.is_dir() else self.path
            for path, keys in (_parts(first) if first.suffix == ".json" else {first: []}).items():
                tensors, metadata = read_header(path)
                self.has_own_keys = export_folder.has_own_keys(metadata)
                if lacking := [key for key in keys if key not in tensors]:
                    raise CheckpointError(
                        f"{path} lacks {first_few(lacking)}, against what its index says. {AGAIN}"
                    )
                self.tensors |= {key: tensors[key] for key in keys or tensors}

    @property
    def fingerprint(self) -> str:
        facts = sorted((key, str(each.meta), each.sample) for key, each in self.tensors.items())
        return hashlib.blake2b(repr(facts).encode(), digest_size=6).hexdigest()

    def read_extra_state(self, model: nn.Module) -> list[tuple[nn.Module, Any]]:
        """Each module for which the files have extra state, with that state."""
        if not (modules := extra_state_modules(model)):
            return []
        values = self._other_values()
        values |= {key: stored.read() for key, stored in self.tensors.items() if key in modules}
        return [(module, values[key]) for key, module in modules.items() if key in values]

    def _other_values(self) -> dict[str, Any]:
        """The entries of an exported `state_dict()` that are not tensors, by key."""
        home = self.path if self.path.is_dir() else self.path.parent
        stem = self.path.name.partition(".")[0]
        if not (self.path.is_dir() or stem in STEMS) or not (home / VALUES).is_file():
            return {}

        def fetch(name: str) -> Tensor:
            return read_header(home / TENSORS_IN_VALUES).tensors[name].read()

        try:
            return dict(decode(json.loads((home / VALUES).read_bytes()), fetch))
        except (OSError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"Cannot read {home / VALUES} ({error!r}). {AGAIN}") from None


def _locate(weights: str | os.PathLike[str]) -> AnyPath:
    """A file or a folder, on this host or in a store."""
    if not os.fspath(weights):
        raise CheckpointError("weights= is empty. Give a safetensors file, or a folder that holds some.")
    path = stores.locate(weights)
    if not path.exists():
        is_file_name = path.suffix in (".safetensors", ".json", *_PICKLES)
        if not isinstance(weights, str) or is_file_name or not _HUB_NAME.fullmatch(weights):
            raise CheckpointError(
                f"There is no {path}. Give weights= a safetensors file, or a folder of them."
            )
        path = _download(weights)
    return path


def _choose(folder: AnyPath) -> AnyPath:
    present = stores.entries_in(folder)
    for pattern in (*_USUAL, "*.safetensors.index.json", "*.safetensors"):
        found = [
            path for path in present if fnmatchcase(path.name, pattern) and not path.name.startswith(".")
        ]
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{folder} holds both {found[0].name} and {found[1].name}, and no {_INDEX}. "
                "Give weights= one file, or restore the index."
            )
    if pickles := [path for path in present if path.suffix in _PICKLES]:
        raise refuse_pickle(max(pickles, key=lambda path: path.stat().st_size))
    raise CheckpointError(
        f"{folder} holds no safetensors. weights= takes what run.export or save_pretrained wrote. "
        "For what run.save wrote, use run.load."
    )


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _parts(index: AnyPath) -> dict[AnyPath, list[str]]:
    """Each file, with the tensors that the index expects of it."""
    try:
        listed = msgspec.convert(json.loads(read_text(index, _LARGEST_INDEX)), _Index).weight_map
    except UnreadableText as cause:
        raise CheckpointError(f"{index} is {cause}. Download or export it again.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{index} is not an index of safetensors ({shortened(str(error))}): it must be JSON whose "
            "weight_map gives each tensor's file. Download or export it again."
        ) from None
    parts: dict[AnyPath, list[str]] = {}
    for key, name in listed.items():
        place = PurePosixPath(name)
        # Links are followed, since Hugging Face's cache consists of them.
        if place.is_absolute() or ".." in place.parts:
            raise CheckpointError(
                f"{index} puts {shortened(key)} in {shortened(str(place))}, outside its folder. Keep the "
                "parts beside the index."
            )
        parts.setdefault(index.parent / place, []).append(key)
    if absent := next((path for path in parts if not _is_file(path)), None):
        raise CheckpointError(
            f"There is no {shortened(str(absent), 1000)}, which {index.name} lists. "
            "Download or export it again."
        )
    return parts


def _is_file(path: AnyPath) -> bool:
    """Unlike `Path.is_file`, it takes a name that is too long."""
    return os.path.isfile(path) if isinstance(path, Path) else path.is_file()


def _download(name: str) -> Path:
    """Every rank asks, and the library's locks let one on each host do the work."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise CheckpointError(
            f"There is no {name} in {Path.cwd()}. To download it from Hugging Face, run: "
            "pip install huggingface_hub"
        ) from None
    try:
        wanted = [*_USUAL, *(f"{stem}*-of-*.safetensors" for stem in STEMS), VALUES, TENSORS_IN_VALUES]
        folder = Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"There is no {name} in {Path.cwd()}, and Hugging Face did not give it ({type(error).__name__}: "
            f"{reason}). Check the path or the name."
        ) from error
    if not any(folder.glob("*.safetensors")):
        raise CheckpointError(
            f"{name} has no {_SINGLE} on Hugging Face. Convert it with from_pretrained and save_pretrained."
        )
    return folder


# --- transformers' renamings and conversions ---


@dataclass(frozen=True)
class _ConvertedTensor:
    """A tensor that is joined, split or transposed from those in the files, as a layer's experts are."""

    convert: Callable[[Callable[[StoredTensor], Tensor]], dict[str, Tensor]]
    name: str
    meta: TensorMeta
    read_box: BoxReader | None
    """Without one, each rank computes all of the tensor."""

    def read(self, index: Index | None, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.read_box:
            target, corner = empty_box(self.meta.shape, index, dtype, device)
            with explain_os_errors(f"read {self.name}", AGAIN):
                self.read_box(target, corner)
            return target
        whole = self.convert(StoredTensor.read)[self.name]
        return whole[index or ()].to(device, dtype, copy=True, memory_format=torch.contiguous_format)


TensorSource = StoredTensor | _ConvertedTensor
"""A tensor that the files can give."""


class Candidate(NamedTuple):
    source: TensorSource
    keys: list[str]
    """The tensors in the files that it is made of."""


def translate(
    model: Any, tensors: Mapping[str, StoredTensor], state: dict[str, Tensor]
) -> dict[str, Candidate]:
    """What the files can give, under the names of `state` where those are meant."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    candidates = {}
    inputs = defaultdict(list)
    for key in sorted(tensors, key=loading.dot_natural_key):  # Expert 10 comes after expert 9.
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            name, pattern = loading.rename_source_key(key, [], [], model.base_model_prefix, state)
        if pattern is None:
            candidates[name] = Candidate(tensors[key], [key])
        else:
            inputs[name].append((key, pattern, tensors[key]))

    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name, parts in inputs.items():
        convert = functools.partial(_convert, model, by_pattern[parts[0][1]], name, parts)
        readers = BoxReaders()
        with readers:
            results = convert(readers.placeholder)
        for made, tensor in results.items():
            source = _ConvertedTensor(convert, made, TensorMeta.of(tensor), readers.reader_of(tensor))
            candidates[made] = Candidate(source, [key for key, _, _ in parts])
    return candidates


def _convert(
    model: Any,
    converter: Any,
    name: str,
    parts: list[tuple[str, str, StoredTensor]],
    read: Callable[[StoredTensor], Tensor],
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern, stored in parts:
        converter.add_tensor(name, key, pattern, functools.partial(read, stored))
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
    tensors = {plain_name(key): stored for key, stored in files.tensors.items()}
    candidates = {key: Candidate(stored, [key]) for key, stored in tensors.items()}
    extras = extra_state_modules(model).keys()
    if inner is not None and not (files.has_own_keys and tensors.keys() <= {*state, *bare.values(), *extras}):
        candidates = translate(inner, tensors, {short: state[name] for name, short in bare.items()})

    sources: dict[int, TensorSource] = {}
    first_names: dict[int, str] = {}
    used = set(extras)
    for name, tensor in state.items():
        first_names.setdefault(id(tensor), name)
        if candidate := candidates.get(name) or candidates.get(bare.get(name, name)):
            _check_compatible(files, name, tensor, candidate.source.meta)
            if _differ(sources.setdefault(id(tensor), candidate.source), candidate.source):
                raise CheckpointError(
                    f"{files.name} has different values for {first_names[id(tensor)]} and {name}, which this "
                    "model ties. Build it untied (tie_word_embeddings=False)."
                )
            used.update(candidate.keys)

    # Files of other versions hold buffers that are now computed, and lack BatchNorm's counter.
    computed = {name.rpartition(".")[2] for name, _ in model.named_buffers() if plain_name(name) not in state}
    unused = [key for key in tensors if key not in used and key.rpartition(".")[2] not in computed]
    unused = _without(unused, getattr(inner, "_keys_to_ignore_on_load_unexpected", None) or ())
    missing = [name for key, name in first_names.items() if key not in sources]
    optional = getattr(inner, "_keys_to_ignore_on_load_missing", None) or ()
    missing = _without(missing, [r"\bnum_batches_tracked$", *optional])
    if not sources or (missing and not may_lack):
        instead = f" It has {first_few(unused, 3)}, which the model lacks." if unused else ""
        remedy = ", or pass init= to initialise what is new" if sources else ""
        raise CheckpointError(
            f"{files.name} lacks {first_few(missing)}.{instead} Build the model that was saved{remedy}."
        )
    anew = f" It lacks {first_few(missing)}, which will be initialised." if missing else ""
    return (
        sources,
        f"{files.name} has {first_few(unused)}, which the model does not use.{anew}" if unused else None,
    )


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, under each name that they have."""
    persistent = set(map(id, persistent_buffers(model).values()))
    buffers = [(name, b) for name, b in model.named_buffers(remove_duplicate=False) if id(b) in persistent]
    return {plain_name(name): t for name, t in (*model.named_parameters(remove_duplicate=False), *buffers)}


def _only_pretrained(model: nn.Module) -> tuple[str, Any]:
    """The Hugging Face model that this is or wraps, if there is just one, and the prefix of its names."""

    def outermost(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        if is_pretrained(module):
            yield plain_name(path), module
        else:
            for name, child in module.named_children():
                yield from outermost(child, f"{path}{name}.")

    found = list(outermost(model, ""))
    return found[0] if len(found) == 1 else ("", None)


def _check_compatible(files: WeightFiles, name: str, tensor: Tensor, saved: TensorMeta) -> None:
    is_real = saved.dtype.is_floating_point
    is_same_kind = (is_real, saved.dtype.is_complex) == (tensor.is_floating_point(), tensor.is_complex())
    is_quantised = is_real and saved.dtype.itemsize == 1  # It means nothing without its scales.
    if saved.shape != tensor.shape:
        remedy = "Build the model that was saved."
    elif saved.dtype != tensor.dtype and (is_quantised or not is_same_kind):
        remedy = "Give weights that are not quantised, or build the model that was saved."
    else:
        return
    raise CheckpointError(
        f"{name} is {describe(saved.dtype, saved.shape)} in {files.name}, and "
        f"{describe(tensor.dtype, tensor.shape)} in the model. {remedy}"
    )


def _differ(one: TensorSource, other: TensorSource) -> bool:
    """Every value counts: a training may have changed only the rows of a few tokens."""
    if one == other or not (isinstance(one, StoredTensor) and isinstance(other, StoredTensor)):
        return False
    return one.meta == other.meta and not all(map(has_same_bits, one.blocks(), other.blocks()))


def _without(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]
