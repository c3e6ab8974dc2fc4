"""Under a graph strategy, tensors move when the plan is made, and a rank may hold nothing of one."""

import copy

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.checkpoint.load import open_newest
from shardwise.layout import Mesh, Replicate
from shardwise.plan import ParamLayout
from shardwise.state.sharded_tensor import ShardedTensor
from shardwise.state.sharding import Sharding
from tests.checkpoint.legs import Course, assert_same, on_threads, trained, whole
from tests.checkpoint.test_resume import relay
from tests.training.models import regression


def small():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.mark.slow
def test_factored_state_and_freezing_pass_between_strategies(tmp_path):
    def freeze(model, optimizer, step):
        if step in (2, 7):  # Frozen across two checkpoints, its state must wait for it.
            model[4].requires_grad_(step == 7)

    course = Course(regression(small, count=16), lambda m: torch.optim.Adafactor(m.parameters()), freeze)
    relay(course, [(2, "pp=2"), (2, "tp=2"), (2, "pp=2"), (1, "ddp")], tmp_path / "ckpt")


@pytest.mark.filterwarnings("ignore:The rows of a batch may interact")
def test_the_buffers_of_a_later_stage_are_saved(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3, bias=False), nn.BatchNorm1d(3))

    relay(Course(regression(build, count=16)), [(2, "pp=2"), (1, "ddp")], tmp_path / "ckpt")


def test_an_average_copied_before_the_plan_stays_sharded(tmp_path):
    course = Course(regression(small))

    def script(strategy, seed):
        model, optimizer, _ = course.build(seed)
        with sw.distribute(model, optimizer, strategy, timeout=60) as run:
            state = {"ema": copy.deepcopy(model)}
            run.backward(course.loss, next(iter(run.batches(course.samples(), 4))))
            optimizer.step()
            run.load(tmp_path, state, missing_ok=True)
            run.save(tmp_path, state)
            return [whole(parameter) for parameter in state["ema"].parameters()]

    expected = on_threads(2, lambda _: script("pp=2", 0))[0]

    stored = open_newest(tmp_path).read_metadata().state_dict_metadata
    assert len(stored["state/ema/'0.weight'"].chunks) == 2
    for seed, strategy in enumerate(["tp=2", "zero3"], 1):
        assert_same(on_threads(2, lambda _, s=strategy, n=seed: script(s, n))[-1], expected)


def test_parts_of_the_same_size_as_a_parameters_need_not_be_the_same_parts(tmp_path):
    """As when a fused Q, K and V goes from rows to heads, and a copy of it stays behind."""
    values = torch.arange(64.0).view(8, 8)

    def script(_):
        with trained("tp=2", steps=0, course=Course(regression(small))) as (run, model, _):
            rest = ParamLayout((8, 8), (Replicate(),), (0,), (0,), 3)
            reversed_ranks = run.comm.split(0, -run.rank)
            sharding = Sharding(rest, Mesh.of(fsdp=2), reversed_ranks)
            copied = {"2.weight": ShardedTensor.of(sharding.shard_of(values).clone(), sharding)}
            assert copied["2.weight"].to_local().shape == model[2].weight.to_local().shape

            run.save(tmp_path, {"copy": copied})

            assert_same(run.load(tmp_path)["copy"]["2.weight"], values)
            assert_same(whole(run.load(tmp_path, {"copy": copied})["copy"]["2.weight"]), values)

    on_threads(2, script)


def test_a_plan_is_stored_with_the_digest_of_format_1(tmp_path):
    """With another digest, a run would not take up the plan in an earlier version's checkpoint."""

    def script(_):
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
        with sw.distribute(model, strategy="tp=2") as run:
            run.backward(lambda model, x: model(x).square().mean(), torch.ones(2, 4))
            model.zero_grad()
            run.save(tmp_path)

    sw.spawn(script, 2, "threads", timeout=60)

    assert open_newest(tmp_path).values["plan"]["problem"] == "afcaa7886176a15e15020f09f735f3ce"
