"""What a steady step does on one rank of a large job. Each job is pretended, in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.pretend import Pretence

WIDTH, BLOCKS, WORDS = 4096, 6, 50_000
GROUPS = BLOCKS + 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Experts(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up_proj = nn.Parameter(torch.zeros(8, width, width))

    def forward(self, x):
        return sum(x @ each for each in self.up_proj)


def steady_step(ranks, strategy, block=Block, plain_loop=False, **options):
    """Its counts, and this rank's parameters as a multiple of an even share."""
    with Pretence(ranks) as pretence:
        model = nn.Sequential(
            nn.Embedding(WORDS, WIDTH), *(block() for _ in range(BLOCKS)), nn.Linear(WIDTH, WORDS)
        )
        share = sum(each.numel() for each in model.parameters()) / ranks
        optimizer, ids = (
            torch.optim.AdamW(model.parameters(), fused=True),
            torch.zeros(1, 8, dtype=torch.int64),
        )

        def loss_fn(model, ids):
            loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
            return loss if plain_loop else sw.Loss(loss, metrics={"again": loss})

        def step():
            loss_fn(model, run.join(ids)).backward() if plain_loop else run.backward(loss_fn, ids)
            run.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()

        with sw.distribute(model, optimizer, strategy, backend="gloo", precision="bf16", **options) as run:
            for _ in range(3):
                step()
            held = sum(getattr(each, "to_local", each.detach)().numel() for each in model.parameters())
            return pretence.count(step)[0], held / share


def nothing_grows_with_the_ranks():
    few, *others = (steady_step(ranks, "zero3")[0] for ranks in (8, 512, 16_384))
    for counts in (few, *others):
        assert (counts.exchanges, counts.reads) == (0, 0)
        assert counts.votes <= 7
        assert counts.collectives <= 3 * GROUPS + 3  # The loss's sum and count, and the norm.
        assert counts.operators <= 1.2 * few.operators, (counts, few)
    assert others[0].largest_buffer <= 1.05 * few.largest_buffer
    assert [len({peer for _, peer in each.peers}) for each in (few, *others)] == [5, 17, 27]


def every_strategy_and_loop_is_steady():
    for strategy, per_group, plain_loop in (("ddp", 1, False), ("zero2", 2, False), ("zero3", 3, True)):
        counts, _ = steady_step(64, strategy, plain_loop=plain_loop)
        assert (counts.exchanges, counts.reads) == (0, 0), strategy
        assert counts.votes <= 9, strategy
        assert counts.collectives <= per_group * GROUPS + 3, strategy


def nothing_grows_under_a_plan():
    few, many = (steady_step(ranks, f"fsdp={ranks // 4},tp=4", memory="80GiB")[0] for ranks in (8, 512))
    for counts in (few, many):
        assert (counts.votes, counts.exchanges, counts.reads) == (2, 0, 0)
        assert counts.device_peers == {1, 2, 3}  # Those whose rows it needs.
    assert many.operators <= 1.2 * few.operators


def stacked_experts_are_shared_evenly():
    counts, shares = steady_step(64, "zero3", Experts)
    assert shares <= 1.1
    assert counts.largest_buffer <= 1.05 * 4 * WORDS * WIDTH


def test_a_model_is_converted_one_group_at_a_time_and_its_experts_travel_in_the_compute_type():
    """A cast to fp32 stands for the move to a GPU. The blocks' own weights go as each is sharded."""

    def script(comm):
        model, converted = nn.Sequential(*(Experts(16) for _ in range(8))).bfloat16(), []
        originals = list(model.parameters())

        def count_whole(*_):
            wholes = (
                each for each in originals if type(each) is nn.Parameter and each.dtype == torch.float32
            )
            converted.append(sum(each.untyped_storage().nbytes() == each.nbytes for each in wholes))

        handle = nn.modules.module.register_module_parameter_registration_hook(count_whole)
        with handle, sw.distribute(model, strategy="zero3", precision="bf16", batch="local") as run:
            before = run.comm.bytes_sent
            run.predict(lambda model, x: model(x).sum(1), torch.ones(1, 16))
            return max(converted), (run.comm.bytes_sent - before) / sum(
                each.numel() for each in model.parameters()
            )

    for most_whole, bytes_for_each in sw.spawn(script, 2, "threads", timeout=60):
        assert most_whole == 1
        assert 1 <= bytes_for_each < 1.5  # Each rank sends its half, in two bytes.


@pytest.mark.slow
def test_pretended_jobs():
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    nothing_grows_with_the_ranks()
    every_strategy_and_loop_is_steady()
    stacked_experts_are_shared_evenly()
    nothing_grows_under_a_plan()
