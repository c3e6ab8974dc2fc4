"""Gives a job's ranks the `nccl` backend, however few GPUs there are."""

import contextlib
import datetime
import os
from unittest import mock

import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._torch.distributed import gloo_backend
from shardwise.comm.transports.nccl import NcclTransport

HAS_NCCL = torch.cuda.is_available() and dist.is_nccl_available()


def spawn_on_nccl(fn, size, timeout):
    """As `sw.spawn(fn, size, "nccl")`. With no GPU, Gloo stands in for NCCL under `NcclTransport`."""

    def task(outer):
        os.environ["SHARDWISE_BACKEND"] = "nccl"
        if not HAS_NCCL:
            mock.patch("shardwise.comm.connect.check_available", lambda backend: backend).start()
            NcclTransport.open = open_stand_in
        elif size > torch.cuda.device_count():
            # NCCL refuses two ranks on one GPU only if they have one host. These talk over loopback.
            os.environ.update(NCCL_HOSTID=f"rank{outer.rank}", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
        with sw.connect(timeout=timeout) as comm:
            return fn(comm)

    return sw.spawn(task, size, "shm", timeout=timeout)


def open_stand_in(group):
    return NcclTransport(group, StandIn(group), torch.device("cpu"))


class StandIn:
    """Gloo's own collectives, with an `abort` that ends them as NCCL's does."""

    def __init__(self, group):
        store, timeout = (
            dist.PrefixStore("native", group.store),
            datetime.timedelta(seconds=group.timeout + 60),
        )
        self._gloo = gloo_backend(store, group.rank, group.size, group.world.address, timeout)
        self._peers = [peer for peer in range(group.size) if peer != group.rank]

    def __getattr__(self, name):
        return getattr(self._gloo, name)

    def abort(self):
        for peer in self._peers:  # Any timeout fails all that is pending.
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.empty(1)], peer, 1 << 30).wait(datetime.timedelta(milliseconds=1))
