"""An operator with no rule is decomposed or replicated, and the step keeps its result either way."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from shardwise.graph import Phase, capture, provenance
from shardwise.layout import Mesh, Shard
from shardwise.rules.decomposition import decompose
from shardwise.rules.local import local_call
from shardwise.rules.propagation import sites
from tests.rules.calls import x
from tests.rules.simulate import simulate


def prepare(head, model=None, batch=None, **options):
    """Decomposes `head(model(batch))`, and holds its replay and a data-parallel run to eager."""
    torch.manual_seed(0)
    model = (model or nn.Linear(4, 4)).double()
    batch = x(5, 4) if batch is None else batch

    def loss_fn(model, batch):
        return head(model(batch))

    original = capture(loss_fn, model, batch)
    before = str(original.graph)
    prepared, coverage = decompose(original, **options)
    assert str(original.graph) == before

    eager = copy.deepcopy(model)
    loss = loss_fn(eager, batch)
    loss.backward()
    outcome = simulate(prepared, prepared.arguments(model, batch), Mesh.of(dp=3), {"batch*": (Shard(0),)})
    for run in (outcome, prepared.replay(model, batch)):
        assert_close(run.loss, loss.detach())
        assert_close(dict(run.gradients), {name: p.grad for name, p in eager.named_parameters()})
    assert_close(dict(model.named_buffers()), dict(eager.named_buffers()))
    return prepared, coverage, outcome


def test_torch_decomposes_an_operator_with_no_rule():
    _, coverage, outcome = prepare(lambda y: torch.linalg.cross(y[:, :3], y[:, 1:]).square().sum())
    assert coverage.decomposed == {"linalg_cross": 3}
    assert coverage.replicated == {}
    assert outcome.gathers == []


def test_what_torch_cannot_decompose_is_replicated_and_reported():
    _, coverage, outcome = prepare(lambda y: torch.linalg.svdvals(y).sum())
    assert coverage.replicated == {"_linalg_svd": 1}
    assert "_linalg_svd (×1)" in str(coverage)
    assert [str(user.target) for _, user in outcome.gathers] == ["aten._linalg_svd.default"]


@pytest.mark.parametrize(
    "head",
    [
        lambda y: y.var(0).sum(),
        lambda y: y.std(),
        lambda y: sum(torch.var_mean(y, 0, correction=0, keepdim=True)).square().sum(),
        lambda y: y.masked_fill(y > 0.5, torch.nan).nansum(0).square().sum(),
        lambda y: y.masked_fill(y > 0.5, torch.nan).nanmean(0, keepdim=True).square().sum(),
        lambda y: y.masked_fill(y > 0.5, torch.nan).nanmean(),
    ],
    ids=["var", "std", "var_mean", "nansum", "nanmean-rows", "nanmean"],
)
def test_statistics_over_the_batch_need_no_gathering(head):
    assert prepare(head)[2].gathers == []


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
def test_batch_norm_takes_global_statistics(options):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, **options))
    prepared, coverage, outcome = prepare(lambda y: y.flatten(1)[:, ::2].sin().sum(), model, x(4, 2, 3, 2))
    assert len(coverage.decomposed) == 2
    assert outcome.gathers == []
    inside = [
        provenance(n) for n in prepared.graph.nodes if n.op == "call_function" and provenance(n).module == "1"
    ]
    assert {each.phase for each in inside} == {Phase.FORWARD, Phase.BACKWARD}
    assert all(each.forward.graph is prepared.graph for each in inside if each.forward)


def test_a_decomposition_keeps_the_memory_order_that_later_views_need():
    class ChannelsLast(nn.Sequential):
        def forward(self, images):
            return super().forward(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).view(-1, 3)

    prepare(lambda y: y.sin().sum(), ChannelsLast(nn.BatchNorm2d(3)), x(4, 2, 2, 3))


@pytest.mark.parametrize("split_classes", [False, True])
def test_a_mean_cross_entropy_divides_by_the_global_count(split_classes):
    def head(y):  # the last rank's only row is ignored
        return F.cross_entropy(y, torch.tensor([3, 0, -100, 1, -100]))

    _, coverage, outcome = prepare(head, split_classes=split_classes)
    assert ("_log_softmax" in coverage.decomposed) == split_classes
    assert outcome.gathers == []


@pytest.mark.parametrize(
    ("rows", "columns", "gathers"),
    [
        (lambda: torch.arange(5)[:, None, None], lambda: torch.arange(4), False),
        (lambda: torch.arange(5)[:, None].flip(0), lambda: torch.arange(4), True),
        (lambda: torch.arange(5), lambda: torch.arange(4)[:, None], True),  # a transpose
        (lambda: torch.arange(4)[:, None], lambda: torch.arange(4), True),  # leaves a row out
        (lambda: torch.arange(4), lambda: torch.arange(4), True),  # a diagonal
    ],
)
def test_only_an_index_that_counts_through_every_element_is_skipped(rows, columns, gathers):
    def head(y):
        picked = y.detach()[rows(), columns()]
        return y.sum() * (picked.cumsum(-1) if gathers else picked).sin().sum()

    assert bool(prepare(head)[2].gathers) == gathers


def test_an_operator_with_no_rule_may_be_given_any_strides():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    step = capture(lambda model, x: model(x).sum(), model, torch.ones(2, 4))
    (site,) = (
        each for each in sites(step.graph) if "weight_norm_interface_backward" in str(each.node.target)
    )
    run = local_call(site.rule, site.strategies[:1], Mesh.of(tp=1), 0)
    gradient, *rest = torch.rand(4, 3).T, torch.rand(3, 4), torch.rand(3, 1), torch.rand(3, 1)
    assert_close(run(gradient, *rest), run(gradient.contiguous(), *rest))
