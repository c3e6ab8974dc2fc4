"""Saves and restores parameters, buffers, gradients and extra state, and what a sync policy keeps of them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._torch.autograd import persistent_buffers
from shardwise._torch.compiling import plain_name
from shardwise.checkpoint.frozen import Frozen, frozen_in
from shardwise.checkpoint.tensors import LocalShards, TensorMeta
from shardwise.checkpoint.values import below, decode, encode
from shardwise.errors import CheckpointError, ShardwiseWarning, UsageError
from shardwise.init.pretrained import EXTRA_STATE, extra_state_modules
from shardwise.run.checkpointing.huggingface import ExportLister
from shardwise.run.checkpointing.packing import ManifestSection, Packer, read_like, read_local, shards_like
from shardwise.run.optimizer_hooks import parameters_of
from shardwise.state.grads import own_part
from shardwise.state.param import ShardedParam
from shardwise.state.sharded_state import ShardedState
from shardwise.state.sync_checkpoint import PolicyState, collect_policy_state

if TYPE_CHECKING:
    from shardwise.checkpoint.load import Checkpoint

_PREFIX, _GRADIENT, _POLICY = "model/", "gradient/", "policy/"


class ModelState:
    """A model's parameters, buffers and extra state, under the names that it has on one device."""

    def __init__(self, state: ShardedState) -> None:
        self._state = state
        self._initial_flags = self._flags()
        """Whether each parameter began trainable. One whose flag has changed since is left out."""
        self._lister = ExportLister(state.model, state.weight_paths)

    def params(self) -> dict[str, ShardedParam]:
        return {param.plain_name: param for param in self._state.params}

    def pack(self, packer: Packer, rank: int, left_out: Mapping[str, Frozen]) -> dict[str, Any]:
        """Buffers and extra state are rank 0's, which all ranks start from. So is the export's listing."""
        model, params, buffers = self._state.model, self.params(), self._buffers()
        packer.tensors |= {
            _PREFIX + name: shards_like(param, param.local)
            for name, param in params.items()
            if name not in left_out
        }
        entries = {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}
        quantised = self._state.quantised.state_dict_keys()
        entries = {key: value for key, value in entries.items() if key not in quantised}
        extras = {key: value for key, value in entries.items() if key.rpartition(".")[2] == EXTRA_STATE}
        encoded, tensors = packer.pack(extras, "extra")
        if rank == 0:
            packer.add_whole({_PREFIX + name: buffer for name, buffer in buffers.items()} | tensors)

        names = {id(param.parameter): _PREFIX + name for name, param in params.items()}
        names |= {id(buffer): _PREFIX + name for name, buffer in buffers.items()}
        others = {
            key: value for key, value in entries.items() if id(value) not in names and key not in extras
        }
        computed = _pack_computed(packer, others, params.values(), rank)
        keys = {
            key: names.get(id(value), below("extra", key))
            for key, value in entries.items()
            if isinstance(value, Tensor) and (key in computed or key not in others)
        }

        changed = {
            name: flag for name, flag in self._flags().items() if flag != self._initial_flags.get(name)
        }
        self._mark_changed(changed)
        values = {"extra": encoded, "requires_grad": changed}
        if rank == 0:
            trained = {_PREFIX + name for name in params if self._initial_flags.get(name, True)}
            values["export"] = self._lister.list(entries, keys, trained).as_json()
            values["computed"] = computed
            values["frozen"] = {name: each.as_json() for name, each in left_out.items()}
        return values

    def pack_gradients(self, packer: Packer, names: Iterable[str]) -> None:
        params = self.params()
        for name in names:
            gradient = params[name].parameter.grad
            assert gradient is not None
            packer.tensors[_GRADIENT + name] = shards_like(params[name], own_part(params[name], gradient))

    def is_compatible(self, checkpoint: Checkpoint) -> bool:
        return not self._differences(checkpoint)

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises unless `restore` will succeed."""
        if differences := self._differences(checkpoint):
            more = f"; and {len(differences) - 3} more differences" if len(differences) > 3 else ""
            raise CheckpointError(
                f"{checkpoint.path} is of another model: {'; '.join(differences[:3])}{more}. "
                "Build the model that was saved, or give this run a folder of its own."
            )
        for name, shards in self._stored_targets(checkpoint).items():
            saved, meta = checkpoint.metas[_PREFIX + name], shards.meta
            if saved.dtype != meta.dtype and saved.dtype.itemsize >= meta.dtype.itemsize:
                message = f"{name} was saved as {saved}, and is rounded to the model's {meta}."
                warnings.warn(message, ShardwiseWarning, stacklevel=1)
                break

    def restore(self, checkpoint: Checkpoint) -> None:
        saved, params = checkpoint.values["model"], self.params()
        for key, owner in extra_state_modules(self._state.model).items():
            owner.set_extra_state(decode(saved["extra"][key], checkpoint.read))
        for name, shards in self._stored_targets(checkpoint).items():
            checkpoint.read_into(_PREFIX + name, shards)
        for name, param in params.items():
            param.parameter.grad = None  # It belongs to the weights that are gone.
            if _GRADIENT + name in checkpoint.metas:
                param.parameter.grad = read_like(checkpoint, _GRADIENT + name, param).to(param.dtype)
        # What the script froze before it began is its own choice. What the run did since will not recur.
        for name, flag in saved["requires_grad"].items():
            params[name].parameter.requires_grad_(flag)
        self._mark_changed(saved["requires_grad"])
        self._lister.add_sources(saved["export"].get("sources", ()))

    def pack_policy(self, packer: Packer) -> Any:
        """The state of the sync policy: some is sharded like a parameter, and some is each rank's own."""
        policy = collect_policy_state(self._state.replica_sync)
        for kind, tensors in policy.common.items():
            for param, local in tensors.items():
                packer.tensors[f"{_POLICY}{kind}/{param.plain_name}"] = shards_like(param, local)
        packer.own.tensors |= {_POLICY + key: tensor.detach() for key, tensor in policy.own.items()}
        return encode(policy.values, "policy", {})

    def read_policy(self, checkpoint: Checkpoint) -> tuple[PolicyState, list[dict[str, Tensor]]]:
        """The last arguments of `restore_policy_state`."""
        comm, params = self._state.axes.everyone, self.params()
        policy = PolicyState(decode(checkpoint.values["policy"], checkpoint.read))
        for path in checkpoint.metas:
            if path.startswith(_POLICY):
                kind, _, name = path.removeprefix(_POLICY).partition("/")
                policy.common.setdefault(kind, {})[params[name]] = read_local(checkpoint, path, params[name])
        inherited = []
        for rank in range(comm.rank, checkpoint.world_size, comm.world_size):
            theirs = checkpoint.of_rank(rank)
            paths = [path for path in theirs.own.tensors if path.startswith(_POLICY)]
            inherited.append({p.removeprefix(_POLICY): theirs.read(p).to(self._state.device) for p in paths})
        return policy, inherited

    def _differences(self, checkpoint: Checkpoint) -> list[str]:
        saved = {
            name.removeprefix(_PREFIX): f for name, f in checkpoint.metas.items() if name.startswith(_PREFIX)
        }
        saved |= {name: each.meta for name, each in frozen_in(checkpoint.values["model"]).items()}
        ours = self._metas()
        quantised = set(self._state.quantised.names())
        differences = [
            f"{name} is quantised {'here, and not there' if name in quantised else 'there, and not here'}"
            for name in sorted(quantised ^ checkpoint.values["model"].get("quantised", {}).keys())
        ]
        differences += [
            f"{name} is {saved[name]} there, and {meta} here"
            for name, meta in ours.items()
            if name in saved and not _converts(saved[name], meta)
        ]
        there = saved | checkpoint.values["model"]["extra"]
        here = ours | extra_state_modules(self._state.model)
        differences += [f"it lacks {name}" for name in here if name not in there]
        return differences + [f"this model lacks {name}" for name in there if name not in here]

    def _metas(self) -> dict[str, TensorMeta]:
        return {name: shards.meta for name, shards in self._targets().items()}

    def _flags(self) -> dict[str, bool]:
        return {name: param.parameter.requires_grad for name, param in self.params().items()}

    def _mark_changed(self, names: Iterable[str]) -> None:
        for name in names:
            self._initial_flags.pop(name, None)

    def _targets(self) -> dict[str, LocalShards]:
        parameters = {name: shards_like(param, param.local) for name, param in self.params().items()}
        return parameters | {name: LocalShards.whole(buffer) for name, buffer in self._buffers().items()}

    def _stored_targets(self, checkpoint: Checkpoint) -> dict[str, LocalShards]:
        return {name: each for name, each in self._targets().items() if _PREFIX + name in checkpoint.metas}

    def _buffers(self) -> dict[str, Tensor]:
        buffers = persistent_buffers(self._state.model) | self._state.quantised.biases()
        return {plain_name(name): buffer for name, buffer in buffers.items()}


def _pack_computed(
    packer: Packer, entries: Mapping[str, Any], params: Iterable[ShardedParam], rank: int
) -> dict[str, Any]:
    """The entries that a hook or an override of `state_dict` has made, which only an export needs.
    One that a checkpoint cannot hold is left out, so that it cannot fail a save."""
    by_shape = {param.shape: param for param in params}
    computed = {}
    for key, value in entries.items():
        with contextlib.suppress(UsageError):
            computed[key], tensors = packer.pack(
                value, below("extra", key), lambda _, t: by_shape.get(t.shape)
            )
            if rank == 0:
                packer.add_whole(tensors)
    return computed


def _converts(saved: TensorMeta, ours: TensorMeta) -> bool:
    both_real = saved.dtype.is_floating_point and ours.dtype.is_floating_point
    return saved.shape == ours.shape and (saved.dtype == ours.dtype or both_real)


class OutsideState:
    """Parameters outside the model, such as a learned temperature, with the optimizers that step only those.

    They have no names, and so go by their order in the optimizers that `distribute` was given.
    """

    def __init__(self, state: ShardedState, optimizers: Sequence[Optimizer]) -> None:
        self._parameters = [param.parameter for param in state.outside]
        outside = set(map(id, self._parameters))
        self._optimizers = [each for each in optimizers if outside.issuperset(map(id, parameters_of(each)))]
        self._saved: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": self._layout(),
            "parameters": [(parameter, parameter.grad) for parameter in self._parameters],
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises unless `restore` will succeed. A script that has none, to evaluate say, needs none."""
        if not self._parameters or "outside" not in checkpoint.values["run"]:
            return
        saved = ManifestSection("run", {}).read(checkpoint, "outside", 0)
        if not saved["parameters"]:
            message = (
                f"{checkpoint.path} holds no parameters outside the model, so this run's stay as they are."
            )
            warnings.warn(message, ShardwiseWarning, stacklevel=1)
        elif saved["layout"] != self._layout():
            raise CheckpointError(
                f"{checkpoint.path} has other parameters outside the model, or other optimizers of them: "
                f"{saved['layout']!r:.200} there, and {self._layout()!r:.200} here. Pass sw.distribute the "
                "same as before. To take only the model's weights, export them and pass weights=."
            )
        else:
            self._saved = saved

    def restore(self) -> None:
        if self._saved is None:
            return
        for parameter, (value, gradient) in zip(self._parameters, self._saved["parameters"], strict=True):
            parameter.data.copy_(value)
            parameter.grad = None if gradient is None else gradient.to(parameter)
        for optimizer, saved in zip(self._optimizers, self._saved["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _layout(self) -> list[Any]:
        groups = [[len(group["params"]) for group in each.param_groups] for each in self._optimizers]
        kinds = [type(optimizer).__name__ for optimizer in self._optimizers]
        return [[list(parameter.shape) for parameter in self._parameters], kinds, groups]
