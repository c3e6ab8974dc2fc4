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

from shardwise.comm.communicator import Communicator
from shardwise.errors import ShardwiseWarning
from shardwise.state import buckets
from shardwise.state.param import ShardedParam
from shardwise.state.replica_sync import ReplicaSync
from shardwise.state.sharded_tensor import local_part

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
    """If it holds rows of a tensor in the parameter's shape, the first of them."""
    tensor: Tensor


def collect_policy_state(replica_sync: ReplicaSync) -> PolicyState:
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
        has_rows = param.shape and tensor.shape in (param.shape, param.local.shape)
        start = 0 if local.shape == param.shape else param.rows.start
        policy_state.own[json.dumps([kind, param.plain_name, key, start if has_rows else None])] = local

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
    replica_sync: ReplicaSync,
    optimizers: Sequence[Optimizer],
    policy_state: PolicyState,
    inherited: Sequence[dict[str, Tensor]],
) -> None:
    pieces, momentum = _pieces_by_kind(replica_sync.params, inherited), policy_state.common.get(_MOMENTUM, {})
    if policy_state.values.get("policy") != _kind(replica_sync):
        _warn_of_loss(policy_state, str(replica_sync.policy))
        momentum, pieces[_RESIDUAL], pieces[_MEMORY] = {}, [], []
    replica_sync.restart(policy_state.values.get("steps", 0))
    if replica_sync.rounds:
        replica_sync.rounds.momentum = {param.name: value for param, value in momentum.items()}
    _restore_residuals(replica_sync, pieces[_RESIDUAL])
    _restore_memory(replica_sync, pieces[_MEMORY])

    states: States = {}
    if (
        policy_state.values.get("layout") == _layout(replica_sync)
        and replica_sync.dp_group is not replica_sync.axes.everyone
    ):
        for piece in pieces[_OPTIMIZER]:
            states.setdefault(piece.param, {})[piece.key] = piece.tensor
        stepped = set().union(
            *replica_sync.axes.everyone.exchange([param.name for param in states], "load()")
        )
        forget_replica_states(optimizers, {replica_sync.params[name] for name in stepped} - states.keys())
    else:
        states = _mean_states(replica_sync.axes.everyone, replica_sync.params, pieces[_OPTIMIZER])
    restore_replica_states(optimizers, states)
    replica_sync.optimizers.update(dict.fromkeys(optimizers))


def restore_without_policy(
    comm: Communicator,
    params: Mapping[str, ShardedParam],
    optimizers: Sequence[Optimizer],
    policy_state: PolicyState,
    inherited: Sequence[dict[str, Tensor]],
) -> None:
    if policy_state.values:
        _warn_of_loss(policy_state, "a run without sync=")
        means = _mean_states(comm, params, _pieces_by_kind(params, inherited)[_OPTIMIZER])
        restore_replica_states(optimizers, means)


def _pieces_by_kind(
    params: Mapping[str, ShardedParam], inherited: Sequence[dict[str, Tensor]]
) -> dict[str, list[_Piece]]:
    by_plain_name = {param.plain_name: param for param in params.values()}
    pieces: dict[str, list[_Piece]] = {_RESIDUAL: [], _MEMORY: [], _OPTIMIZER: []}
    for label, tensor in (item for own in inherited for item in own.items()):
        kind, name, key, start = json.loads(label)
        pieces[kind].append(_Piece(by_plain_name[name], key, start, tensor))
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
            residual = torch.empty_like(param.mine(whole))
            shards.reduce_scatter(residual, whole, counts=param.counts)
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
        buckets.broadcast(comm, list(codec.memory.values()), root=0)()


def _mean_states(comm: Communicator, params: Mapping[str, ShardedParam], pieces: Sequence[_Piece]) -> States:
    """The mean of the saved replicas' moments.

    A checkpoint's common optimizer state is the first replica's, which knows nothing of the rows that only
    the others have used.
    """
    pieces = [piece for piece in pieces if piece.start is not None and piece.tensor.is_floating_point()]
    firsts = [(piece.param.name, piece.key) for piece in pieces if piece.start == 0]
    replicas = Counter(tuple(first) for theirs in comm.exchange(firsts, "load()") for first in theirs)
    states: States = {}
    for (name, key), count in replicas.items():
        param = params[name]
        mine = (piece for piece in pieces if piece.param is param and piece.key == key)
        total = _add_up(param, mine, torch.promote_types(param.dtype, torch.float32))
        comm.all_reduce(total)
        states.setdefault(param, {})[key] = param.part_of(total) / count
    return states


def _add_up(param: ShardedParam, pieces: Iterable[_Piece], dtype: torch.dtype) -> Tensor:
    whole = param.local.new_zeros(param.shape, dtype=dtype)
    for piece in pieces:
        whole[piece.start :][: len(piece.tensor)] += piece.tensor
    return whole


def _kind(replica_sync: ReplicaSync) -> str:
    return type(replica_sync.policy).__name__


def _layout(replica_sync: ReplicaSync) -> list[int]:
    return [axis.world_size if axis else 1 for axis in (replica_sync.axes.replicas, replica_sync.axes.shards)]
