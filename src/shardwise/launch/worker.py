"""The program that every rank starts as, under `shardwise run` and `spawn` alike.

It sets the process up, runs the job's script, and reports the script's failure to the launcher.
"""

import atexit
import contextlib
import faulthandler
import io
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import psutil

from shardwise.comm import launchers, termination
from shardwise.errors import RankFailed
from shardwise.launch import failures, supervisor
from shardwise.launch.failures import SETTLE, Failure
from shardwise.launch.job import JobSpec, rank_environment
from shardwise.launch.ranks import is_alive, say_save_is_unfinished, wait_until

_FORWARDING = 1.0  # Seconds for mpirun to bring a traceback from another host.
_reported: list[BaseException] = []


def main(job: JobSpec) -> None:
    job = replace(job, folder=_own_folder(job.folder))
    if job.caller:
        threading.Thread(target=_end_with, args=[psutil.Process(job.caller), job.grace], daemon=True).start()
    else:
        supervisor.die_with_parent()
    sys.excepthook = _excepthook
    _write_lines_at_once()
    _set_multiprocessing_tempdir(job.folder)
    termination.mark_saves_in(job.folder)
    job.script.enter()
    if job.backend == "threads":
        _run_threads(job)
        return
    rank = _prepare_mpi_rank(job) if job.backend == "mpi" else _prepare_rank(job)
    _record_crashes(job.folder, rank)
    if failure := _run_script(job, rank):
        _exit(job, failure)


def _run_threads(job: JobSpec) -> None:
    from shardwise.launch.spawn import spawn

    def run_rank(rank: int) -> None:
        if failure := _run_script(job, rank, is_main=rank == 0):
            raise RankFailed(failure.describe())  # Frees the other ranks.

    # KeyboardInterrupt reaches only the main thread, which is none of the ranks.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    termination.install_handler()
    termination.defer_signals()
    _record_crashes(job.folder, 0)
    try:
        spawn(lambda comm: run_rank(comm.rank), job.ranks, backend="threads")
    except BaseException:
        if not failures.read_reports(job.folder):
            raise
        sys.exit(1)


def _run_script(job: JobSpec, rank: int, is_main: bool = True) -> Failure | None:
    """If the script fails, reports that and returns it."""
    pid = os.getpid()
    try:
        module, code = job.script.load()
        if is_main:
            # The second is the name under which multiprocessing's children send back the script's objects.
            sys.modules["__main__"] = sys.modules["__mp_main__"] = module
        exec(code, vars(module))
    except BaseException as error:
        if os.getpid() != pid:
            raise  # In a process that the script forked, which is no rank.
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return None
        failure = Failure.of(rank, error)
        _report(job.folder, rank, failure)
        if not isinstance(error, SystemExit):
            _reported.append(error)
            sys.last_value = error  # As Python sets it. Exit handlers then wait for no other rank.
            from_script = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(from_script), from_script)
        return failure
    return None


# --- Ending after a failure ---


def _report(folder: Path, rank: int, failure: Failure) -> None:
    try:
        failures.leave_report(folder, rank, failure)
    except OSError:
        # The launcher is on another host, or the disk is full. Let the root cause speak first.
        time.sleep(SETTLE if failure.consequence else 0)
        os.write(2, f"{failure.describe(name_host=True)}\n".encode(errors="backslashreplace"))


def _excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Hooks that the script adds, such as an error tracker's, still run, and end here in silence."""
    if error not in _reported:
        sys.__excepthook__(kind, error, traceback)


def _exit(job: JobSpec, failure: Failure) -> NoReturn:
    """Under mpirun and `spawn` it skips the exit handlers, which could wait for ranks that never come.

    MPI_Finalize is one of those.
    """
    if job.backend != "mpi" and not job.caller:
        sys.exit(failure.status)
    has_saved = termination.wait_for_saves(job.grace)  # Once this rank is gone, mpirun kills the others.
    if not job.folder.exists():
        if not has_saved:
            say_save_is_unfinished()
        time.sleep(_FORWARDING)  # Once this rank is gone, a peer's abort may end the job at once.
    elif not job.caller:
        time.sleep(3 * SETTLE)  # The launcher ends the job, without mpirun's commentary.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(failure.status)


def _end_with(caller: psutil.Process, grace: float) -> None:
    """The caller of `spawn` has no supervisor to end its ranks if it is killed, so they watch it."""
    wait_until(lambda: not is_alive(caller), pause=0.5)
    termination.wait_for_saves(grace)
    os._exit(1)


# --- Setting a rank up ---

_EARLY_EXIT = "shardwise-early-exit"  # A name in MPI's name service.
_LOOKUP_SECONDS = 0.5


def _prepare_rank(job: JobSpec) -> int:
    """Returns this process's rank. It will keep a file while it waits for the others to join."""
    rank = int(os.environ["RANK"])

    @contextlib.contextmanager
    def marked() -> Iterator[None]:
        marker = failures.joining_file(job.folder, rank)
        with contextlib.suppress(OSError):  # The disk is full.
            marker.touch()
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)

    launchers.watch_joining(int(os.environ["WORLD_SIZE"]), marked)
    return rank


def _prepare_mpi_rank(job: JobSpec) -> int:
    """Returns this process's rank. It may be on a host with no launcher to find a rank that exits early.

    So a rank that ends without having joined starts MPI, since the others would wait in `MPI_Init` for ever.
    It leaves its number with MPI's name service, where they look while they wait.
    """
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    size = int(os.environ["OMPI_COMM_WORLD_SIZE"])
    for name in ("RANK", "WORLD_SIZE"):  # Those of a launcher further out, which would win over mpirun's.
        os.environ.pop(name, None)
    # Only here is it known how many cores this host has, and how many ranks share them.
    os.environ.update(rank_environment(int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])))
    process, has_joined = os.getpid(), threading.Event()

    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        mpi, done = launchers.load_mpi(), threading.Event()

        def look() -> None:
            while not done.wait(_LOOKUP_SECONDS):
                with contextlib.suppress(mpi.Exception):  # Nobody has published it.
                    failure = failures.early_exit(rank, int(mpi.Lookup_name(_EARLY_EXIT)))
                    _report(job.folder, rank, failure)
                    _exit(job, failure)

        thread = threading.Thread(target=look, name=_EARLY_EXIT, daemon=True)
        thread.start()
        try:
            yield
            has_joined.set()
        finally:
            done.set()
            thread.join()

    def publish() -> None:
        if os.getpid() != process or has_joined.is_set() or size == 1:
            return
        sys.stdout.flush()
        from mpi4py import MPI

        if MPI.Is_initialized() and not MPI.Is_finalized():
            with contextlib.suppress(MPI.Exception):  # Another rank has published it.
                MPI.Publish_name(_EARLY_EXIT, str(rank))

    launchers.watch_joining(size, watched)
    atexit.register(publish)  # Before the script's handlers, and so called after them and its threads.
    return rank


def _own_folder(folder: Path) -> Path:
    """On another host the job's folder is missing, and any user there could make one of that name."""
    with contextlib.suppress(OSError):
        if not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid():
            return folder
    return Path(os.devnull, "missing")


def _record_crashes(folder: Path, rank: int) -> None:
    if folder.exists() and not faulthandler.is_enabled():
        descriptor = os.open(failures.crash_file(folder, rank), os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(descriptor, all_threads=False)


def _set_multiprocessing_tempdir(folder: Path) -> None:
    """Puts multiprocessing's sockets in the job's folder: a DataLoader worker that is killed leaves its own.

    TMPDIR would do it too, but would also doom the script's own files and caches.
    """
    if folder.exists() and len(os.fsencode(folder)) < 80:  # A socket's path holds about 100 bytes.
        vars(multiprocessing.current_process())["_config"]["tempdir"] = str(folder)


def _write_lines_at_once() -> None:
    """Output appears as it is printed, even through a pipe. `python -u` would tear ranks' lines apart."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


if __name__ == "__main__":
    main(JobSpec.from_arguments(sys.argv[1:]))
