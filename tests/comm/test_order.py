"""Training would not deadlock if every call to NCCL blocked, as any of them may come to.

Gloo stands in for NCCL, and makes each call block until its peers have made theirs.
"""

import datetime
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._torch.distributed import gloo_backend
from shardwise.comm import communicator
from shardwise.comm.transports import open_transports
from shardwise.comm.transports.nccl import NcclTransport
from tests.training.models import NET, Net, regression
from tests.training.parity import Recipe, assert_parity

pytestmark = pytest.mark.slow


@pytest.fixture
def blocking(monkeypatch):
    """A crew of four ranks, all of whose communicators have the NCCL transport."""

    def with_stand_in(group, backend):
        host, _ = open_transports(group, backend)
        store, timeout = dist.PrefixStore("native", group.store), datetime.timedelta(seconds=60)
        native = gloo_backend(store, group.rank, group.size, group.world.address, timeout)
        return host, NcclTransport(group, native, torch.device("cpu"))

    monkeypatch.setattr(communicator, "open_transports", with_stand_in)
    return SimpleNamespace(run=lambda task: sw.spawn(task, 4, "threads"))


@pytest.mark.parametrize("strategy", ["dp=2,fsdp=2", "fsdp=2,tp=2"])
def test_collectives_of_several_communicators(blocking, strategy):
    assert_parity(blocking, Recipe(NET, epochs=1, clip=0.5), strategy)


class Tied(Net):
    def __init__(self):
        super().__init__(depth=4)
        self.blocks[-1].load_state_dict(self.blocks[0].state_dict(keep_vars=True), assign=True)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_messages_that_cross_in_a_pipeline(blocking, schedule):
    options = {"schedule": schedule, "micro_batches": 3}
    assert_parity(blocking, Recipe(regression(Tied, count=12), epochs=1, options=options), "fsdp=2,pp=2")
