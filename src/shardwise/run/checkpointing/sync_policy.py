"""The state of a sync policy."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardwise.checkpoint.load import Checkpoint
from shardwise.checkpoint.values import decode, encode
from shardwise.run.checkpointing.packing import Packer, held_like, read_local
from shardwise.state.param import ShardedParam
from shardwise.state.sharded_state import ShardedState
from shardwise.state.sync_checkpoint import PolicyState


def pack_policy(store: ShardedState, shares: Mapping[str, ShardedParam], packer: Packer) -> Any:
    state, names = store.policy_state(), {share: name for name, share in shares.items()}
    for kind, tensors in state.common.items():
        packer.tensors |= {f"policy/{kind}/{names[s]}": held_like(s, local) for s, local in tensors.items()}
    rank = store.axes.everyone.rank
    packer.add_whole({f"policy@{rank}/{key}": tensor for key, tensor in state.own.items()})
    return encode(state.values, "policy", {})


def read_policy(
    store: ShardedState, shares: Mapping[str, ShardedParam], checkpoint: Checkpoint
) -> tuple[PolicyState, list[dict[str, Tensor]]]:
    """The arguments of `Store.load_policy_state`."""
    comm = store.axes.everyone
    state = PolicyState(decode(checkpoint.values["policy"], checkpoint.whole))
    inherited: dict[str, dict[str, Tensor]] = {
        f"policy@{rank}": {} for rank in range(comm.rank, checkpoint.world_size, comm.world_size)
    }
    for path in checkpoint.forms:
        section, _, rest = path.partition("/")
        if section == "policy":
            kind, _, name = rest.partition("/")
            state.common.setdefault(kind, {})[shares[name]] = read_local(checkpoint, path, shares[name])
        elif section in inherited:
            inherited[section][rest] = checkpoint.whole(path).to(store.device)
    return state, list(inherited.values())
