"""How to recognise torch's own data-parallel wrappers."""

import sys

from torch import nn
from torch.nn.parallel import DistributedDataParallel

READ_BY_FULLY_SHARD = "_fsdp_orig_uid"
"""An attribute that `fully_shard` looks up on each parameter before it changes any."""

_WRAPPERS = {
    ("torch.nn.parallel", "DistributedDataParallel"): "DistributedDataParallel",
    ("torch.nn.parallel", "DataParallel"): "DataParallel",
    ("torch.distributed.fsdp", "FullyShardedDataParallel"): "FullyShardedDataParallel",
    ("torch.distributed.fsdp", "FSDPModule"): "fully_shard",
    ("torch.distributed._composable.replicate", "DDP"): "replicate",
}


def wrapper_name(module: nn.Module) -> str | None:
    """Imports nothing: a package that nobody has imported has made no wrapper."""
    for (package, kind), name in _WRAPPERS.items():
        if isinstance(module, getattr(sys.modules.get(package), kind, ())):
            return name
    return None


def running_ddp() -> nn.Module | None:
    """The `DistributedDataParallel` whose forward pass is running."""
    running: nn.Module | None = DistributedDataParallel._get_active_ddp_module()
    return running


def is_data_parallel_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)
