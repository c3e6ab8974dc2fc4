"""Refuses a model that cannot be sharded, that differs between the ranks, or that another wrapper has."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from shardwise._torch.distributed import is_data_parallel_replica, running_ddp, wrapper_name
from shardwise._torch.quantised import is_quantised
from shardwise._utils.wording import contrast
from shardwise.comm.calls import describe
from shardwise.comm.communicator import Communicator, compare
from shardwise.errors import UsageError
from shardwise.state.dtensor import wrapper_refusal
from shardwise.state.optim import tensor_state
from shardwise.state.param import ShardedParam
from shardwise.state.quantised import QuantisedWeights
from shardwise.state.sharded_tensor import ShardedTensor

# --- Before sharding ---


def check_model(model: nn.Module) -> None:
    check_unwrapped(model.modules())
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if isinstance(tensor, DTensor | ShardedTensor):
            raise UsageError(f"{name} is already sharded. Distribute a model once, or build it again.")
        if nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"{name} has no shape yet. Run one batch through the model before distributing it."
            )
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
            raise UsageError(
                f"{name or 'The model'} is TorchScript, in which no hook runs. "
                "Use the module that it was made from, with torch.compile for speed."
            )
    for name, buffer in model.named_buffers():
        if buffer.layout is not torch.strided:
            raise UsageError(
                f"The buffer {name} is sparse, so it can be neither sent nor saved. Make it a plain "
                "attribute that is the same on every rank, or make it dense."
            )
    quantised = QuantisedWeights(model)
    quantised.check_frozen()
    quantised.check_biases()
    for name, parameter in model.named_parameters():
        is_dense = type(parameter) is nn.Parameter and parameter.layout is torch.strided
        if not (is_dense or is_quantised(parameter)):
            raise UsageError(
                f"{name} is a {type(parameter).__name__} with layout {parameter.layout}, which cannot be "
                "sharded. Use a dense nn.Parameter, or a frozen quantised weight of torchao or bitsandbytes."
            )


def check_alike(comm: Communicator, facts: dict[str, str], remedy: str) -> None:
    """Raises on every rank, naming the first of `facts` on which the ranks differ."""
    if len(everyones := compare(comm, facts, "distribute()")) > 1:
        raise difference_error(remedy, everyones)


def difference_error(remedy: str, everyones: Sequence[dict[str, str]]) -> UsageError:
    for name in itertools.chain(*everyones):
        values = [theirs.get(name, "nothing") for theirs in everyones]
        if len(set(values)) > 1:
            found = ((rank, f"with {value}") for rank, value in enumerate(values))
            return UsageError(f"The ranks differ in {name}: {contrast(found)}. {remedy}")
    return UsageError(f"The ranks have the same parameters, but in different orders. {remedy}")


def describe_model(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], outside: Sequence[ShardedParam]
) -> dict[str, str]:
    """What the ranks must agree on. Raises for optimizer state that has no values to agree on."""
    others = [(param.name, param.parameter) for param in outside]
    first_names = {id(parameter): name for name, parameter in (*model.named_parameters(), *others)}
    facts = {}
    for name, parameter in (*model.named_parameters(remove_duplicate=False), *others):
        tie = "" if first_names[id(parameter)] == name else f" tied to {first_names[id(parameter)]}"
        frozen = "" if parameter.requires_grad else ", frozen"
        optimizer_state = [
            item for optimizer in optimizers for item in tensor_state(optimizer, parameter).items()
        ]
        if any(value.is_meta for _, value in optimizer_state):
            raise UsageError(
                f"The optimizer has made its state for {name} on the meta device, where it has no values. "
                "Build the optimizer after sw.distribute."
            )
        stepped = f", optimizer state {[key for key, _ in optimizer_state]}" if optimizer_state else ""
        facts[f"parameter {name}"] = _describe(parameter) + tie + frozen + stepped
    return facts | {f"buffer {name}": _describe(buffer) for name, buffer in model.named_buffers()}


def _describe(tensor: Tensor) -> str:
    kind = f"{type(tensor).__name__} " if is_quantised(tensor) else ""
    return kind + describe(tensor.dtype, tensor.shape) + (" on meta" if tensor.is_meta else "")


# --- torch's own data-parallel wrappers ---
# Each takes the gradients for itself. Together with ours, that leaves them zero or summed twice.


def check_unwrapped(modules: Iterable[nn.Module]) -> None:
    if wrapper := next(filter(None, map(wrapper_name, modules)), None):
        raise wrapper_refusal(wrapper)


def check_caller(module: nn.Module, parameters: Container[int]) -> None:
    """For a wrapper that was built before `distribute`, which was then given the model inside it."""
    if is_data_parallel_replica(module):
        raise wrapper_refusal("DataParallel")
    if (ddp := running_ddp()) is not None and any(id(each) in parameters for each in ddp.parameters()):
        raise wrapper_refusal("DistributedDataParallel")


@functools.cache
def refuse_new_wrappers(is_distributed: Callable[[Iterable[Tensor]], bool]) -> None:
    """From now on a wrapper raises as it takes a distributed model, before it has changed anything."""

    def check(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if child is not None and (wrapper := wrapper_name(parent)) and is_distributed(child.parameters()):
            raise wrapper_refusal(wrapper)

    register_module_module_registration_hook(check)
