"""Each policy trains a model on a GPU as it does on the CPU, through a checkpoint."""

import pytest
import torch

import shardwise as sw
from tests.crew import on
from tests.training.models import Net, rows, squared_error
from tests.training.parity import distance, sgd

POLICIES = {
    **{kind: sw.sync.Compress(kind) for kind in ("bf16", "int8", "topk", "powersgd")},
    "local": sw.sync.LocalSGD(),
    "async": sw.sync.AsyncSGD(),
}


def movement(comm, policy, device, folder):
    """How far training takes each weight."""
    for leg in range(2):
        torch.manual_seed(0)
        model = Net()
        start = {name: value.clone() for name, value in model.state_dict().items()}
        optimizer = sgd(model.to(device).parameters())
        with sw.distribute(model, optimizer, sync=policy) as run:
            run.load(folder / device, missing_ok=not leg)
            for batch in run.batches(rows(24), 6):
                run.backward(squared_error, batch)
                optimizer.step()
                optimizer.zero_grad()
            run.save(folder / device, background=True)
            weights = run.full_state_dict()
    return {name: value.cpu() - start[name] for name, value in weights.items()}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@on(["shm"], [2])
@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_a_gpu_trains_as_the_cpu_does(crew, policy, tmp_path):
    expected = crew.run(movement, policy, "cpu", tmp_path)[0]
    for moved in crew.run(movement, policy, "cuda", tmp_path):
        assert distance(moved, expected) < 0.05  # The devices draw other numbers to round with.
