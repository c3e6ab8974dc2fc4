"""`shardwise calibrate`."""

from dataclasses import replace
from pathlib import Path

import click

from shardwise.cli.options import OUTPUT_FILE, backend_option, ranks_option
from shardwise.cli.ranks import as_rank, check_size, count_devices, in_job, start_ranks

_EXAMPLES = """\b
Examples:
  shardwise calibrate
  shardwise calibrate -n 4 --backend gloo --output desk.toml
  srun --nodes 2 --ntasks-per-node 8 shardwise calibrate --output cluster.toml
"""


@click.command(epilog=_EXAMPLES)
@ranks_option
@backend_option
@click.option(
    "-o",
    "--output",
    type=OUTPUT_FILE,
    help="Write a cluster file, .toml or .json, in place of this machine's saved calibration.",
)
def calibrate(ranks: int | None, backend: str | None, output: Path | None) -> None:
    """Measure this machine, for --cluster local and strategy="auto".

    It times operators and collectives with all ranks busy at once, so run it while the machine is idle,
    with as many ranks as you will train on.
    Under mpirun, torchrun, srun or shardwise run it measures that job, and the network between its hosts.
    """
    if not in_job():
        _check_output(output)
        start_ranks(ranks or count_devices(backend)[0], backend)
    with as_rank():
        _calibrate(ranks, backend, output)


def _check_output(output: Path | None) -> None:
    from shardwise._utils.files import check_writable

    if output:
        check_writable(output)


def _calibrate(ranks: int | None, backend: str | None, output: Path | None) -> None:
    from shardwise.comm.addresses import host_identity
    from shardwise.comm.connect import connect
    from shardwise.cost.files import write_cluster
    from shardwise.cost.local import path_for
    from shardwise.tools.calibrate import display
    from shardwise.tools.calibrate.cluster import measure_cluster

    with connect(backend) as comm:
        check_size(ranks, comm.world_size)
        hosts = comm.exchange(host_identity())
        if comm.rank == 0:
            _check_output(output)
            display.announce(comm)
        cluster, unsteadiness = measure_cluster(comm, hosts)
        path = output or path_for(comm.backend, comm.device, cluster.devices_per_node)
        if comm.rank == 0:
            display.show(cluster, comm.world_size, unsteadiness)
        # Each host has a cache of its own, unless they share a home.
        if comm.rank == (0 if output else hosts.index(hosts[comm.rank])):
            write_cluster(replace(cluster, name=path.stem) if output else cluster, path)
        if comm.rank == 0:
            print(f"Saved to {path}. Plan with: --cluster {output or 'local'}", flush=True)
        comm.barrier()
