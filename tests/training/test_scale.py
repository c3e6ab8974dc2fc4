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
    def __init__(self):
        super().__init__()
        self.up_proj = nn.Parameter(torch.empty(8, WIDTH, WIDTH))

    def forward(self, x):
        return sum(x @ each for each in self.up_proj)


def steady_step(ranks, strategy, block=Block, plain_loop=False):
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

        with sw.distribute(model, optimizer, strategy, backend="gloo", precision="bf16") as run:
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


def stacked_experts_are_shared_evenly():
    counts, shares = steady_step(64, "zero3", Experts)
    assert shares <= 1.1
    assert counts.largest_buffer <= 1.05 * 4 * WORDS * WIDTH


@pytest.mark.slow
def test_pretended_jobs():
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    nothing_grows_with_the_ranks()
    every_strategy_and_loop_is_steady()
    stacked_experts_are_shared_evenly()
