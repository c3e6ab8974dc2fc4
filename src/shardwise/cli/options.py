"""Options that several commands take."""

from pathlib import Path

import click

from shardwise.comm import BACKENDS

OUTPUT_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)

backend_option = click.option(
    "--backend", type=click.Choice(BACKENDS), help="Default: the fastest that fits."
)
ranks_option = click.option(
    "-n",
    "--ranks",
    type=click.IntRange(1),
    metavar="N",
    help="Default: one per GPU, else one per core; more than 8 cores are shared among 8 ranks.",
)
