"""A fault ends NCCL's pending calls, so that the ranks raise an error that names its cause, and exit."""

import json
import os
import re
import signal
import time

import pytest
import torch

import shardwise as sw
from tests.gpu.ranks import HAS_NCCL, spawn_on_nccl

pytestmark = pytest.mark.full

TIMEOUT = 10


def die(comm, tensor):
    os.kill(os.getpid(), signal.SIGKILL)


def stall(comm, tensor):
    time.sleep(TIMEOUT + 3)


def disagree(comm, tensor):
    comm.all_reduce(tensor.int())
    while True:
        comm.barrier()


@pytest.mark.parametrize(
    ("fault", "kind", "words", "seconds"),
    [
        (die, sw.RankLost, "rank 1 died or left", 10),
        (stall, sw.RankTimeout, "rank 1 did not arrive", TIMEOUT + 10),
        (disagree, sw.CollectiveMismatch, r"rank 1 called all_reduce\(int32", 10),
    ],
    ids=["die", "stall", "disagree"],
)
def test_a_rank_that_waits_for_the_device_is_freed(fault, kind, words, seconds, tmp_path):
    def task(outer):
        comm = sw.connect(timeout=TIMEOUT)
        tensor = torch.ones(1 << 20, device=comm.device)
        comm.all_reduce(tensor)
        comm.barrier()
        if comm.rank == 1:
            return fault(comm, tensor)
        started = time.monotonic()
        try:
            comm.all_reduce(tensor)
            if HAS_NCCL:
                torch.cuda.synchronize()  # Only an abort ends this.
            while time.monotonic() < started + seconds:
                comm.barrier()
        except sw.ShardwiseError as error:
            (tmp_path / "error").write_text(
                json.dumps([type(error).__name__, str(error), time.monotonic() - started])
            )
            raise

    with pytest.raises(kind, match="rank 1"):
        spawn_on_nccl(task, 2, timeout=60)
    name, message, waited = json.loads((tmp_path / "error").read_text())
    assert name == kind.__name__
    assert re.search(words, message)
    assert waited < seconds
