"""A torch.distributed program for 3 ranks. It imports Shardwise only for "mpi". Takes BACKEND FOLDER."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close


def collectives(rank):
    mine, everyones = torch.tensor([rank + 1.0]), [torch.tensor([value]) for value in (1.0, 2.0, 3.0)]
    parts, result = [torch.empty(1) for _ in range(3)], torch.empty(1)
    dist.all_gather(parts, mine, async_op=True).wait()
    assert parts == everyones
    dist.reduce_scatter(result, everyones, dist.ReduceOp.AVG)
    assert result == mine
    dist.all_to_all(parts, [part * 10 + rank for part in everyones])
    assert parts == [mine * 10 + other for other in range(3)]
    dist.scatter(result, everyones if rank == 1 else None, src=1)
    dist.gather(result, parts if rank == 2 else None, dst=2)
    assert rank != 2 or parts == everyones
    dist.reduce(result, 0, dist.ReduceOp.PRODUCT)
    assert result == (6 if rank == 0 else mine)
    moves = [dist.P2POp(dist.irecv, result, (rank - 1) % 3), dist.P2POp(dist.isend, mine, (rank + 1) % 3)]
    for work in dist.batch_isend_irecv(moves):
        work.wait()
    assert result == everyones[rank - 1]
    late = dist.irecv(result, (rank - 1) % 3)
    with pytest.raises(TimeoutError, match="did not complete"):
        late.wait(datetime.timedelta(milliseconds=10))
    dist.barrier()
    dist.send(-mine, (rank + 1) % 3)
    assert late.wait(datetime.timedelta(seconds=60))
    assert result == -everyones[rank - 1]
    objects = [None] * 3
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["", "x", "xx"]
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(mine, group=pair)
        assert mine == 4
    dist.barrier()


def dtensors(mesh):
    whole = torch.arange(35.0).view(7, 5)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    assert_close(rows.redistribute(placements=[Shard(1)]).full_tensor(), whole)
    partial = DTensor.from_local(whole, mesh, [Partial()])
    for placement in (Shard(0), Replicate()):
        assert_close(partial.redistribute(placements=[placement]).full_tensor(), 3 * whole)


def training(rank, mesh, folder):
    torch.manual_seed(0)
    plain, batch = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 2)), torch.randn(6, 4)
    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
    sharded = fully_shard(copy.deepcopy(plain), mesh=mesh)
    for model, rows in ((plain, batch), (replicated, batch.chunk(3)[rank]), (sharded, batch.chunk(3)[rank])):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
    assert_close(replicated.module.state_dict(), plain.state_dict())
    dcp.async_save(sharded.state_dict(), checkpoint_id=folder).result()
    loaded = {name: torch.zeros_like(value) for name, value in sharded.state_dict().items()}
    dcp.load(loaded, checkpoint_id=folder)
    assert_close({name: value.full_tensor() for name, value in loaded.items()}, plain.state_dict())


if __name__ == "__main__":
    if sys.argv[1] == "mpi":
        from shardwise.comm.torch_backends import register

        register()
    dist.init_process_group(sys.argv[1])
    mesh = dist.init_device_mesh("cpu", (3,))
    collectives(dist.get_rank())
    dtensors(mesh)
    training(dist.get_rank(), mesh, sys.argv[2])
    print(dist.get_backend())
    dist.destroy_process_group()
