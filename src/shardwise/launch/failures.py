"""How ranks tell the launcher that they failed, and which failure is to blame.

A failing rank prints nothing. It leaves a file in the job's folder, so that the launcher can show
the one error that started it all, and not the many that followed from it.
"""

import json
import signal
import socket
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shardwise.launch.tracebacks import format_crash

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
    draft = folder / f"{rank}.draft"
    draft.write_text(json.dumps(asdict(failure)))
    draft.replace(folder / f"{rank}.json")  # The launcher must never read half of it.


def read_reports(folder: Path) -> dict[int, Failure]:
    return {int(path.stem): Failure(**json.loads(path.read_text())) for path in folder.glob("*.json")}


def clear(folder: Path) -> None:
    """Forgets a round's failures before the next."""
    for path in (*folder.glob("*.json"), *folder.glob("*.crash"), *folder.glob("*.joining")):
        path.unlink()


def crash_file(folder: Path, rank: int) -> Path:
    """Where a rank's stack goes if it crashes in native code."""
    return folder / f"{rank}.crash"


def unreported(who: str, returncode: int, crash: Path, last_alive: float) -> Failure:
    """The failure of a process that ended without leaving a report."""
    if returncode > 0:
        return Failure(who, f"exited with status {returncode}", returncode, time=last_alive)
    number = -returncode
    details = format_crash(crash.read_text(errors="replace")) if crash.exists() else ""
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


def show(failures: list[Failure]) -> int:
    """Prints the root cause, then a line on other ranks' own errors. Returns the exit status."""
    cause, *others = sorted(failures, key=lambda failure: (failure.consequence, failure.time))
    lines = [cause.describe()]
    own = [failure for failure in others if not failure.consequence]
    different = [failure for failure in own if failure.gist != cause.gist]
    if alike := len(own) - len(different):
        lines.append(f"{alike} more {'rank' if alike == 1 else 'ranks'} failed in the same way.")
    lines += [f"{failure.who} also {failure.gist}" for failure in different[:5]]
    print("\n".join(lines), file=sys.stderr, flush=True)
    return cause.status


def show_own_errors(folder: Path) -> None:
    """After a stop that was asked for: shows what failed on the way out, such as a last save."""
    if errors := [failure for failure in read_reports(folder).values() if not failure.consequence]:
        show(errors)
