"""Measures a whole job: its devices, the links within its hosts, and the network between them."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields, replace

import numpy as np
import torch

from shardwise._utils.host import available_memory
from shardwise.comm.communicator import Communicator
from shardwise.cost import Cluster, format_bytes
from shardwise.cost.cluster import Efficiencies, Link
from shardwise.cost.local import guessed
from shardwise.errors import UsageError
from shardwise.tools.calibrate.device import measure_processor
from shardwise.tools.calibrate.timing import Stopwatch, in_rounds, significant

# --- The link that joins the ranks of a communicator ---

_KINDS = tuple(field.name for field in fields(Efficiencies))
# Bytes in the whole tensor, and calls timed together. The first shows latency, and the others bandwidth.
_SIZES = {
    "cpu": ((1 << 10, 20), (1 << 20, 4), (8 << 20, 1), (32 << 20, 1)),
    "cuda": ((1 << 10, 50), (64 << 20, 4), (256 << 20, 2)),
}


def measure_link(everyone: Communicator, group: Communicator, name: str, seconds: float) -> Link:
    """The link as one rank of `group` finds it, while the other groups of `everyone` use theirs."""
    ranks, sizes = group.world_size, _SIZES[group.device.type]
    buffers = torch.zeros(2, sizes[-1][0] // 4, device=group.device)

    def task(kind: str, size: int, calls: int, stopwatch: Stopwatch) -> None:
        whole, other = buffers[:, : _numel(size, ranks)]
        call = _collective(group, kind, whole, other)
        if calls > 1:
            call()  # brings the ranks into step, which a barrier between hosts does only roughly
        stopwatch.time(lambda: [call() for _ in range(calls)])

    cases = list(itertools.product(_KINDS, sizes))
    rounds = in_rounds(everyone, [functools.partial(task, kind, *size) for kind, size in cases], seconds)
    taken = [np.median(times) / calls for times, (_, (_, calls)) in zip(rounds, cases, strict=True)]
    sent = [4 * _numel(size, ranks) * _part_sent(kind, ranks) for kind, (size, _) in cases]
    shape = len(_KINDS), len(sizes)
    return fit_link(name, ranks, np.reshape(sent, shape), np.reshape(taken, shape))


def fit_link(name: str, ranks: int, sent: np.ndarray, taken: np.ndarray) -> Link:
    """From the bytes sent and the seconds taken: a row for each kind, and a column for each size."""
    # A send also wakes a background thread, which no collective waits for.
    collectives = [row for row, kind in enumerate(_KINDS) if kind != "send"]
    steps, least = np.array([_steps(_KINDS[row], ranks) for row in collectives]), taken[collectives, 0]
    hop = float(np.clip(np.polyfit(steps, least, 1)[0], 0, (least / steps).min()))
    launch = max(0.0, float(np.median(least - steps * hop)))
    # On a noisy machine a small message may seem to take longer than a large one.
    moving = np.maximum(taken[:, 1:] - taken[:, :1], taken[:, 1:] / 2)
    rates = sent[:, 1:].sum(axis=1) / moving.sum(axis=1)
    parts = Efficiencies(*(significant(max(0.001, rate / rates.max())) for rate in rates))
    return Link(name, significant(rates.max()), significant(hop), significant(launch), parts)


def of_whole_node(link: Link, ranks: int) -> Link:
    """A node's network, from the share that each of its `ranks` got."""
    return replace(link, bandwidth=link.bandwidth * ranks)


def _numel(size: int, ranks: int) -> int:
    return max(1, size // 4 // ranks) * ranks


def _steps(kind: str, ranks: int) -> int:
    return {"all_reduce": 2 * (ranks - 1), "all_to_all": 1}.get(kind, ranks - 1)


def _part_sent(kind: str, ranks: int) -> float:
    return 1.0 if kind == "send" else (2 if kind == "all_reduce" else 1) * (ranks - 1) / ranks


def _collective(
    comm: Communicator, kind: str, whole: torch.Tensor, other: torch.Tensor
) -> Callable[[], object]:
    piece = other[: len(whole) // comm.world_size]
    calls: dict[str, Callable[[], object]] = {
        "all_gather": lambda: comm.all_gather(whole, piece),
        "all_reduce": lambda: comm.all_reduce(whole),
        "reduce_scatter": lambda: comm.reduce_scatter(piece, whole),
        "all_to_all": lambda: comm.all_to_all(whole, other),
        "send": lambda: _pass_on(comm, whole, other),
    }
    return calls[kind]


def _pass_on(comm: Communicator, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
    """Each rank sends to the next, as the stages of a pipeline do."""
    handles = []
    if comm.rank > 0:
        handles.append(comm.recv(incoming, comm.rank - 1, async_op=True))
    if comm.rank + 1 < comm.world_size:
        handles.append(comm.send(outgoing, comm.rank + 1, async_op=True))
    for handle in filter(None, handles):
        handle.wait()


# --- The whole job ---

_CPU_RANK_BYTES = 1 << 30  # beyond torch itself


def measure_cluster(comm: Communicator, hosts: Sequence[str], seconds: float = 10.0) -> tuple[Cluster, float]:
    """The cluster, and by what fraction its speed varied. `hosts` names the host of each rank."""
    per_host = _ranks_per_host(hosts)
    if comm.device.type == "cpu":
        _check_memory(comm, per_host)
    guess = guessed(comm.backend, comm.device, comm.world_size, per_host)
    compute, unsteadiness = measure_processor(comm, 0.8 * seconds)
    link, network = measure_links(comm, hosts, guess, 0.2 * seconds)
    cluster = replace(guess, name="local", compute=compute, link=link, network=network)
    return replace(cluster, memory=min(comm.exchange(cluster.memory))), unsteadiness


def measure_links(
    comm: Communicator, hosts: Sequence[str], guess: Cluster, seconds: float
) -> tuple[Link, Link]:
    """Within hosts and between them. One that the job does not have stays as guessed."""
    per_host, link, network = guess.devices_per_node, guess.link, guess.network
    if per_host > 1 and (neighbours := comm.split(hosts[comm.rank])):
        name = "NCCL" if comm.backend == "nccl" else link.name  # NVLink or PCIe was only a guess
        link = measure_link(comm, neighbours, name, seconds)
    if per_host < comm.world_size and (across := comm.split(hosts[: comm.rank].count(hosts[comm.rank]))):
        network = of_whole_node(measure_link(comm, across, network.name, seconds), per_host)
    return link, network


def _ranks_per_host(hosts: Sequence[str]) -> int:
    counts = sorted(set(Counter(hosts).values()))
    if len(counts) > 1:
        raise UsageError(
            f"The hosts hold from {counts[0]} to {counts[-1]} ranks, and a cluster's nodes are all alike. "
            "Start the same number on each."
        )
    return counts[0]


def _check_memory(comm: Communicator, per_host: int) -> None:
    available = min(comm.exchange(available_memory()))
    if (needed := per_host * _CPU_RANK_BYTES) > available:
        raise UsageError(
            f"Calibrating {per_host} ranks on a host needs about {format_bytes(needed)}, and "
            f"{format_bytes(available)} is available. Free some, or ask for fewer with --ranks."
        )
