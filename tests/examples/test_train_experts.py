import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.cli.commands import shardwise

SCRIPT = Path(__file__).parents[2] / "examples" / "train_experts.py"


def plain_losses(epochs, batch_size):
    """Each epoch's last, in one process."""
    example = runpy.run_path(SCRIPT)
    torch.manual_seed(0)
    dataset, model = example["make_points"](2000), example["Mixture"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(epochs):
        for start in range(0, len(dataset), batch_size):
            (loss := example["loss_fn"](model, dataset[start : start + batch_size])).backward()
            optimizer.step()
            optimizer.zero_grad()
        yield loss.item()


@pytest.mark.slow
def test_two_ranks_have_the_losses_of_one_plain_process(tmp_path):
    result = shardwise("run", "-n", 2, SCRIPT, "--epochs", 3, "--batch-size", 255, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses == pytest.approx(list(plain_losses(3, 255)), abs=2e-4)
    assert losses[-1] < losses[0]
