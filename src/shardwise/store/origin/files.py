"""The tensors and extra state in the files that `weights=` names."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise.checkpoint import export_names as names
from shardwise.checkpoint import folder, provenance
from shardwise.checkpoint.tensor_reader import AGAIN, Entry, read_header
from shardwise.checkpoint.values import decode
from shardwise.errors import CheckpointError
from shardwise.store.origin import finding


class Source(Protocol):
    """A tensor that files can give."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, dtype: torch.dtype, device: torch.device, rows: slice | None = None) -> Tensor: ...


class Weights:
    """The checked headers of a file, or of an index's parts."""

    def __init__(self, weights: str | os.PathLike[str]) -> None:
        self.name = os.fspath(weights)
        self.entries: dict[str, Entry] = {}
        self.has_own_keys = False
        """Whether we wrote it under the names that a model has in memory."""
        with folder.explained(f"read {self.name}", "Check the path and its permissions."):
            self.path = finding.locate(weights)
            for path, keys in finding.files_of(self.path).items():
                entries, metadata = read_header(path)
                self.has_own_keys = provenance.has_own_keys(metadata)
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
        if not (self.path.is_dir() or stem in names.STEMS) or not (home / names.VALUES).is_file():
            return {}

        def fetch(name: str) -> Tensor:
            return read_whole(read_header(home / names.TENSORS_IN_VALUES).entries[name])

        try:
            return dict(decode(json.loads((home / names.VALUES).read_bytes()), fetch))
        except (OSError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"Cannot read {home / names.VALUES} ({error!r}). {AGAIN}") from None


def read_whole(source: Source) -> Tensor:
    return source.read(source.dtype, torch.device("cpu"))


def some(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
