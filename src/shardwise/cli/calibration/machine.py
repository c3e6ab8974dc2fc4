"""Measures a whole job: its devices, the links within its hosts, and the network between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardwise.cli.calibration.compute import measure_processor
from shardwise.cli.calibration.links import measure_link, of_whole_node
from shardwise.comm.communicator import Communicator
from shardwise.cost import Cluster, format_bytes
from shardwise.cost.fabric import Link
from shardwise.cost.host import available_memory
from shardwise.cost.local import guessed
from shardwise.errors import UsageError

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
