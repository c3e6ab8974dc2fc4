"""What it costs to run a step's Python at every step, and to meet a new length, under a graph strategy.

    python benchmarks/recording.py [lengths] [llama]

`lengths` trains a tiny T5 under tp=2. Steps with a length that was never seen take turns with steps of a
length that was, and of the same size on average. `llama` records the step of Llama-3-8B, and finds
its graph: that is all the host's work before a rank's program starts.
"""

import argparse
import itertools
import statistics
import time

import torch
import transformers

import shardwise as sw

LENGTHS = 150


def loss_fn(model, batch):
    return model(**batch).loss


def timed(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def train_t5(_):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0, dropout_rate=0.0)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    run = sw.distribute(model, optimizer, "tp=2")

    def step(length):
        ids = torch.ones(4, length, dtype=torch.long)
        run.backward(loss_fn, run.split({"input_ids": ids, "labels": ids[:, : length // 2 + 2].clone()}))
        optimizer.step()
        optimizer.zero_grad()

    for length in (8, 11, 14):
        step(length)
    turns = [(timed(step, length), timed(step, length)) for length in range(15, 15 + LENGTHS)]
    cycled = [timed(step, length) for length in range(15, 15 + LENGTHS)]
    return [*map(statistics.median, zip(*turns, strict=True)), statistics.median(cycled)]


def lengths():
    new, known, cycled = sw.spawn(train_t5, 2, "shm")[0]
    print(f"tiny T5, a known length: {known * 1e3:.0f} ms")
    print(f"a new length: {new * 1e3:.0f} ms ({new / known:.2f} times)")
    print(f"cycling through {LENGTHS} lengths: {cycled * 1e3:.0f} ms ({cycled / known:.2f} times)")


def llama():
    from shardwise.graph.execute.graph_cache import GraphCache
    from shardwise.graph.trace.recording import StepRecorder

    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
        ids = torch.empty(1, 2048, dtype=torch.long)
    model.to_empty(device=(device := torch.device("cpu")))  # Its memory is never touched.
    recorder = StepRecorder(model, device)
    cache, weights = GraphCache(recorder.table, device), itertools.count(2)

    def step(weight):
        batch = {"input_ids": ids, "labels": ids}
        cache.find(recorder.record(lambda m, b: loss_fn(m, b) * weight, batch, gradients=True).tape)

    first = timed(step, 1)
    steady = statistics.median(timed(step, 1) for _ in range(15))
    changed = statistics.median(timed(step, next(weights)) for _ in range(15))
    print(f"Llama-3-8B: first step {first:.1f} s, a steady one {steady * 1e3:.0f} ms, ", end="")
    print(f"one with a changed number {changed * 1e3:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["lengths", "llama"])
    for part in parser.parse_args().parts:
        {"lengths": lengths, "llama": llama}[part]()
