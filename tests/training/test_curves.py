"""`run.log()`. Event files are read with TensorBoard's own readers, and FLOPs held to torch's counter."""

import functools
import math
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.tensorboard import SummaryWriter

import shardwise as sw
from shardwise._torch.autograd import dispatch_modes
from shardwise.cost import local
from shardwise.cost.cluster import Peaks, write_cluster
from shardwise.run import curves, flops, summary
from tests.crew import TIMEOUT, on

WORDS, WIDTH = 8, 4
SECONDS, SAMPLES, TOKENS = "perf/step_seconds", "perf/samples_per_second", "perf/tokens_per_second"
FLOPS, MFU, MEMORY = "perf/flops_per_second_per_device", "perf/mfu", "perf/peak_memory_bytes"


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.query, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout((self.query(x) @ x.mT).softmax(-1) @ x)


class Tiny(nn.Module):
    def __init__(self, dropout=0.0, reentrant=None):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks, self.reentrant = nn.ModuleList([Attention(dropout)]), reentrant

    def forward(self, ids):
        x, block = self.table(ids), self.blocks[0]
        return self.head(
            block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        )


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["input_ids"].flatten())


def text(rows=5, length=3):
    return {"input_ids": torch.arange(rows * length).view(rows, length) % WORDS}


def start(strategy="ddp", model=None, **options):
    model = model or Tiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = sw.distribute(model, optimizer, strategy, **options)

    def step(batch=None, *, plain=False, loss_fn=loss_fn):
        batch = run.split(text()) if batch is None else batch
        if plain:
            (loss := loss_fn(model, batch)).backward()
        else:
            loss = run.backward(loss_fn, batch)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return run, step


def on_threads(ranks, script):
    return sw.spawn(script, ranks, "threads", timeout=TIMEOUT)


def alone(test):
    @functools.wraps(test)
    def on_one_rank(**fixtures):
        on_threads(1, lambda _: test(**fixtures))

    return on_one_rank


def points(folder, name):
    """As TensorBoard shows them."""
    scalars = event_accumulator.EventAccumulator(str(folder)).Reload().Scalars(name)
    served = plugin_event_accumulator.EventAccumulator(str(folder)).Reload().Tensors(name)
    assert [each.step for each in served] == [each.step for each in scalars]
    return [(each.step, each.value) for each in scalars]


def flops_on_one_device(batch, model=None, loss_fn=loss_fn):
    with FlopCounterMode(display=False) as counter:
        loss_fn(model or Tiny(), batch).backward()
    return counter.get_total_flops()


def in_a_step(written, name):
    return written[name] * written[SECONDS]


@pytest.fixture
def clock(monkeypatch):
    """It moves only when the test adds to `now`."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(summary, "time", clock)
    return clock


def taking(clock, seconds):
    def slow(model, batch):
        clock.now += seconds
        return loss_fn(model, batch)

    return slow


# --- Values, and who writes them ---


@pytest.mark.parametrize("callers", [(0, 1), (0,)], ids=["all", "rank 0"])
def test_global_values_are_written_once(tmp_path, callers):
    def script(comm):
        (run, step), written = start("zero3"), []
        for _ in range(2):
            batch = run.split(text())
            values = {"loss": step(batch), "count": (batch["input_ids"] > 0).sum(), "lr": np.float32(0.5)}
            if run.rank in callers:
                written.append(run.log(values, to=None if written else tmp_path / "curves"))
        run.save(tmp_path / "ckpt")
        return written  # Nothing has closed the run.

    def resume(_):
        with start()[0] as run:
            run.load(tmp_path / "ckpt")
            run.log({"a": 1}, to=lambda _, step: steps.append(step))

    written, steps, folder = on_threads(2, script)[0], [], tmp_path / "curves"
    on_threads(1, resume)
    assert steps == [2]
    assert len(list(folder.iterdir())) == 1
    assert written[1].keys() == {"loss", "count", "lr", SECONDS, SAMPLES, TOKENS, FLOPS, MEMORY}
    assert points(folder, "count") == [(1, 13), (2, 13)]
    for name, value in written[1].items():
        assert points(folder, name)[-1] == (2, pytest.approx(value))


@pytest.mark.parametrize("options", [{"batch": "local"}, {}], ids=["local", "own loader"])
def test_own_rows_are_averaged(options):
    def script(comm):
        run, step = start(**options)
        step(text(rows=3 - run.rank), plain=True)
        return run.log({"rank": run.rank, "same": 0.1, "nan": math.nan} | ({"rare": 7} if run.rank else {}))

    first, second = on_threads(2, script)
    assert math.isnan(first.pop("nan") + second.pop("nan"))
    assert first == second
    assert (first["rank"], first["same"], first["rare"]) == (0.5, 0.1, 7)


def test_rank_0_alone_is_named_on_own_rows():
    def script(comm):
        run, step = start(batch="local")
        with pytest.raises(
            sw.CollectiveMismatch, match=r"rank 0 called log\(\) \(which every rank must call"
        ):
            step(text()) if run.rank else run.log({"loss": 1})

    on_threads(2, script)


def memory_script(comm):
    run, step = start()
    with run, mock.patch.object(curves, "peak_bytes", return_value=100 + comm.rank):
        step()
        written = run.log() if comm.rank == 0 else None
        comm.barrier()
        return written


@on(["shm"], [2])
def test_rank_0_learns_the_memory_of_the_fullest(crew):
    assert crew.run(memory_script)[0][MEMORY] == 101


@alone
def test_trackers(tmp_path):
    class Wandb:
        def log(self, data, commit=None, *, step=None):
            seen.append(("log", data, step))

    seen = []
    mlflow = types.SimpleNamespace(log_metrics=lambda metrics, step: seen.append(("metrics", metrics, step)))
    with SummaryWriter(tmp_path) as writer, start()[0] as run:
        run.log({"a": 1}, 3, to=[Wandb(), mlflow, lambda values, at: seen.append(("function", values, at))])
        assert seen == [(kind, {"a": 1}, 3) for kind in ("log", "metrics", "function")]
        run.log({"a": 2}, torch.tensor(4), to=writer)
        run.log({"a": 3}, 5)
        assert len(seen) == 3
        assert points(tmp_path, "a") == [(4, 2), (5, 3)]


@alone
def test_mistakes(tmp_path, monkeypatch):
    run, step = start()
    (tmp_path / "file").touch()
    step()
    for message, call in {
        "takes a dict": lambda: run.log(torch.ones(())),
        r"'a' has shape \[2\]. Take its mean": lambda: run.log({"a": torch.ones(2)}),
        "'a' is 'text'": lambda: run.log({"a": "text"}),
        "step must be an integer": lambda: run.log({}, "runs/exp"),
        "to= takes a folder": lambda: run.log(to=3),
        r"function of \(values, step\)": lambda: run.log(to=lambda values: None),
        "peak_flops .* Give a unit": lambda: run.log(peak_flops=312),
        "cannot write in": lambda: run.log({"a": 1}, to=tmp_path / "file"),
        "outside loss_fn": lambda: step(loss_fn=lambda model, batch: run.log()),
    }.items():
        with pytest.raises(sw.UsageError, match=message):
            call()
    monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.event_file_writer", None)
    with pytest.raises(sw.UsageError, match="needs the tensorboard extra"):
        run.log({"a": 1}, to=tmp_path)
    run.close()
    with pytest.raises(sw.UsageError, match="closed"):
        run.log()


# --- Resuming ---


@pytest.mark.parametrize("scale", [None, 10], ids=["default steps", "own steps"])
@alone
def test_a_resumed_run_replaces_the_points_after_its_checkpoint(tmp_path, scale):
    def leg(number, last):
        run, step = start()
        with run:
            done = (run.load(tmp_path / "ckpt", missing_ok=True) or {"done": 0})["done"]
            run.log({"score": number}, scale and scale * done, to=tmp_path / "curves")
            for at in range(done + 1, last + 1):
                step()
                if at == 2:
                    run.save(tmp_path / "ckpt", {"done": at})
                run.log({"leg": number}, scale and scale * at)
        for path in (tmp_path / "curves").glob("events*"):  # They are read by name, which has whole seconds.
            path.rename(path.with_name(f"{number}.tfevents"))
        return [(at // (scale or 1), value) for at, value in points(tmp_path / "curves", "leg")]

    first = leg(1, last=4)
    assert leg(2, last=2) == first == [(1, 1), (2, 1), (3, 1), (4, 1)]  # It only evaluates.
    assert leg(3, last=3) == [(1, 1), (2, 1), (3, 3)]


@alone
def test_the_step_of_an_old_checkpoint(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-1", tmp_path / "ckpt")
    model, steps = nn.Linear(2, 3), []
    with sw.distribute(model, torch.optim.SGD(model.parameters(), lr=0.5)) as run:
        run.load(tmp_path / "ckpt")
        run.log({"a": 1}, to=lambda _, step: steps.append(step))
    assert steps == [1]


# --- Throughput ---


@alone
def test_throughput_leaves_out_the_first_step_and_all_but_training(tmp_path, clock):
    (run, step), steps = start(model=(model := Tiny())), []
    saving = types.SimpleNamespace(
        state_dict=lambda: taking(clock, 100)(Tiny(), text()).item(), load_state_dict=id
    )
    step(loss_fn=taking(clock, 100))
    for _ in range(2):
        run.backward(taking(clock, 1), text())
        step(loss_fn=taking(clock, 1))
        run.evaluate(taking(clock, 100), [text()])
        run.save(tmp_path, {"slow": saving})
        with torch.no_grad():
            loss_fn(model.eval(), text())
            taking(clock, 100)(model, text())
        model.train()
        clock.now += 3  # Loading data.
    step(loss_fn=taking(clock, 2), plain=True)
    written = run.log(to=lambda _, step: steps.append(step))
    assert (written[SECONDS], written[SAMPLES], written[TOKENS]) == (4, 25 / 12, 75 / 12)
    assert run.log({"score": 1}) == {"score": 1}
    assert steps == [4, 4]


@alone
def test_logging_before_backward(clock):
    def logging(model, batch):
        loss = taking(clock, 2)(model, batch)
        written.append(run.log(peak_flops="1 MFLOP/s"))
        return loss

    (run, step), written = start(), []
    for _ in range(4):
        step(loss_fn=logging, plain=True)
    assert (written[-1][SECONDS], written[-1][SAMPLES]) == (2, 2.5)
    assert written[-1][MFU] == pytest.approx(flops_on_one_device(text()) / 2 / 1e6)


@alone
def test_a_batch_of_features_has_no_tokens():
    run, step = start(model=nn.Linear(2, 1))
    step((torch.ones(4, 2), torch.ones(4, 1).long()), loss_fn=lambda model, batch: model(batch[0]).mean())
    written = run.log()
    assert TOKENS not in written
    assert in_a_step(written, SAMPLES) == pytest.approx(4)


# --- Model FLOPs ---


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", {"plain": True, "reentrant": True}),
        ("zero3", {"recompute": True, "micro_batches": 2}),
        ("zero3", {"batch": "local", "reentrant": False}),
        pytest.param("tp=2", {"reentrant": False}, marks=pytest.mark.slow),
    ],
    ids=["ddp", "zero3", "local", "tp"],
)
def test_flops_are_those_of_one_device(clock, strategy, options):
    options = dict(options)
    plain, reentrant = options.pop("plain", False), options.pop("reentrant", None)

    def script(comm):
        run, step = start(strategy, Tiny(reentrant=reentrant), **options)
        run.log()  # So the first step is counted, in which modules are verified.
        for _ in range(2):
            comm.barrier()
            step(text(3 - run.rank) if "batch" in options else None, plain=plain)
            comm.barrier()
            clock.now += run.rank
            comm.barrier()
            written = run.log()
        return written

    expected = {SAMPLES: 5, TOKENS: 15, FLOPS: flops_on_one_device(text()) / 2, SECONDS: 1}
    for written in on_threads(2, script):
        assert {name: written[name] for name in expected} == pytest.approx(expected)


@alone
def test_a_gradient_penalty_and_frozen_layers():
    def penalised(model, batch):
        x = model.table(batch["input_ids"])
        (slope,) = torch.autograd.grad(model.head(x).tanh().sum(), x, create_graph=True)
        return slope.square().mean()

    def on_one_device(is_frozen):
        plain = Tiny()
        plain.head.requires_grad_(not is_frozen)
        return flops_on_one_device(text(), plain, penalised)

    run, step = start(model=(model := Tiny()))
    for is_frozen in (True, False):
        model.head.requires_grad_(not is_frozen)
        for _ in range(2):
            step(loss_fn=penalised)
            written = run.log()
        assert in_a_step(written, FLOPS) == pytest.approx(on_one_device(is_frozen))
    assert on_one_device(True) < on_one_device(False)


@alone
def test_few_passes_are_counted():
    def watched(model, batch):
        counted.append(any(isinstance(mode, flops._OperatorCounter) for mode in dispatch_modes()))
        return loss_fn(model, batch)

    def train(all_rows, *, logs):
        counted.clear()
        for rows in all_rows:
            step(text(rows), loss_fn=watched)
            if logs and FLOPS in (written := run.log()):
                assert in_a_step(written, FLOPS) == pytest.approx(rows * one_row)
        return sum(counted)

    (run, step), counted, one_row = start(), [], flops_on_one_device(text(1))
    assert train([2, 2], logs=False) == 0
    assert train([2] * 4, logs=True) == 1
    assert 1 < train(range(3, 19), logs=True) <= 5


def training_script(comm, logs):
    torch.manual_seed(0)
    run, step = start("zero3", Tiny(dropout=0.5))
    with run:
        for number in range(4):
            step(plain=number >= 2)
            written = run.log() if logs and run.rank == 0 else {}
        assert not dispatch_modes()
        return FLOPS in written, run.full_state_dict()


@on(["shm"], [2])
def test_counting_changes_no_bit(crew):
    (has_flops, logged), (_, silent) = (crew.run(training_script, logs)[0] for logs in (True, False))
    assert has_flops
    torch.testing.assert_close(logged, silent, rtol=0, atol=0)


@alone
def test_utilisation_from_a_calibration_or_a_preset(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    cluster, path = (
        local.guessed("threads", cpu := torch.device("cpu"), 1, 1),
        local.path_for("threads", cpu, 1),
    )
    path.parent.mkdir(parents=True)
    write_cluster(replace(cluster, compute=replace(cluster.compute, flops=Peaks(1e9, 2e9, 4e9, 8e9))), path)
    run, step = start(precision="bf16")
    run.log()
    for given, peak in ((None, 4e9), ("A100", 312e12), (None, 312e12)):
        step()
        written = run.log(peak_flops=given)
        assert written[MFU] == pytest.approx(written[FLOPS] / peak, abs=0, rel=1e-9)


def test_only_gpus_with_a_presets_peaks_are_known():
    known = {"NVIDIA A100-PCIE-40GB": 312e12, "NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}
    assert {name: local._preset_peaks(name).bf16 for name in known} == known
    assert not any(
        map(local._preset_peaks, ("NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "Tesla T4"))
    )
