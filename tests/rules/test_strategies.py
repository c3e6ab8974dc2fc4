"""Strategies for one mesh axis, their combination on several, and the local calls."""

import itertools

import pytest
import torch

from shardwise.errors import UsageError
from shardwise.graph.trace.rng import dropout_mask
from shardwise.layout import Mesh
from shardwise.rules.local import local_call, tensors_in
from shardwise.rules.strategy import Split, conflict, layouts, strategies
from shardwise.validate.trial import Sample, Trial
from tests.rules.calls import aten, named, rule_of, x

TWO = Mesh.of(a=2)
GRID = Mesh.of(a=2, b=3)
TARGETS = torch.tensor([3, -100, 0, 1, 2])


def listed(op, *args, **kwargs):
    return [str(strategy) for strategy in strategies(rule_of(op, *args, **kwargs))]


def test_a_matrix_product():
    assert listed(aten.mm.default, x(2, 3), x(3, 4)) == [
        "R, R -> R",
        "S0, R -> S0",
        "S1, S0 -> P(sum)",
        "R, S1 -> S1",
        "P(sum), R -> P(sum)",
        "P(avg), R -> P(avg)",
        "R, P(sum) -> P(sum)",
        "R, P(avg) -> P(avg)",
    ]


def test_nansum_splits_into_a_partial_sum_but_takes_none():
    assert listed(aten.nansum.default, x(2, 3), [0]) == ["R -> R", "S0 -> P(sum)", "S1 -> S0"]


def test_negation_swaps_max_and_min():
    assert {"P(max) -> P(min)", "P(min) -> P(max)"} <= set(listed(aten.neg.default, x(3)))


def test_a_partial_passes_only_a_cast_that_keeps_its_values():
    def passes(source, target):
        return "P(sum) -> P(sum)" in listed(aten._to_copy.default, x(3, dtype=source), dtype=target)

    assert passes(torch.bfloat16, torch.float32)
    assert passes(torch.int64, torch.float32)
    assert not passes(torch.float32, torch.bfloat16)
    assert not passes(torch.float32, torch.int64)


def test_norms_split_along_the_sequence():
    assert "S1, R, R -> S1, S1, S1" in listed(
        aten.native_layer_norm.default, x(2, 5, 4), [4], x(4), x(4), 1e-5
    )


def test_nine_heads_split_as_five_and_four():
    rule = rule_of(aten.view.default, whole := x(2, 9 * 64), [2, 9, 64])
    strategy = named(rule, "S1[1,*,64] -> S1")
    shapes = [local_call(rule, [strategy], TWO, r)(p).shape for r, p in enumerate(whole.split(5 * 64, 1))]
    assert shapes == [(2, 5, 64), (2, 4, 64)]


CALLS = {
    "addmm": (aten.addmm.default, x(6), x(5, 4), x(4, 6)),
    "mean": (aten.mean.dim, x(5, 4, 2), [0, 1]),
    "amax": (aten.amax.default, x(5, 4, 2), [0, 2]),
    "neg": (aten.neg.default, x(5, 4)),
    "maximum": (aten.maximum.default, x(5, 4), x(4)),
    "view": (aten.view.default, x(4, 6, 2), [24, 2]),
    "split": (aten.split.Tensor, x(2, 12), 4, 1),
    "embedding": (aten.embedding.default, x(4, 2), torch.tensor([[3, 0], [1, 1], [2, 3]])),
    "embedding_backward": (aten.embedding_dense_backward.default, x(5, 2), TARGETS.abs() % 4, 4, 1, False),
    "nll_loss": (aten.nll_loss_forward.default, x(5, 4), TARGETS, x(4).exp(), 1, -100),
    "mse_backward": (aten.mse_loss_backward.default, x(), x(5, 4), x(5, 4), 1),
    "convolution_backward": (
        aten.convolution_backward.default,
        *(x(2, 6, 3), x(2, 4, 5), x(6, 2, 3), [6], [1], [0], [1], False, [0], 2, [True] * 3),
    ),
    "attention": (
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        *(x(2, 9, 5, 4), x(2, 3, 5, 4), x(2, 3, 5, 4)),
    ),
    "dropout": (torch.ops.shardwise.dropout_mask.default, torch.tensor(1), 0, 0.5, [5, 4], []),
}


def failure(rule, operands, axes, mesh, flavour):
    trial = Trial(Sample(rule.call, tuple(operands)), flavour, torch.Generator().manual_seed(0))
    return trial.failure([local_call(rule, axes, mesh, r) for r in range(mesh.size)], *layouts(axes), mesh)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_every_pair_of_strategies_that_does_not_conflict_is_right_on_a_grid(name):
    op, *args = CALLS[name]
    rule = rule_of(op, *args)
    blocks = [Split(factor.name, block=2) for factor in rule.factors.values() if factor.size in (4, 6)]
    pairs = [p for p in itertools.product(strategies(rule, blocks), repeat=2) if not conflict(rule, p, GRID)]
    assert any(a.split and a.split == b.split for a, b in pairs), "two axes must be able to share a factor"
    for axes, flavour in itertools.product(pairs, ("given", "nan")):
        assert failure(rule, tensors_in(args), axes, GRID, flavour) is None, tuple(map(str, axes))


@pytest.mark.parametrize(
    ("name", "first", "second", "reason"),
    [
        ("neg", "P(sum) -> P(sum)", "P(max) -> P(min)", "do not commute"),
        ("maximum", "P(min), R -> P(min)", "R, P(max) -> P(max)", "do not commute"),
        ("view", "S1 -> S0[4,*,1]", "S0 -> S0[1,*,6]", "two factors of one dimension"),
        ("addmm", "R, S1, S0 -> P(sum)", "R, S1[1,*,2], S0[1,*,2] -> P(sum)", "do not divide"),
    ],
)
def test_strategies_that_conflict_are_refused(name, first, second, reason):
    rule = rule_of(*CALLS[name])
    axes = [named(rule, text, [Split("k", block=2)] * (name == "addmm")) for text in (first, second)]
    with pytest.raises(UsageError, match=reason):
        local_call(rule, axes, Mesh.of(a=4, b=2), 0)


@pytest.mark.parametrize("word", [-1, 4])
def test_a_split_vocabulary_still_refuses_an_unknown_word(word):
    rule = rule_of(aten.embedding.default, x(4, 2), torch.tensor([0, 1]))
    for rank in range(2):
        with pytest.raises(IndexError):
            local_call(rule, [named(rule, "S0, R -> P(sum)")], TWO, rank)(x(2, 2), torch.tensor([0, word]))


def test_shards_of_a_dropout_mask_differ_and_make_up_the_whole():
    seed = torch.tensor(5)
    rule = rule_of(torch.ops.shardwise.dropout_mask.default, seed, 0, 0.5, [4, 50], [])
    shards = [local_call(rule, [named(rule, "R -> S0")], TWO, rank)(seed) for rank in range(2)]
    assert not torch.equal(*shards)
    assert torch.equal(torch.cat(shards), dropout_mask(seed, 0, 0.5, [4, 50], []))
