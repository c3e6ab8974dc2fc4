"""Turns a failure during tracing into an error about the user's code."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from shardwise._torch.tracing import NO_FAKE_KERNEL, READS_VALUE, SHAPE_FROM_VALUES
from shardwise._utils.wording import first_line
from shardwise.errors import CaptureError, DataError

_MACHINERY = (Path(torch.__file__).parent, Path(__file__).parents[2])
_LIBRARIES = tuple(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))

READS_A_VALUE = (
    "Python reads a tensor's value, as `if`, `.item()` and `float()` do",
    "Keep the value in a tensor and choose with `torch.where`",
)


class Untraceable(CaptureError):
    """Something that capture refuses, before `explaining` has found the line that did it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.cause = cause
        self.remedy = remedy


def is_refusal(error: Exception) -> bool:
    """Whether a call failed only because it is being captured, and would run in eager code."""
    known = isinstance(error, (Untraceable, *READS_VALUE, *SHAPE_FROM_VALUES, *NO_FAKE_KERNEL))
    return known or "no fake impl registered" in str(error)  # a `custom_op` raises a plain RuntimeError


@contextlib.contextmanager
def explaining(*, scripts_too: bool = True) -> Iterator[None]:
    """Without `scripts_too`, an error that does not come from torch is left for the script to catch."""
    try:
        yield
    except (Warning, DataError):  # A warning is raised if the user's filters made it an error.
        raise
    except Exception as error:
        if not (scripts_too or _within(traceback.extract_tb(error.__traceback__)[-1], _MACHINERY)):
            raise
        raise _explain(error) from error


def _explain(error: Exception) -> CaptureError:
    cause, remedy = _diagnose(error)
    lines = [f"The step cannot be captured as one graph: {cause}."]
    for frame in _culprits(error):
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        lines += [f"    {frame.line}"] if frame.line else []
    lines.append(f'{remedy}, or use strategy="zero3", which needs no graph.')
    return CaptureError("\n".join(lines))


def _diagnose(error: Exception) -> tuple[str, str]:
    if isinstance(error, Untraceable):
        return error.cause, error.remedy
    if isinstance(error, READS_VALUE):
        return READS_A_VALUE
    if isinstance(error, SHAPE_FROM_VALUES):
        return (
            "a tensor's shape depends on the data, as after `x[mask]`, `nonzero` or `unique`",
            "Keep the shape fixed and multiply by a mask",
        )
    if isinstance(error, NO_FAKE_KERNEL):
        return (
            f"{error.func} cannot give the shape of its result without data",
            "Give it a kernel with `torch.library.register_fake`",
        )
    summary = first_line(error).rstrip(".")
    return (
        f"on tensors that hold no data it raised {type(error).__name__}: {summary}",
        "Check that the step runs in plain torch",
    )


def _culprits(error: Exception) -> list[traceback.FrameSummary]:
    """The innermost line of model code and, if that is a library's, the user's line that led there."""
    frames = traceback.extract_tb(error.__traceback__)
    model = [frame for frame in frames if not _within(frame, _MACHINERY)]
    own = [frame for frame in model if not _within(frame, _LIBRARIES)]
    # The standard library's frames are only glue, such as a context manager's.
    model = [frame for frame in model if frame in own or _within(frame, _LIBRARIES[1:])]
    return own[-1:] + [frame for frame in model[-1:] if frame not in own]


def _within(frame: traceback.FrameSummary, folders: tuple[Path, ...]) -> bool:
    return any(Path(frame.filename).is_relative_to(folder) for folder in folders)
