"""A sharded tensor that scripts can treat as a whole one.

It may lie in ways that DTensor cannot say: heads of a fused Q, K and V, 9 heads as 5 and 4, or nothing at all
on another stage of a pipeline.
"""

import functools
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardwise._torch import dtensor
from shardwise._torch.autograd import NO_TORCH_FUNCTION
from shardwise._torch.operators import Operator
from shardwise._torch.subclass import allow_foreach, is_composite, wrapper_like
from shardwise.errors import UsageError
from shardwise.store import parted
from shardwise.store.holding import Parts
from shardwise.store.parted import Contents, Handler, Parted, aten


class Placed(Parted):
    _is_in_store = False
    """Whether the Store chose the memory of its part, and reads it there."""

    __torch_function__ = NO_TORCH_FUNCTION

    def to_local(self) -> Tensor:
        """This rank's part."""
        return local_part(self)

    def full_tensor(self) -> Tensor:
        """A plain, whole copy. Every rank must call it."""
        return self._whole()

    def move(self, local: Tensor, holding: Parts) -> None:
        self._contents.local, self._contents.holding = local, holding
        self._is_in_store = True

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise UsageError(
                "A sharded tensor was given other storage, by `.data =`, `.to()` or the like, and cannot be "
                "converted or resized. Do that before sw.distribute."
            )
        old = self._contents
        if self._views:
            raise UsageError("A view of a sharded tensor cannot be given other data. Use copy_().")
        if isinstance(value, Placed) and value._contents is old and not value._views:
            return
        # As in torch, aliases keep the old values: `backup = p.data` survives `p.data = average`.
        local = self.part_of(value.detach()).clone(memory_format=torch.contiguous_format)
        if self._is_in_store:
            memory, old.local = old.local, old.local.clone()
            local = memory.copy_(local)
        self._contents = Contents(local, old.holding)

    def tolist(self) -> Any:
        return self._whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._whole().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(copy, Placed):  # That of a view is plain.
            vars(copy).update({key: value for key, value in vars(self).items() if key not in vars(copy)})
        return memo.setdefault(id(self), copy)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError("A sharded tensor cannot be pickled. Use run.save, or save run.full_state_dict().")

    def storage(self) -> NoReturn:
        """safetensors asks for it."""
        raise UsageError(
            "A sharded tensor has no storage to save. Use run.export, or save inside `with run.gathered():`."
        )

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self._whole(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        kind, held = type(self).__name__, list(self._contents.local.shape)
        return f"{kind}(shape={list(self.shape)}, dtype={self.dtype}, of which this rank holds {held})"

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _handler(op)(op, args, kwargs or {})


allow_foreach(Placed)


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `Placed` or a DTensor."""
    return hasattr(tensor, "full_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of any tensor."""
    if not isinstance(tensor, Placed):
        return dtensor.local_part(tensor)
    if tensor._views:
        raise UsageError("A view of a sharded tensor has no part of its own. Use its full_tensor().")
    return tensor._contents.local


@functools.cache
def _handler(op: Operator) -> Handler:
    if op in (aten.detach.default, aten.alias.default):
        return _alias
    if is_composite(op):
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    return _view if op.is_view else parted.handler(op)


def _alias(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    (base,) = args
    alias = wrapper_like(type(base), base, base)
    alias._contents, alias._views = base._contents, base._views
    return alias


def _view(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """It has the strides that it would have in the whole tensor, by which torch decides when to copy."""
    base, *rest = args

    def view(form: Tensor, index: int | None) -> Placed:
        def take(whole: Tensor) -> Tensor:
            seen = op(whole, *rest, **kwargs)
            return seen if index is None else seen[index]  # type: ignore[no-any-return]

        placed = wrapper_like(Placed, form, base)
        placed._contents, placed._views = base._contents, (*base._views, take)
        return placed

    blank = base._contents.local.new_empty(base._contents.holding.shape, device="meta")
    forms = op(base._seen_in(blank), *rest, **kwargs)
    return view(forms, None) if isinstance(forms, Tensor) else [view(f, i) for i, f in enumerate(forms)]
