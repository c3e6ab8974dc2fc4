"""Named values that may differ from rank to rank. Those that do not are stored once."""

import hashlib
import json
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.held import Form
from shardwise.checkpoint.reading import Checkpoint
from shardwise.checkpoint.tensor_file import bytes_of
from shardwise.checkpoint.values import below, decode, tensors_in
from shardwise.errors import CheckpointError, ShardwiseWarning
from shardwise.run.state.packing import Packer, held_in, read_replicated
from shardwise.store.placed import is_sharded
from shardwise.store.share import Share


def is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class Entries:
    """One section of a manifest: for each name, a list of one value for all ranks, or of one for each."""

    def __init__(self, section: str, shares: Mapping[str, Share]) -> None:
        self._section, self._shares = section, shares
        self._tensors: dict[str, dict[str, Tensor]] = {}

    def pack(self, packer: Packer, state: Mapping[str, Any]) -> dict[str, Any]:
        """What the ranks must compare before `merge`."""
        notes = {}
        for name, value in state.items():
            contents = value.state_dict() if is_stateful(value) else value
            encoded, tensors = packer.pack(contents, below(self._section, name), self._like)
            self._tensors[name] = tensors
            notes[name] = {"object": is_stateful(value), "value": encoded, "tensors": _digest(tensors)}
        return notes

    def merge(self, packer: Packer, everyones: Sequence[dict[str, Any]], rank: int) -> dict[str, Any]:
        section = {}
        for name in dict.fromkeys(name for notes in everyones for name in notes):
            if lacking := [other for other, notes in enumerate(everyones) if name not in notes]:
                raise CheckpointError(
                    f"The state of rank {lacking[0]} lacks {name!r}. Give it the same names on every rank."
                )
            notes = [theirs[name] for theirs in everyones]
            alike = len({json.dumps(note) for note in notes}) == 1  # To Python, 1 and True are equal.
            packer.add_whole(self._tensors[name], "" if alike else f"@{rank}")
            values = [note["value"] for note in (notes[:1] if alike else notes)]
            section[name] = {"object": notes[0]["object"], "values": values}
        return section

    def check(self, checkpoint: Checkpoint, state: Mapping[str, Any], world_size: int) -> None:
        saved = checkpoint.values[self._section]
        for name, value in state.items():
            if name not in saved:
                raise CheckpointError(
                    f"{checkpoint.path} holds no {name!r}, only {list(saved) or 'the run itself'}. "
                    "Leave it out of the load, or pass it to run.save too."
                )
            if is_stateful(value) != saved[name]["object"]:
                kinds = ["a plain value", "an object with a state_dict"]
                raise CheckpointError(
                    f"{name!r} was saved as {kinds[saved[name]['object']]}, but is now "
                    f"{kinds[is_stateful(value)]}. Pass run.load the same kind as run.save."
                )
        for name, entry in saved.items():
            if len(entry["values"]) in (1, world_size):
                continue
            fact = f"{name!r} differed between the {checkpoint.world_size} ranks that saved it"
            if not entry["object"]:
                message = f"{fact}, and there are now {world_size}. All get the value of rank 0."
                warnings.warn(message, ShardwiseWarning, stacklevel=1)
            elif name in state:
                raise CheckpointError(
                    f"{fact}, so it cannot be shared among {world_size}. Load on {checkpoint.world_size} "
                    "ranks, or leave it out of the load."
                )

    def restore(
        self, checkpoint: Checkpoint, state: Mapping[str, Any], rank: int, world_size: int
    ) -> dict[str, Any]:
        """Restores the objects of `state`, and returns all plain values."""
        plain = {}
        for name, entry in checkpoint.values[self._section].items():
            source = rank if len(entry["values"]) == world_size else 0
            if not entry["object"]:
                plain[name] = self.read(checkpoint, name, source, state.get(name))
            elif name in state:
                state[name].load_state_dict(self.read(checkpoint, name, source, state[name].state_dict()))
        return plain

    def read(self, checkpoint: Checkpoint, name: str, source: int, current: Any = None) -> Any:
        """What rank `source` saved. A tensor comes in the layout of its counterpart in `current`, if any."""
        values = checkpoint.values[self._section][name]["values"]
        counterparts = dict(tensors_in(current, below(self._section, name)))

        def fetch(path: str) -> Tensor:
            stored = f"{path}@{source}" if f"{path}@{source}" in checkpoint.forms else path
            if (like := counterparts.get(path)) is None:
                return checkpoint.whole(stored)
            if not is_sharded(like := like.detach()) or like.shape != checkpoint.forms[stored].shape:
                return checkpoint.whole(stored).to(like.device)
            tensor = torch.zeros_like(like, dtype=checkpoint.forms[stored].dtype)
            if held := held_in(tensor, self._like(path, tensor)):
                checkpoint.fill(stored, held)
                return tensor
            return tensor.copy_(read_replicated(checkpoint, stored, like))

        return decode(values[source if len(values) > 1 else 0], fetch)

    def _like(self, path: str, tensor: Tensor) -> Share | None:
        """For an averaged copy of a weight, say: the one that its key ends with, or else of its shape."""
        words = path.rpartition("/")[2].strip("'").split(".")
        for first in range(len(words)):
            if share := self._shares.get(".".join(words[first:])):
                return share
        alike = [share for share in self._shares.values() if share.shape == tensor.shape]
        return alike[0] if alike and all(share.boxes == alike[0].boxes for share in alike) else None


def _digest(tensors: Mapping[str, Tensor]) -> str:
    facts = [(path, Form(t.dtype, tuple(t.shape)), zlib.crc32(bytes_of(t))) for path, t in tensors.items()]
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()
