"""Training time when stalls strike the ranks in turn, for each staleness of AsyncSGD.

    python benchmarks/stalls.py [--ranks 4] [--stall 0.05]

At every step one rank sleeps, and at the next step the next one. The settings take turns at a few steps each.
"""

import argparse
import time

import torch
from rich.console import Console
from rich.table import Table

import shardwise as sw
from shardwise.tools import demo
from shardwise.tools.demo import TinyGPT

SETTINGS = {"synchronous": None, **{f"AsyncSGD({s})": sw.sync.AsyncSGD(s) for s in (1, 2, 4, 8)}}
TURNS, STEPS_A_TURN = 2, 32


def compete(comm, sync, stall):
    """Yields the seconds of each turn, which ends with the replicas equal."""
    torch.manual_seed(0)
    model = TinyGPT(width=64, layers=1, heads=2)
    optimizer = demo.make_optimizer(model)
    with sw.distribute(model, optimizer, "ddp", sync=sync) as run:
        batches = iter(run.batches(demo.datasets()[0], 2 * comm.world_size, shuffle=True))
        for _ in range(TURNS):
            comm.barrier()
            started = time.perf_counter()
            for step in range(STEPS_A_TURN):
                if step % comm.world_size == comm.rank:
                    time.sleep(stall)
                run.backward(demo.next_token_loss, next(batches))
                optimizer.step()
                optimizer.zero_grad()
            run.full_state_dict()
            yield time.perf_counter() - started


def as_rank(comm, stall):
    turns = zip(*(compete(comm, sync, stall) for sync in SETTINGS.values()), strict=True)
    return [sum(seconds) / (TURNS * STEPS_A_TURN) for seconds in zip(*turns, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--stall", type=float, default=0.05, help="seconds")
    arguments = parser.parse_args()
    times = sw.spawn(lambda comm: as_rank(comm, arguments.stall), arguments.ranks, "gloo")[0]
    table = Table("", "ms a step", "speed-up", box=None)
    for name, seconds in zip(SETTINGS, times, strict=True):
        table.add_row(name, f"{seconds * 1e3:.1f}", f"{times[0] / seconds:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
