"""torch's own data-parallel wrappers would leave the gradients zero, and are refused in either order."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from tests.crew import on


def build():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def fully_shard(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def replicate(model):
    from torch.distributed._composable import replicate

    return replicate(model)


def shard_a_block(model):
    fully_shard(model[1])
    return model


WRAPPERS = {
    "DistributedDataParallel": [DistributedDataParallel, lambda m: DistributedDataParallel(nn.Sequential(m))],
    "DataParallel": [nn.DataParallel],
    "fully_shard": [fully_shard, shard_a_block],
    "replicate": [replicate],
}


def refused(name):
    return pytest.raises(sw.UsageError, match=f"torch's {name} and sw.distribute.*Leave out {name}")


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3", "tp=2"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_around_a_distributed_model(crew, name, strategy):
    def script(_):
        for wrap in WRAPPERS[name]:
            with sw.distribute(model := build(), strategy=strategy), refused(name):
                wrap(model)(torch.ones(1, 4))

    crew.run(script)


@on(["shm"], [2])
@pytest.mark.parametrize("name", WRAPPERS)
def test_distributing_a_wrapped_model(crew, name):
    def script(_):
        sw.distribute(build()).close()  # The wrappers need torch's default group.
        for wrap in WRAPPERS[name]:
            wrapped = wrap(build())
            with refused(name):
                sw.distribute(wrapped)

    crew.run(script)


@on(["shm"], [2])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_calling_a_wrapper_whose_model_was_distributed_later(crew, strategy):
    def script(_):
        sw.distribute(build()).close()
        wrapped = DistributedDataParallel(build())
        with sw.distribute(wrapped.module, strategy=strategy), refused("DistributedDataParallel"):
            wrapped(torch.ones(1, 4))

    crew.run(script)


@on(["shm"], [2])
def test_another_model_may_have_a_wrapper(crew):
    def script(comm):
        with sw.distribute(teacher := build().requires_grad_(False)):
            student, x = DistributedDataParallel(nn.Linear(4, 1, bias=False)), torch.full((1, 4), comm.rank)
            student(teacher(x.float())).sum().backward()
            return student.module.weight.grad, comm.exchange(teacher(x.float()).tolist())

    for gradient, outputs in crew.run(script):
        torch.testing.assert_close(gradient, torch.tensor(outputs).mean(0))


@pytest.mark.slow
def test_accelerators_prepare(shell):
    script = shell.script("""
        import accelerate, torch, shardwise as sw
        model = torch.nn.Linear(2, 2)
        run = sw.distribute(model)
        accelerate.Accelerator(cpu=True).prepare(model)
    """)

    outcome = shell.run("-n", "2", script)

    assert outcome.status == 1
    assert "Leave out DistributedDataParallel" in outcome.err
