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

# SECTION The optimizers of replicas that train apart. Their state differs, so a checkpoint keeps each one's.

States = dict[ShardedParam, dict[str, Tensor]]


def read_replica_states(optimizers: Iterable[Optimizer], shares: Iterable[ShardedParam]) -> States:
    return {
        share: {str(key): value for key, value in table.items() if isinstance(value, Tensor)}
        for optimizer, share in itertools.product(optimizers, shares)
        if (table := optimizer.state.get(share.parameter))
    }


@torch.no_grad()
def restore_replica_states(optimizers: Iterable[Optimizer], parts: States) -> None:
    """Puts this rank's parts in place of the common state that the optimizers have been loaded with."""
    for optimizer, share in itertools.product(optimizers, parts):
        table = optimizer.state.get(share.parameter, {})
        for key, value in parts[share].items():
            if isinstance(table.get(key), Tensor):
                local_part(table[key]).copy_(value)


def forget_replica_states(optimizers: Iterable[Optimizer], shares: Iterable[ShardedParam]) -> None:
    """For parameters that only other replicas had stepped, whose state the load has put here too."""
    for optimizer, share in itertools.product(optimizers, shares):
        optimizer.state.pop(share.parameter, None)


# SECTION What a sync policy keeps in a checkpoint, and how that carries over to another layout.

_MOMENTUM, _RESIDUAL, _MEMORY, _OPTIMIZER = "outer momentum", "residual", "memory", "optimizer"


@dataclass
class PolicyState:
    values: dict[str, Any] = field(default_factory=dict)
    """Plain JSON, equal on all ranks."""
    common: dict[str, dict[ShardedParam, Tensor]] = field(default_factory=dict)
    """By kind, tensors that lie as `Share.local` does and are equal on replicas."""
    own: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that differ from rank to rank."""


class _Piece(NamedTuple):
    share: ShardedParam
    key: str
    start: int | None
    """If it holds rows of a tensor in the parameter's shape, the first of them."""
    tensor: Tensor


def collect_policy_state(syncing: ReplicaSync) -> PolicyState:
    reducer, shares = syncing.reducer, syncing.shares
    state = PolicyState({"policy": _kind(syncing), "steps": syncing.clock.steps, "layout": _layout(syncing)})
    if syncing.rounds and syncing.rounds.momentum:
        state.common[_MOMENTUM] = {shares[name]: value for name, value in syncing.rounds.momentum.items()}
    state.values["owes"] = bool(state.common or reducer.residuals)

    def add(kind: str, share: ShardedParam, key: str, tensor: Tensor) -> None:
        local = local_part(tensor)
        has_rows = share.shape and tensor.shape in (share.shape, share.local.shape)
        start = 0 if local.shape == share.shape else share.rows.start
        state.own[json.dumps([kind, share.plain_name, key, start if has_rows else None])] = local

    for name, residual in reducer.residuals.items():
        add(_RESIDUAL, shares[name], "", residual)
    for name, value in reducer.codec.memory.items() if reducer.codec else ():
        add(_MEMORY, shares[name], "", value)
    if syncing.team is not syncing.axes.everyone:
        for share, table in read_replica_states(syncing.optimizers, shares.values()).items():
            for key, value in table.items():
                add(_OPTIMIZER, share, key, value)
    return state


def restore_policy_state(
    syncing: ReplicaSync,
    optimizers: Sequence[Optimizer],
    state: PolicyState,
    inherited: Sequence[dict[str, Tensor]],
) -> None:
    pieces, momentum = _sort(syncing.shares, inherited), state.common.get(_MOMENTUM, {})
    if state.values.get("policy") != _kind(syncing):
        _warn_of_loss(state, str(syncing.policy))
        momentum, pieces[_RESIDUAL], pieces[_MEMORY] = {}, [], []
    syncing.restart(state.values.get("steps", 0))
    if syncing.rounds:
        syncing.rounds.momentum = {share.name: value for share, value in momentum.items()}
    _restore_residuals(syncing, pieces[_RESIDUAL])
    _restore_memory(syncing, pieces[_MEMORY])

    states: States = {}
    if state.values.get("layout") == _layout(syncing) and syncing.team is not syncing.axes.everyone:
        for piece in pieces[_OPTIMIZER]:
            states.setdefault(piece.share, {})[piece.key] = piece.tensor
        stepped = set().union(*syncing.axes.everyone.exchange([share.name for share in states], "load()"))
        forget_replica_states(optimizers, {syncing.shares[name] for name in stepped} - states.keys())
    else:
        states = _mean_states(syncing.axes.everyone, syncing.shares, pieces[_OPTIMIZER])
    restore_replica_states(optimizers, states)
    syncing.optimizers.update(dict.fromkeys(optimizers))


def restore_without_policy(
    comm: Communicator,
    shares: Mapping[str, ShardedParam],
    optimizers: Sequence[Optimizer],
    state: PolicyState,
    inherited: Sequence[dict[str, Tensor]],
) -> None:
    if state.values:
        _warn_of_loss(state, "a run without sync=")
        means = _mean_states(comm, shares, _sort(shares, inherited)[_OPTIMIZER])
        restore_replica_states(optimizers, means)


def _sort(
    shares: Mapping[str, ShardedParam], inherited: Sequence[dict[str, Tensor]]
) -> dict[str, list[_Piece]]:
    by_plain_name = {share.plain_name: share for share in shares.values()}
    pieces: dict[str, list[_Piece]] = {_RESIDUAL: [], _MEMORY: [], _OPTIMIZER: []}
    for label, tensor in (item for own in inherited for item in own.items()):
        kind, name, key, start = json.loads(label)
        pieces[kind].append(_Piece(by_plain_name[name], key, start, tensor))
    return pieces


def _warn_of_loss(state: PolicyState, heir: str) -> None:
    if state.values.get("owes"):
        warnings.warn(
            f"The checkpoint was trained with {state.values['policy']}, whose residuals or outer momentum "
            f"{heir} leaves out. To keep them, pass the same kind of sync=.",
            ShardwiseWarning,
            stacklevel=1,
        )


def _restore_residuals(syncing: ReplicaSync, pieces: Sequence[_Piece]) -> None:
    """Keeps their sum over the ranks, which is all that has yet to be applied."""
    shards = syncing.axes.shards if syncing.axes.replicas else None
    names = {piece.share.name for piece in pieces}
    if shards:
        names.update(*shards.exchange(list(names), "load()"))
    syncing.reducer.residuals = {}
    for share in map(syncing.shares.__getitem__, sorted(names)):
        residual = whole = _add_up(share, (piece for piece in pieces if piece.share is share), torch.float32)
        if shards:
            residual = torch.empty_like(share.mine(whole))
            shards.reduce_scatter(residual, whole, counts=share.counts)
        syncing.reducer.residuals[share.name] = residual


def _restore_memory(syncing: ReplicaSync, pieces: Sequence[_Piece]) -> None:
    """The first rank's goes to the others, some of which may have inherited nothing."""
    if codec := syncing.reducer.codec:
        comm, mine = codec.route.comm, {piece.share.name: piece.tensor for piece in pieces}
        shapes = comm.exchange({name: tensor.shape for name, tensor in mine.items()}, "load()")[0]
        codec.memory = {
            name: syncing.shares[name].local.new_empty(shape, dtype=torch.float32)
            if comm.rank
            else mine[name]
            for name, shape in shapes.items()
        }
        buckets.broadcast(comm, list(codec.memory.values()), root=0)()


def _mean_states(comm: Communicator, shares: Mapping[str, ShardedParam], pieces: Sequence[_Piece]) -> States:
    """The mean of the saved replicas' moments.

    A checkpoint's common optimizer state is the first replica's, which knows nothing of the rows that only
    the others have used.
    """
    pieces = [piece for piece in pieces if piece.start is not None and piece.tensor.is_floating_point()]
    firsts = [(piece.share.name, piece.key) for piece in pieces if piece.start == 0]
    replicas = Counter(tuple(first) for theirs in comm.exchange(firsts, "load()") for first in theirs)
    states: States = {}
    for (name, key), count in replicas.items():
        share = shares[name]
        mine = (piece for piece in pieces if piece.share is share and piece.key == key)
        total = _add_up(share, mine, torch.promote_types(share.dtype, torch.float32))
        comm.all_reduce(total)
        states.setdefault(share, {})[key] = share.part_of(total) / count
    return states


def _add_up(share: ShardedParam, pieces: Iterable[_Piece], dtype: torch.dtype) -> Tensor:
    whole = share.local.new_zeros(share.shape, dtype=dtype)
    for piece in pieces:
        whole[piece.start :][: len(piece.tensor)] += piece.tensor
    return whole


def _kind(syncing: ReplicaSync) -> str:
    return type(syncing.policy).__name__


def _layout(syncing: ReplicaSync) -> list[int]:
    return [axis.world_size if axis else 1 for axis in (syncing.axes.replicas, syncing.axes.shards)]
