"""Reports ranks' failures to the launcher, and finds the one that is to blame.

A failing rank prints nothing. It leaves a file in the job's folder, so that the launcher can show
the one error that started it all, and not the many that followed from it.
"""

import json
import os
import re
import signal
import socket
import sys
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from traceback import FrameSummary, TracebackException
from typing import Self

from shardwise._utils.files import atomic_write
from shardwise.errors import RankLost, ShardwiseError

# Seconds that a failed job is left alone. A rank closes its connections while its exception is still
# unwinding, so its peers may well report first; and it deserves the time to run its exit handlers.
SETTLE = 3.0


@dataclass(frozen=True)
class Failure:
    who: str  # Such as "Rank 3".
    what: str  # Such as "exited with status 2".
    status: int = 1  # For the launcher to exit with.
    details: str = ""
    consequence: bool = False  # Of something that went wrong elsewhere.
    time: float = field(default_factory=time.time)
    host: str = field(default_factory=socket.gethostname)

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Self:
        who, consequence = f"Rank {rank}", _is_consequence(error)
        if not isinstance(error, SystemExit):
            status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
            return cls(who, "failed", status, format_error(error), consequence)
        if isinstance(error.code, int):
            return cls(who, f"exited with status {error.code}", error.code % 256 or 1, "", consequence)
        return cls(who, "exited", 1, str(error.code), consequence)

    @property
    def order(self) -> tuple[bool, float]:
        """Sorts the root cause first. That is the earliest failure that does not follow from another."""
        return self.consequence, self.time

    @property
    def gist(self) -> str:
        """What happened, in one line."""
        last_line = self.details.rstrip().rpartition("\n")[2]
        return f"{self.what}: {last_line}" if last_line else f"{self.what}."

    def describe(self, name_host: bool = False) -> str:
        where = f" on {self.host}" if name_host or self.host != socket.gethostname() else ""
        ending = f":\n{self.details.rstrip()}" if self.details else "."
        return f"{self.who}{where} {self.what}{ending}"


def leave_report(folder: Path, rank: int, failure: Failure) -> None:
    with atomic_write(folder / f"{rank}.json") as file:
        file.write(json.dumps(asdict(failure)).encode())


def read_reports(folder: Path) -> dict[int, Failure]:
    return {int(path.stem): Failure(**json.loads(path.read_text())) for path in folder.glob("*.json")}


def crash_file(folder: Path, rank: int) -> Path:
    """Where a rank's stack goes if it crashes in native code."""
    return folder / f"{rank}.crash"


def joining_file(folder: Path, rank: int) -> Path:
    """It exists while the rank waits for the others to join the job."""
    return folder / f"{rank}.joining"


def joining_ranks(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("*.joining"))


def clear(folder: Path) -> None:
    """Forgets a round's failures before the next."""
    for path in (*folder.glob("*.json"), *folder.glob("*.crash"), *folder.glob("*.joining")):
        path.unlink()


def early_exit(waiting: int, exited: int) -> Failure:
    """The failure of a rank that waits for another to join, which has exited with status 0.

    Ranks that have joined watch each other. Until then only a launcher can tell an exit from a slow start,
    and an exit is a fault only if some rank waits: ranks that never connect may end when they like.
    """
    return Failure(
        f"Rank {waiting}",
        f"waited for rank {exited}, which exited with status 0 before it called sw.distribute or sw.connect. "
        "Every rank must make that call. If there is nothing to do, let all ranks exit",
    )


def unreported(who: str, returncode: int, crash: Path, last_alive: float) -> Failure:
    """The failure of a process that ended without leaving a report."""
    if returncode > 0:
        return Failure(who, f"exited with status {returncode}", returncode, time=last_alive)
    number = -returncode
    details = _format_crash(crash.read_text(errors="replace")) if crash.exists() else ""
    # Gloo and NCCL abort when a peer is gone, so an abort must not get ahead of that peer's report.
    when = time.time() if number == signal.SIGABRT else last_alive
    return Failure(who, killed_by(number), 128 + number, details, time=when)


def killed_by(number: int) -> str:
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    if name == "SIGKILL":
        return (
            "was killed by SIGKILL. That is usually the out-of-memory killer (see dmesg): "
            "try fewer ranks per host, a smaller batch or more micro-batches"
        )
    return f"was killed by {name}"


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(failures: list[Failure]) -> int:
    """Prints the root cause, then a line on other ranks' own errors. Returns the exit status."""
    cause, *others = sorted(failures, key=lambda failure: failure.order)
    lines = [cause.describe()]
    own = [failure for failure in others if not failure.consequence]
    different = [failure for failure in own if failure.gist != cause.gist]
    if alike := len(own) - len(different):
        lines.append(f"{alike} more {'rank' if alike == 1 else 'ranks'} failed in the same way.")
    lines += [f"{failure.who} also {failure.gist}" for failure in different[:5]]
    say("\n".join(lines))
    return cause.status


def show_own_errors(folder: Path) -> None:
    """After a stop that was asked for: shows what failed on the way out, such as a last save."""
    if errors := [failure for failure in read_reports(folder).values() if not failure.consequence]:
        show(errors)


# --- Tracebacks, as the user should read them ---

_LAUNCHER = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, "<", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")))
_PASSING_ON = ("__torch_function__", "__torch_dispatch__", "backward_with_loss_scale")

# Torch reports a dead peer as a plain RuntimeError, so only the words tell.
_PEER_GONE = re.compile(
    r"Connection (closed by|reset by) peer|gloo.*(Broken pipe|Read error|Connection refused)"
    r"|Gloo connectFullMesh failed|ncclRemoteError|remote process exited"
)


def _is_consequence(error: BaseException) -> bool:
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


def _format_crash(dump: str) -> str:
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
