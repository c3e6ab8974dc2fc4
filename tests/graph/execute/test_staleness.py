"""What makes a step be captured again, and what does not."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from tests.training.models import Net, squared_error

FACTOR = 1.0


def on_two_ranks(script):
    return sw.spawn(script, 2, "threads", timeout=60)


def start(comm, build=Net, strategy="tp=2", **options):
    """A run, and a plain copy of its model."""
    model = build()
    run = sw.distribute(model, strategy=strategy, **options)
    plain = build()
    plain.load_state_dict(run.full_state_dict())
    return run, model, plain


def rows(count=4):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(count)).split([5, 3], 1)


def share(comm, batch):
    return tuple(each.tensor_split(2)[comm.rank] for each in batch)


@pytest.mark.sampled(1)
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["tp=2", "pp=2"])
def test_fifty_lengths_take_three_captures_and_one_plan(strategy):
    def script(comm):
        def build():
            return nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 11))

        def loss_fn(model, batch):
            captures.append(None)
            return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

        def pad(samples):
            pad = functools.partial(nn.utils.rnn.pad_sequence, samples, batch_first=True)
            return pad(), pad(padding_value=-100)

        captures, (run, model, plain), plans = [], start(comm, build, strategy), set()
        samples = [
            torch.arange(2 + step if row == step % 4 else 2) % 11 for step in range(50) for row in range(4)
        ]
        for step, batch in enumerate(run.batches(samples, 4, collate_fn=pad)):
            ids, labels = pad(samples[4 * step : 4 * step + 4])
            expected = F.cross_entropy(plain(ids).flatten(0, 1), labels.flatten())
            torch.testing.assert_close(run.backward(loss_fn, batch), expected.detach())
            expected.backward()
            plans.add((id(run.plan), model[1].weight.to_local().data_ptr()))
        torch.testing.assert_close(model[1].weight.grad.full_tensor(), plain[1].weight.grad)
        return len(captures), len(plans)

    for captures, plans in on_two_ranks(script):
        assert captures <= 3
        assert plans == 1


class Scaled(Net):
    def __init__(self):
        super().__init__(depth=1)
        self.gain = 1.0

    def forward(self, x):
        return super().forward(x) * self.gain * (2 if self.training else 3)


@pytest.mark.slow
def test_nothing_that_was_frozen_goes_stale():
    def script(comm):
        run, model, plain = start(comm, Scaled)
        settings, table, factor, captures = (
            types.SimpleNamespace(weight=1.0, step=0),
            {"weight": 1.0},
            1.0,
            [],
        )
        outside = torch.tensor(1.0)

        def step(mode=0):
            def loss_fn(model, batch):
                captures.append(None)
                return (
                    squared_error(model, batch["rows"]) * factor * settings.weight * table["weight"] * outside
                    + batch["mode"]
                )

            before = len(captures)
            loss = run.backward(loss_fn, {"rows": share(comm, rows()), "mode": mode})
            count = len(captures) - before
            torch.testing.assert_close(loss, loss_fn(plain, {"rows": rows(), "mode": mode}).detach())
            del captures[before + count :]
            return count

        assert step() == 1
        plan = run.plan
        settings.step += 1  # which the function does not read
        outside.mul_(2)
        assert step() == 0
        outside = torch.tensor(5.0)
        assert step() == 0
        factor = 2.0
        assert step() == 1
        settings.weight = 3.0
        assert step() == 1
        table["weight"] = 0.5
        assert step() == 1
        assert step(mode=1) == 1
        model.gain = plain.gain = 4.0
        assert step() == 1
        model.eval(), plain.eval()
        assert step() == 1
        model.train(), plain.train()
        assert step() == 0
        assert run.plan is plan

    on_two_ranks(script)


@pytest.mark.parametrize("before", [{"is_ready": False}, {"is_ready": None}, {}], ids=str)
def test_a_flag_that_the_step_sets_is_warned_of(before):
    def script(comm):
        def loss_fn(model, batch):
            teacher.eval()
            factor, state.is_ready = 1 if getattr(state, "is_ready", False) else 2, True
            return squared_error(model, batch) * factor

        state, teacher = types.SimpleNamespace(**before), nn.Dropout()
        start(comm)[0].backward(loss_fn, share(comm, rows()))

    with pytest.warns(sw.ShardwiseWarning, match="sets the flag") as caught:
        on_two_ranks(script)
    assert all("state.is_ready" in str(each.message) for each in caught if "flag" in str(each.message))


def test_a_global_is_watched():
    def script(comm):
        run, _, plain = start(comm)
        names = {"squared_error": squared_error, "FACTOR": 1.0}
        loss_fn = types.FunctionType((lambda m, b: squared_error(m, b) * FACTOR).__code__, names)
        for names["FACTOR"] in (1.0, 3.0):
            torch.testing.assert_close(
                run.backward(loss_fn, share(comm, rows())), loss_fn(plain, rows()).detach()
            )

    on_two_ranks(script)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["tp=2", "pp=2"])
@pytest.mark.parametrize("teaching", [None, "ddp", "zero3"])
def test_outside_tensors_are_inputs_and_get_their_gradients(strategy, teaching):
    def script(comm):
        run, _, plain = start(comm, strategy=strategy)
        teacher = copy.deepcopy(plain).requires_grad_(False)
        teacher.shift += 1
        plain_teacher = copy.deepcopy(teacher)
        if teaching:
            sw.distribute(teacher, strategy=teaching)

        def loss_fn(model, batch, teacher, scale):
            return F.mse_loss(model(batch[0]) * scale, teacher(batch[0]))

        scales, inputs = (
            [torch.tensor(0.5, requires_grad=True) for _ in range(2)],
            rows()[0].clone().requires_grad_(),
        )
        own = inputs.detach().tensor_split(2)[comm.rank].requires_grad_()
        run.backward(functools.partial(loss_fn, teacher=teacher, scale=scales[0]), (own,))
        loss_fn(plain, (inputs,), plain_teacher, scales[1]).backward()
        torch.testing.assert_close(scales[0].grad, scales[1].grad)
        torch.testing.assert_close(run.gather(own.grad), inputs.grad)

    on_two_ranks(script)


def test_a_write_that_torch_does_not_see_cannot_part_the_ranks():
    def script(comm):
        run, _, _ = start(comm)
        noise, batch = torch.zeros(()), share(comm, rows())

        def loss_fn(model, batch):
            return squared_error(model, batch) + noise

        run.backward(loss_fn, batch)
        noise.data.fill_(comm.rank)
        with pytest.raises(sw.UsageError, match="differ in noise"):
            run.backward(loss_fn, batch)

    on_two_ranks(script)


def test_what_differs_between_ranks_is_refused():
    def script(comm):
        run, _, _ = start(comm)
        noise, batch = torch.tensor(float(comm.rank)), share(comm, rows())
        with pytest.raises(sw.UsageError, match=r"differ in noise.*Put what differs into the batch"):
            run.backward(lambda model, batch: squared_error(model, batch) + noise, batch)
        with pytest.raises(sw.UsageError, match="differ in the step's graph"):
            run.backward(lambda model, batch: squared_error(model, batch) * (comm.rank + 2), batch)
        with pytest.raises(sw.UsageError, match=r"joined at batch\[1\].*Pad all ranks' rows"):
            run.backward(squared_error, (batch[0], batch[1][:, comm.rank :]))

    on_two_ranks(script)


def test_endless_capturing_is_named():
    def script(comm):
        run, _, _ = start(comm, lambda: nn.Linear(5, 3))
        for rate in range(10):
            run.backward(
                lambda model, batch, rate=rate: squared_error(model, batch) * rate, share(comm, rows())
            )

    with pytest.warns(sw.ShardwiseWarning, match="captured anew 10 times in a row"):
        on_two_ranks(script)


READERS = {
    "no reader": (lambda names: 1.0, 1),
    "its length and types": (lambda names: len(names) * isinstance(names[0], str), 1),
    "a comparison": (lambda names: 1 + names.count("1 0"), None),
    "native code": (lambda names: 1 + "".join(names).count("1"), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_a_list_of_names_takes_new_captures_only_if_they_are_read(name):
    def script(comm):
        (read, expected), captures = READERS[name], []
        run, _, plain = start(comm, lambda: nn.Linear(5, 3))

        def loss_fn(model, batch):
            captures.append(None)
            return squared_error(model, batch) * read(batch[2])

        for step in range(3):
            names = [f"{step} {row}" for row in range(4)]
            loss = run.backward(loss_fn, (*share(comm, rows()), names[2 * comm.rank :][:2]))
            torch.testing.assert_close(loss, squared_error(plain, rows()).detach() * read(names))
        assert expected in (None, len(captures))

    on_two_ranks(script)
