"""`recompute=True` under the data-parallel strategies."""

import dataclasses
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.eager.recompute import BlockSnapshot, recomputable_blocks
from tests.crew import on
from tests.training.models import LLAMA, NET, Block, Net, llama, regression, rows, squared_error, texts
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


@pytest.mark.slow
@on(["shm", "gloo"], [3])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_parity(crew, strategy, recipe):
    assert_parity(crew, recipe, strategy)


@pytest.mark.slow
@on(["gloo", "threads"], [2])
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("masks", [{}, {"batch": "local"}, {"dropout": "global"}], ids=str)
def test_dropout_draws_the_same_masks_again(crew, precision, masks):
    kept = Recipe(regression(dropping), options={"seed": 0, "precision": precision, **masks})
    again = dataclasses.replace(kept, options=kept.options | RECOMPUTE)
    traces = [crew.run(lambda comm, recipe=recipe: train(recipe, "zero3")) for recipe in (kept, again)]
    torch.testing.assert_close(*traces, rtol=0, atol=0)


class Restless(Block):
    """Each call computes another function than the last."""

    def __init__(self):
        super().__init__()
        self.calls, self.lengths, self.count, self.memory = 0, [], torch.ones(()), torch.ones(20_000)
        self.own = torch.Generator().manual_seed(0)
        self.numpys, self.pythons = np.random.default_rng(0), random.Random(0)

    def forward(self, x):
        self.calls += 1
        self.lengths.append(0)
        noise = random.random() + np.random.rand() + self.numpys.random() + self.pythons.random()
        noise += torch.rand((), generator=self.own) + self.count.add_(1) + self.memory[0] + self.training
        self.memory = self.memory + 1
        return super().forward(x * noise / (self.calls + len(self.lengths)))


def restless():
    random.seed(0), np.random.seed(0)
    model = Net()
    model.blocks = nn.ModuleList(Restless() for _ in range(3))
    return model


def in_both_modes(model, batch):
    return squared_error(model.eval(), batch) + squared_error(model.train(), batch)


def with_other_weights(model, batch):
    others = {name: 1.5 * parameter for name, parameter in model.named_parameters()}
    return squared_error(lambda x: torch.func.functional_call(model, others, x), batch)


@on(["gloo"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize(("build", "loss"), [(restless, in_both_modes), (Net, with_other_weights)])
def test_the_second_run_sees_what_the_first_did(crew, strategy, build, loss):
    assert_parity(crew, Recipe(regression(build, loss, count=12), epochs=1, options=RECOMPUTE), strategy)


class Quantising(Block):
    """Updates a large codebook unseen by autograd, as a VQ-VAE does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("book", torch.ones(20_000))

    def forward(self, x):
        self.book.data.mul_(0.5)
        return super().forward(x * self.book[0].clone())


@on(["threads"], [2])
def test_a_large_buffer_may_be_written_through_data(crew):
    def build():
        return nn.Sequential(nn.Linear(5, 7), Quantising(), Quantising(), Quantising(), nn.Linear(7, 3))

    assert_parity(crew, Recipe(regression(build, count=12), epochs=1, options=RECOMPUTE), "zero3")


@pytest.mark.parametrize(
    ("make", "is_shared"),
    [
        pytest.param(lambda table: table.fill_diagonal_(torch.nan), True, id="NaN"),
        pytest.param(lambda table: table.t()[::2], True, id="strided"),
        pytest.param(lambda table: table.bool(), True, id="bool"),
        pytest.param(lambda table: table.to(torch.complex128), True, id="complex"),
        pytest.param(lambda table: table.cfloat().conj(), False, id="conjugate"),
        pytest.param(lambda table: table.to_sparse(), False, id="sparse"),
        pytest.param(lambda table: table.to("meta"), False, id="meta"),
    ],
)
def test_a_large_buffer_that_is_known_to_be_unchanged_is_not_copied(make, is_shared):
    block = nn.Module()
    block.register_buffer("table", table := make(torch.ones(300, 300)))
    past = BlockSnapshot(block, [])
    with past.first_run():
        pass
    with past.again():
        assert (block.table.shape, block.table.layout) == (table.shape, table.layout)
        assert not is_shared or block.table.data_ptr() == table.data_ptr()


def test_what_a_block_keeps_does_not_hold_earlier_steps():
    class Keeping(Block):
        def forward(self, x):
            self.entropy = self.up(x).exp()
            self.all = [self.entropy]
            inputs.add(x.untyped_storage())
            return super().forward(x)

    inputs = weakref.WeakSet()
    model = nn.Sequential(nn.Linear(5, 7), Keeping(), Block(), Block(), nn.Linear(7, 3))
    with sw.distribute(model, **RECOMPUTE) as run:
        for batch in run.batches(rows(8), 2):
            run.backward(squared_error, batch)
    assert len(inputs) <= 1


def test_a_block_that_changes_its_input_is_told():
    model = Net()
    model.blocks[1] = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(7, 7))
    with sw.distribute(model, **RECOMPUTE) as run, pytest.raises(sw.UsageError, match="inplace=False"):
        run.backward(squared_error, next(iter(run.batches(rows(2), 2))))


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
    assert recomputable_blocks(model) == list(model.model.layers)
    stages = nn.Sequential(nn.Linear(5, 7), nn.Sequential(*Net().blocks))
    assert recomputable_blocks(stages) == list(stages[1])


def test_a_model_with_no_blocks_is_told():
    with (
        pytest.warns(sw.ShardwiseWarning, match="no blocks"),
        sw.distribute(nn.Linear(5, 3), **RECOMPUTE) as run,
    ):
        assert run.backward(squared_error, next(iter(run.batches(rows(2), 2)))).isfinite()


def dropped_twice(comm):
    """The gradient of a sum of dropped ones shows the masks that backward has used."""
    blocks = [nn.Sequential(nn.Linear(64, 64, bias=False), nn.Dropout(0.2)) for _ in range(2)]
    for block in blocks:
        nn.init.eye_(block[0].weight)
    with sw.distribute(model := nn.Sequential(*blocks), recompute=True) as run:
        for _ in range(2):
            y = model(x := run.split(torch.ones(4, 64)).requires_grad_())
            y.sum().backward()
            torch.testing.assert_close(run.gather(x.grad), run.gather(y))
            assert 0.2 < (y == 0).float().mean() < 0.6


@on(["shm"], [2])
def test_each_rank_s_own_masks_are_the_same_in_backward(crew):
    crew.run(dropped_twice)
