import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.cli.commands import shardwise

SCRIPT = Path(__file__).parents[2] / "examples" / "train_long_context.py"


def plain_losses(steps, length):
    example = runpy.run_path(SCRIPT)
    torch.manual_seed(0)
    model = example["make_model"](length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        (loss := example["loss_fn"](model, example["make_row"](length))).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.full
def test_three_ranks_have_the_losses_of_one_plain_process(tmp_path):
    result = shardwise("run", "-n", 3, SCRIPT, "--steps", 5, "--length", 200, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses == pytest.approx(list(plain_losses(5, 200)), abs=2e-4)
    assert losses[-1] < losses[0]
