"""A tensor of a global batch. It has one device's shape and values, and each rank holds its own rows.

Each operator runs on the local rows where a sharding rule allows that, and on gathered tensors where none
does. So every rank must run the same operators. A plain tensor is taken to be the same on every rank.

[Note: sums] A sum over the rows is reduced at once, so that reading it needs no other rank. Only in backward
does it stay partial, since most such sums are the gradients of parameters, which the engine reduces in its
own way.

[Note: replicated results] Whatever is computed from a global tensor is global too, even if every rank holds
all of it, or else `run.gather` could not tell it from a rank's own rows. Only a scalar is plain, unless it is
a count, which old code would sum over the ranks again. A replicated result has real memory, for code that
reads that directly.

[Note: gathered views] A view that no rank can take alone, such as `x[0]`, holds no values. It is taken anew
from its gathered source whenever it is used, and a write to it goes back into that source.

[Note: gradients of local code] The gradient of a global tensor is one device's. Code that runs on `local`
rows has torch DDP's meaning, in which the ranks' gradients are averaged. So a gradient is multiplied by the
number of parts as it goes from the first kind of code into the second, and divided as it comes back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import NO_TORCH_FUNCTION, in_backward
from shardwise._torch.compiling import never_entered, outside_the_graph
from shardwise._torch.operators import Operator
from shardwise._torch.subclass import (
    before_taken_as_data,
    forbid_data_pointer,
    own_buffers,
    with_memory_of,
    wrapper_like,
)
from shardwise._torch.tree import leaves_by_path
from shardwise._utils.wording import user_line
from shardwise.engine.batch_group import (
    BatchGroup,
    across_micro_batches,
    note_entering_local_code,
    watched,
)
from shardwise.errors import UsageError
from shardwise.layout import Partial, Replicate, ShardSpec

if TYPE_CHECKING:
    from shardwise.engine.batch_aliases import Alias
    from shardwise.engine.batch_rules import Where


def _needing_memory(name: str) -> Any:
    """A method that would otherwise read a null pointer."""

    def method(self: "BatchTensor", *args: Any, **kwargs: Any) -> Any:
        if not self._is_replicated:
            raise NoMemory(f"{name}()")
        return getattr(self._local, name)(*args, **kwargs)

    return method


class NoMemory(UsageError):
    """Code has tried to read the memory of a global tensor, as a custom kernel does."""

    def __init__(self, user: str) -> None:
        remedy = "Use run.local(tensor) for this rank's rows, or run.gather(tensor) for all."
        if in_backward():
            remedy = "Call .data_ptr() in the function's forward too, so that it is known for a kernel."
        super().__init__(f"A tensor of a global batch has no memory of its own for {user}. {remedy}")

    def __reduce__(self) -> tuple[Any, ...]:
        return UsageError, self.args


class BatchTensor(Tensor):
    """Made by `run.batches`, `run.split` and `run.join`, and by operators on what those return."""

    __torch_function__ = NO_TORCH_FUNCTION

    _group: BatchGroup
    _local: Tensor
    _where: ShardSpec | Partial | Replicate
    _source: "tuple[BatchTensor, Callable[[Tensor], Tensor]] | None" = None
    """If set, it takes the place of the two above. See [Note: gathered views]."""
    _aliases: "list[Alias]"
    """Its views have the same list. See [Note: aliases]."""

    @classmethod
    def of(cls, local: Tensor, where: ShardSpec | Partial, group: BatchGroup, like: Tensor) -> Self:
        """A new tensor with the shape and strides of `like`. Views rely on `local` to follow those."""
        tensor = cls._without_memory(like, local, group)
        tensor._local, tensor._where = in_order_of(like, local), where
        return tensor

    @classmethod
    def _without_memory(cls, like: Tensor, base: Tensor, group: BatchGroup) -> Self:
        tensor = wrapper_like(cls, like, base)
        forbid_data_pointer(tensor)
        tensor._group, tensor._aliases = group, base._aliases if isinstance(base, BatchTensor) else []
        return tensor

    @property
    def _is_replicated(self) -> bool:
        return self._source is None and isinstance(self._where, Replicate)

    def full_tensor(self, reason: object = None) -> Tensor:
        """A plain, whole copy, through which gradients flow. Every rank must call it."""
        return _Gather.apply(self, reason)  # type: ignore[no-any-return, no-untyped-call]

    def term_of_mean(self) -> Tensor:
        """For a gradient: a plain tensor whose mean over the parts of the batch it is."""
        if where_of(self) == Partial():
            return self._local * self._group.parts
        return _whole_copy(self, "a parameter's gradient")

    def __coerce_same_metadata_as_tangent__(self, _: Any, kind: type | None = None) -> Tensor | None:
        """The gradient of a compiled graph's plain result, as when a block makes a prompt for all rows."""
        return _whole_copy(self, "a compiled block's gradient") if kind is Tensor else None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise UsageError("A tensor of a global batch cannot be resized or converted in place. Use .to().")
        if self._source:
            raise UsageError("This view of a global batch cannot be given other data. Use copy_().")
        if isinstance(self._where, Replicate):
            self._local = whole_of(value.detach(), None)
            Tensor.data.__set__(self, self._local)  # type: ignore[attr-defined]
        else:
            self._local = torch.empty_like(self._local).copy_(
                piece_of(value.detach(), self._where, self._group)
            )
            self._aliases = []

    def tolist(self) -> Any:
        return whole_of(self, None).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    data_ptr = _needing_memory("data_ptr")
    apply_ = _needing_memory("apply_")
    share_memory_ = _needing_memory("share_memory_")
    __dlpack__ = _needing_memory("__dlpack__")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_replicated:
            raise UsageError("A tensor of a global batch cannot be pickled. Save run.gather(tensor).")
        return self._local.__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(whole_of(self, None), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        if self._is_replicated:
            return repr(self._local)
        held = "" if self._source else f", of which this rank holds {list(self._local.shape)}"
        return f"BatchTensor(shape={list(self.shape)}, dtype={self.dtype}{held})"

    @classmethod
    @never_entered
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return outside_the_graph(_dispatcher(), op, args, kwargs or {})


def _check_has_memory(value: Tensor) -> None:
    """A plain tensor would take its null pointer, and crash later."""
    if not is_whole(value):
        raise NoMemory("another tensor's .data")


_DATA_CHECK = before_taken_as_data(_check_has_memory)


@functools.cache
def _dispatcher() -> Callable[..., Any]:
    from shardwise.engine.batch_operators import dispatch  # It is written in terms of this module.

    return dispatch


def global_tensors(value: Any) -> list[BatchTensor]:
    """Those in a batch or a result, wherever they are nested."""
    return [each for each in leaves_by_path(value, "").values() if isinstance(each, BatchTensor)]


def gather_buffers(modules: Sequence[nn.Module]) -> None:
    """Makes plain each buffer that has been replaced by a global tensor, so that it can be sent and saved."""
    for table in filter(None, map(own_buffers, modules)):
        table.update(
            {name: each.full_tensor() for name, each in table.items() if isinstance(each, BatchTensor)}
        )


# --- Between global tensors and plain ones ---


def where_of(tensor: Tensor) -> "Where":
    """None for a tensor that every rank has whole, and for a view that is gathered before it is used."""
    if not isinstance(tensor, BatchTensor) or tensor._source or isinstance(tensor._where, Replicate):
        return None
    return tensor._where


def root_of(tensor: BatchTensor) -> BatchTensor:
    """The tensor that holds its values. See [Note: gathered views]."""
    return tensor._source[0] if tensor._source else tensor


def whole_of(tensor: Tensor, reason: object) -> Tensor:
    """All the values in a plain tensor: a copy, if they had to be gathered. `reason` is for the log."""
    if not isinstance(tensor, BatchTensor):
        return tensor
    refresh(tensor)
    if tensor._source:
        source, view = tensor._source
        return view(whole_of(source, reason))
    if isinstance(tensor._where, Replicate):
        return tensor._local
    return in_order_of(tensor, tensor._group.gather(tensor._local, tensor._where, reason))


def _whole_copy(tensor: BatchTensor, reason: object) -> Tensor:
    return tensor._local.clone() if tensor._is_replicated else whole_of(tensor, reason).detach()


def replicated(whole: Tensor, group: BatchGroup, base: Tensor | None = None) -> Tensor:
    """See [Note: replicated results]. A view has a `base`."""
    is_plain = not whole.ndim and base is None and whole.dtype != torch.int64
    if is_plain or whole.layout is not torch.strided or whole.is_nested:
        return whole
    tensor = with_memory_of(BatchTensor, whole, whole if base is None else base)
    tensor._group, tensor._local, tensor._where, tensor._aliases = group.whole, whole, Replicate(), []
    return tensor


def piece_of(tensor: Tensor, where: "Where", group: BatchGroup, reason: object = None) -> Tensor:
    """What this rank would hold of `tensor`, if that lay `where`."""
    if (
        isinstance(tensor, BatchTensor)
        and where
        and (where_of(tensor), tensor._group.parts) == (where, group.parts)
    ):
        return local_of(tensor)
    if not isinstance(where, ShardSpec):
        return group.take(whole_of(tensor, reason), where)
    if isinstance(tensor, BatchTensor) and where_of(tensor) == group.over_ranks(where):
        return group.take_own(local_of(tensor), where)
    whole = whole_of(tensor, reason)
    if watched.listener:
        watched.listener.cut(whole, where)
    return group.take(whole, where)


def narrowest_group(tensors: Sequence[Tensor]) -> BatchGroup:
    """That of a micro-batch, if any of them has only those rows."""
    groups = [each._group for each in tensors if isinstance(each, BatchTensor)]
    for group in groups:
        if group is not group.whole:
            if any(each is not each.whole and each is not each.whole.current for each in groups):
                raise across_micro_batches(
                    f"A result that was kept from another micro-batch, at {user_line()},"
                )
            return group
    return groups[0]


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions as they lie in memory, the outermost first."""
    strides = tensor.stride()
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def in_order_of(like: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, dense and with its dimensions in memory as those of `like` are. Copies only if it must.

    A single row gets the stride that several would have, since torch chooses kernels and formats by it.
    """
    order: Sequence[int]
    if like.is_contiguous():
        order, dense = range(like.ndim), tensor.contiguous()
    else:
        order = memory_order(like)
        dense = tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(like.ndim)])
    if 1 not in dense.shape or dense.stride() == (strides := _dense_strides(dense.shape, tuple(order))):
        return dense
    return dense.as_strided(dense.shape, strides)


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: torch.Size, order: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty_permuted(shape, order, device="meta").stride()


def sharded(whole: Tensor, spec: ShardSpec, group: BatchGroup) -> BatchTensor:
    like = torch.empty_like(whole, device="meta")
    return BatchTensor.of(group.take(whole, spec).clone(), spec, group, like)


def from_whole(whole: Tensor, spec: ShardSpec, group: BatchGroup) -> Tensor:
    """A global tensor with a copy of this rank's rows of `whole`."""
    return _FromWhole.apply(whole, spec, group)  # type: ignore[no-any-return, no-untyped-call]


def from_local(local: Tensor, spec: ShardSpec, group: BatchGroup, order: Sequence[int] = ()) -> Tensor:
    """The global tensor of which `local` has this rank's rows. See [Note: gradients of local code].

    `order` has its dimensions as they lie in memory, the outermost first. It may share memory with `local`.
    """
    if not torch.is_grad_enabled():
        return _joined(local, spec, group, order)
    return _Join.apply(local, spec, group, order)  # type: ignore[no-any-return, no-untyped-call]


def _joined(local: Tensor, spec: ShardSpec, group: BatchGroup, order: Sequence[int]) -> Tensor:
    like = _whole_meta(local.shape, spec, tuple(order or range(local.ndim)), local.dtype)
    return BatchTensor.of(local.detach().resolve_conj(), spec, group, like)


@functools.lru_cache(maxsize=1024)
def _whole_meta(local: torch.Size, spec: ShardSpec, order: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    shape = (*local[: spec.dim], spec.length, *local[spec.dim + 1 :])
    return torch.empty_permuted(shape, order, dtype=dtype, device="meta")


def to_local(tensor: Tensor, spec: ShardSpec | None, group: BatchGroup) -> Tensor:
    """This rank's rows of a global or plain tensor, or without a `spec`, all of it. It may share memory."""
    if not torch.is_grad_enabled():
        return _own_piece(tensor, spec, group)
    return _Local.apply(tensor, spec, group)  # type: ignore[no-any-return, no-untyped-call]


def _own_piece(tensor: Tensor, spec: ShardSpec | None, group: BatchGroup) -> Tensor:
    return piece_of(tensor, spec, group, "Code on local rows").detach()


def from_alike(local: Tensor) -> Tensor:
    """For a result of local code that has no rows, and is the same on every rank."""
    return _Alike.apply(local) if local.requires_grad else local  # type: ignore[no-untyped-call]


def from_replica(whole: Tensor, group: BatchGroup) -> Tensor:
    """For a result that every rank has computed whole. Its gradient is plain and whole too."""
    return _Replica.apply(whole, group)  # type: ignore[no-any-return, no-untyped-call]


def mean_of_terms(gradient: Tensor, group: BatchGroup) -> Tensor:
    """The gradient of which local code has given each rank one term."""
    return from_local(gradient[None], ShardSpec((1,) * group.parts), group).mean(0)


def term_of_sum(tensor: Tensor, group: BatchGroup) -> Tensor:
    """A plain tensor whose sum over the micro-batches is `tensor`. Every rank gets the same."""
    if isinstance(tensor, BatchTensor) and where_of(tensor) == Partial():
        return group.reduce(tensor._local, Partial())
    return whole_of(tensor, None).detach() / (group.parts // group.whole.parts)


def group_of(tensor: Tensor) -> BatchGroup:
    assert isinstance(tensor, BatchTensor)
    return tensor._group


def local_of(tensor: Tensor) -> Tensor:
    """What this rank holds of a split or partial tensor, outside autograd."""
    assert isinstance(tensor, BatchTensor)
    refresh(tensor)
    return tensor._local


def refresh(tensor: BatchTensor) -> None:
    """Before its values are used. See [Note: aliases]."""
    for alias in tensor._aliases:
        alias.refresh()


def shard_spec(tensor: Tensor) -> ShardSpec | None:
    """How it lies, if each rank holds consecutive entries of one dimension."""
    where = where_of(tensor)
    return where if isinstance(where, ShardSpec) and where.groups == 1 else None


def row_spec(tensor: Tensor) -> ShardSpec | None:
    """The same, if that is dimension 0."""
    spec = shard_spec(tensor)
    return spec if spec and spec.dim == 0 else None


def is_whole(tensor: Tensor) -> bool:
    """Whether it can be read without the other ranks."""
    return not isinstance(tensor, BatchTensor) or tensor._is_replicated


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: BatchTensor, reason: object) -> Tensor:
        return _whole_copy(tensor, reason)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None


class _Replica(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: BatchGroup) -> Tensor:
        return replicated(whole.detach(), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.full_tensor() if isinstance(gradient, BatchTensor) else gradient, None


class _Alike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if not isinstance(gradient, BatchTensor):
            return gradient
        return gradient.full_tensor() if gradient.requires_grad else gradient.term_of_mean()


class _FromWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, spec: ShardSpec, group: BatchGroup) -> Tensor:
        return sharded(whole_of(whole, None), spec, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: ShardSpec, group: BatchGroup, order: Sequence[int]) -> Tensor:
        ctx.spec, ctx.group = spec, group
        ctx.set_materialize_grads(False)
        return _joined(local, spec, group, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        note_entering_local_code(ctx.group)
        own = None if gradient is None else to_local(gradient, ctx.spec, ctx.group) * ctx.group.parts
        return own, None, None, None


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, spec: ShardSpec | None, group: BatchGroup) -> Tensor:
        ctx.spec, ctx.group = spec, group
        ctx.set_materialize_grads(False)
        return _own_piece(tensor, spec, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        if ctx.spec:
            return from_local(gradient / ctx.group.parts, ctx.spec, ctx.group), None, None
        return mean_of_terms(gradient, ctx.group), None, None
