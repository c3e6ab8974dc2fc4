"""Replicas that train independently: what they never wait for, and when they are equal again."""

import math
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.sync import AsyncSGD, LocalSGD
from tests.crew import TIMEOUT, on
from tests.sync import simulation as sim
from tests.sync.simulation import assert_identical, assert_near, flat, loss_fn, part, start, take_steps

pytestmark = on(["gloo"], [3])
each_policy = pytest.mark.parametrize("sync", [LocalSGD(4), AsyncSGD(3)], ids=str)


def wait_for(*paths):
    deadline = time.monotonic() + TIMEOUT
    while not all(map(Path.exists, paths)):
        assert time.monotonic() < deadline, f"never saw {paths}"
        time.sleep(0.005)


@each_policy
def test_nothing_blocks_between_syncs(crew, tmp_path, sync):
    def job(comm):
        _, optimizer, run = start(sync)
        with run:
            if run.rank == 1:  # It does not even begin until the others have taken three steps.
                wait_for(tmp_path / "0", tmp_path / "2")
            losses = take_steps(run, optimizer, range(3), clip=0.5)
            (tmp_path / str(run.rank)).touch()
            return losses[0]

    expected = [loss_fn(sim.build(), part(0, rank, 3)).item() for rank in range(3)]
    assert crew.run(job) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_a_fast_rank_gets_just_as_far_ahead_as_allowed(crew, tmp_path, staleness):
    steps = 12

    def job(comm):
        _, optimizer, run = start(AsyncSGD(staleness))
        others, leads = [rank for rank in range(3) if rank != run.rank], []

        def furthest():
            return max(int(path.name.split()[1]) for r in others for path in tmp_path.glob(f"{r} *"))

        with run:
            (tmp_path / f"{run.rank} 0").touch()
            run.comm.barrier()
            for done in range(steps):
                if done % 4 == 0 and done // 4 == run.rank:  # Stalls until the others can go no further.
                    wait_for(*(tmp_path / f"{rank} {done + staleness}" for rank in others))
                    time.sleep(0.1)
                leads.append(furthest() - done)
                take_steps(run, optimizer, [done])
                (tmp_path / f"{run.rank} {done + 1}").touch()
        return max(leads)

    assert crew.run(job) == [staleness] * 3


def test_replicas_are_identical_after_each_sync_and_only_then(crew):
    def job(comm):
        model, optimizer, run = start(LocalSGD(3, warmup=2, outer_momentum=0.5), optimizer=sim.adam)
        with run:
            alike = []
            for step in range(9):
                take_steps(run, optimizer, [step])
                everyones = run.gather(flat(model.parameters())[None])
                alike.append(bool((everyones == everyones[0]).all()))
            return alike

    assert crew.run(job)[0] == [True, True, False, False, True, False, False, True, False]


class Normed(sim.Net):
    def __init__(self):
        super().__init__()
        self.layers.insert(1, nn.BatchNorm1d(67))


def enter_gathered(run):
    with run.gathered():
        pass


@each_policy
@pytest.mark.parametrize(
    "call",
    [
        lambda run: run.evaluate(loss_fn, [part(0, run.rank, 3)]),
        lambda run: run.predict(lambda model, x: model(x), torch.ones(2, 5)),
        sw.Run.full_state_dict,
        enter_gathered,
        sw.Run.close,
    ],
    ids=["evaluate", "predict", "full_state_dict", "gathered", "close"],
)
def test_whatever_shows_the_model_synchronises_first(crew, sync, call):
    def job(comm):
        model, optimizer, run = start(sync, model=Normed)
        with run:
            take_steps(run, optimizer, [0, 4])
            before = flat(model.parameters())
            model.eval()
            call(run)
            return before, model.state_dict()

    befores, afters = zip(*crew.run(job), strict=True)
    assert not torch.equal(befores[0], befores[1])
    assert_identical(afters)


def test_a_replica_without_rows_has_a_loss_of_zero(crew):
    def job(comm):
        _, optimizer, run = start(LocalSGD(2))
        with run:
            return take_steps(run, optimizer, [3])[0]

    assert crew.run(job) == [pytest.approx(loss_fn(sim.build(), sim.batch(3)).item()), 0, 0]


@pytest.mark.parametrize("sync", [LocalSGD(1), sw.sync.Exact()], ids=str)
def test_a_plain_loop_with_accumulation(crew, sync):
    def job(comm):
        model, optimizer, run = start(sync)
        with run:
            for _ in range(2):
                with run.no_sync():
                    loss_fn(model, part(0, run.rank, 3)).backward()
                loss_fn(model, part(4, run.rank, 3)).backward()
                optimizer.step()
                optimizer.zero_grad()
            return sim.weights(run)

    model = sim.build()
    for _ in range(2):
        (loss_fn(model, sim.batch(0)) + loss_fn(model, sim.batch(4))).backward()
        sim.sgd(model.parameters()).step()
        model.zero_grad()
    assert_near(crew.run(job)[0], flat(model.parameters()))


class Pair:
    """Two optimizers on one model."""

    def __init__(self, parameters):
        self.both = [sim.sgd(parameters[:3]), sim.sgd(parameters[3:])]

    def step(self):
        for optimizer in self.both:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.both:
            optimizer.zero_grad()


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = sim.sgd(parameters)

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("make", [Pair, Wrapping])
def test_optimizers_that_are_built_later_make_one_step_between_them(crew, make):
    def job(comm, sync):
        model = sim.build()
        with sw.distribute(model, sync=sync) as run:
            take_steps(run, make(list(model.parameters())), range(7))
            return sim.weights(run)

    assert_near(crew.run(job, LocalSGD(3))[0], sim.local_sgd(3, 3))
    assert_near(crew.run(job, AsyncSGD(2))[0], sim.async_sgd(3, 2))


@pytest.mark.parametrize("sync", [LocalSGD(2), LocalSGD(2, outer_momentum=0.9), AsyncSGD(2)], ids=str)
def test_frozen_weights_stay_put_and_a_write_counts_once(crew, sync):
    def job(comm):
        model, optimizer, run = start(sync)
        frozen, unused = model.layers[0].weight.requires_grad_(False), model.temperature
        before = frozen.clone()
        model.forward = model.layers.forward
        with run:
            take_steps(run, optimizer, range(2))
            unused.data.add_(1)
            take_steps(run, optimizer, range(2, 5))
        return torch.equal(frozen, before), unused.item()

    assert crew.run(job) == [(True, pytest.approx(1.7))] * 3


@each_policy
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(crew, sync, dtype):
    def job(comm):
        model = nn.ParameterList([torch.ones(5, dtype=dtype)])
        optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64)
        with sw.distribute(model, optimizer, sync=sync) as run:
            for _ in range(7):  # Each step is exact in any dtype, and the weight is beyond fp16.
                run.backward(lambda model, _: sw.Loss(model[0].sum() * (run.rank + 1), 1e7), torch.ones(1))
                optimizer.step()
                optimizer.zero_grad()
        return model[0].detach()

    results = crew.run(job)
    assert_identical(results)
    expected = torch.full((5,), 1 - 7 * 2 / 64, dtype=dtype)
    torch.testing.assert_close(results[0], expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_a_teacher_is_welcome_if_it_is_frozen(crew):
    def job(comm):
        teacher = sim.build()
        _, optimizer, run = start(LocalSGD(2))

        def distil(model, rows):
            return loss_fn(model, rows) + 0 * teacher(rows[:, :5]).sum()

        with run, sw.distribute(teacher, strategy="ddp"):
            with pytest.raises(sw.UsageError, match="freeze the one that is called"):
                run.backward(distil, part(0, run.rank, 3))
            teacher.requires_grad_(False)
            for step in range(3):
                run.backward(distil, part(step, run.rank, 3))
                optimizer.step()
                optimizer.zero_grad()
            return sim.weights(run)

    assert_near(crew.run(job)[0], sim.local_sgd(3, 2, steps=3))


def test_updates_by_hand_are_refused(crew):
    def job(comm):
        model, _, run = start(LocalSGD(2))

        def loop():
            for _ in range(5):
                run.backward(loss_fn, part(0, run.rank, 3))
                for parameter in model.parameters():
                    parameter.data -= 0.1 * parameter.grad

        with run, pytest.raises(sw.UsageError, match="counts the steps of torch optimizers"):
            loop()

    crew.run(job)


@each_policy
def test_replicas_end_equal_even_if_the_script_clamps_them(crew, sync):
    def job(comm):
        model, optimizer, run = start(sync)
        with run:
            for step in range(3):
                take_steps(run, optimizer, [step])
                model.layers[0].weight.data.clamp_(-0.1, 0.1)
            return sim.weights(run)

    assert_identical(crew.run(job))


def test_a_first_sync_may_come_in_inference_mode(crew):
    def job(comm, mode):
        _, optimizer, run = start(LocalSGD(2, outer_momentum=0.5, compress=sw.sync.Compress("int8")))
        with run:
            take_steps(run, optimizer, [0])
            with mode():
                run.evaluate(loss_fn, [sim.batch(0)])
            take_steps(run, optimizer, [1])
            return sim.weights(run)

    assert_identical(crew.run(job, torch.inference_mode) + crew.run(job, torch.no_grad))


@each_policy
def test_a_replica_that_overflows_skips_its_step_alone(crew, sync):
    def job(comm):
        _, optimizer, run = start(sync, precision="fp16")
        with run, warnings.catch_warnings(action="ignore"):
            for step in range(4):
                size = math.inf if (run.rank, step) == (1, 1) else 0.01
                run.backward(lambda model, rows, size=size: size * loss_fn(model, rows), sim.batch(0))
                optimizer.step()
                optimizer.zero_grad()
            return run.skipped_steps, sim.weights(run)

    skipped, weights = zip(*crew.run(job), strict=True)
    assert skipped == (0, 1, 0)
    assert weights[0].isfinite().all()
    assert_identical(weights)


def test_buffers_are_made_equal_between_a_backward_and_its_step(crew):
    def job(comm):
        _, _, run = start(LocalSGD(2), model=Normed)
        with run:
            run.backward(loss_fn, part(0, run.rank, 3))
            return run.full_state_dict()

    assert_identical(crew.run(job))


def test_freezing_a_weight_does_not_put_off_an_average(crew):
    def job(comm):
        model, optimizer, run = start(LocalSGD(1))
        with run:
            model.temperature.requires_grad_(False)
            take_steps(run, optimizer, [0])
            return flat(model.parameters())

    assert_identical(crew.run(job))
