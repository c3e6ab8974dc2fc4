"""Transports move data. A backend is a choice of transports for the hosts that a group spans."""

from shardwise._utils.wording import user_line
from shardwise.comm import watchdog
from shardwise.comm.group import Group
from shardwise.comm.tickets import serving
from shardwise.comm.transports import segments
from shardwise.comm.transports.base import Engine, SoloEngine
from shardwise.comm.transports.gloo import GlooEngine
from shardwise.comm.transports.mpi import MpiEngine
from shardwise.comm.transports.nccl import NcclEngine
from shardwise.comm.transports.shm import ShmEngine
from shardwise.comm.transports.threads import ThreadEngine
from shardwise.comm.transports.tiered import TieredEngine
from shardwise.errors import UsageError


def open_engines(group: Group, backend: str) -> tuple[Engine, NcclEngine | None]:
    """The transport for tensors in host memory, and the one for tensors on a GPU if the backend has one."""
    ticket = serving.ticket = group.issue(f"connect({backend!r})")
    choices = group.introduce("backend", [ticket.text, user_line()])
    if len({text for text, _ in choices}) > 1:
        deeds = (f"{text} at {line}" for text, line in choices)
        raise watchdog.mismatch(ticket.number, dict(zip(group.ranks, deeds, strict=True)))

    host = _host_engine(group, backend)
    accelerator = NcclEngine.open(group) if backend == "nccl" else None
    host.meet(0)  # The job's store may live in a rank that is about to leave.
    return host, accelerator


def _host_engine(group: Group, backend: str) -> Engine:
    if group.size == 1:
        return SoloEngine(group)
    threaded = group.world.job.shared is not None
    if threaded != (backend == "threads"):
        raise UsageError(
            f"backend={backend!r} cannot join ranks that are {'threads' if threaded else 'processes'}. "
            "Leave backend out, or give it to sw.spawn or `shardwise run --backend`."
        )
    if threaded:
        return ThreadEngine(group)
    network = MpiEngine if backend == "mpi" else GlooEngine
    hosts = len(group.by_host())
    if backend == "gloo" or not segments.SUPPORTED or hosts == group.size:
        return network(group)
    if hosts > 1:
        return TieredEngine(group, network)
    return MpiEngine(group) if backend == "mpi" else ShmEngine(group)
