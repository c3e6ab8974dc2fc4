"""Stock torch code on parameters that lie as a plan says."""

import pytest
import torch
from torch import nn

from tests.crew import on
from tests.graph.execute.test_staleness import on_two_ranks, rows, share, start
from tests.training.models import squared_error


def small():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def swap_in_an_average(model, backward):
    for parameter in model.parameters():
        backup, parameter.data = parameter.data, parameter.data / 2
        parameter.data = backup + parameter.data


def rebind_an_alias(model, backward):
    alias = model[0].weight.detach()
    alias.data = torch.ones(7, 5)
    model[0].weight.data.add_(alias)


def convert_to_what_it_is(model, backward):
    state = model.state_dict()
    model.to("cpu").float()
    state["0.bias"].add_(1)


def write_to_a_contiguous_copy(model, backward):
    model[0].weight.data.T.contiguous().zero_()


def write_to_a_reshaped_copy(model, backward):
    model[0].weight.data.T.reshape(-1).zero_()
    model[2].weight.data.reshape(-1)[::2].zero_()


def compare(model, backward):
    weight = model[2].weight.data
    other = weight.clone()
    assert torch.equal(weight, other)
    other[0, 0] += 1
    assert not torch.equal(weight, other)


def initialise(model, backward):
    nn.init.eye_(model[0].weight)
    nn.init.constant_(model[2].bias, 0.5)
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach() * 0.9, model.parameters())


def lbfgs(model, backward):
    def closure():
        model.zero_grad(set_to_none=False)
        return backward()

    torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2).step(closure)


def muon(model, backward):
    optimizer = torch.optim.Muon([model[0].weight, model[2].weight], lr=1e-5)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()


CHANGES = [
    swap_in_an_average,
    rebind_an_alias,
    convert_to_what_it_is,
    write_to_a_contiguous_copy,
    write_to_a_reshaped_copy,
    compare,
    initialise,
    lbfgs,
    muon,
]


@pytest.mark.parametrize("strategy", ["tp=2", "pp=2"])
@pytest.mark.parametrize("change", CHANGES)
def test_stock_code_gives_the_plain_result(strategy, change):
    def script(comm):
        run, model, plain = start(comm, small, strategy, micro_batches=1)

        def sharded_backward():
            return run.backward(squared_error, share(comm, rows()))

        def plain_backward():
            (loss := squared_error(plain, rows())).backward()
            return loss.detach()

        for each, backward in ((model, sharded_backward), (plain, plain_backward)):
            backward()
            change(each, backward)
        torch.testing.assert_close(run.full_state_dict(), plain.state_dict())
        torch.testing.assert_close(sharded_backward(), plain_backward())

    on_two_ranks(script)


@on(["shm"], [2])
def test_random_operators_agree_though_the_ranks_generators_differ(crew):
    def script(comm):
        run, model, _ = start(comm, small)
        with run:
            torch.manual_seed(comm.rank)
            nn.init.normal_(model[0].weight)
            return model[0].weight.full_tensor(), torch.randn_like(model[0].weight)

    torch.testing.assert_close(*crew.run(script))
