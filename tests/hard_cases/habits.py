"""Losses, data, optimizers and what happens between steps: the parts of a `Recipe`."""

import torch
import torch.nn.functional as F

import shardwise as sw
from tests.hard_cases.models import small
from tests.training.models import Task, rows, squared_error
from tests.training.parity import adamw


def with_penalty(model, batch):
    return squared_error(model, batch) + 0.01 * sum(
        parameter.square().sum() for parameter in model.parameters()
    )


def with_gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return squared_error(model, batch) + slope.square().mean()


def through_another_method(model, batch):
    return F.mse_loss(model.body(F.linear(batch[0], model.stem.weight))[:, :3], batch[1])


def freeze_in_turn(model, optimizer, step):
    optimizer.zero_grad()
    for index, block in enumerate(model.blocks):
        block.requires_grad_(index != step % 3)


def shrink(model, optimizer, step):
    optimizer.zero_grad(set_to_none=False)
    model.to("cpu")
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


def step_by_hand(model, optimizer, step):
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad.data, alpha=-0.05)
        parameter.grad.data.zero_()


def grouped(parameters):
    parameters = list(parameters)
    return adamw(
        [{"params": parameters[:5], "lr": 0.1}, {"params": parameters[5:], "weight_decay": 0.5}], foreach=True
    )


def labelled():
    return [(x, torch.tensor([0, 2, -100, -100, 1][index % 5])) for index, (x, _) in enumerate(rows(13))]


def classification(**options):
    return Task(
        small, labelled, lambda model, batch: 0.5 * F.cross_entropy(model(batch[0]), batch[1], **options) / 2
    )


def by_hand(model, batch):
    counted = batch[1] != -100
    total = (model(batch[0])[:, 0].square() * counted).sum()
    return sw.Loss(total / counted.sum(), weight=counted.sum())  # NaN on a rank with no counted row.


def by_hand_or_nothing(model, batch):
    if (batch[1] == -100).all():
        return sw.Loss(torch.tensor(0.0), weight=0)
    return by_hand(model, batch)


def next_token(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


def counted(*counts):
    """Two batches of rows that hold these numbers of counted targets."""
    tokens = torch.randint(53, (2 * len(counts), 5), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.roll(1).masked_fill(torch.arange(5) >= count, -100)}
        for row, count in zip(tokens, counts * 2, strict=True)
    ]


def named():
    return [(x, y, f"file {index}") for index, (x, y) in enumerate(rows(13))]


def by_name(model, batch):
    return squared_error(model, (batch[0] * torch.tensor([[float(name[4:])] for name in batch[2]]), batch[1]))


def faint(model, batch):
    """Small enough that fp16's first loss scale overflows nothing."""
    return squared_error(model, batch) / 64


def faint_in(dtype):
    """`faint`, but at least twice that if a product is rounded to another type, as a graph runs it."""
    telling = 1 + 2**-9 + 2**-12  # fp16 drops the last term, and bf16 the last two.
    rounded = torch.tensor(telling).to(dtype).item()

    def loss_fn(model, batch):
        product = F.linear(torch.ones_like(batch[0][:, :1]), torch.full((1, 1), telling))
        return faint(model, batch) * (1 + 2**12 * (product.float() - rounded).abs().mean())

    return loss_fn


def with_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = model[:4](batch[0])
    assert hidden.dtype == torch.bfloat16
    return F.mse_loss(model[4](hidden.float()), batch[1])


class Lamb(torch.optim.Optimizer):
    """Scales each update by the ratio of two norms of the whole tensor (You et al., 2020)."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(mean=torch.zeros_like(p), square=torch.zeros_like(p))
                state["mean"].lerp_(p.grad, 0.1)
                state["square"].lerp_(p.grad.square(), 0.01)
                update = state["mean"] / (state["square"].sqrt() + 1e-3) + 0.01 * p
                size, length = p.norm(), update.norm()
                trust = size / length if size > 0 and length > 0 else 1.0
                p.add_(update, alpha=-group["lr"] * float(trust))
