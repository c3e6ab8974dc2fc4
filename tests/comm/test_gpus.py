"""The choice of each rank's GPU. It is a function of what the ranks see, so no GPU is needed."""

import os
import threading
import time
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise.comm.transports import nccl
from shardwise.comm.world import GpuView, OwnGpu, choose_gpus
from tests.launch.jobs import Shell

A, B = ["a0", "a1"], ["b0", "b1"]  # The GPUs of two hosts.


@pytest.mark.parametrize(
    ("views", "indices"),
    [
        pytest.param(
            [GpuView(A, 0), GpuView(B, 0), GpuView(A, 1), GpuView(B, 1)], [0, 0, 1, 1], id="two hosts"
        ),
        pytest.param([GpuView(A, 1), GpuView(A, 0)], [1, 0], id="the launcher's order"),
        pytest.param([GpuView(["a0"], 0), GpuView(["a1"], 1)], [0, 0], id="each is shown its own"),
        pytest.param([GpuView(A), GpuView(B), GpuView(A)], [0, 0, 1], id="no local ranks"),
        pytest.param([GpuView(A, 0), GpuView(A, 0)], [0, 1], id="two launchers on a host"),
        pytest.param(
            [GpuView(A, 0), GpuView(B, 1), GpuView(A, 2), GpuView(B, 3)], [0, 0, 1, 1], id="a socket's own"
        ),
        pytest.param(
            [GpuView(["a0"], rank, host_id=f"rank{rank}") for rank in range(3)], [0, 0, 0], id="NCCL_HOSTID"
        ),
    ],
)
def test_each_rank_gets_its_own(views, indices):
    assert choose_gpus(views) == (indices, "")


@pytest.mark.parametrize(
    ("views", "obstacle"),
    [
        (
            [GpuView(A, 0), GpuView(A, 1), GpuView(A, 2)],
            "ranks 0 and 2 would share one: the 3 ranks see 2 in all",
        ),
        ([GpuView(["a0"], rank, host_id="a") for rank in range(2)], "ranks 0 and 1 would share one"),
        ([GpuView(A, 0), GpuView([])], "No GPU is visible to rank 1"),
        ([GpuView(A, 0, has_nccl=False)], "no NCCL"),
    ],
)
def test_what_keeps_ranks_off_their_gpus_is_named(views, obstacle):
    assignment = choose_gpus(views)
    assert assignment.indices is None
    assert obstacle in assignment.obstacle


def test_no_gpu_is_no_obstacle():
    assert choose_gpus([GpuView([], has_nccl=False)] * 2) == (None, "")


@pytest.mark.slow
def test_a_model_is_not_left_on_the_cpu_beside_a_gpu_unless_that_is_asked_for(shell: Shell):
    script = shell.script("""
        import types, torch, shardwise as sw
        from unittest.mock import patch

        one_gpu = patch.multiple(  # All that is asked of CUDA here.
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: 1,
            get_device_properties=lambda index: types.SimpleNamespace(uuid="the only one"),
        )
        with one_gpu, patch.object(torch.distributed, "is_nccl_available", lambda: True):
            assert sw.connect().backend == "shm"
        sw.distribute(torch.nn.Linear(2, 2), backend="shm").print("asked for")
        sw.distribute(torch.nn.Linear(2, 2))
    """)

    outcome = shell.run("-n", "2", script)

    assert (outcome.status, outcome.out) == (1, "asked for\n"), outcome.err
    for words in ("would train on the CPU", "ranks 0 and 1 would share one", "backend='shm'"):
        assert words in outcome.err


@pytest.fixture
def on_gpu_3(monkeypatch):
    """Opens an `NcclTransport` for a communicator, on a mock of CUDA and NCCL. Gives it and its backend."""
    backend = mock.Mock()
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(SELECTED, "device", device))
    monkeypatch.setattr(nccl, "assign_gpus", lambda group: OwnGpu(3, ""))
    monkeypatch.setattr(nccl, "nccl_backend", lambda *_: backend)
    return lambda comm: (nccl.NcclTransport.open(comm._group), backend)


SELECTED = threading.local()
"""As CUDA's current device is."""


def test_the_watchdogs_threads_select_the_gpu_first_and_leave_a_finished_call_alone(on_gpu_3):
    devices = []

    def note_device():
        devices.append(getattr(SELECTED, "device", None))
        return True

    def task(comm):
        transport, backend = on_gpu_3(comm)
        event = mock.Mock(query=note_device)
        backend.abort = note_device
        transport._in_flight.append(nccl._NcclWork(comm._group.issue("a call"), transport.device, event, ()))
        watchdog = comm._group.watchdog
        watchdog.watched.add(transport)
        rounds = watchdog._rounds
        while watchdog._rounds < rounds + 3:
            time.sleep(0.01)
        watchdog.fail(sw.RankLost("a fault"))

    sw.spawn(task, 1, "threads", timeout=60)
    assert devices == [torch.device("cuda", 3)] * 2  # One query, and the abort.


@pytest.mark.parametrize(("own", "expected"), [({}, "1"), ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, "0")])
def test_nccl_orders_the_calls_of_different_communicators_unless_told_not_to(on_gpu_3, own, expected):
    os.environ.pop("NCCL_LAUNCH_ORDER_IMPLICIT", None)
    os.environ.update(own)
    sw.spawn(on_gpu_3, 1, "threads", timeout=60)
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == expected
