"""Real checkpoints, unmodified."""

import functools

import pytest
import torch

import shardwise as sw
from tests.crew import on

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Sharding should not change a single result."]
STEPS = 3


def fine_tune(name, strategy=None, rank=0):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # in eval mode: no dropout
    ids = torch.tensor([row[:8] for row in AutoTokenizer.from_pretrained(name)(TEXTS).input_ids])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    run = strategy and sw.distribute(model, optimizer, strategy)

    def loss_fn(model, ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    losses = []
    for _ in range(STEPS):
        if run:
            loss = run.backward(loss_fn, ids[rank : rank + 1])
        else:
            (loss := loss_fn(model, ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if run:
        run.close()
    return losses


alone = functools.cache(fine_tune)


@pytest.mark.full
@pytest.mark.timeout(600)
@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["tp=2", "pp=2", "auto"])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_fine_tuning_follows_one_process(crew, name, strategy):
    try:
        expected = alone(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    assert expected[-1] < expected[0]
    for losses in crew.run(lambda comm: fine_tune(name, strategy, comm.rank)):
        assert losses == pytest.approx(expected, rel=1e-4)
