"""Training loops as people write them. Each runs as it is in a plain process and on every rank."""

import copy
import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import default_collate

from tests.hard_cases.habits import next_token
from tests.hard_cases.models import Counting, Language, small
from tests.training.models import LLAMA, Net, llama, rows, squared_error, texts
from tests.training.parity import adamw, sgd


def begin(world, build=small, optimizer=sgd, **options):
    model = build()
    optimizer = optimizer(model.parameters())
    return world.distribute(model, optimizer, **options), model, optimizer


def share(run, samples):
    return next(iter(run.batches(samples, len(samples))))


def steps(world, run, optimizer, loss_fn=squared_error, count=3):
    """Yields between each backward pass and its step. 12 rows divide evenly among the ranks."""
    for batch in run.batches(rows(12 * count), 12):
        world.note("losses", run.backward(loss_fn, batch))
        yield batch
        world.step(optimizer)
        optimizer.zero_grad()


def fit(*arguments, **options):
    list(steps(*arguments, **options))


def by_rank(world, loss_of):
    """A loss in which each rank calls `loss_of(rank, model, batch)`. The plain process plays them all."""
    rank, size = world.rank, world.size
    if world.strategy:
        return lambda model, batch: loss_of(rank, model, batch)

    def loss_fn(model, batch):
        shares = zip(*(each.chunk(size) for each in batch), strict=True)
        return sum(loss_of(rank, model, own) for rank, own in enumerate(shares)) / size

    return loss_fn


def through(model, blocks, batch):
    return squared_error(nn.Sequential(model.stem, *blocks, model.head), batch)


def an_expert_for_each_rank(world, batch="local"):
    run, _, optimizer = begin(world, Net, adamw, batch=batch)
    fit(world, run, optimizer, by_rank(world, lambda rank, m, batch: through(m, [m.blocks[rank % 2]], batch)))


def layer_drop_on_each_rank(world, batch="local"):
    generators = [random.Random(rank) for rank in range(world.size)]

    def loss_of(rank, model, batch):
        return through(model, [block for block in model.blocks if generators[rank].random() < 0.5], batch)

    run, _, optimizer = begin(world, Net, adamw, batch=batch)
    fit(world, run, optimizer, by_rank(world, loss_of))


def thawing_into_a_new_group(world):
    model = small()
    model[0].requires_grad_(False)
    optimizer = adamw(model[1:].parameters())
    fit(world, run := world.distribute(model, optimizer), optimizer, count=1)
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
    fit(world, run, optimizer)


def schedulers_before_and_after(world):
    model = small()
    optimizer = adamw(model.parameters())
    before = lr_scheduler.LinearLR(optimizer, 0.1)
    run = world.distribute(model, optimizer)
    after = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        fit(world, run, optimizer, count=1)
        before.step(), after.step()


def two_optimizers_one_built_later(world):
    model = small()
    first = sgd([p for p in model.parameters() if p.ndim == 2])
    run = world.distribute(model, first)
    second = adamw([p for p in model.parameters() if p.ndim == 1])
    for _ in steps(world, run, first):
        world.step(second)
        second.zero_grad()


def adversaries(world):
    """The forger's loss also leaves gradients in the critic, which the script drops."""
    (forging, forger, first), (judging, critic, second) = (
        begin(world, lambda: nn.Sequential(*small(), nn.Linear(3, 5)), adamw),
        begin(world, small, adamw),
    )

    def judged(critic, batch):
        return (F.softplus(-critic(batch[0].sin())) + F.softplus(critic(forger(batch[0]).detach()))).mean()

    for batch in forging.batches(rows(12), 6):
        second.zero_grad()
        world.note("losses", judging.backward(judged, batch))
        world.step(second)
        first.zero_grad()
        world.note("losses", forging.backward(lambda m, b: F.softplus(-critic(m(b[0]))).mean(), batch))
        world.note("gradients", {name: p.grad for name, p in critic.named_parameters()})
        world.step(first)


def averaging(make, update):
    """An average of the weights, made before the first step, and then loaded into the model to be judged."""

    def script(world):
        run, model, optimizer = begin(world)
        average = make(model)
        for _ in range(3):
            fit(world, run, optimizer, count=1)
            with torch.no_grad():
                state = update(average, model)
        world.note("tensors", state)
        model.load_state_dict(state)
        fit(world, run, optimizer, count=1)

    return script


def _decay_parameters(average, model):
    for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
        mean.data.mul_(0.9).add_(parameter.data, alpha=0.1)
    return average.state_dict()


def _update_averaged_model(average, model):
    average.update_parameters(model)
    return average.module.state_dict()


average_by_deepcopy = averaging(lambda model: copy.deepcopy(model).requires_grad_(False), _decay_parameters)
average_by_averaged_model = averaging(swa_utils.AveragedModel, _update_averaged_model)
ema_by_averaged_model = averaging(
    lambda model: swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)),
    _update_averaged_model,
)
average_by_lerp = averaging(
    lambda model: {name: value.clone() for name, value in model.state_dict().items()},
    lambda average, model: {name: average[name].lerp_(v, 0.1) for name, v in model.state_dict().items()},
)


def a_teacher_that_follows_the_student(world):
    """Copied before `distribute`, so it is an ordinary model."""
    model = small()
    teacher, optimizer = copy.deepcopy(model).requires_grad_(False), sgd(model.parameters())
    run = world.distribute(model, optimizer)
    teacher.load_state_dict(run.full_state_dict())
    for _ in steps(world, run, optimizer, lambda m, b: F.mse_loss(m(b[0]), teacher(b[0]) + b[1])):
        for name, value in run.full_state_dict().items():
            teacher.get_parameter(name).lerp_(value, 0.5)


def a_step_with_a_closure(world):
    run, _, optimizer = begin(world, optimizer=lambda parameters: torch.optim.LBFGS(parameters, max_iter=3))
    batch = share(run, rows(12))

    def closure():
        optimizer.zero_grad()
        return run.backward(squared_error, batch)

    world.note("losses", optimizer.step(closure))


def an_optimizer_restored_from_its_state_dict(world):
    run, model, first = begin(world, optimizer=adamw)
    fit(world, run, first)
    second = adamw(model.parameters())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    fit(world, run, second)


def clipping(clip):
    def script(world):
        run, model, optimizer = begin(world, lambda: Net(depth=1))
        for _ in steps(world, run, optimizer):
            if (norm := clip(list(model.parameters()))) is not None:
                assert norm > 0.1, "the clipping must bite"
                world.note("norms", torch.tensor(float(norm)))

    return script


def _clip_by_hand(parameters):
    norm = math.sqrt(sum(p.grad.data.norm(2).item() ** 2 + p.grad.abs().sum().item() for p in parameters))
    for parameter in parameters:
        parameter.grad.div_(norm)
    return norm


stock_clip_norm = clipping(lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1))
stock_clip_max = clipping(lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1, math.inf))
stock_clip_value = clipping(lambda parameters: nn.utils.clip_grad_value_(parameters, 0.01))
clip_by_hand = clipping(_clip_by_hand)


def poisoned(model, batch):
    """The last row alone can make one element of one gradient infinite."""
    return squared_error(model, batch) + (model[4].bias[2] * batch[2]).mean()


def poisons(run):
    for step in range(3):
        poison = [0.0] * 11 + [math.inf if step == 1 else 0.0]
        yield share(run, [(*row, torch.tensor(each)) for row, each in zip(rows(12), poison, strict=True)])


def skipping_by_hand(world):
    run, model, optimizer = begin(world)
    for batch in poisons(run):
        run.backward(poisoned, batch)
        if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
            world.step(optimizer)
        optimizer.zero_grad()


def grad_scaler(world):
    (run, _, optimizer), scaler = begin(world), torch.amp.GradScaler("cpu", growth_interval=1)
    for batch in poisons(run):
        run.backward(lambda model, batch: scaler.scale(poisoned(model, batch)), batch)
        scaler.unscale_(optimizer)
        world.note("norms", run.clip_grad_norm(0.1).nan_to_num(0, 0))
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        world.note("norms", torch.tensor(scaler.get_scale()))


def two_forwards_and_a_retained_graph(world):
    run, model, optimizer = begin(world, Net)
    first, second = (squared_error(model, share(run, rows(12, seed=seed))) for seed in (1, 2))
    first.backward(retain_graph=True), second.backward(), first.backward()
    world.step(optimizer)


def autocast_around_backward(world):
    run, _, optimizer = begin(world)
    for batch in run.batches(rows(24), 12):
        with torch.autocast("cpu", torch.bfloat16):
            world.note("losses", run.backward(squared_error, batch))
        world.step(optimizer)
        optimizer.zero_grad()


def different_models(world):
    world.distribute(nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3 + (world.rank == 1))))


def generating_different_lengths(world):
    run, model, optimizer = begin(world, llama)
    for batch in run.batches(texts(12), 6):
        with run.gathered():
            count = 2 if world.rank else 5
            tokens = model.generate(torch.tensor([[5, 6]]), max_new_tokens=count, min_new_tokens=count)
        world.note("tensors", {"tokens": tokens[0, :4]})
        world.note("losses", run.backward(LLAMA.loss, batch))
        world.step(optimizer)
        optimizer.zero_grad()


def evaluating_seven_samples(world):
    run, model, optimizer = begin(world, Language)
    if world.strategy:
        world.note("losses", run.evaluate(next_token, run.batches(texts(7), 5)))
    else:
        world.note("losses", next_token(model, default_collate(texts(7))))
    world.note("losses", run.backward(next_token, share(run, texts(5))))
    world.step(optimizer)


def predicting_with_another_method(world):
    run, _, optimizer = begin(world, lambda: Net(depth=2))
    fit(world, run, optimizer, count=1)
    world.note("tensors", run.predict(lambda m, b: {"codes": m.body(m.stem(b[0]))}, share(run, rows(7))))


def a_new_length_at_each_step(world):
    run, _, optimizer = begin(world, Language, micro_batches=2)
    for length in (8, 5, 6):
        samples = [{key: value[-length:] for key, value in row.items()} for row in texts(6)]
        world.note("losses", run.backward(next_token, share(run, samples)))
        world.step(optimizer)
        optimizer.zero_grad()


def a_buffer_through_micro_batches(world):
    run, _, optimizer = begin(world, Counting, micro_batches=3)
    for seed in range(2):
        run.backward(squared_error, share(run, rows(6, seed=seed)))
        world.step(optimizer)
        optimizer.zero_grad()
