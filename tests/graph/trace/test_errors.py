"""What cannot be traced is refused, with the user's line and a way out."""

import inspect

import pytest
import torch
from torch import nn

from shardwise.errors import CaptureError, UsageError
from shardwise.graph import capture
from tests.graph.trace.parity import mlp, rows, square
from tests.zoo import ZOO

OUTSIDE = torch.ones(2)


def assign_data(y):
    y.data = y.data.sign()


def branch(y):
    return y if y.sum() > 0 else -y


@torch.library.custom_op("shardwise_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


FAULTS = [
    (branch, "reads a tensor's value"),
    (lambda y: y.max().item(), "reads a tensor's value"),
    (lambda y: y.tolist(), "reads a tensor's value"),
    (lambda y: OUTSIDE.sum().item(), "reads a tensor's value"),
    (lambda y: y[y > 0], "shape depends on the data"),
    (lambda y: y.nonzero(), "shape depends on the data"),
    (lambda y: y.detach().numpy(), "NumPy"),
    (lambda y: OUTSIDE.tolist(), "leave torch"),
    (lambda y: torch.tensor([OUTSIDE[0], OUTSIDE[1]]), "torch.stack"),
    (assign_data, r"assigns to a tensor's `\.data`"),
    (lambda y: y.sum().backward(), "calls `backward` itself"),
    (lambda y: torch.multinomial(y.exp(), 1), "multinomial.* is random"),
    (lambda y: torch.rand(3, generator=torch.Generator()), "generator of its own"),
    (lambda y: (torch.manual_seed(1), torch.rand(3)), "seeds the random generator"),
    (lambda y: opaque(y.detach()), "fake"),
    (lambda y: y @ y, "raised RuntimeError"),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_the_error_names_the_line(fault, cause, symbolic):
    def loss_fn(model, x):
        fault(model(x))
        return square(model, x)

    model, batch = mlp(), rows()
    weight, generator = model[0].weight, torch.get_rng_state()
    with pytest.raises(CaptureError, match=cause) as caught:
        capture(loss_fn, model, batch, symbolic=symbolic)
    lines, first = inspect.getsourcelines(fault)
    assert f'File "{__file__}", line {first + len(lines) - 1}' in str(caught.value)
    assert lines[-1].strip() in str(caught.value)
    assert 'strategy="zero3"' in str(caught.value)
    assert model[0].weight is weight
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("fault", "cause"), FAULTS[:-1])  # the last fails in eager code too
def test_a_step_that_catches_the_refusal_is_still_refused(fault, cause, symbolic):
    def loss_fn(model, x):
        try:
            fault(model(x))
        except Exception:
            return 2 * square(model, x)
        return square(model, x)

    with pytest.raises(CaptureError, match=cause) as caught:
        capture(loss_fn, mlp(), rows(), symbolic=symbolic)
    assert inspect.getsourcelines(fault)[0][-1].strip() in str(caught.value)


def test_a_fault_in_a_library_names_its_line_and_the_users():
    case = ZOO["mixtral"]()
    case.model.set_experts_implementation("eager")
    experts = case.model.model.layers[0].mlp.experts
    experts.forward = experts.forward  # One that the script has replaced is traced.
    with pytest.raises(CaptureError, match=r"(?s)zoo\.py.*model\(\*\*batch\).*modeling_mixtral\.py"):
        capture(case.loss_fn, case.model, case.batch())


def test_a_fault_in_backward_names_its_line():
    def loss_fn(model, x):
        y = model(x)
        y.register_hook(assign_data)
        return y.sum()

    with pytest.raises(CaptureError, match=r"y\.data = y\.data\.sign"):
        capture(loss_fn, mlp(), rows())


STALE = torch.ones(2, requires_grad=True) * 2


def grow(model, x):
    model[1].running_mean = torch.cat([model[1].running_mean] * 2)
    return model[0](x).sum()


@pytest.mark.parametrize(
    ("loss_fn", "cause"),
    [
        (lambda model, x: None, "returned NoneType"),
        (lambda model, x: model(x), r"shape \[5, 2\], not one real number"),
        (lambda model, x: square(model, x).detach(), "no trainable parameter"),
        (lambda model, x: (model(x) * STALE).sum(), "computed before the step"),
        (grow, "changes the shape, type or ties of 1.running_mean"),
    ],
)
def test_a_step_that_makes_no_graph(loss_fn, cause):
    with pytest.raises(CaptureError, match=cause):
        capture(loss_fn, mlp(nn.BatchNorm1d(6)), rows())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_unharmed():
    model = mlp(torch.jit.script(nn.Linear(6, 6)))
    with pytest.raises(CaptureError, match="1 is TorchScript"):
        capture(square, model, rows())
    assert square(model, rows()).item() > 0


def test_sparse_gradients_are_refused():
    with pytest.raises(CaptureError, match="sparse"):
        capture(square, nn.Embedding(5, 3, sparse=True), torch.arange(4))


def test_a_fake_tensor_left_in_a_cache_is_refused():
    cache = {}

    def loss_fn(model, x):
        return square(model, x + cache.setdefault("table", torch.arange(4)))

    capture(loss_fn, mlp(), rows())
    with pytest.raises(CaptureError, match="cached during an earlier capture"):
        capture(loss_fn, mlp(), rows())


@pytest.mark.parametrize("device", ["meta", "gpu", "cuda:x"])
def test_an_unknown_target_is_refused(device):
    with pytest.raises(UsageError, match='"cpu" or "cuda"'):
        capture(square, mlp(), rows(), device=device)
