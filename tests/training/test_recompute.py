"""`recompute=True` under the data-parallel strategies."""

import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.drivers.recomputing import find_blocks
from tests.crew import on
from tests.training.models import LLAMA, NET, Net, llama, regression, rows, squared_error, texts
from tests.training.parity import STRATEGIES, Recipe, assert_parity, train

RECOMPUTE = {"recompute": True}


def spectral():
    """Its blocks change their buffers, and compute with them."""
    model = Net()
    for block in model.blocks:
        nn.utils.parametrizations.spectral_norm(block.up)
    return model


def dropping():
    model = Net()
    for block in model.blocks:
        block.norm = nn.Sequential(block.norm, nn.Dropout(0.5))
    return model


RECIPES = {
    "blocks": Recipe(NET, options=RECOMPUTE),
    "a cache among the arguments": Recipe(LLAMA, options={"micro_batches": 2, **RECOMPUTE}),
    "buffers": Recipe(regression(spectral, count=12), options=RECOMPUTE),
    "plain loop": Recipe(regression(Net, count=12), plain_loop=True, options=RECOMPUTE),
}


@on(["shm", "gloo"], [3])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_parity(crew, strategy, recipe):
    assert_parity(crew, recipe, strategy)


@on(["gloo", "threads"], [2])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_dropout_draws_the_same_masks_again(crew, precision):
    kept = Recipe(regression(dropping), options={"seed": 0, "precision": precision})
    again = dataclasses.replace(kept, options=kept.options | RECOMPUTE)
    traces = [crew.run(lambda comm, recipe=recipe: train(recipe, "zero3")) for recipe in (kept, again)]
    torch.testing.assert_close(*traces, rtol=0, atol=0)


def activations(recompute):
    """How many of the blocks' inner results are alive after forward, and how many of all after backward."""
    model, inner, everything = llama(), weakref.WeakSet(), weakref.WeakSet()
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, __, y: inner.add(y.untyped_storage()))
        layer.self_attn.v_proj.register_forward_hook(lambda _, __, y: everything.add(y.untyped_storage()))
    counts = []

    def loss_fn(model, batch):
        loss = model(**batch).loss
        counts.append(len(inner))
        return loss

    with sw.distribute(model, recompute=recompute) as run:
        gc.disable()
        try:
            run.backward(loss_fn, next(iter(run.batches(texts(), 4))))
        finally:
            gc.enable()
    assert not any("forward" in vars(layer) for layer in model.model.layers)
    return counts[0], len(inner) + len(everything)


def test_activations_are_not_kept():
    assert activations(False) == (2, 0)
    assert activations(True) == (0, 0)


def test_blocks_are_the_items_of_lists():
    model = llama()
    assert find_blocks(model) == list(model.model.layers)
    stages = nn.Sequential(nn.Linear(5, 7), nn.Sequential(*Net().blocks))
    assert find_blocks(stages) == list(stages[1])


def test_a_model_with_no_blocks_is_told():
    with (
        pytest.warns(sw.ShardwiseWarning, match="no blocks"),
        sw.distribute(nn.Linear(5, 3), **RECOMPUTE) as run,
    ):
        assert run.backward(squared_error, next(iter(run.batches(rows(2), 2)))).isfinite()
