"""Buckets against plain slicing, for tensors of any shape and type that divide evenly or do not."""

import random

import pytest
import torch

import shardwise as sw
from shardwise.layout import ShardSpec
from shardwise.state import buckets
from shardwise.state.buckets import Split

DTYPES = (torch.float32, torch.bfloat16, torch.float64, torch.complex64)


def random_tensors(seed, ranks):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for _ in range(choose.randint(1, 6)):
        shape = [
            choose.choice((0, 1, 1, 2, 3, 5, 6, 7, ranks, 2 * ranks)) for _ in range(choose.randint(1, 3))
        ]
        dim = choose.randrange(len(shape))
        whole = torch.randint(9, shape, generator=generator).to(choose.choice(DTYPES))
        yield whole, ShardSpec.chunked(shape[dim], ranks, dim)


@pytest.mark.parametrize("on_accelerator", [False, True])
@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_gathers_and_sums_are_those_of_each_tensor_alone(monkeypatch, ranks, on_accelerator):
    monkeypatch.setattr(buckets, "is_on_accelerator", lambda _: on_accelerator)

    def script(comm):
        for seed in range(25):
            wholes, specs = zip(*random_tensors(seed, ranks), strict=True)
            shards = [
                whole[spec.index(comm.rank)].contiguous() for whole, spec in zip(wholes, specs, strict=True)
            ]
            gathered, summed = ([torch.full_like(each, -1) for each in own] for own in (wholes, shards))
            totals = {
                at: each.mT.clone().mT if each.ndim > 1 else each.clone() for at, each in enumerate(wholes)
            }
            buckets.all_gather(comm, list(map(Split, gathered, shards, specs)))()
            buckets.reduce_scatter(comm, list(map(Split, wholes, summed, specs)))()
            buckets.all_reduce(comm, totals)()
            expected = [list(wholes), [ranks * each for each in shards], [ranks * each for each in wholes]]
            torch.testing.assert_close([gathered, summed, list(totals.values())], expected, rtol=0, atol=0)

    sw.spawn(script, ranks, "threads", timeout=60)
