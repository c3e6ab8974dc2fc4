"""Tensor subclasses that wrap another tensor, or take no memory."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import optimizer
from torch.utils import _foreach_utils

from shardwise._torch.autograd import NO_TORCH_FUNCTION, carry_hooks
from shardwise._torch.operators import Operator, written_tensors
from shardwise._torch.tree import leaves, map_only

# --- What a wrapper subclass needs from the dispatcher ---

T = TypeVar("T", bound=Tensor)


def wrapper(cls: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    """A tensor with no memory of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def wrapper_like(cls: type[T], meta: Tensor, base: Tensor) -> T:
    """The same for a view of `base`, with the shape, strides and dtype of `meta`."""
    if torch.is_inference_mode_enabled() != base.is_inference():
        with torch.inference_mode(base.is_inference()):  # They are to share a version counter.
            return wrapper_like(cls, meta, base)
    return Tensor._make_wrapper_subclass(
        cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=base.device
    )


def with_memory_of(cls: type[T], tensor: Tensor, base: Tensor) -> T:
    """`tensor` as an instance of `cls`, which is to share a version counter with `base`."""
    if torch.is_inference_mode_enabled() != base.is_inference():
        with torch.inference_mode(base.is_inference()):
            return with_memory_of(cls, tensor, base)
    return Tensor._make_subclass(cls, tensor)


def forbid_data_pointer(tensor: Tensor) -> None:
    """A kernel in C++ then raises, where it would read a wrapper's null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def is_making_parameter() -> bool:
    """Whether `nn.Parameter(tensor)` is running, which insists that `detach` keep a subclass's type."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not nn.Parameter.__new__.__code__:
        frame = frame.f_back
    return frame is not None


def before_taken_as_data(check: Callable[[Tensor], None]) -> object:
    """Calls `check(value)` before a plain tensor's `.data = value`, for as long as the result is kept.

    No hook of a subclass sees that. The kernel runs only for tensors that dispatch in Python.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: Tensor, value: Tensor) -> bool:
        check(value)
        return bool(op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, value))

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


def is_about_data_pointer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Cannot access data pointer" in str(error)


def set_geometry(tensor: Tensor, like: Tensor) -> None:
    """Gives a wrapper the shape, strides and offset of `like`, from inside its own dispatch."""
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def share_storage(tensor: Tensor, real: Tensor) -> None:
    """Gives a wrapper the memory and the geometry of `real`, unseen by autograd."""
    with below_autograd(), torch._C._DisableTorchDispatch():
        tensor.set_(real.untyped_storage(), real.storage_offset(), real.shape, real.stride())


def is_composite(op: Operator) -> bool:
    """Whether `op` is written in terms of others. Only in inference mode does a subclass get to see it."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def allow_foreach(cls: Any) -> None:
    """Lets optimizers and clipping choose their kernels for many tensors at once, as they do on a GPU."""
    for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        types.append(cls)


def below_autograd() -> Any:
    """A context in which operators skip autograd altogether, and a view does not keep its base alive."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """The reverse, with gradients on: for a kernel that differentiates code of its own."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    keys = torch._C.DispatchKey
    for key in (
        keys.AutogradFunctionality,
        keys.AutogradOther,
        keys.AutogradNestedTensor,
        keys.ADInplaceOrView,
    ):
        excluded = excluded.remove(key)
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
    ):
        yield


# --- Tensors that take no memory ---

aten = torch.ops.aten
_OVERWRITING = (
    aten.copy_,
    aten.fill_,
    aten.zero_,
    aten.normal_,
    aten.uniform_,
    aten.random_,
    aten.bernoulli_,
)


class WithoutValues(Tensor):
    """A tensor that has only a geometry, until it is given values."""

    __torch_function__ = NO_TORCH_FUNCTION

    def become(self, other: Tensor) -> None:
        """Turns this very object into `other`, which is not to be used again."""
        torch._C._swap_tensor_impl(self, other)
        self.__dict__, self.__class__ = dict(vars(other)), type(other)  # type: ignore[assignment]


new_wrapper: Any = Tensor._make_wrapper_subclass


class Backing(Protocol):
    """Keeps the values of a contiguous tensor."""

    name: str
    device: torch.device
    is_locked: bool
    """Whether writes are to have no effect."""

    def open(self) -> Tensor: ...

    def note_write(self, replaces_all: bool) -> None: ...

    def after_operator(self) -> None:
        """From now on, nothing writes to what `open` returned."""


class Placeholder(Tensor):
    """A view of a backing, whose values are fetched for each operator.

    Unlike a meta tensor, it works in code that looks at values or at the device.
    """

    backing: Backing
    geometry: Tensor

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, backing: Backing, geometry: Tensor) -> "Placeholder":
        """`geometry` is the same view of a meta tensor."""
        where = geometry.shape, geometry.stride(), geometry.storage_offset()
        made: Placeholder = Tensor._make_wrapper_subclass(
            cls, *where, dtype=geometry.dtype, device=backing.device
        )
        made.backing, made.geometry = backing, geometry
        return made

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError(f"{self.backing.name} has shape {list(self.shape)}, not {list(values.shape)}")
        self.detach().copy_(values.detach())

    def full_tensor(self) -> Tensor:
        return self.detach().clone()

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func.is_view:
            views = func(first.geometry, *args[1:], **kwargs)
            return map_only(Tensor, lambda view: cls(first.backing, view), views)
        if torch.Tag.inplace_view in func.tags:
            raise ValueError(f"{func} would change a tensor's shape or storage, and not only its values")
        overwrites = func.overloadpacket in _OVERWRITING
        if overwrites and isinstance(first, cls) and first.backing.is_locked:
            return first

        written = [each for each in written_tensors(func, args, kwargs) if isinstance(each, cls)]

        def unwrap(each: Placeholder) -> Tensor:
            is_scratch = each.backing.is_locked and any(each is target for target in written)
            return each._values().clone() if is_scratch else each._values()

        real_args, real_kwargs = map_only(cls, unwrap, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        for each in written:
            if not each.backing.is_locked:
                is_all = each.geometry.nbytes == each.geometry.untyped_storage().nbytes()
                each.backing.note_write(is_all and (overwrites or each is kwargs.get("out")))
        next(each for each in leaves((args, kwargs)) if isinstance(each, cls)).backing.after_operator()
        return result

    def _values(self) -> Tensor:
        whole, view = self.backing.open(), self.geometry
        empty = whole.new_empty(0, dtype=view.dtype)
        return empty.set_(whole.untyped_storage(), view.storage_offset(), view.shape, view.stride())


def hold_place(parameter: nn.Parameter, convert: Callable[[Tensor], Tensor]) -> None:
    """Takes a parameter off the meta device, as one element repeated. `.data` cannot cross that border."""
    element = convert(torch.zeros((), dtype=parameter.dtype, device="cpu"))
    torch._C._swap_tensor_impl(
        parameter, nn.Parameter(element.expand(parameter.shape), parameter.requires_grad)
    )
    carry_hooks(parameter, parameter)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def set_own_buffers(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_buffers"] = table
