"""Optimizer state and groups, by parameter name and not by position."""

import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise.checkpoint.reading import Checkpoint
from shardwise.checkpoint.tensor_file import bytes_of
from shardwise.checkpoint.values import below, decode
from shardwise.errors import CheckpointError
from shardwise.run.state.packing import Packer, read_like, read_replicated
from shardwise.store.placed import is_sharded
from shardwise.store.share import Share

Saved = dict[str, Any]
"""One optimizer in a manifest: its `kind`, `parameters` and `groups`, `state` and anything `else`."""

_SCRIPTS_OWN = ("foreach", "fused", "capturable", "param_names")
"""Options that suit a device or the order of a group, and are no part of the training's state."""


class Named:
    """An optimizer, with names for its parameters. One from outside the model goes by its place."""

    def __init__(self, optimizer: Optimizer, shares: Mapping[str, Share]) -> None:
        self.optimizer, self._shares = optimizer, shares
        self.kind = type(optimizer).__name__
        ours = {id(share.parameter): name for name, share in shares.items()}
        self.names = [
            [ours.get(id(parameter), f"#{index}.{place}") for place, parameter in enumerate(group["params"])]
            for index, group in enumerate(optimizer.param_groups)
        ]
        self._parameters = {name: share.parameter for name, share in shares.items()}
        for names, group in zip(self.names, optimizer.param_groups, strict=True):
            self._parameters |= zip(names, group["params"], strict=True)

    def trains_model(self) -> bool:
        return any(name in self._shares for names in self.names for name in names)

    def pack(self, packer: Packer, prefix: str) -> Saved:
        """What this rank has. `merge` joins it with the others'."""

        def pack(value: Any, name: str) -> Any:
            encoded, tensors = packer.pack(value, name, lambda *_: None)
            packer.add_whole(tensors)
            return encoded

        rest = dict(self.optimizer.state_dict())
        groups, states = rest.pop("param_groups"), rest.pop("state")
        saved: Saved = {"kind": self.kind, "parameters": self.names, "state": {}, "checksums": {}}
        for names, group in zip(self.names, groups, strict=True):
            for name, index in zip(names, group["params"], strict=True):
                # A sharded parameter from outside is another run's to save.
                if index in states and (name in self._shares or not is_sharded(self._parameters[name])):
                    self._pack_state(packer, saved, name, states[index], below(f"{prefix}/state", name))
        options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        return saved | {"groups": pack(options, f"{prefix}/groups"), "else": pack(rest, f"{prefix}/else")}

    def _pack_state(self, packer: Packer, saved: Saved, name: str, state: Any, path: str) -> None:
        share = self._shares.get(name)
        encoded, tensors = packer.pack(state, path, lambda *_: share)
        if share and share.shape.numel() and not share.boxes:
            return  # Only ranks that hold part of a parameter are sure to have stepped it.
        saved["state"][name] = encoded
        packer.add_whole(tensors)
        if share and share.resting:  # These pass for whole, but an optimizer might keep shards in them.
            saved["checksums"] |= {path: zlib.crc32(bytes_of(t)) for path, t in tensors.items() if t.ndim}

    def overlap(self, saved: Saved) -> int:
        theirs = {name for names in saved["parameters"] for name in names}
        return sum(name in theirs for names in self.names for name in names)

    def objection(self, saved: Saved) -> str | None:
        """Why `saved` is not this optimizer's. It may have more groups: the run may have added some."""
        if saved["kind"] != self.kind:
            return f"it was saved with {saved['kind']}, and this run has {self.kind}"
        for index, (ours, theirs) in enumerate(zip(self.names, saved["parameters"], strict=False)):
            if odd := sorted(set(ours) ^ set(theirs)):
                where = "here, but not there" if odd[0] in ours else "there, but not here"
                return f"{odd[0]} is in group {index} of {self.kind} {where}"
        for names in saved["parameters"][len(self.names) :]:
            if any(name not in self._shares for name in names):
                return f"its {self.kind} has a further group, with parameters from outside the model"
        return None

    def restore(self, checkpoint: Checkpoint, saved: Saved) -> None:
        optimizer = self.optimizer
        for names in saved["parameters"][len(self.names) :]:
            added = {name: self._parameters[name] for name in names}
            has_names = "param_names" in optimizer.param_groups[0]  # Torch wants them in all groups or none.
            optimizer.add_param_group({"params": list(added.items() if has_names else added.values())})
            self.names.append(names)
        names = [name for group in self.names for name in group]
        for name in names:
            if name in self._shares:
                optimizer.state.pop(self._parameters[name], None)  # To make room.

        state = optimizer.state_dict()
        for group, options in zip(
            state["param_groups"], decode(saved["groups"], checkpoint.whole), strict=False
        ):
            for key, value in options.items():
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    group[key] = value.to(group[key].device)
                elif key not in _SCRIPTS_OWN:
                    group[key] = value
        indices = [index for group in state["param_groups"] for index in group["params"]]
        counters = self._counters(checkpoint, saved)
        loaded = {}
        for name, index in zip(names, indices, strict=True):
            if name in saved["state"]:
                read = functools.partial(_read, checkpoint, self._shares.get(name), counters)
                loaded[name] = state["state"][index] = decode(saved["state"][name], read)
        optimizer.load_state_dict(state | decode(saved["else"], checkpoint.whole))

        # Torch converts all state to its parameter's type, which would round fp32 beside a bf16 weight.
        for name, values in loaded.items():
            parameter = self._parameters[name]
            if name in self._shares and checkpoint.forms[f"model/{name}"].dtype != parameter.dtype:
                continue
            for key, value in values.items():
                if (
                    isinstance(value, Tensor)
                    and (now := optimizer.state[parameter][key]).dtype != value.dtype
                ):
                    optimizer.state[parameter][key] = value.to(now.device)

    def _counters(self, checkpoint: Checkpoint, saved: Saved) -> set[str]:
        """The keys of scalars such as the step count. Beside a scalar parameter, they only look like it."""
        return {"step"} | {
            _last_key(path)
            for name, state in saved["state"].items()
            if self._parameters[name].shape
            for path in _tensor_names(state)
            if not checkpoint.forms[path].shape
        }


def merge(everyones: Sequence[Saved]) -> Saved:
    states: dict[str, Any] = {}
    checksums: dict[str, int] = {}
    for saved in everyones:
        states = saved["state"] | states
        for path, checksum in saved["checksums"].items():
            if checksums.setdefault(path, checksum) != checksum:
                raise CheckpointError(
                    f"{path} differs between ranks, but is a plain tensor that does not say which part it "
                    "is. Make the optimizer's state with torch.zeros_like(parameter)."
                )
    return {key: value for key, value in everyones[0].items() if key != "checksums"} | {"state": states}


def _read(checkpoint: Checkpoint, share: Share | None, counters: set[str], path: str) -> Tensor:
    shape = checkpoint.forms[path].shape
    if share and shape == share.shape and (shape or _last_key(path) not in counters):
        return read_like(checkpoint, path, share)
    if share and shape:
        return read_replicated(checkpoint, path, share.parameter)
    return checkpoint.whole(path)


def _tensor_names(state: Any) -> Iterator[str]:
    return (value["$tensor"] for value in state.values() if isinstance(value, dict) and "$tensor" in value)


def _last_key(path: str) -> str:
    return path.rpartition("/")[2]
