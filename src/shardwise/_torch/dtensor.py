"""The private parts of DTensor: its constructor, its local tensor, and what a subclass must supply."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

Make = Callable[[Tensor], DTensor]

_SUBCLASSES_DISPATCH = torch.__version__ >= "2.12"  # Before that, torch runs its own rules regardless.


class Wrapper:
    """Makes DTensors of one shape, dtype and layout."""

    subclass: ClassVar[Callable[["Wrapper"], Make]]
    """Supplies the constructor for those that are not partial."""

    def __init__(
        self, mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size, dtype: torch.dtype
    ) -> None:
        self.mesh, self.placements, self.shape, self._dtype = mesh, tuple(placements), shape, dtype
        self._specs: dict[torch.dtype, DTensorSpec] = {}

    def __call__(self, local: Tensor) -> DTensor:
        return self._make(local)

    def spec(self, dtype: torch.dtype) -> DTensorSpec:
        if dtype not in self._specs:
            meta = TensorMeta(self.shape, torch.empty(self.shape, device="meta").stride(), dtype)
            self._specs[dtype] = DTensorSpec(self.mesh, self.placements, tensor_meta=meta)
        return self._specs[dtype]

    @functools.cached_property
    def _make(self) -> Make:
        if _SUBCLASSES_DISPATCH and not self.placements[-1].is_partial():
            return Wrapper.subclass(self)
        stock: Any = DTensor
        return lambda local: stock(local, self.spec(self._dtype), requires_grad=False)


class Subclass(DTensor):
    """A DTensor that keeps its local tensor and layout in a way of its own."""

    def unwrap(self) -> tuple[Tensor, Wrapper]:
        raise NotImplementedError

    @property
    def _local_tensor(self) -> Tensor:  # type: ignore[override]
        return self.unwrap()[0]

    @property
    def _spec(self) -> DTensorSpec:  # type: ignore[override]
        return self.unwrap()[1].spec(self.dtype)

    @property
    def __tensor_flatten__(self) -> NoReturn:
        """Or else `Module.to` and the compiler would take it apart, and put a stock DTensor together."""
        raise AttributeError("__tensor_flatten__")


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of `tensor`."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
