"""Turns a rank's own tensors and values into a checkpoint's, which know no layout, and back.

A tensor counts as sharded if it has a `full_tensor` method. A `ShardedTensor` is stored by its own boxes, and
a DTensor by those of a parameter with the same layout. Any other is all-gathered first.
"""

from __future__ import annotations

import hashlib
import json
import math
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.checkpoint.shard_file import OwnState
from shardwise.checkpoint.tensors import LocalShards, TensorMeta, bytes_of
from shardwise.checkpoint.values import below, decode, encode, tensors_in
from shardwise.errors import CheckpointError, ShardwiseWarning, UsageError
from shardwise.state.param import ShardedParam
from shardwise.state.sharded_tensor import ShardedTensor, is_sharded, local_part

if TYPE_CHECKING:
    from shardwise.checkpoint.load import Checkpoint

# --- Tensors ---

ParamFinder = Callable[[str, Tensor], ShardedParam | None]
"""Given a tensor and its name, the parameter whose layout it may have."""


def shards_like(param: ShardedParam, local: Tensor) -> LocalShards:
    return LocalShards(tuple(param.shape), local.detach(), param.boxes)


def shards_of(tensor: Tensor, param: ShardedParam | None) -> LocalShards | None:
    """This rank's shard of a tensor, if it is known which shard that is. Its size does not tell."""
    if isinstance(tensor, ShardedTensor):  # It stays as it was when a plan moves the parameters.
        sharding = tensor.sharding
        return (
            LocalShards(tuple(tensor.shape), tensor.to_local().detach(), sharding.boxes) if sharding else None
        )
    if param and _layout(tensor) == _layout(param.parameter):
        return shards_like(param, local_part(tensor))
    return None


class Packer:
    """Collects the tensors of one save."""

    def __init__(self) -> None:
        self.tensors: dict[str, LocalShards] = {}
        self.own = OwnState()
        self._unknown_layouts: list[str] = []
        """The sharded tensors whose boxes are not known."""
        self._sharded: dict[str, Any] = {}

    def pack(
        self, value: Any, name: str, like: ParamFinder = lambda *_: None
    ) -> tuple[Any, dict[str, Tensor]]:
        """`value` as JSON, and its plain tensors. The caller decides which rank writes those."""
        found: dict[str, Tensor] = {}
        encoded = encode(value, name, found)
        # A parameter that the script has kept since before `distribute` thereby becomes its replacement.
        found = {path: tensor.detach() for path, tensor in found.items()}
        for path, tensor in found.items():
            if is_sharded(tensor):
                self._sharded[path] = tensor
                if shards := shards_of(tensor, like(path, tensor)):
                    self.tensors[path] = shards
                else:
                    self._unknown_layouts.append(path)
            elif type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise UsageError(
                    f"{path} is a {type(tensor).__name__}, a kind of tensor that a checkpoint cannot hold. "
                    "Have its owner's state_dict and load_state_dict convert it to and from plain tensors."
                )
        return encoded, {path: tensor for path, tensor in found.items() if not is_sharded(tensor)}

    def add_whole(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors |= {name: LocalShards.whole(tensor) for name, tensor in tensors.items()}

    def unknown_layouts(self, rank: int) -> dict[str, int]:
        """This rank's offer to keep each tensor whose boxes it does not know. See `merge_keepers`."""
        return dict.fromkeys(self._unknown_layouts, rank)

    def gather_unknown_layouts(self, keepers: Mapping[str, int], rank: int) -> None:
        """All-gathers each tensor whose boxes any rank does not know: it may fit on another by chance."""
        for name, keeper in keepers.items():
            if name in self._sharded:
                self.tensors[name] = LocalShards.whole(self._sharded[name].full_tensor())
            if keeper != rank:
                self.tensors.pop(name, None)


def merge_keepers(earlier: dict[str, int], later: dict[str, int]) -> dict[str, int]:
    """Of the ranks that offer to keep a tensor, a hash picks one, so that they share the memory it takes."""
    for name, rank in later.items():
        offers = earlier.get(name, rank), rank
        earlier[name] = min(offers, key=lambda rank: hashlib.blake2b(f"{name}@{rank}".encode()).digest())
    return earlier


def read_local(checkpoint: Checkpoint, name: str, param: ShardedParam) -> Tensor:
    """A new tensor laid out as `param.local` is, strides included, which fused optimizers need."""
    count = sum(math.prod(box.size) for box in param.boxes)
    make = torch.empty_like if count == param.local.numel() else torch.zeros_like
    local = make(param.local, dtype=checkpoint.metas[name].dtype)
    checkpoint.read_into(name, shards_like(param, local))
    return local


def read_like(checkpoint: Checkpoint, name: str, param: ShardedParam) -> Tensor:
    """A new tensor that is sharded as the parameter is."""
    return param.wrap(read_local(checkpoint, name, param))


def read_replicated(checkpoint: Checkpoint, name: str, kind: Tensor) -> Tensor:
    """A new whole tensor that operators will take together with `kind`, which may be sharded."""
    meta = checkpoint.metas[name]
    if isinstance(kind, ShardedTensor):  # It goes with plain tensors, and `new_zeros` would gather it.
        return checkpoint.read(name).to(kind.device)
    # By way of a scalar, since a new tensor of the same shape as `kind` would be sharded like it.
    tensor = kind.new_zeros(()).new_zeros(meta.shape, dtype=meta.dtype)
    checkpoint.read_into(name, LocalShards.whole(local_part(tensor)))
    return tensor


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, local_part(tensor).shape, getattr(tensor, "placements", None)


# --- Named values ---


def _is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class ManifestSection:
    """Named values that may differ from rank to rank. Those that do not are stored once.

    The others are in each rank's own file, and their entries in the manifest have no `value`.
    """

    def __init__(self, section: str, params: Mapping[str, ShardedParam]) -> None:
        self._section, self._params = section, params
        self._packed: dict[str, tuple[bool, Any, dict[str, Tensor]]] = {}

    def pack(self, packer: Packer, state: Mapping[str, Any]) -> dict[str, str | None]:
        """A digest of each value, which the ranks must `compare` before they `finish`."""
        for name, value in state.items():
            contents = value.state_dict() if _is_stateful(value) else value
            self._packed[name] = (
                _is_stateful(value),
                *packer.pack(contents, below(self._section, name), self._like),
            )
        return {name: _digest(*packed) for name, packed in self._packed.items()}

    @staticmethod
    def compare(
        earlier: Mapping[str, str | None], later: Mapping[str, str | None], ranks: tuple[int, int]
    ) -> dict[str, str | None]:
        """The digests of two ranges of ranks, which begin at `ranks`. Where they differ, it has None."""
        for digests, others, rank in ((later, earlier, ranks[1]), (earlier, later, ranks[0])):
            if lacking := [name for name in others if name not in digests]:
                raise CheckpointError(
                    f"The state of rank {rank} lacks {lacking[0]!r}. Give it the same names on every rank."
                )
        return {name: digest if digest == later[name] else None for name, digest in earlier.items()}

    def finish(self, packer: Packer, digests: Mapping[str, str | None]) -> dict[str, Any]:
        """Returns the section as the manifest has it."""
        section: dict[str, Any] = {}
        for name, (is_object, encoded, tensors) in self._packed.items():
            section[name] = {"object": is_object}
            if digests[name]:
                section[name]["value"] = encoded
                packer.add_whole(tensors)
            else:
                packer.own.values[below(self._section, name)] = encoded
                packer.own.tensors |= tensors
        return section

    def check(self, checkpoint: Checkpoint, state: Mapping[str, Any], world_size: int) -> None:
        saved = checkpoint.values[self._section]
        for name, value in state.items():
            if name not in saved:
                raise CheckpointError(
                    f"{checkpoint.path} holds no {name!r}, only {list(saved) or 'the run itself'}. "
                    "Leave it out of the load, or pass it to run.save too."
                )
            if _is_stateful(value) != saved[name]["object"]:
                kinds = ["a plain value", "an object with a state_dict"]
                raise CheckpointError(
                    f"{name!r} was saved as {kinds[saved[name]['object']]}, but is now "
                    f"{kinds[_is_stateful(value)]}. Pass run.load the same kind as run.save."
                )
        for name, entry in saved.items():
            if "value" in entry or checkpoint.world_size == world_size:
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
        plain, source = {}, rank if checkpoint.world_size == world_size else 0
        for name, entry in checkpoint.values[self._section].items():
            if not entry["object"]:
                plain[name] = self.read(checkpoint, name, source, state.get(name))
            elif name in state:
                state[name].load_state_dict(self.read(checkpoint, name, source, state[name].state_dict()))
        return plain

    def read(self, checkpoint: Checkpoint, name: str, source: int, current: Any = None) -> Any:
        """What rank `source` saved. A tensor comes in the layout of its counterpart in `current`, if any."""
        entry, root = checkpoint.values[self._section][name], below(self._section, name)
        if "value" not in entry:
            checkpoint = checkpoint.of_rank(source)
        counterparts = dict(tensors_in(current, root))

        def fetch(path: str) -> Tensor:
            if (like := counterparts.get(path)) is None:
                return checkpoint.read(path)
            if not is_sharded(like := like.detach()) or like.shape != checkpoint.metas[path].shape:
                return checkpoint.read(path).to(like.device)
            tensor = torch.zeros_like(like, dtype=checkpoint.metas[path].dtype)
            if shards := shards_of(tensor, self._like(path, tensor)):
                checkpoint.read_into(path, shards)
                return tensor
            return tensor.copy_(read_replicated(checkpoint, path, like))

        return decode(entry["value"] if "value" in entry else checkpoint.own.values[root], fetch)

    def _like(self, path: str, tensor: Tensor) -> ShardedParam | None:
        """For an averaged copy of a weight, say: the one that its key ends with, or else of its shape."""
        words = path.rpartition("/")[2].strip("'").split(".")
        for first in range(len(words)):
            if param := self._params.get(".".join(words[first:])):
                return param
        alike = [param for param in self._params.values() if param.shape == tensor.shape]
        return alike[0] if alike and all(param.boxes == alike[0].boxes for param in alike) else None


def _digest(is_object: bool, encoded: Any, tensors: Mapping[str, Tensor]) -> str:
    facts = [(path, str(TensorMeta.of(t)), zlib.crc32(bytes_of(t))) for path, t in tensors.items()]
    return hashlib.blake2b(json.dumps([is_object, encoded, facts]).encode(), digest_size=16).hexdigest()
