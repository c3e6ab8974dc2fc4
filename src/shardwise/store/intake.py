"""Checks a model, and brings its state to rest: rank 0's values, in the plan's layout."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise._torch.stand_in import hold_place
from shardwise.comm.calls import describe
from shardwise.comm.communicator import Communicator
from shardwise.comm.wording import contrast
from shardwise.errors import UsageError
from shardwise.plan import Plan
from shardwise.store import buckets, retired, wrappers
from shardwise.store.axes import Axes
from shardwise.store.origin import Origin
from shardwise.store.placed import Placed
from shardwise.store.share import Share
from shardwise.store.units import Unit

_ALIGNMENT = 64


def check_model(model: nn.Module) -> None:
    wrappers.check_unwrapped(model.modules())
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if isinstance(tensor, DTensor | Placed):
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
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.layout is not torch.strided:
            raise UsageError(
                f"{name} is a {type(parameter).__name__} with layout {parameter.layout}, which cannot be "
                "sharded. Use a dense nn.Parameter."
            )


def check_alike(comm: Communicator, facts: dict[str, str], remedy: str, label: str = "distribute()") -> None:
    """Raises on every rank, naming the first of `facts` on which the ranks differ."""
    digest = hashlib.blake2b(json.dumps(facts).encode(), digest_size=16).hexdigest()
    if len(set(comm.exchange(digest, label))) == 1:
        return
    everyones = comm.exchange(facts, label)
    for name in itertools.chain(*everyones):
        values = [theirs.get(name, "nothing") for theirs in everyones]
        if len(set(values)) > 1:
            deeds = ((rank, f"with {value}") for rank, value in enumerate(values))
            raise UsageError(f"The ranks differ in {name}: {contrast(deeds)}. {remedy}")
    raise UsageError(f"The ranks have the same parameters, but in different orders. {remedy}")


def facts_of(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], outside: Sequence[Share]
) -> dict[str, str]:
    """What the ranks must agree on. Raises for optimizer state that has no values to agree on."""
    others = [(share.name, share.parameter) for share in outside]
    first_names = {id(parameter): name for name, parameter in (*model.named_parameters(), *others)}
    facts = {}
    for name, parameter in (*model.named_parameters(remove_duplicate=False), *others):
        tie = "" if first_names[id(parameter)] == name else f" tied to {first_names[id(parameter)]}"
        frozen = "" if parameter.requires_grad else ", frozen"
        state = [item for optimizer in optimizers for item in _tensor_state(optimizer, parameter).items()]
        if any(value.is_meta for _, value in state):
            raise UsageError(
                f"The optimizer has made its state for {name} on the meta device, where it has no values. "
                "Build the optimizer after sw.distribute."
            )
        stepped = f", optimizer state {[key for key, _ in state]}" if state else ""
        facts[f"parameter {name}"] = _form(parameter) + tie + frozen + stepped
    return facts | {f"buffer {name}": _form(buffer) for name, buffer in model.named_buffers()}


def move(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], device: torch.device, precision: str | None
) -> None:
    """A parameter on meta arrives with its shape and type, but takes no memory until it is settled."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to(device, torch.float32 if precision and is_half else None)

    for parameter in model.parameters():
        if parameter.is_meta:
            hold_place(parameter, convert)
    model.to(device)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = convert(tensor.data)
    for state in (state for optimizer in optimizers for state in optimizer.state.values()):
        state.update(
            {key: convert(v) for key, v in state.items() if isinstance(v, torch.Tensor) and key != "step"}
        )


def settle(
    units: Iterable[Unit],
    origin: Origin,
    axes: Axes,
    plan: Plan,
    optimizers: Sequence[torch.optim.Optimizer],
    common: Tensor | None,
) -> None:
    """Works unit by unit, so that the memory of each is given back before the next is touched."""
    offset = 0
    for unit in units:
        take_from_first(unit, origin, axes.everyone, optimizers)
        for share in unit.shares:
            share.zero = plan.shards_optimizer + plan.shards_gradients + plan.shards_parameters
            share.lay_out(axes)
            if share.resting is None:
                share.parameter.data = origin.take(share.parameter)
                continue
            if share.counts is None or (common is None and not plan.shards_parameters):
                share.whole = origin.take(share.parameter).contiguous()
            elif common is not None:
                share.whole = common[offset : offset + share.nbytes].view(share.dtype).view(share.shape).data
                share.mine(share.whole).copy_(origin.take(share.parameter, share.rows))
            offset += padded(share.nbytes)
            local = (
                origin.take(share.parameter, share.rows) if share.whole is None else share.window(share.whole)
            )
            retired.replace(share, share.resting(local))
    for optimizer in optimizers:
        retired.adopt(optimizer)


def take_from_first(
    unit: Unit, origin: Origin, comm: Communicator, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    """Gives every rank the first one's parameters and optimizer state, and no gradients."""
    built = [share.local for share in unit.shares if not origin.provides(share.parameter)]
    values = [v for s in unit.shares for o in optimizers for v in _tensor_state(o, s.parameter).values()]
    buckets.broadcast(comm, built + values, root=0)()
    for share in unit.shares:
        share.parameter.grad = None


def bytes_to_share(shares: Iterable[Share]) -> int:
    return sum(padded(share.nbytes) for share in shares)


def padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _form(tensor: Tensor) -> str:
    return describe(tensor.dtype, tensor.shape) + (" on meta" if tensor.is_meta else "")


def _tensor_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    return {
        key: value for key, value in optimizer.state.get(parameter, {}).items() if isinstance(value, Tensor)
    }
