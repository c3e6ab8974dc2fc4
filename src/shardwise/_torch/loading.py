"""What a loader's threads need of torch's internals."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map


def collate_with(samples: list[Any], stack: Callable[..., torch.Tensor]) -> Any:
    """`default_collate`, with another way to stack tensors."""
    return collate(samples, collate_fn_map={**default_collate_fn_map, torch.Tensor: stack})


def collate_as(kind: type, make: Callable[[], Any]) -> None:
    """From now on `default_collate` gives `make()` for samples of this type."""
    default_collate_fn_map[kind] = lambda samples, **_: make()


def compute_serially() -> None:
    """Keeps the calling thread's operators on one core. `torch.set_num_threads` would reach other threads."""
    torch.get_num_threads()  # A thread's first call sets its count, and would undo the next line.
    with contextlib.suppress(OSError, AttributeError):  # A build without OpenMP has no count for each thread.
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
