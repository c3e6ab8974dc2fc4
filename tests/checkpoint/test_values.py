"""The user's values come back with their types, and boxes of any shape load from boxes of any other."""

import collections
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import shardwise as sw
from shardwise.checkpoint import safetensors
from shardwise.checkpoint.load import open_newest
from shardwise.checkpoint.save import Save
from shardwise.checkpoint.tensors import LocalShards
from shardwise.checkpoint.values import decode, encode
from shardwise.layout import Box, Mesh, Replicate, Shard
from shardwise.layout.local import take
from shardwise.layout.placement import local_boxes
from tests.checkpoint.legs import on_threads

VALUES = {
    "text": ["1e3", "NaN", "null", "007", "naïve \udcff \0", b"\xff\0"],
    "numbers": [True, 1, 1.0, -0.0, 0.1 + 0.2, math.inf, -math.inf, math.nan, -(7**99), 1 + 2j],
    "containers": [(1, [2]), {3}, frozenset("a"), range(1, 9, 2), collections.deque([1], maxlen=3), {}],
    "keys": {1: torch.ones(1), "1": torch.zeros(1), (1, 2): None, np.int64(5): 0, "a/b": torch.ones(2)},
    "paths": {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, "a@0": torch.ones(3), "": torch.ones(4)},
    "tags": [{"$tensor": "model/weight"}, {"a": 1, "$tuple": []}],
    "mappings": [collections.Counter([3, 3]), collections.OrderedDict(b=1, a=2)],
    "numpy": [np.float32(0.1), np.str_(""), np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(["é"])],
    "torch": [torch.Size([2]), torch.bfloat16, torch.device("cpu"), torch.tensor(3), torch.ones(0, 2)],
    "tensors": [torch.arange(6).view(2, 3).t(), torch.ones(2, dtype=torch.complex128).mul(1j).conj()],
    "path": Path("data/train"),
    "nothing": None,
}


def test_values_return_as_they_were(tmp_path):
    with sw.distribute(nn.Linear(1, 1)) as run:
        run.save(tmp_path, VALUES, background=True)
        assert repr(run.load(tmp_path)) == repr(VALUES)


def test_values_that_cannot_be_kept_are_named():
    endless = []
    endless.append(endless)
    refused = {
        "nested over 64 deep": endless,
        "x/f is a function": {"f": lambda: 0},
        "x is a ndarray": np.array([None]),
        "sparse": torch.eye(2).to_sparse(),
        "tensors for keys": {torch.ones(1): 0},
    }
    for match, value in refused.items():
        with pytest.raises(sw.UsageError, match=match):
            encode(value, "x", {})


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.5**step),
        lambda o: lr_scheduler.MultiStepLR(o, [2, 4]),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1),
        lambda o: lr_scheduler.ReduceLROnPlateau(o),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [2]),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
    ],
)
def test_torchs_schedulers_can_be_kept(make):
    state = make(torch.optim.SGD([torch.ones(1)], lr=0.1, momentum=0.9)).state_dict()

    assert decode(encode(state, "x", {}), None) == state


SHAPE = (6, 12)
placements = st.sampled_from([Replicate(), Shard(0), Shard(1), Shard(1, 3), Shard(1, 1, 4), Shard(0, 2)])
layouts = st.one_of(
    st.tuples(st.sampled_from([1, 3, 4]).map(lambda n: Mesh(("a",), (n,))), st.tuples(placements)),
    st.tuples(st.just(Mesh(("a", "b"), (2, 2))), st.tuples(placements, st.just(Replicate()))),
    st.just((Mesh(("a", "b"), (2, 2)), (Shard(1, 3), Shard(0)))),
)


def held(tensor, mesh, layout, rank):
    return LocalShards(
        SHAPE, take(tensor, layout, mesh, rank).clone(), local_boxes(SHAPE, layout, mesh, rank)
    )


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(layouts, layouts)
def test_any_boxes_load_from_any_others(tmp_path_factory, saved, loaded):
    folder, tensor = tmp_path_factory.mktemp("boxes"), torch.arange(72.0).view(SHAPE)

    def save(comm):
        tensors = {"all": held(tensor, *saved, comm.rank)}
        if comm.rank == comm.world_size - 1:  # As on the last stage of a pipeline.
            tensors["last"] = LocalShards.whole(-tensor)
        Save(comm, folder, tensors, {}, keep=1).write(comm)

    on_threads(saved[0].size, save)
    checkpoint = open_newest(folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors, "BLOCK", 100)  # So that a piece takes several reads.
        for rank in range(loaded[0].size):
            for name, expected in (("all", tensor), ("last", -tensor)):
                target = held(torch.zeros(SHAPE), *loaded, rank)
                checkpoint.read_into(name, target)
                assert torch.equal(target.local, held(expected, *loaded, rank).local)


@pytest.mark.parametrize(
    ("second", "match"),
    [
        (
            LocalShards.whole(torch.ones(4).double()),
            r"x is float64\[4\] on rank 1, but float32\[4\] on an earlier",
        ),
        (LocalShards((4,), torch.ones(2), [Box((0,), (2,), (0,))]), "The ranks hold 6 elements of x"),
    ],
)
def test_boxes_that_make_no_tensor_are_refused_on_every_rank(tmp_path, second, match):
    def save(comm):
        with pytest.raises(sw.CheckpointError, match=match):
            Save(
                comm, tmp_path, {"x": second if comm.rank else LocalShards.whole(torch.ones(4))}, {}, keep=1
            ).write(comm)

    on_threads(2, save)

    assert not list(tmp_path.iterdir())
