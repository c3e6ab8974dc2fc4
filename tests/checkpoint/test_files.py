"""What is on disk, and what it takes to put it there."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.checkpoint import save, shard_file
from shardwise.checkpoint.host_buffer import HostBuffer
from shardwise.checkpoint.load import open_newest
from shardwise.checkpoint.safetensors import BLOCK
from shardwise.checkpoint.tensors import LocalShards
from tests.allocator import measured_peak
from tests.checkpoint.legs import assert_same, on_threads, snapshot, trained
from tests.crew import on
from tests.training.parity import adamw

FORMAT_1 = Path(__file__).with_name("format-1")
"""Written once, by two ranks under zero3, and never to be written again."""


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_checkpoint_of_format_1_loads(ranks):
    def script(_):
        model = nn.Linear(2, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=9, momentum=0.9)
        with sw.distribute(model, optimizer) as run:
            return run.load(FORMAT_1), snapshot(run, model, optimizer), optimizer.param_groups[0]["lr"]

    # From weights of 0 to 5 and no bias, one step at a rate of 0.5 on the sum of the outputs for [1, 2].
    gradient = torch.tensor([1.0, 2.0]).expand(3, 2)
    weights = {"weight": torch.arange(6.0).view(3, 2) - gradient / 2, "bias": torch.full((3,), -0.5)}
    momenta = {"weight momentum_buffer": gradient, "bias momentum_buffer": torch.ones(3)}
    for values, tensors, rate in on_threads(ranks, script):
        assert (values, rate) == ({"step": 1, "best": (float("inf"), None)}, 0.5)
        assert_same(tensors, {"weights": weights, "optimizer": momenta})


def with_own_state(comm, folder, *, saves=False):
    """Two steps, with a save or a load between them. The ranks' momenta and values differ."""
    model = nn.Linear(4, 4)
    model.load_state_dict({"weight": torch.arange(16.0).view(4, 4), "bias": torch.zeros(4)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    with sw.distribute(model, optimizer, "ddp", sync=sw.sync.LocalSGD(2, outer_momentum=0.5)) as run:

        def step():
            run.backward(lambda model, x: (model(x) * x).sum(), torch.arange(4.0)[None] + comm.rank)
            optimizer.step()
            optimizer.zero_grad()

        values = {"rank": comm.rank, "a@1": [torch.full((comm.rank,), 7)], "all": torch.ones(2)}
        if saves:
            step()
            run.save(folder, values)
        else:
            assert_same(run.load(folder), values)
        step()
        return snapshot(run, model, optimizer)


@pytest.mark.parametrize("name", ["format-1-own-state", "format-2"])
def test_each_ranks_own_state_loads_from_every_format(name, tmp_path):
    """Each was written once, by `with_own_state` on two ranks."""
    expected = on_threads(2, lambda comm: with_own_state(comm, tmp_path, saves=True))

    assert_same(on_threads(2, lambda comm: with_own_state(comm, FORMAT_1.with_name(name))), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_loader_takes_our_reader():
    state = {"model/weight": torch.zeros(3, 2)}

    dcp.load(state, storage_reader=open_newest(FORMAT_1), no_dist=True)

    assert state["model/weight"].flatten().tolist() == [-0.5, 0, 1.5, 2, 3.5, 4]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_tensors_of_any_shape_and_type_come_back_by_either_reader(tmp_path):
    tensors = {"matrix": torch.rand(3, 2).t(), "scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    tensors |= {"flags": torch.ones(3).bool(), "wide": torch.rand(2, dtype=torch.complex128)}
    shards = {name: LocalShards.whole(tensor) for name, tensor in tensors.items()}
    own = shard_file.OwnState(
        {"a": 1}, {"odd": torch.arange(3).byte(), "none": torch.ones(0), "b": torch.rand(1)}
    )
    on_threads(2, lambda comm: save.Save(comm, tmp_path, shards, {}, own=own, keep=1).write(comm))
    checkpoint, state = open_newest(tmp_path), {name: torch.zeros_like(t) for name, t in tensors.items()}

    dcp.load(state, storage_reader=checkpoint, no_dist=True)

    assert_same(state, tensors)
    expected = tensors | own.tensors
    assert_same({name: checkpoint.of_rank(1).read(name) for name in expected}, expected)
    assert_same(load_file(checkpoint.path / "rank-00000.safetensors")["matrix[0, 0]"], tensors["matrix"])


def test_the_host_buffer_is_not_rounded_up_and_is_reused():
    """Torch would pin 8 MiB for one buffer of these 4.3."""
    tensors = {n: torch.rand(size) for n, size in enumerate([70_000, 30_000, 4096, 1, 0] * 11)}
    buffer = HostBuffer()

    assert_same(buffer.copy(tensors), tensors)

    addresses = [block.data_ptr() for block in buffer.blocks]
    assert all(len(block).bit_count() == 1 for block in buffer.blocks)
    assert sum(map(len, buffer.blocks)) <= 1.05 * sum(tensor.nbytes for tensor in tensors.values())
    buffer.copy(tensors)
    assert [block.data_ptr() for block in buffer.blocks] == addresses


def test_replicas_are_written_once_and_share_the_work(tmp_path):
    def script(_):
        with sw.distribute(nn.Sequential(*(nn.Linear(40, 40) for _ in range(12))), strategy="ddp") as run:
            run.save(tmp_path)

    on_threads(3, script)

    shards = [load_file(path) for path in tmp_path.glob("*/*.safetensors")]
    counts = [sum(t.numel() for name, t in shard.items() if name.startswith("model/")) for shard in shards]
    assert sum(counts) == 12 * 41 * 40
    assert len(counts) == 3
    assert min(counts) >= 2 * 40 * 40


def test_a_rank_with_nothing_to_write_saves_in_the_background(tmp_path):
    """Replicas that train independently leave all the writing to the first."""
    tensors = {"weight": LocalShards.whole(torch.ones(2))}

    def script(comm):
        planned = save.Save(comm, tmp_path, tensors, {}, keep=1, spread=False)
        planned.copy_to(HostBuffer())
        planned.write(comm)

    on_threads(2, script)

    assert open_newest(tmp_path).read("weight").tolist() == [1, 1]


def test_damage_is_found_in_any_block_by_any_number_of_ranks(tmp_path):
    model = nn.Linear(BLOCK // 4, 3, bias=False)
    with sw.distribute(model) as run:
        run.save(tmp_path)
    with (tmp_path / "save-000001/rank-00000.safetensors").open("r+b") as file:
        file.seek(2 * BLOCK + 8)
        file.write(b"shardwise")

    def script(comm):
        with pytest.raises(sw.CheckpointError, match=f"bytes {2 * BLOCK} to {3 * BLOCK} do not match"):
            open_newest(tmp_path, comm)

    on_threads(3, script)


@on(["gloo"], [2])
def test_no_rank_takes_more_memory_than_a_tensor_beyond_its_share(crew, tmp_path):
    def script(_):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
        optimizer = adamw(model.parameters(), fused=True)
        with sw.distribute(model, optimizer, "zero3") as run:
            run.backward(lambda model, x: model(x).sum(), torch.ones(1, 1024))
            optimizer.step()
            optimizer.zero_grad()

            def save_export_and_load():
                run.save(tmp_path / "ckpt")
                run.export(tmp_path / "model")
                run.load(tmp_path / "ckpt")

            return measured_peak(save_export_and_load)

    # The whole state is 96 MiB. A load makes this rank's 32 MiB of moments anew, having freed the old.
    assert max(crew.run(script)) <= 36 << 20


@on(["shm", "gloo"], [2])
def test_a_background_save_holds_the_state_of_its_moment_while_training_goes_on(crew, tmp_path):
    def script(_):
        gate, write = threading.Event(), shard_file.write_tensors
        with pytest.MonkeyPatch.context() as patch, trained() as (run, model, optimizer):
            patch.setattr(shard_file, "write_tensors", lambda *given: gate.wait(60) and write(*given))
            expected, seen = snapshot(run, model, optimizer), [torch.zeros(2)]
            run.save(tmp_path, {"seen": seen}, background=True)

            seen[0].add_(1)
            seen.append(None)
            run.backward(lambda model, x: model(x).sum(), torch.ones(1, 5))
            optimizer.step()
            assert not list(tmp_path.glob("save-*/manifest.json"))
            run.comm.barrier()
            gate.set()

            assert_same(run.load(tmp_path), {"seen": [torch.zeros(2)]})
            assert_same(snapshot(run, model, optimizer), expected)

    crew.run(script)


@pytest.mark.slow
def test_a_script_that_just_ends_keeps_its_last_save_or_fails_with_it(tmp_path):
    script = """if True:
        import time, torch, shardwise as sw
        from shardwise.checkpoint import shard_file
        write = shard_file.write_tensors
        def late(path, *rest):
            time.sleep(0.5)
            return write(path / "nowhere" if path.parts[-3] == "bad" else path, *rest)
        shard_file.write_tensors = late
        for name in ("bad", "good"):
            sw.distribute(torch.nn.Linear(2, 2)).save(name, background=True)
    """

    job = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )

    assert job.returncode == 1
    assert job.stderr.splitlines()[-1].startswith("CheckpointError: The last save, in the background, failed")
    assert [os.listdir(tmp_path / name) for name in ("good", "bad")] == [["save-000001"], []]
