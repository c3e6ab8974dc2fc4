"""Habits from one device that cannot be honoured as they stand, and what the script is told of each."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import default_collate

import shardwise as sw
from tests.crew import on
from tests.training.models import Net, regression, rows, squared_error
from tests.training.parity import Recipe, assert_parity

pytestmark = on(["gloo"], [2])
each_strategy = pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3"])


def begin(comm, strategy):
    """A run, its model and optimizer, this rank's rows, and a plain twin with the gradients of all rows."""
    model = Net(depth=1)
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    run = sw.distribute(model, optimizer, strategy)
    plain.load_state_dict(run.full_state_dict())
    squared_error(plain, default_collate(rows(8))).backward()
    return run, model, optimizer, default_collate(rows(8)[4 * comm.rank :][:4]), plain


def assert_stepped_alike(run, optimizer, plain):
    optimizer.step()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close(run.full_state_dict(), plain.state_dict())


def own_gradients(model, batch):
    return torch.autograd.grad(squared_error(model, batch), list(model.parameters()))


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "tp=2"])
def test_what_is_no_function_of_model_and_batch_is_refused(crew, strategy):
    def train(comm):
        run, model, _, batch, _ = begin(comm, strategy)
        with run:
            for call, given in ((run.backward, batch), (run.evaluate, [batch]), (run.predict, batch)):
                criteria = (nn.MSELoss(), F.cross_entropy)
                for wrong in (torch.ones(()), model, lambda batch: 0, lambda model, batch, by: 0, *criteria):
                    with pytest.raises(sw.UsageError, match=r"takes a function of \(model, batch\)"):
                        call(wrong, given)

    crew.run(train)


def with_its_own_backward(model, batch):
    (loss := squared_error(model, batch)).backward()
    return loss


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (with_its_own_backward, r"Leave loss.backward\(\) out"),
        (lambda model, batch: squared_error(model, batch).detach(), "no trainable parameter"),
        (lambda model, batch: sw.Loss(squared_error(model, batch), metrics=torch.ones(2)), "need names"),
    ],
)
def test_a_loss_that_cannot_be_used_is_refused(crew, loss_fn, message):
    def train(comm):
        run, _, _, batch, _ = begin(comm, "zero3")
        with run, pytest.raises(sw.UsageError, match=message):
            run.backward(loss_fn, batch)

    crew.run(train)


def test_evaluating_what_is_no_batches_is_refused(crew):
    def train(comm):
        with sw.distribute(Net(depth=1)) as run:
            for wrong in (None, torch.ones(2, 5), {"x": torch.ones(2, 5)}):
                with pytest.raises(sw.UsageError, match=r"\[batch\]"):
                    run.evaluate(squared_error, wrong)

    crew.run(train)


def test_a_type_error_inside_the_function_is_the_scripts(crew):
    def train(comm):
        def scaled(model, batch, scale):
            return squared_error(model, batch) * scale

        run, _, _, batch, _ = begin(comm, "ddp")
        with run:
            run.backward(functools.partial(scaled, scale=2), batch)
            run.backward(functools.wraps(scaled)(lambda *given: scaled(*given, 2)), batch)
            with pytest.raises(TypeError, match="scale"):
                run.backward(lambda model, batch: scaled(model, batch), batch)

    crew.run(train)


@each_strategy
@pytest.mark.parametrize("in_closure", [False, True])
def test_stepping_by_a_ranks_own_gradients_is_refused(crew, strategy, in_closure):
    def train(comm):
        def assign():
            for parameter, gradient in zip(model.parameters(), own_gradients(model, batch), strict=True):
                parameter.grad = gradient * 0.5

        run, model, optimizer, batch, _ = begin(comm, strategy)
        with run, pytest.raises(sw.UsageError, match=r"autograd\.grad.*run\.backward"):
            optimizer.step(assign if in_closure else assign())

    crew.run(train)


@each_strategy
def test_own_gradients_may_be_averaged_or_only_looked_at(crew, strategy):
    def train(comm):
        run, model, optimizer, batch, plain = begin(comm, strategy)
        with run:
            for parameter, gradient in zip(model.parameters(), own_gradients(model, batch), strict=True):
                run.comm.all_reduce(gradient, "avg")
                parameter.grad = gradient
            assert_stepped_alike(run, optimizer, plain)
        run, model, optimizer, batch, plain = begin(comm, strategy)
        with run:
            run.backward(squared_error, batch)
            own_gradients(model, batch)
            for parameter in (*model.parameters(), *plain.parameters()):
                parameter.grad = parameter.grad - parameter.grad.mean()
            assert_stepped_alike(run, optimizer, plain)

    crew.run(train)


@each_strategy
def test_an_edit_of_deferred_gradients_is_right_or_names_the_remedy(crew, strategy):
    def train(comm):
        run, model, optimizer, batch, plain = begin(comm, strategy)
        with run:
            with run.no_sync():
                run.backward(squared_error, batch)
            weight = model.stem.weight
            for edit in (
                lambda: nn.utils.clip_grad_value_(model.parameters(), 0.01),
                lambda: weight.grad.add_(weight.data),
                lambda: weight.grad.fill_(1),
                lambda: weight.grad.data.clamp_(-0.01, 0.01),
            ):
                with pytest.raises(sw.UsageError, match=r"outside no_sync\(\)"):
                    edit()
            with pytest.raises(sw.UsageError, match="its own shape, type and device"):
                weight.grad.data = weight.grad.data.double()
            for each in (model, plain):
                each.stem.weight.grad.data.mul_(3)
                each.head.weight.grad.data = copy.deepcopy(each.head.weight.grad).data * 2
                nn.utils.clip_grad_norm_(each.parameters(), 0.05)
            assert_stepped_alike(run, optimizer, plain)

    crew.run(train)


class Functional(nn.Linear):
    def forward(self, x):
        return F.batch_norm(super().forward(x), torch.zeros(3), torch.ones(3), None, None, self.training)


class Standardised(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.batch_norm(self.weight[None], None, None, training=True)[0], self.bias)


class OneRow(nn.Linear):
    def forward(self, x):
        return F.batch_norm(super().forward(x).T[None], None, None, training=True)[0].T


def compiled_functional(*sizes):
    (layer := Functional(*sizes)).compile(fullgraph=True, backend="eager")
    return layer


@pytest.mark.parametrize(
    "layer",
    [Functional, lambda *sizes: Functional(*sizes).eval(), Standardised, OneRow, compiled_functional],
    ids=["training", "eval", "of weights", "of data in one row", "compiled"],
)
def test_a_functional_batch_norm_has_one_device_s_statistics(crew, layer):
    task = regression(lambda: nn.Sequential(nn.BatchNorm1d(5), layer(5, 3)), count=16)
    assert_parity(crew, Recipe(task, batch_size=8), "zero3")


def test_clipping_as_torch_spells_it_is_refused(crew):
    def train(comm):
        model = nn.Linear(5, 3)
        with sw.distribute(model) as run, pytest.raises(sw.UsageError, match="largest norm alone"):
            run.clip_grad_norm(model.parameters())

    crew.run(train)
