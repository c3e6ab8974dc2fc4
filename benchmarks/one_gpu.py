"""What `sw.distribute` costs on one GPU: a bf16 step of a model shaped like GPT-2, beside PyTorch and FSDP2.

    python benchmarks/one_gpu.py

Small batches show the host's time, and large ones the GPU's. The contestants take turns. With no GPU, a tiny
model runs on the CPU, which shows only that the benchmark works.
"""

import functools
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import shardwise as sw

ROUNDS, STEPS_A_TURN = 8, 5


def loss_fn(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def adamw(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def plain(model):
    def backward(tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = loss_fn(model, tokens)
        loss.backward()

    return backward, adamw(model)


def fsdp2(model):
    mesh = dist.init_device_mesh(model.device.type, (1,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return lambda tokens: loss_fn(model, tokens).backward(), adamw(model)


def ours(model, strategy):
    optimizer = adamw(model)
    run = sw.distribute(model, optimizer, strategy, precision="bf16")
    return lambda tokens: run.backward(loss_fn, tokens), optimizer


CONTESTANTS = {
    "plain": plain,
    "FSDP2": fsdp2,
    "zero3": functools.partial(ours, strategy="zero3"),
    "ddp": functools.partial(ours, strategy="ddp"),
}


def seconds_a_step(backward, optimizer, tokens):
    synchronize = torch.get_device_module(tokens.device).synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(STEPS_A_TURN):
        backward(tokens)
        optimizer.step()
        optimizer.zero_grad()
    synchronize()
    return (time.perf_counter() - started) / STEPS_A_TURN


def measure(device):
    """A table of each contestant's median step."""
    is_gpu = device.type == "cuda"
    tiny = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **{} if is_gpu else tiny)
    where = (
        f"GPT-2 on one {torch.cuda.get_device_name(device)}"
        if is_gpu
        else "a tiny model on the CPU, not a GPU"
    )
    lines = [f"Median step in ms, of {where}", "batch".ljust(10) + "".join(f"{n:>9}" for n in CONTESTANTS)]
    dist.init_process_group("nccl" if is_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        entrants = [prepare(GPT2LMHeadModel(config).to(device)) for prepare in CONTESTANTS.values()]
        for rows, length in ((2, 64), (8, 1024)) if is_gpu else ((2, 16),):
            tokens = torch.randint(config.vocab_size, (rows, length), device=device)
            rounds = [[seconds_a_step(*each, tokens) for each in entrants] for _ in range(1 + ROUNDS)]
            medians = map(statistics.median, zip(*rounds[1:], strict=True))
            lines.append(f"{rows}x{length}".ljust(10) + "".join(f"{each * 1e3:9.1f}" for each in medians))
    finally:
        dist.destroy_process_group()
    return "\n".join(lines)


if __name__ == "__main__":
    print(measure(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")))
