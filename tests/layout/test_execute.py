"""Any redistribution keeps the tensor, over real communicators."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import shardwise as sw
from shardwise.errors import UsageError
from shardwise.layout import Partial, Replicate, Shard, Step, fits, local_shape, redistribution
from shardwise.layout.execute import execute
from shardwise.layout.local import assemble, split, take
from shardwise.layout.search import move_between
from tests.layout.strategies import PARTIALS, mesh_of, placed

R, S0, S1, SUM = Replicate(), Shard(0), Shard(1), Partial()


def axis_groups(comm, mesh):
    return [comm.split(mesh.peers(comm.rank, axis)[0], comm.rank) for axis in range(len(mesh.shape))]


def run(mesh, jobs, backend="threads"):
    """For each job (shape, steps, every rank's piece), every rank's result."""

    def work(comm):
        groups, results = axis_groups(comm, mesh), []
        for shape, steps, pieces in jobs:
            piece = pieces[comm.rank]
            before = piece.clone()
            results.append(execute(steps, piece, shape, mesh, groups))
            assert_close(piece, before, rtol=0, atol=0, equal_nan=True)
        return results

    return list(zip(*sw.spawn(work, mesh.size, backend=backend), strict=True))


def scatter(shape, layout, mesh, generator):
    """Random pieces. Partials differ on every rank, and averages of them are exact."""
    noise = {}
    for rank in range(mesh.size):
        key = tuple(i for i, p in zip(mesh.coordinates(rank), layout, strict=True) if isinstance(p, Partial))
        noise.setdefault(key, torch.randint(-9, 9, shape, generator=generator).double() * mesh.size**2)
        piece = noise[key]
        for placement, parts, index in zip(layout, mesh.shape, mesh.coordinates(rank), strict=True):
            piece = split(piece, placement, parts, index) if isinstance(placement, Shard) else piece
        yield piece


def assert_holds(results, whole, layout, mesh):
    assert_close(assemble(results, layout, mesh), whole, rtol=0, atol=0, equal_nan=True)
    for rank, piece in enumerate(results):
        assert piece.shape == local_shape(whole.shape, layout, mesh, rank)
        for axis in (axis for axis, placement in enumerate(layout) if placement == R):
            assert_close(piece, results[mesh.peers(rank, axis)[0]], rtol=0, atol=0, equal_nan=True)


def check(mesh, routes, backend="threads"):
    """Runs each (shape, source, target, steps) on random pieces."""
    generator = torch.Generator().manual_seed(0)
    jobs = [
        (shape, steps, list(scatter(shape, source, mesh, generator))) for shape, source, _, steps in routes
    ]
    for (_, source, target, steps), job, results in zip(routes, jobs, run(mesh, jobs, backend), strict=True):
        try:
            assert_holds(results, assemble(job[2], source, mesh), target, mesh)
        except AssertionError as error:
            error.add_note("\n".join(map(str, steps)))
            raise


def slow_first_axis(move, axis, elements):
    return elements * (50, 1, 1)[axis]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40)
@given(placed(layouts=3), st.sampled_from([None, slow_first_axis]))
def test_any_redistribution_keeps_the_tensor(case, price):
    shape, mesh, *layouts = case
    pairs = itertools.permutations(layouts, 2)
    check(mesh, [(shape, a, b, redistribution(shape, a, b, mesh, price)) for a, b in pairs])


@pytest.mark.slow
def test_every_move_that_the_search_may_take_keeps_the_tensor():
    shape, mesh = (18, 3), mesh_of(2, 2)
    placements = [R, S0, S1, Shard(0, groups=3), Shard(0, block=2), *PARTIALS]
    layouts = [each for each in itertools.product(placements, repeat=2) if fits(shape, each, mesh)]
    routes = [
        (shape, a, b, [Step(move, axis, a, b, 0)])
        for a, b in itertools.product(layouts, repeat=2)
        for axis in (0, 1)
        if a[1 - axis] == b[1 - axis] and (move := move_between(a[axis], b[axis], a[axis + 1 :]))
    ]
    assert len(routes) > 500
    check(mesh, routes)


@pytest.mark.parametrize("target", [S1, Shard(0, block=2)], ids=["another dimension", "the same dimension"])
def test_all_to_all_makes_no_exchange_of_counts(target):
    shape, mesh = (14, 5), mesh_of(3)
    steps = redistribution(shape, (S0,), (target,), mesh)

    def work(comm):
        piece = split(torch.zeros(shape), S0, 3, comm.rank)
        with (
            mock.patch.object(comm, "all_to_all", wraps=comm.all_to_all) as all_to_all,
            mock.patch.object(comm._host, "compare_notes", wraps=comm._host.compare_notes) as exchange,
        ):
            execute(steps, piece, shape, mesh, [comm])
        return all_to_all.call_count, exchange.call_count

    assert sw.spawn(work, 3, backend="threads", timeout=30) == [(1, 0)] * 3


@pytest.mark.slow
def test_between_processes():
    shape, mesh = (6, 1, 5), mesh_of(2)
    layouts = [(each,) for each in (R, S0, S1, Shard(2), Shard(0, block=2), *PARTIALS)]
    pairs = itertools.permutations(layouts, 2)
    check(mesh, [(shape, a, b, redistribution(shape, a, b, mesh)) for a, b in pairs], backend="gloo")


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([math.inf, -math.inf, math.nan, -0.0, 3e38, 1e-45]),
        torch.tensor([math.inf, -math.inf, math.nan, -0.0, 65504, 0.1], dtype=torch.float16),
        torch.tensor([2**63 - 1, -(2**63), 7, -1, 0, 2**53 + 1]),
        torch.tensor([True, False, False, True, True, False]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_extreme_values_survive_exactly(values):
    whole, mesh = values.repeat(2).view(4, 3), mesh_of(3, 2)
    layouts = list(itertools.product([R, S0, S1, SUM, Partial("max"), Partial("min")], repeat=2))
    pairs = random.Random(0).sample(list(itertools.permutations(layouts, 2)), 50)
    jobs = [
        (
            whole.shape,
            redistribution(whole.shape, a, b, mesh),
            [take(whole, a, mesh, r) for r in range(mesh.size)],
        )
        for a, b in pairs
    ]
    for (_, target), results in zip(pairs, run(mesh, jobs), strict=True):
        assert_holds(results, whole, target, mesh)


@pytest.mark.parametrize(
    ("piece", "source", "axes", "message"),
    [
        (torch.ones(3), S0, 1, r"shape \(3,\), but \(S0\) on mesh a=2 gives it \(2,\)"),
        (torch.ones(2), S0, 2, "one group of that size for each axis"),
        (torch.ones(4, dtype=torch.int64), Partial("avg"), 1, "average of torch.int64 would be rounded"),
    ],
)
def test_misuse_is_refused(piece, source, axes, message):
    def work(comm):
        with pytest.raises(UsageError, match=message):
            execute(redistribution((4,), (source,), (R,), mesh_of(2)), piece, (4,), mesh_of(2), [comm] * axes)

    sw.spawn(work, 2, backend="threads")
