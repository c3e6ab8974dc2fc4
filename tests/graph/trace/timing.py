"""Times the capture of Llama-3-8B: `python -m tests.graph.trace.timing`."""

import time

import torch
import transformers as hf

from shardwise.graph import capture
from tests.zoo import own_loss


def main() -> None:
    config = hf.LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("meta"):
        model, ids = hf.LlamaForCausalLM(config).bfloat16(), torch.empty(64, 8192, dtype=torch.int64)
    for symbolic in (False, True):
        start = time.process_time()
        step = capture(own_loss, model, {"input_ids": ids, "labels": ids}, device="cuda", symbolic=symbolic)
        print(f"{symbolic=}: {len(step.graph.nodes)} nodes in {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main()
