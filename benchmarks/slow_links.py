"""Time to one validation loss over a slow link, for each sync policy and for torch's DDP.

    python -m benchmarks.slow_links [--mbit 100] [--results FILE] [--plot FILE] [CONTESTANT...]

Two ranks train the demo's model on its text, each in a network namespace of its own, which needs root. All
contestants have the same weights, batches, optimizer and schedule. They take turns at a few steps each, so
that a slow minute of the machine hits them all alike. The target is 3% above exact training's last loss.
"""

import argparse
import datetime
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import shardwise as sw
from shardwise.tools import demo
from shardwise.tools.demo import TinyGPT, next_token_loss
from tests.netns import network
from tests.sync.links import bytes_on_interface, limit

STEPS_A_TURN = 40
MARGIN = 1.03
TIMEOUT = 60


def ours(model, optimizer, sync):
    """Functions for a backward pass with clipping, and for bringing the replicas level."""
    run = sw.distribute(model, optimizer, sync=sync)

    def backward(rows):
        run.backward(next_token_loss, rows)
        run.clip_grad_norm(1.0)

    return backward, run.full_state_dict


def torch_ddp(model, optimizer, rank=None):
    # On Gloo, the hook hangs with more than one bucket.
    options = {"bucket_cap_mb": 1024} if rank else {}
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
    if rank:
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def backward(rows):
        next_token_loss(wrapped, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    return backward, model.state_dict


CONTESTANTS = {
    "torch-ddp": torch_ddp,
    **{f"torch-powersgd-{rank}": functools.partial(torch_ddp, rank=rank) for rank in (4, 8, 16)},
    **{
        name: functools.partial(ours, sync=sync)
        for name, sync in {
            "high_bandwidth": "high_bandwidth",
            "low_bandwidth": "low_bandwidth",
            "bf16": sw.sync.Compress("bf16"),
            "int8": sw.sync.Compress("int8"),
            "topk": sw.sync.Compress("topk"),
            "topk-1%": sw.sync.Compress("topk", ratio=0.01),
            "powersgd": sw.sync.Compress("powersgd"),
            "powersgd-8": sw.sync.Compress("powersgd", rank=8),
            "local": sw.sync.LocalSGD(),
            "async": sw.sync.AsyncSGD(),
        }.items()
    },
}
EXACT = ("torch-ddp", "high_bandwidth")


def compete(comm, name, batches, held_out, width, layers):
    """Yields the steps, seconds, bytes and validation loss so far, after each turn."""
    torch.manual_seed(0)
    model, judge = (TinyGPT(width, layers, heads=width // 32) for _ in range(2))
    optimizer = demo.make_optimizer(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: demo._rate(step, len(batches)))
    backward, level_weights = CONTESTANTS[name](model, optimizer)
    steps, seconds, sent = 0, 0.0, 0
    for turn in batches.split(STEPS_A_TURN):
        comm.barrier()
        started, before = time.perf_counter(), bytes_on_interface()
        for rows in turn:
            backward(rows)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        weights = level_weights()
        comm.barrier()
        seconds += time.perf_counter() - started
        steps, sent = steps + len(turn), sent + bytes_on_interface() - before
        judge.load_state_dict(weights)
        with torch.no_grad():
            loss = next_token_loss(judge, held_out)
        comm.all_reduce(loss, "avg")
        yield {"steps": steps, "seconds": seconds, "bytes": sent, "loss": loss.item()}


def as_rank(arguments):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Gloo stalls under the default scheduler.
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=TIMEOUT))
    comm = sw.connect(timeout=TIMEOUT)
    size, length = map(int, arguments.batch.split("x"))
    rows, held_out = (each.unfold(1, length + 1, length).flatten(0, 1) for each in demo.datasets())
    generator, needed = torch.Generator().manual_seed(0), arguments.steps * size
    order = torch.cat(
        [torch.randperm(len(rows), generator=generator) for _ in range(needed // len(rows) + 1)]
    )
    batches = rows[order[:needed]].view(arguments.steps, 2, size // 2, -1)[:, comm.rank]
    held_out = held_out[: len(held_out) // 2 * 2].chunk(2)[comm.rank]

    shape = arguments.width, arguments.layers
    runs = [compete(comm, name, batches, held_out, *shape) for name in arguments.names]
    curves = zip(*zip(*runs, strict=True), strict=True)
    if comm.rank == 0:
        arguments.report.write_text(json.dumps(dict(zip(arguments.names, curves, strict=True))))
    dist.destroy_process_group()


def launch(arguments):
    with network(2) as hosts, tempfile.NamedTemporaryFile() as report:
        if arguments.mbit:
            limit(hosts, arguments.mbit)
        launcher = [
            sys.executable,
            "-m",
            "shardwise",
            "run",
            "--nnodes=2",
            "-n1",
            "--master-addr",
            hosts[0].address,
        ]
        script = [__file__, *sys.argv[1:], "--report", report.name]
        path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": path}
        jobs = [
            subprocess.Popen([*host.prefix, *launcher, f"--node-rank={index}", *script], env=variables)
            for index, host in enumerate(hosts)
        ]
        if max(abs(job.wait()) for job in jobs):
            sys.exit("A rank failed.")
        return json.load(report)


def seconds_to(curve, target):
    for before, after in itertools.pairwise([curve[0], *curve]):
        if after["loss"] <= target:
            early = (target - after["loss"]) / (before["loss"] - after["loss"]) if before is not after else 0
            return after["seconds"] - early * (after["seconds"] - before["seconds"])
    return None


def tabulate(curves):
    exact = next((curves[name] for name in EXACT if name in curves), next(iter(curves.values())))
    target = MARGIN * exact[-1]["loss"]
    headings = "KB a step", "ms a step", "last loss", "gap", f"s to {target:.3f}", "speed-up"
    table = Table("", *headings, box=None)
    for name, curve in curves.items():
        last, seconds = curve[-1], seconds_to(curve, target)
        table.add_row(
            name,
            f"{last['bytes'] / last['steps'] / 1e3:.1f}",
            f"{last['seconds'] / last['steps'] * 1e3:.1f}",
            f"{last['loss']:.3f}",
            f"{last['loss'] / exact[-1]['loss'] - 1:+.1%}",
            *((f"{seconds:.1f}", f"{seconds_to(exact, target) / seconds:.1f}") if seconds else ("never", "")),
        )
    Console(width=110).print(table)


def plot(curves, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, curve in curves.items():
        style = {"color": "black", "linewidth": 2} if name in EXACT else {"linewidth": 1}
        points = [point["steps"] for point in curve], [point["loss"] for point in curve]
        axes.plot(*points, "--" if name.startswith("torch") else "-", label=name, **style)
    axes.set(xlabel="steps", ylabel="validation loss")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CONTESTANT", help=", ".join(CONTESTANTS))
    parser.add_argument("--mbit", type=int, default=100, help="0 for no limit")
    parser.add_argument("--batch", default="8x32", help="global rows x tokens")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--results", type=Path, help="a JSON file to add to; what it has is not run again")
    parser.add_argument("--plot", type=Path, help="a picture of the validation losses")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CONTESTANTS):
        parser.error(f"unknown contestants: {', '.join(sorted(unknown))}")
    wanted = arguments.names or list(CONTESTANTS)
    saved = arguments.results and arguments.results.exists()
    curves = json.loads(arguments.results.read_text()) if saved else {}
    arguments.names = [name for name in wanted if name not in curves]
    if arguments.report:
        return as_rank(arguments)

    if arguments.names:
        curves |= launch(arguments)
    if arguments.results:
        arguments.results.write_text(json.dumps(curves))
    tabulate(curves)
    if arguments.plot:
        plot({name: curves[name] for name in wanted}, arguments.plot)
    return None


if __name__ == "__main__":
    main()
