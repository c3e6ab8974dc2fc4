"""Notices changes to a distributed model that would be lost, or would make the ranks drift apart."""

from typing import NamedTuple

from shardwise._torch import autograd
from shardwise.errors import UsageError
from shardwise.store import wrappers
from shardwise.store.placed import local_part
from shardwise.store.share import Share
from shardwise.store.store import Store


class Guard:
    def __init__(self, store: Store) -> None:
        self.closed = False
        self._store = store
        self._marks = {share: _Mark.of(share) for share in store.shares}
        self.known = {id(share.parameter) for share in store.shares}

    def check(self) -> None:
        if self.closed:
            raise UsageError(
                "This run is closed, and its model stays sharded. Take run.full_state_dict() before closing."
            )
        wrappers.check_unwrapped([self._store.model])
        for name, parameter in self._store.model.named_parameters():
            if id(parameter) not in self.known:
                wrappers.check_unwrapped(self._store.model.modules())
                raise UsageError(
                    f"{name} was added or replaced after sw.distribute. Change the model first, or if "
                    "torch.func.functional_call replaced it, call that inside the loss_fn of run.backward."
                )
        for share, before in self._marks.items():
            if (now := _Mark.of(share)) == before:
                continue
            # `Module.to` swaps a DTensor for a new one even when it has nothing to convert.
            if now.tensor == before.tensor or now.contents != before.contents:
                raise UsageError(
                    f"{share.name} was given other storage after sw.distribute, by `.data =`, `.to()` or the "
                    "like. Write to it in place, or convert the model first."
                )
            self._marks[share] = now
            autograd.carry_hooks(share.parameter, share.parameter)


class _Mark(NamedTuple):
    """What tells whether a parameter is still the tensor that the Store knows."""

    tensor: int
    wrapper_storage: int
    contents: tuple[object, ...]

    @classmethod
    def of(cls, share: Share) -> "_Mark":
        parameter = share.parameter
        form = parameter.dtype, parameter.shape, parameter.device
        if share.resting is None or share.holding:  # A Placed refuses other storage itself.
            return cls(autograd.identity(parameter), 0, form)
        return cls(
            autograd.identity(parameter),
            autograd.storage_identity(parameter),
            (*form, local_part(parameter).data_ptr()),
        )
