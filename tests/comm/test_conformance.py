import os

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.comm.transports.nccl import NcclTransport
from tests.comm.conformance import CHECKS
from tests.crew import on

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)


@on(["shm", "gloo", "mpi", "threads"], [1, 2, 3, 4])
@each_check
def test_backend(crew, check):
    crew.run(check)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@on(["nccl"], [max(1, min(4, torch.cuda.device_count()))])
@each_check
def test_nccl(crew, check):
    crew.run(check)


def with_device_transport_on_gloo(comm):
    """The NCCL transport takes any c10d backend. On Gloo, all of it but CUDA's streams runs without a GPU."""
    inner = comm.split(0)
    group = inner._group
    backend = dist.ProcessGroupGloo(dist.PrefixStore("native", group.store), group.rank, group.size)
    inner._accelerator = NcclTransport(group, backend, torch.device("cpu"))
    group.watchdog.watched.add(inner._accelerator)
    return inner


NOT_ON_GLOO = {
    "averages_do_not_overflow",  # NCCL scales before it adds; Gloo's own average does not.
    "tagged_messages",  # This transport takes tags only in the order sent.
}
NATIVE = [check for check in CHECKS if check.__name__ not in NOT_ON_GLOO]


@pytest.mark.slow
@on(["gloo"], [3])
@pytest.mark.parametrize("check", NATIVE, ids=lambda check: check.__name__)
def test_device_transport_on_gloo(crew, check):
    def task(comm):
        with with_device_transport_on_gloo(comm) as inner:
            check(inner)

    crew.run(task)


@pytest.mark.skipif("SHARDWISE_TEST_HUGE" not in os.environ, reason="needs 12 GB: set SHARDWISE_TEST_HUGE=1")
@pytest.mark.parametrize("backend", ["mpi", "shm", "gloo"])
def test_more_than_two_to_the_31_elements(backend):
    def task(comm):
        half = 2**30 + 5
        tensor = torch.full((2 * half,), comm.rank + 1, dtype=torch.uint8)
        tensor[-1] = 10 * (comm.rank + 1)
        comm.reduce_scatter(tensor[comm.rank * half :][:half], tensor)
        comm.broadcast(tensor, root=1)  # In one piece.
        return [tuple(map(int, part.aminmax())) for part in (tensor[:half], tensor[half:-1], tensor[-1:])]

    assert sw.spawn(task, 2, backend) == [[(2, 2), (3, 3), (30, 30)]] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@on(["shm"], [2])
def test_a_result_waits_for_earlier_kernels_of_the_callers_cuda_stream(crew):
    def overtaken(comm):
        message = torch.full((1024,), float(comm.rank), device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9 * comm.rank)
            earlier = message.clone()
            (comm.recv if comm.rank else comm.send)(message, 1 - comm.rank, async_op=True).wait()
            return float(earlier.mean()), float(message.mean())

    assert crew.run(overtaken) == [(0, 0), (1, 0)]
