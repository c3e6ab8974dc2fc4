"""The program that every rank of `shardwise run` starts as: the script, with its failure reported."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from shardwise.comm import termination
from shardwise.comm.termination import mark_saves_in, wait_for_saves
from shardwise.errors import RankFailed
from shardwise.launch import early_exits, failures, saves, supervisor
from shardwise.launch.failures import Failure, format_error, is_consequence
from shardwise.launch.job import rank_environment
from shardwise.launch.script import Script

_FORWARDING = 1.0  # Seconds for mpirun to bring a traceback from another host.
_reported: list[BaseException] = []


def main(mode: str, folder_name: str, grace: str, *words: str) -> None:
    script, folder = Script.decode(list(words)), _own_folder(folder_name)
    supervisor.die_with_parent()
    _write_lines_at_once()
    _set_multiprocessing_tempdir(folder)
    mark_saves_in(folder)
    script.enter()
    if mode == "process":
        _as_process(script, folder)
    elif mode == "mpi":
        _as_mpi_rank(script, folder, float(grace))
    else:
        _as_threads(script, folder, int(mode.removeprefix("threads=")))


def _own_folder(name: str) -> Path:
    """On another host the job's folder is missing, and any user there could make one of that name."""
    with contextlib.suppress(OSError):
        if not hasattr(os, "getuid") or os.lstat(name).st_uid == os.getuid():
            return Path(name)
    return Path(os.devnull, "missing")


def _as_process(script: Script, folder: Path) -> None:
    rank = int(os.environ["RANK"])
    early_exits.mark_joining(folder, rank, int(os.environ["WORLD_SIZE"]))
    _record_crashes(folder, rank)
    if failure := _run(script, folder, rank):
        sys.exit(failure.status)


def _as_mpi_rank(script: Script, folder: Path, grace: float) -> None:
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    for name in ("RANK", "WORLD_SIZE"):  # Those of a launcher further out, which would win over mpirun's.
        os.environ.pop(name, None)

    def fail(failure: Failure) -> NoReturn:
        _report(folder, rank, failure)
        _fail_mpi_job(folder, failure, grace)

    early_exits.watch_through_mpi(rank, int(os.environ["OMPI_COMM_WORLD_SIZE"]), fail)
    # Only here is it known how many cores this host has, and how many ranks share them.
    os.environ.update(rank_environment(int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])))
    _record_crashes(folder, rank)
    if failure := _run(script, folder, rank):
        _fail_mpi_job(folder, failure, grace)


def _fail_mpi_job(folder: Path, failure: Failure, grace: float) -> NoReturn:
    has_saved = wait_for_saves(grace)  # Once this rank is gone, mpirun kills the others.
    if folder.exists():
        time.sleep(3 * failures.SETTLE)  # The launcher ends the job, without mpirun's commentary.
    else:
        if not has_saved:
            saves.say_unfinished()
        time.sleep(_FORWARDING)  # Once this rank is gone, a peer's abort may end the job at once.
    # A normal exit would wait in MPI_Finalize for ranks that are waiting for this one.
    _exit_now(failure.status)


def _as_threads(script: Script, folder: Path, ranks: int) -> None:
    from shardwise.launch.spawn import spawn

    def run_rank(rank: int) -> None:
        if failure := _run(script, folder, rank, is_main=rank == 0):
            raise RankFailed(failure.describe())  # Frees the other ranks.

    # KeyboardInterrupt reaches only the main thread, which is none of the ranks.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    termination.install_handler()
    termination.defer_signals()
    _record_crashes(folder, 0)
    try:
        spawn(lambda comm: run_rank(comm.rank), ranks, backend="threads")
    except BaseException:
        if not failures.read_reports(folder):
            raise
        sys.exit(1)


def _run(script: Script, folder: Path, rank: int, is_main: bool = True) -> Failure | None:
    """Runs the script. If it fails, reports that and returns it."""
    pid = os.getpid()
    try:
        module, code = script.load()
        if is_main:
            # The second is the name under which multiprocessing's children send back the script's objects.
            sys.modules["__main__"] = sys.modules["__mp_main__"] = module
        exec(code, vars(module))
    except BaseException as error:
        if os.getpid() != pid:
            raise  # In a process that the script forked, which is no rank.
        failure = _failure(rank, error)
        if failure is not None:
            _report(folder, rank, failure)
            if not isinstance(error, SystemExit):
                _reported.append(error)
                sys.last_value = error  # As Python sets it. Exit handlers then wait for no other rank.
                from_script = error.__traceback__ and error.__traceback__.tb_next
                sys.excepthook(type(error), error.with_traceback(from_script), from_script)
        return failure
    return None


def _failure(rank: int, error: BaseException) -> Failure | None:
    who, consequence = f"Rank {rank}", is_consequence(error)
    if not isinstance(error, SystemExit):
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        return Failure(who, "failed", status, format_error(error), consequence)
    if error.code is None or error.code == 0:
        return None
    if isinstance(error.code, int):
        return Failure(who, f"exited with status {error.code}", error.code % 256 or 1, "", consequence)
    return Failure(who, "exited", 1, str(error.code), consequence)


def _report(folder: Path, rank: int, failure: Failure) -> None:
    try:
        failures.leave_report(folder, rank, failure)
    except OSError:
        # The launcher is on another host, or the disk is full. Let the root cause speak first.
        time.sleep(failures.SETTLE if failure.consequence else 0)
        os.write(2, f"{failure.describe(name_host=True)}\n".encode(errors="backslashreplace"))


def _excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Hooks that the script adds, such as an error tracker's, still run, and end here in silence."""
    if error not in _reported:
        sys.__excepthook__(kind, error, traceback)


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


def _exit_now(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    sys.excepthook = _excepthook
    main(*sys.argv[1:])
