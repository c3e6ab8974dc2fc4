"""Ranks that drift apart are named within a few steps, and at every save."""

import os

import numpy as np
import pytest
import torch
from torch import nn

import shardwise as sw
from tests.crew import on
from tests.training.models import Net, rows, squared_error
from tests.training.parity import adamw


def steps_until(message, comm, strategy, disturb, *, plain_loop=False, build=Net, **options):
    """Disturbs the ranks after their third step. Returns how many more they took."""
    model, taken = build(), []
    optimizer = adamw(model.parameters())
    with sw.distribute(model, optimizer, strategy, **options) as run:

        def train():
            for step, batch in enumerate(run.batches(rows(480), 12)):
                squared_error(model, batch).backward() if plain_loop else run.backward(squared_error, batch)
                optimizer.step()
                optimizer.zero_grad()
                taken.append(step)
                if step == 2:
                    disturb(comm.rank, model, optimizer)

        with pytest.raises(sw.UsageError, match=message):
            train()
    return len(taken) - 3


def lower_the_rate(rank, model, optimizer):
    optimizer.param_groups[0]["lr"] = np.float64(0.000625) if rank == 1 else 0.0025


def write_on(writer, name="head.bias", factor=1.01):
    def write(rank, model, optimizer):
        parameter = model.get_parameter(name)
        if rank == writer:
            (parameter.to_local() if hasattr(parameter, "to_local") else parameter).data.mul_(factor)

    return write


RATES = "differ in lr of AdamW's group 0: rank 0 with 0.0025, but rank 1 with 0.000625"


@on(["shm"], [2])
@pytest.mark.parametrize(
    ("strategy", "plain_loop"), [("ddp", False), ("ddp", True), ("zero3", True), ("tp=2", False)]
)
def test_learning_rates(crew, strategy, plain_loop):
    steps = crew.run(lambda comm: steps_until(RATES, comm, strategy, lower_the_rate, plain_loop=plain_loop))

    assert max(steps) <= 4


@on(["gloo"], [3])
def test_a_setting_that_differs_for_one_step(crew):
    def disturb(rank, model, optimizer):
        optimizer.param_groups[0]["betas"] = [0.9, np.float32(0.5) if rank == 2 else 0.999]
        optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0].update(betas=(0.9, 0.999)))

    message = r"betas\[1\] of AdamW's group 0: rank 2 with 0.5, but ranks 0 and 1 with 0.999"
    assert max(crew.run(lambda comm: steps_until(message, comm, "zero3", disturb))) <= 4


@on(["gloo"], [3])
def test_a_step_that_one_rank_takes_alone(crew):
    def disturb(rank, model, optimizer):
        rank or optimizer.step()

    message = "number of recent optimizer steps: rank 0 with 5, but ranks 1 and 2 with 4"
    assert max(crew.run(lambda comm: steps_until(message, comm, "zero3", disturb))) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crew", "strategy", "name", "writer"),
    [
        (("gloo", 3), "ddp", "head.bias", 2),
        (("gloo", 3), "zero3", "temperature", 1),
        (("threads", 4), "dp=2,fsdp=2", "stem.weight", 3),
        (("shm", 2), "tp=2", "temperature", 1),
    ],
    indirect=["crew"],
)
def test_replicas(crew, strategy, name, writer):
    message = f"replicas of {name} have drifted apart: on rank {writer} it differs"

    assert max(crew.run(lambda comm: steps_until(message, comm, strategy, write_on(writer, name)))) <= 4


@on(["shm"], [2])
def test_one_element_of_a_large_tensor(crew):
    def disturb(rank, model, optimizer):
        model[1].weight.data[-1, -1] += rank

    def build():
        return nn.Sequential(nn.Linear(5, 300), nn.Linear(300, 300), nn.Linear(300, 3))

    assert max(crew.run(lambda comm: steps_until("1.weight", comm, "ddp", disturb, build=build))) <= 32


@on(["shm"], [2])
def test_replicas_that_differ_by_rounding_are_made_equal(crew):
    def script(comm):
        model = Net()
        with sw.distribute(model, strategy="ddp") as run:
            write_on(1, factor=1 + 2**-22)(comm.rank, model, None)
            before = model.head.bias.tolist()
            for batch in run.batches(rows(12), 4):  # The third pass compares what the second has summed.
                run.backward(squared_error, batch)
            return before, model.head.bias.tolist()

    (first, after_first), (second, after_second) = crew.run(script)

    assert first != second
    assert after_first == after_second == first


@on(["shm"], [2])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("disturb", "message"), [(lower_the_rate, RATES), (write_on(1), "head.bias")], ids=["rates", "replicas"]
)
def test_a_save_keeps_the_work_and_the_older_checkpoints_and_then_raises(
    crew, tmp_path, disturb, message, background
):
    def script(comm):
        model = Net()
        optimizer = adamw(model.parameters())
        with sw.distribute(model, optimizer, "ddp") as run:
            run.save(tmp_path, keep=1)
            disturb(comm.rank, model, optimizer)
            state = run.full_state_dict()
            with pytest.raises(sw.UsageError, match=f"{message}.*is saved in"):
                run.save(tmp_path, {"late": True}, keep=1, background=background)
            assert run.load(tmp_path) == {"late": True}
            return state, run.full_state_dict()

    (first, _), (_, loaded) = crew.run(script)

    torch.testing.assert_close(loaded, first, rtol=0, atol=0)
    assert sorted(os.listdir(tmp_path)) == ["save-000001", "save-000002"]
