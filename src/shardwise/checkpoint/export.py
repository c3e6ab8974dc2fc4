"""Weights as ordinary safetensors, named and split as Hugging Face's libraries expect."""

import functools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint import export_folder, export_listing
from shardwise.checkpoint.errors import EXPORT, all_gather_results
from shardwise.checkpoint.export_folder import Contents
from shardwise.checkpoint.export_listing import Listing
from shardwise.checkpoint.load import open_newest
from shardwise.checkpoint.safetensors import CODES, StoredTensor, read_header, widest_first
from shardwise.checkpoint.tensors import LocalShards, TensorMeta, has_same_bits
from shardwise.checkpoint.values import below
from shardwise.comm.communicator import Communicator
from shardwise.errors import (
    CheckpointError,
    CollectiveMismatch,
    RankLost,
    RankTimeout,
    ShardwiseWarning,
    UsageError,
)

LARGEST_FILE = 5 << 30

_File = Mapping[str, str]
"""Each key's tensor, in the order of writing."""


def export_checkpoint(
    source: Path, target: Path, largest_file: int = LARGEST_FILE, *, overwrite: bool = False
) -> Path:
    """Exports the newest checkpoint in `source`, one tensor in memory at a time. Returns which that was."""
    if (checkpoint := open_newest(source)) is None:
        raise CheckpointError(f"There is no checkpoint in {source}. Give the path that run.save was given.")
    try:
        export = _Export(checkpoint.values["model"], checkpoint.metas, checkpoint.read, largest_file)
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"The manifest of {checkpoint.path} is malformed ({error!r}).") from None
    export.write(target, overwrite, lambda: None)
    return checkpoint.path


def export_held(
    comm: Communicator,
    target: Path,
    values: Mapping[str, Any],
    tensors: Mapping[str, LocalShards],
    *,
    overwrite: bool,
) -> None:
    """Rank 0 collects one tensor at a time, and writes it. Its `values` are a manifest's for the model."""
    from shardwise.checkpoint.dcp import Collector  # It imports torch.distributed.checkpoint.

    collector = Collector(comm, tensors)

    def write() -> None:
        try:
            export = _Export(values, collector.metas, collector.whole, LARGEST_FILE)
            export.write(target, overwrite, collector.keep_alive)
        except (CollectiveMismatch, RankLost, RankTimeout):
            raise
        except Exception:
            collector.finish()
            raise
        collector.finish()

    all_gather_results(comm, EXPORT, write if comm.rank == 0 else collector.send_requested)


class _Export:
    """Building it checks the listing against the tensors, and touches no file."""

    def __init__(
        self,
        values: Mapping[str, Any],
        metas: Mapping[str, TensorMeta],
        fetch: Callable[[str], Tensor],
        largest: int,
    ) -> None:
        self._listing = listing = Listing.from_json(values["export"])
        self._fetch, self._steps = fetch, listing.conversions or {}
        self._metas = {**metas, **export_listing.metas_after(self._steps, listing.keys.values(), metas)}
        self._home = Path(export_listing.BASE if listing.adapter else "")
        """Of the model's own files."""
        self._model = self._split(largest)
        self._model_texts = {self._home / name: str(text) for name, text in listing.configs.items()}
        if len(self._model) > 1:
            self._model_texts[self._home / f"{listing.stem}.safetensors.index.json"] = self._index()

        encoded = values["extra"] | values.get("computed", {})
        self._values = {key: encoded[key] for key in listing.left_out if key in encoded}
        self._lacking = [key for key in listing.left_out if key not in encoded]
        prefixes = tuple(f"{below('extra', key)}/" for key in self._values)
        inside = {name: name for name in metas if f"{name}/".startswith(prefixes)}
        others = {
            export_listing.ADAPTER: listing.adapter,
            export_listing.TENSORS_IN_VALUES: inside,
        }  # PEFT reads one file.
        self._others = {Path(name): self._file(keys) for name, keys in others.items() if keys}

        base = listing.adapter_config.get("base_model_name_or_path")
        self._base = [Path(base)] if base else []
        self._pretrained = {name: (Path(path), str(key)) for name, (path, key) in listing.pretrained.items()}
        if unknown := self._pretrained.keys() - set(listing.keys.values()):
            raise LookupError(min(unknown))
        self._sources = [*map(Path, listing.sources), *self._base]

    def write(self, target: Path, overwrite: bool, keep_alive: Callable[[], None]) -> None:
        contents = functools.partial(self._contents, overwrite=overwrite)
        export_folder.place(target, contents, self._sources, overwrite, keep_alive)
        lacking = ", ".join(self._lacking[:5])
        faults = (
            [f"It lacks {lacking}: a state_dict() may hold only tensors and plain values"] if lacking else []
        )
        if not self._base_is_pretrained:
            faults += map(str, self._listing.faults)
        if faults:
            raise CheckpointError(
                f"The weights are in {target}, but the export is not complete. {'. '.join(faults)}. "
                "Mend that and call run.export, after run.load if need be, or take run.full_state_dict()."
            )
        if self._listing.obstacle:
            warnings.warn(
                f"from_pretrained cannot load this export, since {self._listing.obstacle}. It holds the PEFT "
                "model's whole state_dict(): use load_state_dict, or call model.save_pretrained inside "
                "run.gathered().",
                ShardwiseWarning,
                stacklevel=1,
            )

    def _contents(self, folder: Path, overwrite: bool) -> Contents:
        listing, files, texts = self._listing, dict(self._others), {}
        base = [*self._base, *(path for path, _ in self._pretrained.values())]
        # An adapter that replaces its own base must bring a copy.
        replaces_base = overwrite and any(folder.resolve() in (p.resolve(), p.resolve().parent) for p in base)
        has_model = bool(self._model) and (replaces_base or not self._base_is_pretrained)
        if has_model:
            files, texts = self._model | files, dict(self._model_texts)
        if self._values:
            texts[Path(export_listing.VALUES)] = _json(self._values)
        if listing.adapter:
            moved = {"base_model_name_or_path": str(folder / self._home), "revision": None}
            texts[Path(export_listing.ADAPTER_CONFIG)] = _json(
                listing.adapter_config | (moved if has_model else {})
            )

        def write_weights(staging: Path) -> None:
            tensors = self._tensors([name for file in files.values() for name in file.values()])
            for path, file in files.items():
                metas = {key: self._metas[name] for key, name in file.items()}
                beside = {each.name: text for each, text in texts.items() if each.parent == path.parent}
                converted = listing.conversions is not None and path in self._model
                export_folder.write_weights(
                    staging / path, metas, (next(tensors) for _ in file), beside, converted
                )

        # With a config.json, `from_pretrained` would build the model that it describes.
        unwanted = [Path(export_listing.CONFIG)] if listing.adapter or listing.obstacle else []
        needs = base if listing.adapter and not has_model else []
        return Contents(list(files), texts, write_weights, unwanted, needs)

    @functools.cached_property
    def _base_is_pretrained(self) -> bool:
        """Whether an adapter's base has the values that `from_pretrained` would give it."""
        paths = {path for path, _ in self._pretrained.values()}
        try:
            if not paths or self._values or not all(path.is_file() for path in paths):
                return False
            files = {path: read_header(path).tensors for path in paths}
        except (OSError, ValueError, CheckpointError):
            return False
        pairs = zip(self._pretrained.values(), self._tensors(list(self._pretrained)), strict=True)
        return all(
            key in files[path] and _was_read_from(ours, files[path][key]) for (path, key), ours in pairs
        )

    def _tensors(self, wanted: list[str]) -> Iterator[Tensor]:
        return export_listing.replay_conversion(self._steps, wanted, self._fetch)

    def _split(self, largest: int) -> dict[Path, _File]:
        """The model's files. A tensor larger than a file should be gets one to itself."""
        groups: list[dict[str, str]] = [{}] if self._listing.keys else []
        size = 0
        for key, name in self._listing.keys.items():
            if size and size + self._metas[name].nbytes > largest:
                groups.append({})
                size = 0
            groups[-1][key] = name
            size += self._metas[name].nbytes
        files = {}
        for number, group in enumerate(groups, 1):
            part = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
            files[self._home / f"{self._listing.stem}{part}.safetensors"] = self._file(group)
        return files

    def _file(self, keys: Mapping[str, str]) -> _File:
        metas = {key: self._metas[name] for key, name in keys.items()}
        for key, meta in metas.items():
            if meta.dtype not in CODES:
                raise UsageError(
                    f"{key} is {meta}, which safetensors cannot hold. Use run.full_state_dict()."
                )
        return {key: keys[key] for key in widest_first(metas)}

    def _index(self) -> str:
        total = sum(self._metas[name].nbytes for name in self._listing.keys.values())
        places = {key: path.name for path, file in self._model.items() for key in file}
        return _json({"metadata": {"total_size": total}, "weight_map": places})


def _was_read_from(tensor: Tensor, entry: StoredTensor) -> bool:
    """Whether it has the entry's values, or those that they round to when a model is loaded in 16 bits."""
    if tuple(tensor.shape) != entry.meta.shape:
        return False
    types = [tensor.dtype, *([torch.bfloat16, torch.float16] if tensor.is_floating_point() else [])]
    rest = tensor.reshape(-1)
    for block in entry.blocks():
        ours, rest = rest[: len(block)], rest[len(block) :]
        if not (types := [each for each in types if has_same_bits(block.to(each).to(ours.dtype), ours)]):
            return False
    return True


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
