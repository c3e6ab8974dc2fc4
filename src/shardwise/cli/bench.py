"""`shardwise bench`."""

from typing import Any

import click

from shardwise._utils.host import available_memory
from shardwise.cli.options import backend_option, parse_size
from shardwise.cli.ranks import RANK_BYTES, as_rank, check_size, count_devices, in_job, start_ranks
from shardwise.errors import ShardwiseError
from shardwise.tools.bench.sweep import COLLECTIVES, DATATYPES, OPS, Sweep

_EXAMPLES = """\b
Examples:
  shardwise bench -b 8 -e 64M -f 2 -g 2
  shardwise bench reduce_scatter all_gather -b 4M -d bfloat16 --alloc
  mpirun -n 16 --hostfile hosts.txt shardwise bench all --backend mpi
"""


@click.command(epilog=_EXAMPLES)
@click.argument("collectives", nargs=-1, type=click.Choice([*COLLECTIVES, "all"]), metavar="[COLLECTIVE]...")
@click.option("-b", "--minbytes", type=parse_size, metavar="SIZE", help="Such as 8, 4K, 64M, 1G. Default: 8.")
@click.option("-e", "--maxbytes", type=parse_size, metavar="SIZE", help="Default: 64M, or -b if larger.")
@click.option("-f", "--stepfactor", type=click.IntRange(1), metavar="N", help="Between sizes. Default: 2.")
@click.option("-i", "--stepbytes", type=parse_size, metavar="SIZE", help="A fixed step, in place of -f.")
@click.option("-n", "--iters", type=click.IntRange(1), default=20, metavar="N", help="Calls. Default: 20.")
@click.option(
    "-w", "--warmup_iters", type=click.IntRange(0), default=5, metavar="N", help="Untimed calls. Default: 5."
)
@click.option("-o", "--op", type=click.Choice([*OPS, "all"]), default="sum", help="Default: sum.")
@click.option(
    "-d",
    "--datatype",
    type=click.Choice([*dict.fromkeys([*DATATYPES, *DATATYPES.values()]), "all"]),
    default="float",
    metavar="TYPE",
    help=f"{', '.join(DATATYPES)}, torch's name for one, or all. Default: float.",
)
@click.option("-r", "--root", default="0", metavar="RANK", help="A rank, or all. Default: 0.")
@click.option(
    "-c", "--check", type=click.IntRange(0), default=1, metavar="N", help="Calls to verify. Default: 1."
)
@click.option(
    "-g",
    "--ranks",
    "--ngpus",
    type=click.IntRange(1),
    metavar="N",
    help="Ranks to start. Default: one per GPU, else one per core, from 2 to 8.",
)
@backend_option
@click.option("--alloc", is_flag=True, help="Use tensors from comm.alloc, not ordinary ones.")
def bench(ranks: int | None, backend: str | None, **flags: Any) -> None:
    """Time and verify collectives, in the manner of nccl-tests.

    COLLECTIVE is all_reduce (the default), reduce_scatter, all_gather, all_to_all, broadcast, reduce,
    scatter, gather, sendrecv, or all. Under mpirun, torchrun, srun or shardwise run, it measures that job.
    Exits with 1 if a result is wrong.
    """
    sweep = Sweep.from_flags(**flags)
    if not in_job():
        devices, on_gpus = count_devices(backend)
        ranks = ranks or (devices if on_gpus else max(devices, 2))
        sweep.check_ranks(ranks)
        if not on_gpus and (each := available_memory() // ranks - RANK_BYTES) > 0:
            sweep.check_memory(each)
        start_ranks(ranks, backend)
    with as_rank():
        _measure(sweep, ranks, backend)


def _measure(sweep: Sweep, ranks: int | None, backend: str | None) -> None:
    from shardwise.comm.connect import connect
    from shardwise.tools.bench.measure import measure, memory_per_rank, show

    with connect(backend) as comm:
        check_size(ranks, comm.world_size)
        sweep.check_ranks(comm.world_size)
        sweep.check_memory(memory_per_rank(comm))
        wrong = sum(show(comm, sweep, name, measure(comm, sweep, name)) for name in sweep.collectives)
        comm.barrier()  # The first rank to fail ends the job, so rank 0 must have printed by then.
    if wrong:
        raise ShardwiseError(
            f"{wrong:,} elements came out wrong on backend {comm.backend}: see the #wrong column. "
            "Do not train on it. Compare another --backend, to tell a fault of this one from the hardware's."
        )
