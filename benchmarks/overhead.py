"""Whether a long run stays flat, and what a step costs as the parameter tensors multiply.

    python benchmarks/overhead.py [--steps 2000] [--tensors 100] [--rounds 7] [SETTING...]

A small model trains on 2 ranks, with `run.batches`, clipping and rows of varying lengths. Its memory after a
tenth of the steps is compared with that at the end, and it then takes turns with a young run, so that the
machine's drift hits both alike. Then models of `--tensors` tiny tensors, and of ten times as many, take turns
at a step with the same models undistributed. The difference is the overhead.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import time

import psutil
import torch
from rich.console import Console
from rich.table import Table
from torch import nn

import shardwise as sw

SETTINGS = {
    "ddp-shm": ("ddp", "shm"),
    "ddp-gloo": ("ddp", "gloo"),
    "zero3-shm": ("zero3", "shm"),
    "zero3-gloo": ("zero3", "gloo"),
    "tp": ("tp=2", "shm"),
    "pp": ("pp=2", "shm"),
}
WIDTH, ROWS, LENGTHS = 16, 4, range(4, 12)
WARM_UP = 12  # Steps, after which the ranks are in lockstep.


def build(tensors):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(tensors // 2)))
    return model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def loss_fn(model, batch):
    return model(batch).square().mean()


def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def training(strategy):
    """Takes a step whenever it is asked for one, and yields its seconds."""
    model, optimizer = build(4)
    samples = [torch.ones(length, WIDTH) for length in LENGTHS for _ in range(25)]
    with sw.distribute(model, optimizer, strategy) as run:
        batches = run.batches(samples, ROWS, shuffle=True, collate_fn=pad)
        started = time.perf_counter()
        for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
            run.backward(loss_fn, batch)
            run.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield time.perf_counter() - started
            started = time.perf_counter()


def endure(strategy, steps):
    """The median step and the resident memory, early and late."""

    def resident_after(run, count):
        list(itertools.islice(run, count))
        return psutil.Process().memory_info().rss

    with contextlib.closing(training(strategy)) as old, contextlib.closing(training(strategy)) as young:
        resident = resident_after(old, steps // 10), resident_after(old, steps - steps // 10)
        resident_after(young, steps // 20)
        turns = [(next(young), next(old)) for _ in range(steps // 10)]
    return list(zip(map(statistics.median, zip(*turns, strict=True)), resident, strict=True))


def stepper(stack, tensors, strategy):
    model, optimizer = build(tensors)
    batch = torch.ones(ROWS // 2, WIDTH)
    run = strategy and stack.enter_context(sw.distribute(model, optimizer, strategy))

    def step():
        started = time.perf_counter()
        if run:
            run.backward(loss_fn, batch)
            run.clip_grad_norm(1.0)
        else:
            loss_fn(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - started

    return step


def overheads(comm, strategy, tensors, rounds):
    """For `tensors` and for ten times as many, the seconds that a step takes beyond a plain process's."""
    with contextlib.ExitStack() as stack:
        steps = [stepper(stack, count, how) for count in (tensors, 10 * tensors) for how in (None, strategy)]
        times = [[] for _ in steps]
        for _ in range(WARM_UP + rounds):
            for step, seconds in zip(steps, times, strict=True):
                comm.barrier()
                seconds.append(step())
    plain_few, few, plain_many, many = (statistics.median(seconds[WARM_UP:]) for seconds in times)
    return few - plain_few, many - plain_many


def as_rank(comm, strategy, arguments):
    return endure(strategy, arguments.steps), overheads(comm, strategy, arguments.tensors, arguments.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="SETTING", default=SETTINGS, help=", ".join(SETTINGS))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--tensors", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    flat = Table(f"{arguments.steps:,} steps", "early, ms", "late, ms", "early, MiB", "late, MiB", box=None)
    sizes = (f"{count:,} tensors, ms" for count in (arguments.tensors, 10 * arguments.tensors))
    linear = Table("overhead", *sizes, "ratio", box=None)
    for name in arguments.names:
        strategy, backend = SETTINGS[name]
        # A job for each, so that no setting fills memory that an earlier one has freed.
        results = sw.spawn(functools.partial(as_rank, strategy=strategy, arguments=arguments), 2, backend)
        (early, late), (few, many) = results[0]
        resident = (sum(tenths[at][1] for tenths, _ in results) / 2**20 for at in (0, 1))
        flat.add_row(name, f"{early[0] * 1e3:.2f}", f"{late[0] * 1e3:.2f}", *map("{:.1f}".format, resident))
        linear.add_row(name, f"{few * 1e3:.1f}", f"{many * 1e3:.1f}", f"{many / few:.1f}")
    Console().print(flat, linear)


if __name__ == "__main__":
    main()
