"""Models as people write them."""

import dataclasses
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.training.models import Block, Net, llama


class Language(nn.Module):
    """Its embedding is its head."""

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(53, 7), nn.Sequential(Block(), Block())
        self.head = nn.Linear(7, 53, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.3)

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))


class Reusing(Net):
    """Calls a block twice, and reads weights without calling their modules."""

    def body(self, x):
        x = self.blocks[0](self.blocks[2](self.blocks[0](x)))
        return x + F.linear(F.linear(x, self.blocks[1].up.weight), self.blocks[1].up.weight.t())


class Leaking(Net):
    """Its blocks' results leave by an attribute and inside a plain object."""

    class Leaky(Block):
        def forward(self, x):
            self.aside = self.up(x).square().mean(1, keepdim=True)
            return types.SimpleNamespace(value=super().forward(x))

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Leaky() for _ in range(3))

    def body(self, x):
        for block in self.blocks:
            x = block(x).value
        return x + sum(vars(block).pop("aside") for block in self.blocks)


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.unused = reentrant, nn.Linear(7, 2)
        self.blocks[1].norm.requires_grad_(False)

    def body(self, x):
        for block in [*self.blocks, self.blocks[0]]:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class Routed(Net):
    """A row picks one of two experts by its own values, so ranks use different ones. None uses the third."""

    def body(self, x):
        output = torch.zeros_like(x)
        for expert, chosen in zip(self.blocks, (x[:, 0] > 0, x[:, 0] <= 0), strict=False):
            if chosen.any():
                output[chosen] = expert(x[chosen])
        return output


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 9, dropout=0, batch_first=True)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))

    def forward(self, x):
        return self.head(self.attention(self.lstm(x[..., None])[0])[:, -1])


class Hoarding(Net):
    """Keeps parameters in a plain list, beside their modules."""

    def __init__(self):
        super().__init__()
        self.kept = [block.down.bias for block in self.blocks]

    def body(self, x):
        return super().body(x) + sum(self.kept)


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Conv2d(1, 5, 2), nn.Conv2d(5, 4, 2), nn.Conv2d(4, 3, 2)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        image = (x[:, :, None] * x[:, None])[:, None]
        return self.third(self.second(self.first(image).tanh()).tanh()).mean((2, 3))


def tied():
    model = Net()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    return model


def masked():
    model = Net()
    model.stem.weight.register_hook(lambda gradient: gradient * (torch.arange(5) > 1))
    return model


def repeated():
    block = Block()
    return nn.Sequential(nn.Linear(5, 7), block, Block(), block, nn.Linear(7, 3))


def small():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


def matrices():
    return nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in ((5, 7), (7, 5), (5, 3))))


def frozen_at_first():
    model = Net()
    model.blocks[0].requires_grad_(False)
    return model


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def adapted():
    return nn.Sequential(Adapted(5, 7), Adapted(7, 7), Adapted(7, 3))


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


class Dropping(Net):
    """Skips each block if `skips()`."""

    def __init__(self, skips):
        super().__init__()
        self.skips = skips

    def body(self, x):
        for block in self.blocks:
            x = x if self.skips() else block(x)
        return x


def dropping_by_python():
    random.seed(1)
    return Dropping(lambda: random.random() < 0.5)


def dropping_by_numpy():
    np.random.seed(1)
    return Dropping(lambda: np.random.rand() < 0.5)


def dropping_by_its_own():
    generator = np.random.default_rng(1)
    return Dropping(lambda: generator.random() < 0.5)


class Mixed(nn.Module):
    """Parameters of three types, one of which has no gradient, and a parameter with no elements."""

    def __init__(self):
        super().__init__()
        self.single, self.double_ = nn.Linear(7, 7), nn.Linear(7, 7, dtype=torch.float64)
        self.codes = nn.Parameter(torch.arange(7, dtype=torch.int8), requires_grad=False)
        self.nothing = nn.Parameter(torch.ones(0, 7))

    def forward(self, x):
        return self.double_(self.single(x).double()).float() * self.codes / 7 + self.nothing.sum(0)


def mixed():
    return nn.Sequential(nn.Linear(5, 7), Mixed(), nn.Linear(7, 3))


class NormalisedTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.middle = nn.Linear(5, 7, bias=False), nn.Linear(7, 7, bias=False)
        self.norm, self.head = nn.BatchNorm1d(7), nn.Linear(7, 3)

    def forward(self, x):
        return self.head(self.norm(self.middle(self.norm(self.stem(x)).tanh())))


class Counting(nn.Sequential):
    """A buffer that changes before the first layer and after the last, and that both ends read."""

    def __init__(self):
        super().__init__(*small())
        self.register_buffer("count", torch.ones(()))

    def forward(self, x):
        x = x / self.count.add_(1).clone()
        return super().forward(x) * self.count.mul_(1.1).clone()


def spectral():
    model = small()
    nn.utils.parametrizations.spectral_norm(model[2])
    return model


class Exact(nn.Sequential):
    """In bf16 its buffer would be 256, and its output zero."""

    def __init__(self):
        super().__init__(*small())
        self.register_buffer("exact", torch.tensor([257.0]))

    def forward(self, x):
        return super().forward(x) * (self.exact - 256)


def computing_in(dtype, model):
    def check(layer, inputs, output):
        assert output.dtype == dtype

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(check)
    return model


class Rotating(nn.Sequential):
    """Its table is in no `state_dict`."""

    def __init__(self):
        super().__init__(*small())
        self.register_buffer("table", torch.empty(5), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.table.copy_(torch.arange(5).cos())

    def forward(self, x):
        return super().forward(x * self.table)


def with_random_buffer():
    model = Rotating()
    model.register_buffer("table", torch.randn(5))
    return model


@dataclasses.dataclass
class Boxed:
    value: torch.Tensor


class Wrapping(Net):
    """Its blocks return a dataclass, a nested dict and a plain object."""

    class Wrapped(Block):
        def __init__(self, wrap):
            super().__init__()
            self.wrap = wrap

        def forward(self, x):
            return self.wrap(super().forward(x))

    def __init__(self):
        super().__init__()
        wraps = (Boxed, lambda x: {"a": [{"b": x}, None]}, lambda x: types.SimpleNamespace(value=x))
        self.blocks = nn.ModuleList(map(self.Wrapped, wraps))

    def body(self, x):
        return self.blocks[2](self.blocks[1](self.blocks[0](x).value)["a"][0]["b"]).value


class Rounded(nn.Linear):
    """Its own autograd function keeps the weight on `ctx`, where no hook sees it."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x, weight
            return x @ weight.sign().T / 7

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.weight, gradient.T @ ctx.x

    def forward(self, x):
        return self.Product.apply(x, self.weight) + self.bias


def rounded():
    return nn.Sequential(nn.Linear(5, 7), Rounded(7, 7), nn.Linear(7, 3))


class Skipping(Net):
    """The stem feeds the last stage too, and one block runs twice."""

    def __init__(self):
        super().__init__(depth=4)
        self.unused = nn.Linear(2, 2)

    def body(self, x):
        return self.blocks[0](super().body(x)) + x
