"""Options that several commands take."""

import re
from decimal import Decimal
from pathlib import Path

import click

from shardwise.comm import BACKENDS

_SIZE = re.compile(r"(\d{1,30}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", re.IGNORECASE)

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
    """Bytes. K, M, G and T are powers of 1,024."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise click.BadParameter(f"{text!r} is not a size. Write it as 8, 4K, 64M or 1G.")
    number, unit = match.groups(" ")
    size = int(Decimal(number) * 1024 ** " KMGT".index(unit.upper()))
    if size == 0:
        raise click.BadParameter("a size must be one byte or more.")
    return size
