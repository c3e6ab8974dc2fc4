"""`offload=True`: the state rests in host memory."""

import dataclasses
import weakref

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.state.grads import Gradients
from shardwise.state.sharded_tensor import local_part
from tests.crew import on
from tests.training.models import LLAMA, NET, Net, regression, rows, squared_error
from tests.training.parity import STRATEGIES, Recipe, adamw, assert_parity

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
OFFLOAD = {"offload": True}
WIDTH, DEPTH = 1024, 32


def freeze_in_turn(model, optimizer, step):
    optimizer.zero_grad()
    for index, block in enumerate(model.blocks):
        block.requires_grad_(index != step % 3)


RECIPES = {
    "clipped": Recipe(NET, adamw, clip=0.1, options=OFFLOAD),
    "tied and recomputed": Recipe(LLAMA, options={"micro_batches": 2, "recompute": True, **OFFLOAD}),
    "no_sync": Recipe(NET, accumulate=2, no_sync=True, options=OFFLOAD),
    "freezing": Recipe(NET, between_steps=freeze_in_turn, options=OFFLOAD),
    "plain loop": Recipe(regression(Net, count=12), adamw, clip=0.1, plain_loop=True, options=OFFLOAD),
}


@on(["gloo"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3", "tp=2"])
def test_on_a_cpu_the_state_is_there_already(crew, strategy):
    assert_parity(crew, RECIPES["clipped"], strategy)


@needs_cuda
@on(["shm", "gloo"], [2])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_ranks_that_share_a_cuda_device(crew, strategy, recipe):
    assert_parity(crew, dataclasses.replace(recipe, device="cuda"), strategy)


@needs_cuda
@on(["nccl"], [max(1, min(4, torch.cuda.device_count()))])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_nccl(crew, recipe):
    assert_parity(crew, recipe, "zero3")


def deep(width):
    with torch.device("meta"):
        blocks = [nn.Linear(width, width) for _ in range(DEPTH)]
        return nn.Sequential(nn.Linear(5, width), *blocks, nn.Linear(width, 3))


def held_by_a_stand_in(comm, strategy, micro_batches):
    """As `held`, where "cpu:0" stands in for the GPU. Counts the weights and gradients that are there."""
    there, peak, accumulate_grad = weakref.WeakSet(), 0, Gradients.accumulate_grad

    def counted(tensor):
        nonlocal peak
        there.add(tensor.untyped_storage())
        peak = max(peak, sum(storage.nbytes() for storage in there))
        return tensor

    def brought(tensor, device, dtype, copy=False):
        return counted(tensor.to(dtype, copy=True))

    def start_to_host(gradient):
        return counted(gradient).clone().cpu

    model = deep(64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwise.run.distribute._choose_device", lambda *_: torch.device("cpu", 0))
        patch.setattr("shardwise.state.sharded_state.to_device", brought)
        patch.setattr("shardwise.state.grads.start_to_host", start_to_host)
        patch.setattr(
            Gradients,
            "accumulate_grad",
            lambda self, s, g, factor: accumulate_grad(self, s, counted(g), factor),
        )
        with sw.distribute(model, strategy=strategy, micro_batches=micro_batches, **OFFLOAD) as run:
            for batch in run.batches(rows(12), 6):
                run.backward(squared_error, batch)
    return peak / (DEPTH * 64 * 64 * 4)


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize(("strategy", "micro_batches"), [("ddp", 1), ("ddp", 2), ("zero1", 1), ("zero2", 1)])
def test_blocks_leave_the_device_after_use(crew, strategy, micro_batches):
    assert 1 / DEPTH < max(crew.run(held_by_a_stand_in, strategy, micro_batches)) < 1 / 4


def held(comm, folder, precision):
    """The most that the GPU held, as a part of the model's size."""
    square = torch.ones(8, 8, device="cuda", requires_grad=True)
    (square @ square).sum().backward()  # Makes cuBLAS's workspaces.
    model = deep(WIDTH)
    optimizer = torch.optim.AdamW(model.parameters())
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with sw.distribute(model, optimizer, precision=precision, **OFFLOAD) as run:
        for batch in run.batches(rows(8), 4):
            optimizer.zero_grad()
            assert run.backward(squared_error, batch).is_cuda
            optimizer.step()
        run.save(folder)
        run.load(folder)
        state = [value for state in optimizer.state.values() for value in state.values()]
        tensors = [*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None), *state]
        assert all(local_part(each).is_cpu for each in [*tensors, *run.full_state_dict().values()])
        peak = torch.cuda.max_memory_allocated() - before
        expected = run.predict(lambda model, batch: model(batch[0]), batch)
        with run.gathered(), torch.no_grad():
            torch.testing.assert_close(model(run.gather(batch[0])), expected.float(), rtol=0, atol=0.02)
    return peak / (DEPTH * WIDTH * WIDTH * 4)


@needs_cuda
@on(["nccl"], [1])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_cuda_device_holds_only_the_blocks_in_use(crew, tmp_path, precision):
    assert crew.run(held, tmp_path, precision)[0] < 1 / 4  # Without offload it holds four times the model.


@needs_cuda
@on(["shm"], [2])
def test_graph_strategies_refuse_it_on_cuda(crew):
    def start(comm):
        with pytest.raises(sw.UsageError, match="offload=True does not work with the strategy tp=2"):
            sw.distribute(Net().cuda(), strategy="tp=2", **OFFLOAD)

    crew.run(start)
