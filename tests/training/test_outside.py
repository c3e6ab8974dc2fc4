"""Parameters outside the model train as in one process if their optimizer is given, and else are refused."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from tests.checkpoint.legs import assert_same, on_threads
from tests.crew import on
from tests.training.models import Net, rows, squared_error
from tests.training.parity import adamw, assert_parity, sgd


def parts():
    """A centre loss and a learned temperature, the second a plain tensor."""
    model, centres = Net(), nn.Parameter(torch.randn(4, 3))
    temperature = torch.rand((), requires_grad=True)

    def loss_fn(model, batch):
        outputs, nearest = model(batch[0]), centres[(batch[1][:, 0] > 0).long()]
        return F.mse_loss(outputs * temperature, batch[1]) + F.mse_loss(outputs, nearest)

    return model, {"centres": centres, "temperature": temperature}, loss_fn


def training(shared=False, plain_loop=False, no_sync=False, **options):
    def script(world):
        model, outside, loss_fn = parts()
        optimizers = [sgd(model.parameters()), adamw(outside.values())]
        if shared:
            optimizers = [sgd([*model.parameters(), *outside.values()])]
        run = world.distribute(model, optimizers, **options)
        for step, batch in enumerate(run.batches(rows(25), 6, drop_last=plain_loop)):
            with run.no_sync() if no_sync and step % 2 else contextlib.nullcontext():
                loss_fn(model, batch).backward() if plain_loop else run.backward(loss_fn, batch)
            if no_sync and step % 2:
                continue
            world.note("norms", run.clip_grad_norm(0.5))
            world.note("tensors", {name: each.grad for name, each in outside.items()})
            for optimizer in optimizers:
                world.step(optimizer)
                optimizer.zero_grad()
        world.note("tensors", outside)

    return script


WAYS = {
    "its own optimizer": training(),
    "the model's optimizer": training(shared=True),
    "micro-batches": training(micro_batches=2),
    "a plain loop": training(plain_loop=True),
    "no_sync": training(no_sync=True),
    "an exact sync policy": training(sync="high_bandwidth"),
}


@on(["gloo"], [3])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize("way", WAYS)
def test_parity(crew, way, strategy):
    assert_parity(crew, WAYS[way], strategy)


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero1", "zero3", "tp=2"])
def test_parity_in_shared_memory(crew, strategy):
    assert_parity(crew, training(), strategy)


@on(["threads"], [4])
def test_parity_on_a_hybrid_mesh(crew):
    assert_parity(crew, training(no_sync=True), "dp=2,fsdp=2")


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_one_optimizer_for_two_models_and_a_temperature_that_only_the_second_uses(crew, strategy):
    def script(world):
        first, second, scale = Net(), Net(), nn.Parameter(torch.rand(3))
        optimizer = sgd([*first.parameters(), *second.parameters(), scale])
        runs = [world.distribute(model, optimizer) for model in (first, second)]
        for batch in runs[0].batches(rows(13), 5):
            runs[0].backward(squared_error, batch)
            runs[1].backward(lambda model, batch: F.mse_loss(model(batch[0]) * scale, batch[1]), batch)
            world.step(optimizer)
            optimizer.zero_grad()
        world.note("tensors", {"scale": scale})

    assert_parity(crew, script, strategy)


@on(["shm"], [2])
def test_only_an_outside_parameter_trains(crew):
    def script(world):
        model, outside, loss_fn = parts()
        run = world.distribute(model.requires_grad_(False), optimizer := sgd(outside.values()))
        for batch in run.batches(rows(13), 5):
            run.backward(loss_fn, batch)
            optimizer.step()
        world.note("tensors", outside)

    assert_parity(crew, script, "zero3")


def test_an_overflow_outside_the_model_skips_the_step():
    model, scale = Net(), nn.Parameter(torch.zeros(()))
    optimizers = [sgd([scale]), sgd(model.parameters())]
    with sw.distribute(model, optimizers, precision="fp16") as run:
        run.backward(lambda model, x: model(x).mean() * 1e-3 + scale.sqrt(), torch.ones(2, 5))
        with pytest.warns(sw.ShardwiseWarning, match="A step was skipped"):
            [optimizer.step() for optimizer in optimizers]

    assert (scale.item(), run.skipped_steps) == (0, 1)


def test_they_resume_with_their_optimizer(tmp_path):
    def leg(seed, folder, steps):
        torch.manual_seed(seed)
        model, outside, loss_fn = parts()
        optimizers = [sgd(model.parameters()), adamw(outside.values())]
        with sw.distribute(model, optimizers) as run:
            batches = run.batches(rows(24), 4)
            run.load(folder, {"batches": batches}, missing_ok=True)
            for _, batch in zip(range(steps), batches, strict=False):
                run.backward(loss_fn, batch)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            run.save(folder, {"batches": batches})
            return outside | run.full_state_dict()

    unbroken = on_threads(2, lambda _: leg(0, tmp_path / "whole", 4))
    on_threads(2, lambda _: leg(0, tmp_path / "broken", 2))
    assert_same(on_threads(2, lambda _: leg(1, tmp_path / "broken", 2)), unbroken)


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize(("plain_loop", "steps"), [(False, 0), (True, 1)])
def test_an_optimizer_that_was_not_given_is_refused(crew, strategy, plain_loop, steps):
    def script(_):
        model, outside, loss_fn = parts()
        other = sgd(outside.values())
        with sw.distribute(model, sgd(model.parameters()), strategy) as run:
            for step, batch in enumerate(run.batches(rows(8), 4)):
                loss_fn(model, batch).backward() if plain_loop else run.backward(loss_fn, batch)
                if step == steps:
                    with pytest.raises(sw.UsageError, match=r"shape \[4, 3\].*pass this optimizer too"):
                        other.step()
                    return step
                other.step()
        return None

    assert crew.run(script) == [steps] * 2


@on(["shm"], [2])
def test_one_rank_may_train_a_model_of_its_own(crew):
    def script(comm):
        model, probe = Net(), nn.Linear(5, 3)
        optimizer, before = sgd(probe.parameters()), probe.bias.clone()
        with sw.distribute(model) as run:
            for batch in run.batches(rows(12), 4):
                run.backward(squared_error, batch)
                if comm.rank == 0:
                    squared_error(probe, batch).backward()
                    optimizer.step()
        return not torch.equal(probe.bias, before)

    assert crew.run(script) == [True, False]


def test_an_optimizer_of_another_model_is_refused():
    model = Net()
    with pytest.raises(sw.UsageError, match="holds none of the model's parameters"):
        sw.distribute(model, sgd(copy.deepcopy(model).parameters()))
