"""The private parts of DTensor: its constructor, its local tensor, and what a subclass must supply."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

SUBCLASSES_DISPATCH = torch.__version__ >= "2.12"
"""Before that, torch runs DTensor's own rules for a subclass too."""


class Wrapper:
    """Makes stock DTensors of one shape and layout."""

    def __init__(self, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> None:
        self.mesh, self.placements, self._shape = mesh, tuple(placements), torch.Size(shape)
        self._specs: dict[torch.dtype, DTensorSpec] = {}

    def __call__(self, local: Tensor) -> DTensor:
        stock: Any = DTensor
        return stock(local, self.spec(local.dtype), requires_grad=False)  # type: ignore[no-any-return]

    def spec(self, dtype: torch.dtype) -> DTensorSpec:
        if dtype not in self._specs:
            meta = TensorMeta(self._shape, torch.empty(self._shape, device="meta").stride(), dtype)
            self._specs[dtype] = DTensorSpec(self.mesh, self.placements, tensor_meta=meta)
        return self._specs[dtype]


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
