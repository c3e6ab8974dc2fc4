"""Batches that are not rows train as in one process, or in micro-batches are refused."""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import shardwise as sw
from tests.crew import on
from tests.training.parity import assert_parity, sgd, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This batch has no tensor")]

LENGTHS = (1, 2, 6, 9, 3, 5, 4, 7, 2, 8)
SAMPLES = [torch.arange(length) * (at + 1) % 11 for at, length in enumerate(LENGTHS)]
"""Batches of 4, 4 and 2."""


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.head = nn.Embedding(11, 3), nn.GRU(3, 3), nn.Linear(3, 1)


def lengths(samples):
    return torch.tensor([len(each) for each in samples])


def graphs(samples):
    return {
        "nodes": torch.cat(samples),
        "owner": torch.repeat_interleave(lengths(samples)),
        "y": lengths(samples) / 9,
    }


def graph_loss(model, batch):
    pooled = torch.zeros(len(batch["y"]), 3).index_add(0, batch["owner"], model.words(batch["nodes"]))
    return F.mse_loss(model.head(pooled.tanh())[:, 0], batch["y"])


def packed(samples):
    return pack_sequence([F.one_hot(each % 3, 3).float() for each in samples], False), lengths(samples) / 9


def sparse(samples):
    return torch.stack([each.bincount(minlength=11) for each in samples]).float().to_sparse(), lengths(
        samples
    ) / 9


KINDS = {
    "graphs": (graphs, graph_loss),
    "packed": (packed, lambda m, b: F.mse_loss(m.head(m.cell(b[0])[1][0])[:, 0], b[1])),
    "time first": (pad_sequence, lambda m, ids: m.head(m.cell(m.words(ids))[0]).square().mean()),
    "an object": (
        lambda samples: SimpleNamespace(ids=pad_sequence(samples, True), y=lengths(samples) / 9),
        lambda m, b: F.mse_loss(m.head(m.words(b.ids).mean(1))[:, 0], b.y),
    ),
    "sparse": (sparse, lambda m, b: F.mse_loss(m.head(torch.sparse.mm(b[0], m.words.weight))[:, 0], b[1])),
    "one row": (
        lambda samples: torch.cat(samples)[None],
        lambda m, ids: m.head(m.words(ids)).square().mean(),
    ),
}


def script(world, kind, plain_loop=False, **options):
    (collate, loss_fn), model = KINDS[kind], Reader()
    optimizer = sgd(model.parameters())
    run = world.distribute(model, optimizer, **options)
    for batch in run.batches(SAMPLES, 4, collate_fn=collate):
        world.train_on(batch, loss_fn, model, optimizer, plain_loop)


@on(["shm", "gloo"], [2, 3])
@pytest.mark.parametrize("plain_loop", [False, True], ids=["backward", "plain"])
@pytest.mark.parametrize("kind", KINDS)
def test_in_either_loop(crew, kind, plain_loop):
    strategy = "ddp" if plain_loop and kind == "sparse" else "zero3"  # Its loss reads a parameter.
    assert_parity(crew, functools.partial(script, kind=kind, plain_loop=plain_loop), strategy)


def refusal(comm, kind):
    with pytest.raises(sw.UsageError, match=r"[Dd]rop micro_batches="):
        train(functools.partial(script, kind=kind, micro_batches=2), "zero3", comm.rank)


@on(["gloo"], [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_in_micro_batches(crew, kind):
    if kind in ("graphs", "one row"):
        crew.run(refusal, kind)
    else:
        assert_parity(crew, functools.partial(script, kind=kind, micro_batches=2), "zero3")
