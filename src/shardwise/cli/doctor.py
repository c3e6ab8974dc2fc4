"""`shardwise doctor`."""

import click

from shardwise.comm import BACKENDS
from shardwise.errors import ShardwiseError

_EXAMPLES = """\b
Examples:
  shardwise doctor
  shardwise doctor --backend nccl --backend mpi    # fails unless both work
"""


@click.command(epilog=_EXAMPLES)
@click.option(
    "--backend",
    "required",
    type=click.Choice(BACKENDS),
    multiple=True,
    help="Try only this backend, and fail if it is missing. May be repeated.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=60,
    metavar="SECONDS",
    help="For importing torch, and for each backend. Default: 60.",
)
def doctor(required: tuple[str, ...], timeout: int) -> None:
    """Say what works here, and how to get the rest.

    Each backend is tried for real, on two ranks. Exits with 1 if something is installed but does not
    work. Something optional that is missing is no failure.
    """
    from shardwise.tools.doctor.findings import Status, show
    from shardwise.tools.doctor.survey import survey

    failed = []
    for finding in survey(tuple(dict.fromkeys(required)) or BACKENDS, timeout):
        show(finding)
        if finding.status is Status.BROKEN or (
            finding.subject in required and finding.status is not Status.OK
        ):
            failed.append(finding.subject)
    if failed:
        raise ShardwiseError(f"Not working: {', '.join(failed)}. The lines above say why, and what to do.")
    click.echo("\nReady to train. Try: shardwise demo")
