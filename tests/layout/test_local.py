"""The pieces that a layout gives each rank."""

import math

import pytest
import torch
from hypothesis import given, settings

from shardwise.errors import UsageError
from shardwise.layout import Partial, Replicate, Shard, canonical, local_shape
from shardwise.layout.local import assemble, local_indices, take
from tests.layout.strategies import mesh_of, placed


def held(size, layout, mesh):
    return [local_indices(size, 0, layout, mesh, rank).tolist() for rank in range(mesh.size)]


def test_which_positions_each_rank_holds():
    assert held(4, (Shard(0),), mesh_of(3)) == [[0, 1], [2, 3], []]
    assert held(6, (Shard(0, block=2),), mesh_of(2)) == [[0, 1, 2, 3], [4, 5]]
    assert held(6, (Shard(0, groups=3),), mesh_of(2)) == [[0, 2, 4], [1, 3, 5]]
    assert held(9, (Shard(0), Shard(0)), mesh_of(2, 2)) == [[0, 1, 2], [3, 4], [5, 6], [7, 8]]


def test_a_later_axis_splits_each_row_that_an_earlier_one_has_left():
    """Three rows of three, flattened."""
    layout, mesh = (Shard(0, block=3), Shard(0, groups=3)), mesh_of(2, 2)
    assert held(9, layout, mesh) == [[0, 1, 3, 4], [2, 5], [6, 7], [8]]
    assert held(12, (Shard(0), Shard(0, groups=4)), mesh) == [[0, 1, 3, 4], [2, 5], [6, 7, 9, 10], [8, 11]]


def test_the_last_axis_is_reduced_first():
    pieces = list(torch.tensor([1, 5, 7, 2]))
    assert assemble(pieces, (Partial("sum"), Partial("max")), mesh_of(2, 2)) == 5 + 7
    assert assemble(pieces, (Partial("max"), Partial("sum")), mesh_of(2, 2)) == 7 + 2


@settings(derandomize=True, deadline=None, max_examples=100)
@given(placed(layouts=1))
def test_pieces_have_their_shapes_and_make_the_whole(case):
    shape, mesh, layout = case
    whole = torch.arange(math.prod(shape)).view(shape)
    pieces = [take(whole, layout, mesh, rank) for rank in range(mesh.size)]
    assert torch.equal(assemble(pieces, layout, mesh), whole)
    for rank, piece in enumerate(pieces):
        assert piece.shape == local_shape(shape, layout, mesh, rank)
        assert all(size <= first for size, first in zip(piece.shape, pieces[0].shape, strict=True))
        assert torch.equal(take(whole, canonical(shape, layout, mesh), mesh, rank), piece)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ((Shard(0),), "one placement for each mesh axis"),
        ((Shard(1), Replicate()), "one of its 1 dimensions"),
        ((Shard(-1), Replicate()), "counted from 0"),
        ((Shard(0, block=0), Replicate()), "positive groups and block"),
        ((Shard(0, groups=2), Replicate()), "multiple of 2, but is given a length of 7"),
        ((Shard(0), Shard(0, block=2)), "multiple of 2, but is given a length of 3"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_on_every_rank(layout, reason):
    with pytest.raises(UsageError, match=reason):
        local_shape((7,), layout, mesh_of(2, 2), rank=0)
