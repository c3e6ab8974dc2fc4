"""Finds a model's optimizers, and saves and restores their state by parameter name."""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise.checkpoint.tensors import bytes_of
from shardwise.checkpoint.values import below, decode
from shardwise.errors import CheckpointError
from shardwise.run.checkpointing.packing import Packer, read_like, read_replicated
from shardwise.run.optimizer_hooks import parameters_of
from shardwise.state.grads import Gradients
from shardwise.state.optim import LOCAL_OPTIONS
from shardwise.state.param import ShardedParam, repoint_optimizer
from shardwise.state.sharded_tensor import is_sharded

if TYPE_CHECKING:
    from shardwise.checkpoint.load import Checkpoint

# --- One optimizer's state ---

SavedOptimizer = dict[str, Any]
"""One optimizer in a manifest: its `kind`, `parameters` and `groups`, `state` and anything `else`. It may
have the `keys` that named it, and say whether it was `replaced`."""


class NamedOptimizer:
    """An optimizer, with names for its parameters. One from outside the model goes by its place."""

    def __init__(
        self, optimizer: Optimizer, params: Mapping[str, ShardedParam], keys: Sequence[str], *, replaced: bool
    ) -> None:
        """`keys` are those in the script's state: its own, then `KEY.optimizer` for a scheduler's."""
        self.optimizer, self._params, self.keys, self._replaced = optimizer, params, keys, replaced
        self.kind = type(optimizer).__name__
        ours = {id(param.parameter): name for name, param in params.items()}
        self.names = [
            [ours.get(id(parameter), f"#{index}.{place}") for place, parameter in enumerate(group["params"])]
            for index, group in enumerate(optimizer.param_groups)
        ]
        self._parameters = {name: param.parameter for name, param in params.items()}
        for names, group in zip(self.names, optimizer.param_groups, strict=True):
            self._parameters |= zip(names, group["params"], strict=True)

    def trains_model(self) -> bool:
        return any(name in self._params for names in self.names for name in names)

    def pack(self, packer: Packer, prefix: str) -> SavedOptimizer:
        """What this rank has. `merge` joins it with the others'."""

        def pack(value: Any, name: str) -> Any:
            encoded, tensors = packer.pack(value, name)
            packer.add_whole(tensors)
            return encoded

        rest = dict(self.optimizer.state_dict())
        groups, states = rest.pop("param_groups"), rest.pop("state")
        saved: SavedOptimizer = {"kind": self.kind, "parameters": self.names, "state": {}, "checksums": {}}
        saved |= {"keys": self.keys, "replaced": self._replaced}
        for names, group in zip(self.names, groups, strict=True):
            for name, index in zip(names, group["params"], strict=True):
                # A sharded parameter from outside is another run's to save.
                if index in states and (name in self._params or not is_sharded(self._parameters[name])):
                    self._pack_state(packer, saved, name, states[index], below(f"{prefix}/state", name))
        options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        return saved | {"groups": pack(options, f"{prefix}/groups"), "else": pack(rest, f"{prefix}/else")}

    def _pack_state(self, packer: Packer, saved: SavedOptimizer, name: str, state: Any, path: str) -> None:
        param = self._params.get(name)
        encoded, tensors = packer.pack(state, path, lambda *_: param)
        if param and param.shape.numel() and not param.boxes:
            return  # Only ranks that hold a shard of a parameter are sure to have stepped it.
        saved["state"][name] = encoded
        packer.add_whole(tensors)
        if param and param.sharding:  # These pass for whole, but an optimizer might keep shards in them.
            saved["checksums"] |= {path: zlib.crc32(bytes_of(t)) for path, t in tensors.items() if t.ndim}

    def overlap(self, saved: SavedOptimizer) -> int:
        theirs = {name for names in saved["parameters"] for name in names}
        return sum(name in theirs for names in self.names for name in names)

    def mismatch(self, saved: SavedOptimizer) -> str | None:
        """Why `saved` is not this optimizer's. It may have more groups: the run may have added some."""
        if saved["kind"] != self.kind:
            return f"it was saved with {saved['kind']}, and this run has {self.kind}"
        for index, (ours, theirs) in enumerate(zip(self.names, saved["parameters"], strict=False)):
            if differing := sorted(set(ours) ^ set(theirs)):
                where = "here, but not there" if differing[0] in ours else "there, but not here"
                return f"{differing[0]} is in group {index} of {self.kind} {where}"
        for names in saved["parameters"][len(self.names) :]:
            if any(name not in self._params for name in names):
                return f"its {self.kind} has a further group, with parameters from outside the model"
        return None

    def restore(self, checkpoint: Checkpoint, saved: SavedOptimizer) -> None:
        optimizer = self.optimizer
        for names in saved["parameters"][len(self.names) :]:
            added = {name: self._parameters[name] for name in names}
            has_names = "param_names" in optimizer.param_groups[0]  # Torch wants them in all groups or none.
            optimizer.add_param_group({"params": list(added.items() if has_names else added.values())})
            self.names.append(names)
        names = [name for group in self.names for name in group]
        for name in names:
            if name in self._params:
                optimizer.state.pop(self._parameters[name], None)  # To make room.

        state = optimizer.state_dict()
        for group, options in zip(
            state["param_groups"], decode(saved["groups"], checkpoint.read), strict=False
        ):
            for key, value in options.items():
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    group[key] = value.to(group[key].device)
                elif key not in LOCAL_OPTIONS:
                    group[key] = value
        indices = [index for group in state["param_groups"] for index in group["params"]]
        counters = self._counters(checkpoint, saved)
        loaded = {}
        for name, index in zip(names, indices, strict=True):
            if name in saved["state"]:
                read = functools.partial(_read, checkpoint, self._params.get(name), counters)
                loaded[name] = state["state"][index] = decode(saved["state"][name], read)
        optimizer.load_state_dict(state | decode(saved["else"], checkpoint.read))

        # Torch converts all state to its parameter's type, which would round fp32 beside a bf16 weight.
        for name, values in loaded.items():
            parameter = self._parameters[name]
            meta = checkpoint.metas.get(f"model/{name}")  # A frozen one may have been left out.
            if meta and meta.dtype != parameter.dtype:
                continue
            for key, value in values.items():
                if (
                    isinstance(value, Tensor)
                    and (now := optimizer.state[parameter][key]).dtype != value.dtype
                ):
                    optimizer.state[parameter][key] = value.to(now.device)

    def _counters(self, checkpoint: Checkpoint, saved: SavedOptimizer) -> set[str]:
        """The keys of scalars such as the step count. Beside a scalar parameter, they only look like it."""
        return {"step"} | {
            _last_key(path)
            for name, state in saved["state"].items()
            if self._parameters[name].shape
            for path in _tensor_names(state)
            if not checkpoint.metas[path].shape
        }


def merge(earlier: SavedOptimizer, later: SavedOptimizer) -> SavedOptimizer:
    """What two ranges of ranks have. The `checksums` are for this comparison, and not for the manifest."""
    for path, checksum in later["checksums"].items():
        if earlier["checksums"].setdefault(path, checksum) != checksum:
            raise CheckpointError(
                f"{path} differs between ranks, but is a plain tensor that does not say which part it "
                "is. Make the optimizer's state with torch.zeros_like(parameter)."
            )
    return earlier | {"state": later["state"] | earlier["state"]}


def _read(checkpoint: Checkpoint, param: ShardedParam | None, counters: set[str], path: str) -> Tensor:
    shape = checkpoint.metas[path].shape
    if param and shape == param.shape and (shape or _last_key(path) not in counters):
        return read_like(checkpoint, path, param)
    if param and shape:
        return read_replicated(checkpoint, path, param.parameter)
    return checkpoint.read(path)


def _tensor_names(state: Any) -> Iterator[str]:
    return (value["$tensor"] for value in state.values() if isinstance(value, dict) and "$tensor" in value)


def _last_key(path: str) -> str:
    return path.rpartition("/")[2]


# --- Finding the optimizers ---


class OptimizerRegistry:
    """Knows which optimizers train a model, whether or not the script has said so."""

    def __init__(
        self,
        given: Sequence[Optimizer],
        params: Callable[[], Mapping[str, ShardedParam]],
        gradients: Gradients,
        count_backwards: Callable[[], int],
    ) -> None:
        self._given, self._params, self._gradients = given, params, gradients
        self._stepped: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        """For each optimizer that has stepped, whether it is one of this model's."""
        self._replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Those that have not stepped since a new optimizer took over their parameters."""
        self._unclaimed: list[SavedOptimizer] = []
        """What the last load had no optimizer for."""
        self._count_backwards, self._backwards_at_step = count_backwards, 0
        self._passes_at_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    @property
    def step_is_due(self) -> bool:
        """Whether this run's own `backward` has left gradients, and no optimizer has stepped since."""
        return self._count_backwards() != self._backwards_at_step and bool(self.awaiting_step())

    def awaiting_step(self) -> list[str]:
        """The parameters whose gradients no step has used since the last backward pass."""
        now = self._gradients.backward_passes
        done = [each for each, passes in self._passes_at_step.items() if passes == now]
        used = {id(parameter) for optimizer in done for parameter in parameters_of(optimizer)}
        return [
            name
            for name, param in self._params().items()
            if param.parameter.grad is not None and id(param.parameter) not in used
        ]

    def find(self, user_state: Mapping[str, Any]) -> list[NamedOptimizer]:
        """Those given to `distribute`, in `user_state` or behind its schedulers, and any that has stepped."""
        stepped = [optimizer for optimizer, ours in self._stepped.items() if ours]
        behind = {key: getattr(value, "optimizer", None) for key, value in user_state.items()}
        in_state = [each for key, value in user_state.items() for each in (value, behind[key])]
        found = dict.fromkeys(o for o in (*self._given, *in_state, *stepped) if isinstance(o, Optimizer))
        entries = (*user_state.items(), *((f"{key}.optimizer", value) for key, value in behind.items()))
        named = (self._named(each, [key for key, value in entries if value is each]) for each in found)
        return [each for each in named if each.trains_model()]

    def note_load(
        self, checkpoint: Checkpoint, pairs: Sequence[tuple[NamedOptimizer, SavedOptimizer]]
    ) -> None:
        claimed = {id(saved) for _, saved in pairs}
        self._unclaimed = [s for s in checkpoint.values["optimizers"] if id(s) not in claimed and s["state"]]
        self._stepped |= {named.optimizer: True for named, _ in pairs}
        self._replaced = weakref.WeakSet(named.optimizer for named, saved in pairs if saved.get("replaced"))
        self._passes_at_step.clear()
        self._backwards_at_step = self._count_backwards()

    def note_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._stepped:
            named = self._named(optimizer)
            # Some, such as Adagrad, make their state when they are built.
            is_fresh = named.trains_model() and all(s.get("step") == 0 for s in optimizer.state.values() if s)
            held = set(map(id, parameters_of(optimizer)))
            earlier = [each for each in self._stepped if held.issuperset(map(id, parameters_of(each)))]
            # If one of those has stepped since the load, this begins a new stage and resumes no old one.
            is_new_stage = any(each in self._passes_at_step for each in earlier)
            unclaimed = [saved for saved in self._unclaimed if not (is_new_stage and saved.get("replaced"))]
            if is_fresh and any(not named.mismatch(saved) for saved in unclaimed):
                raise CheckpointError(
                    f"The checkpoint holds the state of this {named.kind}, but run.load did not know of it. "
                    "Build it first, and pass it: run.load(path, {'optimizer': optimizer}). "
                    "To start it afresh, then call optimizer.state.clear()."
                )
            self._stepped[optimizer] = named.trains_model()
            now = self._gradients.backward_passes
            self._replaced.update(each for each in earlier if self._passes_at_step.get(each) != now)
        if self._stepped[optimizer]:
            self._replaced.discard(optimizer)
            self._passes_at_step[optimizer] = self._gradients.backward_passes
            self._backwards_at_step = self._count_backwards()

    def _named(self, optimizer: Optimizer, keys: Sequence[str] = ()) -> NamedOptimizer:
        repoint_optimizer(optimizer)
        return NamedOptimizer(optimizer, self._params(), keys, replaced=optimizer in self._replaced)
