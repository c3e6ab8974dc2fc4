"""The private parts of the profiler, and a way to keep a clock out of a compiled graph."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo
from torch.autograd import profiler

P = ParamSpec("P")
T = TypeVar("T")


def is_profiling() -> bool:
    """`record_function` takes microseconds even when no profiler runs. This takes nanoseconds."""
    return profiler._is_profiler_enabled


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """As `torch.compiler.disable`, but the compiler is not imported until the first call."""
    return _disable_dynamo(function)
