"""Trains two encoders with CLIP's loss, in which every pair of a batch is compared with every other.

    python examples/train_contrastive.py
    shardwise run -n 4 examples/train_contrastive.py

Both print the same losses. Each rank encodes only its own pairs, but the negatives are the global batch's.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import shardwise as sw


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128, help="pairs in a step, over all ranks")
    args = parser.parse_args()

    torch.manual_seed(0)
    dataset, model = make_pairs(2000), TwoEncoders()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    run = sw.distribute(model, optimizer)

    for epoch in range(1, args.epochs + 1):
        for left, right in run.batches(dataset, args.batch_size):
            logits = model(left, right)  # [pairs, pairs]. The right answers are on the diagonal.
            targets = torch.arange(len(logits), device=logits.device)
            loss = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        accuracy = (logits.argmax(1) == targets).float().mean()
        run.print(f"epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.1%}")
    run.close()


class TwoEncoders(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16))
        self.right = nn.Sequential(nn.Linear(24, 64), nn.GELU(), nn.Linear(64, 16))
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, left, right):
        return F.normalize(self.left(left)) @ F.normalize(self.right(right)).T * self.log_scale.exp()


def make_pairs(count):
    """Two noisy views of each hidden point, in place of an image and its caption."""
    hidden = torch.randn(count, 8)
    views = [(hidden @ torch.randn(8, width)).tanh() + 0.3 * torch.randn(count, width) for width in (32, 24)]
    return TensorDataset(*views)


if __name__ == "__main__":
    main()
