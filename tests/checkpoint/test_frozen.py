"""A checkpoint that leaves out frozen parameters resumes as any other, and only onto the same ones."""

from pathlib import Path

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.checkpoint import frozen
from shardwise.checkpoint.load import open_newest
from shardwise.checkpoint.tensors import LocalShards
from shardwise.layout import Box
from tests.checkpoint.legs import assert_same, on_threads
from tests.checkpoint.test_export import command

FORMAT_3 = Path(__file__).with_name("format-3")
"""Written once, by `resumed` on two ranks under zero3."""
ROWS = torch.arange(24.0).view(6, 4) / 16


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head, self.average = nn.Linear(4, 5), nn.Linear(5, 2), nn.Linear(5, 2)
        self.scale = nn.Parameter(torch.ones(()))
        for number, parameter in enumerate(self.parameters()):
            parameter.data = (torch.arange(parameter.numel()).view(parameter.shape) + number + 1) / 64
        self.requires_grad_(False).head.requires_grad_(True)

    def forward(self, x):
        hidden = self.base(x) * self.scale
        return (self.head(hidden) - self.average(hidden)).square().mean()


def step(model, optimizer, backward):
    backward()
    optimizer.step()
    optimizer.zero_grad()
    model.average.weight.data.lerp_(model.head.weight.data, 0.5)


def build():
    model = Tuned()
    return model, torch.optim.SGD(model.head.parameters(), lr=0.5, momentum=0.5)


def resumed(strategy, source=None, target=None):
    """One step, after a load from `source` and before a save to `target`."""
    model, optimizer = build()
    with sw.distribute(model, optimizer, strategy) as run:
        if source:
            run.load(source)
        step(model, optimizer, lambda: run.backward(lambda model, x: model(x), run.split(ROWS)))
        if target:
            run.save(target, frozen=False, background=strategy == "ddp")
        return run.full_state_dict()


def after(steps):
    model, optimizer = build()
    for _ in range(steps):
        step(model, optimizer, lambda: model(ROWS).backward())
    return model.state_dict()


def stored(folder):
    return {name.removeprefix("model/") for name in open_newest(folder).metas if name.startswith("model/")}


@pytest.mark.parametrize(
    ("first", "second"),
    [("ddp", "zero3"), ("zero1", "ddp"), pytest.param("tp=2", "zero2", marks=pytest.mark.slow)],
)
def test_only_what_has_changed_is_saved_and_other_ranks_resume(first, second, tmp_path):
    on_threads(2, lambda _: resumed(first, None, tmp_path))
    weights = on_threads(3, lambda _: resumed(second, tmp_path, tmp_path))

    assert stored(tmp_path) == {"head.weight", "head.bias", "average.weight"}
    torch.testing.assert_close(weights, [after(2)] * 3)


def test_a_checkpoint_of_format_3_loads():
    torch.testing.assert_close(resumed("ddp", FORMAT_3), after(2))


def test_what_a_load_brought_or_the_script_thawed_is_saved(tmp_path):
    other = Tuned()
    other.base.bias.data += 1
    with sw.distribute(other) as run:
        run.save(tmp_path / "other")

    with sw.distribute(model := Tuned()) as run:
        run.load(tmp_path / "other")
        model.scale.requires_grad_(True)
        model.head.requires_grad_(False)
        run.save(tmp_path / "ckpt", frozen=False)

    assert stored(tmp_path / "ckpt") == {"head.weight", "head.bias", "base.bias", "scale"}


def test_other_frozen_values_are_refused_before_anything_changes():
    def script(_):
        model, optimizer = build()
        model.base.weight.data = model.base.weight.data[[0, 1, 2, 4, 3]]
        with sw.distribute(model, optimizer) as run:
            before = run.full_state_dict()
            with pytest.raises(sw.CheckpointError, match=r"other values for base\.weight\. Build it"):
                run.load(FORMAT_3)
            assert_same(run.full_state_dict(), before)
            assert not optimizer.state

    on_threads(2, script)


def test_an_optimizer_may_have_state_for_what_is_left_out(tmp_path):
    model = Tuned()
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=2)
    with sw.distribute(model, optimizer) as run:
        run.save(tmp_path, frozen=False)
        optimizer.state[model.scale]["sum"].zero_()
        run.load(tmp_path)

        assert optimizer.state[model.scale]["sum"] == 2


def test_precision_does_not_change_a_checksum(tmp_path):
    with sw.distribute(Tuned().bfloat16()) as run:
        run.save(tmp_path, {"step": 1}, frozen=False)
    with sw.distribute(Tuned().bfloat16(), precision="bf16") as run:
        assert run.load(tmp_path) == {"step": 1}


def test_a_model_that_is_not_all_there_is_not_exported(tmp_path):
    result = command(FORMAT_3, tmp_path / "model")

    assert result.exit_code != 0
    assert "run.load" in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64, torch.uint8, torch.bool])
def test_a_checksum_is_that_of_any_blocks(dtype, monkeypatch):
    tensor = (torch.arange(60).view(3, 4, 5) % 7).to(dtype)
    whole = frozen.checksum_of(LocalShards.whole(tensor))
    monkeypatch.setattr(frozen, "_BLOCK_ON_CPU", 3)
    boxes = [Box((0, 0, 0), (3, 1, 5), (0, 0, 0)), Box((0, 1, 0), (3, 3, 5), (0, 1, 0))]

    assert frozen.checksum_of(LocalShards((3, 4, 5), tensor, boxes)) == whole
    for dim in range(3):
        assert frozen.checksum_of(LocalShards.whole(tensor.flip(dim))) != whole
