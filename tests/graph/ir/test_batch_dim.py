import pytest
import torch
from torch import nn
from torch.nn import functional as F

from shardwise.planner.request import NothingFits
from shardwise.planner.search import Planner
from shardwise.planner.workload import Workload
from tests import zoo
from tests.graph.ir.examples import traced
from tests.planner.cases import H100, from_zoo, mean_square, solve


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "vit"])
def test_fewer_rows_are_as_if_captured(name):
    case = zoo.ZOO[name]()
    assert from_zoo(name).divisible
    shrunk, captured = from_zoo(name).at(2)[0], traced(case.model, case.loss_fn, case.batch(2, 8))
    for ours, theirs in zip(shrunk.ops, captured.ops, strict=True):
        assert (ours.signature.name, ours.signature.tensors) == (
            theirs.signature.name,
            theirs.signature.tensors,
        )
        assert set(ours.signature.strategies) == set(theirs.signature.strategies)


def contrastive(model, x):
    features = model(x)
    return F.cross_entropy(features @ features.T, torch.arange(len(x)))


INTERACTING = {
    "batch norm": (nn.BatchNorm1d(8), mean_square),
    "batch norm without buffers": (nn.BatchNorm1d(8, track_running_stats=False), mean_square),
    "contrastive": (nn.Identity(), contrastive),
    "centred": (nn.Identity(), lambda m, x: (m(x) - m(x).mean(0)).square().mean()),
    "softmax over rows": (nn.Softmax(0), mean_square),
    "neighbours": (nn.Identity(), lambda m, x: (m(x) * m(x).roll(1, 0)).mean()),
    "covariance": (nn.Identity(), lambda m, x: (m(x).T @ m(x)).square().mean()),
    "greatest of each feature": (nn.Identity(), lambda m, x: m(x).amax(0).mean()),
    "root of a mean": (nn.Identity(), lambda m, x: mean_square(m, x).sqrt()),
}


@pytest.mark.parametrize("name", INTERACTING)
def test_a_batch_is_not_cut_where_that_would_change_the_result(name):
    last, loss_fn = INTERACTING[name]
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), last)
    workload = Workload.of(model, loss_fn, torch.randn(64, 8), device="cpu")
    assert not workload.divisible
    assert all("pp" not in mesh.names for mesh in Planner(workload, H100).meshes(4))
    with pytest.raises(NothingFits) as caught:
        solve(workload, "1", memory=1)
    assert solve(workload, "1", memory=caught.value.smallest.peak_bytes).plan.micro_batches == 1


@pytest.mark.parametrize(
    "loss_fn",
    [lambda m, x: m(x).sum(), lambda m, x: (m(x).mean(1) * torch.arange(len(x))).mean()],
    ids=["sum", "by position"],
)
def test_a_batch_is_cut_wherever_that_is_exact(loss_fn):
    assert Workload.of(nn.Linear(8, 8), loss_fn, torch.randn(64, 8), device="cpu").divisible


def test_batch_norm_in_evaluation_leaves_rows_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval())
    assert Workload.of(model, mean_square, torch.randn(16, 8), device="cpu").divisible
