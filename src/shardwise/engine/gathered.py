"""Unshards a whole model on every rank for the length of a `with` block."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise.engine.base import Engine, TrainingState
from shardwise.errors import UsageError
from shardwise.state.drift import bit_sum
from shardwise.state.param import ShardedParam, forward_to_replacement
from shardwise.state.sharded_tensor import ShardedTensor


@contextlib.contextmanager
def unsharded_model(engine: Engine, label: str, device: torch.device | None = None) -> Iterator[None]:
    """Puts private, unsharded parameters in the model, for reading. By default on the shards' device."""
    if engine.is_gathered:
        yield
        return
    engine.check_idle(label)
    engine.check_model()
    engine.barrier(label)
    standins = {
        param: _stand_in(param, whole.to(device)) for param, whole in engine.state.private_copies().items()
    }
    for param, standin in standins.items():
        param.install(standin)
    try:
        with engine.entering(TrainingState.GATHERED):
            yield
    finally:
        for param, standin in standins.items():
            param.parameter.requires_grad_(standin.requires_grad)
            param.install(param.parameter)
            forward_to_replacement(standin, param)


@contextlib.contextmanager
def gathered(engine: Engine) -> Iterator[None]:
    """As `unsharded_model`, but writes are kept. One that only some ranks made is meant for all."""
    if engine.is_gathered:
        yield
        return
    state = engine.state
    with unsharded_model(engine, "gathered()", state.device):
        unsharded_params = [getattr(*param.owners[0]) for param in state.params]
        before = [_fingerprint(unsharded) for unsharded in unsharded_params]
        with _redirecting(state.params, unsharded_params):
            yield
        for param, unsharded in zip(state.params, unsharded_params, strict=True):
            kept = all(getattr(owner, name, None) is unsharded for owner, name in param.owners)
            if not kept or (unsharded.shape, unsharded.dtype) != (param.shape, param.dtype):
                raise UsageError(
                    f"{param.name} was replaced, resized or converted inside run.gathered(), which keeps "
                    "only writes in place. Change the model before sw.distribute."
                )
        written = [
            place
            for place, unsharded in enumerate(unsharded_params)
            if _fingerprint(unsharded) != before[place]
        ]
        everyones = engine.barrier("the end of gathered()", written)
        for place in sorted({place for places in everyones for place in places}):
            param, values = state.params[place], unsharded_params[place].data.to(state.device)
            state.axes.everyone.broadcast(
                values, min(r for r, places in enumerate(everyones) if place in places)
            )
            param.local.copy_(param.shard_of(values))


@contextlib.contextmanager
def _redirecting(params: list[ShardedParam], unsharded_params: list[Tensor]) -> Iterator[None]:
    """An optimizer still holds the sharded parameters, and may rewrite them, as a schedule-free one does."""
    with contextlib.ExitStack() as stack:
        for param, unsharded in zip(params, unsharded_params, strict=True):
            if isinstance(param.parameter, ShardedTensor) and unsharded.device == param.parameter.device:
                param.parameter.use_stand_in(unsharded.detach())
                stack.callback(param.parameter.use_stand_in, None)
        yield


def _fingerprint(unsharded: Tensor) -> tuple[int, int]:
    """A write through `.data` leaves the version alone, so the sum of the bits counts too."""
    return autograd.version(unsharded), int(bit_sum(unsharded))


def _stand_in(param: ShardedParam, unsharded: Tensor) -> nn.Parameter:
    name = param.name

    def refuse(_: Tensor) -> None:
        raise UsageError(f"{name} cannot be trained inside run.gathered(). Call backward outside it.")

    standin = nn.Parameter(unsharded, param.parameter.requires_grad)
    if standin.requires_grad:
        standin.register_post_accumulate_grad_hook(refuse)
    return standin
