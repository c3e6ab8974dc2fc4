"""The private parts of the profiler."""

from torch.autograd import profiler


def is_profiling() -> bool:
    """`record_function` takes microseconds even when no profiler runs. This takes nanoseconds."""
    return profiler._is_profiler_enabled
