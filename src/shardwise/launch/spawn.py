"""Calls a function on several ranks, as threads or as processes, and collects what it returns.

Processes are a job like those of `shardwise run`, whose script is this module. The function goes to them
through the job's folder, and each rank's result or exception comes back the same way.
"""

import contextlib
import io
import marshal
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from shardwise._torch.operators import create_overloads
from shardwise._torch.threads import isolated
from shardwise._utils.arguments import check_callable
from shardwise._utils.files import atomic_write
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.addresses import LOOPBACK
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import check_request, connect
from shardwise.comm.job import Job, serve_store
from shardwise.comm.launchers import launched
from shardwise.comm.world import acting_as, current_world
from shardwise.errors import RankFailed, RankLost, UsageError
from shardwise.launch.failures import Failure
from shardwise.launch.job import JobSpec, Script, loopback_environment
from shardwise.launch.mpirun import start_mpirun
from shardwise.launch.ranks import (
    RankProcesses,
    await_saves,
    is_alive,
    kill_all,
    report_unfinished_saves,
    wait_until,
)

T = TypeVar("T")

_NOTICE_SECONDS = 5.0
"""After one rank fails, how long the others have to notice and end by themselves."""
_MORE_TIME = "To wait for it however long it takes, use the run in a `with` block."
_MPIRUN = -1  # Stands for a rank in `RankProcesses`.


def spawn(
    fn: Callable[[Communicator], T],
    ranks: int,
    backend: str | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[T]:
    """Calls `fn(comm)` on each of `ranks` ranks, and returns the results in rank order.

    With `backend="threads"` the ranks are threads of this process. Otherwise they are new processes, and
    `fn` and its results are pickled; closures and functions from a notebook will do. If a rank raises,
    the others are freed and its exception is raised here.
    """
    if not isinstance(ranks, int) or ranks < 1:
        raise UsageError(f"spawn needs a number of ranks, one or more, not {ranks!r}.")
    check_callable("spawn", fn, "comm")
    check_request(backend, timeout)
    if backend == "threads":
        return _in_threads(fn, ranks, timeout)
    return _in_processes(fn, ranks, backend, timeout)


def _root_cause(failed: dict[int, Failure]) -> int:
    return min(failed, key=lambda rank: failed[rank].order)


@contextlib.contextmanager
def _naming_rank(rank: int) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise RankLost(f"rank {rank} called sys.exit({error.code!r}). Return a result instead.") from None
    except BaseException as error:
        error.add_note(f"(raised on rank {rank})")
        raise


# --- Threads ---


def _in_threads(fn: Callable[[Communicator], T], ranks: int, timeout: float) -> list[T]:
    create_overloads()
    store, random_state = dist.HashStore(), torch.get_rng_state()
    shared: dict[str, Any] = {}
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    failed: dict[int, Failure] = {}

    def run_rank(rank: int) -> None:
        try:
            with (
                _naming_rank(rank),
                isolated(random_state),
                acting_as(Job(rank, ranks, store, shared), timeout),
            ):
                results[rank] = fn(connect("threads", timeout=timeout))
        except BaseException as error:
            errors[rank] = error
            failed[rank] = Failure.of(rank, error)

    def have_ended() -> bool:
        return not any(thread.is_alive() for thread in threads)

    threads = [
        threading.Thread(target=run_rank, args=[rank], name=f"rank {rank}", daemon=True)
        for rank in range(ranks)
    ]
    for thread in threads:
        thread.start()
    wait_until(lambda: have_ended() or failed, pause=0.005)
    wait_until(have_ended, _NOTICE_SECONDS, pause=0.005)
    if failed:
        raise errors[_root_cause(failed.copy())]
    return [results[rank] for rank in range(ranks)]


# --- Processes ---


def _in_processes(fn: Callable[[Communicator], T], size: int, backend: str | None, timeout: float) -> list[T]:
    try:
        task = dumps((fn, timeout), _TaskPickler)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"spawn cannot send {fn!r} to another process: {error}. Make such objects inside the function, "
            "or use backend='threads'."
        ) from None
    with tempfile.TemporaryDirectory(prefix="shardwise-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "task").write_bytes(pickle.dumps((sys.path, task)))
        script = Script(__name__, (name,), is_module=True)
        # An empty backend overrides that of a job which the caller is itself a rank of.
        job = JobSpec(script, size, folder, backend=backend or "", caller=os.getpid())
        ranks = RankProcesses({}, folder)
        stack.callback(report_unfinished_saves, folder, _MORE_TIME)
        stack.callback(_kill, ranks, folder)
        if backend == "mpi":
            ranks.processes[_MPIRUN] = start_mpirun(job, stdin=subprocess.DEVNULL)
        else:
            store = serve_store(LOOPBACK, 0, timeout)
            for rank in range(size):
                environment = os.environ | job.environment() | _place(rank, size, store.port)
                ranks.processes[rank] = subprocess.Popen(
                    job.command(), env=environment, stdin=subprocess.DEVNULL
                )
        try:
            wait_until(lambda: _failures(ranks, folder) or not ranks.running)
            ranks.wait(_NOTICE_SECONDS)
        finally:
            await_saves(folder, job.grace)
        return _collect(ranks, job)


def _place(rank: int, size: int, port: int) -> dict[str, str]:
    """What torchrun tells a rank, for a job on loopback."""
    return {
        **loopback_environment(),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _failures(ranks: RankProcesses, folder: Path) -> dict[int, Failure]:
    """Those of the ranks that have ended, or are ending, without a result."""
    ranks.poll()
    for rank in ranks.succeeded:
        ranks.failed.setdefault(rank, Failure(f"Rank {rank}", "exited with status 0"))
    return {
        rank: failure
        for rank, failure in ranks.failed.items()
        if rank != _MPIRUN and not (folder / f"{rank}.result").exists()
    }


def _collect(ranks: RankProcesses, job: JobSpec) -> list[Any]:
    """Returns the ranks' results, or raises the error of the rank at fault."""
    if failed := _failures(ranks, job.folder):
        rank = _root_cause(failed)
        error = job.folder / f"{rank}.error"
        if error.exists():
            raise pickle.loads(error.read_bytes())
        raise RankLost(
            f"rank {rank} {failed[rank].what}. Look at its output above.\n{failed[rank].details}".rstrip()
        )
    results = [job.folder / f"{rank}.result" for rank in range(job.ranks)]
    if not all(path.exists() for path in results):
        status = ranks.processes[_MPIRUN].returncode
        raise RankLost(
            f"A rank died, and mpirun ended the job with status {status}. Its output above names the rank."
        )
    return [pickle.loads(path.read_bytes()) for path in results]


def _kill(ranks: RankProcesses, folder: Path) -> None:
    """Returns once no process of the job is left. mpirun may have exited before its ranks."""
    left = ranks.kill()
    for path in folder.glob("*.process"):
        with contextlib.suppress(psutil.NoSuchProcess):
            rank = psutil.Process(int(path.stem))
            if repr(rank.create_time()) == path.read_text():
                left.append(rank)
    kill_all(left)
    wait_until(lambda: not any(map(is_alive, left)), _NOTICE_SECONDS, pause=0.005)
    ranks.wait(_NOTICE_SECONDS)


# --- A process's side ---


def _run_task(folder: Path) -> None:
    (folder / f"{os.getpid()}.process").write_text(repr(psutil.Process().create_time()))
    sys.path[:], task = pickle.loads((folder / "task").read_bytes())
    rank = launched().rank
    try:
        with _naming_rank(rank):
            fn, timeout = _TaskUnpickler(task).load()
            with connect(timeout=timeout) as comm:
                result = fn(comm)
            # Not left to the exit handler: the caller must hear of a last save or message that fails.
            current_world(timeout).leave(finish=True)
        pickled = _dump_result(result)
    except BaseException as error:
        with atomic_write(folder / f"{rank}.error") as file:
            file.write(_dump_error(error))
        raise
    with atomic_write(folder / f"{rank}.result") as file:
        file.write(pickled)


def _dump_result(result: object) -> bytes:
    try:
        return dumps(result)
    except Exception as error:
        raise RankFailed(f"A rank's result cannot be pickled: {error}. Return plain data.") from None


def _dump_error(error: BaseException) -> bytes:
    """A traceback does not survive pickling, so it travels as a note. Nor does every exception."""
    text = "".join(traceback.format_exception(error))
    error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    try:
        pickled = dumps(error)
        pickle.loads(pickled)
    except Exception:
        return dumps(RankFailed(text))
    return pickled


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the file name of a function that it sends, and errors could not name its lines."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _TaskPickler(_Pickler):
    """Marks the globals of the caller's `__main__`. cloudpickle would give its functions a dictionary of that
    name that belongs to no module, and `torch.compile` looks their globals up in the module."""

    def persistent_id(self, value: Any) -> Any:
        script_globals = self.globals_ref.get(id(vars(sys.modules["__main__"])))
        return tuple(value.items()) if script_globals and value is script_globals else None


class _TaskUnpickler(pickle.Unpickler):
    """Makes those the globals of a new `__main__`."""

    def __init__(self, task: bytes) -> None:
        super().__init__(io.BytesIO(task))
        self._main = ModuleType("__main__")
        self._main.__spec__ = __spec__  # Without one, multiprocessing's children would run the caller's file.

    def persistent_load(self, attributes: Any) -> dict[str, Any]:
        sys.modules["__main__"] = self._main
        vars(self._main).update(attributes)
        return vars(self._main)


def dumps(value: object, pickler: type[_Pickler] = _Pickler) -> bytes:
    stream = io.BytesIO()
    pickler(stream).dump(value)
    return stream.getvalue()


if __name__ == "__main__":
    _run_task(Path(sys.argv[1]))
