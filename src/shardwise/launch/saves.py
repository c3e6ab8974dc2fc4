"""The ranks' background saves as their launcher sees them: a file in the job's folder for each."""

import socket
import sys
import time
from pathlib import Path

import psutil

from shardwise.comm.termination import SAVE_MARKER_SUFFIX

_MORE_GRACE = "If it needed more time, raise --grace."


def are_under_way(folder: Path) -> bool:
    return _may_finish(_markers(folder))


def wait(folder: Path, seconds: float) -> None:
    """Returns once the saves that are under way now have ended or lost a rank, or after `seconds`."""
    markers, deadline = _markers(folder), time.monotonic() + seconds
    if _may_finish(markers):
        print(f"Waiting up to {seconds:g} s for a background save to finish.", file=sys.stderr, flush=True)
    while _may_finish(markers) and time.monotonic() < deadline:
        time.sleep(0.02)


def report_unfinished(folder: Path, remedy: str = _MORE_GRACE) -> None:
    """For when the ranks have ended."""
    if markers := _markers(folder):
        say_unfinished(remedy)
    for marker in markers:
        marker.unlink(missing_ok=True)


def say_unfinished(remedy: str = _MORE_GRACE) -> None:
    print(
        "A background save did not finish before its ranks ended, so the newest checkpoint is probably "
        f"the one before it. {remedy}",
        file=sys.stderr,
        flush=True,
    )


def _markers(folder: Path) -> list[Path]:
    return list(folder.glob(f"*{SAVE_MARKER_SUFFIX}"))


def _may_finish(markers: list[Path]) -> bool:
    left = [marker for marker in markers if marker.exists()]
    return bool(left) and all(map(_has_writer, left))


def _has_writer(marker: Path) -> bool:
    if marker.stem.partition("@")[2] != socket.gethostname():
        return True  # Under mpirun, hosts may share the folder.
    try:
        return bool(psutil.Process(int(marker.stem.partition("-")[0])).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
