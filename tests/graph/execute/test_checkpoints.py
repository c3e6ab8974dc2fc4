"""Checkpoints pass between graph strategies and any other."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.graph.execute.plan_cache import CachedPlan
from tests import zoo
from tests.checkpoint.legs import Course, assert_same, joined, leg
from tests.checkpoint.test_export import command
from tests.checkpoint.test_resume import noisy, relay
from tests.crew import on
from tests.graph.execute import families
from tests.training.models import regression


@pytest.mark.full
def test_any_strategy_resumes_any_other(tmp_path):
    """`auto` plans again for each number of ranks."""
    legs = [
        (2, "zero3"),
        (2, "tp=2"),
        (2, "pp=2"),
        (3, "ddp"),
        (2, "auto"),
        (3, "auto"),
        (4, "fsdp=2,pp=2"),
        (1, "auto"),
    ]
    relay(Course(), legs, tmp_path / "ckpt")


@pytest.mark.full
def test_experts_and_split_sequences_resume_any_other(tmp_path):
    legs = [(2, "ep=2"), (3, "zero3"), (2, "cp=2"), (3, "ep=3"), (2, "tp=2")]
    task = families.task("mixtral", lambda: families.padded(12), num_hidden_layers=1)
    relay(Course(task), legs, tmp_path / "ckpt")


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["tp=2", "pp=2", "auto"])
def test_the_same_strategy_resumes_to_the_bit(crew, strategy, tmp_path):
    course = Course(regression(noisy, count=16), background=True)

    def compare(_):
        broken = joined([leg(course, strategy, tmp_path / "ckpt", until) for until in (0, 2, 5)])
        assert_same(broken, leg(course, strategy, None, 5))

    crew.run(compare)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:run.save came between")
def test_a_resumed_run_keeps_its_plan_unless_the_job_has_changed(tmp_path):
    """Solved for one row, a pipeline would have one micro-batch for good, and other dropout masks."""

    def leg(comm, counts, *, load=True, save=False, frozen=False, **options):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.3)) for _ in range(6)))
        model[0].requires_grad_(not frozen)
        with sw.distribute(model, strategy="pp=2", seed=1, **options) as run:
            if load:
                run.load(tmp_path)
            shares = (torch.ones(count, 256).tensor_split(2)[comm.rank] for count in counts)
            losses = [run.backward(lambda m, x: m(x).square().mean(), each).item() for each in shares]
            if save:
                run.save(tmp_path)
            return losses, run.plan

    def script(comm):
        losses, plan = leg(comm, [512, 1, 512], load=False)
        assert plan.micro_batches > 1
        leg(comm, [512], load=False, save=True)
        leg(comm, [], save=True)  # One that takes no step still hands the plan on.
        assert leg(comm, [1, 512]) == (losses[1:], plan)
        assert leg(comm, [1], frozen=True)[1].micro_batches == 1
        assert leg(comm, [1], memory="1GiB")[1].micro_batches == 1
        assert leg(comm, [1], precision="bf16")[1].micro_batches == 1
        assert leg(comm, [1024])[1].predicted != plan.predicted

    sw.spawn(script, 2, "threads", timeout=120)


def test_a_plan_is_kept_for_a_larger_batch_only_with_room_to_spare():
    plan = sw.Plan.load(Path(__file__).parents[2] / "plan" / "format-1.json")
    precedent, budget = CachedPlan.of(plan, "job", elements=100), plan.predicted.peak_bytes
    assert precedent.holds("job", 100, budget)
    assert not precedent.holds("job", 140, budget)
    assert precedent.holds("job", 140, 2 * budget)


@on(["gloo"], [2])
@pytest.mark.filterwarnings("ignore:run.save came between")
def test_fused_heads_are_exported_and_loaded_in_their_own_order(crew, tmp_path):
    def script(comm):
        model = zoo.gpt2().model
        with sw.distribute(model, strategy="tp=2") as run:
            run.save(tmp_path / "ckpt")
            loss = run.backward(zoo.own_loss, zoo.text(size=2))
            run.export(tmp_path / "model")
            run.save(tmp_path / "planned")
            with torch.no_grad():
                model.transformer.h[0].attn.c_attn.weight.zero_()
            run.load(tmp_path / "ckpt")
            assert run.backward(zoo.own_loss, zoo.text(size=2)) == loss

    crew.run(script)
    exported, expected = load_file(tmp_path / "model" / "model.safetensors"), zoo.gpt2().model.state_dict()
    assert "transformer.h.0.attn.c_attn.weight" in exported
    assert all(torch.equal(tensor, expected[name]) for name, tensor in exported.items())
    assert command(tmp_path / "planned", tmp_path / "offline").exit_code == 0
    assert_same(load_file(tmp_path / "offline" / "model.safetensors"), exported)
