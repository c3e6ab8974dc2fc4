"""A policy's state in checkpoints, and stopping between syncs."""

import signal

import pytest
import torch

import shardwise as sw
from shardwise.sync import AsyncSGD, Compress, LocalSGD
from tests.crew import on
from tests.sync import simulation as sim
from tests.sync.simulation import adam, assert_identical, assert_near, flat, start, take_steps
from tests.sync.test_local_sgd import wait_for
from tests.training.parity import whole

DILOCO = LocalSGD(2, outer_lr=0.7, outer_momentum=0.9)
STATEFUL = [
    Compress("int8"),
    Compress("topk", ratio=0.02, warmup=1),
    Compress("powersgd", rank=2),
    LocalSGD(3, warmup=1, outer_momentum=0.5, compress=Compress("powersgd", rank=2)),
    AsyncSGD(2),
]


def in_threads(ranks, job):
    return sw.spawn(job, ranks, "threads", timeout=60)


def moments(optimizer):
    states = [optimizer.state[p] for p in optimizer.param_groups[0]["params"] if p.ndim]
    return flat(whole(state[key]) for state in states for key in ("exp_avg", "exp_avg_sq"))


def resume_and_carry_on(comm, folder, sync, strategy, built_later=False):
    results = []
    for resuming in (False, True):
        model = sim.build()
        optimizer = adam(model.parameters())
        with sw.distribute(model, None if built_later else optimizer, strategy, sync=sync) as run:
            if resuming:
                run.load(folder, {"optimizer": optimizer})
            else:
                take_steps(run, optimizer, range(3))
                run.save(folder, {"optimizer": optimizer})
            take_steps(run, optimizer, range(3, 8))
            results.append(sim.weights(run))
    return results


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize(
    ("sync", "strategy", "built_later"),
    [*((sync, "ddp", False) for sync in STATEFUL), (STATEFUL[0], "zero3", False), (DILOCO, "ddp", True)],
    ids=str,
)
def test_resuming_changes_no_bit(crew, tmp_path, sync, strategy, built_later):
    results = crew.run(resume_and_carry_on, tmp_path, sync, strategy, built_later)
    assert_identical([weights for pair in results for weights in pair])


@on(["shm"], [4])
@pytest.mark.parametrize("sync", STATEFUL[2:], ids=str)
def test_resuming_a_hybrid_mesh_changes_no_bit(crew, tmp_path, sync):
    results = crew.run(resume_and_carry_on, tmp_path, sync, "dp=2,fsdp=2")
    assert_identical([weights for pair in results for weights in pair])


LAYOUTS = [
    ((3, "ddp"), (2, "ddp")),
    ((2, "ddp"), (4, "dp=2,fsdp=2")),
    ((4, "dp=2,fsdp=2"), (3, "ddp")),
    ((2, "ddp"), (1, "ddp")),
]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [*LAYOUTS, ((3, "ddp"), (2, "zero3"))], ids=str)
@pytest.mark.parametrize("sync", [Compress("topk", ratio=0.2), Compress("powersgd", rank=8)], ids=str)
def test_no_residual_is_lost_on_another_layout(tmp_path, sync, before, after):
    """One compressed step, and then steps on gradients of zero, add up to one exact step."""

    def save(comm):
        _, optimizer, run = start(sync, before[1])
        with run:
            run.backward(sim.loss_fn, sim.batch(2).repeat(4, 1)[run.rank :: run.world_size])
            optimizer.step()
            run.save(tmp_path)
            return sim.weights(run)

    def drain(comm):
        _, optimizer, run = start(sync, after[1])
        with run:
            run.load(tmp_path)
            for _ in range(10):
                run.backward(lambda model, rows: 0 * sim.loss_fn(model, rows), sim.batch(0))
                optimizer.step()
                optimizer.zero_grad()
            return sim.weights(run)

    model = sim.build()
    sim.loss_fn(model, sim.batch(2)).backward()
    sim.sgd(model.parameters()).step()
    with pytest.raises(AssertionError):
        assert_near(in_threads(before[0], save)[0], flat(model.parameters()), 2e-3)
    results = in_threads(after[0], drain)
    assert_identical(results)
    assert_near(results[0], flat(model.parameters()), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), LAYOUTS, ids=str)
def test_both_optimizers_carry_over_to_another_layout(tmp_path, before, after):
    def job(layout, saving):
        _, optimizer, run = start(DILOCO, layout[1], adam)
        with run:
            if saving:
                take_steps(run, optimizer, range(2))
                run.save(tmp_path)
            else:
                run.load(tmp_path)
            inner, weights = moments(optimizer), sim.weights(run)
            for _ in range(2):  # Without gradients, only the outer momentum moves the weights.
                optimizer.step()
            return inner, sim.weights(run) - weights

    saved = in_threads(before[0], lambda comm: job(before, saving=True))
    mean, coasting = sum(inner for inner, _ in saved) / len(saved), saved[0][1]
    assert coasting.any()
    for result in in_threads(after[0], lambda comm: job(after, saving=False)):
        torch.testing.assert_close(result, (mean, coasting), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("sync", [None, Compress("int8")], ids=str)
def test_another_policy_gets_the_mean_moments_and_a_warning(tmp_path, sync):
    def save(comm):
        _, optimizer, run = start(DILOCO, optimizer=adam)
        with run:
            take_steps(run, optimizer, range(2))
            run.save(tmp_path)
        return moments(optimizer)

    saved = in_threads(2, save)
    _, optimizer, run = start(sync, optimizer=adam)
    with run, pytest.warns(sw.ShardwiseWarning, match="with LocalSGD, whose residuals or outer momentum"):
        run.load(tmp_path)
    torch.testing.assert_close(moments(optimizer), sum(saved) / 2, rtol=1e-6, atol=0)


@on(["gloo"], [3])
@pytest.mark.parametrize("by_signal", [False, True])
@pytest.mark.parametrize(("sync", "last"), [(LocalSGD(4), 4), (AsyncSGD(3), 5)], ids=str)
def test_a_wish_to_stop_waits_for_the_next_sync(crew, tmp_path, sync, last, by_signal):
    def job(comm):
        _, optimizer, run = start(sync)
        with run:
            assert not run.should_stop()
            if run.rank == 1:  # Asking does not make the others wait for it.
                wait_for(tmp_path / "0 3", tmp_path / "2 3")
            for step in range(1, 20):
                take_steps(run, optimizer, [step])
                wish = (run.rank, step) == (2, 1)
                if wish and by_signal:
                    signal.raise_signal(signal.SIGTERM)
                if run.should_stop(wish and not by_signal):
                    break
                (tmp_path / f"{run.rank} {step}").touch()
            return step

    assert crew.run(job) == [last] * 3


@pytest.mark.parametrize("sync", [LocalSGD(4), AsyncSGD(3)], ids=str)
def test_ranks_that_never_close_their_run_end_equal(sync):
    def job(comm):
        model, optimizer, run = start(sync)
        take_steps(run, optimizer, range(3))
        return model

    ends = [flat(model.parameters()) for model in in_threads(2, job)]
    assert_identical(ends)
    assert_near(
        ends[0], sim.local_sgd(2, 4, steps=3) if sync == LocalSGD(4) else sim.async_sgd(2, 3, steps=3)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("sync", "last"), [(LocalSGD(4), 4), (AsyncSGD(3), 5)], ids=str)
def test_the_wish_of_one_shard_stops_a_hybrid_mesh(sync, last):
    def job(comm):
        _, optimizer, run = start(sync, "dp=2,fsdp=2")
        with run:
            for step in range(1, 20):
                take_steps(run, optimizer, [step], shards=2)
                if run.should_stop((run.rank, step) == (3, 1)):
                    break
            return step

    assert in_threads(4, job) == [last] * 4


def test_a_replica_that_had_never_stepped_resumes_without_moments(tmp_path):
    def job(comm, resuming):
        _, optimizer, run = start(LocalSGD(2), optimizer=adam)
        with run:
            if resuming:
                run.load(tmp_path)
            else:
                take_steps(run, optimizer, [3])  # Only the first replica gets a row.
                run.save(tmp_path)
            take_steps(run, optimizer, range(2))
            return sim.weights(run)

    assert_identical(
        in_threads(2, lambda comm: job(comm, False)) + in_threads(2, lambda comm: job(comm, True))
    )


def test_a_graph_strategy_gets_the_mean_moments(tmp_path):
    def job(sync, strategy):
        _, optimizer, run = start(sync, strategy, adam)
        with run:
            if sync:
                take_steps(run, optimizer, range(2))
                run.save(tmp_path)
            else:
                run.load(tmp_path)
            return moments(optimizer)

    saved = in_threads(2, lambda comm: job(LocalSGD(2), "ddp"))
    for loaded in in_threads(2, lambda comm: job(None, "tp=2")):
        torch.testing.assert_close(loaded, sum(saved) / 2, rtol=1e-6, atol=0)


def test_an_optimizer_that_only_the_load_knows_of_gets_no_mixture_of_replicas(tmp_path):
    def job(sync):
        model = sim.build()
        optimizer = adam(model.parameters())
        with sw.distribute(model, None, "ddp", sync=sync) as run:
            if sync:
                take_steps(run, optimizer, range(2))
                run.save(tmp_path)
            else:
                run.load(tmp_path, {"optimizer": optimizer})
        return moments(optimizer), flat(optimizer.state[model.temperature].values())

    (first, scalars), (second, _) = in_threads(2, lambda comm: job(LocalSGD(2)))
    torch.testing.assert_close(job(None), ((first + second) / 2, scalars), rtol=1e-6, atol=0)


@pytest.mark.parametrize("shape", [(2, 5), (6, 2)], ids=str)
def test_a_factor_with_the_shape_of_a_shard_loads_on_another_layout(tmp_path, shape):
    def script(comm, strategy):
        model = torch.nn.Linear(*shape)
        optimizer = torch.optim.Adafactor(model.parameters())
        with sw.distribute(model, optimizer, strategy, sync=LocalSGD(2)) as run:
            if not run.load(tmp_path, missing_ok=True):
                run.backward(lambda model, x: model(x).square().mean(), torch.ones(2, shape[0]))
                optimizer.step()
                run.save(tmp_path, {"saved": True})
            return [whole(optimizer.state[model.weight][key]) for key in ("row_var", "col_var")]

    saved = in_threads(4, lambda comm: script(comm, "dp=2,fsdp=2"))
    torch.testing.assert_close(in_threads(2, lambda comm: script(comm, "ddp"))[0], saved[0])
