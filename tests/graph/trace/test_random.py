"""Randomness is keyed: the same under recomputation and on any mesh, and distributed as torch's."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardwise.errors import CaptureError, UsageError
from shardwise.graph import capture
from shardwise.graph.trace.rng import dropout_mask, uniform
from shardwise.layout.local import local_indices, take
from tests.graph.trace.parity import gradients_of, mlp, operators, rows, square
from tests.layout.strategies import placed
from tests.zoo import ZOO

SEED = torch.tensor(7)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(placed(layouts=1, partials=False), st.data())
def test_any_shard_is_that_part_of_the_whole(case, data):
    shape, mesh, layout = case
    rank = data.draw(st.integers(0, mesh.size - 1))
    indices = [local_indices(size, dim, layout, mesh, rank) for dim, size in enumerate(shape)]
    indices = [None if len(index) == size else index for index, size in zip(indices, shape, strict=True)]
    for op, setting in [(dropout_mask, 0.5), (uniform, torch.float32)]:
        whole = op(SEED, 3, setting, shape, [])
        assert torch.equal(op(SEED, 3, setting, shape, indices), take(whole, layout, mesh, rank))


def test_the_hash_is_splitmix64_even_far_into_a_huge_tensor():
    def mix(z):
        z = (z ^ z % 2**64 >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    gamma, row, column = 0x9E3779B97F4A7C15, 2**20 - 1, 12345
    key = mix((mix(7 + gamma) + 3 * gamma) % 2**64)
    expected = mix((key + (row * 2**21 + column) * gamma) % 2**64) >> 12
    drawn = uniform(SEED, 3, torch.float64, [2**20, 2**21], [torch.tensor([row]), torch.tensor([column])])
    assert drawn.item() == (expected + 0.5) / 2**52


def test_masks_are_independent_across_seeds_sites_and_neighbours():
    def mask(seed, site):
        return dropout_mask(torch.tensor(seed), site, 0.3, [200, 200], []).float()

    first = mask(0, 0)
    masks = [first, mask(1, 0), mask(0, 1), mask(1, 1), first.roll(1, 0), first.roll(1, 1), first.T]
    samples = torch.stack(masks).flatten(1)
    assert (samples.mean(1) - 0.7).abs().max() < 0.01
    assert (samples.corrcoef() - torch.eye(len(masks))).abs().max() < 0.025
    assert dropout_mask(SEED, 0, 0.0, [999], []).all()
    assert not dropout_mask(SEED, 0, 1.0, [999], []).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_uniform_never_reaches_its_ends(dtype):
    values = uniform(SEED, 0, dtype, [20_000], [])
    assert 0 < values.min() < 0.01
    assert 0.99 < values.max() < 1


def test_indices_must_cover_every_dimension():
    with pytest.raises(UsageError, match="one entry for each dimension"):
        dropout_mask(SEED, 0, 0.5, [2, 3], [torch.arange(2)])


class KnownMask(nn.Module):
    """Dropout spelled out, with the masks that the graph is to draw."""

    def __init__(self, p, sites):
        super().__init__()
        self.p, self.sites = p, sites

    def forward(self, x):
        return x * dropout_mask(SEED, next(self.sites), self.p, x.shape, []) / (1 - self.p)


def test_a_model_with_dropout_equals_eager_with_the_same_masks():
    case = ZOO["bert"](dropout=True)
    for layer in case.model.bert.encoder.layer:
        layer.attention.self.dropout.p = 0.0  # inside the attention operator, out of this test's reach
    step = capture(case.loss_fn, case.model, case.batch()).replay(case.model, case.batch(), seed=7)
    sites = iter(range(5))
    for name, module in list(case.model.named_modules()):
        if isinstance(module, nn.Dropout):
            case.model.set_submodule(name, KnownMask(module.p, sites))
    case.loss_fn(case.model, case.batch()).backward()
    assert next(sites, None) is None
    assert_close(dict(step.gradients), gradients_of(case.model))


def test_attention_dropout_equals_eager_with_the_same_mask():
    def loss_fn(model, x):
        q = model(x)
        return functional.scaled_dot_product_attention(q, q, q, dropout_p=0.5).square().mean()

    model, x = mlp(), torch.randn(2, 3, 5, 4)
    step = capture(loss_fn, model, x).replay(model, x, seed=7)
    q = model(x)
    weights = KnownMask(0.5, iter([0]))((q @ q.mT / math.sqrt(2)).softmax(-1))
    (weights @ q).square().mean().backward()
    assert_close(dict(step.gradients), gradients_of(model))


def test_a_step_follows_its_seed_or_else_torchs_generator():
    model, x = mlp(nn.Dropout()), rows(9)
    graph = capture(square, model, rows(), symbolic=True)
    first, again, other = (graph.replay(model, x, seed).loss for seed in (1, 1, 2))
    assert first == again != other
    assert graph.replay(model, x).loss != graph.replay(model, x).loss


DRAWS = {
    "dropout": lambda x: functional.dropout(x, 0.3),
    "dropout in place": lambda x: functional.dropout(x.clone(), 0.3, inplace=True),
    "channel dropout": lambda x: functional.dropout1d(x, 0.3),
    "alpha dropout": lambda x: functional.alpha_dropout(x, 0.3, training=True),
    "bernoulli": lambda x: torch.bernoulli(x.detach().sigmoid()),
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.8),
    "rand": lambda x: torch.rand(x.shape),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "randn_like": lambda x: torch.randn_like(x.T).T.view(-1).view(x.shape),
    "normal": lambda x: torch.normal(x.detach(), 3.0),
    "normal_": lambda x: torch.empty_like(x).normal_(2, 0.5),
    "randint": lambda x: torch.randint(-1, 3, x.shape).float(),
    "randperm": lambda x: torch.randperm(x.numel()).view(x.shape).float(),
    "gumbel": lambda x: functional.gumbel_softmax(x, dim=1),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_keyed_and_distributed_as_in_torch(name):
    x = torch.ones(10_000, 2)
    graph = capture(lambda _, x: DRAWS[name](x), nn.Identity(), x, gradients=False)
    tags = [tag for node in graph.graph.nodes for tag in getattr(node.target, "tags", ())]
    assert torch.Tag.nondeterministic_seeded not in tags
    ours = graph.replay(nn.Identity(), x, seed=0).loss.flatten().sort().values
    theirs = DRAWS[name](x).flatten().sort().values
    # Kolmogorov and Smirnov's distance, just above each value so that rounding does not split a tie.
    points = theirs + 1e-5
    below = [torch.searchsorted(sample, points) / x.numel() for sample in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() < 0.025


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["dropout", "channel dropout", "randn_like", "gumbel"])
def test_recomputation_draws_the_same_values(name, reentrant):
    def step(wrap):
        def block(x):
            return (x * DRAWS[name](x)).sin()

        def loss_fn(model, x):
            return wrap(block, block(wrap(block, model(x)))).sum()

        return capture(loss_fn, model, x).replay(model, x, seed=1)

    model, x = mlp(), rows()
    plain = step(lambda block, x: block(x))
    recomputed = step(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert_close(dict(recomputed.gradients), dict(plain.gradients))


def test_pythons_own_generator_is_refused():
    with pytest.raises(CaptureError, match=r"random\.random, and every step would repeat"):
        capture(lambda model, x: square(model, x) * random.random(), mlp(), rows())


def test_each_call_is_a_site_of_its_own():
    graph = capture(lambda model, x: square(model, x) + square(model, x), mlp(nn.Dropout()), rows())
    masks = graph.graph.find_nodes(op="call_function", target=torch.ops.shardwise.dropout_mask.default)
    assert [node.args[1] for node in masks] == [0, 1]
    assert "aten.native_dropout.default" not in operators(graph)
