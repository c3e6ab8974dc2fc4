import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.cli.commands import SHARDWISE, execute
from tests.examples.checking import assert_check_passes

Image = pytest.importorskip("PIL.Image")

SCRIPT = Path(__file__).parents[2] / "examples" / "train_images.py"
FLAGS = ["--size", 32, "--width", 8, "--batch-size", 7, "--epochs", 3, "--lr", 0.003, "--skip-corrupt"]


@pytest.fixture
def photos(tmp_path):
    noise = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(11):
            pixels = noise.integers(0, 128, (48, 40 + number, 3), np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(folder / f"{number}.jpg")
    (folder / "9.jpg").write_bytes(b"not an image")
    return tmp_path / "photos"


@pytest.mark.full
def test_one_rank_and_two_learn_the_same_from_augmented_images(photos, tmp_path):
    curves = []
    for ranks, launcher in [(1, [sys.executable]), (2, [*SHARDWISE, "run", "-n", 2])]:
        output = tmp_path / str(ranks)
        result = execute(*launcher, SCRIPT, photos, *FLAGS, "--output", output)
        assert result.returncode == 0, result.stderr
        assert f"ranks: {ranks}" in result.stdout
        assert "9.jpg" in result.stderr
        assert json.loads((output / "classes.json").read_text()) == ["blue", "green", "red"]
        assert load_file(output / "model.safetensors")["13.weight"].shape == (3, 64)
        curves.append([float(loss) for loss in re.findall(r"validation loss (\S+),", result.stdout)])

    assert curves[0][-1] < 0.6  # Guessing gives 1.1.
    assert curves[1] == pytest.approx(curves[0], abs=2e-3)


@pytest.mark.full
def test_check_passes_it(photos, tmp_path):
    assert_check_passes(tmp_path, SCRIPT, photos, *FLAGS)
