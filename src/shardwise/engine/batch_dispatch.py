"""Runs an operator on global tensors: by a sharding rule, on gathered tensors, or as a view or a write.

The notes in `batch_tensor` say how sums, replicated results and views are held.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise._torch.autograd import (
    in_backward,
    storage_identity,
)
from shardwise._torch.operators import Operator, functional_variant, mutates, named_arguments, written_tensors
from shardwise._torch.subclass import (
    set_geometry,
)
from shardwise._torch.tree import leaves, map_only
from shardwise.engine.batch_group import (
    BatchGroup,
    Crossing,
    report_crossing,
)
from shardwise.engine.batch_tensor import (
    BatchTensor,
    in_order_of,
    local_of,
    narrowest_group,
    piece_of,
    replicated,
    root_of,
    shard_spec,
    sharded,
    where_of,
    whole_of,
)
from shardwise.errors import UsageError
from shardwise.layout import Partial, ShardSpec

if TYPE_CHECKING:
    from shardwise.engine.batch_rules import LocalCall, Operand

aten = torch.ops.aten
Handler = Callable[[Operator, Any, dict[str, Any]], Any]


def _plan(
    op: Operator, args: Any, kwargs: dict[str, Any]
) -> "tuple[LocalCall | None, list[Tensor], BatchGroup]":
    """The local call, the operands in its order, and their ranks."""
    from shardwise.engine.batch_rules import local_call  # The rules take a while to import.

    arguments, tensors = frozen_arguments(op, args, kwargs)
    group = narrowest_group(tensors)
    if not all(each.layout is torch.strided and not each.is_nested for each in tensors):
        return None, tensors, group
    tensors = [each.conj().conj_physical() if each.is_conj() else each for each in tensors]
    operands = tuple([_operand(each, group) for each in tensors])
    call = local_call(op, arguments, operands, group.part, group.parts, torch.get_default_dtype())
    return call, tensors, group


def frozen_arguments(op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """A key for all but the tensors, and those in their order."""
    tensors: list[Tensor] = []
    return tuple([_freeze(each, tensors) for each in named_arguments(op, args, kwargs).values()]), tensors


def geometry_of(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int, torch.dtype, torch.device]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.device


def _freeze(value: Any, tensors: list[Tensor]) -> tuple[type, Any]:
    """A key that tells 1 from 1.0 and 0.0 from -0.0. Tensors are left out of it, and added to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor, None
    if isinstance(value, list | tuple):
        return list, tuple([_freeze(each, tensors) for each in value])
    return (float, repr(value)) if type(value) is float else (type(value), value)


def _operand(tensor: Tensor, group: BatchGroup) -> "Operand":
    """Beside the rows of a micro-batch, a tensor that has all its rows can be cut as a plain one can."""
    where = (
        where_of(tensor) if isinstance(tensor, BatchTensor) and tensor._group.parts == group.parts else None
    )
    return *geometry_of(tensor), where


def by_rules(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    call, tensors, group = _plan(op, args, kwargs)
    if call and call.expansion:
        return _as_dtypes_of(call.output, call.expansion(*args, **kwargs))
    if call is None or call.run is None:
        return on_gathered(op, args, kwargs)

    pieces = (piece_of(each, where, group, op) for each, where in zip(tensors, call.operands, strict=True))
    results = zip(
        call.results, (each for each in leaves(call.output) if isinstance(each, Tensor)), strict=True
    )

    def wrap(local: Tensor) -> Tensor:
        where, like = next(results)
        if where is None:
            return replicated(local, group)
        if isinstance(where, Partial) and not _stays_partial(where, like, group):
            group.has_summed_activations |= any(each.requires_grad for each in tensors)
            return replicated(in_order_of(like, group.gather(local, where, op).to(like.dtype)), group)
        if isinstance(where, Partial):
            report_crossing(Crossing.SUM if like.is_floating_point() else Crossing.COUNT, True)
        return BatchTensor.of(local.to(like.dtype), where, group, like)

    # A rank's term may overflow in fp16 where the sum does not.
    if all(where == Partial() for where in call.results) and not in_backward():
        pieces = (each.float() if each.dtype == torch.float16 else each for each in pieces)
    return map_only(Tensor, wrap, call.run(*pieces))


def _stays_partial(where: Partial, like: Tensor, group: BatchGroup) -> bool:
    """See [Note: sums] and [Note: micro-batches]."""
    return where == Partial() and (group is not group.whole or (like.ndim > 0 and in_backward()))


def _as_dtypes_of(expected: Any, output: Any) -> Any:
    if isinstance(expected, Tensor):
        return output.to(expected.dtype)
    return tuple(
        like if like is None else each.to(like.dtype) for like, each in zip(expected, output, strict=True)
    )


def on_gathered(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs any operator on whole tensors, and copies what it wrote back."""
    tensors = [each for each in leaves([args, kwargs]) if isinstance(each, Tensor)]
    # Every rank draws for the whole batch, which gives the numbers that one device gets.
    only_draws = (
        torch.Tag.nondeterministic_seeded in op.tags
        and len(tensors) == 1
        and (mutates(op) or op.overloadpacket.__name__.endswith("_like"))
    )
    wholes = {
        id(each): blank_like(each) if only_draws and where_of(each) else whole_of(each, op)
        for each in {id(t): t for t in tensors}.values()
    }
    whole_args, whole_kwargs = map_only(Tensor, lambda each: wholes[id(each)], (args, kwargs))
    output = op(*whole_args, **whole_kwargs)
    written = {id(each): each for each in written_tensors(op, args, kwargs)}.values()
    targets = [each for each in written if isinstance(each, BatchTensor) and not each._is_replicated]
    if len({storage_identity(root_of(each)._local) for each in targets}) < len(targets):
        raise _overlap(op)
    for target in targets:
        _assign(target, wholes[id(target)], op)
    group = narrowest_group(tensors).whole
    operands = {id(wholes[id(each)]): each for each in tensors if mutates(op)}

    def wrap(result: Tensor) -> Tensor:
        if id(result) in operands:
            return operands[id(result)]
        return replicated(result, group, args[0]) if op.is_view else _split_again(result, tensors, group)

    return map_only(Tensor, wrap, output)


def blank_like(tensor: Tensor) -> Tensor:
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_like(meta, device=tensor.device)


def _split_again(result: Tensor, operands: list[Tensor], group: BatchGroup) -> Tensor:
    """Splits a result that seems to have an operand's rows, so that later work is not repeated on each rank.

    Any split has the same values, so a wrong guess costs only time. Integers stay whole, since torch reads
    some of those, such as a packed sequence's sizes, straight from memory.
    """
    if result.is_floating_point() and result.layout is torch.strided and not result.is_nested:
        for each in operands:
            spec = where_of(each)
            if (
                isinstance(spec, ShardSpec)
                and len(spec.sizes) == group.parts
                and result.shape[: spec.dim + 1] == each.shape[: spec.dim + 1]
            ):
                return sharded(result, spec, group)
    return replicated(result, group)


def write(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Computes the new values as the functional variant would, and copies them in."""
    variant = functional_variant(op) if torch.Tag.nondeterministic_seeded not in op.tags else None
    if variant is None:
        return on_gathered(op, args, kwargs)
    target, *others = (each for each in leaves([args, kwargs]) if isinstance(each, Tensor))
    is_alike = all(where_of(each) == where_of(target) and each.shape == target.shape for each in others)
    if is_alike and shard_spec(target) and target.is_floating_point() and torch.Tag.pointwise in op.tags:
        local_args, local_kwargs = map_only(BatchTensor, local_of, (args, kwargs))
        op(*local_args, **local_kwargs)
        return target
    value = variant(*args, **kwargs)
    if not torch.can_cast(value.dtype, args[0].dtype):
        raise UsageError(
            f"{op} gives {value.dtype}, which {args[0].dtype} cannot hold. Convert the tensor first."
        )
    _assign(args[0], value, op)
    return args[0]


def _assign(target: Tensor, value: Tensor, op: Operator) -> None:
    if value.shape != target.shape:
        raise UsageError(
            f"{op} would change the shape of a tensor from {list(target.shape)} to {list(value.shape)}. Use "
            "the operator that returns a new tensor."
        )
    if not isinstance(target, BatchTensor) or target._is_replicated:
        whole_of(target, None).copy_(whole_of(value, op))
    elif target._source:
        source, view = target._source
        if may_overlap(source):
            raise _overlap(op)
        view(whole := whole_of(source, op)).copy_(whole_of(value, op))
        _assign(source, whole, op)
    else:
        target._local.copy_(piece_of(value, where_of(target), target._group, op))


def _overlap(op: Operator) -> UsageError:
    """Each is gathered into a copy of its own, so writing one back would undo the write to the other."""
    return UsageError(
        f"{op} writes through views of a global batch that may share elements. Call .clone() on them first."
    )


def may_overlap(tensor: Tensor) -> bool:
    """Whether two of its elements may be the same memory, as after `unfold` or `expand`."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def take_view(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    call, _, group = _plan(op, args, kwargs)
    if call is None or (op is aten.as_strided.default and not _is_dense(root_of(base))):
        op(blank_like(base), *rest, **kwargs)  # Most likely it is wrong, and torch says why.
        raise UsageError(f"{op} cannot take this view of a global batch. Call .clone() first.")
    views = map_only(Tensor, lambda like: BatchTensor._without_memory(like, base, group), call.output)
    if call.run and not base._source:
        for view, local, where in zip(
            leaves(views), leaves(call.run(base._local)), call.results, strict=True
        ):
            view._local, view._where = local, where
        return views

    source, earlier = base._source or (twin_of(base), lambda whole: whole)
    for at, view in enumerate(leaves(views)):
        view._source = source, lambda whole, at=at: leaves(op(earlier(whole), *rest, **kwargs))[at]
    return views


def twin_of(tensor: BatchTensor) -> BatchTensor:
    """Another tensor on the same memory, which keeps its shape if `tensor` is given a new one in place."""
    twin = BatchTensor._without_memory(tensor, tensor, tensor._group)
    twin._local, twin._where = tensor._local, tensor._where
    return twin


def _is_dense(tensor: Tensor) -> bool:
    """Whether its gathered copy lies in memory exactly as it claims to."""
    order = sorted(range(tensor.ndim), key=lambda dim: tensor.stride(dim))
    dims = [dim for dim in order if tensor.shape[dim] != 1]
    steps = (math.prod(tensor.shape[dim] for dim in dims[:at]) for at in range(len(dims)))
    return not tensor.storage_offset() and [tensor.stride(dim) for dim in dims] == list(steps)


def view_in_place(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    target, variant = args[0], functional_variant(op)
    if not (variant and variant.is_view and isinstance(target, BatchTensor)):
        raise UsageError(f"{op} cannot replace the memory of a tensor of a global batch. Use a new tensor.")
    view = variant(*args, **kwargs)
    set_geometry(target, view)
    vars(target).update(vars(view), _source=view._source)
    return target
