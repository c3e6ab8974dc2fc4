"""A graph refuses every batch and model that it would get wrong."""

import pytest
import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.graph import capture
from tests.graph.trace.parity import assert_replays, mlp, rows, square


def scaled(model, batch):
    return square(model, batch["x"]) * batch["scale"]


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        ({"x": torch.ones(6, 4), "scale": 2}, r"batch\['x'\] has shape \[6, 4\], not \[5, 4\]"),
        ({"x": torch.ones(5, 4).double(), "scale": 2}, "is torch.float64"),
        ({"x": torch.ones(5, 4, requires_grad=True), "scale": 2}, "requires_grad=True"),
        ({"x": torch.ones(5, 4), "scale": 3}, "is 3, not 2"),
        ({"x": torch.ones(5, 4), "scale": torch.tensor(2)}, "not 2"),
        ({"x": None, "scale": 2}, "not a tensor"),
        ({"x": torch.ones(5, 4)}, "it holds"),
    ],
)
def test_a_different_batch_is_refused(batch, reason):
    model = mlp()
    graph = capture(scaled, model, {"x": rows(), "scale": 2})
    assert graph.accepts({"x": rows(), "scale": 2})
    assert not graph.accepts(batch)
    with pytest.raises(UsageError, match=reason):
        graph.replay(model, batch)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model[1].eval(), "1 has training=False"),
        (lambda model: model[0].bias.requires_grad_(False), "0.bias has requires_grad=False"),
        (lambda model: model.double(), "0.weight is no longer torch.float32"),
        (lambda model: model.append(nn.ReLU()), "module '4' was added"),
        (lambda model: setattr(model[1], "bias", model[0].bias), "1.bias was added, removed, tied"),
        (lambda model: model.to("meta"), "0.weight is on meta"),
    ],
)
def test_a_changed_model_is_refused(change, reason):
    model = mlp(nn.LayerNorm(6))
    graph = capture(square, model, rows())
    change(model)
    with pytest.raises(UsageError, match=reason):
        graph.replay(model, rows())


def pairs(model, batch):
    return (model(batch[0]) @ model(batch[1]).T).sum() / batch[1].shape[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "example", "accepted"),
    [
        (pairs, (4, 4), lambda m, n: m > 1 and n > 1),
        (pairs, (1, 4), lambda m, n: m == 1 and n > 1),
        (lambda model, b: square(model, b[0] + b[1]), (3, 3), lambda m, n: m == n > 1),
        (lambda model, b: pairs(model, b) * len(b[0]), (3, 3), lambda m, n: m == 3 and n > 1),
        (
            lambda model, b: pairs(model, b) * (2 if b[0].shape[0] % 2 else 3),
            (3, 3),
            lambda m, n: m in (3, 5) and n > 1,
        ),
        (
            lambda model, b: pairs(model, b) * (2 if b[0].shape == b[1].shape else 3),
            (2, 3),
            lambda m, n: 1 < m != n > 1,
        ),
    ],
)
def test_symbolic_sizes_are_accepted_exactly_where_the_trace_holds(loss_fn, example, accepted):
    model = mlp()
    graph = capture(loss_fn, model, [rows(count) for count in example], symbolic=True)
    for m in range(6):
        for n in range(6):
            batch = [rows(m), rows(n)]
            assert graph.accepts(batch) == accepted(m, n), (m, n)
            if accepted(m, n):
                assert_replays(graph, loss_fn, model, batch)


def test_a_size_that_the_model_fixes_stays_fixed():
    graph = capture(square, mlp(), rows(), symbolic=True)
    assert "batch.shape[1]" in graph.guards.objection(torch.ones(5, 3))


def test_strides_and_offsets_of_a_batch_do_not_matter():
    def loss_fn(model, x):
        return square(model, x.reshape(-1).view(-1, 4))

    model = mlp()
    graph = capture(loss_fn, model, rows())
    assert_replays(graph, loss_fn, model, torch.randn(4, 5).T)
    assert_replays(graph, loss_fn, model, rows(9)[4:])
