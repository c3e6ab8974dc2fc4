"""Makes sure that no process or file of a job outlives it, however the job or its launcher ends.

A process cannot tidy up after its own SIGKILL, so the launcher is three:

    front    What the user started. It writes each signal that it gets into a pipe.
    keeper   Reads that pipe, whose end means that the front was killed. It has a session of its own,
             out of reach of a signal to the front's group. In the end it kills all below it.
    work     Starts and watches the ranks. It may block anywhere, as in a rendezvous.

The first two are forked before torch is imported, and cost next to nothing.
"""

import ctypes
import math
import os
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from shardwise.errors import ShardwiseError, UsageError
from shardwise.launch.failures import killed_by, say
from shardwise.launch.ranks import TICK, kill_all, report_unfinished_saves

_ORPHANED_GRACE = 2  # With the front gone, only enough for mpirun to stop other hosts and tidy up.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

HAS_KEEPER = hasattr(os, "fork")
"""Without one the launcher is a single process, and must itself enforce the grace period after a signal."""

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


def supervise(work: Callable[[Path], int], grace: float) -> int:
    """Calls `work` with a temporary folder, and returns its exit status once nothing of it is left."""
    with _swept(Path(tempfile.mkdtemp(prefix="shardwise-"))) as folder:
        if not HAS_KEEPER:
            return work(folder)
        requests, to_keeper = os.pipe()

        def keep() -> int:
            os.close(to_keeper)
            os.setsid()
            with _swept(folder):
                return _keep(_fork(lambda: work(folder)), requests, grace)

        keeper = _fork(keep)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda number, _: os.write(to_keeper, bytes([number])))
        return _exit_status(os.waitpid(keeper, 0)[1])


def sweep_orphans() -> None:
    """For `work` to call once its ranks have ended: kills what they left, which the keeper has adopted."""
    if HAS_KEEPER and sys.platform == "linux":
        keeper, work = psutil.Process(os.getppid()), psutil.Process()
        kill_all(_descendants(keeper, sparing={work}))


def _keep(work: int, requests: int, grace: float) -> int:
    """Waits for `work` to end, passing on the first request to stop and enforcing it."""
    stopped_by, deadline = 0, math.inf
    listening = [requests]
    for each in STOP_SIGNALS:  # Slurm and systemd signal every process, and the ranks are due their grace.
        signal.signal(each, signal.SIG_IGN)
    while time.monotonic() < deadline:
        # Any child: adopted orphans would otherwise pile up as zombies.
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == work:
            return 128 + stopped_by if stopped_by else _exit_status(status)
        if pid or not select.select(listening, [], [], TICK)[0]:
            continue
        request = os.read(requests, 1)
        number = request[0] if request else signal.SIGTERM
        if not request:
            listening = []
        elif stopped_by and number == signal.SIGINT:
            return 128 + stopped_by  # A second Ctrl-C does not wait.
        deadline = min(deadline, time.monotonic() + (grace if request else _ORPHANED_GRACE))
        if not stopped_by:
            stopped_by = number
            os.kill(work, number)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.resume()  # A stopped rank cannot act on a signal.
    if listening:
        say(f"Killing the ranks, which are still running {grace:g} s after the signal.")
    return 128 + stopped_by


def _fork(function: Callable[[], int]) -> int:
    """Runs `function` in a child process, which exits with its result."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A KeyboardInterrupt would wait for native code.
        status = function()
    except ShardwiseError as error:
        status = 2 if isinstance(error, UsageError) else 1
        say(f"Error: {error}")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _exit_status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    if code < 0:
        say(f"The launcher {killed_by(-code)}.")
    return code if code >= 0 else 128 - code


@contextmanager
def _swept(folder: Path) -> Iterator[Path]:
    """On leaving, kills every process started inside the block and removes `folder`."""
    # Descendants that lose their parent become children of this process, so that none gets away.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # A shell that `exec`s the launcher hands over its children, such as the `tee` of its output.
    inherited = set(psutil.Process().children(recursive=True))
    try:
        yield folder
    finally:
        # Again and again, since a process may fork as it is killed. One stuck in a driver never goes.
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and (left := _descendants(psutil.Process(), sparing=inherited)):
            kill_all(left)
            psutil.wait_procs(left, timeout=0.1)
        with suppress(OSError):  # After a hang-up there is nowhere to print.
            report_unfinished_saves(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _descendants(parent: psutil.Process, sparing: set[psutil.Process]) -> list[psutil.Process]:
    found = []
    for child in set(parent.children()) - sparing:
        with suppress(psutil.Error):
            found += [child, *child.children(recursive=True)]
    return found


def die_with_parent() -> None:
    """Has Linux kill this process when the one that started it ends."""
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
