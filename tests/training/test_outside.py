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


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize("way", WAYS)
def test_parity(crew, way, strategy):
    assert_parity(crew, WAYS[way], strategy)


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["zero1", "zero3", "tp=2"])
def test_parity_in_shared_memory(crew, strategy):
    assert_parity(crew, training(), strategy)


@pytest.mark.slow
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


def test_a_checkpoint_with_other_outside_parameters_is_refused(tmp_path):
    for count in (1, 2):
        with sw.distribute(
            model := Net(), [sgd(model.parameters()), sgd(list(parts()[1].values())[:count])]
        ) as run:
            if count == 1:
                run.save(tmp_path)
                continue
            with pytest.raises(sw.CheckpointError, match="other parameters outside the model"):
                run.load(tmp_path)


def in_the_loss(run, model, head, batch):
    run.backward(lambda model, batch: F.mse_loss(head(model(batch[0])), batch[1]), batch)


def in_a_plain_loss(run, model, head, batch):
    F.mse_loss(head(model(batch[0])), batch[1]).backward()


def as_a_probe(run, model, head, batch):
    squared_error(model, batch).backward()
    F.mse_loss(head(model(batch[0]).detach()), batch[1]).backward()


def on_a_frozen_model(run, model, head, batch):
    in_a_plain_loss(run, model.requires_grad_(False), head, batch)


def reduced_by_hand(run, model, head, batch):
    in_a_plain_loss(run, model, head, batch)
    for parameter in head.parameters():
        run.comm.all_reduce(parameter.grad, "avg")


def steps_with_a_head(comm, strategy, backward):
    """How many steps an optimizer that was not given takes before an error."""
    torch.manual_seed(0)
    model, head, steps = Net(), nn.Linear(3, 3), 0
    other = sgd(head.parameters())
    with sw.distribute(model, sgd(model.parameters()), strategy, batch="local") as run:
        try:
            for batch in run.batches(rows(32), 4):
                backward(run, model, head, batch)
                other.step()
                steps += 1
        except sw.UsageError as error:
            return steps, "pass this optimizer too" in str(error)
    return steps, False


@on(["shm"], [2])
@pytest.mark.parametrize(
    ("strategy", "backward", "outcome"),
    [
        *((strategy, in_the_loss, (0, True)) for strategy in ("ddp", "zero3")),
        *(
            (strategy, way, (1, True))
            for strategy in ("ddp", "zero3")
            for way in (in_a_plain_loss, as_a_probe)
        ),
        ("zero3", on_a_frozen_model, (1, True)),
        ("zero3", reduced_by_hand, (8, False)),
    ],
)
def test_an_optimizer_that_was_not_given_may_not_train_apart(crew, strategy, backward, outcome):
    assert crew.run(steps_with_a_head, strategy, backward) == [outcome] * 2


@on(["shm"], [2])
@pytest.mark.parametrize("backward", [in_the_loss, in_a_plain_loss, as_a_probe])
def test_on_global_batches_a_module_that_was_not_given_trains_as_on_one_device(crew, backward):
    def script(world):
        torch.manual_seed(0)
        model, head = Net(), nn.Linear(3, 3)
        run, other = world.distribute(model), sgd(head.parameters())
        for batch in run.batches(rows(11), 4):
            backward(run, model, head, batch)
            other.step()
        world.note("tensors", head.state_dict())

    assert_parity(crew, script, "zero3")


@on(["shm"], [2])
def test_each_batch_may_have_a_perturbation_with_its_own_optimizer(crew):
    def script(world):
        model = Net()
        run = world.distribute(model, optimizer := sgd(model.parameters()))
        for inputs, targets in run.batches(rows(24), 4):
            delta = torch.zeros_like(inputs, requires_grad=True)
            attack = torch.optim.SGD([delta], lr=0.1, maximize=True)
            for _ in range(2):
                F.mse_loss(model(inputs + delta), targets, reduction="sum").backward()
                attack.step()
            optimizer.zero_grad()
            run.backward(squared_error, (inputs + delta.detach(), targets))
            world.step(optimizer)

    assert_parity(crew, script, "zero3")


@on(["shm"], [2])
def test_one_rank_may_train_a_model_of_its_own(crew):
    def script(comm):
        model, probe = Net(), nn.Linear(5, 3)
        optimizer, before = sgd(probe.parameters()), probe.bias.clone()
        with sw.distribute(model) as run:
            for batch in run.batches(rows(12), 4):
                run.backward(squared_error, batch)
                own = run.local(batch)
                if comm.rank == 0:
                    squared_error(probe, own).backward()
                    optimizer.step()
        return not torch.equal(probe.bias, before)

    assert crew.run(script) == [True, False]


def test_an_optimizer_of_another_model_is_refused():
    model = Net()
    with pytest.raises(sw.UsageError, match="holds none of the model's parameters"):
        sw.distribute(model, sgd(copy.deepcopy(model).parameters()))
