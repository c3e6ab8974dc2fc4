"""Turns a rank's exception into the text that its user should read."""

import os
import re
import sysconfig
from collections.abc import Iterator
from traceback import FrameSummary, TracebackException

from shardwise.errors import RankLost, ShardwiseError

_LAUNCHER = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, "<", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")))
_PASSING_ON = ("__torch_function__", "__torch_dispatch__")

# Torch reports a dead peer as a plain RuntimeError, so only the words tell.
_PEER_GONE = re.compile(
    r"Connection (closed by|reset by) peer|gloo.*(Broken pipe|Read error|Connection refused)"
    r"|Gloo connectFullMesh failed|ncclRemoteError|remote process exited"
)


def is_consequence(error: BaseException) -> bool:
    """Whether `error` only says that the job was ending already."""
    return any(
        isinstance(link, RankLost | KeyboardInterrupt)
        or (isinstance(link, RuntimeError) and _PEER_GONE.search(str(link)) is not None)
        for link in _chain(error)
    )


def format_error(error: BaseException) -> str:
    """The traceback that `python` would print, less our internals unless it arose in them by surprise."""
    summary = TracebackException.from_exception(error)
    while summary.stack and summary.stack[0].filename.startswith(_LAUNCHER):
        del summary.stack[0]
    if isinstance(error, ShardwiseError):
        _keep_user_frames(summary)
        # A cause that never passed through the user's code is a detail of how we noticed.
        if summary.__cause__ is not None and not _keep_user_frames(summary.__cause__):
            summary.__cause__ = None
        summary.__suppress_context__ = True
    else:
        _drop_our_callers(summary, isinstance(error, SyntaxError))
    return "".join(summary.format())


def format_crash(dump: str) -> str:
    """The crashing thread's stack from a dump by `faulthandler`, less the launcher's frames."""
    noise = (_LAUNCHER, "<frozen runpy>", "Extension modules:")
    lines = [line for line in dump.splitlines() if line and not any(word in line for word in noise)]
    return "".join(f"{line}\n" for line in lines)


def _keep_user_frames(summary: TracebackException) -> bool:
    frames = [frame for frame in summary.stack if not frame.filename.startswith(_PACKAGE)]
    for end in (0, -1):
        while frames and _is_plumbing(frames[end]):
            del frames[end]
    summary.stack[:] = frames
    return bool(frames)


def _drop_our_callers(summary: TracebackException, ends_in_users_code: bool) -> None:
    """Takes out the frames in which we only ran the user's code or its backward, or passed on its call."""
    frames = summary.stack
    users = [at for at, frame in enumerate(frames) if not frame.filename.startswith(_LIBRARIES)]
    last = len(frames) if ends_in_users_code else max(users, default=-1)
    ours = {at for at, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE)}
    last = max([last, *(at for at, frame in enumerate(frames) if _starts_backward(frame))])
    if any(at > last and frames[at].name not in _PASSING_ON for at in ours):
        ours = {at for at in ours if at < last}
    frames[:] = [frame for at, frame in enumerate(frames) if at not in ours]


def _starts_backward(frame: FrameSummary) -> bool:
    return frame.name == "backward" and frame.filename.endswith(os.path.join("torch", "_tensor.py"))


def _is_plumbing(frame: FrameSummary) -> bool:
    """Whether torch or the standard library, such as a hook's caller or a `with`, made this call."""
    in_torch = f"-packages{os.sep}torch{os.sep}" in frame.filename
    return in_torch or os.path.dirname(frame.filename) == sysconfig.get_path("stdlib")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
