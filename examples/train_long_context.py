"""Trains a small Llama on rows of which no rank holds the whole.

    python examples/train_long_context.py
    shardwise run -n 4 examples/train_long_context.py --length 8192

Any number of ranks prints the same losses. Each has a part of every row, so a batch of one row is enough.
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw

WORDS = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="cp=*", help="such as fsdp=*,cp=2")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = make_model(args.length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    run = sw.distribute(model, optimizer, args.strategy)

    for step in range(1, args.steps + 1):
        loss = run.backward(loss_fn, run.split(make_row(args.length)))
        optimizer.step()
        optimizer.zero_grad()
        run.print(f"step {step}: loss {loss:.4f}")
    run.close()


def loss_fn(model, tokens):
    """Without a padding mask, attention needs no length × length tensor."""
    return model(input_ids=tokens, labels=tokens).loss


def make_model(length):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, max_position_embeddings=length, **sizes, **heads))


def make_row(length):
    """A random walk over the words, in place of a long document."""
    return torch.randint(3, (1, length)).cumsum(1) % WORDS


if __name__ == "__main__":
    main()
