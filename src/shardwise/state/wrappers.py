"""Refuses torch's own data-parallel wrappers on a distributed model, whichever came first.

Each of them takes the gradients for itself. Together with ours, that leaves them zero or summed twice.
"""

import functools
from collections.abc import Callable, Container, Iterable

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardwise._torch.distributed import is_data_parallel_replica, running_ddp, wrapper_name
from shardwise.errors import UsageError


def refusal(wrapper: str) -> UsageError:
    return UsageError(
        f"torch's {wrapper} and sw.distribute cannot both have a model, since each takes its gradients. "
        f"Leave out {wrapper}: sw.distribute does its work. transformers' Trainer, Lightning's 'ddp' and "
        "accelerator.prepare add such a wrapper themselves, so keep the model out of them, and train it "
        "with run.backward."
    )


def check_unwrapped(modules: Iterable[nn.Module]) -> None:
    if wrapper := next(filter(None, map(wrapper_name, modules)), None):
        raise refusal(wrapper)


def check_caller(module: nn.Module, parameters: Container[int]) -> None:
    """For a wrapper that was built before `distribute`, which was then given the model inside it."""
    if is_data_parallel_replica(module):
        raise refusal("DataParallel")
    if (ddp := running_ddp()) is not None and any(id(each) in parameters for each in ddp.parameters()):
        raise refusal("DistributedDataParallel")


@functools.cache
def refuse_new_wrappers(is_distributed: Callable[[Iterable[Tensor]], bool]) -> None:
    """From now on a wrapper raises as it takes a distributed model, before it has changed anything."""

    def check(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if child is not None and (wrapper := wrapper_name(parent)) and is_distributed(child.parameters()):
            raise refusal(wrapper)

    register_module_module_registration_hook(check)
