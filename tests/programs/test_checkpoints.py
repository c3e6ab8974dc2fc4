"""Checkpoints pass between graph strategies and any other."""

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from tests import zoo
from tests.checkpoint.legs import Course, assert_same, joined, leg
from tests.checkpoint.test_resume import noisy, relay
from tests.crew import on
from tests.training.models import regression


@pytest.mark.slow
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


@pytest.mark.slow
@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["tp=2", "pp=2"])
def test_the_same_strategy_resumes_to_the_bit(crew, strategy, tmp_path):
    course = Course(regression(noisy, count=16), background=True)

    def compare(_):
        broken = joined([leg(course, strategy, tmp_path / "ckpt", until) for until in (0, 2, 5)])
        assert_same(broken, leg(course, strategy, None, 5))

    crew.run(compare)


@on(["gloo"], [2])
def test_fused_heads_are_exported_and_loaded_in_their_own_order(crew, tmp_path):
    def script(comm):
        model = zoo.gpt2().model
        with sw.distribute(model, strategy="tp=2") as run:
            run.save(tmp_path / "ckpt")
            loss = run.backward(zoo.own_loss, zoo.text(size=2))
            run.export(tmp_path / "model")
            with torch.no_grad():
                model.transformer.h[0].attn.c_attn.weight.zero_()
            run.load(tmp_path / "ckpt")
            assert run.backward(zoo.own_loss, zoo.text(size=2)) == loss

    crew.run(script)
    exported, expected = load_file(tmp_path / "model" / "model.safetensors"), zoo.gpt2().model.state_dict()
    assert "transformer.h.0.attn.c_attn.weight" in exported
    assert all(torch.equal(tensor, expected[name]) for name, tensor in exported.items())
