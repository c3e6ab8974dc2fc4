"""What a sync policy keeps in a checkpoint, and how that carries over to another layout."""

import itertools
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.errors import ShardwiseWarning
from shardwise.state import buckets
from shardwise.state.param import ShardedParam
from shardwise.state.replica_sync import ReplicaSync
from shardwise.state.sharded_state import ShardedState
from shardwise.state.sharded_tensor import is_sharded, local_part

# --- Each replica's optimizer state ---

States = dict[ShardedParam, dict[str, Tensor]]


def read_replica_states(optimizers: Iterable[Optimizer], params: Iterable[ShardedParam]) -> States:
    """This replica's optimizer state. It differs between replicas under local SGD, so each one's is saved."""
    return {
        param: {str(key): value for key, value in table.items() if isinstance(value, Tensor)}
        for optimizer, param in itertools.product(optimizers, params)
        if (table := optimizer.state.get(param.parameter))
    }


@torch.no_grad()
def restore_replica_states(optimizers: Iterable[Optimizer], parts: States) -> None:
    """Puts this rank's shards in place of the common state that the optimizers have been loaded with."""
    for optimizer, param in itertools.product(optimizers, parts):
        table = optimizer.state.get(param.parameter, {})
        for key, value in parts[param].items():
            if isinstance(table.get(key), Tensor):
                local_part(table[key]).copy_(value)


def forget_replica_states(optimizers: Iterable[Optimizer], params: Iterable[ShardedParam]) -> None:
    """For parameters that only other replicas had stepped, whose state the load has put here too."""
    for optimizer, param in itertools.product(optimizers, params):
        optimizer.state.pop(param.parameter, None)


# --- The policy's state ---

_MOMENTUM, _RESIDUAL, _MEMORY, _OPTIMIZER = "outer momentum", "residual", "memory", "optimizer"


@dataclass
class PolicyState:
    values: dict[str, Any] = field(default_factory=dict)
    """Plain JSON, equal on all ranks."""
    common: dict[str, dict[ShardedParam, Tensor]] = field(default_factory=dict)
    """By kind, tensors that are sharded as `ShardedParam.local` is and are equal on replicas."""
    own: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that differ from rank to rank."""


class _Piece(NamedTuple):
    param: ShardedParam
    key: str
    start: int | None
    """If it is a shard of a tensor in the parameter's shape, where along `dim` it begins."""
    dim: int
    tensor: Tensor


def collect_policy_state(replica_sync: ReplicaSync | None) -> PolicyState:
    """What the sync policy must keep across a restart, once the replicas have synchronised."""
    if replica_sync is None:
        return PolicyState()
    reducer, params = replica_sync.reducer, replica_sync.params
    policy_state = PolicyState(
        {
            "policy": _kind(replica_sync),
            "steps": replica_sync.step_counter.steps,
            "layout": _layout(replica_sync),
        }
    )
    if replica_sync.rounds and replica_sync.rounds.momentum:
        policy_state.common[_MOMENTUM] = {
            params[name]: value for name, value in replica_sync.rounds.momentum.items()
        }
    policy_state.values["owes"] = bool(policy_state.common or reducer.residuals)

    def add(kind: str, param: ShardedParam, key: str, tensor: Tensor) -> None:
        local = local_part(tensor)
        start, dim = 0, param.spec.dim if param.spec else 0
        if param.sharding and param.spec and local.shape != param.shape:
            start = param.spec.ranges[param.sharding.shard].start
        is_shaped_alike = param.shape and (tensor.shape == param.shape or kind == _RESIDUAL)
        label = [kind, param.plain_name, key, start if is_shaped_alike else None]
        policy_state.own[json.dumps([*label, dim] if dim else label)] = local

    for name, residual in reducer.residuals.items():
        add(_RESIDUAL, params[name], "", residual)
    for name, value in reducer.codec.memory.items() if reducer.codec else ():
        add(_MEMORY, params[name], "", value)
    if replica_sync.dp_group is not replica_sync.axes.everyone:
        for param, table in read_replica_states(replica_sync.optimizers, params.values()).items():
            for key, value in table.items():
                add(_OPTIMIZER, param, key, value)
    return policy_state


def restore_policy_state(
    state: ShardedState,
    optimizers: Sequence[Optimizer],
    policy_state: PolicyState,
    inherited: Sequence[dict[str, Tensor]],
) -> None:
    """Restores a saved state, once the parameters and `optimizers` are loaded. Every rank must call it.

    `policy_state.own` is empty. `inherited` has that of each saved rank r with r % world_size == rank.
    """
    comm, params = state.axes.everyone, {param.name: param for param in state.params}
    pieces = _pieces_by_kind(params, inherited)
    if (replica_sync := state.replica_sync) is None:
        if policy_state.values:
            _warn_of_loss(policy_state, "a run without sync=")
            restore_replica_states(optimizers, _mean_states(state, optimizers, pieces[_OPTIMIZER]))
        return

    momentum = policy_state.common.get(_MOMENTUM, {})
    if policy_state.values.get("policy") != _kind(replica_sync):
        _warn_of_loss(policy_state, str(replica_sync.policy))
        momentum, pieces[_RESIDUAL], pieces[_MEMORY] = {}, [], []
    replica_sync.restart(policy_state.values.get("steps", 0))
    if replica_sync.rounds:
        replica_sync.rounds.momentum = {param.name: value for param, value in momentum.items()}
    _restore_residuals(replica_sync, pieces[_RESIDUAL])
    _restore_memory(replica_sync, pieces[_MEMORY])

    states: States = {}
    if policy_state.values.get("layout") == _layout(replica_sync) and state.in_local_sgd_phase:
        for piece in sorted(pieces[_OPTIMIZER], key=lambda piece: (piece.param.name, piece.key)):
            states.setdefault(piece.param, {})[piece.key] = _as_sharded_now(piece, optimizers)
        stepped = set().union(*comm.exchange([param.name for param in states], "load()"))
        forget_replica_states(optimizers, {params[name] for name in stepped} - states.keys())
    else:
        states = _mean_states(state, optimizers, pieces[_OPTIMIZER])
    restore_replica_states(optimizers, states)
    replica_sync.optimizers.update(dict.fromkeys(optimizers))


def _loaded(piece: _Piece, optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """The common state that the checkpoint has put in the piece's place."""
    found = (each.state.get(piece.param.parameter, {}).get(piece.key) for each in optimizers)
    return [each for each in found if isinstance(each, Tensor)]


def _as_sharded_now(piece: _Piece, optimizers: Sequence[Optimizer]) -> Tensor:
    """This rank's shard of its replica's tensor, which may have been saved split along another dimension."""
    param = piece.param
    is_split = any(map(is_sharded, _loaded(piece, optimizers)))
    if not (is_split and param.spec and param.axes.shards) or piece.dim == param.spec.dim:
        return piece.tensor
    param.axes.shards.all_reduce(whole := _add_up(param, [piece], torch.float64))
    return param.shard_of(whole)


def _pieces_by_kind(
    params: Mapping[str, ShardedParam], inherited: Sequence[dict[str, Tensor]]
) -> dict[str, list[_Piece]]:
    by_plain_name = {param.plain_name: param for param in params.values()}
    pieces: dict[str, list[_Piece]] = {_RESIDUAL: [], _MEMORY: [], _OPTIMIZER: []}
    for label, tensor in (item for own in inherited for item in own.items()):
        kind, name, key, start, *dim = json.loads(label)  # Dimension 0 is left out.
        pieces[kind].append(_Piece(by_plain_name[name], key, start, dim[0] if dim else 0, tensor))
    return pieces


def _warn_of_loss(policy_state: PolicyState, heir: str) -> None:
    if policy_state.values.get("owes"):
        warnings.warn(
            f"The checkpoint was trained with {policy_state.values['policy']}, whose residuals or outer "
            f"momentum {heir} leaves out. To keep them, pass the same kind of sync=.",
            ShardwiseWarning,
            stacklevel=1,
        )


def _restore_residuals(replica_sync: ReplicaSync, pieces: Sequence[_Piece]) -> None:
    """Preserves the residuals' sum over the ranks, which is all that has yet to be applied."""
    shards = replica_sync.axes.shards if replica_sync.axes.replicas else None
    names = {piece.param.name for piece in pieces}
    if shards:
        names.update(*shards.exchange(list(names), "load()"))
    replica_sync.reducer.residuals = {}
    for param in map(replica_sync.params.__getitem__, sorted(names)):
        residual = whole = _add_up(param, (piece for piece in pieces if piece.param is param), torch.float32)
        if shards:
            shards.all_reduce(whole)
            residual = param.shard_of(whole).clone(memory_format=torch.contiguous_format)
        replica_sync.reducer.residuals[param.name] = residual


def _restore_memory(replica_sync: ReplicaSync, pieces: Sequence[_Piece]) -> None:
    """Broadcasts the first rank's codec memory, since other ranks may have inherited none."""
    if codec := replica_sync.reducer.codec:
        comm, mine = codec.route.comm, {piece.param.name: piece.tensor for piece in pieces}
        shapes = comm.exchange({name: tensor.shape for name, tensor in mine.items()}, "load()")[0]
        codec.memory = {
            name: replica_sync.params[name].local.new_empty(shape, dtype=torch.float32)
            if comm.rank
            else mine[name]
            for name, shape in shapes.items()
        }
        buckets.broadcast(comm, list(codec.memory.values()), root=0)


def _mean_states(state: ShardedState, optimizers: Sequence[Optimizer], pieces: Sequence[_Piece]) -> States:
    """The mean of the saved replicas' moments.

    A checkpoint's common optimizer state is the first replica's, which knows nothing of the rows that only
    the others have used.
    """
    comm, params = state.axes.everyone, {param.name: param for param in state.params}
    pieces = [
        piece
        for piece in pieces
        if piece.start is not None
        and piece.tensor.is_floating_point()
        # A factor of Adafactor's may have a shard's shape, and some checkpoints label it as one.
        and any(each.shape == piece.param.shape for each in _loaded(piece, optimizers))
    ]
    firsts = [(piece.param.name, piece.key) for piece in pieces if piece.start == 0]
    replicas = Counter(tuple(first) for theirs in comm.exchange(firsts, "load()") for first in theirs)
    states: States = {}
    for (name, key), count in replicas.items():
        param = params[name]
        mine = (piece for piece in pieces if piece.param is param and piece.key == key)
        total = _add_up(param, mine, torch.promote_types(param.dtype, torch.float32))
        comm.all_reduce(total)
        states.setdefault(param, {})[key] = param.shard_of(total) / count
    return states


def _add_up(param: ShardedParam, pieces: Iterable[_Piece], dtype: torch.dtype) -> Tensor:
    whole = param.local.new_zeros(param.shape, dtype=dtype)
    for piece in pieces:
        whole.narrow(piece.dim, piece.start or 0, piece.tensor.shape[piece.dim]).add_(piece.tensor)
    return whole


def _kind(replica_sync: ReplicaSync) -> str:
    return type(replica_sync.policy).__name__


def _layout(replica_sync: ReplicaSync) -> list[int]:
    return [axis.world_size if axis else 1 for axis in (replica_sync.axes.replicas, replica_sync.axes.shards)]
