"""Weights as ordinary safetensors, named and split as Hugging Face's libraries expect."""

import collections
import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.checkpoint import folder as folders
from shardwise.checkpoint.held import Form, Held
from shardwise.checkpoint.reading import open_newest
from shardwise.checkpoint.tensor_file import CODES, widest_first, write_tensors
from shardwise.checkpoint.together import EXPORT, together
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, ShardwiseWarning, UsageError

LARGEST_FILE = 5 << 30

_INDEX = "model.safetensors.index.json"
_CONFIGS = ("config.json", "generation_config.json")
_ADAPTER, _ADAPTER_CONFIG, _BASE = "adapter_model.safetensors", "adapter_config.json", "base"
# What loaders would take in place of a new export, or lay over it.
_RIVALS = re.compile(
    r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors|model\.safetensors\.index\.json"
    r"|adapter_model\.safetensors|adapter_config\.json"
)


@dataclass
class Listing:
    """What a model's export consists of."""

    keys: dict[str, str] = field(default_factory=dict)
    """For each key of its `state_dict()`, a tensor's name. Tied keys share one, and each gets a copy."""
    left_out: list[str] = field(default_factory=list)
    """The other keys."""
    configs: dict[str, str] = field(default_factory=dict)
    """The text of the files that `from_pretrained` needs."""
    adapter: dict[str, str] = field(default_factory=dict)
    """As `keys`, for a PEFT adapter. `keys` and `configs` are then its base's, or empty if that is stock."""
    adapter_config: dict[str, Any] = field(default_factory=dict)
    """With an obstacle, only the name of the base."""
    obstacle: str = ""
    """What keeps a PEFT model from being exported as an adapter."""


def export_checkpoint(source: Path, target: Path, largest_file: int = LARGEST_FILE) -> Path:
    """Exports the newest checkpoint in `source`, one tensor in memory at a time. Returns which that was."""
    if (checkpoint := open_newest(source)) is None:
        raise CheckpointError(f"There is no checkpoint in {source}. Give the path that run.save was given.")
    try:
        listing = Listing(**checkpoint.values["model"]["export"])
        files = _files(listing, checkpoint.forms, largest_file)
    except (LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"The manifest of {checkpoint.path} is malformed ({error!r}).") from None
    _write(target, listing, files, _in_order(files, checkpoint.whole))
    return checkpoint.path


def export_held(
    comm: Communicator,
    target: Path,
    listing: Listing,
    tensors: Mapping[str, Held],
    largest_file: int = LARGEST_FILE,
) -> None:
    """Rank 0 collects one tensor at a time, and writes it."""
    from shardwise.checkpoint.collecting import Collector  # It imports torch.distributed.checkpoint.

    collector = Collector(comm, tensors)
    files = _files(listing, collector.forms, largest_file)
    wholes = _in_order(files, collector.whole)

    def write() -> None:
        try:
            if comm.rank == 0:
                _write(target, listing, files, wholes)
        finally:
            collections.deque(wholes, maxlen=0)  # The others send all their parts, whatever the disk does.

    together(comm, EXPORT, write)


class _File(NamedTuple):
    forms: dict[str, Form]
    """By key, in the order of writing."""
    names: Mapping[str, str]
    """Each key's tensor."""


def _files(listing: Listing, forms: Mapping[str, Form], largest: int) -> dict[Path, _File]:
    """By their paths within the export. A tensor larger than a file should be gets one to itself."""

    def form_of(key: str, name: str) -> Form:
        if (form := forms[name]).dtype not in CODES:
            raise UsageError(f"{key} is {form}, which safetensors cannot hold. Use run.full_state_dict().")
        return form

    groups: list[dict[str, Form]] = [{}] if listing.keys else []
    size = 0
    for key, name in listing.keys.items():
        form = form_of(key, name)
        if size and size + form.nbytes > largest:
            groups.append({})
            size = 0
        groups[-1][key] = form
        size += form.nbytes
    files = {}
    for number, group in enumerate(groups, 1):
        stem = f"model-{number:05}-of-{len(groups):05}" if len(groups) > 1 else "model"
        files[_home(listing) / f"{stem}.safetensors"] = _File(widest_first(group), listing.keys)
    if listing.adapter:  # PEFT reads one file, however large.
        group = {key: form_of(key, name) for key, name in listing.adapter.items()}
        files[Path(_ADAPTER)] = _File(widest_first(group), listing.adapter)
    return files


def _home(listing: Listing) -> Path:
    """Of the model's own files. Beside its adapter, a base would pass for the result wherever PEFT is not."""
    return Path(_BASE if listing.adapter and listing.keys else "")


def _in_order(files: Mapping[Path, _File], fetch: Callable[[str], Tensor]) -> Iterator[Tensor]:
    return (fetch(file.names[key]) for file in files.values() for key in file.forms)


def _texts(target: Path, listing: Listing, files: Mapping[Path, _File]) -> dict[Path, str]:
    home = _home(listing)
    texts = {home / name: listing.configs[name] for name in _CONFIGS if name in listing.configs}
    if len(parts := {path.name: file.forms for path, file in files.items() if path.name != _ADAPTER}) > 1:
        total = sum(form.nbytes for forms in parts.values() for form in forms.values())
        places = {key: name for name, forms in parts.items() for key in forms}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        texts[home / _INDEX] = json.dumps(index, indent=2) + "\n"
    if listing.adapter:
        config = listing.adapter_config
        if listing.keys:
            config = config | {"base_model_name_or_path": str(target / home), "revision": None}
        texts[Path(_ADAPTER_CONFIG)] = json.dumps(config, indent=2) + "\n"
    return texts


def _write(target: Path, listing: Listing, files: Mapping[Path, _File], wholes: Iterator[Tensor]) -> None:
    """An earlier export in `target` is replaced only once all of this one is on disk."""
    source = listing.adapter_config.get("base_model_name_or_path")
    if source and Path(source).resolve() == target.resolve():
        raise UsageError(
            f"{target} holds the base model, which this export would remove. Choose another folder."
        )
    texts, home = _texts(target, listing, files), target / _home(listing)
    drafts = {path: target / path.with_name(f".{path.name}.partial") for path in (*files, *texts)}
    with folders.explained(f"export to {target}", "Check the path, its permissions and the free space."):
        home.mkdir(parents=True, exist_ok=True)
        try:
            for path, (forms, _) in files.items():
                drafts[path].unlink(missing_ok=True)
                write_tensors(drafts[path], forms, (next(wholes) for _ in forms), checksums=False)
            for path, text in texts.items():
                with drafts[path].open("wb") as file:
                    file.write(text.encode())
                    file.flush()
                    os.fsync(file.fileno())
            # The index goes first and comes back last, so it never lists files of two exports.
            (home / _INDEX).unlink(missing_ok=True)
            for path, draft in drafts.items():
                draft.replace(target / path)
        finally:
            for draft in drafts.values():
                with contextlib.suppress(OSError):
                    draft.unlink()
        if listing.adapter or listing.obstacle:  # `from_pretrained` would build the model that it describes.
            (target / "config.json").unlink(missing_ok=True)
        for folder in {target, home}:
            for path in folder.iterdir():
                if _RIVALS.fullmatch(path.name) and path.relative_to(target) not in drafts:
                    path.unlink()
            folders.flush_folder(folder)
    _warn(listing)


def _warn(listing: Listing) -> None:
    if listing.obstacle:
        warnings.warn(
            f"from_pretrained cannot load this export, since {listing.obstacle}. It holds the PEFT model's "
            "whole state_dict(): use load_state_dict, or call model.save_pretrained inside run.gathered().",
            ShardwiseWarning,
            stacklevel=1,
        )
    if listing.left_out:
        warnings.warn(
            f"The export lacks {', '.join(listing.left_out[:5])}: of a state_dict(), it holds only "
            "parameters, buffers and extra state that is a tensor. For all of it, use run.full_state_dict().",
            ShardwiseWarning,
            stacklevel=1,
        )
