"""What a tensor subclass that wraps another needs from the dispatcher."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map

from shardwise._torch.operators import Operator

__all__ = ["tree_leaves", "tree_map"]

T = TypeVar("T", bound=Tensor)


def wrapper(cls: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    """A tensor with no memory of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def wrapper_like(cls: type[T], form: Tensor, base: Tensor) -> T:
    """The same for a view of `base`, with the shape, strides and dtype of `form`."""
    if torch.is_inference_mode_enabled() != base.is_inference():
        with torch.inference_mode(base.is_inference()):  # They are to share a version counter.
            return wrapper_like(cls, form, base)
    return Tensor._make_wrapper_subclass(
        cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device=base.device
    )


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
