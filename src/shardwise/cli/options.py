"""Options that several commands take."""

import re
from pathlib import Path

import click

from shardwise._utils.units import parse_bytes
from shardwise.comm import BACKENDS
from shardwise.errors import UsageError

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


def parse_size(text: str) -> int:
    """Bytes. A bare K, M, G or T is a power of 1,024, as in nccl-tests."""
    try:
        return parse_bytes(re.sub(r"(?i)([KMGT])i?$", r"\1iB", text.strip()))
    except UsageError as error:
        raise click.BadParameter(str(error)) from None
