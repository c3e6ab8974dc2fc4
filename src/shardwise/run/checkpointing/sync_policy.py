"""Saves and reads the state of a sync policy."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardwise.checkpoint.load import Checkpoint
from shardwise.checkpoint.values import decode, encode
from shardwise.run.checkpointing.packing import Packer, held_like, read_local
from shardwise.state.param import ShardedParam
from shardwise.state.sharded_state import ShardedState
from shardwise.state.sync_checkpoint import PolicyState


def pack_policy(state: ShardedState, params: Mapping[str, ShardedParam], packer: Packer) -> Any:
    policy_state, names = state.policy_state(), {param: name for name, param in params.items()}
    for kind, tensors in policy_state.common.items():
        packer.tensors |= {f"policy/{kind}/{names[s]}": held_like(s, local) for s, local in tensors.items()}
    rank = state.axes.everyone.rank
    packer.add_whole({f"policy@{rank}/{key}": tensor for key, tensor in policy_state.own.items()})
    return encode(policy_state.values, "policy", {})


def read_policy(
    state: ShardedState, params: Mapping[str, ShardedParam], checkpoint: Checkpoint
) -> tuple[PolicyState, list[dict[str, Tensor]]]:
    """The arguments of `ShardedState.load_policy_state`."""
    comm = state.axes.everyone
    policy_state = PolicyState(decode(checkpoint.values["policy"], checkpoint.whole))
    inherited: dict[str, dict[str, Tensor]] = {
        f"policy@{rank}": {} for rank in range(comm.rank, checkpoint.world_size, comm.world_size)
    }
    for path in checkpoint.forms:
        section, _, rest = path.partition("/")
        if section == "policy":
            kind, _, name = rest.partition("/")
            policy_state.common.setdefault(kind, {})[params[name]] = read_local(
                checkpoint, path, params[name]
            )
        elif section in inherited:
            inherited[section][rest] = checkpoint.whole(path).to(state.device)
    return policy_state, list(inherited.values())
