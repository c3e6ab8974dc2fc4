"""Makes a model whole on every rank for a while."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise.engine.base import Engine, check_idle
from shardwise.errors import UsageError
from shardwise.state.drift import checksum
from shardwise.state.param import ShardedParam, forward_to_replacement


@contextlib.contextmanager
def made_whole(driver: Engine, label: str, device: torch.device | None = None) -> Iterator[None]:
    """Puts private, ordinary parameters in the model, for reading. By default they lie where they rest."""
    if driver.suspended:
        yield
        return
    check_idle(driver.active, label)
    driver.check_model()
    driver.meet(label)
    standins = {s: _stand_in(s, whole.to(device)) for s, whole in driver.store.private_copies().items()}
    driver.part()
    for share, standin in standins.items():
        share.install(standin)
    driver.suspended = True
    try:
        yield
    finally:
        driver.suspended = False
        for share, standin in standins.items():
            share.parameter.requires_grad_(standin.requires_grad)
            share.install(share.parameter)
            forward_to_replacement(standin, share)


@contextlib.contextmanager
def gathered(driver: Engine) -> Iterator[None]:
    """As `made_whole`, but writes are kept. One that only some ranks made is meant for all."""
    if driver.suspended:
        yield
        return
    store = driver.store
    with made_whole(driver, "gathered()", store.device):
        wholes = [getattr(*share.homes[0]) for share in store.shares]
        before = [_fingerprint(whole) for whole in wholes]
        yield
        for share, whole in zip(store.shares, wholes, strict=True):
            kept = all(getattr(home, name, None) is whole for home, name in share.homes)
            if not kept or (whole.shape, whole.dtype) != (share.shape, share.dtype):
                raise UsageError(
                    f"{share.name} was replaced, resized or converted inside run.gathered(), which keeps "
                    "only writes in place. Change the model before sw.distribute."
                )
        written = [place for place, whole in enumerate(wholes) if _fingerprint(whole) != before[place]]
        everyones = driver.meet("the end of gathered()", written)
        for place in sorted({place for places in everyones for place in places}):
            share, values = store.shares[place], wholes[place].data.to(store.device)
            store.axes.everyone.broadcast(
                values, min(r for r, places in enumerate(everyones) if place in places)
            )
            share.local.copy_(share.part_of(values))


def _fingerprint(whole: Tensor) -> tuple[int, int]:
    """A write through `.data` leaves the version alone, so the sum of the bits counts too."""
    return autograd.version(whole), int(checksum(whole))


def _stand_in(share: ShardedParam, whole: Tensor) -> nn.Parameter:
    name = share.name

    def refuse(_: Tensor) -> None:
        raise UsageError(f"{name} cannot be trained inside run.gathered(). Call backward outside it.")

    standin = nn.Parameter(whole, share.parameter.requires_grad)
    if standin.requires_grad:
        standin.register_post_accumulate_grad_hook(refuse)
    return standin
