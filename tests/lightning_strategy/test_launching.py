"""A script that asks Lightning for two devices. The crews show one that leaves `devices` to a launcher."""

import subprocess
import sys
from pathlib import Path

import pytest

import shardwise as sw
from tests.cli.commands import SHARDWISE, execute
from tests.lightning_strategy.modules import assert_equal, build, held_out, trainer_for, training

pytestmark = pytest.mark.slow

SCRIPT = """\
import os, sys

sys.path.insert(0, {root!r})
import lightning
import shardwise as sw
from tests.lightning_strategy.modules import Language, build, held_out, training

class Preparing(Language):
    def prepare_data(self):
        with open("prepared", "a") as file:
            file.write(os.environ["RANK"])

model = build(Preparing)
trainer = lightning.Trainer(strategy=sw.lightning.Strategy("zero3"), max_epochs=2, devices=2)
trainer.fit(model, training(3), held_out(2))
lightning.Trainer(strategy=sw.lightning.Strategy("zero3"), logger=False, devices=2).test(model, held_out(2))
"""


def write_script(folder):
    (folder / "train.py").write_text(SCRIPT.format(root=str(Path(__file__).parents[2])))


@pytest.mark.full
def test_lightning_starts_the_ranks(tmp_path):
    write_script(tmp_path)
    result = execute(sys.executable, "train.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert "sync_dist" not in result.stderr
    assert result.stdout.count("Test metric") == 1
    assert (tmp_path / "prepared").read_text() == "00"
    (saved,) = tmp_path.glob("lightning_logs/*/checkpoints/*")
    trainer_for(None).fit(model := build(), training(6), held_out(4))
    assert_equal(sw.lightning.read_checkpoint(saved)["state_dict"], model.state_dict())


@pytest.mark.full
def test_check_passes_a_script(tmp_path):
    write_script(tmp_path)
    result = execute(
        *SHARDWISE, "check", "-n", 2, "--steps", 5, "train.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_without_lightning_only_its_use_fails():
    code = """
import sys

class Missing:
    def find_spec(name, *_):
        if name == "lightning":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Missing)
import shardwise as sw
sw.distribute, sw.lightning
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "sw.lightning needs the lightning extra" in result.stderr.splitlines()[-1]
