"""Small models, each with its data and its loss. The data do not depend on the rank."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Task:
    build: Callable
    samples: Callable
    loss: Callable


def rows(count, width=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return list(
        zip(
            torch.randn(count, width, generator=generator),
            torch.randn(count, 3, generator=generator),
            strict=True,
        )
    )


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]).to(batch[1].dtype), batch[1])


def regression(build, loss=squared_error, count=13):
    return Task(build, lambda: rows(count), loss)


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 11), nn.Linear(11, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """No size divides by 2 or 3 ranks, one parameter is a scalar, and one is shorter than the world."""

    def __init__(self, depth=3):
        super().__init__()
        self.stem, self.head = nn.Linear(5, 7), nn.Linear(7, 3)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.temperature, self.shift = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1))

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.body(self.stem(x))) * self.temperature + self.shift


def llama(layers=2):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=53, num_hidden_layers=layers, tie_word_embeddings=True, **sizes)
    )


def texts(count=13):
    """Rows hold 0 to 7 counted targets. Rows 2 and 3 hold none, which is a whole rank's share on 3 ranks."""
    tokens = torch.randint(53, (count, 8), generator=torch.Generator().manual_seed(0))
    ignored = torch.tensor([0, 6, 8, 8, 2, 7, 1, 5, 3, 7, 0, 4, 2])[torch.arange(count) % 13]
    labels = tokens.masked_fill(torch.arange(8) < ignored[:, None], -100)
    return [{"input_ids": row, "labels": targets} for row, targets in zip(tokens, labels, strict=True)]


NET = regression(Net)
LLAMA = Task(llama, texts, lambda model, batch: model(**batch).loss)
