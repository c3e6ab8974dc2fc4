import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.cli.commands import shardwise

SCRIPT = Path(__file__).parents[2] / "examples" / "train_contrastive.py"


def plain_losses(epochs, batch_size):
    """Each epoch's last, in one process and without Shardwise."""
    example = runpy.run_path(SCRIPT)
    torch.manual_seed(0)
    dataset, model = example["make_pairs"](2000), example["TwoEncoders"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for start in range(0, len(dataset), batch_size):
            logits = model(*dataset[start : start + batch_size])
            targets = torch.arange(len(logits))
            loss = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        yield loss.item()


@pytest.mark.slow
def test_two_ranks_with_uneven_shares_have_the_losses_of_one_plain_process(tmp_path):
    result = shardwise("run", "-n", 2, SCRIPT, "--epochs", 3, "--batch-size", 255, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", result.stdout)]
    assert losses == pytest.approx(list(plain_losses(3, 255)), abs=2e-4)
    assert losses[-1] < losses[0] - 1
