"""A training step of distilgpt2 on 2 ranks, beside torch's own wrappers.

    python benchmarks/training.py [--batch 2x64] [--rounds N] [CONTESTANT...]

Each contestant is a job of its own, with the same optimizer, threads and allocator settings. The jobs stay
up, and take turns at a few steps each, so that a slow minute of the machine hits them all alike. A
contestant such as zero3-shm@../other runs the Shardwise of another checkout.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Client, Listener

import psutil
import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

import shardwise as sw

MODEL = "distilbert/distilgpt2"
STEPS_A_TURN = 2


def loss_fn(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def plain(model):
    return lambda tokens: loss_fn(model, tokens).backward(), adamw(model)


def ddp(model):
    dist.init_process_group("gloo")
    return plain(torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True))


def fsdp2(model, backend):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(backend)
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    return plain(model)


def ours(model, strategy, backend):
    optimizer = adamw(model)
    run = sw.distribute(model, optimizer, strategy, backend=backend)
    return lambda tokens: run.backward(loss_fn, tokens), optimizer


def on_a_global_batch(model):
    optimizer = adamw(model)
    run = sw.distribute(model, optimizer, "zero3", backend="shm")
    return lambda tokens: loss_fn(model, run.join(tokens)).backward(), optimizer


CONTESTANTS = {
    "one-process": (1, plain),
    "no-communication": (2, plain),
    "torch-ddp": (2, ddp),
    "torch-fsdp2": (2, fsdp2, "gloo"),
    "torch-fsdp2-on-shm": (2, fsdp2, "shm"),
    "zero3-shm": (2, ours, "zero3", "shm"),
    "zero3-shm-global": (2, on_a_global_batch),
    "zero3-gloo": (2, ours, "zero3", "gloo"),
    "zero2-gloo": (2, ours, "zero2", "gloo"),
    "ddp-shm": (2, ours, "ddp", "shm"),
    "ddp-gloo": (2, ours, "ddp", "gloo"),
}
# Together these take about 17 GB.
DEFAULT = ["one-process", "no-communication", "torch-ddp", "torch-fsdp2", "zero3-shm"]


def compete(comm, name, rows, length, address):
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Gloo stalls under the default scheduler.
    model = AutoModelForCausalLM.from_pretrained(MODEL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).train()
    _, prepare, *arguments = CONTESTANTS[name]
    backward, optimizer = prepare(model, *arguments)
    tokens = torch.randint(
        model.config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0)
    )
    with Client(address) as referee:
        referee.send(os.getpid())
        while referee.recv():
            comm.barrier()
            started = time.perf_counter()
            backward(tokens.chunk(comm.world_size)[comm.rank])
            optimizer.step()
            optimizer.zero_grad()
            comm.barrier()
            referee.send(time.perf_counter() - started)


def host(name, rows, length, address):
    sw.spawn(lambda comm: compete(comm, name, int(rows), int(length), address), CONTESTANTS[name][0], "shm")


class Job:
    def __init__(self, contestant, rows, length, folder):
        name, _, checkout = contestant.partition("@")
        ranks, address = CONTESTANTS[name][0], f"{tempfile.mkdtemp(dir=folder)}/job"
        # The installed entry point for torch's backends need not fit the other checkout.
        other = {"PYTHONPATH": f"{checkout}/src", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"} if checkout else {}
        command = [sys.executable, __file__, "--host", name, str(rows), str(length), address]
        with Listener(address, backlog=ranks) as listener:
            self._thread = threading.Thread(target=self._host, args=(command, os.environ | other))
            self._thread.start()
            self._ranks = [listener.accept() for _ in range(ranks)]
        self._processes = [psutil.Process(rank.recv()) for rank in self._ranks]

    @staticmethod
    def _host(command, environment):
        if subprocess.run(command, env=environment).returncode:
            os._exit(1)  # The main thread may be waiting for ranks that will never call.

    def step(self, meanwhile=None):
        for rank in self._ranks:
            rank.send(True)
        while meanwhile and not self._ranks[0].poll():
            meanwhile()
        return max(rank.recv() for rank in self._ranks)

    def peak_memory(self):
        """The highest summed PSS seen during three steps. Sampling slows them, so they are not timed."""
        samples = []
        for _ in range(3):
            self.step(lambda: samples.append(sum(each.memory_full_info().pss for each in self._processes)))
        return max(samples)

    def close(self):
        for rank in self._ranks:
            rank.send(False)
        self._thread.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="CONTESTANT", default=DEFAULT, help=", ".join(CONTESTANTS)
    )
    parser.add_argument("--batch", default="2x64", help="global rows x tokens")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--memory", action="store_true", help="measure memory instead, one job at a time")
    arguments = parser.parse_args()
    rows, length = map(int, arguments.batch.split("x"))

    def start(name, stack):
        job = stack.enter_context(contextlib.closing(Job(name, rows, length, folder)))
        job.step(), job.step()
        return job

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if arguments.memory:
            # Jobs side by side would share torch's own pages, and each would seem smaller.
            table = Table(arguments.batch, "peak PSS, MiB", box=None)
            for name in arguments.names:
                table.add_row(name, f"{start(name, stack).peak_memory() / 2**20:,.0f}")
                stack.close()
        else:
            jobs = {name: start(name, stack) for name in arguments.names}
            times = {name: [] for name in jobs}
            for _ in range(arguments.rounds):
                for name, job in jobs.items():
                    times[name] += [job.step() for _ in range(STEPS_A_TURN)]
            table = Table(arguments.batch, "median step, s", "fastest", "slowest", box=None)
            for name, seconds in times.items():
                table.add_row(name, *(f"{pick(seconds):.3f}" for pick in (statistics.median, min, max)))
    Console().print(table)


if __name__ == "__main__":
    host(*sys.argv[2:]) if sys.argv[1:2] == ["--host"] else main()
