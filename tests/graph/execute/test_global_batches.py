"""Global batches of every form, and micro-batches that are exact or refused."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import shardwise as sw
from shardwise.engine.batch_tensor import from_whole
from shardwise.layout import ShardSpec
from tests import zoo
from tests.graph.execute.test_corners import assert_exact
from tests.graph.execute.test_sharded_tensor import small
from tests.graph.execute.test_staleness import on_two_ranks, rows, start

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*is not split into micro-batches")]


def masked():
    x, y = rows(8)
    return x, y, torch.tensor([1.0, 1, 0, 0, 0, 0, 0, 1]), torch.tensor(5.0)


def errors(model, batch):
    return (model(batch[0]) - batch[1]).square().sum(1)


def penalty(model):
    return 0.1 * model[0].weight.square().sum()


def token_mean(model, batch):
    taken = model(batch[0]).log_softmax(1).gather(1, batch[1].argmax(1, keepdim=True))[:, 0]
    return -(taken * batch[2]).sum() / batch[2].sum().clamp(min=1) + penalty(model)


def unlike_terms(model, batch):
    out, counted = model(batch[0]), batch[1][:, 0] > 0
    labels = torch.where(batch[2] > 0, batch[1].argmax(1), -100)
    means = F.cross_entropy(out, labels, torch.tensor([1.0, 2, 3])) + F.mse_loss(out, batch[1])
    total = F.cross_entropy(out, labels, reduction="sum")
    return means + (out[:, 0] * counted).sum() / counted.sum() + 0.1 * total + penalty(model)


def contrastive(model, batch):
    return F.cross_entropy(model(batch[0]) @ batch[1].T, torch.arange(len(batch[0])))


EXACT = {
    "sum": lambda m, b: F.mse_loss(m(b[0]), b[1], reduction="sum"),
    "masked mean": lambda m, b: (errors(m, b) * b[2]).sum() / b[2].sum(),
    "token mean and penalty": token_mean,
    "sum over its length": lambda m, b: errors(m, b).sum() / len(b[0]) + penalty(m),
    "sum and penalty": lambda m, b: errors(m, b).sum() + penalty(m),
    "sum over a given total": lambda m, b: errors(m, b).sum() / b[3],
    "unlike terms": unlike_terms,
    "noisy sum over its length": lambda m, b: (errors(m, b) + 0 * torch.rand(len(b[0]))).sum() / len(b[0]),
    "indexed by position": lambda m, b: m(b[0])[torch.arange(len(b[0])), b[1].argmax(1)].mean(),
    "counted from the end": lambda m, b: m(b[0])[:, :, None][torch.arange(8), b[1].argmax(1) - 3].mean(),
    "a mean times the rows": lambda m, b: errors(m, b).mean() * len(b[0]) + penalty(m),
    "a total of a field without rows": lambda m, b: errors(m, b).sum() / b[3].expand(3).sum(),
    "weights by position": lambda m, b: (errors(m, b) * torch.arange(len(b[0]))).mean(),
    "inputs less their mean": lambda m, b: 1 - errors(m, (b[0] - b[0].mean(0), b[1])).mean(),
    "a write to a view": lambda m, b: (out := m(b[0]) + 1, out[:, :2].mul_(2))[0].square().mean(),
    "metrics in which rows interact": lambda m, b: sw.Loss(
        errors(m, b).mean(), metrics={"spread": (m(b[0]).softmax(0) * b[1]).norm()}
    ),
    "a learnt weight": lambda m, b: errors(m, b).mean() * m[0].bias.exp().sum() + m[0].bias.sum(),
    "a weight that meets a total": lambda m, b: (m(b[0]).mean(0) * m[0].weight[:3, 0]).sum(),
    "two views in one pass": lambda m, b: (
        torch.sub(*m(torch.cat([b[0], b[0].sin()])).chunk(2)).square().mean()
    ),
}
REFUSED = {"contrastive": contrastive, "root": lambda m, b: errors(m, b).mean().sqrt()}


@pytest.mark.filterwarnings("error:.*is not split into micro-batches")
@pytest.mark.parametrize("name", EXACT)
def test_sums_and_counts_are_exact_in_micro_batches(name):
    def script(comm):
        run, model, plain = start(comm, small, "pp=2", micro_batches=3)
        assert_exact(run, model, plain, EXACT[name], run.split(masked()), masked())
        if name == "token mean and penalty":
            empty = (*rows(8), torch.zeros(8), torch.tensor(5.0))
            assert_exact(run, model, plain, token_mean, run.split(empty), empty)

    on_two_ranks(script)


def from_start(model, batch):
    """Zeros with a gradient, as a policy's ratio to its reference is in the first step."""
    return (scores := model(batch[0])[:, 0]) - scores.detach()


UNPROVED = {
    "pairs that are equal at first": lambda m, b: F.softplus(torch.sub(*from_start(m, b).chunk(2))).mean(),
    "pairs of ids": lambda m, b: F.softplus(
        torch.sub(*(from_start(m, [ids.float()]) for ids in (3 * b[0]).long().chunk(2)))
    ).mean(),
    "a roll of rows that are equal at first": lambda m, b: (from_start(m, b).roll(1, 0) * b[1][:, 0]).mean(),
}


@pytest.mark.parametrize("name", UNPROVED)
def test_a_loss_that_is_not_shown_to_add_up_runs_as_one_micro_batch(name):
    def script(comm):
        run, model, plain = start(comm, small, "pp=2", micro_batches=2)
        batch = rows(8)
        assert_exact(run, model, plain, UNPROVED[name], run.split(batch), batch)

    with pytest.warns(sw.ShardwiseWarning, match="runs as one"):
        on_two_ranks(script)


@pytest.mark.parametrize("name", [*REFUSED, "batch norm"])
def test_rows_that_interact_are_refused(name):
    def script(comm):
        build = small if name in REFUSED else lambda: nn.Sequential(*small(), nn.BatchNorm1d(3))
        run, _, _ = start(comm, build, "pp=2", micro_batches=2)
        with pytest.raises(sw.UsageError, match="Drop micro_batches="):
            run.backward(REFUSED.get(name, EXACT["sum"]), run.split(masked()))

    on_two_ranks(script)


def graphs():
    owner = torch.arange(4).repeat_interleave(torch.tensor([1, 2, 6, 9]))
    return {"nodes": rows(18)[0], "owner": owner, "y": rows(4)[1]}


def pooled(model, batch):
    pools = torch.zeros_like(batch["y"]).index_add(0, batch["owner"], model(batch["nodes"]))
    return F.mse_loss(pools, batch["y"])


def over_time(model, batch):
    return model(batch[0]).cumsum(0).square().mean()


def time_first():
    return (rows(24)[0].view(6, 4, 5),)


FORMS = {
    "graphs": (graphs, pooled, "Drop micro_batches="),
    "time first": (time_first, over_time, None),
    "time first, split by time": (time_first, over_time, "Drop micro_batches="),
    "object": (lambda: types.SimpleNamespace(x=rows(8)[0]), lambda m, b: m(b.x).square().mean(), None),
    "packed row": (lambda: (rows(160)[0][None],), over_time, "single row"),
}


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2}], ids=["whole", "cut"])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_batch(name, options):
    make, loss_fn, refusal = FORMS[name]

    def script(comm):
        run, model, plain = start(comm, small, "pp=2", **options)
        batch = run.split(make())
        if name == "time first":
            batch = (from_whole(make()[0], ShardSpec((2, 2), 1), run._steps.splitter.group),)
        if options and refusal:
            with pytest.raises(sw.UsageError, match=refusal):
                run.backward(loss_fn, batch)
            return
        assert_exact(run, model, plain, loss_fn, batch, make())
        torch.testing.assert_close(run.evaluate(loss_fn, [batch]), loss_fn(plain, make()).detach())

    on_two_ranks(script)


@pytest.mark.parametrize("name", ["PackedSequence", "sparse"])
def test_what_cannot_be_captured_is_refused(name):
    def script(comm):
        run, _, _ = start(comm, small, "tp=2")
        x, y = rows(4)
        field = x.to_sparse() if name == "sparse" else pack_sequence([x, x[:3], x[:2], x[:1]])
        with pytest.raises(sw.CaptureError, match=f"{name}.*zero3"):
            run.backward(lambda m, b: m(b[0]).mean(), run.split((field, y)))

    on_two_ranks(script)


@pytest.mark.parametrize("strategy", ["dp=2,pp=2", "fsdp=2,tp=2"])
def test_a_global_batch_gets_its_gradient(strategy):
    def script(comm):
        run, model, plain = start(comm, small, strategy, micro_batches=2)
        ours, theirs = ((x.requires_grad_(), *rest) for x, *rest in (masked(), masked()))
        assert_exact(run, model, plain, unlike_terms, run.split(ours), theirs)
        torch.testing.assert_close(ours[0].grad, theirs[0].grad)
        torch.testing.assert_close(run.predict(lambda m, b: m(b[0]), run.split(masked())), plain(theirs[0]))

    sw.spawn(script, 4, "threads")


@pytest.mark.filterwarnings("error::shardwise.ShardwiseWarning")
def test_routed_experts_are_cut_into_micro_batches():
    def script(_):
        torch.manual_seed(0)
        case = zoo.mixtral()
        expected = case.loss_fn(case.model, batch := case.batch(size=4))
        with sw.distribute(case.model, strategy="pp=2", micro_batches=2) as run:
            torch.testing.assert_close(run.backward(case.loss_fn, run.split(batch)), expected)

    on_two_ranks(script)


def test_rows_that_are_sorted_run_as_one_micro_batch():
    def loss_fn(model, x):
        order = x[:, 0].argsort()
        return model(x[order]).square().mean()

    def script(_):
        torch.manual_seed(0)
        model, batch = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 4)
        expected = loss_fn(model, batch)
        with sw.distribute(model, strategy="pp=2", micro_batches=2) as run:
            torch.testing.assert_close(run.backward(loss_fn, run.split(batch)), expected)

    with pytest.warns(sw.ShardwiseWarning, match="cannot be cut by rows"):
        on_two_ranks(script)
