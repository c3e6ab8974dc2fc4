"""`run.summary()`, and collectives in the profiler. Times are compared only with naps that dwarf the work."""

import dataclasses
import json
import subprocess
import sys
import time
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardwise as sw
from tests.comm.test_conformance import with_device_transport_on_gloo
from tests.crew import on
from tests.training.models import Net, rows, squared_error
from tests.training.test_memory import MODEL, TABLE, WIDTH, loss_fn, stack

NAP = 0.1
STEPS = 3


class Sleepy:
    def __init__(self, count, seconds):
        self.rows, self.seconds = rows(count), seconds

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.rows[index]


def start(strategy="ddp", **options):
    model = Net(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return sw.distribute(model, optimizer, strategy, **options), model, optimizer


def train(run, model, optimizer, batches, *, plain=False):
    for batch in batches:
        if plain:
            squared_error(model, batch).backward()
        else:
            run.backward(squared_error, batch)
        optimizer.step()
        optimizer.zero_grad()


def batches_of(count, device="cpu"):
    return [[each.to(device) for each in batch] for batch in DataLoader(rows(2 * count), 2)]


def alone(script):
    return sw.spawn(script, 1, "threads")[0]


def longer_naps():
    """Load adds the same to a step whatever the nap, so a longer one outgrows it. A fault in the books
    grows with the nap, and fails at every length."""
    yield from (NAP * 4**power for power in range(4))
    pytest.fail("However long one rank naps, the summary does not show that the other waits for it.")


def waits_for(quick, slow, nap):
    """Whether the nap shows as the quick rank's waiting: not as its work, nor as the other's waiting."""
    elsewhere = max(quick.compute_seconds + quick.data_seconds, slow.waiting_seconds)
    return quick.waiting_seconds > nap / 2 > elsewhere


@pytest.mark.slow
@on(["shm", "gloo"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3", "pp=2"])
def test_the_others_wait_for_a_slow_rank(crew, strategy):
    def script(comm, nap):
        run, model, optimizer = start(strategy)
        with run:
            optimizer.register_step_pre_hook(lambda *_: time.sleep(nap * comm.rank))
            train(run, model, optimizer, run.batches(rows(4 * STEPS), 4))
            return run.summary()

    for nap in longer_naps():
        summary, again = crew.run(script, nap)
        quick, slow = summary.ranks
        assert summary == again
        assert slow.compute_seconds >= nap
        if waits_for(quick, slow, nap):
            break
    assert (summary.steps, summary.slowest_rank) == (STEPS, 1)
    assert slow.step_seconds == slow.compute_seconds + slow.waiting_seconds + slow.data_seconds
    assert "Rank 1 is the slowest" in str(summary)


@on(["gloo"], [2])
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("ours", [False, True])
def test_a_slow_dataset_shows_as_data(crew, ours, plain):
    def script(comm, nap):
        run, model, optimizer = start()
        with run:
            dataset = Sleepy(2 * (STEPS + 1), nap * (comm.rank == 0))
            batches = run.batches(dataset, 2, workers=0) if ours else DataLoader(dataset, 1)
            train(
                run, model, optimizer, (b for _, b in zip(range(STEPS), batches, strict=False)), plain=plain
            )
            return run.summary()

    for nap in longer_naps():
        summary = crew.run(script, nap)[0]
        slow, quick = summary.ranks
        assert slow.data_seconds >= nap
        if waits_for(quick, slow, nap):
            break
    assert (summary.steps, summary.slowest_rank) == (STEPS, 0)


def test_the_first_step_and_what_is_no_step_are_left_out(tmp_path, monkeypatch):
    naps = []  # They alone move the clock.
    monkeypatch.setattr("shardwise.run.summary.time", types.SimpleNamespace(perf_counter=lambda: sum(naps)))

    class Slow:
        def state_dict(self):
            naps.append(60)
            return {}

        def load_state_dict(self, state):
            pass

    def slowly(model, batch):
        naps.append(60)
        return squared_error(model, batch)

    def script(comm):
        run, model, optimizer = start()
        (batch,) = batches_of(1)
        with run:
            run.backward(slowly, batch)
            optimizer.step()
            run.evaluate(slowly, [batch])
            run.save(tmp_path, {"slow": Slow()})
            with run.gathered():
                naps.append(60)
                run.evaluate(squared_error, [batch])
            with torch.no_grad():
                slowly(model.eval(), batch)
            naps.append(1)
            train(run, model.train(), optimizer, [batch])
            return run.summary()

    summary = alone(script)
    assert (summary.first_step_seconds, summary.step_seconds) == (60, 1)
    assert (summary.steps, summary.slowest_rank, summary.waiting_seconds, summary.bytes_sent) == (2, 0, 0, 0)


def accumulating(run, model, batch, optimizers):
    for _ in range(2):
        squared_error(model, batch).backward()
    for optimizer in optimizers:
        optimizer.step()


def through_parts(run, model, batch, optimizers):
    model.head(model.stem(batch[0])).sum().backward()
    for optimizer in optimizers:
        optimizer.step()


def by_hand(run, model, batch, optimizers):
    run.backward(squared_error, batch)


def with_closure(run, model, batch, optimizers):
    optimizers[0].step(lambda: [run.backward(squared_error, batch) for _ in range(2)])


@pytest.mark.parametrize("step", [accumulating, through_parts, by_hand, with_closure])
def test_steps_are_counted_in_any_loop(step):
    def script(comm):
        model = Net(1)
        with sw.distribute(model) as run:
            optimizers = [torch.optim.Adam(part.parameters()) for part in (model.stem, model.head)]
            for batch in batches_of(STEPS):
                step(run, model, batch, optimizers)
                model.zero_grad()
            return run.summary()

    summary = alone(script)
    assert summary.steps == STEPS
    assert summary.compute_seconds > 0
    assert summary.memory.gradients > 0
    assert (summary.memory.optimizer_state > 0) == (step is not by_hand)


def measure(comm, strategy):
    model = stack()
    model.register_buffer("table", torch.ones(10), persistent=False)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), torch.ones(2, WIDTH)
    with sw.distribute(model, optimizer, strategy) as run:
        before = run.summary()
        for _ in range(2):
            run.evaluate(loss_fn, [batch])
            sent = run.comm.bytes_sent
            run.backward(loss_fn, batch)
            optimizer.step()
            optimizer.zero_grad()
        return before, run.comm.bytes_sent - sent, run.summary()


@on(["shm", "gloo"], [2])
@pytest.mark.parametrize("strategy", [*TABLE, "pp=2"])
def test_memory_and_traffic(crew, strategy):
    parameters, gradients, state = TABLE.get(strategy, (True, True, True))
    parameters |= crew.backend == "shm" and strategy != "ddp"
    expected = [MODEL // 2 if sharded else MODEL for sharded in (parameters, gradients, state)]
    for rank, (before, sent, summary) in enumerate(crew.run(measure, strategy)):
        assert (before.steps, before.slowest_rank, before.memory.gradients) == (0, None, 0)
        assert str(before).startswith("No step yet.")
        own = summary.ranks[rank]
        *kinds, peak = dataclasses.astuple(own.memory)
        assert kinds == [*expected, 40]
        assert peak > sum(kinds)
        assert 0 < own.bytes_per_step == sent < own.bytes_sent


@on(["gloo"], [2])
def test_deferred_gradients_count_whole(crew):
    def script(comm):
        with sw.distribute(stack(), strategy="zero3") as run:
            with run.no_sync():
                run.backward(loss_fn, torch.ones(1, WIDTH))
            run.backward(loss_fn, torch.ones(1, WIDTH))
            return run.summary().memory.gradients

    assert crew.run(script) == [MODEL, MODEL]


def test_as_data_and_as_a_table():
    def script(comm):
        run, model, optimizer = start()
        with run:
            train(run, model, optimizer, batches_of(1))
            return run.summary()

    one = alone(script)
    assert one.step_seconds == pytest.approx(one.first_step_seconds)
    assert json.loads(json.dumps(one.to_dict())) == one.to_dict()
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.steps = 0

    ranks = [dataclasses.replace(one.ranks[0], data_seconds=rank * 7 % 10) for rank in range(10)]
    headline, columns, *lines = str(sw.Summary.of(ranks)).splitlines()
    assert headline == "1 step. Rank 7 is the slowest."
    assert columns.split() == ["rank", "0", "rank", "7", "all", "ranks"]
    assert lines[3].split() == ["data", "0.0", "ms", "9.00", "s", "4.50", "s"]


def test_one_rank_alone_gets_a_mismatch():
    def script(comm):
        run, model, optimizer = start()
        with pytest.raises(sw.CollectiveMismatch, match=r"summary\(\) at test_summary.py"):
            run.summary() if comm.rank == 0 else train(run, model, optimizer, batches_of(1))

    sw.spawn(script, 2, "threads", timeout=60)


def traced(comm, device="cpu"):
    """The profiler comes after the thread that serves background calls, and so does not follow it."""
    tensor, after, before = torch.ones(4, device=device), (comm.rank + 1) % 2, (comm.rank - 1) % 2
    comm.all_reduce(tensor, async_op=True).wait()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        comm.all_reduce(tensor)
        comm.broadcast(tensor.view(2, 2))
        comm.all_gather(tensor.new_empty(4 * comm.world_size), tensor, async_op=True).wait()
        comm.exchange(None)
        if comm.world_size == 2:
            comm.recv(tensor, before) if comm.rank else comm.send(tensor, after)
    names = [event.name for event in profiler.events() if event.name.startswith("shardwise::")]
    assert [name.removeprefix("shardwise::") for name in names] == [
        "all_reduce(float32[4])",
        "broadcast(float32[2, 2], root=0)",
        "start all_gather(float32[4])",
        "wait for all_gather(float32[4])",
        "meet for exchange()",
        *["recv(src=0, tag=0)" if comm.rank else "send(dst=1, tag=0)"][: comm.world_size == 2],
    ]


@on(["shm", "gloo"], [2])
def test_collectives_show_in_the_profiler(crew):
    crew.run(traced)


@on(["gloo"], [2])
def test_the_device_engine_shows_in_the_profiler(crew):
    def script(comm):
        with with_device_transport_on_gloo(comm) as inner:
            traced(inner)

    crew.run(script)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@on(["nccl"], [max(1, min(2, torch.cuda.device_count()))])
def test_cuda_figures_are_the_gpus_own(crew):
    """The host runs far ahead of the GPU, and then naps in the loader while the GPU is still busy."""

    def script(comm):
        traced(comm, comm.device)
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        with sw.distribute(model, optimizer, "ddp") as run:
            batch = torch.ones(8192, 4096, device=run.device)
            for step in range(24):
                if step == 1:
                    torch.cuda.synchronize()
                    started = time.perf_counter()
                time.sleep(0.005)
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.cuda.synchronize()
            return (time.perf_counter() - started) / 23, run.summary()

    seconds, summary = crew.run(script)[0]
    assert summary.steps == 24
    assert summary.step_seconds == pytest.approx(seconds, rel=0.5)
    assert summary.data_seconds < 0.005 < summary.compute_seconds
    assert summary.memory.peak > summary.memory.parameters + summary.memory.gradients


@pytest.mark.slow
def test_run_imports_no_planner():
    code = "import sys; from shardwise import Run; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    unwanted = {"shardwise.planner", "shardwise.rules", "shardwise.graph", "highspy", "tensorboard"}
    assert not unwanted & set(loaded.split())


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (
            "zero3",
            ["unshard 2 parameters, from weight", "reshard group 0", "reduce 2 gradients, from weight"],
        ),
        ("tp=2", ["capture the step", "reduce ", "aten.sort.default cannot run on shards"]),
    ],
)
def test_the_log_tells_what_a_step_does(caplog, strategy, expected):
    def script(_):
        with sw.distribute(model := torch.nn.Linear(4, 4), strategy=strategy) as run:
            run.backward(lambda model, x: model(x).square().mean(), torch.ones(2, 4))
            model.weight.detach().sort()

    with caplog.at_level("DEBUG", "shardwise"):
        sw.spawn(script, 2, "threads", timeout=60)

    assert [text for text in expected if text not in caplog.text] == []
