"""Steps that would go wrong in silence, or be refused though they are fine."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from tests.graph.execute.test_sharded_tensor import small
from tests.graph.execute.test_staleness import on_two_ranks, rows, share, start
from tests.training.models import squared_error
from tests.training.parity import value_of


def assert_exact(run, model, plain, loss_fn, own, whole):
    model.zero_grad(), plain.zero_grad()
    (expected := value_of(loss_fn(plain, whole))).backward()
    torch.testing.assert_close(run.backward(loss_fn, own), expected.detach())
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), plain[0].weight.grad)


NO_MEANS = {
    "a root": lambda model, batch: squared_error(model, batch).sqrt().mean(),
    "a sum of rows": lambda model, batch: model(batch[0]).square().sum(0).mean(),
    "a mean times the rows": lambda model, batch: squared_error(model, batch) * len(batch[0]),
}


@pytest.mark.filterwarnings("ignore:.*is not split into micro-batches")
@pytest.mark.parametrize("name", NO_MEANS)
def test_a_loss_that_only_looks_like_a_mean_is_exact(name):
    def script(comm):
        assert_exact(*start(comm, small, "pp=2"), NO_MEANS[name], share(comm, rows(256)), rows(256))

    on_two_ranks(script)


@pytest.mark.filterwarnings("ignore:.*is not split into micro-batches")
def test_each_form_of_batch_is_judged_for_micro_batches():
    def loss_fn(model, batch):
        out = model(batch[0])
        return F.mse_loss(out - out.mean(0) if batch[2] else out, batch[1])

    def script(comm):
        run, model, plain = start(comm, small, "pp=2")
        for centre in (False, True):
            assert_exact(run, model, plain, loss_fn, (*share(comm, rows(256)), centre), (*rows(256), centre))
        assert run.plan.micro_batches > 1

    on_two_ranks(script)


@pytest.mark.filterwarnings("ignore:.*is not split into micro-batches")
def test_a_gradient_hook_counts_from_when_it_is_added_and_sees_the_whole_batch():
    def script(comm):
        run, model, plain = start(comm, small, "pp=2")
        run.backward(squared_error, share(comm, rows(256)))
        for each in (model, plain):
            each[0].weight.register_hook(torch.sign)
        assert_exact(run, model, plain, squared_error, share(comm, rows(256)), rows(256))

    on_two_ranks(script)


@pytest.mark.slow
def test_rows_that_are_taken_by_position_give_every_rank_the_same_loss():
    def by_position(model, batch):
        return F.mse_loss(model(batch[0][torch.arange(len(batch[0]))]), batch[1])

    def script(comm):
        run, _, _ = start(comm, small, "pp=2", micro_batches=4)
        return run.backward(by_position, share(comm, rows(6)))

    torch.testing.assert_close(*on_two_ranks(script))


def test_training_may_follow_an_evaluation_in_inference_mode():
    def script(comm):
        run, model, plain = start(comm, small)
        with torch.inference_mode():
            run.evaluate(squared_error, [share(comm, rows())])
        for _ in range(2):
            assert_exact(run, model, plain, squared_error, share(comm, rows()), rows())
            for each in (model, plain):
                torch.optim.SGD(each.parameters(), lr=0.1).step()
                with run.gathered():
                    each[0].bias.data.add_(1)

    on_two_ranks(script)


class Delayed(nn.Sequential):
    def __init__(self):
        super().__init__(*small())
        self.register_buffer("last", torch.zeros(3))
        self.register_buffer("before", torch.zeros(3))

    def forward(self, x):
        out = super().forward(x) + self.before
        self.last, self.before = out.detach().mean(0), self.last
        return out


def test_a_buffer_may_take_anothers_old_value():
    def script(comm):
        run, model, plain = start(comm, Delayed)
        for _ in range(2):
            assert_exact(run, model, plain, squared_error, share(comm, rows()), rows())

    on_two_ranks(script)


def test_a_store_of_features_is_filled_at_each_step():
    def script(comm):
        run, model, plain = start(comm, small)
        features = []
        model[0].register_forward_hook(lambda module, inputs, output: features.append(output))
        for _ in range(3):
            run.backward(lambda m, b: squared_error(m, b) + features[0].mean(), share(comm, rows()))
            torch.testing.assert_close(features, [plain[0](rows()[0])])
            features.clear()

    on_two_ranks(script)


def test_fields_of_a_batch_may_come_from_one_computation():
    def script(comm):
        run, _, plain = start(comm, small)
        whole = torch.cat(rows(), 1).requires_grad_()
        own = whole.detach().tensor_split(2)[comm.rank].requires_grad_()
        run.backward(squared_error, own.tanh().split([5, 3], 1))
        squared_error(plain, whole.tanh().split([5, 3], 1)).backward()
        torch.testing.assert_close(run.gather(own.grad), whole.grad)

    on_two_ranks(script)


def test_what_would_not_train_as_on_one_device_is_refused():
    def script(comm):
        run, model, _ = start(comm, small)
        inputs, targets = share(comm, rows())
        with pytest.raises(sw.UsageError, match=r"batch\[0\] was computed from parameters"):
            run.backward(squared_error, (nn.Linear(5, 5)(inputs), targets))
        model[0].bias.register_post_accumulate_grad_hook(lambda parameter: None)
        with pytest.raises(sw.UsageError, match=r"0\.bias has a post-accumulate"):
            run.backward(squared_error, (inputs, targets))

    on_two_ranks(script)


def test_a_function_that_leaves_a_stage_out_is_told_the_remedy():
    def script(comm):
        run, _, _ = start(comm, small, "pp=2", micro_batches=1)
        run.backward(squared_error, share(comm, rows()))
        with pytest.raises(sw.PlanError, match=r"run\.gathered"):
            run.predict(lambda model, batch: model[0](batch[0]), share(comm, rows()))

    on_two_ranks(script)
