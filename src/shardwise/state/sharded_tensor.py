"""A sharded tensor that scripts can treat as a whole one.

Elementwise operators, which are all that most optimizers use, run on the local shards. So do norms and sums.
Any other operator runs on the all-gathered tensor, so it is right too, but every rank must call it.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor

from shardwise._torch import dtensor
from shardwise._torch.autograd import NO_TORCH_FUNCTION
from shardwise._torch.operators import Operator, mutates, written_arguments, written_tensors
from shardwise._torch.subclass import WithoutValues, allow_foreach, is_composite, wrapper, wrapper_like
from shardwise._torch.tree import leaves, map_leaves
from shardwise.errors import UsageError
from shardwise.state.sharding import Sharding

_log = logging.getLogger(__name__)

View = Callable[[Tensor], Tensor]
Handler = Callable[[Operator, Any, dict[str, Any]], Any]


@dataclass(eq=False)
class Contents:
    """Shared between a tensor and its aliases, so that they all see a change of layout."""

    local: Tensor
    sharding: Sharding
    around_writes: Callable[[], AbstractContextManager[None]] | None = None
    """For a parameter, of which a running model may hold unsharded copies."""
    stand_in: Tensor | None = None
    """The whole tensor, while that takes the shards' place in a gathered model."""

    @property
    def held(self) -> list[Tensor]:
        """This rank's memory for it, the shard first. Looking at that takes no other rank."""
        return [self.local]


class ShardedTensor(Tensor):
    """A tensor of which each rank holds a shard, as its `Sharding` describes.

    That may be a layout that DTensor cannot express, such as the heads of a fused Q, K and V, 9 heads split
    as 5 and 4, or no elements at all on another stage of a pipeline.
    """

    __torch_function__ = NO_TORCH_FUNCTION

    _contents: Contents
    _views: tuple[View, ...] = ()
    """A view, such as one row, is taken anew from the whole tensor whenever it is used."""
    _is_owned_by_state = False
    """Whether `ShardedState` allocated its local shard and reads that memory."""

    @classmethod
    def of(cls, local: Tensor, sharding: Sharding) -> Self:
        return cls.holding(Contents(local, sharding), local)

    @classmethod
    def holding(cls, contents: Contents, like: Tensor) -> Self:
        sharded = wrapper(cls, contents.sharding.shape, like.dtype, like.device)
        sharded._contents = contents
        return sharded

    @property
    def sharding(self) -> Sharding | None:
        return None if self._views else self._contents.sharding

    def alike(self, local: Tensor) -> Self:
        """Another tensor with the same `Sharding`."""
        return self.of(local, self._contents.sharding)

    def shard_of(self, value: Any) -> Any:
        """This rank's shard of an operand that broadcasts to the whole tensor. Scalars pass unchanged."""
        if not isinstance(value, Tensor):
            return value
        sharding = self._contents.sharding
        if (
            isinstance(value, ShardedTensor)
            and value.sharding == sharding
            and value._contents.stand_in is None
        ):
            return value._contents.local
        if hasattr(value, "full_tensor"):
            value = cast(Any, value.detach()).full_tensor()
        return sharding.shard_of(value.expand(sharding.shape)) if value.ndim else value

    def to_local(self) -> Tensor:
        """This rank's shard."""
        return local_part(self)

    def full_tensor(self) -> Tensor:
        """A plain, whole copy. Every rank must call it."""
        return self._whole()

    def move(self, local: Tensor, sharding: Sharding) -> None:
        """Gives it, and its aliases, memory that `ShardedState` has allocated."""
        self._contents.local, self._contents.sharding = local, sharding
        self._is_owned_by_state = True

    def around_writes(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._contents.around_writes = context

    def use_stand_in(self, whole: Tensor | None) -> None:
        """Meanwhile all reads and writes go to `whole`."""
        self._contents.stand_in = whole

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
        if isinstance(value, WithoutValues):
            raise UsageError(
                "A step of a graph strategy cannot assign to a parameter's .data. Do that between steps, or "
                "use strategy='zero3'."
            )
        old = self._contents
        if self._views:
            raise UsageError("A view of a sharded tensor cannot be given other data. Use copy_().")
        if isinstance(value, ShardedTensor) and value._contents is old and not value._views:
            return
        if old.stand_in is not None:
            self.detach().copy_(value.detach())
            return
        # As in torch, aliases keep the old values: `backup = p.data` survives `p.data = average`.
        local = self.shard_of(value.detach()).clone(memory_format=torch.contiguous_format)
        if self._is_owned_by_state:
            memory, old.local = old.local, old.local.clone()
            self._contents = Contents(memory, old.sharding, old.around_writes)
            around, old.around_writes = old.around_writes, None
            with around() if around else nullcontext():
                memory.copy_(local)
        else:
            self._contents = Contents(local, old.sharding)

    def tolist(self) -> Any:
        return self._whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._whole().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(copy, ShardedTensor):  # That of a view is plain.
            vars(copy).update({key: value for key, value in vars(self).items() if key not in vars(copy)})
        return memo.setdefault(id(self), copy)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError("A sharded tensor cannot be pickled. Use run.save, or save run.full_state_dict().")

    def storage(self) -> NoReturn:
        """safetensors asks for it."""
        raise UsageError(
            "A sharded tensor has no storage to save. Use run.export, or save inside `with run.gathered():`."
        )

    def __format__(self, sharding: str) -> str:
        return repr(self) if self.ndim else format(self._whole(), sharding)

    def __repr__(self) -> str:  # type: ignore[override]
        kind, held = type(self).__name__, list(self._contents.held[0].shape)
        return f"{kind}(shape={list(self.shape)}, dtype={self.dtype}, of which this rank holds {held})"

    def _whole(self) -> Tensor:
        contents = self._contents
        return self._seen_in(_whole_of(contents) if contents.stand_in is None else contents.stand_in.clone())

    def _seen_in(self, whole: Tensor) -> Tensor:
        return functools.reduce(lambda base, view: view(base), self._views, whole)

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(_handler(op), op, args, kwargs or {})


allow_foreach(ShardedTensor)


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `ShardedTensor` or a DTensor."""
    return hasattr(tensor, "full_tensor")


def contents_of(tensor: Tensor | None) -> Contents | None:
    return tensor._contents if isinstance(tensor, ShardedTensor) else None


def held_by(tensor: Tensor) -> list[Tensor]:
    contents = contents_of(tensor)
    return contents.held if contents else [dtensor.local_part(tensor)]


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of any tensor."""
    if not isinstance(tensor, ShardedTensor):
        return dtensor.local_part(tensor)
    if tensor._views:
        raise UsageError("A view of a sharded tensor has no part of its own. Use its full_tensor().")
    return tensor._contents.local


# --- Computing with shards ---

aten = torch.ops.aten
_LOCAL = {"_to_copy", "_pin_memory", "clone", "copy_", "fill_", "zero_", "masked_fill_"} | {
    f"{values}_like" for values in ("empty", "zeros", "ones", "full")
}
_BLIND = {"is_pinned", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
"""Operators that read no values."""
_MIXING = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm", "equal")
"""Operators that are not elementwise, though their name or their tag suggests it."""
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


def dispatch(handler: Handler, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.is_view or is_composite(op):
        return handler(op, args, kwargs)
    operands = (each for each in leaves([args, kwargs]) if isinstance(each, ShardedTensor))
    if any(each._contents.stand_in is not None for each in operands):
        return on_full_tensors(op, args, kwargs)
    written = (
        each._contents for each in written_tensors(op, args, kwargs) if isinstance(each, ShardedTensor)
    )
    with ExitStack() as writes:
        for contents in dict.fromkeys(written):
            writes.enter_context(contents.around_writes() if contents.around_writes else nullcontext())
        return handler(op, args, kwargs)


def _whole_of(contents: Contents) -> Tensor:
    return contents.sharding.gather(contents.local) if contents.stand_in is None else contents.stand_in


@functools.cache
def _handler(op: Operator) -> Handler:
    if op in (aten.detach.default, aten.alias.default):
        return _alias
    if is_composite(op):
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    return _view if op.is_view else _compute_handler(op)


def _alias(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    (base,) = args
    alias = wrapper_like(type(base), base, base)
    alias._contents, alias._views = base._contents, base._views
    return alias


def _view(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """A view has the strides that it would have in the whole tensor, by which torch decides when to copy."""
    base, *rest = args

    def view(meta: Tensor, index: int | None) -> ShardedTensor:
        def take(whole: Tensor) -> Tensor:
            seen = op(whole, *rest, **kwargs)
            return seen if index is None else seen[index]  # type: ignore[no-any-return]

        sharded = wrapper_like(ShardedTensor, meta, base)
        sharded._contents, sharded._views = base._contents, (*base._views, take)
        return sharded

    blank = base._contents.held[0].new_empty(base._contents.sharding.shape, device="meta")
    metas = op(base._seen_in(blank), *rest, **kwargs)
    return view(metas, None) if isinstance(metas, Tensor) else [view(f, i) for i, f in enumerate(metas)]


def _compute_handler(op: Operator) -> Handler:
    """The handler of any operator but a view."""
    name = op.overloadpacket.__name__
    if op in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar):
        return _norms
    if op in (aten.sum.default, aten.mean.default, aten.any.default, aten.all.default):
        return _total
    if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return _unscale
    if name in _BLIND and not mutates(op):
        return lambda op, args, kwargs: op(args[0]._contents.local, *args[1:], **kwargs)
    if torch.Tag.nondeterministic_seeded in op.tags or name in _MIXING:
        return on_full_tensors
    if name.startswith("_foreach_") or name in _FUSED:
        return _on_lists
    return _on_shards if torch.Tag.pointwise in op.tags or name in _LOCAL else on_full_tensors


def _is_sharded_non_view(value: Any) -> bool:
    return isinstance(value, ShardedTensor) and not value._views


def _lead(operands: Sequence[Any], written: Sequence[Any]) -> ShardedTensor | None:
    """The operand on whose shards an elementwise operator can run, if there is one.

    A new tensor is unsharded if a plain one goes into it, since that may be this rank's own data.
    """
    sized = [each for each in operands if isinstance(each, Tensor) and each.ndim]
    deciding: Sequence[Any] = (
        written or sized or [each for each in operands if isinstance(each, ShardedTensor)]
    )
    if not deciding or not all(map(_is_sharded_non_view, deciding)):
        return None
    lead: ShardedTensor = deciding[0]
    if any(each.sharding != lead.sharding for each in written[1:]):
        return None
    shapes = {each.shape for each in sized}
    return lead if shapes <= {lead.shape} or torch.broadcast_shapes(*shapes) == lead.shape else None


def _on_shards(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    written = written_arguments(op, args, kwargs)
    if (lead := _lead([*args, *kwargs.values()], written)) is None:
        return on_full_tensors(op, args, kwargs)
    result = op(*map(lead.shard_of, args), **{key: lead.shard_of(value) for key, value in kwargs.items()})
    if written:
        return written[0]
    return lead.alike(result) if isinstance(result, Tensor) else tuple(map(lead.alike, result))


def _on_lists(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Lists of tensors that go together position by position, as an optimizer's do."""
    places = [
        at for at, each in enumerate(args) if isinstance(each, list | tuple) and len(each) == len(args[0])
    ]
    columns = list(zip(*(args[at] for at in places), strict=True))
    written = [
        each for each in written_arguments(op, args, kwargs) if isinstance(each, list | tuple) and each
    ]
    leads = []
    for index, column in enumerate(columns):
        # A fused optimizer counts its steps in plain scalars, which all ranks keep alike.
        targets = [each[index] for at, each in enumerate(written) if not at or each[index].ndim]
        leads.append(_lead(column, targets))
        if leads[-1] is None and any(isinstance(each, ShardedTensor) for each in column):
            return on_full_tensors(op, args, kwargs)
    local: list[Any] = [each._whole() if isinstance(each, ShardedTensor) else each for each in args]
    for at in places:
        local[at] = [x if lead is None else lead.shard_of(x) for x, lead in zip(args[at], leads, strict=True)]
    if op.overloadpacket.__name__ in _FUSED:
        return _fused_step(op, local, kwargs)
    results = op(*local, **kwargs)
    return results and [x if lead is None else lead.alike(x) for x, lead in zip(results, leads, strict=True)]


def _fused_step(op: Operator, local: list[Any], kwargs: dict[str, Any]) -> None:
    """A fused kernel walks memory in order, so a shard that is a strided view is stepped as a copy."""
    lists = {at: each for at, each in enumerate(local) if isinstance(each, list)}
    dense = {at: [tensor.contiguous() for tensor in each] for at, each in lists.items()}
    op(*(dense.get(at, each) for at, each in enumerate(local)), **kwargs)
    for at, tensors in lists.items():
        for tensor, stepped in zip(tensors, dense[at], strict=True):
            if stepped is not tensor:
                tensor.copy_(stepped)


def _are_split_alike(tensors: Sequence[Any]) -> bool:
    """Whether one all-reduce can cover them all."""
    return (
        all(map(_is_sharded_non_view, tensors))
        and len({id(each.sharding.reduce_group) for each in tensors}) == 1
    )


def _counted(tensor: ShardedTensor) -> Tensor:
    """This rank's shard, or an empty tensor if an earlier replica of that shard counts it."""
    local, sharding = tensor._contents.local, tensor._contents.sharding
    return local if sharding.is_first else local.new_empty(0)


def _norms(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    many = op is aten._foreach_norm.Scalar
    tensors, order = args[0] if many else args[:1], args[1] if len(args) > 1 else 2
    if len(args) > 2 or order <= 0 or not _are_split_alike(tensors) or not (many or args[0].ndim):
        return on_full_tensors(op, args, kwargs)
    dtypes = [kwargs.get("dtype") or each.dtype for each in tensors]
    own = [  # Half precision is rounded to once, at the end, as on one device.
        torch.linalg.vector_norm(
            part if part.numel() else part.new_zeros(1),
            order,
            dtype=torch.promote_types(dtype, torch.float32),
        ).double()
        for part, dtype in zip(map(_counted, tensors), dtypes, strict=True)
    ]
    totals = torch.stack(own) ** (power := 1 if order == math.inf else order)
    # Not every backend's maximum keeps a NaN.
    totals = torch.stack([totals, totals.isnan().double()])
    tensors[0].sharding.all_reduce(totals, "max" if order == math.inf else "sum")
    roots = totals[0].masked_fill(totals[1] > 0, math.nan) ** (1 / power)
    norms = [root.to(dtype.to_real(), copy=True) for root, dtype in zip(roots, dtypes, strict=True)]
    return norms if many else norms[0]


def _total(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    (tensor,), is_logical = args, op in (aten.any.default, aten.all.default)
    is_usual = tensor.dtype == torch.bool if is_logical else tensor.is_floating_point()
    if not (_is_sharded_non_view(tensor) and tensor.ndim and is_usual) or kwargs.get("dtype"):
        return on_full_tensors(op, args, kwargs)
    dtype = None if is_logical else torch.promote_types(tensor.dtype, torch.float32)
    total = _counted(tensor).sum(dtype=dtype).double()
    tensor.sharding.all_reduce(total, "sum")
    if is_logical:
        return total > 0 if op is aten.any.default else total == tensor.numel()
    return (total / tensor.numel() if op is aten.mean.default else total).to(tensor.dtype)


def _unscale(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """`GradScaler`'s unscaling, for which all gradients would otherwise be unsharded at once."""
    gradients, found_inf, factor = args
    if not _are_split_alike(gradients):
        return on_full_tensors(op, args, kwargs)
    op([each._contents.local for each in gradients], found_inf, factor)
    return gradients[0].sharding.all_reduce(found_inf, "max")


def on_full_tensors(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    _log.debug("%s cannot run on shards, so its operands are all-gathered", op)
    wholes: dict[Contents, Tensor] = {}
    seen: dict[int, Tensor] = {}

    def whole(value: Any) -> Any:
        if not isinstance(value, ShardedTensor):
            return value
        if (contents := value._contents) not in wholes:
            wholes[contents] = _whole_of(contents)
        return seen.setdefault(id(value), value._seen_in(wholes[contents]))

    result = op(*map_leaves(whole, tuple(args)), **map_leaves(whole, kwargs))
    written = written_tensors(op, args, kwargs)
    # The ranks' generators may differ. A plain operand may too, and then the result is this rank's own.
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if is_random and not written and isinstance(result, Tensor) and isinstance(args[0], ShardedTensor):
        args[0]._contents.sharding.broadcast(result := result.contiguous())
    for target in written:
        if isinstance(target, ShardedTensor):
            contents, changed = target._contents, seen[id(target)]
            is_in_place = changed.untyped_storage() is wholes[contents].untyped_storage()
            if not is_in_place or (changed.shape, changed.stride()) != (target.shape, target.stride()):
                raise UsageError(
                    f"{op} cannot change the shape or memory of a sharded tensor. "
                    "Use the operator that returns a new tensor."
                )
            if is_random:
                contents.sharding.broadcast(wholes[contents])
            if contents.stand_in is None:
                contents.local.copy_(contents.sharding.shard_of(wholes[contents]))
            result = target if result is changed else result
    return result
