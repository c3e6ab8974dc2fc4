"""Trains a small mixture of experts, of which each rank holds only some.

    python examples/train_experts.py
    shardwise run -n 4 examples/train_experts.py

Both print the same losses. The experts are this file's own, to show what `sw.Experts` asks of them. A
transformers model, such as Mixtral, needs only the strategy.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import shardwise as sw


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="ep=*", help="such as fsdp=*,ep=2")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=250, help="points in a step, over all ranks")
    args = parser.parse_args()

    torch.manual_seed(0)
    dataset, model = make_points(2000), Mixture()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    run = sw.distribute(model, optimizer, args.strategy)

    for epoch in range(1, args.epochs + 1):
        for batch in run.batches(dataset, args.batch_size):
            loss = run.backward(loss_fn, batch)
            optimizer.step()
            optimizer.zero_grad()
        run.print(f"epoch {epoch}: loss {loss:.4f}")
    run.close()


def loss_fn(model, batch):
    inputs, targets = batch
    outputs, imbalance = model(inputs)
    return F.mse_loss(outputs, targets) + 0.01 * imbalance


class FeedForwards(sw.Experts):
    """Two layers for each expert, stacked along the first dimension."""

    def __init__(self, num_experts, width, inner):
        super().__init__()
        self.num_experts = num_experts
        self.up = nn.Parameter(torch.randn(num_experts, width, inner) / width**0.5)
        self.down = nn.Parameter(torch.randn(num_experts, inner, width) / inner**0.5)

    def forward(self, tokens, chosen, weights):
        total = torch.zeros_like(tokens)
        for expert in range(self.num_experts):
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            outputs = F.gelu(tokens[rows] @ self.up[expert]) @ self.down[expert]
            total = total.index_add(0, rows, outputs * weights[rows, places, None])
        return total


class Mixture(nn.Module):
    def __init__(self, num_experts=8, width=16):
        super().__init__()
        self.router, self.experts = nn.Linear(width, num_experts), FeedForwards(num_experts, width, 64)

    def forward(self, tokens):
        """Also returns the balancing term of Switch Transformer, which is one of the whole batch."""
        probabilities = self.router(tokens).softmax(-1)
        weights, chosen = probabilities.topk(2)
        load = torch.zeros_like(probabilities).scatter(1, chosen, 1.0).mean(0)
        return self.experts(tokens, chosen, weights), len(load) * load @ probabilities.mean(0)


def make_points(count, width=16):
    """Each of four clusters has a function of its own."""
    clusters = torch.randint(4, (count,))
    inputs = torch.randn(4, width)[clusters] + 0.5 * torch.randn(count, width)
    return TensorDataset(inputs, (inputs[:, None] @ torch.randn(4, width, width)[clusters] / 4)[:, 0].tanh())


if __name__ == "__main__":
    main()
