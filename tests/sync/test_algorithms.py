"""Each policy does just what its algorithm says, and leaves every replica with the same bits."""

import pytest
import torch

from shardwise.sync import AsyncSGD, Compress, Exact, LocalSGD
from tests.crew import on
from tests.launch.jobs import needs_mpi
from tests.sync import simulation as sim
from tests.sync.simulation import adam, assert_identical, assert_near, sgd, train

replicated = on(["gloo"], [3])
hybrid = on(["shm"], [4])


def check(crew, expected, *arguments, tolerance=1e-4, **options):
    results = crew.run(train, *arguments, **options)
    assert_identical(results)
    assert_near(results[0], expected, tolerance)


def method_of(sync, scatters=False):
    """Tensors of up to `least` elements for each rank would not shrink."""
    if sync.method == "bf16":
        return sim.rounding(sim.to_bf16, least=0.5, scatters=scatters)
    if sync.method == "int8":
        return sim.rounding(sim.to_int8, least=33, scatters=scatters)
    return sim.topk(sync.ratio) if sync.ratio else sim.powersgd(sync.rank, least=132 if scatters else 66)


METHODS = [Compress("bf16"), Compress("int8"), Compress("topk", ratio=0.05), Compress("powersgd", rank=2)]


@pytest.mark.slow
@replicated
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize("sync", ["high_bandwidth", Exact(min_group_bytes=1 << 20), AsyncSGD(0)], ids=str)
def test_exact_policies_equal_one_process(crew, sync, strategy):
    check(crew, sim.synchronous(optimizer=adam, clip=0.5), sync, strategy, adam, clip=0.5)


@pytest.mark.slow
@replicated
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero3"])
@pytest.mark.parametrize("sync", METHODS, ids=str)
def test_compress(crew, sync, strategy):
    summed = sim.with_feedback(method_of(sync, scatters=strategy != "ddp"))
    expected, exact = sim.synchronous(crew.size, summed), sim.synchronous()
    check(crew, expected, sync, strategy)
    with pytest.raises(AssertionError):  # The test can tell the two apart.
        assert_near(exact, expected)


@hybrid
@pytest.mark.parametrize("sync", METHODS, ids=str)
def test_only_the_slow_axis_of_a_hybrid_mesh_is_compressed(crew, sync):
    expected = sim.synchronous(2, sim.with_feedback(method_of(sync), shards=2), shards=2)
    check(crew, expected, sync, "dp=2,fsdp=2", shards=2)


@replicated
@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_compress_on_global_batches(crew, strategy):
    """The first three batches have several rows. A single one is computed by all ranks, in other terms."""
    expected = sim.synchronous(crew.size, sim.with_feedback(sim.topk(0.01)), steps=3)
    check(crew, expected, Compress("topk", ratio=0.01), strategy, steps=3, batch="global")


@replicated
@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_compress_after_a_warm_up_with_adam_clipping_and_micro_batches(crew, strategy):
    expected = sim.synchronous(crew.size, sim.with_feedback(sim.topk(0.01), warmup=2), adam, clip=0.5)
    check(
        crew,
        expected,
        Compress("topk", ratio=0.01, warmup=2),
        strategy,
        adam,
        clip=0.5,
        micro_batches=2,
    )


@pytest.mark.slow
@replicated
@pytest.mark.parametrize("sync", [*METHODS, LocalSGD(2, compress=Compress("int8")), AsyncSGD(2)], ids=str)
def test_the_grouping_does_not_change_a_bit(crew, sync):
    lumped = type(sync)(**vars(sync) | {"min_group_bytes": 1 << 30})

    def in_small_groups(comm):
        from shardwise.sync import analysis

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(analysis, "worthwhile_bytes", lambda link: 0)
            return train(comm, sync)

    assert_identical(crew.run(train, lumped) + crew.run(in_small_groups))


@replicated
def test_local_sgd_at_every_step_equals_ddp(crew):
    check(crew, sim.synchronous(), LocalSGD(every=1))


@replicated
@pytest.mark.parametrize("optimizer", [sgd, adam])
@pytest.mark.parametrize(("warmup", "lr", "momentum"), [(0, 1, 0), (2, 1, 0), (0, 0.7, 0.9), (1, 0.5, 0)])
def test_local_sgd(crew, optimizer, warmup, lr, momentum):
    expected = sim.local_sgd(crew.size, 2, optimizer, clip=0.5, warmup=warmup, lr=lr, momentum=momentum)
    sync = LocalSGD(2, warmup=warmup, outer_lr=lr, outer_momentum=momentum)
    check(crew, expected, sync, optimizer=optimizer, clip=0.5)


@replicated
def test_local_sgd_with_compressed_changes(crew):
    replicas, summed = sim.Replicas(crew.size, sgd), sim.with_feedback(sim.topk(0.05))
    named = list(replicas.models[0].named_parameters())
    for number in range(3):
        common, work = replicas.weights[0], replicas.step(2 * number) + replicas.step(2 * number + 1)
        changes = ((replicas.weights - common) * (work / work.sum())[:, None]).split(
            [p.numel() for _, p in named], 1
        )
        sums = [summed(0, name, list(terms)) for (name, _), terms in zip(named, changes, strict=True)]
        replicas.weights = common + torch.cat(sums)
    check(crew, replicas.weights[0], LocalSGD(2, compress=Compress("topk", ratio=0.05)), steps=6)


@replicated
@pytest.mark.parametrize("optimizer", [sgd, adam])
@pytest.mark.parametrize("staleness", [1, 3])
def test_async_sgd(crew, optimizer, staleness):
    expected = sim.async_sgd(crew.size, staleness, optimizer, clip=0.5)
    check(crew, expected, AsyncSGD(staleness), optimizer=optimizer, clip=0.5)


@hybrid
def test_replicas_that_are_sharded_train_apart(crew):
    options = {"strategy": "dp=2,fsdp=2", "optimizer": adam, "clip": 0.5, "shards": 2}
    expected = sim.local_sgd(2, 3, adam, clip=0.5, warmup=1, lr=0.7, momentum=0.5)
    check(crew, expected, LocalSGD(3, warmup=1, outer_lr=0.7, outer_momentum=0.5), **options)
    check(crew, sim.async_sgd(2, 2, adam, clip=0.5), AsyncSGD(2), micro_batches=2, **options)


@pytest.mark.slow
@needs_mpi
@on(["mpi"], [2])
def test_on_mpi(crew):
    check(crew, sim.async_sgd(2, 3), AsyncSGD(3))
    check(crew, sim.synchronous(2, sim.with_feedback(method_of(METHODS[3]))), METHODS[3])


@pytest.mark.parametrize("sync", [*METHODS, "low_bandwidth", AsyncSGD(2)], ids=str)
def test_one_rank_has_nothing_to_compress_or_wait_for(sync):
    assert_near(train(None, sync, "zero3", adam), sim.synchronous(optimizer=adam))


def test_one_rank_keeps_the_outer_optimizer():
    actual = train(None, LocalSGD(2, outer_lr=0.7, outer_momentum=0.9))
    assert_near(actual, sim.local_sgd(1, 2, lr=0.7, momentum=0.9))
