"""Finds and opens the files that `weights=` names."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise._utils.files import UnreadableText, read_text, shortened
from shardwise.checkpoint import export_folder, folder
from shardwise.checkpoint.export_listing import STEMS, TENSORS_IN_VALUES, VALUES
from shardwise.checkpoint.tensor_reader import AGAIN, Entry, read_header, refuse_pickle
from shardwise.checkpoint.values import decode
from shardwise.errors import CheckpointError

# --- Finding the files ---

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_USUAL = [f"{stem}.safetensors{ending}" for stem in STEMS for ending in ("", ".index.json")]
_LARGEST_INDEX = 256 << 20  # A line for each tensor: a million take 100 MB.
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate_weights(weights: str | os.PathLike[str]) -> Path:
    """A file or a folder on this host."""
    if not os.fspath(weights):
        raise CheckpointError("weights= is empty. Give a safetensors file, or a folder that holds some.")
    path = Path(weights).expanduser()
    if not path.exists():
        is_file_name = path.suffix in (".safetensors", ".json", *_PICKLES)
        if not isinstance(weights, str) or is_file_name or not _HUB_NAME.fullmatch(weights):
            raise CheckpointError(
                f"There is no {path}. Give weights= a safetensors file, or a folder of them."
            )
        path = _download(weights)
    return path


def files_of(path: Path) -> dict[Path, list[str] | None]:
    """Each file, with the tensors that an index expects of it."""
    if path.is_dir():
        path = _choose(path)
    return _parts(path) if path.suffix == ".json" else {path: None}


def _choose(folder: Path) -> Path:
    for pattern in (*_USUAL, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{folder} holds both {found[0].name} and {found[1].name}, and no {_INDEX}. "
                "Give weights= one file, or restore the index."
            )
    if pickles := sorted(path for path in folder.iterdir() if path.suffix in _PICKLES):
        raise refuse_pickle(max(pickles, key=lambda path: path.stat().st_size))
    raise CheckpointError(
        f"{folder} holds no safetensors. weights= takes what run.export or save_pretrained wrote. "
        "For what run.save wrote, use run.load."
    )


def _parts(index: Path) -> dict[Path, list[str] | None]:
    try:
        listed = json.loads(read_text(index, _LARGEST_INDEX))["weight_map"]
        places = {key: PurePosixPath(name) for key, name in listed.items()}
    except UnreadableText as cause:
        raise CheckpointError(f"{index} is {cause}. Download or export it again.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{index} is not an index of safetensors ({shortened(repr(error))}): it must be JSON whose "
            "weight_map gives each tensor's file. Download or export it again."
        ) from None
    parts: dict[Path, list[str]] = {}
    for key, place in places.items():
        # Links are followed, since Hugging Face's cache consists of them.
        if place.is_absolute() or ".." in place.parts:
            raise CheckpointError(
                f"{index} puts {shortened(key)} in {shortened(str(place))}, outside its folder. Keep the "
                "parts beside the index."
            )
        parts.setdefault(index.parent / place, []).append(key)
    if absent := next((path for path in parts if not os.path.isfile(path)), None):
        raise CheckpointError(
            f"There is no {shortened(str(absent), 1000)}, which {index.name} lists. "
            "Download or export it again."
        )
    return dict(parts)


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


# --- Reading their tensors and extra state ---


class TensorSource(Protocol):
    """A tensor that files can give."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, dtype: torch.dtype, device: torch.device, rows: slice | None = None) -> Tensor: ...


class WeightFiles:
    """The checked headers of a file, or of an index's parts."""

    def __init__(self, weights: str | os.PathLike[str]) -> None:
        self.name = os.fspath(weights)
        self.entries: dict[str, Entry] = {}
        self.has_own_keys = False
        """Whether we wrote it under the names that a model has in memory."""
        with folder.explained(f"read {self.name}", "Check the path and its permissions."):
            self.path = locate_weights(weights)
            for path, keys in files_of(self.path).items():
                entries, metadata = read_header(path)
                self.has_own_keys = export_folder.has_own_keys(metadata)
                if lacking := [key for key in keys or () if key not in entries]:
                    raise CheckpointError(
                        f"{path} lacks {some(lacking)}, against what its index says. {AGAIN}"
                    )
                self.entries |= {key: entries[key] for key in keys or entries}

    @property
    def fingerprint(self) -> str:
        facts = sorted((key, e.shape, str(e.dtype), e.sample) for key, e in self.entries.items())
        return hashlib.blake2b(repr(facts).encode(), digest_size=6).hexdigest()

    def other_values(self) -> dict[str, Any]:
        """The entries of an exported `state_dict()` that are not tensors, by key."""
        home = self.path if self.path.is_dir() else self.path.parent
        stem = self.path.name.partition(".")[0]
        if not (self.path.is_dir() or stem in STEMS) or not (home / VALUES).is_file():
            return {}

        def fetch(name: str) -> Tensor:
            return read_whole(read_header(home / TENSORS_IN_VALUES).entries[name])

        try:
            return dict(decode(json.loads((home / VALUES).read_bytes()), fetch))
        except (OSError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"Cannot read {home / VALUES} ({error!r}). {AGAIN}") from None


def read_whole(source: TensorSource) -> Tensor:
    return source.read(source.dtype, torch.device("cpu"))


def some(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
