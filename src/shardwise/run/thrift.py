"""Whether a model leaves a host so little room that memory matters more than speed."""

import psutil
from torch import nn

from shardwise.comm.communicator import Communicator
from shardwise.cost.host import total_memory
from shardwise.plan import Plan
from shardwise.presets import Outline

_COPIES = 4  # Of a trained weight: itself, its gradient, and Adam's two moments.
_CROWDED = 1 / 4


def is_crowded(model: nn.Module, plan: Plan | Outline, comm: Communicator) -> bool:
    state = sum(each.nbytes * (_COPIES if each.requires_grad else 1) for each in model.parameters())
    is_sharded = isinstance(plan, Outline) or plan.shards_optimizer or bool(plan.parameters)
    share = state / comm.world_size if is_sharded else state
    return share > _CROWDED * min([total_memory() / comm.ranks_on_host, *_process_limits()])


def _process_limits() -> list[int]:
    """Those of `ulimit -d` and `ulimit -v`, less what the process has mapped already."""
    if not hasattr(psutil, "RLIMIT_DATA"):
        return []
    process = psutil.Process()
    mapped = process.memory_info()
    limits = ((psutil.RLIMIT_DATA, mapped.data), (psutil.RLIMIT_AS, mapped.vms))
    return [most - used for kind, used in limits if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY]
