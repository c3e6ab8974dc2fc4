"""What ordinary training code does to parameters, buffers, batches and autograd."""

import copy
import dataclasses
import random
from collections import UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.errors import ShardwiseWarning, UsageError
from shardwise.graph import Kind, capture, provenance
from tests.graph.trace.parity import (
    assert_captures,
    assert_replays,
    gradients_of,
    mlp,
    operators,
    rows,
    square,
)


def test_frozen_weights_get_no_gradient_and_unused_ones_none():
    model = nn.ModuleDict({"body": mlp(), "spare": nn.Linear(2, 2)})
    model.body[0].requires_grad_(False)
    graph = assert_captures(lambda model, x: square(model.body, x), model, rows())
    assert list(graph.gradients) == ["body.2.weight", "body.2.bias", "spare.weight", "spare.bias"]
    assert graph.gradients["spare.weight"] is None


def test_a_module_under_two_names_is_one_input():
    shared = nn.Linear(6, 6)
    graph = assert_captures(square, mlp(shared, nn.ReLU(inplace=True), shared), rows())
    assert graph.inputs_of(Kind.PARAMETER)["1.weight"].names == ("1.weight", "3.weight")


@pytest.mark.parametrize("symbolic", [False, True])
def test_batch_norm_run_twice(symbolic):
    graph = assert_captures(
        lambda model, x: square(model, x) + square(model, 2 * x + 1),
        mlp(nn.BatchNorm1d(6)),
        rows(),
        symbolic=symbolic,
    )
    assert list(graph.updates) == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("previous", torch.zeros(6))
        self.register_buffer("queue", torch.zeros(3, 6))
        self.carried = torch.ones(6)
        self.scale = nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        self.previous = self.mean
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        self.queue.data[1].add_(self.mean)
        self.carried = self.carried * 0.5
        with torch.no_grad():
            self.scale.clamp_(max=2)
        return x * self.scale * self.carried + self.queue.sum(0) + self.previous


def test_state_replaced_or_written_in_place_carries_over_steps():
    model = mlp(Remembers())
    graph, eager = capture(square, model, rows()), copy.deepcopy(model)
    for batch in (rows(), rows(), rows()):
        assert_close(graph.replay(model, batch).loss, square(eager, batch))
    assert_close(model.state_dict(), eager.state_dict())
    assert list(graph.inputs_of(Kind.ATTRIBUTE)) == ["1.carried"]


@pytest.mark.parametrize(
    "wrap", [nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm]
)
def test_parametrized_weights(wrap):
    assert_captures(square, mlp(wrap(nn.Linear(6, 6))), rows())


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
        lambda: nn.LSTM(4, 3),
        lambda: nn.GRU(4, 3),
        lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
        lambda: nn.Sequential(nn.Conv1d(2, 2, 3), nn.Upsample(scale_factor=2, mode="linear")),
    ],
)
def test_stock_layers(layer):
    assert_captures(lambda model, x: model(x)[0].sin().mean(), layer(), torch.randn(3, 2, 4))


def test_writes_to_views():
    def loss_fn(model, x):
        y = model(x).clone()
        y[1:, 0] *= 3
        y.t()[1].sigmoid_()
        return y.square().sum()

    assert not any("as_strided" in op for op in operators(assert_captures(loss_fn, mlp(), rows())))


@pytest.mark.parametrize("seed", range(12))
def test_random_views_and_writes(seed):
    edits = [
        lambda t: t.transpose(0, -1),
        lambda t: t[len(t) // 3 :],
        lambda t: t.clone(),
        lambda t: t.reshape(-1),
        lambda t: t.mul_(2),
        lambda t: t[:1].fill_(3),
        lambda t: t.detach().add_(1),
    ]

    def loss_fn(model, x):
        choose, tensors = random.Random(seed).choice, [model(x) + 1]
        for _ in range(7):
            tensors.append(choose(edits)(choose(tensors)))
        return sum(weight * each.sin().sum() for weight, each in enumerate(tensors, 1))

    assert_captures(loss_fn, mlp(), rows())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, unread):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad, grad.sum()


def test_custom_backward_and_hooks():
    unread = torch.tensor(0.0, requires_grad=True)

    def loss_fn(model, x):
        hidden = model[1](model[0](x))
        hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return Reverse.apply(model[2](hidden) * 9, unread).square().mean()

    model, batch = mlp(), rows()
    model[2].weight.register_hook(torch.sign)
    model[1].register_full_backward_hook(lambda module, grads, _: (grads[0] * 3,))
    step = capture(loss_fn, model, batch).replay(model, batch)
    assert unread.grad is None
    loss_fn(model, batch).backward()
    assert_close(dict(step.gradients), gradients_of(model) | {"outside[0]": unread.grad})


def test_parameters_keep_their_class_and_tags():
    def loss_fn(model, x):
        decayed = [p for p in model.parameters() if isinstance(p, nn.Parameter) and hasattr(p, "decay")]
        return square(model, x) + sum(p.square().sum() for p in decayed)

    model, batch = mlp(), rows()
    model[0].weight.decay = True
    assert_close(capture(loss_fn, model, batch).replay(model, batch).loss, loss_fn(model, batch))


def test_a_distribution():
    assert_captures(
        lambda model, x: torch.distributions.Normal(model(x), 1).log_prob(x[:, :2]).sum(), mlp(), rows()
    )


def test_a_gradient_penalty():
    def loss_fn(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum() + square(model, x)

    assert_captures(loss_fn, mlp(), rows())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_weights_get_their_gradients(reentrant):
    def loss_fn(model, x):
        # Only the input leads into the checkpoint, as with an adapter on a frozen embedding.
        return checkpoint(model, x.detach().requires_grad_(), use_reentrant=reentrant).square().mean()

    graph = assert_captures(loss_fn, mlp(nn.BatchNorm1d(6).requires_grad_(False)), rows())
    products = [provenance(node) for node in graph.graph.nodes if node.target is torch.ops.aten.mm.default]
    assert {(found.module, found.recomputed) for found in products} == {("0", False), ("3", False)}


def test_autocast_inside_the_step():
    def loss_fn(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().square().mean()

    assert_captures(loss_fn, mlp(nn.ReLU(inplace=True)), rows())


def test_a_compiled_module_is_traced_through():
    assert_captures(square, mlp(torch.compile(nn.Linear(6, 6), backend="eager")), rows())


def test_outside_tensors_are_inputs_not_constants():
    weights, total = torch.ones(2), torch.zeros(())

    def loss_fn(model, x):
        loss = (model(x) * weights * torch.tensor([1.0, 2.0])).square().mean()
        total.add_(loss.detach())
        return loss

    model, batch = mlp(), rows()
    graph = capture(loss_fn, model, batch)
    assert total == 0
    assert [each.tensor is weights for each in graph.inputs_of(Kind.OUTSIDE).values()] == [True, False]
    assert len(graph.inputs_of(Kind.CONSTANT)) == 1
    weights.mul_(5)
    loss = graph.replay(model, batch).loss
    assert_close(total, loss)
    assert_close(loss, loss_fn(model, batch))


def test_parameters_reached_from_outside_are_the_same_inputs():
    model, teacher, batch = mlp(), mlp(), rows()
    decayed, temperature = list(model.parameters()), torch.tensor(2.0, requires_grad=True)

    def loss_fn(model, x):
        with torch.no_grad():
            target = teacher(x)
        return (model(x) / temperature - target).square().mean() + sum(p.square().sum() for p in decayed)

    graph = capture(loss_fn, model, batch)
    assert all(each.grad is None for each in (*decayed, temperature))
    step = graph.replay(model, batch)
    loss_fn(model, batch).backward()
    outside = {name: each.tensor.grad for name, each in graph.inputs_of(Kind.OUTSIDE).items()}
    assert len(outside) == 5
    assert_close(dict(step.gradients), gradients_of(model) | outside)


def test_a_batch_that_requires_a_gradient_gets_one():
    model, batch = mlp(), rows().requires_grad_()
    step = capture(square, model, batch).replay(model, batch)
    assert_close(step.gradients["batch"], torch.autograd.grad(square(model, batch), batch)[0])


class Plain:
    def __init__(self, held):
        self.held = held


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    weight: object = None
    metrics: object = None


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: [{"x": (x, "text")}], lambda batch: batch[0]["x"][0]),
        (lambda x: UserDict(x=x), lambda batch: batch.pop("x")),
        (Record, lambda batch: batch.value),
        (namedtuple("Pair", "x y", defaults=[None]), lambda batch: batch.x),
        (lambda x: SimpleNamespace(x=x), lambda batch: batch.x),
        (lambda x: Plain([Plain(x)]), lambda batch: batch.held[0].held),
    ],
)
def test_batches_in_any_container(pack, unpack):
    def loss_fn(model, batch):
        return square(model, unpack(batch))

    model = mlp()
    assert_replays(capture(loss_fn, model, pack(rows())), loss_fn, model, pack(rows()))


def test_one_tensor_given_twice_is_two_inputs():
    def loss_fn(model, batch):
        return square(model, batch[0] + 2 * batch[1])

    model, x = mlp(), rows()
    assert_replays(capture(loss_fn, model, (x, x)), loss_fn, model, (rows(), rows()))


def test_a_write_to_an_input_that_shares_memory_is_refused():
    def loss_fn(model, batch):
        return square(model, batch[0].mul_(2) + batch[1])

    model, x = mlp(), rows(10)
    graph = assert_captures(loss_fn, model, (x[:5], x[5:]))
    with pytest.raises(UsageError, match=r"writes to batch\[0\], which shares memory with batch\[1\]"):
        graph.replay(model, (x[:5], x[4:9]))


def test_other_leaves_of_the_result_are_extra_outputs():
    def loss_fn(model, x):
        return Record(square(model, x), 3 * x.shape[0] - 1, {"top": model(x).max(), "note": "fine"})

    model, batch = mlp(), rows(7)
    graph = capture(loss_fn, model, rows(), symbolic=True)
    assert list(graph.extras) == ["result.weight", "result.metrics['top']"]
    result = graph.replay(model, batch).result
    assert (result.weight, result.metrics["note"]) == (20, "fine")
    assert_close(result.metrics["top"], model(batch).max())


class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.table = 0, [], None

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.table = torch.arange(6) if self.table is None else self.table
        return x + self.table


def test_capture_leaves_no_trace_and_warns_of_python_state():
    model, batch = mlp(Caches(), nn.BatchNorm1d(6), nn.Dropout()), rows()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tensors, attributes = [*model.parameters(), *model.buffers()], set(vars(model))
    with pytest.warns(ShardwiseWarning) as caught:
        capture(square, model, batch)
    assert [str(each.message).split()[5] for each in caught] == ["1.calls,", "1.table,"]
    assert (model[1].calls, model[1].seen, model[1].table) == (0, [], None)
    assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert set(vars(model)) == attributes
    assert all(each.grad is None for each in model.parameters())
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not torch.compiler.is_compiling()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    model, batch = mlp(), rows()
    with mode():
        graph = capture(square, model, batch)
    assert_replays(graph, square, model, batch)


def test_ranks_that_are_threads_capture_while_others_train():
    def loss_fn(model, x):
        return sw.Loss(checkpoint(square, model, x, use_reentrant=False), weight=x.shape[0])

    def work(comm):
        assert_captures(square, mlp(nn.BatchNorm1d(6)), rows())
        own, generator = copy.deepcopy(model), torch.get_rng_state()
        step = capture(loss_fn, own, batch).replay(own, batch, seed=1)
        assert torch.equal(torch.get_rng_state(), generator)
        return step.gradients

    model, batch = mlp(nn.Dropout(), nn.AlphaDropout()), rows()
    expected = capture(square, model, batch).replay(model, batch, seed=1).gradients
    assert_close(sw.spawn(work, 3, backend="threads"), [expected] * 3)


def test_an_array_in_the_batch_is_guarded_by_value():
    def loss_fn(model, batch):
        return square(model, torch.from_numpy(batch))

    model, batch = mlp(), np.ones((3, 4), np.float32)
    graph = assert_captures(loss_fn, model, batch)
    batch[0] = 2
    assert not graph.accepts(batch)
    assert_replays(graph, loss_fn, model, np.ones((3, 4), np.float32))
