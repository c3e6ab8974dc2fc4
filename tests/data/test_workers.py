import gc
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import shardwise as sw
from tests.data.helpers import Stream, batches, joined, lists, on_ranks


class Made:
    def __init__(self, make, size=12):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def from_own_seed(index):
    torch.manual_seed(index)
    return torch.rand(()).item()


DRAWS = {
    "torch": lambda _: (
        torch.rand(()).item() + torch.empty(()).uniform_().item() + torch.randn_like(torch.ones(())).item()
    ),
    "dropout": lambda _: torch.nn.functional.dropout(torch.arange(1.0, 99).sqrt()).sum().item(),
    "random": lambda _: random.random(),
    "numpy": lambda _: np.random.rand(),
}


def draws_by_sample(comm, name, batch_size, workers, seed=0):
    dataset = Subset(
        Made(lambda index: torch.tensor([index, DRAWS[name](index)], dtype=torch.float64)), range(12)
    )
    source = batches(dataset, batch_size, comm, shuffle=True, workers=workers, seed=seed)
    return [[row for batch in lists(source) for row in batch] for _ in range(2)]


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_depend_only_on_seed_epoch_and_sample(name):
    states = [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()]
    expected = [dict(epoch) for epoch in draws_by_sample(None, name, 12, 0)]
    assert len({draw for epoch in expected for draw in epoch.values()}) == 24
    assert [dict(epoch) for epoch in draws_by_sample(None, name, 12, 0, seed=1)] != expected
    assert [dict(epoch) for epoch in draws_by_sample(None, name, 5, None)] == expected
    assert states == [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()]
    first, second = on_ranks(2, lambda comm: draws_by_sample(comm, name, 3, None))
    assert [dict(a + b) for a, b in zip(first, second, strict=True)] == expected


@pytest.mark.parametrize("name", DRAWS)
def test_a_random_stream_is_the_same_on_all_ranks(name):
    def read(comm):
        return lists(batches((DRAWS[name](None) for _ in range(30)), 3, comm))

    assert joined(on_ranks(2, read)) == read(None)


def test_own_datasets_get_other_numbers_on_each_rank():
    first, second = on_ranks(2, lambda comm: lists(batches(Made(DRAWS["torch"]), 2, comm, sharded=True)))
    assert not {row[0] for row in first} & {row[0] for row in second}


def test_a_dataset_that_seeds_itself_keeps_its_numbers():
    with pytest.warns(sw.ShardwiseWarning, match="without workers"):
        assert lists(batches(Made(from_own_seed), 1, workers=2)) == [[from_own_seed(i)] for i in range(12)]


LATE = {name: DRAWS[name] for name in ("dropout", "random", "numpy")} | {
    "beta": lambda _: torch.distributions.Beta(0.4, 0.4).sample().item()
}


def late(name):
    return lambda index: LATE[name](index) if index in (7, 30) else 0.0


def global_states():
    return [
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    ]


@pytest.mark.filterwarnings("ignore:.*without workers")
@pytest.mark.parametrize("workers", [None, 3])
@pytest.mark.parametrize("name", LATE)
def test_a_dataset_that_first_draws_in_a_later_batch_is_seeded_all_the_same(name, workers):
    dataset, states = Made(late(name), 40), global_states()
    assert lists(batches(dataset, 2, workers=workers)) == lists(batches(dataset, 2, workers=0))
    assert global_states() == states


@pytest.mark.parametrize("name", LATE)
def test_a_stream_that_first_draws_in_a_later_batch_is_refused(name):
    with pytest.raises(sw.UsageError, match=r"after its first batch.* workers=0"):
        list(batches(map(late(name), range(40)), 2))


def test_a_late_draw_that_may_have_changed_the_scripts_numbers_is_refused():
    with pytest.raises(sw.UsageError, match="workers=0"):
        [np.random.rand() for _ in batches(Made(lambda index: np.random.rand() if index else 0.0), 1)]
    with pytest.raises(sw.UsageError, match="workers=0"):
        list(batches(Made(lambda index: from_own_seed(10**9 + index) if index else 0.0), 1))


@pytest.mark.parametrize(
    ("is_stream", "every", "workers", "uses_threads"),
    [
        (False, 1, None, False),
        (False, 1000, None, True),
        (False, 1, 1, True),
        (True, 1000, None, False),
        (True, 1, 1, True),
    ],
)
def test_a_script_that_draws_keeps_its_numbers(is_stream, every, workers, uses_threads):
    def make(index):
        return torch.tensor([index, threading.current_thread() is not threading.main_thread()])

    np.random.seed(0)
    source = batches(map(make, range(60)) if is_stream else Made(make, 60), 1, workers=workers)
    rows, numbers = [], []
    for step, batch in enumerate(source):
        rows += batch.tolist()
        numbers += [] if step % every else [np.random.rand()]
    assert numbers == np.random.RandomState(0).rand(len(numbers)).tolist()
    assert ([index for index, _ in rows], rows[-1][1]) == (list(range(60)), uses_threads)


def test_threads_stay_on_in_a_training_loop():
    def make(index):
        return torch.full((2,), float(threading.current_thread() is not threading.main_thread()))

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    with sw.distribute(model) as run:
        seen = []
        for batch in run.batches(Made(make), 2):
            run.backward(lambda model, rows: model(rows).mean(), batch)
            seen.append(batch.max().item())
    assert seen == [0, 1, 1, 1, 1, 1]


def test_threads_draw_beside_the_script_without_disturbing_it():
    expected = lists(batches(Made(DRAWS["torch"], 200), 2, workers=0))
    torch.manual_seed(0)
    own = [torch.rand(50) for _ in expected]
    torch.manual_seed(0)
    for batch, rows, numbers in zip(
        batches(Made(DRAWS["torch"], 200), 2, workers=3), expected, own, strict=True
    ):
        assert batch.tolist() == rows
        assert torch.equal(torch.rand(50), numbers)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_processes_keep_their_own_seeds():
    loader = DataLoader(Made(DRAWS["torch"]), 2, num_workers=2)
    assert len(set(torch.cat(list(batches(loader, 2, sharded=True))).tolist())) == 12


@pytest.mark.parametrize("is_stream", [False, True])
def test_batches_are_read_ahead_but_not_far(is_stream):
    reads, third = [], threading.Event()

    def make(index):
        reads.append(index)
        if index == 2:
            third.set()
        return DRAWS["torch"](index)

    source = batches(Stream(map(make, range(99))) if is_stream else Made(make, 99), 1)
    next(iter(source))
    assert third.wait(60)
    time.sleep(0.05)
    assert len(reads) <= 5


def test_workers_read_at_once_only_when_asked():
    meeting, inside = threading.Barrier(3, timeout=60), threading.Lock()
    assert len(lists(batches(Made(lambda index: index and meeting.wait(), 4), 1, workers=3))) == 4

    def alone(index):
        assert inside.acquire(blocking=False)
        time.sleep(0.002)
        inside.release()
        return index

    dataset = Made(alone)
    assert all(a == b for a, b in zip(batches(dataset, 1), batches(dataset, 1), strict=True))


def test_threads_end_with_their_batches_and_leave_torch_its_cores():
    before, cores = set(threading.enumerate()), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        source = batches(Made(lambda _: torch.get_num_threads(), 99), 1, workers=2)
        assert [next(iter(source)).item() for _ in range(3)] == [2, 1, 1]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(cores)
    started = set(threading.enumerate()) - before
    del source
    gc.collect()
    for thread in started:
        thread.join(60)
    assert started
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.full
def test_a_stream_that_waits_for_data_does_not_keep_the_process_from_ending():
    script = """
import threading
from shardwise.data import workers
from tests.data.helpers import batches

def stream():
    yield from range(2)
    waiting.set()
    threading.Event().wait()

workers._EXIT_TIMEOUT, waiting = 0.1, threading.Event()
next(iter(source := batches(stream(), 1)))
waiting.wait()
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=120)
