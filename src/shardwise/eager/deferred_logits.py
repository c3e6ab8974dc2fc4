"""Logits that are computed only if something reads them, so that a fused loss never holds them.

[Note: deferred logits] They are tensors without memory, with autograd's usual graph. Each knows the operators
that lead to it from copies of the head's operands, so it can be read at any time, even after an optimizer's
step. Reading one computes all of that head's that are still alive, since they may be views of each other.

A module that returns them, or fuses their loss, stays on global tensors, since a local block's boundary would
read them. Any other may be a local block, and inside one nothing is deferred.

[Note: reading alone] One rank alone may read its rows of global logits, as to print them, and must then make
the collectives that the others make. So global logits keep their recipes when they are read. Those lead to
the same loss on local rows, which each rank computes from what it has.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise._torch import autograd
from shardwise._torch.compiling import never_entered, outside_the_graph
from shardwise._torch.operators import Operator, mutates, name_set
from shardwise._torch.quantised import is_quantised
from shardwise._torch.subclass import (
    forbid_data_pointer,
    is_composite,
    is_making_parameter,
    new_wrapper,
    share_storage,
    wrapper_like,
)
from shardwise._torch.tree import leaves, map_only
from shardwise._utils.wording import user_line
from shardwise.eager.call_tracers import Guard
from shardwise.eager.unsharded_param import UnshardedParam, is_attachment
from shardwise.engine.batch_group import (
    Crossing,
    note_entering_local_code,
    report_crossing,
    unnoted,
    watched,
    without_listener,
)
from shardwise.engine.batch_tensor import BatchTensor, from_local, group_of, local_of, to_local, where_of
from shardwise.fused_loss.heads import (
    Function,
    Head,
    HeadFinder,
    HeadSizes,
    Product,
    Recipe,
    RowLoss,
    call_with_logits,
    can_fuse_here,
    heads_in,
    recipe_of,
)
from shardwise.fused_loss.kernel import HeadLoss, differentiable, in_chunks
from shardwise.layout import ShardSpec

_log = logging.getLogger(__name__)

aten = torch.ops.aten
_COPYING = (aten._to_copy.default, aten._unsafe_view.default, aten._log_softmax.default)
_LARGE_HEAD = 1
"""A call site for a `Guard`. A block that was verified with few rows is verified again when it has enough."""

# --- Counting FLOPs ---


class HeadCounter:
    """For a dispatch mode that counts the script's FLOPs. It hears of a head once, as the script has written
    it, and is paused while the head is computed, which may be never or several times."""

    pauses = 0

    def count_products(self, rows: int, weight: Tensor, products: int) -> None:
        raise NotImplementedError


def _counters() -> list[HeadCounter]:
    return [each for each in autograd.dispatch_modes() if isinstance(each, HeadCounter)]


@contextlib.contextmanager
def _uncounted() -> Iterator[None]:
    for each in (counters := _counters()):
        each.pauses += 1
    try:
        yield
    finally:
        for each in counters:
            each.pauses -= 1


# --- Finding the heads ---


class Deferring(HeadFinder):
    def __init__(self, sizes: HeadSizes, is_parameter: Callable[[Tensor], bool]) -> None:
        super().__init__(sizes)
        self._is_parameter = is_parameter

    def begin(self, product: Product, compute: Callable[[], Tensor]) -> Tensor | None:
        if not self._defers(product):
            return None
        if isinstance(guard := watched.listener, Guard):
            guard.pass_site(_LARGE_HEAD)
            return None
        with without_listener(), unnoted():
            hidden, weight, _ = product = product.copy()
        for counter in _counters():
            rows = (local_of(hidden) if isinstance(hidden, BatchTensor) else hidden).shape[:-1].numel()
            counter.count_products(rows, weight, 1 + hidden.requires_grad + weight.requires_grad)
        head = _DeferredHead(product, self._is_parameter)
        logits = _Linear.apply(*product, head)  # type: ignore[no-untyped-call]
        vars(logits)["_input"] = hidden
        return head.follow(logits, Recipe(head, product, hidden.ndim - 1))

    def takes(self, module: nn.Module, hidden: Tensor) -> bool:
        """Whether a stock layer's call is a head's."""
        if not (isinstance(module, nn.Linear) and module.out_features in self.sizes.classes):
            return False
        with autograd.no_function_modes():
            weight = dict.get(autograd.own_parameters(module), "weight")  # Looking it up would unshard it.
            if weight is None or is_quantised(weight) or not can_fuse_here():
                return False
            return self.sizes.suit(_own_rows(hidden), weight, Product(hidden, weight, None).dtype_of(weight))

    def _defers(self, product: Product) -> bool:
        hidden, weight, bias = product
        if not self.sizes.suit(_own_rows(hidden), weight, product.dtype_of(weight)):
            return False
        is_global = isinstance(hidden, BatchTensor)
        return all(_is_operand(each, is_global, self._is_parameter) for each in (weight, bias))


def input_of(tensor: Tensor) -> Tensor:
    """For a head's logits, which no operator has made, its input. That has the same rows. Else the tensor."""
    return vars(tensor).get("_input", tensor)  # type: ignore[no-any-return]


def _own_rows(hidden: Tensor) -> int:
    """The most that a rank has, or zero unless each has whole rows of its own."""
    if not isinstance(hidden, BatchTensor):
        return hidden.shape[:-1].numel() if type(hidden) is Tensor and not hidden.is_meta else 0
    spec, group = where_of(hidden), group_of(hidden)
    if not (isinstance(spec, ShardSpec) and spec.dim < hidden.ndim - 1 and group is group.whole.current):
        return 0
    return hidden.shape[:-1].numel() * max(spec.sizes) // (sum(spec.sizes) or 1)


def _is_operand(tensor: Tensor | None, is_global: bool, is_parameter: Callable[[Tensor], bool]) -> bool:
    """On local rows a gradient is one rank's term, which the engine reduces only for a parameter."""
    if tensor is None:
        return True
    if not (type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, UnshardedParam)):
        return False
    is_constant = not (is_global and tensor.requires_grad)
    base = autograd.view_base(tensor)
    return is_constant or is_parameter(tensor) or is_parameter(base) or _is_cast_parameter(base, is_parameter)


def _is_cast_parameter(tensor: Tensor, is_parameter: Callable[[Tensor], bool]) -> bool:
    """As in `self.weight.to(x.dtype)`."""
    if (cast := tensor.grad_fn) is None or not cast.name().startswith("ToCopyBackward"):
        return False
    source: Any = cast.next_functions[0][0]
    return is_parameter(source.variable) if hasattr(source, "variable") else is_attachment(source)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: "_DeferredHead"
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        operands = [each if each is None else each.detach() for each in (hidden, weight, bias)]
        like = torch.empty(*hidden.shape[:-1], len(weight), dtype=hidden.dtype, device="meta")
        return head.defer(_Value(functional.linear, None, operands, {}, like), hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        (hidden, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        with _uncounted():
            return (
                grad @ weight if wanted[0] else None,
                _as_term(rows.T @ hidden.flatten(0, -2)) if wanted[1] else None,
                _as_term(rows.sum(0)) if wanted[2] else None,
                None,
            )


def _as_term(gradient: Tensor) -> Tensor:
    """A parameter's gradient as a local block or a fused loss gives it, which adds to others with no
    collective."""
    if not isinstance(gradient, BatchTensor) or torch.is_grad_enabled():
        return gradient
    note_entering_local_code(group_of(gradient))
    return gradient.term_of_mean()


def _kernel(call: HeadLoss) -> list[Tensor]:
    with _uncounted():
        return in_chunks(call)


# --- Their values ---


class _Value(NamedTuple):
    """How a deferred tensor is computed."""

    function: Function
    source: "_Value | None"
    """Its first argument, unless this is the head's product."""
    args: list[Any]
    kwargs: dict[str, Any]
    like: Tensor
    """On `meta`."""

    def compute(self, known: dict[int, Tensor]) -> Tensor:
        if id(self) not in known:
            first = () if self.source is None else (self.source.compute(known),)
            known[id(self)] = self.function(*first, *self.args, **self.kwargs)
        return known[id(self)]


class _DeferredHead(Head):
    def __init__(self, product: Product, is_parameter: Callable[[Tensor], bool]) -> None:
        hidden, weight, _ = product
        super().__init__(_own_rows(hidden), weight)
        self._classes, self._numel = len(weight), hidden.shape[:-1].numel() * len(weight)
        self._group = group_of(hidden) if isinstance(hidden, BatchTensor) else None
        self._is_parameter, self._is_inference = is_parameter, torch.is_inference_mode_enabled()
        self._deferred: list[weakref.ref[DeferredLogits]] = []
        self._is_deriving = False

    def defer(self, value: _Value, base: Tensor) -> Tensor:
        tensor: DeferredLogits = wrapper_like(
            _GlobalLogits if self._group else _PlainLogits, value.like, base
        )
        forbid_data_pointer(tensor)
        vars(tensor).update(_head=self, _value=value)
        self._deferred.append(weakref.ref(tensor))
        return tensor

    def follow(self, logits: Tensor, recipe: Recipe) -> Tensor:
        if self._group and not self.is_read:
            where = where_of(recipe.product.hidden)
            vars(logits).update(_where=where, _group=self._group, _aliases=[])
        elif type(logits) is BatchTensor:
            logits.__class__ = _GlobalLogits
        return super().follow(logits, recipe)

    def _outdate(self, logits: Tensor) -> None:
        """See [Note: reading alone]. The weight's copy is no longer needed."""
        if self._group and (recipe := recipe_of(logits)):
            weight = recipe.product.weight
            vars(logits)["_recipe"] = recipe.with_operands(weight=weight.new_empty(()).expand(weight.shape))
        else:
            super()._outdate(logits)

    def derive(self, call: Callable[[], Tensor]) -> Tensor:
        self._is_deriving = True
        try:
            return call()
        finally:
            self._is_deriving = False

    def operate(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """An operator's result for a deferred first argument, or None if that must be read.

        Autograd detaches what it saves, at any time.
        """
        logits, *others = args
        if not (self._is_deriving or op is aten.detach.default):
            return None
        if self._is_inference != torch.is_inference_mode_enabled() and op is not aten.detach.default:
            return None  # The result may be another kind of tensor.
        if is_composite(op):
            return op.decompose(*args, **kwargs)  # type: ignore[no-any-return]
        tensors = [each for each in leaves([others, kwargs]) if isinstance(each, Tensor)]
        is_simple = op.is_view or op in _COPYING or (torch.Tag.pointwise in op.tags and not mutates(op))
        is_here = kwargs.get("device") in (None, logits.device)
        are_biases = all(
            _is_operand(each, False, self._is_parameter) and each.numel() <= self._classes for each in tensors
        )
        if not (is_simple and is_here and are_biases):
            return None
        # An evaluation may keep a copy of a few logits from each batch, and must not keep the weight's too.
        if not (op.is_view or logits.requires_grad) and 4 * logits.numel() < self._numel:
            return None
        source = logits._value
        on_meta = kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs
        like = op(source.like, *map_only(Tensor, lambda each: each.to("meta"), others), **on_meta)
        copies = map_only(Tensor, lambda each: each.detach().clone(), others)
        return self.defer(_Value(op, source, copies, kwargs, like), logits)

    def read(self) -> None:
        with autograd.no_function_modes():
            super().read()
        alive = [tensor for ref in self._deferred if (tensor := ref()) is not None]
        if not alive:
            return
        _log.debug("compute the logits, which are read at %s", user_line())
        known: dict[int, Tensor] = {}
        with (
            autograd.no_function_modes(),
            _uncounted(),
            unnoted(),
            torch.inference_mode(self._is_inference),
            torch.no_grad(),
            torch.autocast(alive[0].device.type, enabled=False),
        ):
            values = [each._value.compute(known) for each in alive]
            self._deferred.clear()
            for tensor, value in zip(alive, values, strict=True):
                del tensor._value
                tensor._receive(value)

    def accepts(self, recipe: Recipe, *others: Tensor | None) -> bool:
        hidden = recipe.product.hidden
        if self._group and not (isinstance(spec := where_of(hidden), ShardSpec) and spec.dim != recipe.dim):
            return False
        return all(_is_operand(each, bool(self._group), self._is_parameter) for each in others)

    def accepts_target(self, target: Tensor) -> bool:
        """A mean needs the whole batch's targets, and not those that a model has made for a micro-batch."""
        if isinstance(target, BatchTensor):
            return self._group is not None and group_of(target) is group_of(target).whole
        return type(target) is Tensor

    def on_rows(self, loss: RowLoss, rows: Tensor, target: Tensor, *, sums: bool) -> Tensor:
        spec, group = where_of(rows), self._group
        if not (group and isinstance(spec, ShardSpec)):
            return loss(rows, target)
        own = loss(to_local(rows, spec, group), to_local(target, spec, group))
        if sums:
            return from_local(own[None], ShardSpec((1,) * group.parts), group).sum()
        return from_local(own, spec, group)

    def fused(self, call: HeadLoss, *, sums: bool) -> Tensor:
        def loss(hidden: Tensor, target: Tensor) -> Tensor:
            return differentiable(call._replace(hidden=hidden, target=target), _kernel, sums=sums)

        if self._group:
            report_crossing(Crossing.SUM)
        return self.on_rows(loss, call.hidden, call.target, sums=sums)


# --- The tensors ---


class DeferredLogits(Tensor):
    _head: _DeferredHead
    _value: _Value
    """Until it has been read."""

    def _receive(self, value: Tensor) -> None:
        raise NotImplementedError

    @classmethod
    def _holding(cls, value: Tensor) -> Tensor:
        """A tensor of this class with these values, and no head."""
        raise NotImplementedError

    @classmethod
    def _call(cls, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    @classmethod
    def _traced(cls, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call in a function that the script compiles."""
        return outside_the_graph(cls.__torch_function__, func, (cls,), args, kwargs)

    @classmethod
    def _operate(cls, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    @never_entered
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            with autograd.no_function_subclasses():
                return cls._traced(func, args, kwargs or {})
        kwargs, heads = kwargs or {}, heads_in([args, kwargs])
        if not all(each is Tensor or issubclass(each, DeferredLogits) for each in types):
            for head in heads:
                head.read()
            return NotImplemented
        with autograd.no_function_subclasses():
            # A dispatch mode calls autograd's `detach` anew. A container that we do not open hides a head.
            if func is aten.detach.default or not heads:
                result = func(*args, **kwargs)
            else:
                result = call_with_logits(func, args, kwargs, heads, cls._call)
            is_wanted_alike = func is Tensor.detach and type(result) is not cls and is_making_parameter()
            return cls._holding(result) if is_wanted_alike else result

    @classmethod
    @never_entered
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        with autograd.no_function_modes():
            is_deferred = isinstance(first, DeferredLogits) and "_value" in vars(first)
            if is_deferred and (result := first._head.operate(op, args, kwargs)) is not None:  # type: ignore[union-attr]
                return result
            for head in heads_in([args, kwargs]):
                head.read()
            if torch.Tag.inplace_view in op.tags:
                vars(first).pop("_recipe", None)
            return cls._operate(op, args, kwargs)


class _GlobalLogits(DeferredLogits, BatchTensor):
    def __getattr__(self, name: str) -> Any:
        """Whatever wants its rows, reads it."""
        if name not in ("_local", "_where", "_group", "_aliases") or "_value" not in vars(self):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self._head.read()
        return getattr(self, name)

    def _receive(self, value: Tensor) -> None:
        vars(self).update(vars(value))

    @classmethod
    def _holding(cls, value: Tensor) -> Tensor:
        value.__class__ = cls
        return value

    @classmethod
    def _operate(cls, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        return BatchTensor.__torch_dispatch__(op, (), args, kwargs)


_LEAVING_TORCH = {
    getattr(Tensor, name)
    for name in name_set("numpy tolist __array__ __dlpack__ __repr__ __format__ __deepcopy__ __reduce_ex__")
}
"""Torch refuses these for a subclass."""
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class _PlainLogits(DeferredLogits):
    """The compiler takes it for a wrapper of `_real`, and so reads it. Those that it makes have no head."""

    _real: Tensor

    def __getattr__(self, name: str) -> Any:
        if name != "_real" or "_value" not in vars(self):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self._head.read()
        return self._real

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_real"], None

    def _stable_hash_for_caching(self) -> str:
        real = self._real
        return repr(
            (real.shape, real.stride(), real.storage_offset(), real.dtype, real.device, self.requires_grad)
        )

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, size: Any, stride: Any) -> Tensor:
        real = inner["_real"]
        where = size or real.shape, stride or real.stride(), real.storage_offset()
        tensor: _PlainLogits = new_wrapper(_PlainLogits, *where, dtype=real.dtype, device=real.device)
        tensor._receive(real)
        return tensor

    @classmethod
    def _holding(cls, value: Tensor) -> Tensor:
        return cls.__tensor_unflatten__({"_real": value}, None, (), ())

    @classmethod
    def _traced(cls, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _receive(self, value: Tensor) -> None:
        """It gets the memory too, for a kernel that takes its address. The compiler needs that to be
        another storage than the one inside."""
        self._real = value
        if type(value) is Tensor and not value.is_meta:
            view = value.storage_offset(), value.shape, value.stride()
            share_storage(self, value.new_empty(0).set_(value.untyped_storage()[:], *view))

    @classmethod
    def _call(cls, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _LEAVING_TORCH:
            args = args[0]._real.detach().requires_grad_(args[0].requires_grad), *args[1:]
        result = func(*args, **kwargs)
        if func == _SET_DATA and isinstance(args[0], _PlainLogits):
            args[0]._real = args[1].detach()
        return result

    @classmethod
    def _operate(cls, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        real_args, real_kwargs = map_only(_PlainLogits, lambda each: each._real, (args, kwargs))
        result = op(*real_args, **real_kwargs)
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], _PlainLogits):
            args[0]._receive(args[0]._real)
        elif op.is_view and not heads_in(args[0]) and type(real_args[0]).__name__ != "FunctionalTensor":
            # The compiler makes an input that is a view again from its base. In a graph, a view is plain.
            return map_only(Tensor, cls._holding, result)
        return result
