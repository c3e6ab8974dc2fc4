"""A hook on a parameter sees one term of its gradient. It gives one process's result, or is refused."""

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
def test_a_hook_that_is_not_linear_is_refused(crew, kind, strategy, is_early):
    def script(_):
        model = Net()
        is_early and NOT_LINEAR[kind](model.head.weight)
        with sw.distribute(model, strategy=strategy) as run:
            is_early or NOT_LINEAR[kind](model.head.weight)
            with pytest.raises(sw.UsageError, match=r"A hook on head.weight changes.*clip_grad_value_"):
                run.backward(squared_error, next(iter(run.batches(rows(4), 4))))

    crew.run(script)


@on(["gloo"], [3])
def test_linear_hooks_train_and_readers_are_called_once_for_each_term(crew):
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
