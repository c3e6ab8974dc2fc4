"""Weights as ordinary safetensors, named and split as Hugging Face's libraries expect."""

import collections
import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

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
_WEIGHTS = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors|model\.safetensors\.index\.json")
_CONFIGS = ("config.json", "generation_config.json")


@dataclass
class Listing:
    """What a model's export consists of."""

    keys: dict[str, str] = field(default_factory=dict)
    """For each key of its `state_dict()`, a tensor's name. Tied keys share one, and each gets a copy."""
    left_out: list[str] = field(default_factory=list)
    """The other keys."""
    configs: dict[str, str] = field(default_factory=dict)
    """The text of the files that `from_pretrained` needs."""


def export_checkpoint(source: Path, target: Path, largest_file: int = LARGEST_FILE) -> Path:
    """Exports the newest checkpoint in `source`, one tensor in memory at a time. Returns which that was."""
    if (checkpoint := open_newest(source)) is None:
        raise CheckpointError(f"There is no checkpoint in {source}. Give the path that run.save was given.")
    try:
        listing = Listing(**checkpoint.values["model"]["export"])
        files = _split(listing, checkpoint.forms, largest_file)
    except (LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"The manifest of {checkpoint.path} is malformed ({error!r}).") from None
    _write(target, listing, files, _in_order(listing, files, checkpoint.whole))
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
    files = _split(listing, collector.forms, largest_file)
    wholes = _in_order(listing, files, collector.whole)

    def write() -> None:
        try:
            if comm.rank == 0:
                _write(target, listing, files, wholes)
        finally:
            collections.deque(wholes, maxlen=0)  # The others send all their parts, whatever the disk does.

    together(comm, EXPORT, write)


def _split(listing: Listing, forms: Mapping[str, Form], largest: int) -> dict[str, dict[str, Form]]:
    """Each file's keys. A tensor that is larger than a file should be gets one to itself."""
    groups: list[dict[str, Form]] = [{}]
    size = 0
    for key, name in listing.keys.items():
        form = forms[name]
        if form.dtype not in CODES:
            raise UsageError(f"{key} is {form}, which safetensors cannot hold. Use run.full_state_dict().")
        if size and size + form.nbytes > largest:
            groups.append({})
            size = 0
        groups[-1][key] = form
        size += form.nbytes
    if len(groups) == 1:
        return {"model.safetensors": widest_first(groups[0])}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": widest_first(group)
        for number, group in enumerate(groups, 1)
    }


def _in_order(
    listing: Listing, files: Mapping[str, Iterable[str]], fetch: Callable[[str], Tensor]
) -> Iterator[Tensor]:
    return (fetch(listing.keys[key]) for keys in files.values() for key in keys)


def _write(
    target: Path, listing: Listing, files: dict[str, dict[str, Form]], wholes: Iterator[Tensor]
) -> None:
    """An earlier export in `target` is replaced only once all of this one is on disk."""
    texts = {name: listing.configs[name] for name in _CONFIGS if name in listing.configs}
    if len(files) > 1:
        total = sum(form.nbytes for forms in files.values() for form in forms.values())
        places = {key: name for name, forms in files.items() for key in forms}
        texts[_INDEX] = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2) + "\n"
    drafts = {name: target / f".{name}.partial" for name in (*files, *texts)}
    with folders.explained(f"export to {target}", "Check the path, its permissions and the free space."):
        target.mkdir(parents=True, exist_ok=True)
        try:
            for name, forms in files.items():
                drafts[name].unlink(missing_ok=True)
                write_tensors(drafts[name], forms, (next(wholes) for _ in forms), checksums=False)
            for name, text in texts.items():
                with drafts[name].open("wb") as file:
                    file.write(text.encode())
                    file.flush()
                    os.fsync(file.fileno())
            # The index goes first and comes back last, so it never lists files of two exports.
            (target / _INDEX).unlink(missing_ok=True)
            for name, draft in drafts.items():
                draft.replace(target / name)
        finally:
            for draft in drafts.values():
                with contextlib.suppress(OSError):
                    draft.unlink()
        for path in target.iterdir():
            if _WEIGHTS.fullmatch(path.name) and path.name not in drafts:
                path.unlink()  # Loaders would prefer an earlier model.safetensors to a new index.
        folders.flush_folder(target)
    if listing.left_out:
        warnings.warn(
            f"The export lacks {', '.join(listing.left_out[:5])}: of a state_dict(), it holds only "
            "parameters, buffers and extra state that is a tensor. For all of it, use run.full_state_dict().",
            ShardwiseWarning,
            stacklevel=1,
        )
