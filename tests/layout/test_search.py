"""Redistribution picks the known collectives, and nothing cheaper exists."""

import itertools
import math
import subprocess
import sys

import pytest
from hypothesis import given, settings

from shardwise.errors import UsageError
from shardwise.layout import Partial, Replicate, Shard, canonical, fits, local_shape, redistribution
from shardwise.layout.search import elements_sent, move_between
from tests.layout.strategies import PARTIALS, mesh_of, placed

R, S0, S1, SUM, AVG, MAX = Replicate(), Shard(0), Shard(1), Partial(), Partial("avg"), Partial("max")


def route(shape, source, target, mesh, price=None):
    steps = redistribution(shape, source, target, mesh, price)
    return [(str(step.move), step.axis, step.elements) for step in steps]


@pytest.mark.parametrize(
    ("source", "target", "move", "elements"),
    [
        (R, S0, "slice", 0),
        (R, SUM, "make_partial", 0),
        (S0, MAX, "make_partial", 0),
        (AVG, SUM, "make_partial", 0),
        (S0, R, "all_gather", 48),
        (SUM, S1, "reduce_scatter", 48),
        (MAX, R, "all_reduce", 96),
        (S0, S1, "all_to_all", 12),
        (S0, Shard(0, groups=2), "all_to_all", 16),
    ],
)
def test_one_axis_takes_one_move(source, target, move, elements):
    assert route((8, 8), (source,), (target,), mesh_of(4)) == [(move, 0, elements)]


def test_layouts_that_give_the_same_pieces_need_no_steps():
    assert not route((512,), (S0,), (Shard(0, block=64),), mesh_of(2))
    assert route((576,), (S0,), (Shard(0, block=64),), mesh_of(2))
    assert not route((4, 4), (MAX, S0), (S0, S0), mesh_of(1, 2))


def test_nested_shards_are_undone_inner_first():
    assert route((12,), (S0, S0), (R, R), mesh_of(2, 3)) == [("all_gather", 1, 4), ("all_gather", 0, 6)]


def test_unlike_partials_are_reduced_inner_first_whatever_the_price():
    def price(move, axis, elements):
        return elements * (1, 100)[axis]

    assert [axis for _, axis, _ in route((), (SUM, MAX), (R, R), mesh_of(2, 2), price)] == [1, 0]


def test_a_slow_axis_carries_only_a_shard():
    def price(move, axis, elements):
        return elements * (10, 1)[axis]

    steps = route((64,), (SUM, SUM), (R, R), mesh_of(2, 8), price)
    assert steps == [("reduce_scatter", 1, 56), ("all_reduce", 0, 8), ("all_gather", 1, 56)]


def test_latency_favours_fewer_collectives():
    steps = route((64,), (SUM, SUM), (R, R), mesh_of(2, 8), lambda move, axis, elements: 1000 + elements)
    assert [move for move, _, _ in steps] == ["all_reduce", "all_reduce"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(placed(layouts=2))
def test_steps_lead_from_source_to_target_one_axis_at_a_time(case):
    shape, mesh, source, target = case
    layout = canonical(shape, source, mesh)
    for step in redistribution(shape, source, target, mesh):
        assert step.before == layout
        assert [axis for axis, old in enumerate(layout) if old != step.after[axis]] == [step.axis]
        layout = step.after
    assert layout == canonical(shape, target, mesh)


def every_path(shape, mesh, placements, price):
    """The best (cost, steps) between all pairs, by Floyd and Warshall, with any placement on the way."""
    layouts = [
        each for each in itertools.product(placements, repeat=len(mesh.shape)) if fits(shape, each, mesh)
    ]
    best = [[(0, 0) if a == b else (math.inf, 0) for b in layouts] for a in layouts]
    for (i, a), (j, b) in itertools.product(enumerate(layouts), repeat=2):
        axes = [axis for axis in range(len(a)) if a[axis] != b[axis]]
        if len(axes) == 1 and (move := move_between(a[axes[0]], b[axes[0]], a[axes[0] + 1 :])):
            [axis] = axes
            sizes = [math.prod(local_shape(shape, each, mesh, 0)) for each in (a, b)]
            same_dim = getattr(a[axis], "dim", -1) == getattr(b[axis], "dim", -2)
            elements = elements_sent(move, mesh.shape[axis], *sizes, same_dim)
            best[i][j] = (0 if move.is_local else price(move, axis, elements), 1)
    for k, i, j in itertools.product(range(len(layouts)), repeat=3):
        best[i][j] = min(best[i][j], (best[i][k][0] + best[k][j][0], best[i][k][1] + best[k][j][1]))
    return {(a, b): best[i][j] for (i, a), (j, b) in itertools.product(enumerate(layouts), repeat=2)}


def by_elements(move, axis, elements):
    return elements


def by_fabric(move, axis, elements):
    return 7 + elements * (20, 1, 3)[axis]


@pytest.mark.parametrize("price", [by_elements, by_fabric])
@pytest.mark.parametrize(
    ("shape", "sizes", "placements"),
    [
        ((7, 5), (2, 3), [R, S0, S1, *PARTIALS]),
        ((32,), (2, 8), [R, S0, *PARTIALS]),
        ((24, 4), (3, 2), [R, S0, S1, Shard(0, groups=2), SUM]),
        ((9,), (2, 3, 2), [R, S0, SUM, MAX]),
    ],
)
def test_no_path_is_cheaper(shape, sizes, placements, price):
    mesh = mesh_of(*sizes)
    for (source, target), best in every_path(shape, mesh, placements, price).items():
        steps = redistribution(shape, source, target, mesh, None if price is by_elements else price)
        cost = sum(price(step.move, step.axis, step.elements) for step in steps if not step.move.is_local)
        assert (cost, len(steps)) == best, (source, target)


@pytest.mark.parametrize("cost", [-1, math.nan, math.inf])
def test_a_senseless_price_is_refused(cost):
    with pytest.raises(UsageError, match="finite price"):
        redistribution((4,), (S0,), (R,), mesh_of(2), lambda *_: cost)


def test_planning_imports_no_torch():
    code = "import sys, shardwise.layout; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
