"""A hook on a parameter gives one process's result, or is refused."""

import contextlib
import functools

import pytest
import torch

import shardwise as sw
from tests.crew import on
from tests.training.models import Net, rows, squared_error
from tests.training.parity import assert_parity, sgd


def clamp_accumulated(parameter):
    if parameter.grad is not None:
        parameter.grad.clamp_(-0.01, 0.01)


NOT_LINEAR = {
    "a clamp that no term reaches": lambda p: p.register_hook(lambda gradient: gradient.clamp(-50, 50)),
    "in place": lambda p: p.register_hook(lambda gradient: gradient.sign_() is None or None),
    "noise": lambda p: p.register_hook(lambda gradient: gradient + 1e-4 * torch.randn_like(gradient)),
    "after accumulation": lambda p: p.register_post_accumulate_grad_hook(clamp_accumulated),
}


@on(["shm"], [2])
@pytest.mark.parametrize(("strategy", "is_early"), [("ddp", False), ("zero3", False), ("zero3", True)])
@pytest.mark.parametrize("kind", NOT_LINEAR)
def test_on_a_rank_s_own_rows_a_hook_that_is_not_linear_is_refused(crew, kind, strategy, is_early):
    def script(_):
        model = Net()
        is_early and NOT_LINEAR[kind](model.head.weight)
        with sw.distribute(model, strategy=strategy, batch="local") as run:
            is_early or NOT_LINEAR[kind](model.head.weight)
            with pytest.raises(sw.UsageError, match=r"A hook on head.weight changes.*clip_grad_value_"):
                run.backward(squared_error, next(iter(run.batches(rows(4), 4))))

    crew.run(script)


@on(["gloo"], [3])
def test_linear_hooks_train_and_readers_are_called_once(crew):
    def script(world):
        model, seen = Net(), []
        run = world.distribute(model, optimizer := sgd(model.parameters()))
        model.head.weight.register_hook(lambda gradient: (gradient - gradient.mean(1, keepdim=True)) * 0.3)
        model.head.bias.register_hook(seen.append)
        handle = model.stem.bias.register_hook(torch.zeros_like)
        for batch in run.batches(rows(12), 6):
            run.backward(squared_error, batch)
            world.step(optimizer)
            optimizer.zero_grad()
            handle.remove()
        assert len(seen) == 2

    assert_parity(crew, script, "zero3")


def with_hooks(world, plain_loop=False, **options):
    """Only the first rank logs. Two batches are accumulated for each step."""
    model, norms, squares = Net(), [], torch.zeros(3)
    run = world.distribute(model, optimizer := sgd(model.parameters()), **options)
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model.head.bias.register_hook(lambda gradient: (squares.add_(gradient.square()), gradient / 2)[1])
    model.stem.bias.register_post_accumulate_grad_hook(lambda each: world.note("norms", each.grad.norm()))
    if not world.rank:
        model.stem.weight.register_hook(lambda gradient: norms.append(gradient.norm()))
    for step, batch in enumerate(run.batches(rows(28), 7)):
        with run.no_sync() if step == 2 else contextlib.nullcontext():
            squared_error(model, batch).backward() if plain_loop else run.backward(squared_error, batch)
        if step % 2:
            world.step(optimizer)
            optimizer.zero_grad()
    total = sum(norms, torch.zeros(()))
    world.strategy and run.comm.broadcast(total)
    world.note("tensors", {"squares": squares, "norms": total})


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize("options", [{}, {"plain_loop": True}, {"micro_batches": 2}], ids=str)
def test_on_a_global_batch_any_hook_gets_one_device_s_gradient(crew, strategy, options):
    assert_parity(crew, functools.partial(with_hooks, **options), strategy)


class Routed(torch.nn.Module):
    """Only the first row goes to the expert."""

    def __init__(self):
        super().__init__()
        self.table, self.expert = torch.nn.Embedding(8, 3, sparse=True), torch.nn.Linear(3, 3)

    def forward(self, ids, x):
        x = x + self.table(ids)
        (chosen,) = torch.where(ids == 0)
        return x.index_add(0, chosen, self.expert(x[chosen])) if len(chosen) else x


def with_an_expert_and_a_sparse_table(world, plain_loop=False, **options):
    run = world.distribute(
        model := Routed(), optimizer := torch.optim.SGD(model.parameters(), 0.1), **options
    )
    model.table.weight.register_hook(lambda gradient: gradient.coalesce() * 0.5)
    model.expert.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model.expert.bias.register_post_accumulate_grad_hook(lambda each: world.note("norms", each.grad.norm()))

    def loss_fn(model, batch):
        return model(*batch).square().mean()

    for _ in range(3):
        batch = torch.arange(6), torch.arange(18.0).sin().view(6, 3)
        batch = run.split(batch) if world.strategy else batch
        loss_fn(model, batch).backward() if plain_loop else run.backward(loss_fn, batch)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize("options", [{}, {"plain_loop": True}, {"micro_batches": 2}], ids=str)
def test_a_hook_on_a_sparse_gradient_or_on_one_that_only_some_rows_have(crew, options):
    assert_parity(crew, functools.partial(with_an_expert_and_a_sparse_table, **options), "zero3")


def test_under_fp16_a_hook_gets_the_gradient_without_the_loss_scale():
    def script(comm):
        torch.manual_seed(0)
        with sw.distribute(model := Net(), strategy="ddp", precision="fp16") as run:
            (batch,), gradients = run.batches(rows(6), 6), []
            for _ in range(2):
                model.zero_grad()
                run.backward(lambda model, batch: squared_error(model, batch) / 100, batch)
                gradients.append(model.head.weight.grad.clone())
                model.head.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
            torch.testing.assert_close(*gradients, rtol=1e-5, atol=0)

    sw.spawn(script, 2, "threads", timeout=60)


class Hooking(torch.nn.Linear):
    def forward(self, x):
        weight = self.weight * 2
        weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        return torch.nn.functional.linear(x, weight, self.bias)


def hooking_in_the_step(world):
    model = torch.nn.Sequential(torch.nn.Linear(5, 4), Hooking(4, 3))
    run = world.distribute(model, optimizer := sgd(model.parameters()))

    def loss_fn(model, batch):
        model[0].weight.register_hook(lambda gradient: gradient.tanh() / 2)
        return squared_error(model, batch)

    for batch in run.batches(rows(12), 6):
        world.train_on(batch, loss_fn, model, optimizer, plain_loop=False)


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_the_step_may_put_hooks_on_weights(crew, strategy):
    assert_parity(crew, hooking_in_the_step, strategy)


def test_micro_batches_refuse_a_hook_that_needs_the_whole_gradient_of_a_derived_weight():
    def script(comm):
        with sw.distribute(torch.nn.Sequential(torch.nn.Linear(5, 4), Hooking(4, 3)), micro_batches=2) as run:
            (batch,) = run.batches(rows(6), 6)
            with pytest.raises(sw.UsageError, match="all the micro-batches"):
                run.backward(squared_error, batch)

    sw.spawn(script, 2, "threads", timeout=60)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, choices):
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (chosen := choices == number).any():
                y[chosen] = expert(x[chosen])
        return y


def with_a_penalty_on_unused_experts(world, plain_loop):
    """So a rank comes to the gradient of an expert that it has not used before the others do."""
    run = world.distribute(model := Experts(), optimizer := sgd(model.parameters()))
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))

    def loss_fn(model, batch):
        return model(*batch).square().mean() + sum(each.square().sum() for each in model.parameters()) / 50

    for choices in ([0, 0, 1, 1, 1, 2], [2, 1, 0, 0, 0, 0]):
        batch = torch.arange(24.0).sin().view(6, 4), torch.tensor(choices)
        world.train_on(run.split(batch) if world.strategy else batch, loss_fn, model, optimizer, plain_loop)


@on(["gloo"], [3])
@pytest.mark.parametrize("plain_loop", [False, True])
def test_ranks_may_come_to_their_hooks_in_different_orders(crew, plain_loop):
    assert_parity(crew, functools.partial(with_a_penalty_on_unused_experts, plain_loop=plain_loop), "zero3")
