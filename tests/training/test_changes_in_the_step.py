"""What a step's own Python does to the parameters takes effect as in one process."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from tests.crew import on
from tests.training.parity import assert_parity, sgd


def tower():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


class Pair(nn.Module):
    """It calls `change(self)` at the start of its forward pass."""

    def __init__(self, change=lambda model: None):
        super().__init__()
        self.online, self.slow, self.change = tower(), tower().requires_grad_(False), change

    def pairs(self):
        return zip(self.slow.parameters(), self.online.parameters(), strict=True)

    def forward(self, x):
        self.change(self)
        return self.online(x) - self.slow(x.sin())


def batch_at(world, run, step):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(step))
    return run.split(x) if world.strategy else x


def train(world, model, loss_fn, plain_loop, prepare=lambda model: None, **options):
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer, **options)
    kept = prepare(model)
    for step in range(3):
        loss = functools.partial(loss_fn, kept=kept)
        world.train_on(batch_at(world, run, step), loss, model, optimizer, plain_loop)


def squared(model, x, kept=None):
    return model(x).square().mean()


@torch.no_grad()
def lerp(model):
    for slow, online in model.pairs():
        slow.lerp_(online, 0.5)


def assign_data(model):
    for slow, online in model.pairs():
        slow.data = slow.data * 0.9 + online.data * 0.1


def through_data(model):
    for slow, online in model.pairs():
        slow.data.mul_(0.9).add_(online.data, alpha=0.1)


@torch.no_grad()
def foreach(model):
    torch._foreach_lerp_(list(model.slow.parameters()), list(model.online.parameters()), 0.5)


@torch.no_grad()
def parts(model):
    model.online[0].weight.clamp_(-0.3, 0.3)
    model.online[0].weight[1].zero_()
    model.online[2].weight[:, 2] = 0.25
    model.online[2].bias.data.view(1, 3).add_(model.slow[2].bias)
    model.slow[0].weight.div_(model.slow[0].weight.norm(dim=1, keepdim=True))


WRITES = [lerp, assign_data, through_data, foreach, parts]
STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]


def writing(world, write, plain_loop):
    train(world, Pair(write), squared, plain_loop)


@pytest.mark.slow
@on(["shm", "gloo"], [2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("plain_loop", [False, True], ids=["backward", "plain"])
@pytest.mark.parametrize("write", WRITES, ids=lambda write: write.__name__)
def test_a_write_in_forward(crew, strategy, write, plain_loop):
    assert_parity(crew, functools.partial(writing, write=write, plain_loop=plain_loop), strategy)


@pytest.mark.slow
@on(["shm", "gloo"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero3"])
@pytest.mark.parametrize("write", [lerp, assign_data, parts], ids=lambda write: write.__name__)
def test_a_write_counts_once_in_micro_batches(crew, strategy, write):
    assert_parity(crew, lambda world: train(world, Pair(write), squared, False, micro_batches=2), strategy)


def by_kept_references(model, x, kept):
    before = model(x).detach()
    with torch.no_grad():
        for slow, online in kept:
            slow.lerp_(online, 0.5)
    return (model(x) + before).square().mean()


def thawing(model, x, kept):
    model.slow[0].requires_grad_(True)
    (bias := model.slow[2].bias).requires_grad = True
    return squared(model, x) + bias.sum()


def freezing(model, x, kept):
    loss = model.online(x.cos()).mean()
    model.online[2].requires_grad_(False)
    loss = loss + squared(model, x)
    model.online[2].requires_grad_(True)
    return loss


def by_jvp(model, x, kept):
    y, slope = torch.func.jvp(model, (x,), (torch.ones_like(x),))
    return y.square().mean() + slope.square().mean()


def by_vmap(model, x, kept):
    return torch.func.vmap(model, in_dims=1)(torch.stack([x, x.cos()], 1)).square().mean()


def with_a_teacher(model, x, kept):
    with torch.no_grad():
        for slow, online in zip(kept.parameters(), model.parameters(), strict=True):
            slow.lerp_(online, 0.5)
        target = kept(x.cos())
    return F.mse_loss(model(x), target)


def with_a_penalty(model, x, kept):
    terms = (each.square().sum() + each.abs().mean() + each.norm() for each in kept or model.parameters())
    return squared(model, x) + 0.1 * sum(terms)


def with_a_copy(model, x, kept):
    weights = copy.deepcopy(model.online[0].weight.detach())
    return squared(model, x) + (model.online[0].weight * weights.add_(1)).sum() / 10


LOSSES = {
    "a copy of a weight": (with_a_copy,),
    "a write by kept references": (by_kept_references, lambda model: list(model.pairs())),
    "thawing": (thawing,),
    "freezing": (freezing,),
    "jvp": (by_jvp,),
    "vmap": (by_vmap,),
    "a deep copy": (with_a_teacher, copy.deepcopy),
    "a penalty": (with_a_penalty,),
    "a penalty by kept references": (with_a_penalty, lambda model: list(model.parameters())),
}


def with_loss(world, name, plain_loop):
    loss_fn, *prepare = LOSSES[name]
    train(world, Pair(), loss_fn, plain_loop, *prepare)


@pytest.mark.slow
@on(["shm", "gloo"], [2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("plain_loop", [False, True], ids=["backward", "plain"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_does_more_than_call_the_model(crew, strategy, name, plain_loop):
    assert_parity(crew, functools.partial(with_loss, name=name, plain_loop=plain_loop), strategy)


def averaged_in_half_precision(comm, write):
    torch.manual_seed(0)
    write(expected := copy.deepcopy(model := Pair(write)))
    with sw.distribute(model, precision="bf16") as run:
        run.backward(squared, run.split(torch.ones(4, 4)))
        torch.testing.assert_close(run.full_state_dict(), expected.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@on(["shm", "gloo"], [2])
@pytest.mark.parametrize("write", WRITES[:4], ids=lambda write: write.__name__)
def test_a_moving_average_keeps_full_precision(crew, write):
    crew.run(averaged_in_half_precision, write)


def rewrite_while_gathered(comm, strategy):
    torch.manual_seed(0)
    expected, x = copy.deepcopy(model := tower()), torch.ones(2, 4)
    with sw.distribute(model, strategy=strategy) as run, torch.no_grad():
        held = [(each, torch.full_like(each, 2.0)) for each in model.parameters()]
        for each in expected.parameters():
            each.lerp_(torch.full_like(each, 2.0), 0.25)
        with run.gathered():
            for each, average in held:
                each.data.lerp_(average, 0.25)
            torch.testing.assert_close(model(x), expected(x))
        torch.testing.assert_close(run.full_state_dict(), expected.state_dict())


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero1", "zero3", "tp=2"])
def test_an_optimizer_may_rewrite_the_weights_of_a_gathered_model(crew, strategy):
    crew.run(rewrite_while_gathered, strategy)


def test_a_write_that_only_some_ranks_make_is_refused():
    def script(comm):
        with sw.distribute(Pair(lerp), batch="local") as run:
            run.backward(squared, torch.ones(1 - comm.rank, 4))

    with pytest.raises(sw.UsageError, match=r"a write to slow\.0\.weight.*between steps"):
        sw.spawn(script, 2, "threads", timeout=60)
