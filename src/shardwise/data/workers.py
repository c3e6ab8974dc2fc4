"""Prefetches batches, on threads where that is safe, and gives each sample random numbers of its own.

The generators of torch, NumPy and `random` belong to the whole process. On the script's thread they can be
seeded for each sample, and then restored. A background thread cannot do that while the script draws
from them too. There, torch's random functions are handed a private generator, which gives the same numbers.

[Note: global generators] A thread cannot seed NumPy's or Python's global generator for each sample, and the
user's code may begin to use one at any sample. So while threads run such code, the generators must stand
still. If one has moved, either the script or a thread drew. The batches that are not yet handed out are then
read again on the script's thread, which is right in both cases, and shows which of the two it was. A stream's
batches cannot be read again. It stays on the script's thread from then on, and is refused if it draws there.
"""

import atexit
import collections
import concurrent.futures
import functools
import itertools
import os
import queue
import random
import re
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from shardwise._torch.loading import compute_serially
from shardwise._utils import rng
from shardwise.errors import ShardwiseWarning, UsageError

# --- Seeding each sample ---


_FUNCTIONS = (
    "bernoulli multinomial normal poisson rand rand_like randint randint_like randn randn_like randperm"
)
_METHODS = (
    "bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_ uniform_"
)
_TAKE_A_GENERATOR = {getattr(torch, name) for name in _FUNCTIONS.split()} | {
    getattr(torch.Tensor, name) for name in _METHODS.split()
}
# These draw too, but from the global generator: dropout, torch.nn.init, and those behind torch.distributions.
_UNSEEDED = re.compile(r"dropout|rrelu|gumbel_softmax|standard_gamma|dirichlet|binomial|(uniform|normal)_$")

_global_rng_lock = threading.RLock()  # Ranks may be threads of one process.


def _renew_lock() -> None:
    """A DataLoader's worker may be forked while another rank's thread holds it."""
    global _global_rng_lock
    _global_rng_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class _UnseededDraw(BaseException):
    """Stops a thread before it draws from the script's generator. `except Exception` does not catch it."""


class _GlobalStates:
    """NumPy's and Python's global generators and the dataset's own as they are, and the seed of torch's."""

    def __init__(self, own: Iterable[rng.Generator]) -> None:
        with _global_rng_lock:
            self._others = rng.RngSnapshot([*rng.PYTHON_AND_NUMPY, *own])
            self._torch_seed = rng.cpu_generator().initial_seed()

    def have_moved(self) -> bool:
        with _global_rng_lock:
            return bool(self._others.moved()) or self.was_torch_seeded()

    def was_torch_seeded(self) -> bool:
        with _global_rng_lock:
            return rng.cpu_generator().initial_seed() != self._torch_seed

    def restore(self) -> None:
        """Not torch's, from which the script draws all the time."""
        with _global_rng_lock:
            self._others.restore()


class Seeding(TorchFunctionMode):
    """A context for a background thread, in which `call` seeds torch's random functions."""

    def __init__(self, key: object) -> None:
        super().__init__()
        self.drew = False
        """Whether any call has drawn a random number."""
        self._key, self._process = key, os.getpid()
        self._generator = torch.Generator()

    def call(self, sample: object, function: Callable[..., Any], *args: Any) -> Any:
        self._generator.manual_seed(self._seed(sample))
        return function(*args)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_seeded = func in _TAKE_A_GENERATOR
        draws = (is_seeded or _is_unseeded(func, args, kwargs)) and _uses_cpu_generator(args, kwargs)
        # A DataLoader's forked workers inherit the mode, and must keep the seeds that it gives them.
        if draws and os.getpid() == self._process:
            if is_seeded:
                self.drew = True
                return self._draw(func, args, kwargs)
            self._before_unseeded_draw()
        return func(*args, **kwargs)

    def _before_unseeded_draw(self) -> None:
        raise _UnseededDraw

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs | {"generator": self._generator})

    def _seed(self, sample: object) -> int:
        return rng.seed_from(f"{self._key} {sample}")


class GlobalSeeding(Seeding):
    """A context for the script's thread, in which `call` seeds the global generators and the dataset's."""

    def __init__(self, key: object, own: Mapping[rng.Generator, int] | None = None) -> None:
        super().__init__(key)
        self._own = own or {}
        self.needed = False
        """Whether any call used them in a way that would not work on a background thread."""
        self._generator = rng.cpu_generator()

    def __enter__(self) -> Self:
        _global_rng_lock.acquire()
        self._saved = rng.RngSnapshot([self._generator, *rng.PYTHON_AND_NUMPY, *self._own])
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._saved.restore()
        _global_rng_lock.release()

    def call(self, sample: object, function: Callable[..., Any], *args: Any) -> Any:
        seed = self._seed(sample)
        self._generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed >> 32)  # torch takes the low half, and has the same algorithm.
        for generator, digest in self._own.items():
            rng.seed_all([generator], seed=rng.seed_from(f"{seed} {digest}"))
        if self.needed:
            return function(*args)
        others = rng.RngSnapshot([*rng.PYTHON_AND_NUMPY, *self._own])
        self._expected = rng.RngSnapshot([self._generator])
        try:
            return function(*args)
        finally:
            if others.moved() or self._expected.moved():
                self.needed = self.drew = True

    def _before_unseeded_draw(self) -> None:
        self.needed = self.drew = True

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.needed = self.needed or bool(self._expected.moved())  # As after `torch.manual_seed`.
        result = func(*args, **kwargs)
        self._expected = rng.RngSnapshot([self._generator])
        return result


def _is_unseeded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not _UNSEEDED.search(getattr(func, "__name__", "")):
        return False
    is_off = kwargs.get("training", kwargs.get("train")) is False or any(each is False for each in args[2:3])
    return not is_off and kwargs.get("p") != 0


def _uses_cpu_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    devices = (arg.device for arg in args if isinstance(arg, torch.Tensor))
    device = kwargs.get("device") or next(devices, "cpu")
    return kwargs.get("generator") is None and torch.device(device).type == "cpu"


# --- The thread pool ---

T = TypeVar("T")

_EXIT_TIMEOUT = 10.0  # Seconds.
_pools: weakref.WeakSet["_DaemonPool"] = weakref.WeakSet()


class _DaemonPool:
    """Threads that cannot keep a process from ending.

    Python waits without limit for a ThreadPoolExecutor's, and a stream that is prefetched may wait for ever.
    """

    def __init__(self, threads: int, prepare: Callable[[], None]) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._is_closed = False
        self.threads = [
            threading.Thread(target=self._work, args=(prepare,), name="shardwise-data", daemon=True)
            for _ in range(threads)
        ]
        for thread in self.threads:
            thread.start()
        _pools.add(self)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self._is_closed:
            future.cancel()
        self._tasks.put((future, task))
        return future

    def close(self) -> None:
        """Cancels the tasks that have not begun, and does not wait for the others."""
        self._is_closed = True
        for _ in self.threads:
            self._tasks.put(None)

    def _work(self, prepare: Callable[[], None]) -> None:
        prepare_once = functools.cache(prepare)  # If it fails, that is each task's error.
        for future, task in iter(self._tasks.get, None):
            if self._is_closed:
                future.cancel()
                continue
            try:
                prepare_once()
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
            del future, task  # Or an idle thread would keep a batch in memory.


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process, so tasks may finish."""
    pools, deadline = list(_pools), time.monotonic() + _EXIT_TIMEOUT
    for pool in pools:
        pool.close()
    for thread in (thread for pool in pools for thread in pool.threads):
        thread.join(max(0.0, deadline - time.monotonic()))


# --- Prefetching ---

Task = Callable[[Seeding], T]

user_code_lock = threading.RLock()
"""Held around code that is not known to be safe on threads, such as a dataset that seeks in an open file."""

_QUIET_BATCHES = 16  # Without a draw, before threads start again. It doubles each time that they must stop.


class Workers:
    """The first batch is read on the script's thread. It shows whether the others must be, too.

    Args:
        own_generators: The dataset's, which are treated as NumPy's global one is.
        watches: Whether the tasks run the user's code, which may use a global generator.
        can_repeat: Whether a task may run twice. A stream's may not.
    """

    def __init__(
        self,
        threads: int,
        device: torch.device,
        own_generators: Mapping[rng.Generator, int],
        *,
        asked_for: bool,
        watches: bool,
        can_repeat: bool,
    ) -> None:
        self.own_generators = own_generators
        self._threads, self._device, self._asked_for = threads, device, asked_for
        self._watches, self._can_repeat = watches, can_repeat
        self._inline_batches = 1  # How many more batches are read on the script's thread.
        self._quiet_batches = _QUIET_BATCHES
        self._script_drew = self._thread_drew = self._has_warned = False
        self._is_unexplained = False  # A generator moved while a thread read a stream.

    def run(self, tasks: Iterator[Task[T]], key: object, ahead: int) -> Generator[T, None, None]:
        """The tasks' results, in order. `ahead` of them are kept ready, beside those that are running."""
        while True:
            ready = []
            while self._inline_batches or not self._threads:
                if (task := next(tasks, None)) is None:
                    return
                ready = [self._run_inline(task, key)]
                if self._inline_batches or not self._threads:
                    yield from self._yield_watching(ready)
            if not (yield from self._prefetch(ready, tasks, key, ahead)):
                return

    def _run_inline(self, task: Task[T], key: object, seeding: GlobalSeeding | None = None) -> T:
        seeding = seeding or GlobalSeeding(key, self.own_generators)
        result = task(seeding)
        self._inline_batches = max(0, self._inline_batches - 1)
        if seeding.needed and self._is_unexplained:
            raise _late_draw()
        if seeding.needed and self._threads:
            self._threads = 0
            if self._asked_for:
                warnings.warn(
                    "The dataset or collate_fn uses a global random generator, which threads cannot seed for "
                    "each sample, so it is read without workers. Draw from torch.rand and its kin instead.",
                    ShardwiseWarning,
                    stacklevel=2,
                )
        return result

    def _yield_watching(self, ready: list[T]) -> Iterator[T]:
        """With no thread running, a generator that moves meanwhile is the script's doing."""
        while ready:
            states = (
                _GlobalStates(self.own_generators)
                if self._watches and (self._threads or self._thread_drew)
                else None
            )
            yield ready.pop(0)
            if states and states.have_moved():
                self._note_draw_by_script()

    def _prefetch(
        self, ready: list[T], tasks: Iterator[Task[T]], key: object, ahead: int
    ) -> Generator[T, None, bool]:
        """Returns whether the threads had to stop before the last task."""
        states = _GlobalStates(self.own_generators) if self._watches else None
        pool = _DaemonPool(self._threads, functools.partial(_prepare_thread, self._device))
        started = ((task, pool.submit(functools.partial(task, Seeding(key)))) for task in tasks)
        try:
            pending = collections.deque(itertools.islice(started, self._threads + ahead))
            while ready:
                yield ready.pop()
            while pending:
                if isinstance(pending[0][1].exception(), _UnseededDraw) or (states and states.have_moved()):
                    break
                pending[0][1].result()
                pending.extend(itertools.islice(started, 1))
                yield pending.popleft()[1].result()
            else:
                return False
            if self._can_repeat:
                concurrent.futures.wait([future for _, future in pending])
                yield from self._repeat([task for task, _ in pending], key, states)
            else:
                self._is_unexplained = True
                self._threads = self._threads if self._asked_for else 0
                while pending:
                    if isinstance(pending[0][1].exception(), _UnseededDraw):
                        raise _late_draw()
                    yield pending.popleft()[1].result()
            self._inline_batches = self._quiet_batches
            self._quiet_batches *= 2
            if self._asked_for and self._threads:  # With workers=, threads go on beside a script that draws.
                self._watches = False
            return True
        finally:
            pool.close()

    def _repeat(self, tasks: list[Task[T]], key: object, states: _GlobalStates | None) -> Iterator[T]:
        """Reads all of them before the script goes on, so that it finds its generators as it left them."""
        ready, failure = [], None
        seedings = [GlobalSeeding(key, self.own_generators) for _ in tasks]
        for task, seeding in zip(tasks, seedings, strict=True):
            try:
                ready.append(self._run_inline(task, key, seeding))
            except Exception as error:  # It waits until its batch is due.
                failure = error
                break
        if states and states.have_moved():
            if not any(seeding.needed for seeding in seedings):
                self._note_draw_by_script()
            elif self._script_drew or states.was_torch_seeded():
                raise _late_draw()
            else:
                states.restore()
                self._thread_drew = True
        yield from self._yield_watching(ready)
        if failure:
            raise failure

    def _note_draw_by_script(self) -> None:
        if self._thread_drew:  # Then the two may have drawn at once, and taken each other's numbers.
            raise _late_draw()
        is_regular = self._script_drew and self._inline_batches
        self._script_drew, self._inline_batches = True, self._quiet_batches
        if is_regular and self._threads > 1 and not (self._asked_for or self._has_warned):
            self._has_warned = True
            warnings.warn(
                "The script uses NumPy's or Python's global random generator between batches, so data is "
                "read without threads, which is slower. Give the script a generator of its own, or if the "
                f"transform and collate_fn never use those, pass workers={self._threads}.",
                ShardwiseWarning,
                stacklevel=2,
            )


def _late_draw() -> UsageError:
    return UsageError(
        "The dataset or collate_fn began to use a global random generator after its first batch, while it "
        "was read on a thread. Its random numbers, or the script's, would then differ between ranks and "
        "runs. Pass workers=0, or draw from torch.rand and its kin."
    )


def _prepare_thread(device: torch.device) -> None:
    compute_serially()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Or pinning would open a context on the first GPU.
