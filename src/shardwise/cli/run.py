"""`shardwise run`."""

from pathlib import Path
from typing import Any

import click

from shardwise.cli.options import backend_option
from shardwise.errors import UsageError

_EXAMPLES = """\b
Examples:
  shardwise run -n 4 train.py --lr 3e-4
  shardwise run -n 8 --strategy dp=2,fsdp=4 -m package.train
  shardwise run -n 8 --nnodes 2 --node-rank 0 --master-addr node1 train.py
  shardwise run -n 8 --nnodes 2:4 --rdzv-endpoint node1:29400 train.py
  shardwise run --backend mpi --hostfile hosts.txt train.py
"""


def _ranks(text: str) -> int | str:
    if text in ("auto", "gpu", "cpu"):
        return text
    if not text.isdecimal() or int(text) == 0:
        raise click.BadParameter(f"{text!r} is not a positive number, 'auto', 'gpu' or 'cpu'.")
    return int(text)


def _either_spelling(name: str) -> str:
    """Torchrun takes --node_rank as well as --node-rank."""
    return name.replace("_", "-")


@click.command(
    epilog=_EXAMPLES,
    # Options end at SCRIPT: whatever follows is the script's, even --help.
    context_settings={"allow_interspersed_args": False, "token_normalize_func": _either_spelling},
)
@click.option(
    "-n",
    "--ranks",
    "--nproc-per-node",
    "ranks",
    type=_ranks,
    default="auto",
    metavar="N",
    help="Ranks on this host, or in all with --hostfile. Default: one per GPU, else one per core.",
)
@click.option(
    "--strategy",
    metavar="S",
    help="ddp, zero1, zero2, zero3, auto, axes such as fsdp=4,tp=2, or a plan's file.",
)
@backend_option
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.option("--hostfile", type=Path, metavar="FILE", help="The hosts, for --backend mpi.")
@click.option(
    "--max-restarts",
    type=click.IntRange(0),
    metavar="N",
    help="Times to start the ranks again after a failure. Default: 0, or 3 with MIN:MAX.",
)
@click.option(
    "--grace", default=30.0, metavar="SECONDS", help="For ranks to save after SIGTERM. Default: 30."
)
@click.option(
    "--nnodes", default="1", metavar="N|MIN:MAX", help="The number of hosts. Run the command on each."
)
@click.option("--node-rank", type=click.IntRange(0), metavar="N", help="This host's number, from 0.")
@click.option("--master-addr", metavar="HOST", help="The address of host 0.")
@click.option(
    "--master-port", type=click.IntRange(0, 65535), metavar="PORT", help="Its port. Default: 29500."
)
@click.option("--rdzv-backend", metavar="NAME", help="static, or c10d to number the hosts.")
@click.option("--rdzv-endpoint", metavar="HOST:PORT", help="Where the hosts meet.")
@click.option("--rdzv-id", metavar="ID", help="The job's name, the same on all hosts.")
@click.option("--rdzv-conf", metavar="KEY=VALUE,...", help="Rendezvous settings, such as timeout=900.")
@click.option("--local-addr", metavar="HOST", help="The address at which the others reach this host.")
@click.option("--standalone", is_flag=True, help="One host, which is the default.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
def run(
    command: tuple[str, ...],
    ranks: int | str,
    strategy: str | None,
    backend: str | None,
    module: bool,
    hostfile: Path | None,
    max_restarts: int | None,
    grace: float,
    **host_flags: Any,
) -> None:
    """Run a script on several ranks.

    Everything after SCRIPT is passed to it untouched.
    """
    from shardwise.launch.hosts import Hosts
    from shardwise.launch.launcher import launch
    from shardwise.launch.script import Script

    if not command:
        raise UsageError("Name the script to run, as in 'shardwise run -n 2 train.py'.")
    script, hosts = Script(command[0], command[1:], module), Hosts.from_flags(**host_flags)
    raise SystemExit(
        launch(
            script,
            ranks,
            strategy=strategy,
            backend=backend,
            hosts=hosts,
            hostfile=hostfile,
            max_restarts=max_restarts,
            grace=grace,
        )
    )
